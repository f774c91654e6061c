"""Finding a CSV table's header and delimiter, and reading the rows under it."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from flopsight.core.errors import InputError

_DELIMITERS = ",;\t|"
_FIRST_LINES = 200
_SEARCHED_LINES = 30
_LONGEST_LINE = 2**16


class CsvHeader(NamedTuple):
    """A line that may name a table's columns, as split by one delimiter.

    `line_index` counts from 0. `next_width` is the number of cells in the next row that has any.
    """

    line_index: int
    delimiter: str
    names: list[str]
    next_width: int


def first_lines(text: str) -> dict[int, str]:
    """The lines that may hold a header, by their index. Rows of empty cells are left out."""
    lines = enumerate(text.split("\n", _FIRST_LINES)[:_FIRST_LINES])
    filled = ((index, line[:_LONGEST_LINE]) for index, line in lines if line.strip(' \t,;"'))
    return dict(islice(filled, _SEARCHED_LINES))


def header_candidates(text: str) -> Iterator[CsvHeader]:
    """Each of the first lines under each delimiter, since a title or notes may precede a table."""
    numbered = first_lines(text)
    lines = [f"{line}\n" for line in numbered.values()]
    for position, line_index in enumerate(numbered):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                rows = csv.reader(lines[position:], delimiter=delimiter, skipinitialspace=True)
                names = _stripped(next(rows))
                yield CsvHeader(line_index, delimiter, names, len(next(rows, ())))


def read_rows(
    lines: Iterable[str], header: CsvHeader, source: str
) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of the header, and then of each row under it that has any."""
    table = islice(lines, header.line_index, None)
    reader = csv.reader(table, delimiter=header.delimiter, skipinitialspace=True)
    try:
        names = _stripped(next(reader))
        yield header.line_index + 1, names
        for row in reader:
            line = header.line_index + reader.line_num
            cells = _stripped(row)
            if any(cells[len(names) :]):
                raise InputError(
                    f"{source}, line {line}: more cells than the header has columns. Put quotes "
                    "around a cell that holds the separator."
                )
            if any(cells):
                yield line, cells
    except csv.Error as error:
        line = header.line_index + reader.line_num
        raise InputError(f"{source}, line {line}: {error}. Save it as CSV again.") from None


def _stripped(cells: Sequence[str]) -> list[str]:
    return [cell.strip() for cell in cells]
