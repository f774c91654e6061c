"""The lines of one start, sorted into steady steps and the rest, and summed a chunk at a time."""

import numpy as np

from flopsight.core.arrays import Flags, Floats, Ints
from flopsight.core.steady_state import STALL_DEVIATION, Pace, Timing
from flopsight.sources.logs import series, speed
from flopsight.sources.logs.lines import MARKS, Rows, joined, length, taken
from flopsight.sources.logs.log import STALL, WARM_UP, Facts, Start, Sums
from flopsight.sources.logs.speed import Basis, Intervals

_CHUNK = 2**15
_BATCHES = 32
_MOST_KEPT = 256
_KINDS = (*MARKS, WARM_UP, STALL)
# A line after a printed checkpoint or evaluation holds it, if it is this much slower than usual.
_PAUSE_DEVIATION = 0.02
_LONGEST_START_UP_S = 3600


class Fold:
    """`stamps` are the header's timestamps. The first `warm_up` steps of a job never count."""

    def __init__(self, facts: Facts, stamps: Floats, basis: Basis, warm_up: int) -> None:
        self._start, self._stamps = Start(facts=facts), stamps
        self._basis, self._warm_up = basis, warm_up
        self._parts: list[Rows] = []
        self._size, self._begun = 0, False

    def add(self, rows: Rows) -> None:
        self._parts.append(rows)
        self._size += length(rows)
        if self._size >= 2 * _CHUNK:
            rows = joined(self._parts)
            self._sum(taken(rows, slice(None, -_CHUNK)))
            # The last line that was summed stays, as the one that the next is measured from.
            self._parts, self._size = [taken(rows, slice(-_CHUNK - 1, None))], _CHUNK + 1

    def finish(self) -> Start:
        self._sum(joined(self._parts))
        return self._start

    def _sum(self, rows: Rows) -> None:
        start, basis, first = self._start, self._basis, not self._begun
        each, self._begun = speed.intervals(rows, basis), True
        if first:
            self._open(rows, each)
        else:
            rows = taken(rows, slice(1, None))
            each = Intervals(
                each.steps[1:], each.amount[1:], each.seconds[1:], each.wall_s[1:], False
            )
        start.last_step = float(rows[basis.order][-1]) if basis.order else 0
        if "at" in rows and len(stamps := rows["at"][np.isfinite(rows["at"])]):
            start.ended = float(stamps[-1])

        kind, steady = self._sorted(rows, each, first)
        known = np.isfinite(each.amount) & (np.isfinite(each.seconds) | (np.arange(len(kind)) > 0))
        for totals, chosen in ((start.steady, steady), (start.left_out, ~steady & known)):
            for index in np.unique(kind[chosen]).tolist():
                totals[_KINDS[index]] += _sums(each, chosen & (kind == index))
        if not steady.any():
            return
        blank = np.full(len(kind), np.nan)
        places = np.nan_to_num(rows.get("step", blank)), rows.get("at", blank)
        series.extend(start, each, places, steady, kind, _KINDS)
        amount, seconds = each.amount[steady], each.seconds[steady]
        cuts = np.unique(np.linspace(0, len(amount), _BATCHES, endpoint=False).astype(int))
        sums = (np.add.reduceat(column, cuts).tolist() for column in (amount, seconds))
        start.batches += zip(*sums, strict=True)
        if len(start.batches) > _MOST_KEPT:
            pairs = np.add.reduceat(start.batches, np.arange(0, len(start.batches), 2))
            start.batches = [(a, b) for a, b in pairs.tolist()]
        figures: Rows = {n: rows[n][steady] for n in ("tflops", "mfu", "seq_len") if n in rows}
        # A rate's work for one unit does not change with the pace, so it is known more exactly.
        figures |= {f"{n}_s": figures[n] * seconds / amount for n in figures.keys() - {"seq_len"}}
        if "loss_tokens" in rows:
            figures["loss_tokens"] = rows["loss_tokens"][steady] / (amount / each.steps[steady])
        if not basis.timed:
            plain = steady & (kind == 0) & np.isfinite(each.wall_s)
            figures["wall"] = _true_seconds(
                each.wall_s[plain], each.seconds[plain], rows.get(basis.wall or "")
            )
        for name, column in figures.items():
            if len(column := column[np.isfinite(column) & (column > 0)]):
                start.medians[name].append(float(np.median(column)))
                if name == "tflops_s":
                    start.medians["least"].append(float(np.quantile(column, 0.05)))
                    start.medians["most"].append(float(np.quantile(column, 0.95)))

    def _open(self, rows: Rows, each: Intervals) -> None:
        start = self._start
        if self._basis.order:
            start.first_step = float(rows[self._basis.order][0])
            start.steps_before = start.first_step - float(each.steps[0])
        start.first_s = float(np.nan_to_num(each.seconds[0]))
        if "at" in rows and np.isfinite(at := float(rows["at"][0])):
            # What is older may be of another time zone, or no moment of this job.
            longest = _LONGEST_START_UP_S + start.first_s * self._basis.timed
            leads = [lead for lead in (at - self._stamps).tolist() if 0 <= lead <= longest]
            start.began, start.lead_s = at, max(leads, default=0.0)

    def _sorted(self, rows: Rows, each: Intervals, first: bool) -> tuple[Ints, Flags]:
        """Each line's index in `_KINDS`, and whether it is steady."""
        kind = np.nan_to_num(rows.get("mark", np.zeros(length(rows)))).astype(np.int64)
        timed = np.isfinite(each.seconds) & (each.amount > 0)
        warm = np.zeros(len(kind), bool)
        if first and each.fresh:
            warm[0] = True
            warm |= rows["step"] < self._warm_up if self._basis.numbered else False
            warm &= (timed & ~warm).any()
        pool = timed & ~warm
        if not pool.any():
            return kind, pool
        tick = _tick(rows[self._basis.time]) if self._basis.time in ("at", "clock") else 0
        pace = Pace(Timing(each.amount, each.seconds), Timing(each.steps, each.seconds), pool, tick)
        if first:
            warm[: pace.warm_up_length(known=warm | ~timed)] = True
        paused = pool & (kind > 0) & (pace.off_by(_PAUSE_DEVIATION) > 0)
        stalled = pace.stalls(pool & ~(warm | paused))
        kind[stalled] = _KINDS.index(STALL)
        kind[warm] = _KINDS.index(WARM_UP)
        steady = timed & ~(warm | stalled | paused)
        return kind, steady if steady.any() else pool


