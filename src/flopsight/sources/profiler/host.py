"""What the host was doing at a moment: which operator, and in which part of the step."""

import re

import numpy as np

from flopsight.core.arrays import Flags, Ints
from flopsight.sources.profiler.intervals import holder, innermost
from flopsight.sources.profiler.trace import BACKWARD, WITH_GRAD, Events, Trace

STEP = r"ProfilerStep#"
LOADER = r"enumerate\(DataLoader\)"
OPTIMIZER = r"Optimizer\.(step|zero_grad)#"
_NODE = r"autograd::engine::evaluate_function"


class Host:
    """Threads lie end to end on one axis, so that one search serves them all."""

    def __init__(self, trace: Trace) -> None:
        self.names, self.ops = trace.names, trace.operators
        self._span = 1 + max(int(each.end.max(initial=0)) for each in (self.ops, trace.calls))
        self._start = self.place(self.ops)
        self._end = self._start + np.maximum(1, self.ops.end - self.ops.start)
        self.nodes = (self.ops.tag == BACKWARD) | self.named(_NODE)

    def place(self, events: Events) -> Ints:
        return events.start + events.lane.astype(np.int64) * self._span

    def named(self, pattern: str, events: Events | None = None) -> Flags:
        match = re.compile(pattern).match
        known = np.array([bool(match(name)) for name in self.names])
        return known[(self.ops if events is None else events).name]

    def outermost(self, chosen: Flags, places: Ints) -> Ints:
        rows = np.flatnonzero(chosen)
        return np.append(rows, -1)[holder(self._start[rows], self._end[rows], places)]

    def innermost(self, chosen: Flags, places: Ints) -> Ints:
        rows = np.flatnonzero(chosen)
        return np.append(rows, -1)[innermost(self._start[rows], self._end[rows], places)]

    def tops(self, chosen: Flags) -> Ints:
        """The chosen operators that lie inside no other of them."""
        rows = np.flatnonzero(chosen)
        return np.compress(self.outermost(chosen, self._start[rows]) == rows, rows)

    def hollow(self, rows: Ints) -> Flags:
        """These operators call no other that does any work."""
        starts = np.sort(self._start[self.named("aten::(?!detach)")])
        first, end = np.searchsorted(starts, [self._start[rows] + 1, self._end[rows]])
        return np.asarray(first >= end)

    def recomputing(self, places: Ints) -> Flags:
        """Gradients are off in a backward pass, but for a forward pass that it runs again.

        A node goes on to its own work after that. Under `create_graph` it has no other.
        """
        aten = np.flatnonzero(self.named("aten::"))
        node = self.outermost(self.nodes, self._start[aten])
        aten, node = aten[node >= 0], node[node >= 0]
        again = self.ops.tag[aten] == WITH_GRAD
        if not again.any():
            return np.zeros(len(places), bool)
        nodes, node = np.unique(node, return_inverse=True)
        first = np.full(len(nodes), np.iinfo(np.int64).max)
        last, latest = np.zeros((2, len(nodes)), np.int64)
        np.minimum.at(first, node[again], self._start[aten[again]])
        np.maximum.at(last, node[again], self._end[aten[again]])
        np.maximum.at(latest, node, self._start[aten])
        real = (last > 0) & (latest >= last)
        return holder(first[real], last[real], places) >= 0
