"""Step lines in order: each step once, however many ranks print it, and each restart apart."""

import numpy as np

from flopsight.core.arrays import Floats
from flopsight.core.errors import InputError
from flopsight.sources.logs import speed
from flopsight.sources.logs.lines import Rows, length, taken
from flopsight.sources.logs.log import Facts, Start
from flopsight.sources.logs.steady import Fold

MOST_STARTS = 2000
# A late line of another rank has about the time of its step. A restart's is later.
_RESTART_S = 2
_CLOCKS_DIFFER_S = 60
# With no timestamps, a line may be this many lines late and still be another rank's.
_LATE_LINES = 2.5


class Starts:
    def __init__(self, source: str, warm_up: int = 1) -> None:
        self.basis: speed.Basis | None = None
        self._source, self._warm_up = source, warm_up
        self._done: list[Start] = []
        self._fold: Fold | None = None
        self._began = np.nan
        self._facts, self._stamps = Facts(), np.zeros(0)
        self._top, self._top_at, self._interval = -1.0, np.nan, np.inf

    def begin(self, facts: Facts, stamps: Floats) -> None:
        """The next line is a start's first. What its header does not say is as it was."""
        if self._fold:
            self._done.append(self._fold.finish())
        if len(self._done) >= MOST_STARTS:
            raise InputError(
                f"the steps in {self._source} begin again over {MOST_STARTS:,} times. If it mixes "
                "several jobs' lines, give those of one."
            )
        self._fold, self._facts, self._stamps = None, facts.filled(self._facts), stamps
        self._top, self._top_at = -1.0, np.nan

    def add(self, rows: Rows) -> None:
        self.basis = basis = self.basis or speed.choose(rows)
        if basis is None:
            return
        rows = taken(rows, basis.usable(rows))
        while count := length(rows):
            count, new = self._continuing(rows) if basis.order else (count, slice(None))
            if count:
                self._fold = self._fold or Fold(self._facts, self._stamps, basis, self._warm_up)
                self._fold.add(taken(rows, new))
            if count < length(rows):
                self.begin(Facts(), np.zeros(0))
            rows = taken(rows, slice(count, None))

    def _continuing(self, rows: Rows) -> tuple[int, object]:
        """How many lines are of this start, and which of those are the first of their step."""
        assert self.basis and self.basis.order
        steps = np.append(self._top, rows[self.basis.order])
        at = np.append(self._top_at, rows.get("at", np.full(length(rows), np.nan)))
        self._began = float(at[1]) if self._top < 0 else self._began
        tops = np.maximum.accumulate(steps)
        new = np.append(True, steps[1:] > tops[:-1])
        if len(gaps := np.diff(steps[new & (steps >= 0)])):
            self._interval = float(np.median(gaps))
        holder = np.maximum.accumulate(np.arange(len(steps)) * new)
        behind, later_s = tops - steps, at - at[holder]
        far = behind > _LATE_LINES * self._interval
        by_clock = (abs(later_s) > _CLOCKS_DIFFER_S) & (behind == 0)
        # A rank's output may come in blocks, but none of it is older than the start.
        by_clock |= far & (at < self._began - _CLOCKS_DIFFER_S)
        by_clock |= (behind > 0) & (later_s > _RESTART_S)
        restarts = np.flatnonzero((~new & np.where(np.isnan(later_s), far, by_clock))[1:])
        count = int(restarts[0]) if len(restarts) else length(rows)
        self._top, self._top_at = tops[count], at[holder[count]]
        return count, np.flatnonzero(new[1 : count + 1])

    def finish(self, facts: Facts) -> tuple[Start, ...]:
        """`facts` were printed after the last line, and fill in what no header said."""
        self.begin(Facts(), np.zeros(0))
        for start in self._done[-1:]:
            start.facts = start.facts.filled(facts)
        return tuple(start for start in self._done if start.usual.seconds > 0)
