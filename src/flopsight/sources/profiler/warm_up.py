"""The slow first steps of a trace, in which a job compiles, tunes kernels and allocates memory."""

import numpy as np

from flopsight.core.arrays import Floats
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import duration, plural
from flopsight.sources.profiler.host import HostTimeline
from flopsight.sources.profiler.kernel_table import KernelTable
from flopsight.sources.profiler.marked_steps import marked_window, step_times
from flopsight.sources.profiler.trace import EventTable
from flopsight.sources.profiler.trace_window import TraceWindow

# A first step is warm-up if it takes over this many times the usual one.
_WARM_UP_RATIO = 3
_FEWEST_STEPS_TO_JUDGE = 3


def warm_up_steps(step_s: Floats) -> int:
    """How many of the first steps are far slower than the usual one."""
    if len(step_s) < _FEWEST_STEPS_TO_JUDGE:
        return 0
    is_steady = step_s <= _WARM_UP_RATIO * np.median(step_s)
    return int(np.flatnonzero(is_steady)[0])


def usual_step_s(window: TraceWindow, steps: float, kernels: KernelTable) -> float:
    """The mean time of the steps that are not warm-up."""
    step_s = np.array(step_times(kernels, window))
    if slow_count := warm_up_steps(step_s):
        return float(step_s[slow_count:].mean())
    return window.seconds / steps


def _warm_up_sentence(step_s: Floats) -> str:
    slow_count = warm_up_steps(step_s)
    return (
        f"The trace begins with {plural(slow_count, 'step')} of warm-up, lasting "
        f"{duration(step_s[:slow_count].sum())}, while a typical step takes "
        f"{duration(float(np.median(step_s)))}."
    )


def with_warm_up_named(window: TraceWindow, kernels: KernelTable) -> TraceWindow:
    """Training steps that the user marked all count, but slow first ones are pointed out."""
    step_s = np.array(step_times(kernels, window))
    slow_count = warm_up_steps(step_s)
    if not slow_count:
        return window
    steady_start_s = window.start / 1e9 + step_s[:slow_count].sum()
    finding = Code.STEPS_INFERRED.warning(
        message=f"{_warm_up_sentence(step_s)} Every figure includes the warm-up.",
        action=f"To leave it out, give --time-range {steady_start_s:.6f}:{window.end / 1e9:.6f}.",
    )
    return window._replace(findings=(*window.findings, finding))


def without_warm_up(
    window: TraceWindow, host: HostTimeline, kernels: KernelTable, marks: EventTable
) -> TraceWindow:
    """The marked window without its slow first steps, which a profile of a whole run includes."""
    step_s = np.array(step_times(kernels, window))
    slow_count = warm_up_steps(step_s)
    if not slow_count:
        return window
    is_later = window.includes & (window.step >= slow_count) & (kernels.launch_start >= 0)
    first_launch = kernels.launch_start.min(initial=window.end, where=is_later)
    steady = marked_window(kernels, host, marks[marks.end > first_launch])
    if steady is None:
        return window
    finding = Code.STEPS_INFERRED.info(
        message=f"{_warm_up_sentence(step_s)} The warm-up is left out.",
        action="To include it, give --window all.",
    )
    return steady._replace(findings=(finding,))
