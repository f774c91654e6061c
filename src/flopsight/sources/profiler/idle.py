"""Why no kernel was running: the data loader, a host sync, slow launches, or none of them."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from flopsight.core.arrays import Ints
from flopsight.reports import waterfall_parts
from flopsight.sources.profiler.host import LAUNCH, HostTimeline
from flopsight.sources.profiler.intervals import in_blocks, take
from flopsight.sources.profiler.kernel_table import KernelTable
from flopsight.sources.profiler.occupancy import Occupancy
from flopsight.sources.profiler.stretches import Stretches
from flopsight.sources.profiler.trace import EventTable, Trace
from flopsight.sources.profiler.trace_window import TraceWindow

_BLOCKING = r"(cuda|hip|cu)(\w+Synchronize|Memcpy(WithStream|DtoH)?|Free)(_\w+)?$"
# However it is asked for, a copy to pageable memory blocks until it is done.
_READ_BACK = r"Memcpy DtoH.*Pageable"
# A gap is long if it lasts this time, and this share of a step. Launching a kernel takes far less.
_LONG_GAP_NS = 1_000_000
_LONG_GAP_SHARE = 0.05


class IdleTime(NamedTuple):
    """A window's idle `seconds` by part of the waterfall.

    `long_gaps_s` is the host's lateness in long gaps, and `unseen_s` the long waits of kernels
    that were launched in time, in which a graph may have run kernels that the profiler missed.
    `synchronisers` has the nanoseconds that each operator waited for the device.
    """

    seconds: dict[str, float]
    long_gaps_s: float
    unseen_s: float
    synchronisers: Counter[str]


def idle_time(
    trace: Trace,
    host: HostTimeline,
    kernels: KernelTable,
    window: TraceWindow,
    occupancy: Occupancy,
) -> IdleTime:
    rest = occupancy.idle.minus(occupancy.loading)
    seconds = {waterfall_parts.DATA: occupancy.idle.seconds - rest.seconds}
    step_ns = (window.end - window.start) / (window.steps or 1)
    long_ns = max(_LONG_GAP_NS, _LONG_GAP_SHARE * step_ns)
    if not len(trace.device_events):
        long_gaps_s = rest[rest.lengths >= long_ns].seconds
        return IdleTime(seconds | {waterfall_parts.LAUNCH: rest.seconds}, long_gaps_s, 0, Counter())

    late = host_lateness(kernels, rest)
    on_time = rest.lengths - late
    unseen_ns = int(on_time[on_time >= _LONG_GAP_NS].sum()) if kernels.is_replayed.any() else 0
    sync_ns, synchronisers = _cost_of_syncs(trace, host, window, occupancy, rest.start, late)
    seconds[waterfall_parts.SYNC] = sync_ns / 1e9
    seconds[waterfall_parts.LAUNCH] = (int(late.sum()) - sync_ns) / 1e9
    seconds[waterfall_parts.OTHER_IDLE] = int(on_time.sum()) / 1e9
    return IdleTime(
        seconds=seconds,
        long_gaps_s=int(late[late >= long_ns].sum()) / 1e9,
        unseen_s=unseen_ns / 1e9,
        synchronisers=synchronisers,
    )


def host_lateness(kernels: KernelTable, gaps: Stretches) -> Ints:
    """The nanoseconds of each gap in which the host has not finished launching the next kernel."""
    starts = kernels.events.start

    def lateness(start: Ints, end: Ints) -> Ints:
        next_kernel = np.searchsorted(starts, start, "right")
        launched = kernels.launch_end[np.minimum(next_kernel, len(starts) - 1)]
        launched = np.where(next_kernel < len(starts), launched, end)
        return np.asarray(np.clip(launched, start, end) - start)

    return in_blocks(lateness, np.int64, gaps.start, gaps.end)


def _cost_of_syncs(
    trace: Trace,
    host: HostTimeline,
    window: TraceWindow,
    occupancy: Occupancy,
    gap_starts: Ints,
    late: Ints,
) -> tuple[int, Counter[str]]:
    """The lateness that is due to waiting for the device, and each operator's waits."""
    syncs = _sync_calls(trace, host)
    if not len(syncs):
        return 0, Counter()
    caller = host.outermost(host.matches("aten::"), host.positions(syncs))
    names = np.where(caller >= 0, take(host.ops.name, caller), syncs.name)
    start, end = np.clip([syncs.start, syncs.end], window.start, window.end)
    waits = end - start - occupancy.idle.overlap(start, end)
    first_gaps = np.append(np.searchsorted(gap_starts, syncs.start), len(gap_starts))
    late_until_next = np.diff(np.append(0, np.cumsum(late))[first_gaps])

    # Had the host not waited, it would have been that far ahead, with kernels queued.
    lead = sync_cost = 0
    wait_by_operator = Counter[str]()
    for name, wait, gap in np.column_stack([names, waits, late_until_next]).tolist():
        lead += wait
        avoidable = min(lead, gap)
        lead -= avoidable
        sync_cost += avoidable
        wait_by_operator[host.names[name]] += wait
    return sync_cost, wait_by_operator


def _sync_calls(trace: Trace, host: HostTimeline) -> EventTable:
    """The runtime calls that block a thread that launches kernels, in order."""
    calls, device = trace.runtime_calls, trace.device_events
    reads_back = np.isin(calls.correlation, device.correlation[host.matches(_READ_BACK, device)])
    syncs = calls[host.matches(_BLOCKING, calls) | reads_back]
    launching_threads = np.flatnonzero(np.bincount(calls.lane[host.matches(LAUNCH, calls)]))
    syncs = syncs[np.isin(syncs.lane, launching_threads)]
    return syncs[np.argsort(syncs.start, kind="stable")]
