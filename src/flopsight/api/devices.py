"""`list_devices`: the catalogue of devices, and those that this machine has."""

from typing import Annotated

from flopsight.api.options.declaration import Option, with_options
from flopsight.api.options.shared import DevicesFile
from flopsight.bench.cpu import cpu_peak
from flopsight.bench.peak import LOCAL
from flopsight.core.dtypes import dtype_name
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding, by_severity
from flopsight.hardware import catalogue, detect, peaks
from flopsight.hardware.device import Device, LocalDevice
from flopsight.reports.results.devices import Devices


@with_options
def list_devices(
    name: str | None = None,
    *,
    dtype: Annotated[
        str | None, Option("DTYPE", "list only the devices that have this dtype")
    ] = None,
    devices_file: DevicesFile = None,
) -> Devices:
    """The whole catalogue of devices, or the entry that `name` stands for.

    `cpu` measures this machine's processor, and `local` is its first GPU, or else that.
    """
    known = catalogue.catalogue(devices_file)
    precision = None if dtype is None else dtype_name(dtype)
    local, findings = _local_devices(known)
    if name is None:
        devices = [d for d in known if precision is None or precision in d.peak_flops_per_s]
    else:
        if name.lower() in LOCAL:
            name = local[0].id or local[0].name
        device = _measure_cpu(precision) if name.lower() == "cpu" else catalogue.find(name, known)
        if precision:
            peaks.rate(device, precision)  # It raises if the device has no such dtype.
        devices = [device]
    return Devices(devices=tuple(devices), local=tuple(local), findings=by_severity(findings))


def _local_devices(known: tuple[Device, ...]) -> tuple[list[LocalDevice], list[Finding]]:
    """This machine's GPUs, with their ids where the catalogue has them, or else its CPU."""
    local = []
    findings = []
    for gpu in detect.gpus():
        try:
            entry, gpu_findings = peaks.identify(gpu, known)
        except InputError:
            local.append(gpu)
        else:
            local.append(LocalDevice(name=gpu.name, sm_count=gpu.sm_count, id=entry.id))
            findings += gpu_findings
    return local or [detect.cpu()], findings


def _measure_cpu(dtype: str | None) -> Device:
    peak = cpu_peak(dtype)
    return Device(
        id="cpu",
        name=peak.device_name or "CPU",
        peak_flops_per_s={peak.dtype: peak.flops_per_s},
        basis=peak.basis,
        source=f"measured as the {peak.source}",
    )
