"""Matmuls and copies on random data, drawn without touching the process's random state."""

from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch

from flopsight.bench.device import Rig
from flopsight.reports.results.benchmark import Shape

Run = Callable[[], object]

_RESULTS = {"fp8": torch.bfloat16, "int8": torch.int32}
_DRAWN = 2**20 + 7
_ALIGNED, _MOST_COPIES, _CHECKED = 256, 512, 48


def _random(elements: int, kind: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeros would draw less power, and so run faster."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(_DRAWN, generator=generator, dtype=torch.float32, device="cpu")
    drawn = (drawn * 32).clamp(-127, 127) if kind is torch.int8 else drawn
    raw = drawn.to(kind).view(torch.uint8).to(device)
    return raw.repeat(-(-elements // _DRAWN)).view(kind)


class Products:
    """Each call takes other operands, so that twice `cache_bytes` pass before any comes again."""

    def __init__(self, rig: Rig, dtype: str, cache_bytes: int) -> None:
        self.tile, self.units, self.wait, self.is_gpu = rig.tile, rig.units, rig.wait, rig.is_gpu
        self._device, self._kind = rig.device, rig.type_of(dtype)
        self._least = 2 * cache_bytes // self._kind.itemsize
        self._inputs = torch.empty(0, dtype=self._kind, device=rig.device)
        self._results = torch.empty(0, dtype=_RESULTS.get(dtype, self._kind), device=rig.device)
        self._multiply: Callable[..., object] = torch._int_mm if dtype == "int8" else torch.mm
        if dtype == "fp8":
            one = torch.ones((), dtype=torch.float32, device=rig.device)
            self._multiply = partial(
                torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16
            )

    def _operands(self, shape: Shape) -> list[tuple[torch.Tensor, ...]]:
        m, n, k, layout = shape
        a, b, c = (-(-size // _ALIGNED) * _ALIGNED for size in (m * k, n * k, m * n))
        copies = max(1, min(_MOST_COPIES, -(-self._least // (a + b))))
        if len(self._inputs) < copies * (a + b):
            # What is there is let go first, and the new has room to spare for other shapes.
            self._inputs = self._inputs.new_empty(0)
            size = max(copies * (a + b), 2 * self._least)
            self._inputs = _random(size, self._kind, self._device)
        if len(self._results) < max(c, self._least // 2):
            self._results = self._results.new_empty(0)
            self._results = self._results.new_zeros(max(c, self._least // 2))

        def matrix(start: int, rows: int, columns: int, turned: str) -> torch.Tensor:
            flat = self._inputs[start : start + rows * columns]
            return flat.view(columns, rows).t() if turned == "t" else flat.view(rows, columns)

        return [
            (
                matrix(copy * (a + b), m, k, layout[0]),
                matrix(copy * (a + b) + a, k, n, layout[1]),
                self._results[copy % (len(self._results) // c) * c :][: m * n].view(m, n),
            )
            for copy in range(copies)
        ]

    def product(self, shape: Shape) -> Run:
        operands, multiply = cycle(self._operands(shape)), self._multiply

        def run() -> None:
            a, b, result = next(operands)
            # `out=` also keeps an enclosing autocast from changing the precision.
            multiply(a, b, out=result)

        return run

    def error(self, shape: Shape) -> float:
        """Of rows and columns from all over the product, against the CPU's in fp64."""
        a, b, result = self._operands(shape)[0]
        self._multiply(a, b, out=result.zero_())
        rows, columns = (slice(None, None, size // _CHECKED | 1) for size in shape[:2])
        left, right, found = (
            each.cpu().double() for each in (a[rows], b[:, columns], result[rows, columns])
        )
        expected = left @ right
        return float((found - expected).norm() / expected.norm())


def memory_kernels(rig: Rig, buffer_bytes: int) -> dict[str, tuple[Run, int]]:
    """Each with the bytes that it reads and writes."""
    source = _random(buffer_bytes // 4, torch.float32, rig.device)
    target, size = source.clone(), source.numel() * 4
    return {
        "read": (source.sum, size),
        "copy": (lambda: target.copy_(source), 2 * size),
        "add": (lambda: target.add_(source), 3 * size),
    }
