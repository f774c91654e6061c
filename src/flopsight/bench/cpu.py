"""A CPU has no datasheet peak, so it is measured with a short matmul run, and cached."""

import contextlib
import hashlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from timeit import repeat

from flopsight.bench.search import CPU_TILE, Multiplier, search
from flopsight.bench.window import Operation
from flopsight.core.errors import InputError
from flopsight.core.peak import CpuLibrary, Peak
from flopsight.core.quantities import plural
from flopsight.hardware import detect, host
from flopsight.reports.results.benchmark import MatmulShape

_BUDGET_S = 0.7
# JAX compiles for each shape, within its budget.
_JAX_BUDGET_S, _LONGEST_JAX_S = 1.5, 60
_MOST_ELEMENTS = 2**23
# A rate that was measured with less of the cores' time is too low, and is cached only briefly.
_LEAST_CPU_SHARE = 0.7
_BUSY_CACHE_S = 1800
_MOST_MATRIX_BYTES = 2**30
_ROW_LENGTH = 4096


def cpu_peak(dtype: str | None, *, library: CpuLibrary = "torch") -> Peak:
    """The fastest matmul that `library` reaches on this process's threads, or else numpy."""
    dtype = dtype or "fp32"
    if library == "jax" and dtype != "fp64":
        dtype = "fp32"  # XLA multiplies narrower floats in that.
    if library == "jax" and find_spec("jax"):
        description = _jax_description()
        flops_per_s = _cached_rate(_peak_key(dtype, description)) or _measure_jax_apart(dtype)
    else:
        description, multiplier = _library(dtype, use_torch=library != "numpy")
        flops_per_s = _measure_peak(dtype, description, multiplier)
    return Peak(
        device="cpu",
        device_name=detect.cpu().name,
        dtype=dtype,
        flops_per_s=flops_per_s,
        basis="measured",
        source=f"fastest matmul with {description}",
    )


def _peak_key(dtype: str, description: str) -> str:
    """Ranks on one host share its cores, so their number is part of what was measured."""
    return f"{detect.cpu().name} {dtype} {description} {os.environ.get('LOCAL_WORLD_SIZE', 1)}"


def _measure_peak(
    dtype: str, description: str, multiplier: Multiplier, budget_s: float = _BUDGET_S
) -> float:
    return _measure_once(
        _peak_key(dtype, description),
        lambda: search(multiplier, budget_s, _MOST_ELEMENTS).flops_per_s,
        multiplier.units,
    )


def _jax_description() -> str:
    return f"JAX {version('jax')} on {os.cpu_count()} cores"


def _measure_jax_apart(dtype: str) -> float:
    """In a process of its own, so that the job compiles nothing more than it would alone."""
    settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("JAX_", "XLA_", "FLOPSIGHT_"))
    }
    command = [sys.executable, "-m", __name__, dtype]
    try:
        finished = subprocess.run(
            command,
            env=environment | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_LONGEST_JAX_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    else:
        if finished.returncode == 0:
            return float(finished.stdout.split()[-1])
        cause = finished.stderr.strip().rpartition("\n")[2]
    raise InputError(f"JAX could not measure this CPU ({cause}). Give --peak-tflops.")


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
    if rate := _cached_rate(key):
        return rate
    path = _cache_path(key)
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    rate = measure()
    cpu_share = (time.process_time() - cpu_start) / (time.perf_counter() - wall_start) / threads
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(repr(rate))
        draft.replace(path if cpu_share > _LEAST_CPU_SHARE else path.with_suffix(".busy"))
    return rate


def _cached_rate(key: str) -> float | None:
    path = _cache_path(key)
    busy_path = path.with_suffix(".busy")
    with contextlib.suppress(OSError):
        if time.time() - busy_path.stat().st_mtime > _BUSY_CACHE_S:
            busy_path.unlink()
    return _read_rate(path) or _read_rate(busy_path)


def _cache_path(key: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flopsight"
    return folder / f"cpu-{hashlib.sha256(key.encode()).hexdigest()[:16]}.txt"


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


class _JaxMatmuls(_NumpyMatmuls):
    def matmul(self, shape: MatmulShape) -> Operation:
        import jax
        import numpy as np

        values = np.random.default_rng(0).random(4099).astype(self._dtype)
        a = jax.device_put(np.resize(values, (shape.m, shape.k)))
        b = jax.device_put(np.resize(values, (shape.k, shape.n)))
        return lambda: jax.lax.dot(a, b).block_until_ready()


if __name__ == "__main__":
    _dtype = sys.argv[1]
    _matmuls = _JaxMatmuls(f"float{_dtype[2:]}")
    print(_measure_peak(_dtype, _jax_description(), _matmuls, _JAX_BUDGET_S))
