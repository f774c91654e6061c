"""Kernel time and FLOPs by the module that launched them, and by phase of the step."""

import re
from collections.abc import Iterator

import numpy as np

from flopsight.core.arrays import Floats, Ints
from flopsight.core.kernel_classes import COLLECTIVES
from flopsight.reports.waterfall_parts import COPIES
from flopsight.sources.profiler.host import HostTimeline
from flopsight.sources.profiler.intervals import innermost, take
from flopsight.sources.profiler.kernel_costs import KernelCosts
from flopsight.sources.profiler.kernel_table import KernelTable
from flopsight.sources.profiler.names import MODULE_PREFIX
from flopsight.sources.profiler.profile import ModuleName, ModuleWork
from flopsight.sources.profiler.trace import EventTable, Tag, Trace

_LONGEST_NAME = 200
_DEEPEST = 64


def work_by_module(
    trace: Trace, host: HostTimeline, kernels: KernelTable, costs: KernelCosts, time_ns: Ints
) -> dict[ModuleName, ModuleWork]:
    """Each module's kernels, its children's included. Backward's go to the forward's module."""
    calls = trace.modules
    if not len(calls):
        return {}
    start = host.positions(calls)
    end = start + np.maximum(1, calls.duration)
    own_call = innermost(start, end, _forward_positions(host, kernels)) + 1
    uncounted_ns = np.where(costs.is_uncounted, time_ns, 0)
    # One row for each of a `ModuleWork`'s totals, and one column for each call of a module.
    of_kernels = (time_ns, costs.kernel_flops(), costs.kernel_spreads(), uncounted_ns)
    own = np.array([np.bincount(own_call, row, len(calls) + 1)[1:] for row in of_kernels], float)
    tree = _CallTree(_with_usual_parents(_parents(start, end), calls.name), calls.name)
    return _sum_by_name(trace.names, calls, tree, tree.with_children(own))


class _CallTree:
    """Calls of modules, each with its `parent` and its `depth`."""

    def __init__(self, parent: Ints, names: Ints) -> None:
        self.parent = parent
        self.depth = np.zeros(len(parent), np.int32)
        self.is_inside_itself = np.zeros(len(parent), bool)
        for rows, ancestors in self._ancestors():
            self.depth[rows] += 1
            self.is_inside_itself[rows] |= names[rows] == names[ancestors]

    def _ancestors(self) -> Iterator[tuple[Ints, Ints]]:
        """The calls that have a parent with those parents, then with their grandparents, and on."""
        rows, ancestors = np.arange(len(self.parent)), self.parent
        for _ in range(_DEEPEST):
            rows, ancestors = rows[ancestors >= 0], ancestors[ancestors >= 0]
            if not len(rows):
                return
            yield rows, ancestors
            ancestors = self.parent[ancestors]

    def with_children(self, own: Floats) -> Floats:
        totals = own.copy()
        for rows, ancestors in self._ancestors():
            for total, amounts in zip(totals, own, strict=True):
                total += np.bincount(ancestors, amounts[rows], len(self.parent))
        return totals


def _forward_positions(host: HostTimeline, kernels: KernelTable) -> Ints:
    """Where each kernel was launched, or in a backward pass, where its forward operator was."""
    positions = kernels.launch_positions(host)
    nodes = host.innermost(host.is_backward_node & (host.ops.correlation >= 0), positions)
    forward = host.forward_operator(np.where(kernels.is_recompute, -1, nodes))
    return np.where(forward >= 0, take(host.positions(host.ops), forward), positions)


def _parents(start: Ints, end: Ints) -> Ints:
    """The innermost call that holds each call, or -1."""
    parent = [-1] * len(start)
    ends = end.tolist()
    open_calls: list[int] = []
    order = np.lexsort((-end, start))
    for row, begins in zip(order.tolist(), start[order].tolist(), strict=True):
        while open_calls and ends[open_calls[-1]] <= begins:
            open_calls.pop()
        if open_calls:
            parent[row] = open_calls[-1]
        open_calls.append(row)
    return np.array(parent)


