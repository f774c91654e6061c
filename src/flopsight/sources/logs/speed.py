"""Each line's work and time, from whichever columns a log has."""

from typing import NamedTuple

import numpy as np

from flopsight.core.arrays import Flags, Floats
from flopsight.sources.logs.lines import Rows, length
from flopsight.sources.logs.log import DEVICE_TOKENS, SEQUENCES, STEPS, TOKENS

_SIZES = {
    "tokens": TOKENS,
    "tokens_seen": TOKENS,
    "sequences": SEQUENCES,
    "sequences_seen": SEQUENCES,
}
_RATES = {
    "tokens_per_s": TOKENS,
    "device_tokens_per_s": DEVICE_TOKENS,
    "sequences_per_s": SEQUENCES,
}
_MEANS = {f"mean_{name}": unit for name, unit in _RATES.items()}
_CLOCKS = ("elapsed", "clock", "at")
_FRESH = 1.5


class Basis(NamedTuple):
    """The columns that give the time, the work, the order of the lines, and the wall clock."""

    time: str
    work: str | None
    order: str | None
    wall: str | None

    @property
    def unit(self) -> str:
        return (_SIZES | _RATES | _MEANS).get(self.work or self.time, STEPS)

    @property
    def timed(self) -> bool:
        return self.work is not None or self.time in ("step_s", *_CLOCKS)

    @property
    def numbered(self) -> bool:
        return self.order == "step"

    @property
    def per_step(self) -> bool:
        return self.numbered or self.order is None

    @property
    def clocked(self) -> bool:
        """Whether the work between two timestamps is known."""
        return bool(self.wall) and (self.numbered or str(self.work).endswith("_seen"))

    def usable(self, rows: Rows) -> Flags:
        """The lines that have what is needed, and no placeholder such as 0 or -1 for it."""
        good = np.ones(length(rows), bool)
        for name in filter(None, (self.time, self.work, self.order)):
            column = rows.get(name, np.full(len(good), np.nan))
            good &= np.isfinite(column) & (
                column >= 0 if name in (*_CLOCKS, "step") else column > 0
            )
        return good


def choose(rows: Rows) -> Basis | None:
    """A log's own time for a step comes first, then its rates, then its clocks."""
    counts = {name: int(np.count_nonzero(column > 0)) for name, column in rows.items()}
    times = ["step_s", *_RATES, *_MEANS, *_CLOCKS]
    # A figure that stands in one row alone is a summary.
    fewest = max(1, min(3, max(counts.get(name, 0) for name in times)))
    times = [name for name in times if counts.get(name, 0) >= fewest]
    for time in sorted(times, key=lambda name: name in _MEANS and "tokens_seen" not in rows):
        held = rows[time] > 0
        has = [
            n for n, c in rows.items() if np.mean(c[held] >= 0) > 0.9 and (counts[n] or n == "step")
        ]
        unit = (_RATES | _MEANS).get(time)
        sizes = [name for name in _SIZES if name in has and unit in (None, _SIZES[name])]
        if "step" not in has:
            # With no numbers, a running total's growth is of an unknown number of steps.
            sizes = [name for name in sizes if name.endswith("_seen") != (time == "step_s")]
        if time == "step_s":
            sizes += [name for name in _RATES if name in has]
        elif time in _MEANS:
            sizes = [name for name in sizes if name.endswith("_seen")]
        work = next(iter(sizes), None)
        order = "step" if "step" in has else work if str(work).endswith("_seen") else None
        if order or time in ("step_s", *_RATES):
            return Basis(time, work, order, next((n for n in ("at", "clock") if n in has), None))
    return None


class Intervals(NamedTuple):
    """From the line before to each line. `fresh` says that the first begins with the job."""

    steps: Floats
    amount: Floats
    seconds: Floats
    wall_s: Floats
    fresh: bool


def intervals(rows: Rows, basis: Basis) -> Intervals:
    steps, fresh = np.ones(length(rows)), True
    if basis.numbered:
        steps = np.diff(rows["step"], prepend=np.nan)
        first, usual = rows["step"][0], np.median(steps[1:]) if len(steps) > 1 else 1
        # Frameworks print each multiple of their interval, and some their first step too.
        steps[0] = max(1, min(first, first % usual or usual))
        fresh = first <= steps[0]
    elif basis.order and len(steps) > 1:
        totals = rows[basis.order]
        fresh = totals[0] <= _FRESH * (totals[1] - totals[0])

    def grown(totals: Floats, from_zero: bool) -> Floats:
        growth = np.diff(totals, prepend=0 if from_zero else np.nan)
        return np.where(growth >= 0, growth, np.nan)

    whole = fresh or len(steps) == 1
    if whole and basis.numbered and basis.time in ("elapsed", "clock", *_MEANS):
        steps[0] = max(1, rows["step"][0])
    own, amount = rows[basis.time], steps
    if basis.work in _RATES:
        amount = steps * own * rows[basis.work]
    elif basis.work:
        size = rows[basis.work]
        amount = grown(size, whole) if basis.work.endswith("_seen") else steps * size
        if basis.time == "step_s" and np.isnan(amount[0]):
            amount[0] = steps[0] * amount[1] / steps[1]
    if basis.time == "step_s":
        seconds = steps * own
    elif basis.time in _RATES:
        seconds = amount / own
    elif basis.time in _MEANS:
        seconds = grown(rows[basis.work or "step"] / own, whole)
    else:
        seconds = grown(own, whole and basis.time != "at")
    wall_s = np.full(len(steps), np.nan)
    if basis.wall in rows:
        wall_s = grown(rows[basis.wall], fresh and basis.wall == "clock")
    return Intervals(steps, amount, seconds, wall_s, bool(fresh))
