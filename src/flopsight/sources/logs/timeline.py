"""A start's pace along its lines, and its longest pauses, in a bounded number of entries."""

import numpy as np

from flopsight.core.arrays import Flags, Floats, Ints
from flopsight.sources.logs.intervals import LineIntervals
from flopsight.sources.logs.log import JobStart, LoggedPause, PacePoint
from flopsight.sources.logs.step_lines import LINE_KINDS, Rows, column_or_nan

_POINTS_IN_A_CHUNK, _MAX_POINTS = 200, 800
_MAX_PAUSES = 100
# The least pause, as a share of a line's usual time: with a cause that is known, and with none.
_LEAST_EXPLAINED, _LEAST_UNEXPLAINED = 0.2, 2


def even_groups(count: int, groups: int) -> Ints:
    """The first index of each group, if `count` items are split evenly into at most `groups`."""
    return np.unique(np.linspace(0, count, groups, endpoint=False).astype(int))


def add_pace(start: JobStart, rows: Rows, intervals: LineIntervals) -> None:
    """Adds points to `start.series`. Where there are too many, neighbours are merged."""
    lines = np.flatnonzero(_is_timed(intervals))
    if not len(lines):
        return
    firsts = even_groups(len(lines), _POINTS_IN_A_CHUNK)
    last_lines = lines[np.append(firsts[1:], len(lines)) - 1]
    start.series += map(
        PacePoint,
        _steps(rows)[last_lines].tolist(),
        column_or_nan(rows, "at")[last_lines].tolist(),
        np.add.reduceat(intervals.amount[lines], firsts).tolist(),
        np.add.reduceat(intervals.seconds[lines], firsts).tolist(),
    )
    if len(start.series) > _MAX_POINTS:
        merged = [
            PacePoint(b.step, b.at, a.amount + b.amount, a.seconds + b.seconds)
            for a, b in zip(start.series[::2], start.series[1::2], strict=False)
        ]
        start.series = merged + start.series[2 * len(merged) :]


def add_pauses(
    start: JobStart, rows: Rows, intervals: LineIntervals, kinds: Ints, is_steady: Flags
) -> None:
    """Adds to `start.pauses`, of which the longest are kept. `kinds` index `LINE_KINDS`."""
    by_clock = bool(np.isfinite(intervals.wall_s[is_steady]).any())
    times_s = intervals.wall_s if by_clock else intervals.seconds
    is_plain = is_steady & (kinds == 0) & np.isfinite(times_s)
    if not (is_plain.any() and _is_timed(intervals).any()):
        return
    usual_s = intervals.amount * np.median(times_s[is_plain] / intervals.amount[is_plain])
    extra_s = np.nan_to_num(times_s - usual_s)
    least_s = np.nan_to_num(usual_s) * np.where(kinds > 0, _LEAST_EXPLAINED, _LEAST_UNEXPLAINED)
    if by_clock:
        # A timestamp may be a second off.
        least_s += 1
    paused = np.flatnonzero(extra_s > least_s)
    steps, at = _steps(rows), column_or_nan(rows, "at")
    pauses = start.pauses + [
        LoggedPause(
            LINE_KINDS[kinds[i]], float(steps[i]), float(at[i]), float(extra_s[i]), by_clock
        )
        for i in paused[np.argsort(-extra_s[paused], kind="stable")[:_MAX_PAUSES]].tolist()
    ]
    longest = sorted(pauses, key=lambda pause: -pause.extra_s)[:_MAX_PAUSES]
    start.pauses = sorted(longest, key=lambda pause: pause.step)


def _is_timed(intervals: LineIntervals) -> Flags:
    return np.isfinite(intervals.seconds) & (intervals.seconds > 0) & (intervals.amount > 0)


def _steps(rows: Rows) -> Floats:
    return np.nan_to_num(column_or_nan(rows, "step"))
