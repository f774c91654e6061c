"""The matmul that a CPU's peak is measured with."""

from collections.abc import Callable

import torch

from flopsight.core.quantities import plural

_DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def describe() -> str:
    return f"torch {torch.__version__} on {plural(torch.get_num_threads(), 'thread')}"


def square(size: int, dtype: str) -> Callable[[], object]:
    """A product of two random matrices, drawn without touching the job's random state."""
    generator = torch.Generator().manual_seed(0)
    a, b, out = torch.randn(3, size, size, generator=generator, device="cpu").to(_DTYPES[dtype])
    # `out=` also keeps an enclosing autocast from changing the precision.
    return lambda: torch.mm(a, b, out=out)
