"""Matmuls and copies on random data, drawn without touching the process's random state."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from math import ceil

import torch

from flopsight.bench.device import BenchRig
from flopsight.bench.window import Operation
from flopsight.reports.results.benchmark import MatmulShape

_RESULT_DTYPES = {"fp8": torch.bfloat16, "int8": torch.int32}
_RANDOM_BLOCK = 2**20 + 7
_ALIGNMENT = 256
_MOST_COPIES = 512
_CHECKED_ROWS = 48


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _random(elements: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """At least so many normal values, as one block repeated.

    Zeros would draw less power, and so run faster.
    """
    generator = torch.Generator().manual_seed(0)
    block = torch.randn(_RANDOM_BLOCK, generator=generator, dtype=torch.float32, device="cpu")
    if dtype is torch.int8:
        block = (block * 32).clamp(-127, 127)
    raw = block.to(dtype).view(torch.uint8).to(device)
    return raw.repeat(ceil(elements / _RANDOM_BLOCK)).view(dtype)


class TorchMatmuls:
    """Torch's matmuls in one dtype, for any shape.

    Calls rotate through copies of the operands, so that twice `cache_bytes` are read before any
    comes again.
    """

    def __init__(self, rig: BenchRig, dtype: str, cache_bytes: int) -> None:
        self.tile, self.units, self.wait, self.is_gpu = rig.tile, rig.units, rig.wait, rig.is_gpu
        self._inputs = torch.empty(0, dtype=rig.type_of(dtype), device=rig.device)
        self._results = self._inputs.new_empty(0, dtype=_RESULT_DTYPES.get(dtype))
        self._rotation_size = 2 * cache_bytes // self._inputs.itemsize
        self._multiply: Callable[..., object] = torch._int_mm if dtype == "int8" else torch.mm
        if dtype == "fp8":
            one = torch.ones((), dtype=torch.float32, device=rig.device)
            self._multiply = partial(
                torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16
            )

    def _reserve(self, input_size: int, result_size: int) -> None:
        """Grow the buffers, with room to spare for other shapes. The old ones are freed first."""
        if len(self._inputs) < input_size:
            self._inputs = self._inputs.new_empty(0)
            size = max(input_size, 2 * self._rotation_size)
            self._inputs = _random(size, self._inputs.dtype, self._inputs.device)
        if len(self._results) < (size := max(result_size, self._rotation_size // 2)):
            self._results = self._results.new_empty(0)
            self._results = self._results.new_zeros(size)

    def _operands(self, shape: MatmulShape) -> list[tuple[torch.Tensor, ...]]:
        """Each copy's a, b and result, as views of the buffers."""
        m, n, k, layout = shape
        a_size, b_size, result_size = (round_up(s, _ALIGNMENT) for s in (m * k, n * k, m * n))
        pair_size = a_size + b_size
        copies = max(1, min(_MOST_COPIES, ceil(self._rotation_size / pair_size)))
        self._reserve(copies * pair_size, result_size)
        result_slots = len(self._results) // result_size

        def matrix(start: int, rows: int, columns: int, order: str) -> torch.Tensor:
            flat = self._inputs[start : start + rows * columns]
            return flat.view(columns, rows).t() if order == "t" else flat.view(rows, columns)

        return [
            (
                matrix(copy * pair_size, m, k, layout[0]),
                matrix(copy * pair_size + a_size, k, n, layout[1]),
                self._results[copy % result_slots * result_size :][: m * n].view(m, n),
            )
            for copy in range(copies)
        ]

    def matmul(self, shape: MatmulShape) -> Operation:
        operands = cycle(self._operands(shape))
        multiply = self._multiply

        def run() -> None:
            a, b, result = next(operands)
            # `out=` also keeps an enclosing autocast from changing the precision.
            multiply(a, b, out=result)

        return run

    def error(self, shape: MatmulShape) -> float:
        """The relative error of evenly spaced rows and columns, against fp64 on the CPU."""
        a, b, result = self._operands(shape)[0]
        self._multiply(a, b, out=result.zero_())
        rows, columns = (slice(None, None, size // _CHECKED_ROWS | 1) for size in shape[:2])
        expected = a[rows].cpu().double() @ b[:, columns].cpu().double()
        return float((result[rows, columns].cpu().double() - expected).norm() / expected.norm())


def memory_kernels(rig: BenchRig, buffer_bytes: int) -> dict[str, tuple[Operation, int]]:
    """Kernels that measure memory bandwidth, each with the bytes that it reads and writes."""
    source = _random(buffer_bytes // 4, torch.float32, rig.device)
    target = source.clone()
    size = source.nbytes
    return {
        "read": (source.sum, size),
        "copy": (lambda: target.copy_(source), 2 * size),
        "add": (lambda: target.add_(source), 3 * size),
    }
