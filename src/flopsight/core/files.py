"""Reading the small files that people save: text, JSON, and tables from a spreadsheet."""

import io
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from flopsight.core.csv_rows import header_candidates, read_rows
from flopsight.core.errors import InputError
from flopsight.core.file_opening import DamagedArchive, as_text, open_bytes

MAX_BYTES = 16 * 2**20


def _read_bytes(path: Path) -> bytes:
    try:
        with open_bytes(path) as file:
            data = file.read(MAX_BYTES + 1)
    except DamagedArchive as damage:
        raise InputError(f"{damage} Copy it again.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of 16 MiB. Check that it is the right file.")
    return data


def _decode(data: bytes) -> str:
    with as_text(io.BytesIO(data)) as text:
        return text.read()


def read_text(path: Path) -> str:
    try:
        return _decode(_read_bytes(path))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as that.") from None


def read_json(path: Path) -> Any:
    data = _read_bytes(path)
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at line {error.lineno}, column {error.colno}"
    except UnicodeError:
        cause = "it is not UTF-8 text"
    except (ValueError, RecursionError):
        cause = "it is too deep"
    raise InputError(f"{path} is not valid JSON: {cause}. Repair it, or save it again.")


def column_name(cell: str) -> str:
    """A header's cell in snake case, so that `Memory (GB)` and `memory_gb` are one column."""
    return "_".join(re.findall(r"[a-z0-9]+", cell.lower()))


def read_table(path: Path, columns: Collection[str]) -> list[tuple[int, dict[str, str]]]:
    """The rows under the first line that names two of `columns`, each with its line number."""
    try:
        text = _decode(_read_bytes(path))
    except UnicodeError as error:
        raise InputError(f"{path} is not a UTF-8 table ({error}). Save it as CSV UTF-8.") from None
    for header in header_candidates(text):
        names = [column_name(cell) for cell in header.names]
        if len(set(names).intersection(columns)) >= 2:
            _, *rows = read_rows(io.StringIO(text), header, str(path))
            return [
                (line, {name: cell for name, cell in zip(names, cells, strict=False) if cell})
                for line, cells in rows
            ]
    raise InputError(f"{path} has no header row. Name its columns from: {', '.join(columns)}.")
