"""The lines of a block of a log, found with numpy. Making a string of each would take longer."""

from collections.abc import Iterator

import numpy as np

from flopsight.core.arrays import Ints


class Lines:
    """The lines of an ASCII `text` that are not empty. `codes` are its bytes."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.codes = np.frombuffer(text.encode("ascii"), np.uint8)
        breaks = np.flatnonzero(self.codes == ord("\n"))
        starts, ends = np.append(0, breaks + 1), np.append(breaks, len(text))
        is_filled = ends > starts
        self._starts, self._ends = starts[is_filled], ends[is_filled]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> str:
        return self.text[self._starts[index] : self._ends[index]]

    def __iter__(self) -> Iterator[str]:
        return filter(None, self.text.split("\n"))

    def holding(self, *phrases: str) -> Ints:
        """The indices of the lines that hold any of the phrases, in order."""
        holds = np.zeros(len(self), bool)
        for phrase in phrases:
            # One character is found many times faster than a phrase.
            if all(character in self.text for character in phrase) and phrase in self.text:
                holds[self.line_of(self.positions_of(phrase))] = True
        return np.flatnonzero(holds)

    def positions_of(self, phrase: str) -> Ints:
        first, *others = phrase.encode("ascii")
        positions = np.flatnonzero(self.codes[: len(self.codes) - len(others)] == first)
        for offset, code in enumerate(others, 1):
            positions = positions[self.codes[offset:][positions] == code]
        return positions

    def line_of(self, positions: Ints) -> Ints:
        """`positions` are in order. Mostly each line has one, and then nothing is searched."""
        starts, ends = self._starts, self._ends
        if len(positions) == len(self) and ((starts <= positions) & (positions < ends)).all():
            return np.arange(len(self))
        return np.searchsorted(ends, positions)

    def select(self, indices: Ints) -> "Lines":
        """`indices` are in order, and none is there twice."""
        if len(indices) == len(self):
            return self
        spans = zip(self._starts[indices].tolist(), self._ends[indices].tolist(), strict=True)
        return Lines("\n".join([self.text[start:end] for start, end in spans]))

    def text_of(self, first: int, end: int) -> str:
        """The lines from `first` to the one before `end`, with the empty lines around them."""
        start = self._ends[first - 1] + 1 if first else 0
        stop = max(start, self._starts[end] - 1) if end < len(self) else len(self.text)
        return self.text[start:stop]
