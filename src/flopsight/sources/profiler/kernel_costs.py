"""The FLOPs of a trace's kernels, from the shapes of the operators that launched them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from flopsight.core.arrays import Flags, Floats, Ints
from flopsight.core.dtypes import BITS
from flopsight.core.kernel_classes import ARITHMETIC
from flopsight.core.literals import Role
from flopsight.reports.waterfall_parts import GRAPHS
from flopsight.sources.profiler.host import HostTimeline
from flopsight.sources.profiler.intervals import NEVER, blocks
from flopsight.sources.profiler.kernel_dtypes import kernel_dtype
from flopsight.sources.profiler.kernel_table import MAY_COMPUTE, KernelTable
from flopsight.sources.profiler.operator_flops import OperatorCost
from flopsight.sources.profiler.profile import (
    LONGEST_NAME,
    MOST_OPERATORS,
    OperatorWork,
    ProfiledOperator,
)
from flopsight.sources.profiler.served_steps import ServedSteps
from flopsight.sources.profiler.signatures import Signatures
from flopsight.sources.profiler.trace_window import TraceWindow

# A recomputed call was aborted if it took less than this share of the fastest ordinary one.
_ABORTED_SHARE = 0.5


@dataclass(kw_only=True)
class TraceFlops:
    """The work in a window, without what is `recomputed`.

    `flops` are by group and dtype. Where arguments only bound a call, they have the middle of its
    bounds, and `spread` is how far off that may be. `bytes` are those that the counted calls move.
    """

    flops: dict[tuple[str, str | None], float] = field(default_factory=lambda: defaultdict(float))
    spread: float = 0.0
    unmasked: float = 0.0
    recomputed: float = 0.0
    bytes: float = 0.0


class KernelCosts:
    """The work of every kernel. One that may do arithmetic `is_counted` or `is_uncounted`."""

    def __init__(
        self,
        host: HostTimeline,
        kernels: KernelTable,
        window: TraceWindow,
        served: ServedSteps,
    ) -> None:
        self._kernels = kernels
        events = kernels.events
        self._signatures = Signatures(host, kernels, served)
        self._signature, self._costs = self._signatures.of_kernel, self._signatures.costs
        is_arithmetic = kernels.is_kind(*ARITHMETIC)
        is_priced = np.zeros(len(self._signatures), bool)
        is_priced[[key for key, cost in self._costs.items() if _is_priced(cost)]] = True
        self.is_counted: Flags = is_arithmetic & is_priced[self._signature]
        self.is_uncounted: Flags = kernels.is_kind(*MAY_COMPUTE) & ~self.is_counted

        self.time_in_window = window.time_inside(events)
        self._call_share = self._call_shares(window)
        self._longest_kernel = self._longest_kernels()

    def _sum(self, values: NDArray[np.generic]) -> Floats:
        """The sum for each signature."""
        return np.bincount(self._signature, values, len(self._signatures))  # type: ignore[return-value]

    def _call_shares(self, window: TraceWindow) -> Floats:
        """The share of its call that each kernel does within the window, by time.

        If some of a call's kernels are counted, they alone share it.
        """
        call = self._kernels.call
        duration = np.maximum(1, self._kernels.events.duration)
        # Row -1 is that of the kernels with no call, each of which is a call by itself.
        has_counted = np.zeros(len(self._kernels.calls) + 1, bool)
        has_counted[call[self.is_counted]] = True
        has_share = self.is_counted | ~has_counted[call]
        call_duration = np.zeros(len(has_counted), np.int64)
        np.add.at(call_duration, call[has_share], duration[has_share])
        shares = np.empty(len(call))
        for block in blocks(len(call)):
            done = np.where(window.includes[block], duration[block], self.time_in_window[block])
            whole = np.where(call[block] >= 0, call_duration[call[block]], duration[block])
            shares[block] = np.where(has_share[block], done / whole.clip(1), 0)
        shares[self._is_aborted()] = 0
        return shares

    def _is_aborted(self) -> Flags:
        """Checkpointing stops its recompute inside the last operator, before the arithmetic."""
        suspects = self._kernels.is_recompute & self._kernels.is_leaf
        if not suspects.any():
            return suspects
        is_ordinary = ~self._kernels.is_recompute
        duration = self._kernels.events.duration
        fastest = np.full(len(self._signatures), NEVER)
        np.minimum.at(fastest, self._signature[is_ordinary], duration[is_ordinary])
        has_ordinary = self._sum(is_ordinary)[self._signature] > 0
        is_short: Flags = duration < fastest[self._signature] * _ABORTED_SHARE
        return suspects & has_ordinary & is_short

    def _longest_kernels(self) -> Ints:
        """The row of each signature's longest kernel, where a counted kernel comes first."""
        score = self.time_in_window.copy()
        score[self.is_counted] += self.time_in_window.max() + 1
        best = np.zeros(len(self._signatures), np.int64)
        np.maximum.at(best, self._signature, score)
        rows = np.flatnonzero(score == best[self._signature])
        longest = np.zeros(len(self._signatures), np.int64)
        longest[self._signature[rows]] = rows
        return longest

    def _kernel_name(self, signature: int) -> str:
        name = int(self._kernels.events.name[self._longest_kernel[signature]])
        return self._kernels.calls.all_names[name]

    def _dtype(self, signature: int, recorded: str | None) -> str | None:
        """The dtype in which an arithmetic call multiplies.

        An operator may cast its inputs first, as TF32 and Transformer Engine's FP8 do.
        """
        named = kernel_dtype(self._kernel_name(signature))
        if recorded is None or named is None:
            return recorded or named
        is_narrower = BITS[named] < min(16, BITS[recorded])
        return named if is_narrower or (recorded, named) == ("fp32", "tf32") else recorded

    def totals(self) -> TraceFlops:
        totals = TraceFlops()
        if not self.is_counted.any():
            return totals
        is_recompute = self._kernels.is_recompute
        shares = self._call_share * self.is_counted
        calls = self._sum(shares * ~is_recompute).round(6).tolist()
        recomputed_calls = self._sum(shares * is_recompute).round(6).tolist()
        for signature, cost in self._costs.items():
            if cost.group and _is_priced(cost):
                flops, times = _middle_flops(cost), calls[signature]
                totals.flops[cost.group, self._dtype(signature, cost.dtype)] += flops * times
                totals.spread += (cost.flops - flops) * times
                totals.unmasked += cost.unmasked_flops * times
                totals.recomputed += flops * recomputed_calls[signature]
                totals.bytes += cost.bytes * times
        return totals

    def kernel_flops(self) -> Floats:
        """Each kernel's share of the model's FLOPs in the window."""
        return self._share_of_calls(_middle_flops)

    def kernel_spreads(self) -> Floats:
        """How far off each of those may be."""
        return self._share_of_calls(lambda cost: cost.flops - _middle_flops(cost))

    def _share_of_calls(self, amount_of: Callable[[OperatorCost], float]) -> Floats:
        by_signature = np.zeros(len(self._signatures))
        for signature, cost in self._costs.items():
            by_signature[signature] = amount_of(cost)
        amounts: Floats = by_signature[self._signature]
        amounts *= self._call_share
        amounts[~self.is_counted | self._kernels.is_recompute] = 0
        return amounts

    def seconds_by_dtype(self) -> dict[str | None, float]:
        """The time of the matmul and attention kernels. It is under None where no dtype shows."""
        is_arithmetic = self._kernels.is_kind(*ARITHMETIC, GRAPHS)
        recorded = {key: cost.dtype for key, cost in self._costs.items() if cost.dtype}
        has_type = np.isin(np.arange(len(self._signatures)), list(recorded))[self._signature]
        seconds: dict[str | None, float] = defaultdict(float)
        rows = is_arithmetic & has_type
        by_signature = np.bincount(self._signature[rows], self.time_in_window[rows])
        for signature in np.flatnonzero(by_signature).tolist():
            seconds[self._dtype(signature, recorded[signature])] += by_signature[signature] / 1e9
        # With no types recorded, one operator may stand for kernels of several dtypes.
        rows = is_arithmetic & ~has_type
        by_name = np.bincount(self._kernels.events.name[rows], self.time_in_window[rows])
        for name in np.flatnonzero(by_name).tolist():
            seconds[kernel_dtype(self._kernels.calls.all_names[name])] += by_name[name] / 1e9
        return {dtype: float(time_s) for dtype, time_s in seconds.items()}

    def operators(
        self, time_ns: Ints, part: Ints, part_names: list[str], role: Role | None, chosen: Flags
    ) -> dict[ProfiledOperator, OperatorWork]:
        """The operators of the `chosen` kernels, given each one's time and part of the waterfall.

        An operator is in the part of its longest kernel.
        """
        seconds = self._sum(time_ns * chosen) / 1e9
        calls = self._sum(self._call_share * chosen).tolist()
        is_arithmetic = self._kernels.is_kind(*ARITHMETIC)
        operators: dict[ProfiledOperator, OperatorWork] = {}
        for signature in np.argsort(-seconds, kind="stable")[: np.count_nonzero(seconds)].tolist():
            if len(operators) == MOST_OPERATORS:
                break
            row, times = self._longest_kernel[signature], calls[signature]
            cost = self._signatures.cost(signature)
            operator = ProfiledOperator(
                name=self._signatures.name(signature)[:LONGEST_NAME],
                shapes=cost.shapes,
                dtype=self._dtype(signature, cost.dtype) if is_arithmetic[row] else cost.dtype,
                matmul=cost.matmul,
                part=part_names[part[row]],
                role=role,
            )
            counted_times = times if self.is_counted[row] else 0
            work = OperatorWork(
                calls=times,
                seconds=float(seconds[signature]),
                flops=_middle_flops(cost) * counted_times,
                flops_spread=(cost.flops - _middle_flops(cost)) * counted_times,
                bytes=cost.bytes * times,
                kernel=self._kernel_name(signature)[:LONGEST_NAME],
            )
            operators[operator] = work.plus(operators.get(operator))
        return operators


def _is_priced(cost: OperatorCost) -> bool:
    """A server's attention is priced only once its step is known."""
    return cost.group is not None and not cost.flops_per_pair


def _middle_flops(cost: OperatorCost) -> float:
    return cost.flops if cost.least_flops is None else (cost.least_flops + cost.flops) / 2
