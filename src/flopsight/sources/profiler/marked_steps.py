"""The window of the steps that a trace marks on the host."""

import re

import numpy as np

from flopsight.core.arrays import Flags
from flopsight.core.errors import InputError
from flopsight.core.kernel_classes import ARITHMETIC, COLLECTIVES
from flopsight.core.quantities import shorten_name
from flopsight.reports.waterfall_parts import COPIES, GRAPHS
from flopsight.sources.profiler import served_steps
from flopsight.sources.profiler.host import HostTimeline
from flopsight.sources.profiler.intervals import outermost
from flopsight.sources.profiler.kernel_table import KernelTable
from flopsight.sources.profiler.trace import EventTable
from flopsight.sources.profiler.trace_window import TraceWindow

_MOST_NAMES_OFFERED = 5


def step_marks(host: HostTimeline, step_name: str | None) -> EventTable:
    """The ranges that the user named, else the profiler's steps, else those of a server."""
    if step_name is None:
        marks = host.steps if len(host.steps) else served_steps.marks(host)
        return marks[np.argsort(marks.start, kind="stable")]
    # A step's name often ends in its number.
    is_named = host.matches(rf"(?i){re.escape(step_name)}[\W_]*\d*\W*$")
    if not is_named.any():
        raise InputError(f"the trace has no range named {step_name!r}.{_other_names(host)}")
    marks = host.ops[host.top_level(is_named)]
    return marks[np.argsort(marks.start, kind="stable")]


def _other_names(host: HostTimeline) -> str:
    ranges = host.ops[~host.matches(r"\w+::")]
    seconds = np.bincount(ranges.name, ranges.duration)
    longest = np.argsort(-seconds, kind="stable")[: np.count_nonzero(seconds)].tolist()
    names = dict.fromkeys(re.sub(r"[\W_]*\d+$", "", host.names[name]) for name in longest)
    offered = [repr(shorten_name(name, 60)) for name in list(names)[:_MOST_NAMES_OFFERED]]
    return f" Its longest ranges are {', '.join(offered)}." if offered else ""


def marked_window(
    kernels: KernelTable, host: HostTimeline, marks: EventTable
) -> TraceWindow | None:
    """The window of the marks that launched a kernel, if any did.

    The profiler marks steps on the host, and the device may run far behind it. So the steps'
    window is that in which the device ran what those steps launched, and nothing older.
    """
    if not len(marks):
        return None
    events = kernels.events
    has_launch = kernels.launch_start >= 0
    launch = np.where(has_launch, kernels.launch_start, events.start)
    # In a trace with no launches at all, a kernel's own start has to serve.
    is_dated = has_launch if has_launch.any() else np.ones(len(events), bool)
    used_marks = outermost(marks.start, marks.end, launch[is_dated])
    used_marks = used_marks[used_marks >= 0]
    if not len(used_marks):
        return None

    # A profiler that is stopped just after a step leaves an empty one.
    first, last = int(used_marks.min()), int(used_marks.max())
    host_start, host_end = int(marks.start[first]), int(marks.end[last])
    includes = is_dated & (launch >= host_start) & (launch < host_end)
    has_older_id = events.correlation < events.correlation[includes].min()
    is_older = np.where(is_dated, launch < host_start, has_older_id)
    start = _start_of_steps(kernels, includes, is_older, host_start)
    end = max(host_end, int(events.end[includes].max()))
    includes |= ~is_dated & ~is_older & (events.start >= start) & (events.start < end)
    steps = last - first + 1
    step = np.searchsorted(marks.start[first + 1 : last + 1], launch, "right").astype(np.int32)
    return TraceWindow(
        "steps", start, end, includes, step, steps, first_step=host.names[marks.name[first]]
    )


def _start_of_steps(kernels: KernelTable, includes: Flags, is_older: Flags, host_start: int) -> int:
    """When the device turns from older work to that of the marked steps.

    Another stream may fetch the first batch while the last step's compute is still running.
    """
    events = kernels.events
    backlog_end = int(events.end[is_older].max(initial=0))
    start = min(int(events.start[includes].min()), max(host_start, backlog_end))
    is_arithmetic = includes & kernels.is_kind(*ARITHMETIC, GRAPHS)
    if not is_arithmetic.any():
        return start
    is_older_compute = is_older & ~kernels.is_kind(*COLLECTIVES, COPIES)
    older_compute_end = int(events.end[is_older_compute].max(initial=0))
    return max(start, min(older_compute_end, int(events.start[is_arithmetic].min())))


def step_times(kernels: KernelTable, window: TraceWindow) -> tuple[float, ...]:
    """The seconds of each step, which lasts until the next one's first kernel in the window."""
    starts = np.full(int(window.step.max()) + 1, window.end)
    rows = window.includes & (kernels.events.start >= window.start)
    np.minimum.at(starts, window.step[rows], kernels.events.start[rows])
    edges = [window.start, *np.sort(starts)[1:].tolist(), window.end]
    return tuple((np.diff(edges) / 1e9).tolist())
