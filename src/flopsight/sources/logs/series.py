"""A start's pace along its lines, and its longest pauses, in flat memory."""

from collections.abc import Sequence

import numpy as np

from flopsight.core.arrays import Flags, Floats, Ints
from flopsight.sources.logs.log import Start
from flopsight.sources.logs.speed import Intervals

_PIECES, _MOST_PIECES, _MOST_PAUSES = 200, 800, 100
# As shares of a line's usual time: with a cause that was printed, and with none.
_NAMED, _UNNAMED = 0.2, 2


def extend(
    start: Start,
    each: Intervals,
    places: tuple[Floats, Floats],
    steady: Flags,
    kind: Ints,
    kinds: Sequence[str],
) -> None:
    """`places` are each line's step and moment. `kind` indexes `kinds`, and 0 is a plain line."""
    rows = np.flatnonzero(np.isfinite(each.seconds) & (each.seconds > 0) & (each.amount > 0))
    if not len(rows):
        return
    cuts = np.unique(np.linspace(0, len(rows), _PIECES, endpoint=False).astype(int))
    ends = rows[np.append(cuts[1:], len(rows)) - 1]
    sums = (np.add.reduceat(column[rows], cuts) for column in (each.amount, each.seconds))
    columns = [*(column[ends] for column in places), *sums]
    start.series += zip(*(column.tolist() for column in columns), strict=True)
    if len(own := start.series) > _MOST_PIECES:
        pairs = zip(own[::2], own[1::2], strict=False)
        joined = [(b[0], b[1], a[2] + b[2], a[3] + b[3]) for a, b in pairs]
        start.series = joined + own[2 * len(joined) :]

    by_clock = bool(np.isfinite(each.wall_s[steady]).any())
    times = each.wall_s if by_clock else each.seconds
    if not (plain := steady & (kind == 0) & np.isfinite(times)).any():
        return
    usual = each.amount * np.median(times[plain] / each.amount[plain])
    # A timestamp may be a second off.
    extra = np.nan_to_num(times - usual)
    least = np.nan_to_num(usual) * np.where(kind > 0, _NAMED, _UNNAMED) + by_clock
    found = np.flatnonzero(extra > least)
    for row in found[np.argsort(-extra[found])[:_MOST_PAUSES]].tolist():
        step, at = (float(column[row]) for column in places)
        start.pauses.append((kinds[kind[row]], step, at, float(extra[row]), by_clock))
    start.pauses = sorted(
        sorted(start.pauses, key=lambda p: -p[3])[:_MOST_PAUSES], key=lambda p: p[1]
    )
