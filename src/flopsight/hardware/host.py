"""This machine's processor and memory, as Linux describes them. Elsewhere little is known."""

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_USUAL_CACHE = 64 * 2**20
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
    found = re.search(rf"^{label}\s*(\d+)", _text(path), re.MULTILINE)
    return int(found[1]) if found else None


def executes(dtype: str) -> bool:
    """Whether the CPU has instructions that multiply in this precision."""
    if platform.system() == "Darwin":
        return dtype == "fp32" or (platform.machine() == "arm64" and dtype in ("fp16", "int8"))
    flags = set(_text("/proc/cpuinfo").split())
    return dtype == "fp32" or not flags.isdisjoint(_INSTRUCTIONS.get(dtype, ()))


def cache_bytes() -> int:
    """All of the second and third levels."""
    caches = {
        (index.name, _text(index / "shared_cpu_list")): _number(index / "size") or 0
        for index in _CPUS.glob("cpu[0-9]*/cache/index[23]")
    }
    return sum(caches.values()) * 1024 or _USUAL_CACHE


def clock_hz() -> float | None:
    kilohertz = _number(_CPUS / "cpu0/cpufreq/scaling_cur_freq")
    return kilohertz * 1e3 if kilohertz else None


def free_bytes() -> int | None:
    """The least of the machine's room and that of this process's control groups."""
    available = _number("/proc/meminfo", "MemAvailable:")
    rooms = [] if available is None else [available * 1024]
    for line in _text("/proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            limit = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (Path(name), *Path(name).parents):
                folder = Path(f"/sys/fs/cgroup/{controllers}/{group}")
                if most := _number(folder / limit):
                    used = _number(folder / "memory.stat", "(?:anon|total_rss) ") or 0
                    rooms.append(max(0, most - used))
    return min(rooms, default=None)


@contextmanager
def memory_limit(more_bytes: int) -> Iterator[None]:
    """An allocation past so much more fails, where Linux would grant it and then kill the job."""
    held = _number("/proc/self/status", "VmData:")
    if held is None:
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = held * 1024 + more_bytes
    with suppress(ValueError):
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
