"""Reading the small files that people save: JSON, and tables from a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from flopsight.core.errors import InputError

MAX_BYTES = 16 * 2**20
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 20


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of 16 MiB. Check that it is the right file.")
    return data


def read_text(path: Path) -> str:
    try:
        return io.StringIO(_read(path).decode("utf-8-sig"), newline=None).read()
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as that.") from None


def read_json(path: Path) -> Any:
    data = _read(path)
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at line {error.lineno}, column {error.colno}"
    except (ValueError, RecursionError) as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else "it is too deep"
    raise InputError(f"{path} is not valid JSON: {cause}. Repair it, or save it again.")


def column_name(cell: str) -> str:
    """`Memory (GB)` and `memory_gb` are one column."""
    return "_".join(re.findall(r"[a-z0-9]+", cell.lower()))


def read_table(path: Path, columns: Collection[str]) -> list[tuple[int, dict[str, str]]]:
    """The rows under the first line that names two of `columns`, each with its line number."""
    try:
        text = _read(path).decode("utf-8-sig")
        for delimiter in _DELIMITERS:
            reader = csv.reader(
                io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
            )
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
            rows = [(line, row) for line, row in rows if any(row)]
            for index, (_, row) in enumerate(rows[:_HEADER_SEARCH_ROWS]):
                header = [column_name(cell) for cell in row]
                if len(set(header).intersection(columns)) >= 2:
                    return [_row(path, header, *numbered) for numbered in rows[index + 1 :]]
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"{path} is not a UTF-8 table ({error}). Save it as CSV UTF-8.") from None
    raise InputError(f"{path} has no header row. Name its columns from: {', '.join(columns)}.")


def _row(path: Path, header: list[str], line: int, cells: list[str]) -> tuple[int, dict[str, str]]:
    if any(cells[len(header) :]):
        raise InputError(
            f"{path}, line {line}: more cells than the header has columns. "
            "Put quotes round a cell that holds the separator."
        )
    return line, {name: cell for name, cell in zip(header, cells, strict=False) if cell}
