"""A CPU has no datasheet peak, so it is measured with a short matmul run, and cached."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from flopsight.bench.search import Multiplier, search
from flopsight.bench.window import Run, timed
from flopsight.core.errors import InputError
from flopsight.core.peak import Peak
from flopsight.core.quantities import plural
from flopsight.hardware import detect, host
from flopsight.reports.results.benchmark import Shape

_BUDGET_S = 0.7
_MOST_ELEMENTS = 2**23
_OWN_CORES, _DOUBTFUL_S = 0.7, 1800
_MOST_BUFFER, _ROW = 2**30, 4096


def cpu_peak(dtype: str | None, *, use_torch: bool = True) -> Peak:
    """The fastest matmul that this process's threads reach."""
    dtype = dtype or "fp32"
    library, multiplier = _library(dtype, use_torch)
    name = detect.cpu().name
    # Ranks on one host share its cores, so their number is part of what was measured.
    key = f"{name} {dtype} {library} {os.environ.get('LOCAL_WORLD_SIZE', 1)}"
    flops_per_s = _once(
        key, lambda: search(multiplier, _BUDGET_S, _MOST_ELEMENTS).flops_per_s, multiplier.units
    )
    return Peak(
        device="cpu",
        device_name=name,
        dtype=dtype,
        flops_per_s=flops_per_s,
        basis="measured",
        source=f"fastest matmul with {library}",
    )


def cpu_bandwidth() -> float:
    """Bytes a second that all cores read, as decode does: by a matrix times a vector."""

    def measure() -> float:
        import numpy as np

        rows = min(_MOST_BUFFER, 6 * host.cache_bytes()) // 4 // _ROW
        matrix, vector = np.ones((rows, _ROW), np.float32), np.ones(_ROW, np.float32)
        return matrix.nbytes / min(timed(lambda: matrix @ vector, tuple, 1) for _ in range(20))

    return _once(f"{detect.cpu().name} bandwidth {os.cpu_count()}", measure, os.cpu_count() or 1)


def _once(key: str, measure: Callable[[], float], threads: int) -> float:
    """What was measured while other work had the cores is too low, and is not kept for long."""
    path = _cache_folder() / f"cpu-{hashlib.sha256(key.encode()).hexdigest()[:16]}.txt"
    doubtful = path.with_suffix(".busy")
    with contextlib.suppress(OSError):
        if time.time() - doubtful.stat().st_mtime > _DOUBTFUL_S:
            doubtful.unlink()
    if (rate := _cached(path) or _cached(doubtful)) is None:
        start, used_s = time.perf_counter(), time.process_time()
        rate = measure()
        share = (time.process_time() - used_s) / (time.perf_counter() - start) / threads
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_text(repr(rate))
            draft.replace(path if share > _OWN_CORES else doubtful)
    return rate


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
        from flopsight.bench import device, kernels

        rig = device.chosen("cpu")
        library = f"torch {rig.software()['torch']} on {plural(rig.units, 'thread')}"
        # A peak is the most that there can be, so the cache is left to help.
        return library, kernels.Products(rig, dtype, cache_bytes=0)
    if dtype in ("fp32", "fp64"):
        import numpy as np

        return f"numpy {np.__version__} on {os.cpu_count()} cores", _Numpy(f"float{dtype[2:]}")
    raise InputError(
        f"measuring this CPU's {dtype} peak needs torch. Install the `torch` extra, or give "
        "--peak-tflops."
    )


class _Numpy:
    tile, units, is_gpu = (192, 192), os.cpu_count() or 1, False

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def wait(self) -> None:
        pass

    def product(self, shape: Shape) -> Run:
        import numpy as np

        drawn = np.random.default_rng(0).random(4099).astype(self._dtype)
        a, b = np.resize(drawn, (shape.m, shape.k)), np.resize(drawn, (shape.n, shape.k)).T
        result = np.ones((shape.m, shape.n), self._dtype)
        return lambda: np.matmul(a, b, out=result)
