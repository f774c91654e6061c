"""A CPU has no datasheet peak, so it is measured with a short matmul run, and cached."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from timeit import repeat

from flopsight.bench.search import CPU_TILE, Multiplier, search
from flopsight.bench.window import Operation
from flopsight.core.errors import InputError
from flopsight.core.peak import Peak
from flopsight.core.quantities import plural
from flopsight.hardware import detect, host
from flopsight.reports.results.benchmark import MatmulShape

_BUDGET_S = 0.7
_MOST_ELEMENTS = 2**23
# A rate that was measured with less of the cores' time is too low, and is cached only briefly.
_LEAST_CPU_SHARE = 0.7
_BUSY_CACHE_S = 1800
_MOST_MATRIX_BYTES = 2**30
_ROW_LENGTH = 4096


def cpu_peak(dtype: str | None, *, use_torch: bool = True) -> Peak:
    """The fastest matmul that this process's threads reach."""
    dtype = dtype or "fp32"
    library, multiplier = _library(dtype, use_torch)
    name = detect.cpu().name
    # Ranks on one host share its cores, so their number is part of what was measured.
    key = f"{name} {dtype} {library} {os.environ.get('LOCAL_WORLD_SIZE', 1)}"
    flops_per_s = _measure_once(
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

        rows = min(_MOST_MATRIX_BYTES, 6 * host.cache_bytes()) // 4 // _ROW_LENGTH
        matrix, vector = np.ones((rows, _ROW_LENGTH), np.float32), np.ones(_ROW_LENGTH, np.float32)
        return matrix.nbytes / min(repeat(lambda: matrix @ vector, number=1, repeat=20))

    return _measure_once(
        f"{detect.cpu().name} bandwidth {os.cpu_count()}", measure, os.cpu_count() or 1
    )


def _measure_once(key: str, measure: Callable[[], float], threads: int) -> float:
    """The rate that is cached on disk under `key`, or else a new measurement of it."""
    path = _cache_folder() / f"cpu-{hashlib.sha256(key.encode()).hexdigest()[:16]}.txt"
    busy_path = path.with_suffix(".busy")
    with contextlib.suppress(OSError):
        if time.time() - busy_path.stat().st_mtime > _BUSY_CACHE_S:
            busy_path.unlink()
    if rate := _read_rate(path) or _read_rate(busy_path):
        return rate
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    rate = measure()
    cpu_share = (time.process_time() - cpu_start) / (time.perf_counter() - wall_start) / threads
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(repr(rate))
        draft.replace(path if cpu_share > _LEAST_CPU_SHARE else busy_path)
    return rate


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flopsight"


def _read_rate(path: Path) -> float | None:
    try:
        flops_per_s = float(path.read_text())
    except (OSError, ValueError):
        return None
    return flops_per_s if 0 < flops_per_s < 1e18 else None


def _library(dtype: str, use_torch: bool) -> tuple[str, Multiplier]:
    """A description of the library to measure with, and its matmuls."""
    if dtype not in ("fp64", "fp32", "bf16", "fp16"):
        raise InputError(f"a CPU has no native {dtype} matmul. Use --dtype fp32, bf16 or fp16.")
    if use_torch and find_spec("torch"):
        from flopsight.bench import device, kernels

        rig = device.select_device("cpu")
        library = f"torch {rig.software()['torch']} on {plural(rig.units, 'thread')}"
        # A peak is the most that there can be, so the cache is left to help.
        return library, kernels.TorchMatmuls(rig, dtype, cache_bytes=0)
    if dtype in ("fp32", "fp64"):
        import numpy as np

        return f"numpy {np.__version__} on {os.cpu_count()} cores", _NumpyMatmuls(
            f"float{dtype[2:]}"
        )
    raise InputError(
        f"measuring this CPU's {dtype} peak needs torch. Install the `torch` extra, or give "
        "--peak-tflops."
    )


class _NumpyMatmuls:
    tile = CPU_TILE
    units = os.cpu_count() or 1
    is_gpu = False

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def wait(self) -> None:
        pass

    def matmul(self, shape: MatmulShape) -> Operation:
        import numpy as np

        values = np.random.default_rng(0).random(4099).astype(self._dtype)
        a, b = np.resize(values, (shape.m, shape.k)), np.resize(values, (shape.n, shape.k)).T
        result = np.ones((shape.m, shape.n), self._dtype)
        return lambda: np.matmul(a, b, out=result)
