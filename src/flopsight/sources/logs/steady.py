"""Sorting the lines of one start into steady steps and the rest, and summing them in flat memory.

The steady lines also give the medians of these figures:

| name | is |
|---|---|
| Each of `_OWN_FIGURES` | The column of that name |
| `tflops_s`, `mfu_s` | The framework's own figure, times the seconds for one unit of work |
| `least`, `most` | The 5th and 95th percentiles of `tflops_s`, in place of a median |
| `loss_tokens` | The tokens that have a loss, for one unit of work |
| `wall` | The true seconds in one of the log's, if the log has rates alone |
"""

import numpy as np

from flopsight.core.arrays import Flags, Floats, Ints
from flopsight.core.steady_state import LEAST_STALL_S, STALL_DEVIATION, Pace, Timing
from flopsight.sources.logs import timeline
from flopsight.sources.logs.intervals import CLOCKS, LineIntervals, SpeedColumns, measure_intervals
from flopsight.sources.logs.log import STALL, WARM_UP, JobStart, LineSums, LoggedSettings
from flopsight.sources.logs.step_lines import (
    LINE_KINDS,
    Rows,
    column_or_nan,
    concatenate_rows,
    row_count,
    select_rows,
)

# Lines are judged against the pace of their chunk, which has at least this many.
_CHUNK = 2**15
_BATCHES_IN_A_CHUNK, _MAX_BATCHES = 32, 256
# A line after a printed checkpoint or evaluation holds it, if it is this much slower than usual.
_PAUSE_DEVIATION = 0.02
_LONGEST_START_UP_S = 3600
_OWN_FIGURES = (
    *("tflops", "mfu", "seq_len", "devices"),
    *("generation_share", "update_share", "forward_passes"),
)


