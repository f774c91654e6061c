"""A CPU has no datasheet peak, so it is measured with a short matmul run, and cached."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from flopsight.core.errors import InputError
from flopsight.core.peak import Peak
from flopsight.devices import detect

_SIZES = (256, 512, 1024, 2048)
_SECONDS_PER_SIZE = 0.15

Multiplier = Callable[[int], Callable[[], object]]


def cpu_peak(dtype: str | None, *, use_torch: bool = True) -> Peak:
    """The fastest square matmul that this process's threads reach."""
    dtype = dtype or "fp32"
    library, multiplier = _library(dtype, use_torch)
    name = detect.cpu().name
    # Ranks on one host share its cores, so their number is part of what was measured.
    key = f"{name} {dtype} {library} {os.environ.get('LOCAL_WORLD_SIZE', 1)}"
    path = _cache_folder() / f"cpu-{hashlib.sha256(key.encode()).hexdigest()[:16]}.txt"
    flops_per_s = _cached(path)
    if flops_per_s is None:
        flops_per_s = _measure(multiplier)
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_text(repr(flops_per_s))
            draft.replace(path)
    return Peak(
        device="cpu",
        device_name=name,
        dtype=dtype,
        flops_per_s=flops_per_s,
        basis="measured",
        source=f"fastest square matmul with {library}",
    )


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flopsight"


def _cached(path: Path) -> float | None:
    try:
        flops_per_s = float(path.read_text())
    except (OSError, ValueError):
        return None
    return flops_per_s if 0 < flops_per_s < 1e18 else None


def _library(dtype: str, use_torch: bool) -> tuple[str, Multiplier]:
    if dtype not in ("fp64", "fp32", "bf16", "fp16"):
        raise InputError(f"a CPU has no native {dtype} matmul. Use --dtype fp32, bf16 or fp16.")
    if use_torch and find_spec("torch"):
        from flopsight.pytorch import matmul

        return matmul.describe(), lambda size: matmul.square(size, dtype)
    if dtype in ("fp32", "fp64"):
        import numpy as np

        def square(size: int) -> Callable[[], object]:
            a = np.random.default_rng(0).random((size, size)).astype(f"float{dtype[2:]}")
            b = a.copy()
            return lambda: a @ b

        return f"numpy {np.__version__} on {os.cpu_count()} cores", square
    raise InputError(
        f"measuring this CPU's {dtype} peak needs torch. Install the `torch` extra, or give "
        "--peak-tflops."
    )


def _measure(multiplier: Multiplier) -> float:
    best = 0.0
    for size in _SIZES:
        flops = 2 * size**3
        if best and flops / best > 2 * _SECONDS_PER_SIZE:
            break
        multiply = multiplier(size)
        deadline = time.perf_counter() + _SECONDS_PER_SIZE
        runs = 0
        while runs < 2 or time.perf_counter() < deadline:
            start = time.perf_counter()
            multiply()
            best = max(best, flops / (time.perf_counter() - start))
            runs += 1
    return best
