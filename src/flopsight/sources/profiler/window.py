"""Choosing the stretch of a trace that is reported, and counting the steps in it."""

import numpy as np

from flopsight.core.arrays import Ints
from flopsight.core.errors import InputError
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import ARITHMETIC
from flopsight.core.quantities import duration, figures, plural
from flopsight.reports.waterfall_parts import GRAPHS
from flopsight.sources.profiler.edge_gaps import without_edge_gaps
from flopsight.sources.profiler.host import HostTimeline
from flopsight.sources.profiler.kernel_table import KernelTable
from flopsight.sources.profiler.marked_steps import marked_window, step_marks
from flopsight.sources.profiler.periods import Repeats, device_repeats
from flopsight.sources.profiler.profile import StepBasis, WindowRequest
from flopsight.sources.profiler.trace import EventTable, Trace
from flopsight.sources.profiler.trace_window import TraceWindow
from flopsight.sources.profiler.warm_up import (
    usual_step_s,
    warm_up_steps,
    with_warm_up_named,
    without_warm_up,
)

# The device's count of steps corrects that of the marks if their ratio lies in this range. Below
# it, each mark is a micro-batch. Above it, the period is one, unless each ends in an update.
_CORRECTED_RATIOS = (0.6, 1.51)
_SAME_COUNT_TOLERANCE = 0.02
# A trace with no marks is reported whole if that gives its period to within this share.
_SAME_TIME_TOLERANCE = 0.05
_NAME_STEPS = "If that is not the job's step, give --steps, or --step-name with a range's name."
_INFERRED_ELSEWHERE = Code.STEPS_INFERRED.info(
    "The trace marks no steps, so they are counted from how often its kernels repeat.", _NAME_STEPS
)
_INFERRED_WHEN_CUT = Code.STEPS_INFERRED.info(
    "The trace is cut off, so its steps are counted from how often its kernels repeat, including "
    "any warm-up.",
    "If that is not the job's step, give --steps.",
)


def choose_window(
    trace: Trace, host: HostTimeline, kernels: KernelTable, request: WindowRequest
) -> TraceWindow:
    """The window that is asked for. Where no steps can be found, that of steps is the trace."""
    events = kernels.events
    whole = TraceWindow(
        name="all",
        start=int(events.start.min()),
        end=int(events.end.max()),
        includes=np.ones(len(events), bool),
        step=np.zeros(len(events), np.int32),
    )
    of_steps = _window_of_steps(trace, host, kernels, whole, request.step_name)
    if request.time_range_s:
        window = _time_range(whole, events, *request.time_range_s)
    elif request.name == "all" or trace.cut:
        window = whole
    else:
        return of_steps
    if not of_steps.steps:
        return window
    inferred = _INFERRED_WHEN_CUT if trace.cut else _INFERRED_ELSEWHERE
    return window._replace(
        step=of_steps.step,
        steps=_steps_in(window, of_steps, kernels),
        basis=StepBasis(usual_step_s=usual_step_s(of_steps, of_steps.steps, kernels)),
        findings=() if of_steps.basis.is_marked else (inferred,),
    )


def _window_of_steps(
    trace: Trace,
    host: HostTimeline,
    kernels: KernelTable,
    whole: TraceWindow,
    step_name: str | None,
) -> TraceWindow:
    marks = step_marks(host, step_name)
    has_optimizer = kernels.is_kind("optimizer").any()
    if trace.cut:
        # Marks may be there for kernels that are lost, so only a device's period counts steps.
        # With no optimizer, a marked step may hold any number of periods.
        if len(trace.device_events) and (has_optimizer or not len(marks)):
            return _with_inferred_steps(whole, kernels)
        return whole
    window = marked_window(kernels, host, marks)
    if window is None and step_name:
        raise InputError(f"no range named {step_name!r} launches a kernel. Choose another.")
    is_guessed = trace.are_steps_guessed and not step_name
    if window and is_guessed:
        window = without_warm_up(window, host, kernels, marks)
    if window:
        window = window._replace(basis=window.basis._replace(is_marked=True, is_guessed=is_guessed))
    if window and len(trace.device_events):
        window = without_edge_gaps(window, kernels)
    if window and has_optimizer and not (is_guessed or trace.compiled):
        window = with_warm_up_named(window, kernels)
    if not len(trace.device_events):
        return window or whole

    if window and not trace.compiled:
        window = _checked_against_period(window, kernels, is_named=bool(step_name))
    window = window or _with_inferred_steps(without_edge_gaps(whole, kernels), kernels)
    if not window.basis.is_guessed:
        return window
    is_arithmetic = kernels.is_kind(*ARITHMETIC, GRAPHS)
    share = (is_arithmetic & window.includes).sum() / max(1, is_arithmetic.sum())
    return window._replace(basis=window.basis._replace(share_of_steps=float(share) or 1.0))