class StartSummarizer:
    """Builds a `JobStart` from its step lines. The job's first `warm_up_steps` never count."""

    def __init__(
        self,
        header_timestamps: Floats,
        columns: SpeedColumns,
        warm_up_steps: int,
    ) -> None:
        self._start = JobStart(settings=LoggedSettings())
        self._header_timestamps = header_timestamps
        self._columns = columns
        self._warm_up_steps = warm_up_steps
        self._pending: list[Rows] = []
        self.pending_count = 0
        self._is_first_chunk = True

    def add(self, rows: Rows) -> None:
        self._pending.append(rows)
        self.pending_count += row_count(rows)
        if self.pending_count >= 2 * _CHUNK:
            rows = concatenate_rows(self._pending)
            self._add_chunk(select_rows(rows, slice(None, -_CHUNK)))
            # The last line that was summed stays, as the one that the next is measured from.
            self._pending = [select_rows(rows, slice(-_CHUNK - 1, None))]
            self.pending_count = _CHUNK + 1

    def finish(self) -> JobStart:
        if self._pending:
            self._add_chunk(concatenate_rows(self._pending))
            self._pending = []
        return self._start

    def _add_chunk(self, rows: Rows) -> None:
        intervals = measure_intervals(rows, self._columns)
        if self._is_first_chunk:
            self._note_first_line(rows, intervals)
        else:
            rows = select_rows(rows, slice(1, None))
            intervals = intervals.without_first()
        self._note_last_line(rows)
        kinds, is_steady = self._classify(rows, intervals)
        self._is_first_chunk = False

        self._add_sums(intervals, kinds, is_steady)
        if is_steady.any():
            timeline.add_pace(self._start, rows, intervals)
            timeline.add_pauses(self._start, rows, intervals, kinds, is_steady)
            self._add_batches(intervals.amount[is_steady], intervals.seconds[is_steady])
            self._add_medians(rows, intervals, kinds, is_steady)

    def _note_first_line(self, rows: Rows, intervals: LineIntervals) -> None:
        start = self._start
        if self._columns.order:
            start.first_step = float(rows[self._columns.order][0])
            start.steps_before = start.first_step - float(intervals.steps[0])
        start.first_s = float(np.nan_to_num(intervals.seconds[0]))
        if "at" in rows and np.isfinite(rows["at"][0]):
            start.began = float(rows["at"][0])
            # What is older may be of another time zone, or no moment of this job.
            longest_s = _LONGEST_START_UP_S + (start.first_s if self._columns.timed else 0)
            leads_s = (start.began - self._header_timestamps).tolist()
            start.lead_s = max((lead for lead in leads_s if 0 <= lead <= longest_s), default=0.0)
            if self._columns.time == "at" and intervals.is_from_step_zero and start.lead_s:
                # Its steps ran since the header, and count as warm-up.
                start.first_s = intervals.seconds[0] = intervals.wall_s[0] = start.lead_s

    def _note_last_line(self, rows: Rows) -> None:
        self._start.last_step = float(rows[self._columns.order][-1]) if self._columns.order else 0
        at = column_or_nan(rows, "at")
        if np.isfinite(at).any():
            self._start.ended = float(at[np.isfinite(at)][-1])

    def _classify(self, rows: Rows, intervals: LineIntervals) -> tuple[Ints, Flags]:
        """Each line's index in `LINE_KINDS`, and whether it is steady."""
        kinds = np.nan_to_num(column_or_nan(rows, "mark")).astype(np.int64)
        is_timed = np.isfinite(intervals.seconds) & (intervals.amount > 0)
        is_warm_up = self._certain_warm_up(rows, intervals, is_timed)
        candidates = is_timed & ~is_warm_up
        if not candidates.any():
            return kinds, candidates
        resolution_s = 0.0
        if self._columns.time in ("at", "clock"):
            resolution_s = _clock_resolution_s(rows[self._columns.time])
        work = Timing(intervals.amount, intervals.seconds)
        pace = Pace(work, Timing(intervals.steps, intervals.seconds), candidates, resolution_s)
        if self._is_first_chunk:
            is_warm_up[: pace.warm_up_length(known=is_warm_up | ~is_timed)] = True
        is_paused = candidates & (kinds > 0) & (pace.off_by(_PAUSE_DEVIATION) > 0)
        if resolution_s:
            is_paused |= _paused_on_average(
                intervals, kinds, candidates & ~(is_warm_up | is_paused)
            )
        candidates_left = candidates & ~(is_warm_up | is_paused)
        # A log of rates alone has no true seconds yet.
        is_stalled = pace.stalls(candidates_left, LEAST_STALL_S if self._columns.timed else 0)
        if self._columns.time not in CLOCKS:
            # A clock gives a short step's time to another. A step's own timer does not.
            is_stalled |= pace.skipped(candidates_left)
        kinds[is_stalled] = LINE_KINDS.index(STALL)
        kinds[is_warm_up] = LINE_KINDS.index(WARM_UP)
        is_steady = is_timed & ~(is_warm_up | is_stalled | is_paused)
        return kinds, is_steady if is_steady.any() else candidates

    def _certain_warm_up(self, rows: Rows, intervals: LineIntervals, is_timed: Flags) -> Flags:
        """The lines of a job's first steps, unless no other line would be left."""
        is_warm_up = np.zeros(len(is_timed), bool)
        if intervals.is_from_step_zero:
            is_warm_up[0] = True
            if self._columns.numbered:
                is_warm_up |= rows["step"] < self._warm_up_steps
            if not (is_timed & ~is_warm_up).any():
                is_warm_up[:] = False
        return is_warm_up

    def _add_sums(self, intervals: LineIntervals, kinds: Ints, is_steady: Flags) -> None:
        is_left_out = ~is_steady & np.isfinite(intervals.amount)
        # A first line with no time only marks where the next interval begins.
        is_left_out[0] &= np.isfinite(intervals.seconds[0])
        for sums, chosen in ((self._start.steady, is_steady), (self._start.left_out, is_left_out)):
            for kind in np.flatnonzero(np.bincount(kinds[chosen])).tolist():
                sums[LINE_KINDS[kind]] += _sum_lines(intervals, chosen & (kinds == kind))

    def _add_batches(self, amount: Floats, seconds: Floats) -> None:
        firsts = timeline.even_groups(len(amount), _BATCHES_IN_A_CHUNK)
        sums = (np.add.reduceat(column, firsts).tolist() for column in (amount, seconds))
        batches = [*self._start.batches, *zip(*sums, strict=True)]
        if len(batches) > _MAX_BATCHES:
            merged = np.add.reduceat(batches, np.arange(0, len(batches), 2))
            batches = list(map(tuple, merged.tolist()))
        self._start.batches = batches

    def _add_medians(
        self, rows: Rows, intervals: LineIntervals, kinds: Ints, is_steady: Flags
    ) -> None:
        amount, seconds = intervals.amount[is_steady], intervals.seconds[is_steady]
        figures: Rows = {name: rows[name][is_steady] for name in _OWN_FIGURES if name in rows}
        # A rate's work for one unit does not change with the pace, so it is known more exactly.
        unit_s = seconds / amount * figures.get("update_share", 1)
        if "tflops" in rows:
            figures["tflops_s"] = figures["tflops"] * unit_s
        if "mfu" in rows:
            figures["mfu_s"] = rows.get("step_mfu", rows["mfu"])[is_steady] * unit_s
        if "loss_tokens" in rows:
            step_amount = amount / intervals.steps[is_steady]
            figures["loss_tokens"] = rows["loss_tokens"][is_steady] / step_amount
        is_plain = is_steady & (kinds == 0) & np.isfinite(intervals.wall_s)
        if not self._columns.timed and self._columns.wall in rows and is_plain.any():
            scale = _time_scale(intervals, is_plain, _clock_resolution_s(rows[self._columns.wall]))
            figures["wall"] = np.array([scale])

        medians = self._start.medians
        for name, values in figures.items():
            values = values[np.isfinite(values) & (values > 0)]
            if len(values):
                medians[name].append(float(np.median(values)))
                if name == "tflops_s":
                    medians["least"].append(float(np.quantile(values, 0.05)))
                    medians["most"].append(float(np.quantile(values, 0.95)))


