"""The precisions that a call's matmuls ran in, which decide the peak."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from flopsight.core.dtypes import BITS

_ATTENTION = "attention_core"


class DtypeMix(NamedTuple):
    """The share of each dtype in a call's FLOPs.

    Attention is kept apart, since its part of the work changes with the lengths, and it stays in 16
    bits where the weights' matmuls are in 8.
    """

    attention: Mapping[str, float] = {}
    others: Mapping[str, float] = {}

    @classmethod
    def of(cls, flops: Mapping[tuple[str, str], float]) -> "DtypeMix":
        """From the FLOPs of each group and dtype."""
        attention: dict[str, float] = defaultdict(float)
        others: dict[str, float] = defaultdict(float)
        for (group, dtype), amount in flops.items():
            (attention if group == _ATTENTION else others)[dtype] += amount
        if others and not attention:
            # It ran in a kernel of its own, if at all.
            main = max(others, key=others.__getitem__)
            attention["bf16" if BITS[main] < 16 else main] = 1
        return cls(_shares(attention), _shares(others))

    def add_to(self, totals: dict[str, float], attention_flops: float, other_flops: float) -> None:
        for shares, flops in ((self.attention, attention_flops), (self.others, other_flops)):
            if flops:
                for dtype, share in shares.items():
                    totals[dtype] = totals.get(dtype, 0) + share * flops


def _shares(flops: Mapping[str, float]) -> dict[str, float]:
    total = sum(flops.values())
    return {dtype: amount / total for dtype, amount in flops.items() if amount > 0}