def _steps_in(window: TraceWindow, of_steps: TraceWindow, kernels: KernelTable) -> float | None:
    """The steps in another window. A part of a step counts by its share of arithmetic time."""
    events = kernels.events
    is_weighed = kernels.is_kind(*ARITHMETIC, GRAPHS)
    if not events.duration.any(where=is_weighed & of_steps.includes):
        is_weighed[:] = True
    is_weighed &= events.duration > 0
    is_known = is_weighed & of_steps.includes
    if not (is_known.any() and of_steps.steps):
        return None
    inside_ns = window.time_inside(events)
    step = of_steps.step[is_known]
    if of_steps.steps != len(np.unique(step)):
        # Some are not whole, so they are weighed together.
        step = np.zeros_like(step)
    step_ns = np.bincount(step, events.duration[is_known])
    shares = np.bincount(step, inside_ns[is_known])[step_ns > 0] / step_ns[step_ns > 0]
    steps = of_steps.steps * float(shares.mean())

    # Work before or after the known steps counts by its time or by its kernels, whichever gives
    # fewer steps, since warm-up runs the same kernels more slowly, and a graph runs many as one.
    is_earlier = events.start < of_steps.start
    for is_outside in (is_weighed & ~is_known & is_earlier, is_weighed & ~is_known & ~is_earlier):
        if outside_ns := events.duration.sum(where=is_outside):
            by_time, by_kernels = outside_ns / step_ns.sum(), is_outside.sum() / is_known.sum()
            outside_steps = of_steps.steps * min(by_time, by_kernels)
            steps += float(outside_steps * inside_ns.sum(where=is_outside) / outside_ns)
    return steps if steps else None


def _time_range(
    whole: TraceWindow, events: EventTable, start_s: float, end_s: float | None
) -> TraceWindow:
    start = round(start_s * 1e9)
    end = whole.end if end_s is None else min(round(end_s * 1e9), whole.end)
    if not ((events.start < end) & (events.end > start)).any():
        raise InputError(
            f"--time-range holds no kernel. The kernels run from {whole.start / 1e9:.6f} s to "
            f"{whole.end / 1e9:.6f} s of the trace."
        )
    return whole.narrowed(events, start, end)._replace(name="range")


def _checked_against_period(
    window: TraceWindow, kernels: KernelTable, *, is_named: bool
) -> TraceWindow | None:
    """The marked steps, with the device's own count of them if that is the better one.

    None if ranges that only looked like steps turn out to be micro-batches.
    """
    events = kernels.events
    repeats = device_repeats(kernels, (events.start >= window.start) & (events.start < window.end))
    if repeats is None or not window.steps:
        return window
    marked, ratio = window.steps, repeats.times / window.steps
    window = window._replace(basis=window.basis._replace(periods=repeats.times))
    least, most = _CORRECTED_RATIOS
    marks_micro_batches = ratio <= least and repeats.is_by_optimizer
    # With one update in each period, each ends a step. A GAN's two follow unequal work, and fail.
    has_equal_updates = repeats.is_by_optimizer and repeats.times == len(repeats.boundaries)
    trusts_period = (
        least < ratio < most or marks_micro_batches or (has_equal_updates and not is_named)
    )
    if abs(ratio - 1) < _SAME_COUNT_TOLERANCE or not trusts_period:
        return window
    if marks_micro_batches and window.basis.is_guessed:
        return None

    message = (
        f"The trace marks {plural(marked, 'step')}, but {repeats.evidence} "
        f"{plural(repeats.times, 'time')} in them, every "
        f"{duration(window.seconds / repeats.times)}."
    )
    if marks_micro_batches:
        finding = Code.STEPS_INFERRED.warning(
            message=f"{message} So a step here is a micro-batch, and --tokens means the tokens of "
            "one micro-batch.",
            action=f"For the optimizer's steps, give --steps {figures(repeats.times)}.",
        )
        return window._replace(findings=(*window.findings, finding))
    finding = Code.STEPS_INFERRED.warning(
        message=f"{message} That count is used.",
        action="If the trace's step marks are right, give --steps.",
    )
    return window._replace(
        step=_step_of_kernels(events, repeats),
        steps=repeats.times,
        basis=window.basis._replace(is_guessed=True),
        findings=(*window.findings, finding),
    )


def _with_inferred_steps(window: TraceWindow, kernels: KernelTable) -> TraceWindow:
    """The window with steps by the device's period, cut to whole ones if its ends would distort it.

    A trace's first step may hold start-up, and lacks the pause that comes before each later one.
    """
    repeats = device_repeats(kernels, window.includes)
    if repeats is None:
        return window
    message = (
        f"The trace marks no steps, and is assumed to hold {figures(repeats.times)}, since "
        f"{repeats.evidence}."
    )
    window = window._replace(steps=repeats.times, step=_step_of_kernels(kernels.events, repeats))
    slow_count = warm_up_steps(np.diff(repeats.boundaries) / repeats.steps_between)
    boundaries = repeats.boundaries[slow_count:]
    if whole_steps := int(repeats.steps_between[slow_count:].sum()):
        start, end = int(boundaries[0]), int(boundaries[-1])
        period_s = (end - start) / 1e9 / whole_steps
        if period_s and abs(window.seconds / repeats.times / period_s - 1) > _SAME_TIME_TOLERANCE:
            window = window.narrowed(kernels.events, start, end)
            step = np.searchsorted(boundaries[1:-1], kernels.events.start, "right")
            window = window._replace(name="steps", steps=whole_steps, step=step)
            message += f" The report covers {plural(whole_steps, 'whole step')}"
            message += ", after the warm-up." if slow_count else "."
    basis = StepBasis(is_guessed=True, periods=window.steps)
    return window._replace(basis=basis, findings=(Code.STEPS_INFERRED.info(message, _NAME_STEPS),))


def _step_of_kernels(events: EventTable, repeats: Repeats) -> Ints:
    """An optimizer's burst ends its step, and a series of kernels begins one."""
    later_starts = repeats.boundaries[:-1] if repeats.is_by_optimizer else repeats.boundaries[1:]
    return np.searchsorted(later_starts, events.start, "right").astype(np.int32)
