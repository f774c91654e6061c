"""What this machine has, asked of the GPU driver directly so that torch need not load."""

import ctypes
import platform
from pathlib import Path
from typing import NamedTuple

from flopsight.hardware.device import LocalDevice


class _DriverApi(NamedTuple):
    """A vendor's driver API: the prefix of its functions, and the libraries that may hold it."""

    prefix: str
    libraries: tuple[str, ...]
    sm_count_attribute: int


_DRIVERS = (
    _DriverApi("cu", ("libcuda.so.1", "nvcuda.dll"), 16),
    _DriverApi("hip", ("libamdhip64.so", "/opt/rocm/lib/libamdhip64.so"), 63),
)


def gpus() -> list[LocalDevice]:
    """The GPUs that this process may use, in CUDA's order. No context is created."""
    for driver in _DRIVERS:
        for name in driver.libraries:
            try:
                devices = _list_gpus(ctypes.CDLL(name), driver)
            except (OSError, AttributeError):
                continue
            if devices:
                return devices
    return []


def _list_gpus(library: ctypes.CDLL, driver: _DriverApi) -> list[LocalDevice]:
    def call(function: str, *args: object) -> None:
        if status := getattr(library, driver.prefix + function)(*args):
            raise OSError(f"{function} returned {status}")

    call("Init", 0)
    count, handle, sm_count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    call("DeviceGetCount" if driver.prefix == "cu" else "GetDeviceCount", ctypes.byref(count))
    devices = []
    for index in range(count.value):
        name = ctypes.create_string_buffer(256)
        call("DeviceGet", ctypes.byref(handle), index)
        call("DeviceGetName", name, len(name), handle)
        call("DeviceGetAttribute", ctypes.byref(sm_count), driver.sm_count_attribute, handle)
        devices.append(
            LocalDevice(name=name.value.decode(errors="replace"), sm_count=sm_count.value)
        )
    return devices


def cpu() -> LocalDevice:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return LocalDevice(name=next(names, platform.processor() or platform.machine()), id="cpu")
