"""The steps of a device: the calls of the program on which it spends the most time."""

import numpy as np

from flopsight.core.arrays import Flags, Ints
from flopsight.sources.profiler.intervals import take
from flopsight.sources.profiler.trace import EventTable, Tag


def step_rows(
    operation: Ints, runs_once: Flags, is_first_kernel: Flags, marked_steps: int
) -> tuple[Ints, int]:
    """The row at which each whole step starts, and the row after the last of them.

    An event `runs_once` if its `operation` does, in a call of the program. If the job marked steps,
    each may be several calls.
    """
    rows = np.flatnonzero(runs_once & is_first_kernel)
    if not len(rows):
        return rows, 0
    calls_of = np.bincount(operation[rows])
    calls = int(np.bincount(calls_of[calls_of > 0]).argmax())
    regular = rows[calls_of[operation[rows]] == calls]
    # The regular operations come in whole rounds, in whichever order.
    starts = regular[:: len(regular) // calls]
    if calls_of.max() > calls:
        # The profile begins or ends inside a call, so the last round has no known end.
        return starts[:-1], int(starts[-1])

    # Whatever runs as often belongs to the steps, be it in a loop or in another program.
    is_recurring = take(np.bincount(operation[is_first_kernel]) >= calls, operation, False)
    recurring = np.flatnonzero(is_recurring)
    positions = np.searchsorted(recurring, starts)
    starts = recurring[positions - positions[0]]
    if marked_steps and calls % marked_steps == 0:
        starts = starts[:: calls // marked_steps]
    return starts, int(recurring[-1]) + 1


def step_marks(
    kernels: EventTable, launches: EventTable, starts: Ints, end: int, name: int
) -> EventTable:
    """They lie where the host launched the steps, or else where the device ran them."""
    if not len(starts):
        return EventTable.empty()
    moments = kernels.start
    last_end = int(kernels.end[:end].max())
    if len(launches):
        order = np.argsort(launches.correlation, kind="stable")
        found = take(
            order, np.searchsorted(launches.correlation, kernels.correlation, sorter=order)
        )
        is_launched = take(launches.correlation, found) == kernels.correlation
        moments = np.where(is_launched, take(launches.start, found), kernels.start)
        last_end = int(moments[end - 1]) + 1
    edges = np.maximum.accumulate(np.append(moments[starts], last_end))
    nothing = np.zeros(len(starts), np.int32)
    marks = EventTable(
        edges[:-1], edges[1:], nothing + name, nothing, nothing - 1, nothing, nothing
    )
    return marks.tagged(Tag.STEP)
