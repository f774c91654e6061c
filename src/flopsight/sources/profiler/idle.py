"""Why no kernel was running."""

from collections import Counter

import numpy as np

from flopsight.core.arrays import Flags, Ints
from flopsight.reports import waterfall_parts
from flopsight.sources.profiler.host import LOADER, STEP, Host
from flopsight.sources.profiler.intervals import Grid
from flopsight.sources.profiler.kernel_launches import Work
from flopsight.sources.profiler.trace import Events, Trace

_BLOCKING = r"(cuda|hip|cu)(\w+Synchronize|Memcpy(WithStream|DtoH)?|Free)(_\w+)?$"
# However it is asked for, a copy to pageable memory blocks until it is done.
_READ_BACK = r"Memcpy DtoH.*Pageable"


def loading(host: Host) -> Events:
    """A loader that another thread drains keeps no step waiting."""
    chosen, steps = host.named(LOADER), host.named(STEP)
    if steps.any():
        chosen &= np.isin(host.ops.lane, np.unique(host.ops.lane[steps]))
    return host.ops[chosen]


def blocked(grid: Grid, free: Flags, collectives: Events) -> Flags:
    """A CPU trace does not mark a wait. It is a pause between operators that a collective ends.

    The collective's own thread notes the end, and may come to that after the waiter has woken.
    """
    edges = np.diff(np.concatenate([[False], free, [False]]).astype(np.int8))
    first, after = np.flatnonzero(edges > 0), np.flatnonzero(edges < 0)
    begins, ends = grid.starts[first], grid.starts[after - 1] + grid.lengths[after - 1]
    finishes = np.append(np.sort(collectives.end), np.iinfo(np.int64).max)
    ended = finishes[np.searchsorted(finishes, begins, "right")] <= 2 * ends - begins
    waits = np.zeros(len(free), bool)
    waits[free] = np.repeat(ended, after - first)
    return waits & grid.covered(collectives.start, collectives.end)


def on_device(
    trace: Trace, host: Host, work: Work, grid: Grid, idle: Flags, busy: Flags
) -> tuple[dict[str, float], Counter[str]]:
    """The idle time by cause, and the operators that synchronised, by the time that they cost."""
    order = np.argsort(work.events.start)
    starts, lengths = grid.starts[idle], grid.lengths[idle]
    following = np.searchsorted(work.events.start[order], starts, "right")
    queued = np.append(work.queued[order], np.iinfo(np.int64).max)[following]
    late = np.clip(queued - starts, 0, lengths)

    calls = trace.calls
    read_back = np.isin(calls.link, work.events.link[host.named(_READ_BACK, work.events)])
    launching = np.unique(calls.lane[host.named(r"\w*Launch", calls)])
    syncs = calls[(host.named(_BLOCKING, calls) | read_back) & np.isin(calls.lane, launching)]
    syncs = syncs[np.argsort(syncs.start)]
    caller = host.outermost(host.named("aten::"), host.place(syncs))
    names = np.where(caller >= 0, np.append(host.ops.name, 0)[caller], syncs.name)
    held = _before(grid, busy, syncs.end) - _before(grid, busy, syncs.start)
    behind = np.append(0, np.cumsum(late))
    after = np.diff(behind[np.append(np.searchsorted(starts, syncs.start), len(starts))])

    # Had the host not waited, it would have been that far ahead, with kernels queued.
    lead, cost, blamed = 0, 0, Counter[str]()
    for name, waited, gap in zip(names.tolist(), held.tolist(), after.tolist(), strict=True):
        lead += waited
        spent = min(lead, gap)
        lead, cost = lead - spent, cost + spent
        blamed[host.names[name]] += waited
    return {
        waterfall_parts.SYNC: cost / 1e9,
        waterfall_parts.LAUNCH: (int(late.sum()) - cost) / 1e9,
        waterfall_parts.OTHER_IDLE: int((lengths - late).sum()) / 1e9,
    }, blamed


def _before(grid: Grid, cells: Flags, moments: Ints) -> Ints:
    """The time in `cells` up to each moment."""
    edges = np.append(grid.starts, grid.starts[-1] + grid.lengths[-1])
    totals = np.append(0, np.cumsum(grid.lengths * cells))
    return np.asarray(np.interp(moments, edges, totals), np.int64)
