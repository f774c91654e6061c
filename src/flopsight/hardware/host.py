"""This machine's processor and memory, as Linux describes them. Elsewhere little is known."""

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DEFAULT_CACHE_BYTES = 64 * 2**20
_CPUS = Path("/sys/devices/system/cpu")
_INSTRUCTIONS = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"},
    "int8": {"avx512_vnni", "avx_vnni", "amx_int8", "asimddp"},
}


def _text(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _number(path: str | Path, label: str = "") -> int | None:
    """The first number in a file that starts a line, or follows the `label` that starts one."""
    match = re.search(rf"^{label}\s*(\d+)", _text(path), re.MULTILINE)
    return int(match[1]) if match else None


def supports(dtype: str) -> bool:
    """Whether the CPU has instructions that multiply in this precision."""
    if platform.system() == "Darwin":
        return dtype == "fp32" or (platform.machine() == "arm64" and dtype in ("fp16", "int8"))
    flags = set(_text("/proc/cpuinfo").split())
    return dtype == "fp32" or not flags.isdisjoint(_INSTRUCTIONS.get(dtype, ()))


def cache_bytes() -> int:
    """The size of all L2 and L3 caches together."""
    caches = {
        (index.name, _text(index / "shared_cpu_list")): _number(index / "size") or 0
        for index in _CPUS.glob("cpu[0-9]*/cache/index[23]")
    }
    return sum(caches.values()) * 1024 or _DEFAULT_CACHE_BYTES


def clock_hz() -> float | None:
    kilohertz = _number(_CPUS / "cpu0/cpufreq/scaling_cur_freq")
    return kilohertz * 1e3 if kilohertz else None


def free_bytes() -> int | None:
    """The memory that is left, on the machine and under this process's cgroup limits."""
    available = _number("/proc/meminfo", "MemAvailable:")
    free = [] if available is None else [available * 1024]
    for line in _text("/proc/self/cgroup").splitlines():
        # Version 2 of cgroups names no controllers.
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            limit_file = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (Path(name), *Path(name).parents):
                folder = Path(f"/sys/fs/cgroup/{controllers}/{group}")
                if limit := _number(folder / limit_file):
                    used = _number(folder / "memory.stat", "(?:anon|total_rss) ") or 0
                    free.append(max(0, limit - used))
    return min(free, default=None)


@contextmanager
def memory_limit(more_bytes: int) -> Iterator[None]:
    """Make allocations fail after `more_bytes`, where Linux would grant them and kill the job."""
    used_kib = _number("/proc/self/status", "VmData:")
    if used_kib is None:
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = used_kib * 1024 + more_bytes
    with suppress(ValueError):
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
