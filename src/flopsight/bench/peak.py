"""From the device options to a Peak: looked up, given, detected or measured."""

import os
from contextlib import suppress
from dataclasses import replace

from flopsight.core import quantities
from flopsight.core.dtypes import dtype_name
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.peak import CpuLibrary, DeviceMemory, Peak
from flopsight.core.quantities import Quantity
from flopsight.hardware import catalogue, peaks
from flopsight.hardware.device import LocalDevice

LOCAL = ("local", "auto")


def resolve_peak(
    device: str | LocalDevice | None,
    dtype: object = None,
    peak_tflops: Quantity | None = None,
    devices_file: str | os.PathLike[str] | None = None,
    *,
    library: CpuLibrary = "torch",
) -> Peak:
    """The peak of a device: a typed name, `cpu`, `local`, or one that was detected."""
    precision = None if dtype is None else dtype_name(dtype)
    given = None if peak_tflops is None else quantities.tflops(peak_tflops, "--peak-tflops")
    if not isinstance(device, str | LocalDevice | None):
        raise InputError(f"the device is {device!r}. Give its name, such as h100, or local.")
    if device is None:
        if given is None:
            raise InputError(
                "no device was given. Give --device (such as h100, or local for this machine's) or "
                "--peak-tflops."
            )
        return peaks.user_peak(given, None, None, precision)
    if isinstance(device, str) and device.lower() in LOCAL:
        from flopsight.hardware import detect

        device = (detect.gpus() or [detect.cpu()])[0]
    if _is_cpu(device):
        if given is None:
            from flopsight.bench.cpu import cpu_peak

            return cpu_peak(precision, library=library)
        return replace(peaks.user_peak(given, None, "CPU", precision or "fp32"), device="cpu")

    entry = catalogue.built_in_by_alias(device, devices_file) if isinstance(device, str) else None
    findings: list[Finding] = []
    if entry is None:
        devices = catalogue.catalogue(devices_file)
        try:
            if isinstance(device, str):
                entry = catalogue.find(device, devices)
            else:
                entry, findings = peaks.identify(device, devices)
        except InputError:
            if given is None:
                raise
    if given is not None:
        label = device if isinstance(device, str) else device.name
        return peaks.user_peak(given, entry, label, precision)
    assert entry is not None
    return peaks.datasheet_peak(entry, precision, findings)


def _is_cpu(device: str | LocalDevice) -> bool:
    return (device.lower() if isinstance(device, str) else device.id) == "cpu"


def resolve_observed_peak(
    device: str | LocalDevice | None,
    dtype: str | None,
    peak_tflops: Quantity | None = None,
    devices_file: str | os.PathLike[str] | None = None,
    *,
    library: CpuLibrary = "torch",
) -> Peak:
    """The peak for a dtype that a meter saw. Torch allows TF32 anywhere, but it may run as fp32."""
    if dtype == "tf32" and device is not None and not _is_cpu(device):
        with suppress(InputError):
            return resolve_peak(device, dtype, peak_tflops, devices_file, library=library)
    dtype = "fp32" if dtype == "tf32" else dtype
    return resolve_peak(device, dtype, peak_tflops, devices_file, library=library)


def resolve_memory(
    peak: Peak | None,
    bandwidth_gbs: Quantity | None = None,
    measured: float | None = None,
    devices_file: str | os.PathLike[str] | None = None,
) -> DeviceMemory | None:
    """A device's memory. Its bandwidth is the user's, the datasheet's, `measured` or this CPU's."""
    device = peak.device if peak else None
    entry = None
    if device != "cpu":
        entry = catalogue.find_printed_name(device, catalogue.catalogue(devices_file))
    size = entry.memory_bytes if entry else None
    if bandwidth_gbs is not None:
        given = quantities.bandwidth(bandwidth_gbs, "--bandwidth-gbs")
        return DeviceMemory(bytes_per_s=given, basis="user", size_bytes=size)
    if entry and entry.bandwidth_bytes_per_s:
        return DeviceMemory(
            bytes_per_s=entry.bandwidth_bytes_per_s, basis="datasheet", size_bytes=size
        )
    if device == "cpu" and not measured:
        from flopsight.bench.cpu import cpu_bandwidth

        measured = cpu_bandwidth()
    return (
        DeviceMemory(bytes_per_s=measured, basis="measured", size_bytes=size) if measured else None
    )
