"""The document of `devices`: one device in full, or a table of the catalogue."""

from collections.abc import Mapping, Sequence

from flopsight.core.quantities import figures
from flopsight.hardware.device import Device, LocalDevice
from flopsight.reports.document import Block, Document, Facts, Paragraph, Table
from flopsight.reports.results.devices import Devices
from flopsight.reports.wording.findings import plain_document

_TABLE_DTYPES = ("tf32", "fp16", "bf16", "fp8", "fp4")


def document(result: Devices) -> Document:
    blocks: list[Block]
    if len(result.devices) == 1:
        (device,) = result.devices
        headline = f"{device.name} ({device.id})"
        blocks = [_device_facts(device)]
    else:
        headline = "Dense peaks of one device, in TFLOP/s"
        key = Paragraph("- the device lacks it   ? no rate is published   * unverified", "dim")
        blocks = [_catalogue_table(result.devices), key]
    if all(device.id != "cpu" for device in result.devices):
        blocks.append(Facts([("this machine", _local_device(local)) for local in result.local]))
    return plain_document(headline, blocks, result.findings)


def _catalogue_table(devices: Sequence[Device]) -> Table:
    rows = []
    for device in devices:
        rates = device.peak_flops_per_s
        peaks = [_cell(device, dtype, rates.get(dtype), 1e12) for dtype in _TABLE_DTYPES]
        memory = _cell(device, "memory_gb", device.memory_bytes, 1e9)
        bandwidth = _cell(device, "bandwidth_gbs", device.bandwidth_bytes_per_s, 1e9)
        rows.append([device.id, *peaks, memory, bandwidth])
    return Table(["id", *_TABLE_DTYPES, "GB", "GB/s"], rows)


def _cell(device: Device, catalogue_column: str, value: float | None, unit: float) -> str:
    if value is None:
        return "?" if catalogue_column in device.unpublished else "-"
    mark = "*" if catalogue_column in device.unverified else ""
    return figures(value / unit) + mark


def _device_facts(device: Device) -> Facts:
    peak_label = "measured peak" if device.basis == "measured" else "dense peak"
    facts = {
        peak_label: _rates(device.peak_flops_per_s),
        "no published rate": ", ".join(device.unpublished),
        "matmul, burst": _rates(device.burst_flops_per_s),
        "matmul, sustained": _rates(device.sustained_flops_per_s),
        "memory": _amount(device.memory_bytes, 1e9, "GB"),
        "bandwidth": _amount(device.bandwidth_bytes_per_s, 1e9, "GB/s"),
        "link": _amount(device.link_bytes_per_s, 1e9, "GB/s, both directions"),
        "SMs": _amount(device.sm_count, 1, ""),
        "boost clock": _amount(device.boost_clock_hz, 1e6, "MHz"),
        "peak is rated at": _amount(device.rated_clock_hz, 1e6, "MHz"),
        "power": _amount(device.power_w, 1, "W"),
        "also called": ", ".join(device.aliases),
        "driver names": ", ".join(device.driver_names),
        "note": device.note or "",
        "unverified": ", ".join(device.unverified),
        "source": device.source,
    }
    return Facts([(label, value) for label, value in facts.items() if value])


def _rates(by_dtype: Mapping[str, float]) -> str:
    rates = [f"{dtype} {figures(rate / 1e12)}" for dtype, rate in by_dtype.items()]
    return f"{', '.join(rates)} TFLOP/s" if rates else ""


def _amount(value: float | None, unit: float, unit_name: str) -> str:
    return f"{figures(value / unit)} {unit_name}" if value else ""


def _local_device(device: LocalDevice) -> str:
    if device.id == "cpu":
        return f"{device.name} (cpu): `flopsight devices cpu` measures its peak"
    entry = device.id or "not in the catalogue: give --peak-tflops"
    return f"{device.name}, {device.sm_count} SMs ({entry})"