def _paused_on_average(intervals: LineIntervals, kinds: Ints, candidates: Flags) -> Flags:
    """The lines after a kind of pause that is too short for a coarse clock to show in any one."""

    def pace(chosen: Flags) -> float:
        return float(intervals.seconds[chosen].sum() / intervals.amount[chosen].sum())

    is_plain = candidates & (kinds == 0)
    is_paused = np.zeros(len(kinds), bool)
    if not is_plain.any():
        return is_paused
    for kind in np.unique(kinds[candidates & ~is_plain]):
        is_of_kind = candidates & (kinds == kind)
        if pace(is_of_kind) > (1 + _PAUSE_DEVIATION) * pace(is_plain):
            is_paused |= is_of_kind
    return is_paused


def _time_scale(intervals: LineIntervals, chosen: Flags, resolution_s: float) -> float:
    """The true seconds in one of the log's, by those of the chosen lines that hold no pause."""
    wall_s, seconds = intervals.wall_s[chosen], intervals.seconds[chosen]
    longest_s = (1 + STALL_DEVIATION) * np.median(wall_s / seconds) * seconds + resolution_s
    is_usual = wall_s <= longest_s
    return float(wall_s[is_usual].sum() / seconds[is_usual].sum())


def _clock_resolution_s(readings: Floats) -> float:
    """A clock's resolution, as far as its last readings show it."""
    readings_ms = np.rint(np.nan_to_num(readings[-20:]) % 3600 * 1000).astype(np.int64)
    divisor_ms = np.gcd.reduce(readings_ms)
    return next((ms / 1000 for ms in (60_000, 10_000, 1000, 100) if divisor_ms % ms == 0), 0.0)


def _sum_lines(intervals: LineIntervals, chosen: Flags) -> LineSums:
    seconds, wall_s = np.nan_to_num(intervals.seconds[chosen]), intervals.wall_s[chosen]
    return LineSums(
        lines=int(chosen.sum()),
        steps=float(intervals.steps[chosen].sum()),
        amount=float(intervals.amount[chosen].sum()),
        seconds=float(seconds.sum()),
        wall_s=float(np.nansum(wall_s)),
        unclocked=float(seconds[np.isnan(wall_s)].sum()),
    )
