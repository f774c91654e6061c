"""Large tables in CSV, TSV, JSON Lines or a JSON array, read as chunks of columns of text."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from flopsight.core.csv_rows import CsvHeader, first_lines, header_candidates, read_rows
from flopsight.core.files import column_name
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import plural
from flopsight.sources.json_arrays import BrokenArray, begins_array, read_array

_CELLS_IN_A_CHUNK = 400_000
_MAX_COLUMNS = 2000
_METRIC_NAME_COLUMNS = ("key", "tag", "metric", "metric_name", "name")
_NUMBER = re.compile(r"[\d\s.,]+")
_TOTAL = re.compile(r"(grand )?(total|sum|mean|average|median)s?:?$")

# A line number, and the cells by their column's name.
_NumberedRow = tuple[int, dict[str, str]]


class TableChunk(NamedTuple):
    """Consecutive rows: the line number of each, and the cells by column."""

    lines: list[int]
    columns: dict[str, list[str]]


class TableLayout(NamedTuple):
    """How a table is written: as CSV under a `header`, as one JSON array, or as JSON Lines."""

    header: CsvHeader | None
    is_array: bool = False

    @property
    def delimiter(self) -> str:
        return self.header.delimiter if self.header else ","

    def fills(self, text: str) -> bool:
        """Whether half of the lines are rows. A job may also print a table before its steps."""
        if self.is_array:
            return True
        sign_of_a_row = self.header.delimiter if self.header else "{"
        lines = [line for line in text.split("\n") if line.strip()]
        return sum(sign_of_a_row in line for line in lines) >= len(lines) / 2


def find_layout(text: str, is_header: Callable[[Sequence[str]], object]) -> TableLayout | None:
    """The layout of the table that `text` begins with. `is_header` judges a CSV's names."""
    lines = first_lines(text).values()
    has_object_lines = sum(bool(_json_object(line)) for line in lines) > len(lines) / 2
    if begins_array(text) and not (has_object_lines and len(lines) > 1):
        return TableLayout(None, is_array=True)
    if has_object_lines:
        return TableLayout(None)
    for header in header_candidates(text):
        has_columns = len(header.names) > 1 and header.next_width > 1
        has_number = any(_NUMBER.fullmatch(name) for name in header.names)
        if has_columns and not has_number and is_header(header.names):
            return TableLayout(header)
    return None


def read_chunks(
    blocks: Iterable[str], layout: TableLayout, source: str, findings: list[Finding]
) -> Iterator[TableChunk]:
    """The table's rows, of which the last chunk may have none. Damage is added to `findings`."""
    lines = chain.from_iterable(re.findall(r".*\n|.+", block) for block in blocks)
    if layout.header:
        rows = _csv_rows(lines, layout.header, source)
    elif layout.is_array:
        rows = _array_rows(blocks, source, findings)
    else:
        rows = _json_rows(lines, source, findings)
    pending: list[_NumberedRow] = []
    cell_count = 0
    for line, row in rows:
        _pivot_metric(row)
        pending.append((line, row))
        cell_count += len(row)
        if cell_count > _CELLS_IN_A_CHUNK:
            yield _by_column(pending)
            pending = []
            cell_count = 0
    yield _by_column(pending)


def _csv_rows(lines: Iterable[str], header: CsvHeader, source: str) -> Iterator[_NumberedRow]:
    rows = read_rows(lines, header, source)
    _, names = next(rows)
    for line, cells in rows:
        # A header may be repeated, and a total or a note may stand under the rows.
        if cells != names and not _is_note_or_total(cells):
            yield line, dict(zip(names, cells, strict=False))


def _is_note_or_total(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return len(filled) < 2 or bool(_TOTAL.match(filled[0].lower()))


def _json_rows(
    lines: Iterable[str], source: str, findings: list[Finding]
) -> Iterator[_NumberedRow]:
    first_broken = broken_count = 0
    for number, line in enumerate(lines, 1):
        entry = _json_object(line)
        if entry:
            yield number, dict(_flatten(entry))
        elif entry is None and "{" in line:
            first_broken = first_broken or number
            broken_count += 1
    if broken_count:
        findings.append(
            Code.LOG_DAMAGED.warning(
                message=f"{source} has {plural(broken_count, 'line')} that cannot be read as JSON, "
                f"the first at line {first_broken}. The report covers the rest.",
                action="Export it again, with one object on each line.",
            )
        )


def _array_rows(
    blocks: Iterable[str], source: str, findings: list[Finding]
) -> Iterator[_NumberedRow]:
    try:
        for line, entry in read_array(blocks, source):
            yield line, dict(_flatten(entry))
    except BrokenArray as broken:
        findings.append(
            Code.LOG_DAMAGED.warning(
                message=f"{source} is a JSON array that is cut off or damaged at line "
                f"{broken.line}. The report covers what comes before that.",
                action="Export it again.",
            )
        )


def _json_object(line: str) -> dict[str, Any] | None:
    """The object on a line of JSON Lines, or on a line of a JSON array."""
    try:
        value = json.loads(line.strip("[], \t\n"))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _flatten(entry: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """The scalars as text. Those of an object one level down are named `outer/inner`."""
    for key, value in entry.items():
        if isinstance(value, dict) and not prefix:
            yield from _flatten(value, f"{key}/")
        elif isinstance(value, str | int | float):
            yield prefix + key, str(value)


def _pivot_metric(row: dict[str, str]) -> None:
    """Turns `key=loss, value=2` into `loss=2`. MLflow and TensorBoard's readers write the first."""
    value_column = "value" if "value" in row else "Value"
    if value_column not in row:
        return
    name_column = next((name for name in row if column_name(name) in _METRIC_NAME_COLUMNS), None)
    if name_column:
        value = row.pop(value_column)
        row[row.pop(name_column)] = value


def _by_column(rows: list[_NumberedRow]) -> TableChunk:
    names = dict.fromkeys(name for _, row in rows for name in row if name)
    columns = {name: [row.get(name, "") for _, row in rows] for name in islice(names, _MAX_COLUMNS)}
    return TableChunk([line for line, _ in rows], columns)
