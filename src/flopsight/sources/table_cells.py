"""A table's numbers and dates, as spreadsheets of any country write them."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

import msgspec
import numpy as np
from dateutil import parser

from flopsight.core.arrays import Floats
from flopsight.core.errors import InputError
from flopsight.sources.durations import parse_duration

_BLANK = {"", "nan", "n/a", "na", "null", "none", "-", "#n/a", "#div/0!", "#value!"}
_DIGIT_GROUPING = re.compile(r"[\s'\u2019_]")
_DIGITS_AND_SUFFIX = re.compile(r"([+-]?[\d.,]+(?:e[+-]?\d+)?)(%|ms|s|k|m|b)?")
_MULTIPLIERS = {"k": 1e3, "m": 1e6, "b": 1e9}
# In 1,234 the mark may be decimal, or may separate the thousands.
_AMBIGUOUS_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_TIME_COLUMN = re.compile(r"time|elapsed|duration|remaining|\beta\b", re.IGNORECASE)
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_DOTTED_DATE = re.compile(r"\d{1,2}\.\d{1,2}\.\d{2,4}")
_WRITTEN_DATE = re.compile(r"\d[-/:]\w|\d\.\d+\.\d{2}(\d\d)?\b|[A-Za-z]{3}")
_DAY_S = 86400
# Spreadsheets count days from 1899-12-30. These are the years 1995 to 2064.
_FIRST_SERIAL_DAY, _LAST_SERIAL_DAY = 35_000, 60_000
_SERIAL_DAY_OF_1970 = 25569

_decode_floats = msgspec.json.Decoder(list[float]).decode


def convert_each(convert: Callable[[Any], Any], texts: Sequence[str], fallback: Any) -> list[Any]:
    """Each text's value, or `fallback` where `convert` refuses it."""
    values = []
    for text in texts:
        try:
            values.append(convert(text))
        except ValueError:
            values.append(fallback)
    return values


def parse_floats(texts: Sequence[str]) -> Floats:
    """Plain numbers, with NaN for any other text."""
    # Decoding them as one JSON array, where they make one, takes a third of the time.
    with suppress(msgspec.DecodeError, UnicodeError):
        values = _decode_floats(f"[{','.join(texts)}]")
        if len(values) == len(texts):
            return np.fromiter(values, float, len(values))
    return np.array(convert_each(float, texts, np.nan), float)


def _decimal_mark_of(digits: str) -> str | None:
    """The decimal mark, if this number shows which it is."""
    marks: list[str] = re.findall("[.,]", digits)
    if not marks or _AMBIGUOUS_MARK.fullmatch(digits):
        return None
    if len(marks) > 1 and len(set(marks)) == 1:
        # A mark that is repeated separates the thousands.
        return "," if marks[0] == "." else "."
    return marks[-1]