def _with_usual_parents(parent: Ints, names: Ints) -> Ints:
    """Checkpointing calls a module again from the backward pass, outside its parent's call."""
    usual = np.full(names.max() + 1, -1)
    has_parent = (parent >= 0) & (take(names, parent) != names)
    usual[names[has_parent]] = parent[has_parent]
    adopted = np.where(parent >= 0, parent, usual[names])
    # Two modules may call each other, and neither can then be the other's ancestor for good.
    ancestor = adopted
    for _ in range(_DEEPEST):
        ancestor = take(adopted, ancestor)
        if (ancestor < 0).all():
            return adopted
    return parent


def _sum_by_name(
    names: list[str], calls: EventTable, tree: _CallTree, totals: Floats
) -> dict[ModuleName, ModuleWork]:
    """The modules in the order of their first calls."""

    def name_of(row: int) -> str:
        return names[int(calls.name[row])].removeprefix(MODULE_PREFIX)[:_LONGEST_NAME]

    parent, depth = tree.parent, tree.depth
    rows = np.flatnonzero(totals.any(axis=0) & ~tree.is_inside_itself)
    rows = rows[np.lexsort((depth[rows], calls.start[rows]))]
    _, first, index = np.unique(calls.name[rows], return_index=True, return_inverse=True)
    time_ns, flops, spread, uncounted_ns = (np.bincount(index, column[rows]) for column in totals)
    call_counts = np.bincount(index)
    modules = {}
    for at in np.argsort(first, kind="stable").tolist():
        row = rows[first[at]]
        module = ModuleName(
            name=name_of(row),
            kind=re.sub(r"[_.]\d+\b", "", name_of(row)),
            parent=name_of(parent[row]) if parent[row] >= 0 else None,
            depth=int(depth[row]),
        )
        modules[module] = ModuleWork(
            calls=float(call_counts[at]),
            seconds=float(time_ns[at]) / 1e9,
            flops=float(flops[at]),
            flops_spread=float(spread[at]),
            uncounted_s=float(uncounted_ns[at]) / 1e9,
        )
    return modules


def work_by_phase(
    host: HostTimeline, kernels: KernelTable, costs: KernelCosts, time_ns: Ints
) -> dict[str, ModuleWork]:
    """The forward pass, the backward pass and the optimizer, if the trace tells them apart."""
    if not (host.is_backward_node.any() or host.has_marks(Tag.BACKWARD)):
        return {}
    is_optimizer = kernels.is_kind("optimizer")
    is_backward = host.is_marked(Tag.BACKWARD, kernels.launch_start)
    if host.is_backward_node.any():
        is_backward |= host.outermost(host.is_backward_node, kernels.launch_positions(host)) >= 0
    if host.has_marks(Tag.FORWARD):
        is_forward = host.is_marked(Tag.FORWARD, kernels.launch_start)
    else:
        # A graph may hold either pass.
        is_forward = (kernels.launch_start >= 0) & ~kernels.is_replayed
    is_forward &= ~is_backward & ~is_optimizer
    is_backward &= ~is_optimizer
    is_unplaced = ~(is_forward | is_backward | is_optimizer | kernels.is_kind(*COLLECTIVES, COPIES))
    phases = {
        "forward": is_forward,
        "backward": is_backward,
        "optimizer": is_optimizer,
        "other": is_unplaced,
    }
    flops, spreads = costs.kernel_flops(), costs.kernel_spreads()
    return {
        name: ModuleWork(
            calls=0,
            seconds=int(time_ns.sum(where=chosen)) / 1e9,
            flops=float(flops.sum(where=chosen)),
            flops_spread=float(spreads.sum(where=chosen)),
            uncounted_s=int(time_ns.sum(where=chosen & costs.is_uncounted)) / 1e9,
        )
        for name, chosen in phases.items()
        if time_ns.any(where=chosen)
    }
