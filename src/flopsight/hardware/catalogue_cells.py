"""The rows of a devices file as plain cells, however a person or a spreadsheet wrote them."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from flopsight.core.dtypes import BITS
from flopsight.core.errors import InputError
from flopsight.core.files import TERMINAL_CODE, column_name, find_table, parse_json, read_text

_TEXT_COLUMNS = ("id", "name", "aliases", "driver_names", "source", "note", "unverified")
_AMOUNT_COLUMNS = (
    "sm_count boost_mhz rated_mhz memory_gb bandwidth_gbs link_gbs node_devices linked_devices "
    "network_gbs tdp_w"
).split()
_RATE_COLUMNS = [prefix + dtype for prefix in ("", "burst_", "sustained_") for dtype in BITS]
_NUMBER_COLUMNS = frozenset((*_AMOUNT_COLUMNS, *_RATE_COLUMNS))
_COLUMNS = _NUMBER_COLUMNS.union(_TEXT_COLUMNS)
_RATE_UNIT = re.compile(r"(_dense)?_(tflops|tflop_s|tops)$")
_ABSENT = {"", "-", "n/a", "#n/a", "na", "nan", "none", "null"}

# Either a number with three decimals, or thousands: 1,979 and 1.979.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}(?![\d.,]|[eE][+-]?\d)")
_HAS_DECIMAL_COMMA = re.compile(r"(\d*|\d{1,3}([. ']\d{3})+),\d+(?![\d.,])")
_HAS_DECIMAL_POINT = re.compile(r"(\d*|\d{1,3}([, ']\d{3})+)\.\d+(?![\d.,])")


class DeviceRow(NamedTuple):
    """A row's number in its file, and its cells by column. Empty cells are left out."""

    number: int
    cells: dict[str, str]


def read_device_rows(path: Path) -> list[DeviceRow]:
    """The rows of a table, or of a JSON list of objects. Their numbers have decimal points."""
    text = read_text(path)
    is_json = ".json" in map(str.lower, path.suffixes) or re.match(r"\s*(\[\s*)?\{", text)
    return _json_rows(text, path) if is_json else _table_rows(text, path)


def _json_rows(text: str, path: Path) -> list[DeviceRow]:
    data = parse_json(text, str(path))
    items = data.get("devices", [data]) if isinstance(data, dict) else data
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f'{path} must hold a list of objects like {{"id": "x1", "bf16": 400}}.')

    def cell(value: object) -> str:
        return ";".join(map(str, value)) if isinstance(value, list) else str(value)

    return [
        _row(number, _columns(item, path), map(cell, item.values()))
        for number, item in enumerate(items, start=1)
    ]


def _table_rows(text: str, path: Path) -> list[DeviceRow]:
    table = find_table(text, str(path), lambda name: _column(name) in _COLUMNS)
    if table is None:
        raise InputError(
            f"{path} has no header row. Name its columns id, name, and a dtype such as bf16 for "
            "each dense peak."
        )
    header, lines = table
    columns = _columns(header.names, path)
    rows = [_row(number, columns, cells) for number, cells in lines if cells != header.names]
    # A spreadsheet separates with semicolons where the comma is the decimal mark.
    return _with_decimal_points(rows, path, may_use_comma=header.delimiter == ";")


def _column(name: str) -> str:
    """A column's name without its unit, so that `BF16 (TFLOP/s)` is `bf16`."""
    return _RATE_UNIT.sub("", column_name(name)).replace("_gb_s", "_gbs")


def _columns(names: Collection[str], path: Path) -> list[str]:
    for name in names:
        if "Gb/s" in name and _column(name) in _COLUMNS:
            raise InputError(f"{path}: {name!r} is in bits. Give GB/s, which is an eighth of Gb/s.")
    columns = [_column(name) for name in names]
    for column in sorted(_COLUMNS.intersection(columns)):
        if columns.count(column) > 1:
            raise InputError(f"{path} has more than one column for {column}. Keep one.")
    return columns


def _row(number: int, columns: list[str], cells: Iterable[str]) -> DeviceRow:
    filled = ((column, _plain(cell)) for column, cell in zip(columns, cells, strict=False) if cell)
    return DeviceRow(number, {key: cell for key, cell in filled if cell.lower() not in _ABSENT})


def _plain(cell: str) -> str:
    """A cell on one line with ordinary spaces, and with no code that a terminal would act on."""
    if cell.isprintable():
        return cell.strip()
    text = " ".join(TERMINAL_CODE.sub("", cell).split())
    return "".join(filter(str.isprintable, text)).strip()


def _with_decimal_points(rows: list[DeviceRow], path: Path, may_use_comma: bool) -> list[DeviceRow]:
    """The rows with any decimal commas as points. The cells that are clear decide the others."""
    numbers = [
        (row, column, cell)
        for row in rows
        for column, cell in row.cells.items()
        if column in _NUMBER_COLUMNS and ("," in cell or "." in cell)
    ]
    clear = [cell for _, _, cell in numbers if not _AMBIGUOUS.match(cell)]
    uses_comma = any(map(_HAS_DECIMAL_COMMA.match, clear))
    if not (uses_comma or may_use_comma):
        return rows
    is_undecided = uses_comma == any(map(_HAS_DECIMAL_POINT.match, clear))
    for row, column, cell in numbers:
        is_ambiguous = _AMBIGUOUS.match(cell)
        if is_ambiguous and is_undecided:
            raise InputError(
                f"{path}, row {row.number}: {column} {cell[:40]!r} is ambiguous, since its comma "
                "or point could be a decimal mark or a thousands separator. Write thousands with "
                "no separator, and decimals with other than three digits."
            )
        if uses_comma and (is_ambiguous or _HAS_DECIMAL_COMMA.match(cell)):
            row.cells[column] = cell.replace(".", "").replace(",", ".")
    return rows