class CellParser:
    """Parses the columns of one table. A decimal mark that one cell shows holds for them all.

    Its methods take a column's name, its cells and their line numbers, which errors cite.
    """

    def __init__(self, source: str, delimiter: str) -> None:
        self._source = source
        self._delimiter = delimiter
        self._decimal_mark: str | None = None
        self._day_first: bool | None = None

    def learn_decimal_mark(self, cells: Iterable[str]) -> None:
        if self._decimal_mark:
            return
        marks = []
        for cell in filter(None, cells):
            number = _DIGITS_AND_SUFFIX.fullmatch(_DIGIT_GROUPING.sub("", cell.lower()))
            if number and not _DOTTED_DATE.fullmatch(number[1]):
                marks.append(_decimal_mark_of(number[1]))
        if any(marks):
            self._decimal_mark = max(".,", key=marks.count)

    def numbers(
        self, name: str, cells: Sequence[str], lines: Sequence[int], unit_s: float = 1
    ) -> Floats:
        """A column of numbers. A cell with a unit of time is converted to the column's `unit_s`."""
        # Where semicolons separate the cells, a point may well separate the thousands.
        if self._decimal_mark == "." or (self._decimal_mark is None and self._delimiter != ";"):
            values = parse_floats(cells)
        else:
            values = np.full(len(cells), np.nan)
        for index in np.flatnonzero(np.isnan(values)).tolist():
            values[index] = self._number(name, cells[index], lines[index], unit_s)
        return values

    def _number(self, name: str, cell: str, line: int, unit_s: float) -> float:
        text = _DIGIT_GROUPING.sub("", cell.lower())
        if not text.isascii():
            text = text.translate(_FULL_WIDTH)
        if text in _BLANK:
            return np.nan
        number = _DIGITS_AND_SUFFIX.fullmatch(text)
        if number is None:
            if (duration_s := parse_duration(cell)) is not None:
                return duration_s / unit_s
            raise self._error(name, cell, line, "is not a number. Correct it, or empty the cell.")
        digits, suffix = number.groups()
        mark = _decimal_mark_of(digits) or self._decimal_mark
        is_ambiguous = "," in digits or ("." in digits and self._delimiter == ";")
        if mark is None and self._delimiter != "," and is_ambiguous:
            problem = (
                "is ambiguous, since its comma or point could be a decimal mark or a thousands "
                "separator. Save it with commas between the cells, and a point for decimals."
            )
            raise self._error(name, cell, line, problem)
        thousands_mark = "." if mark == "," else ","
        digits = digits.replace(thousands_mark, "").replace(",", ".")
        scale = {**_MULTIPLIERS, "s": 1 / unit_s, "ms": 1e-3 / unit_s}.get(suffix, 1)
        if cell.rstrip().endswith("m") and _TIME_COLUMN.search(name):
            scale = 60 / unit_s  # In any other column, 5m is five million.
        return float(parse_floats([digits])[0] * scale)

    def timestamps(self, name: str, cells: Sequence[str], lines: Sequence[int]) -> Floats | None:
        """A column as seconds since 1970, or None if it has numbers too small to be dates."""
        first = next((cell for cell in cells if cell.strip().lower() not in _BLANK), "0")
        if not _WRITTEN_DATE.search(first):
            return _numeric_timestamps(name, self.numbers(name, cells, lines))
        if re.match(r"\s*\d{4}", first):
            return self._dates(name, cells, lines, day_first=False)
        if self._day_first is not None:
            return self._dates(name, cells, lines, self._day_first)

        # Only the time between rows matters, and it must run one way.
        dates = {order: self._dates(name, cells, lines, order) for order in (False, True)}
        gaps = {order: np.diff(times[np.isfinite(times)]) for order, times in dates.items()}
        orders = [order for order, gap in gaps.items() if (gap >= 0).all() or (gap <= 0).all()]
        if len(orders) < 2 or np.allclose(gaps[False], gaps[True]):
            return dates[orders[0] if orders else False]
        # The likely order is that in which midnight passed between two rows, and not a month.
        day_first = min(orders, key=lambda order: abs(gaps[order]).max())
        if abs(gaps[day_first]).max() > _DAY_S:
            raise InputError(
                f"{self._source}: the dates in the column {name!r}, such as {first!r}, could "
                "be day first or month first. Save them as 2025-03-04 12:00:00."
            )
        self._day_first = day_first
        return dates[day_first]

    def _dates(
        self, name: str, cells: Sequence[str], lines: Sequence[int], day_first: bool
    ) -> Floats:
        timestamps = np.full(len(cells), np.nan)
        for index, cell in enumerate(cells):
            if cell.strip().lower() in _BLANK:
                continue
            try:
                timestamps[index] = _parse_date(cell, day_first)
            except (ValueError, OverflowError):
                problem = "is not a date. Write it as 2025-03-04 12:00:00, or empty the cell."
                raise self._error(name, cell, lines[index], problem) from None
        return timestamps

    def _error(self, name: str, cell: str, line: int, problem: str) -> InputError:
        return InputError(
            f"{self._source}, line {line}: {cell[:40]!r} in the column {name!r} {problem}"
        )


def _parse_date(cell: str, day_first: bool) -> float:
    """Seconds since 1970. A date with no time zone, or with an unknown one, is taken as UTC."""
    try:
        date = datetime.fromisoformat(cell)
    except ValueError:
        date = parser.parse(cell[:80], dayfirst=day_first, tzinfos=lambda _, offset: offset or 0)
    return date.replace(tzinfo=date.tzinfo or timezone.utc).timestamp()


def _numeric_timestamps(name: str, values: Floats) -> Floats | None:
    """Seconds since 1970, from a spreadsheet's serial days or from Unix time in any unit."""
    largest = float(np.nanmax(values, initial=0))
    if _FIRST_SERIAL_DAY < largest < _LAST_SERIAL_DAY and name.strip().lower() != "time":
        return (values - _SERIAL_DAY_OF_1970) * _DAY_S
    if largest <= 1e8:
        return None
    # Seconds have 9 to 11 digits, milliseconds three more, and so on.
    units_per_s: int = 1000 ** ((len(f"{largest:.0f}") - 9) // 3)
    return values / units_per_s
