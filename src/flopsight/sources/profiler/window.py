"""The stretch of a trace that is reported."""

from typing import NamedTuple

import numpy as np

from flopsight.core.arrays import Flags, Ints
from flopsight.core.kernel_classes import ARITHMETIC
from flopsight.sources.profiler.host import STEP, Host
from flopsight.sources.profiler.intervals import holder
from flopsight.sources.profiler.kernel_launches import Work


class Window(NamedTuple):
    """`own` are the kernels that belong to it, and `step` is each kernel's, from 0."""

    name: str
    low: int
    high: int
    own: Flags
    step: Ints
    steps: float | None = None
    first_step: str = ""


def choose(work: Work, host: Host, name: str) -> Window:
    """The profiler marks steps on the host, and the device may run far behind it.

    So the window is that in which the device ran what those steps launched, and nothing older.
    """
    events = work.events
    whole = Window(
        "all",
        int(events.start.min()),
        int(events.end.max()),
        np.ones(len(events), bool),
        np.zeros(len(events), np.int64),
    )
    marks = host.ops[host.named(STEP)]
    marks = marks[np.argsort(marks.start)]
    linked = work.launched >= 0
    began = np.where(linked, work.launched, events.start)
    step = holder(marks.start, marks.end, began)
    known = linked if linked.any() else whole.own
    used = step[known & (step >= 0)]
    if not len(used):
        return whole
    # A profiler that is stopped just after a step leaves an empty one.
    first, last = int(used.min()), int(used.max())
    opened, closed = int(marks.start[first]), int(marks.end[last])
    own = known & (began >= opened) & (began < closed)
    older = np.where(known, began < opened, events.link < events.link[own].min())
    start = int(events.start[own].min())
    low = min(start, max(opened, int(events.end[older].max(initial=0))))
    high = max(closed, int(events.end[own].max()))
    own |= ~known & ~older & (events.start >= low) & (events.start < high)
    steps = last - first + 1
    step = np.clip(np.searchsorted(marks.start, began, "right") - 1 - first, 0, steps - 1)
    if name == "steps":
        return Window(name, low, high, own, step, steps, host.names[marks.name[first]])
    # The kernels outside the steps are worth as much of a step as their arithmetic says.
    spent = (events.end - events.start) * work.of(*ARITHMETIC)
    scale = spent.sum() / spent[own].sum() if spent[own].any() else 1
    return whole._replace(step=step, steps=float(steps * scale))
