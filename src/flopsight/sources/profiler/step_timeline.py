"""The kernels of one step, few enough to draw."""

import numpy as np

from flopsight.core.arrays import Ints
from flopsight.core.kernel_classes import COLLECTIVES
from flopsight.reports.results.breakdown import StepTimeline, TimelineBlock
from flopsight.sources.profiler.kernel_table import KINDS, KernelTable
from flopsight.sources.profiler.profile import LONGEST_NAME
from flopsight.sources.profiler.trace import Trace
from flopsight.sources.profiler.trace_window import TraceWindow

_MOST_KERNELS = 50_000
_MOST_BLOCKS = 3000
# With more kernels than blocks, those of one class that start in one slice of the step are joined.
_SLICES = 1000


def step_timeline(
    trace: Trace, kernels: KernelTable, window: TraceWindow, owned_ns: Ints
) -> StepTimeline | None:
    """The window's middle step, from the end of the one before. Of a long one, its start alone.

    `owned_ns` is the time of the waterfall that each kernel was given.
    """
    events = kernels.events
    is_shown = window.includes
    if not len(trace.device_events):
        # A CPU's operators lie inside each other. One that mostly calls others is not drawn.
        does_its_own_work = 2 * owned_ns > events.end - events.start
        is_shown = is_shown & (does_its_own_work | kernels.is_kind(*COLLECTIVES))
    last_step = int(window.step.max(initial=0, where=is_shown))
    step = (last_step + 1) // 2
    rows = np.flatnonzero(is_shown & (window.step == step))
    if not len(rows):
        return None
    is_cut = len(rows) > _MOST_KERNELS
    rows = rows[:_MOST_KERNELS]
    start, end = events.start[rows], events.end[rows]
    step_start = int(events.end.max(initial=window.start, where=is_shown & (window.step < step)))
    step_start = min(step_start, int(start.min()))
    step_end = int(end.max()) if is_cut or step < last_step else max(window.end, int(end.max()))
    start, end = start - step_start, end - step_start

    group = np.arange(len(rows))
    if len(rows) > _MOST_BLOCKS:
        slice_index = start * _SLICES // (step_end - step_start + 1)
        group = slice_index * len(KINDS) + kernels.kind[rows]
    # Within a group, the longest kernel comes first.
    order = np.lexsort((start - end, group))
    _, firsts, counts = np.unique(group[order], return_index=True, return_counts=True)
    starts = np.minimum.reduceat(start[order], firsts)
    lengths = np.maximum.reduceat(end[order], firsts) - starts
    longest = rows[order[firsts]]
    names = events.name[longest].tolist()
    shown_names = {name: trace.names[name][:LONGEST_NAME] for name in set(names)}
    blocks = map(
        TimelineBlock,
        (shown_names[name] for name in names),
        (KINDS[kind] for kind in kernels.kind[longest].tolist()),
        (starts / 1e9).tolist(),
        (lengths / 1e9).tolist(),
        counts.tolist(),
    )
    is_one_step = window.steps == last_step + 1 and not is_cut
    return StepTimeline(trace.rank, is_one_step, (step_end - step_start) / 1e9, tuple(blocks))
