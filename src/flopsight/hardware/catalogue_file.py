"""Devices from a table: the built-in catalogue and users' files share one format."""

import re
from collections.abc import Mapping
from pathlib import Path

from flopsight.core import quantities
from flopsight.core.dtypes import BITS
from flopsight.core.errors import InputError
from flopsight.core.files import column_name, read_json, read_table
from flopsight.core.literals import PeakBasis
from flopsight.hardware.device import Device

COLUMNS = ("id", "name", *BITS, "aliases", "driver_names", "sm_count", "memory_gb", "source")
_UNPUBLISHED = "?"
_ABSENT = {"-", "n/a", "na", "none", "null"}


def read_devices(path: Path, basis: PeakBasis) -> list[Device]:
    """The devices of a CSV file, or of a JSON list of objects with the same keys."""
    rows = _json_rows(path) if path.suffix.lower() == ".json" else read_table(path, COLUMNS)
    if not rows:
        raise InputError(f"{path} lists no device. Add a row with an id and a peak, such as bf16.")
    devices: dict[str, Device] = {}
    for number, row in rows:
        try:
            device = _device(row, basis, path)
            if devices.setdefault(device.id, device) != device:
                raise InputError(f"{device.id} is listed twice with different figures. Keep one.")
        except InputError as error:
            raise InputError(f"{path}, row {number}: {error}") from None
    return list(devices.values())


def _json_rows(path: Path) -> list[tuple[int, dict[str, str]]]:
    data = read_json(path)
    items = data.get("devices", [data]) if isinstance(data, dict) else data
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f'{path} must hold a list of objects like {{"id": "x1", "bf16": 400}}.')

    def cell(value: object) -> str:
        return ";".join(map(str, value)) if isinstance(value, list) else str(value).strip()

    rows = ({column_name(key): cell(value) for key, value in item.items()} for item in items)
    return list(enumerate(rows, start=1))


def _device(cells: Mapping[str, str], basis: PeakBasis, path: Path) -> Device:
    row = {
        key.removesuffix("_tflops"): value
        for key, value in cells.items()
        if value and value.lower() not in _ABSENT
    }
    name = row.get("name") or row.get("id")
    if name is None:
        raise InputError("the device has no id or name. Add one.")

    def rates(prefix: str) -> dict[str, float]:
        given = {dtype: row.get(prefix + dtype, _UNPUBLISHED) for dtype in BITS}
        return {
            dtype: quantities.tflops(value, prefix + dtype)
            for dtype, value in given.items()
            if value != _UNPUBLISHED
        }

    def number(column: str, unit: float) -> float | None:
        value = row.get(column, _UNPUBLISHED)
        return None if value == _UNPUBLISHED else quantities.amount(value, column) * unit

    def names(column: str) -> tuple[str, ...]:
        return tuple(item.strip() for item in row.get(column, "").split(";") if item.strip())

    peaks = rates("")
    if not peaks:
        raise InputError(f"{name} has no peak. Give dense TFLOP/s under one of {', '.join(BITS)}.")
    sm_count = number("sm_count", 1)
    return Device(
        id=re.sub(r"\s+", "-", row.get("id", name).lower()),
        name=name,
        aliases=names("aliases"),
        driver_names=names("driver_names"),
        peak_flops_per_s=peaks,
        burst_flops_per_s=rates("burst_"),
        sustained_flops_per_s=rates("sustained_"),
        unpublished=tuple(dtype for dtype in BITS if row.get(dtype) == _UNPUBLISHED),
        sm_count=None if sm_count is None else int(sm_count),
        boost_clock_hz=number("boost_mhz", 1e6),
        rated_clock_hz=number("rated_mhz", 1e6) or number("boost_mhz", 1e6),
        memory_bytes=number("memory_gb", 1e9),
        bandwidth_bytes_per_s=number("bandwidth_gbs", 1e9),
        link_bytes_per_s=number("link_gbs", 1e9),
        power_w=number("tdp_w", 1),
        basis=basis,
        source=row.get("source", path.name),
        note=row.get("note"),
        unverified=names("unverified"),
    )
