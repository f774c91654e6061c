"""The FLOPs of a trace's kernels, from the shapes of the operators that launched them."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from flopsight.core.arrays import Flags, Ints
from flopsight.core.kernel_classes import ARITHMETIC
from flopsight.sources.profiler import operator_flops
from flopsight.sources.profiler.host import Host
from flopsight.sources.profiler.kernel_launches import Work
from flopsight.sources.profiler.profile import Call, Spent
from flopsight.sources.profiler.trace import Trace
from flopsight.sources.profiler.window import Window

KEPT_IN_EACH_PART = 20
_TF32 = re.compile("tf32|xf32|tensorop_s1688gemm", re.IGNORECASE)
_LONGEST_NAME = 300
_STOPPED = 0.5


@dataclass(kw_only=True)
class Totals:
    """`flops` is by group and dtype."""

    flops: dict[tuple[str, str | None], float] = field(default_factory=lambda: defaultdict(float))
    unmasked: float = 0.0
    recomputed: float = 0.0


class Prices:
    """Kernels that are alike share a price: those of one operator with one set of shapes."""

    def __init__(self, trace: Trace, work: Work, window: Window) -> None:
        self._trace, self._work = trace, work
        events, ops, op = work.events, trace.operators, work.operator
        name = np.where(op >= 0, np.append(ops.name, 0)[op], events.name).astype(np.int64)
        detail = np.where(op >= 0, np.append(ops.detail, 0)[op], 0)
        keys, self._like = np.unique(name * len(trace.details) + detail, return_inverse=True)
        self._keys = [divmod(key, len(trace.details)) for key in keys.tolist()]
        self._arithmetic = work.of(*ARITHMETIC)
        self.stopped = np.zeros(len(events), bool)

        calls = {
            index: self._decoded(index)
            for index in np.unique(self._like[self._arithmetic]).tolist()
            if operator_flops.group_of(trace.names[self._keys[index][0]])
        }
        outputs = operator_flops.convolution_outputs(list(calls.values()))
        self._costs = {index: operator_flops.cost(call, outputs) for index, call in calls.items()}
        priced = [index for index, cost in self._costs.items() if cost.group]
        self.counted: Flags = self._arithmetic & np.isin(self._like, priced)
        if (again := work.recomputed & work.hollow).any():
            # A checkpoint stops its second pass inside the last operator, before the arithmetic.
            first, times = ~work.recomputed, events.end - events.start
            least = np.full(len(self._keys), np.iinfo(np.int64).max)
            np.minimum.at(least, self._like[first], times[first])
            known = np.bincount(self._like, first, len(self._keys))[self._like] > 0
            self.stopped = again & known & (times < least[self._like] * _STOPPED)
        self._tf32 = np.array([bool(_TF32.search(name)) for name in trace.names])[events.name]

        # Each kernel is a share of its operator's call, and the window may hold a part of it.
        whole = np.maximum(1, events.end - events.start)
        self.inside = np.minimum(events.end, window.high) - np.maximum(events.start, window.low)
        self.inside = np.maximum(0, self.inside)
        held = np.where(window.own, whole, self.inside)
        call = np.where(op >= 0, op, len(ops) + np.arange(len(op)))
        call = np.unique(call, return_inverse=True)[1]
        weight = self.counted | (np.bincount(call, self.counted) == 0)[call]
        self._calls = held * weight * ~self.stopped / np.bincount(call, whole * weight)[call]

    def _decoded(self, index: int) -> operator_flops.Call:
        name, detail = self._keys[index]
        return operator_flops.decoded(self._trace.names[name], *self._trace.details[detail][:3])

    def _sums(self, values: NDArray[np.generic]) -> NDArray[np.float64]:
        return np.bincount(self._like, values, len(self._keys))  # type: ignore[return-value]

    def totals(self) -> Totals:
        totals, again = Totals(), self._work.recomputed
        calls = self._calls * self.counted
        first, second = (self._sums(calls * rows).round(6) for rows in (~again, again))
        tf32 = self._sums(self._tf32) > 0
        for index, cost in self._costs.items():
            if cost.group:
                dtype = "tf32" if tf32[index] and cost.dtype == "fp32" else cost.dtype
                totals.flops[cost.group, dtype] += cost.flops * float(first[index])
                totals.unmasked += cost.unmasked * float(first[index])
                totals.recomputed += cost.flops * float(second[index])
        return totals

    def operators(self, spent: Ints, part: Ints, names: list[str]) -> dict[Call, Spent]:
        """The costliest of each part of the waterfall. An operator's is its longest kernel's."""
        seconds, calls = self._sums(spent) / 1e9, self._sums(self._calls)
        order = np.lexsort((spent, self.counted, self._like))
        longest = order[np.searchsorted(self._like[order], np.arange(len(self._keys)), "right") - 1]
        found: dict[Call, Spent] = {}
        kept = Counter[int]()
        for index in np.argsort(-seconds)[: np.count_nonzero(seconds)].tolist():
            row = longest[index]
            kept[part[row]] += 1
            if kept[part[row]] > KEPT_IN_EACH_PART:
                continue
            cost = self._costs.get(index) or operator_flops.cost(self._decoded(index), {})
            call = Call(
                self._trace.names[self._keys[index][0]][:_LONGEST_NAME],
                cost.shapes,
                "tf32" if self._tf32[row] and cost.dtype == "fp32" else cost.dtype,
                cost.flops if self.counted[row] else 0,
                cost.bytes,
                names[part[row]],
            )
            kernel = self._trace.names[self._work.events.name[row]][:_LONGEST_NAME]
            add_spent(found, call, Spent(float(calls[index]), float(seconds[index]), kernel))
        return found


def add_spent(totals: dict[Call, Spent], call: Call, more: Spent) -> None:
    old = totals.get(call, Spent(0, 0, more.kernel))
    totals[call] = Spent(old.calls + more.calls, old.seconds + more.seconds, old.kernel)


def batches(trace: Trace, host: Host, work: Work, window: Window) -> Counter[int]:
    """The sequences of each length that were looked up in the largest embedding."""
    launched = work.launched[window.own & (work.launched >= 0)]
    ops = host.ops[host.named("aten::embedding$")]
    if len(launched):
        ops = ops[(ops.end >= launched.min()) & (ops.start <= launched.max())]
    found: dict[int, Counter[int]] = defaultdict(Counter)
    for detail, calls in Counter(ops.detail.tolist()).items():
        shapes = operator_flops.decoded("", *trace.details[detail][:3]).shapes
        if len(shapes) > 1 and len(shapes[0]) == len(shapes[1]) == 2 and all(shapes[1]):
            rows, length = shapes[1]
            found[shapes[0][0]][length] += rows * calls
    return found[max(found, default=0)]
