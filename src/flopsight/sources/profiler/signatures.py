"""Kernels grouped by what decides their cost, so that each cost is worked out once.

A signature is an operator's name with its arguments, or the name of a kernel that has no operator.
A server's attention also has its step in it, and some backward nodes their forward call.
"""

import numpy as np

from flopsight.core.arrays import Ints
from flopsight.core.kernel_classes import ARITHMETIC
from flopsight.sources.profiler import operator_flops
from flopsight.sources.profiler.backward_links import BackwardLinks, backward_links
from flopsight.sources.profiler.host import HostTimeline
from flopsight.sources.profiler.intervals import in_blocks, number_distinct
from flopsight.sources.profiler.kernel_table import KernelTable
from flopsight.sources.profiler.operator_flops import MatmulKernels, OperatorCost, RecordedCall
from flopsight.sources.profiler.served_requests import ServedStep
from flopsight.sources.profiler.served_steps import ServedSteps

# A server's attention kernel may say that it has a window, and never how wide it is.
_WINDOWED_KERNEL = r"(?is).*(sliding|chunkedcausal|local)"


class Signatures:
    """`of_kernel` has each kernel's signature, and `costs` the cost of each arithmetic one."""

    def __init__(
        self,
        host: HostTimeline,
        kernels: KernelTable,
        served: ServedSteps,
    ) -> None:
        self._kernels = kernels
        codes, self.of_kernel = number_distinct(_signature_codes(kernels))
        # The index of each one's arguments, and that of its name.
        self._keys: list[tuple[int, int]] = [
            divmod(code, len(kernels.calls.all_names)) for code in codes.tolist()
        ]
        arithmetic = np.flatnonzero(np.bincount(self.of_kernel[kernels.is_kind(*ARITHMETIC)]))
        if known := kernels.calls.costs:
            self.costs = {key: known[self._keys[key][0]] for key in arithmetic.tolist()}
            return
        recorded = {
            signature: self._decode(*self._keys[signature])
            for signature in arithmetic.tolist()
            if operator_flops.group_of(self.name(signature))
        }
        outputs = operator_flops.convolution_outputs(recorded.values())
        self.costs = {key: operator_flops.cost(call, outputs) for key, call in recorded.items()}
        self._price_served_attention(host, *served)
        if links := backward_links(host, kernels):
            self._price_by_forward(links)

    def __len__(self) -> int:
        return len(self._keys)

    def name(self, signature: int) -> str:
        return self._kernels.calls.all_names[self._keys[signature][1]]

    def cost(self, signature: int) -> OperatorCost:
        """The cost of any signature. One that is no arithmetic has bytes alone."""
        if signature in self.costs:
            return self.costs[signature]
        if known := self._kernels.calls.costs:
            return known[self._keys[signature][0]]
        return operator_flops.cost(self._decode(*self._keys[signature]), {})

    def _decode(self, args: int, name: int) -> RecordedCall:
        calls = self._kernels.calls
        return operator_flops.decode_call(calls.all_names[name], calls.all_args[args])

    def _split(self, rows: Ints, *columns: Ints) -> list[tuple[int, int, list[int]]]:
        """Give these kernels a signature for each set of values. Returns new, old, values."""
        table = np.column_stack([self.of_kernel[rows], *columns])
        distinct, index = np.unique(table, axis=0, return_inverse=True)
        self.of_kernel[rows] = len(self) + index.ravel()
        splits = []
        for old, *values in distinct.tolist():
            splits.append((len(self), old, values))
            self._keys.append(self._keys[old])
        return splits

    def _price_served_attention(
        self, host: HostTimeline, steps: list[ServedStep | None], step_of_kernel: Ints
    ) -> None:
        by_pair = [signature for signature, cost in self.costs.items() if cost.flops_per_pair]
        if not (by_pair and steps):
            return
        rows = np.flatnonzero(np.isin(self.of_kernel, by_pair) & (step_of_kernel >= 0))
        call = self._kernels.call[rows]
        has_window = np.isin(call, call[host.matches(_WINDOWED_KERNEL, self._kernels.events)[rows]])
        columns = step_of_kernel[rows], has_window.astype(int)
        for new, old, (step, is_windowed) in self._split(rows, *columns):
            self.costs[new] = _served_cost(self.costs[old], steps[step], bool(is_windowed))

    def _price_by_forward(self, links: BackwardLinks) -> None:
        """The gradient's shape also corrects the forward call, whose rows may be gathered."""
        signature_of_key = {self._keys[signature]: signature for signature in self.costs}
        forward_call = links.forward_name, links.forward_args
        matmul_counts = links.forward_matmuls, links.backward_matmuls
        for new, old, (name, args, *matmuls) in self._split(
            links.rows, *forward_call, *matmul_counts
        ):
            gradient = self._decode(*self._keys[old])
            forward = operator_flops.with_gradient(self._decode(args, name), gradient)
            self.costs[new] = operator_flops.backward_cost(forward, MatmulKernels(*matmuls))
            if (args, name) in signature_of_key:
                self.costs[signature_of_key[args, name]] = operator_flops.cost(forward, {})


def _signature_codes(kernels: KernelTable) -> Ints:
    """For each kernel, its arguments' index times the number of names, plus its name's index."""
    calls, call = kernels.calls, kernels.call
    if not len(calls):
        return kernels.events.name
    codes = calls.args.astype(np.int64) * len(calls.all_names) + calls.name
    return in_blocks(
        lambda call, name: np.where(call >= 0, codes[call], name),
        np.int64,
        call,
        kernels.events.name,
    )


def _served_cost(cost: OperatorCost, step: ServedStep | None, is_windowed: bool) -> OperatorCost:
    if step is None or step.pairs is None or step.keys is None:
        return cost
    flops = cost.flops_per_pair * step.pairs
    return cost._replace(
        flops=flops,
        unmasked_flops=flops,
        least_flops=0 if is_windowed else None,
        flops_per_pair=0,
        bytes=cost.bytes + (0 if is_windowed else cost.bytes_per_key * step.keys),
    )
