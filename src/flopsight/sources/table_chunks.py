"""CSV, TSV and JSON Lines as chunks of text cells under their names."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.files import column_name
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import plural

_DELIMITERS = ",;\t|"
_SEARCHED_LINES = 30
_CHUNK_CELLS = 400_000
_KEYS = ("key", "tag", "metric", "metric_name", "name")


class Chunk(NamedTuple):
    lines: list[int]
    columns: dict[str, list[str]]


class Layout(NamedTuple):
    """`header` is the index of the line that names the columns. JSON Lines has no `delimiter`."""

    delimiter: str | None
    header: int = 0

    def fills(self, text: str) -> bool:
        """A job may print a table before its steps."""
        lines = [line for line in text.split("\n") if line.strip()]
        return sum((self.delimiter or "{") in line for line in lines) >= len(lines) / 2


def layout_of(text: str, knows: Callable[[Sequence[str]], object]) -> Layout | None:
    """Whether the text begins as a table does, under a header whose names one `knows`."""
    lines = [line[: 2**16] for line in text.split("\n", 200)[:200]]
    filled = [(index, line) for index, line in enumerate(lines) if line.strip(' \t,;"')]
    filled = filled[:_SEARCHED_LINES]
    objects = [found for _, line in filled if (found := _object(line))]
    if len(objects) > len(filled) / 2:
        return Layout(None)
    for (index, line), (_, below) in pairwise(filled):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                cells, under = (
                    next(csv.reader([each], delimiter=delimiter)) for each in (line, below)
                )
                words = not any(re.fullmatch(r"[\d\s.,]+", cell) for cell in cells)
                if words and min(len(cells), len(under)) > 1 and knows(cells):
                    return Layout(delimiter, index)
    return None


def _object(line: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        return found if isinstance(found := json.loads(line.strip("[], \t\n")), dict) else None
    return None


def chunks(
    blocks: Iterable[str], layout: Layout, source: str, findings: list[Finding]
) -> Iterator[Chunk]:
    lines = chain.from_iterable(re.findall(r".*\n|.+", block) for block in blocks)
    if layout.delimiter:
        rows = _delimited(islice(lines, layout.header, None), layout, source)
    else:
        rows = _objects(lines, source, findings)
    held: list[tuple[int, dict[str, str]]] = []
    cells = 0
    for line, row in rows:
        held.append((line, _wide(row)))
        if (cells := cells + len(row)) > _CHUNK_CELLS:
            yield _chunk(held)
            held, cells = [], 0
    yield _chunk(held)


def _objects(
    lines: Iterable[str], source: str, findings: list[Finding]
) -> Iterator[tuple[int, dict[str, str]]]:
    first = broken = 0
    for number, line in enumerate(lines, 1):
        if found := _object(line):
            yield number, dict(_flat(found))
        elif found is None and "{" in line:
            first, broken = first or number, broken + 1
    if broken:
        findings.append(
            Code.LOG_DAMAGED.warning(
                message=f"{source} has {plural(broken, 'line')} that cannot be read as JSON, "
                f"the first at line {first}. The report is of the rest.",
                action="Export it again, with one object on each line.",
            )
        )


def _delimited(
    lines: Iterable[str], layout: Layout, source: str
) -> Iterator[tuple[int, dict[str, str]]]:
    assert layout.delimiter
    reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True)
    try:
        header = [cell.strip() for cell in next(reader)]
        for row in reader:
            line, row = reader.line_num + layout.header, [cell.strip() for cell in row]
            if any(row[len(header) :]):
                raise InputError(
                    f"{source}, line {line}: more cells than the header has columns. Put quotes "
                    "round a cell that holds the separator."
                )
            # A header may be repeated, and a total or a note may stand under the rows.
            if row != header and not _is_note(row):
                yield line, dict(zip(header, row, strict=False))
    except csv.Error as error:
        where = f"{source}, line {reader.line_num + layout.header}"
        raise InputError(f"{where}: {error}. Save it as CSV again.") from None


def _is_note(row: list[str]) -> bool:
    filled = [cell for cell in row if cell]
    summed = filled and re.match(
        r"(grand )?(total|sum|mean|average|median)s?:?$", filled[0].lower()
    )
    return len(filled) < 2 or bool(summed)


def _flat(found: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in found.items():
        if isinstance(value, dict) and not prefix:
            yield from _flat(value, f"{key}/")
        elif isinstance(value, str | int | float):
            yield prefix + key, str(value)


def _wide(row: dict[str, str]) -> dict[str, str]:
    """MLflow and TensorBoard's readers give each metric a row of its own, with its name."""
    value = next((name for name in ("value", "Value") if name in row), None)
    key = next((name for name in row if column_name(name) in _KEYS), None) if value else None
    if key and value:
        row[row.pop(key)] = row.pop(value)
    return row


def _chunk(held: list[tuple[int, dict[str, str]]]) -> Chunk:
    found = dict.fromkeys(name for _, row in held for name in row if name)
    columns = {name: [row.get(name, "") for _, row in held] for name in islice(found, 2000)}
    return Chunk([line for line, _ in held], columns)
