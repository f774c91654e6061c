"""The counters of tqdm's frames, as in `18%|##   | 12/100 [01:02<07:35,  5.17s/it]`.

A log may have tens of millions of frames, so all those of a block are read at once with numpy.
"""

import re

import numpy as np
from numpy.typing import NDArray

from flopsight.core.arrays import Flags, Ints
from flopsight.sources.logs.lines import Lines
from flopsight.sources.logs.step_lines import Rows

_LONGEST_NUMBER = 15
_BARE_COUNTER = re.compile(r"% (?=\d{1,15}/\d{1,15} \[)")


def with_empty_bars(text: str) -> str:
    """Put a bar in the frames that tqdm draws with none, as with `ncols=0` or in Colab."""
    return _BARE_COUNTER.sub("%|| ", text)


def parse_bar_counters(lines: Lines) -> Rows:
    """The `step`, `total` and `clock` of each line's first frame."""
    reader = _BackwardReader(lines, lines.positions_of("<"))
    seconds = reader.number(most_digits=2)
    reader.expect(":")
    minutes = reader.number(most_digits=2)
    hours = reader.number_before(":")
    reader.expect(" [")
    total = reader.number()
    reader.expect("/")
    step = reader.number()
    reader.expect("| ")

    frames = np.flatnonzero(reader.matches)
    line = lines.line_of(reader.positions[frames] + 1)
    is_first_of_line = np.diff(line, prepend=-1) > 0
    frames, line = frames[is_first_of_line], line[is_first_of_line]
    rows = Rows()
    clock = 3600 * hours + 60 * minutes + seconds
    for column, values in (("step", step), ("total", total), ("clock", clock)):
        rows[column] = np.full(len(lines), np.nan)
        rows[column][line] = values[frames]
    return rows


class _BackwardReader:
    """Reads leftwards from many places in a text. Each place `matches` until a reading fails."""

    def __init__(self, lines: Lines, starts: Ints) -> None:
        self._codes = lines.codes
        # That of the next character to read. Before the text's start, nothing matches.
        self.positions = starts - 1
        self.matches = np.ones(len(starts), bool)

    def expect(self, text: str) -> None:
        for character in reversed(text):
            self.matches &= (self._next() == ord(character)) & (self.positions >= 0)
            self.positions -= 1

    def number(self, most_digits: int = _LONGEST_NUMBER) -> Ints:
        return self._digits(np.ones(len(self.positions), bool), most_digits)

    def number_before(self, separator: str) -> Ints:
        """0 where the separator does not come next."""
        has_number = self._next() == ord(separator)
        self.positions -= has_number
        return self._digits(has_number, _LONGEST_NUMBER)

    def _digits(self, is_wanted: Flags, most_digits: int) -> Ints:
        values, first_positions = np.zeros(len(is_wanted), np.int64), self.positions.copy()
        is_reading = is_wanted & self.matches
        for place in range(most_digits):
            digits = self._next() - np.uint8(ord("0"))
            is_reading &= digits < 10
            if not is_reading.any():
                break
            values += (digits * is_reading).astype(np.int64) * 10**place
            self.positions -= is_reading
        self.matches &= ~is_wanted | (self.positions < first_positions)
        return values

    def _next(self) -> NDArray[np.uint8]:
        return self._codes.take(self.positions, mode="clip")
