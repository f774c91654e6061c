"""A trace's kernels as columns, each with its class, its launch and its operator's call."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flopsight.core.arrays import Flags, Ints
from flopsight.core.kernel_classes import ARITHMETIC, CLASSES, UNKNOWN
from flopsight.reports.waterfall_parts import COPIES, GRAPHS
from flopsight.sources.profiler.graphs import (
    CapturedCall,
)
from flopsight.sources.profiler.host import HostTimeline
from flopsight.sources.profiler.operators.calls import OperatorCost
from flopsight.sources.profiler.trace import EventArgs, EventTable, Trace

KINDS = (*CLASSES, COPIES, GRAPHS, UNKNOWN)
MAY_COMPUTE = (*ARITHMETIC, GRAPHS, UNKNOWN)


@dataclass(kw_only=True)
class OperatorCalls:
    """The calls that kernels belong to: the host's operators, and then those of replayed graphs.

    A call's `name` is an index into `all_names`, and its `args` one into `all_args`. Where a
    compiler has given the `costs`, it is one into those too.
    """

    name: Ints
    args: Ints
    all_names: list[str]
    all_args: list[EventArgs]
    costs: list[OperatorCost] | None = None

    @classmethod
    def of(cls, trace: Trace) -> "OperatorCalls":
        ops = trace.operators
        return cls(name=ops.name, args=ops.args, all_names=[*trace.names], all_args=[*trace.args])

    def __len__(self) -> int:
        return len(self.name)

    def extend(self, calls: Sequence[CapturedCall]) -> None:
        distinct = {call: index for index, call in enumerate(dict.fromkeys(calls))}
        numbers = np.array([distinct[call] for call in calls], np.int32)
        self.name = np.append(self.name, len(self.all_names) + numbers)
        self.args = np.append(self.args, len(self.all_args) + numbers)
        self.all_names += (call.name for call in distinct)
        self.all_args += (call.args for call in distinct)


@dataclass(frozen=True, kw_only=True)
class KernelTable:
    """A device's kernels and copies, or in a CPU trace the operators that stand for them.

    They are in order of start. The launch's columns are -1 if it is not in the trace.
    """

    events: EventTable
    kind: Ints  # An index into `KINDS`.
    calls: OperatorCalls
    call: Ints  # A row of `calls`, or -1 if none is known.
    launch_start: Ints
    launch_end: Ints
    launch_thread: Ints
    is_replayed: Flags  # From a graph.
    is_recompute: Flags
    is_leaf: Flags  # A CPU operator that calls no other.

    def is_kind(self, *kinds: str) -> Flags:
        return np.array([kind in kinds for kind in KINDS])[self.kind]

    def launch_positions(self, host: HostTimeline) -> Ints:
        return host.position(self.launch_start, self.launch_thread)
