"""The longest stretches with no kernel, and what the host was doing in each."""

import numpy as np

from flopsight.core.arrays import Ints
from flopsight.core.literals import Role
from flopsight.core.work import ROLE_RANGES
from flopsight.reports import waterfall_parts
from flopsight.reports.results.breakdown import IdleGap
from flopsight.sources.profiler.idle import host_lateness
from flopsight.sources.profiler.kernel_table import KernelTable
from flopsight.sources.profiler.occupancy import Occupancy
from flopsight.sources.profiler.stretches import Stretches
from flopsight.sources.profiler.trace import EventTable, Trace
from flopsight.sources.profiler.trace_window import TraceWindow

MOST_GAPS = 10
# Every kernel leaves a gap of some microseconds. Readers may drop Python calls of half this length.
SHORTEST_GAP_NS = 100_000
_MOST_CALLS_IN_A_STACK = 6
_LONGEST_NAME = 200


def longest_gaps(
    trace: Trace, kernels: KernelTable, window: TraceWindow, occupancy: Occupancy
) -> list[IdleGap]:
    """The window's longest gaps, and those that were cut off its edges, the longest first."""
    inner = occupancy.idle[occupancy.idle.lengths >= SHORTEST_GAP_NS]
    inner = inner[np.argsort(-inner.lengths, kind="stable")[:MOST_GAPS]]
    bounds = [*window.edge_gaps, *zip(inner.start.tolist(), inner.end.tolist(), strict=True)]
    if not bounds:
        return []
    shortest = min(end - start for start, end in bounds)
    tables = (trace.frames, trace.operators, trace.runtime_calls)
    calls = EventTable.joined([table[2 * table.duration >= shortest] for table in tables])
    calls = calls[~np.isin(calls.name, np.unique(trace.marks.name))]
    threads = _launching_threads(trace, kernels)

    gaps = []
    for start, end in bounds:
        stack = _host_stack(trace, calls, threads, kernels, start, end)
        gaps.append(
            IdleGap(
                rank=trace.rank,
                start_s=start / 1e9,
                seconds=(end - start) / 1e9,
                part=_part(kernels, occupancy, start, end, on_device=len(trace.device_events) > 0),
                in_window=(start, end) not in window.edge_gaps,
                host=stack[0] if stack else None,
                stack=stack,
                role=_role(trace, calls, start, end),
            )
        )
    return sorted(gaps, key=lambda gap: -gap.seconds)


def _launching_threads(trace: Trace, kernels: KernelTable) -> Ints:
    """The threads that launch kernels, the busiest first. Others keep no kernel waiting."""
    lanes = kernels.launch_thread[kernels.launch_thread >= 0]
    launches = np.bincount(lanes if len(lanes) else trace.marks.lane)
    return np.argsort(-launches, kind="stable")[: np.count_nonzero(launches)]


def _part(kernels: KernelTable, occupancy: Occupancy, start: int, end: int, on_device: bool) -> str:
    """The part of the waterfall that has most of a gap."""
    gap = Stretches(np.array([start]), np.array([end]))
    if 2 * occupancy.loading.overlap(gap.start, gap.end)[0] > end - start:
        return waterfall_parts.DATA
    if not on_device or 2 * host_lateness(kernels, gap)[0] > end - start:
        return waterfall_parts.LAUNCH
    return waterfall_parts.OTHER_IDLE


def _role(trace: Trace, calls: EventTable, start: int, end: int) -> Role | None:
    """That of the meter's range around the middle of a gap, if there is one."""
    middle = (start + end) // 2
    around = calls[(calls.start <= middle) & (middle < calls.end)]
    names = {trace.names[name] for name in around.name.tolist()}
    return next((role for role, name in ROLE_RANGES.items() if name in names), None)


def _host_stack(
    trace: Trace, calls: EventTable, threads: Ints, kernels: KernelTable, start: int, end: int
) -> tuple[str, ...]:
    """The calls that fill at least half of a gap, from the outermost that launches no kernel."""
    overlap = np.minimum(calls.end, end) - np.maximum(calls.start, start)
    calls = calls[2 * overlap >= end - start]
    next_kernel = min(int(np.searchsorted(kernels.events.start, end)), len(kernels.events) - 1)
    for thread in (kernels.launch_thread[next_kernel], *threads):
        stack = calls[calls.lane == thread]
        if len(stack):
            stack = stack[np.argsort(-stack.duration, kind="stable")]
            names = _names_of_cause(trace, stack, kernels.launch_start, (start + end) // 2)
            if len(names) > _MOST_CALLS_IN_A_STACK:
                half = _MOST_CALLS_IN_A_STACK // 2
                names = names[:half] + names[-half:]
            return tuple(name[:_LONGEST_NAME] for name in names)
    return ()


def _names_of_cause(trace: Trace, stack: EventTable, launches: Ints, middle: int) -> list[str]:
    """A call that also launches kernels, such as `train`, is no cause, unless it is the last."""
    last_launch = launches.max(initial=-1, where=launches <= middle)
    next_launch = launches.min(initial=stack.end.max(), where=launches > middle)
    is_cause = (stack.start > last_launch) & (stack.end <= next_launch)
    is_cause[-1] = True
    return list(dict.fromkeys(trace.names[name] for name in stack.name[is_cause].tolist()))
