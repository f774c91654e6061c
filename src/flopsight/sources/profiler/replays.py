"""Linking the kernels of replayed graphs to the calls that were captured."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from flopsight.core.arrays import Flags, Ints
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import ARITHMETIC
from flopsight.reports.waterfall_parts import COPIES, GRAPHS
from flopsight.sources.profiler import served_steps
from flopsight.sources.profiler.graphs import (
    CapturedCall,
    GraphCapture,
    ReplayedKernel,
    ReplayMatch,
    match_replay,
)
from flopsight.sources.profiler.host import HostTimeline
from flopsight.sources.profiler.kernel_table import KINDS, KernelTable
from flopsight.sources.profiler.trace import Trace

_MATCHED_BY_ORDER = Code.GRAPHS_MATCHED.info(
    message="The FLOPs of replayed graphs are counted from a capture that has kernels of the same "
    "classes in the same order. Nothing in the traces confirms that the capture has the same batch "
    "size.",
    action="Check that the capture is this job's. Profiling its warm-up run too would confirm it.",
)
# A replay's kernel names, as bytes, and the tokens of its step.
_ReplayKey = tuple[bytes, int | None]


def link_replays(
    kernels: KernelTable,
    trace: Trace,
    host: HostTimeline,
    captures: Sequence[GraphCapture],
    is_optimizer: Flags,
) -> list[Finding]:
    """Give each replayed kernel a call of its own, like the one that was captured."""
    replays = _replays(kernels, host)
    matches = _matches(kernels, trace, replays, captures)
    new_calls: list[CapturedCall] = []
    for key, (capture, call_of_kernel, _) in matches.items():
        is_linked = call_of_kernel >= 0
        calls = call_of_kernel[is_linked]
        for replay in replays[key]:
            rows = replay[is_linked]
            kernels.call[rows] = len(kernels.calls) + len(new_calls) + calls
            kernels.is_recompute[rows] = np.array([c.is_recompute for c in capture.calls])[calls]
            is_optimizer[rows] = np.array([c.is_optimizer for c in capture.calls])[calls]
            new_calls += capture.calls
    kernels.calls.extend(new_calls)
    return [] if all(match.is_confirmed for match in matches.values()) else [_MATCHED_BY_ORDER]


def _replays(kernels: KernelTable, host: HostTimeline) -> dict[_ReplayKey, list[Ints]]:
    """The rows of each replay, with those that are alike together."""
    events = kernels.events
    rows = np.flatnonzero(kernels.is_replayed & ~kernels.is_kind(COPIES, GRAPHS))
    rows = rows[np.argsort(events.correlation[rows], kind="stable")]
    served = served_steps.find_steps(host, kernels.launch_start)
    replays = defaultdict(list)
    for replay in filter(
        len, np.split(rows, np.flatnonzero(np.diff(events.correlation[rows])) + 1)
    ):
        step = served.steps[at] if (at := served.of_kernel[replay[0]]) >= 0 else None
        replays[events.name[replay].tobytes(), step.tokens if step else None].append(replay)
    return replays


def _matches(
    kernels: KernelTable,
    trace: Trace,
    replays: dict[_ReplayKey, list[Ints]],
    captures: Sequence[GraphCapture],
) -> dict[_ReplayKey, ReplayMatch]:
    """A graph always runs the same kernels, so a capture that fits unlike replays prices none."""
    matches = {}
    kernel_sets: dict[GraphCapture, set[frozenset[ReplayedKernel]]] = defaultdict(set)
    for key, (rows, *_) in replays.items():
        names = (trace.names[name] for name in kernels.events.name[rows])
        replayed = list(map(ReplayedKernel, names, (KINDS[kind] for kind in kernels.kind[rows])))
        if match := match_replay(replayed, captures, tokens=key[1]):
            matches[key] = match
            arithmetic = (kernel for kernel in replayed if kernel.kernel_class in ARITHMETIC)
            kernel_sets[match.capture].add(frozenset(arithmetic))
    return {
        key: match
        for key, match in matches.items()
        if match.is_confirmed or len(kernel_sets[match.capture]) == 1
    }