def _true_seconds(wall_s: Floats, seconds: Floats, moments: Floats | None) -> Floats:
    """For one of the log's own, by the lines that hold no pause."""
    if moments is None or not len(wall_s):
        return np.zeros(0)
    most = (1 + STALL_DEVIATION) * np.median(wall_s / seconds) * seconds + _tick(moments)
    return np.array([wall_s[wall_s <= most].sum() / seconds[wall_s <= most].sum()])


def _tick(moments: Floats) -> float:
    """A clock's resolution, as far as its last readings show it."""
    tick_s = (
        np.gcd.reduce(np.rint(np.nan_to_num(moments[-20:]) % 3600 * 1000).astype(np.int64)) / 1000
    )
    return float(next((unit for unit in (60, 10, 1, 0.1) if round(tick_s / unit, 6) % 1 == 0), 0))


def _sums(each: Intervals, chosen: Flags) -> Sums:
    seconds, wall_s = np.nan_to_num(each.seconds[chosen]), each.wall_s[chosen]
    return Sums(
        lines=int(chosen.sum()),
        steps=float(each.steps[chosen].sum()),
        amount=float(each.amount[chosen].sum()),
        seconds=float(seconds.sum()),
        wall_s=float(np.nansum(wall_s)),
        unclocked=float(seconds[np.isnan(wall_s)].sum()),
    )
