"""Devices from a table: the built-in catalogue and users' files share one format."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from flopsight.core import quantities
from flopsight.core.dtypes import BITS
from flopsight.core.errors import InputError
from flopsight.core.literals import PeakBasis
from flopsight.hardware.device import Device

_UNPUBLISHED = "?"


def read_devices(path: Path, basis: PeakBasis) -> list[Device]:
    """The devices of a CSV file, or of a JSON list of objects with the same keys."""
    from flopsight.hardware.catalogue_cells import read_device_rows

    rows = read_device_rows(path)
    if not rows:
        raise InputError(f"{path} lists no device. Add a row with an id and a peak, such as bf16.")
    devices: dict[str, Device] = {}
    for number, row in rows:
        try:
            device = device_of_row(row, basis, path)
            if devices.setdefault(device.id, device) != device:
                raise InputError(f"{device.id} is listed twice with different figures. Keep one.")
        except InputError as error:
            raise InputError(f"{path}, row {number}: {error}") from None
    return list(devices.values())


def _tflops(cell: str, column: str) -> float:
    return quantities.tflops(re.sub(r"(?i) ?tops$", "", cell), column)


def _watts(cell: str, column: str) -> float:
    return quantities.amount(re.sub(r"(?i) ?w(atts?)?$", "", cell), column)


def device_of_row(row: Mapping[str, str], basis: PeakBasis, path: Path) -> Device:
    """The device that a row's filled cells describe."""
    name = row.get("name") or row.get("id")
    if name is None:
        raise InputError("the device has no id or name. Add one.")

    def rates(prefix: str) -> dict[str, float]:
        given = {dtype: row.get(prefix + dtype, _UNPUBLISHED) for dtype in BITS}
        return {
            dtype: _tflops(value, prefix + dtype)
            for dtype, value in given.items()
            if value != _UNPUBLISHED
        }

    def number(column: str, parse: Callable[[str, str], float]) -> float | None:
        value = row.get(column, _UNPUBLISHED)
        return None if value == _UNPUBLISHED else float(parse(value, column))

    def count(column: str) -> int | None:
        value = number(column, quantities.count)
        return None if value is None else int(value)

    def names(column: str) -> tuple[str, ...]:
        return tuple(item.strip() for item in row.get(column, "").split(";") if item.strip())

    peaks = rates("")
    if not peaks:
        raise InputError(f"{name} has no peak. Give dense TFLOP/s under one of {', '.join(BITS)}.")
    boost_clock_hz = number("boost_mhz", quantities.megahertz)
    return Device(
        id=re.sub(r"\s+", "-", row.get("id", name).lower()),
        name=name,
        aliases=names("aliases"),
        driver_names=names("driver_names"),
        peak_flops_per_s=peaks,
        burst_flops_per_s=rates("burst_"),
        sustained_flops_per_s=rates("sustained_"),
        unpublished=tuple(dtype for dtype in BITS if row.get(dtype) == _UNPUBLISHED),
        sm_count=count("sm_count"),
        boost_clock_hz=boost_clock_hz,
        rated_clock_hz=number("rated_mhz", quantities.megahertz) or boost_clock_hz,
        memory_bytes=number("memory_gb", quantities.size),
        bandwidth_bytes_per_s=number("bandwidth_gbs", quantities.bandwidth),
        link_bytes_per_s=number("link_gbs", quantities.bandwidth),
        node_devices=count("node_devices"),
        linked_devices=count("linked_devices"),
        network_bytes_per_s=number("network_gbs", quantities.bandwidth),
        power_w=number("tdp_w", _watts),
        basis=basis,
        source=row.get("source", path.name),
        note=row.get("note"),
        unverified=names("unverified"),
    )
