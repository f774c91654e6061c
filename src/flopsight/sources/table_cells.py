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

_BLANK = {"", "nan", "n/a", "na", "null", "none", "-", "#n/a", "#div/0!", "#value!"}
_SPACES = re.compile(r"[\s'\u2019_]")
_PARTS = re.compile(r"([+-]?[\d.,]+(?:e[+-]?\d+)?)(%|ms|s|k|m|b)?")
_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9}
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DAY_S = 86400
# Spreadsheets count days from 1899-12-30. These are the years 1995 to 2064.
_SERIAL_DAYS, _DAYS_TO_1970 = (35_000, 60_000), 25569


_decode = msgspec.json.Decoder(list[float]).decode


def each_of(convert: Callable[[Any], Any], texts: Sequence[str], blank: Any) -> list[Any]:
    def one(text: str) -> Any:
        with suppress(ValueError):
            return convert(text)
        return blank

    return list(map(one, texts))


def numbers(texts: Sequence[str]) -> Floats:
    """Read as one JSON array where they make one, which takes a third of the time."""
    with suppress(msgspec.DecodeError, UnicodeError):
        if len(values := _decode(f"[{','.join(texts)}]")) == len(texts):
            return np.fromiter(values, float, len(values))
    return np.array(each_of(float, texts, np.nan), float)


def _mark(digits: str) -> str | None:
    """The decimal mark, if this number shows it."""
    marks = re.findall("[.,]", digits)
    if not marks or _EITHER.fullmatch(digits) or not re.fullmatch(r"[+-]?[\d.,e+-]+", digits):
        return None
    return {".": ",", ",": "."}[marks[0]] if len(marks) > 1 == len(set(marks)) else marks[-1]


class Cells:
    """Reads the columns of one table. A decimal mark that one cell shows holds for them all."""

    def __init__(self, source: str, delimiter: str) -> None:
        self._source, self._delimiter = source, delimiter
        self._decimal: str | None = None
        self._day_first: bool | None = None

    def learn(self, cells: Iterable[str]) -> None:
        if self._decimal is None:
            parts = (_PARTS.fullmatch(_SPACES.sub("", cell.lower())) for cell in cells if cell)
            dated = re.compile(r"\d{1,2}\.\d{1,2}\.\d{2,4}").fullmatch
            marks = [_mark(part[1]) for part in parts if part and not dated(part[1])]
            self._decimal = max(".,", key=marks.count) if any(marks) else None

    def numbers(
        self, name: str, cells: Sequence[str], lines: Sequence[int], unit_s: float
    ) -> Floats:
        """`unit_s` is the column's unit of time, which a cell's own unit overrides."""
        # Where semicolons part the cells, a point may well part the thousands.
        plain = self._decimal == "." or (self._decimal is None and self._delimiter != ";")
        values = numbers(cells) if plain else np.full(len(cells), np.nan)
        for index in np.flatnonzero(np.isnan(values)).tolist():
            values[index] = self._number(name, cells[index], lines[index], unit_s)
        return values

    def _number(self, name: str, cell: str, line: int, unit_s: float) -> float:
        text = _SPACES.sub("", cell.lower())
        if text in _BLANK:
            return np.nan
        if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d(?:[.,]\d+)?)", text):
            hours, minutes, seconds = (float(part.replace(",", ".")) for part in clock.groups())
            return (3600 * hours + 60 * minutes + seconds) / unit_s
        where = f"{self._source}, line {line}: {cell[:40]!r} in the column {name!r}"
        if (parts := _PARTS.fullmatch(text)) is None:
            raise InputError(f"{where} is no number. Correct it, or empty the cell.")
        digits, suffix = parts.groups()
        decimal = _mark(digits) or self._decimal or ("." if self._delimiter == "," else None)
        if decimal is None and ("," in digits or ("." in digits and self._delimiter == ";")):
            raise InputError(
                f"{where} is ambiguous, since its mark could be a decimal mark or a thousands "
                "separator. Save it with commas between the cells, and a point for decimals."
            )
        digits = digits.replace("." if decimal == "," else ",", "").replace(",", ".")
        scale = {**_SUFFIXES, "s": 1 / unit_s, "ms": 1e-3 / unit_s}.get(suffix, 1)
        return float(numbers([digits])[0] * scale)

    def moments(self, name: str, cells: Sequence[str], lines: Sequence[int]) -> Floats | None:
        """Seconds since 1970, or None if these are numbers that are too small to be dates."""
        first = next((cell for cell in cells if cell.strip().lower() not in _BLANK), "0")
        if not re.search(r"\d[-/:]\w|\d\.\d+\.\d{2}(\d\d)?\b|[A-Za-z]{3}", first):
            values = self.numbers(name, cells, lines, 1)
            size = float(np.nanmax(values, initial=0))
            if _SERIAL_DAYS[0] < size < _SERIAL_DAYS[1] and name.strip().lower() != "time":
                return (values - _DAYS_TO_1970) * _DAY_S
            return values / 1000 ** ((len(f"{size:.0f}") - 9) // 3) if size > 1e8 else None
        orders = (False, True) if self._day_first is None else (self._day_first,)
        if re.match(r"\s*\d{4}", first):
            orders = (False,)
        read = {order: self._dates(name, cells, lines, order) for order in orders}
        # Only the time between rows matters, and it must run one way.
        gaps = {order: np.diff(dates[np.isfinite(dates)]) for order, dates in read.items()}
        rising = [order for order in orders if (gaps[order] >= 0).all() or (gaps[order] <= 0).all()]
        if len(rising) > 1 and not np.allclose(gaps[False], gaps[True]):
            if min(abs(gap).max() for gap in gaps.values()) > _DAY_S:
                raise InputError(
                    f"{self._source}: the dates in the column {name!r}, such as {first!r}, could "
                    "be day first or month first. Save them as 2025-03-04 12:00:00."
                )
            # Midnight passed between two rows, and not a month.
            self._day_first = min(rising, key=lambda order: abs(gaps[order]).max())
            return read[self._day_first]
        return read[(rising or orders)[0]]

    def _dates(
        self, name: str, cells: Sequence[str], lines: Sequence[int], day_first: bool
    ) -> Floats:
        moments = np.full(len(cells), np.nan)
        for index, cell in enumerate(cells):
            if cell.strip().lower() in _BLANK:
                continue
            try:
                try:
                    moment = datetime.fromisoformat(cell)
                except ValueError:
                    moment = parser.parse(
                        cell[:80], dayfirst=day_first, tzinfos=lambda _, at: at or 0
                    )
                moments[index] = moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
            except (ValueError, OverflowError):
                raise InputError(
                    f"{self._source}, line {lines[index]}: {cell[:40]!r} in the column {name!r} is "
                    "no date. Write it as 2025-03-04 12:00:00, or empty the cell."
                ) from None
        return moments
