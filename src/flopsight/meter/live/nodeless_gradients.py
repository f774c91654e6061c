"""Giving a backward matmul to its call under compiled autograd, where no autograd node runs."""

from collections import Counter
from collections.abc import Sequence

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.matmuls import Matmul


class NodelessGradients:
    """Matches the matmuls of one backward pass with the forward ones of the calls that it reaches.

    Each forward matmul has at most two gradients, which have the same three sizes.
    """

    def __init__(self, reached: Sequence[ModelCall]) -> None:
        self._all_are_observed = all(call.observation for call in reached)
        self._gradients_left: dict[ModelCall, Counter[object]] = {}
        for call in reached:
            if call.observation:
                forward = (each for each in call.observation.forward if not each.under_no_grad)
                signatures: Counter[object] = Counter(each.matmul.signature for each in forward)
                self._gradients_left[call] = signatures + signatures

    def call_of(self, matmul: Matmul) -> ModelCall | None:
        """The observed call that lacks the most such gradients. None if it is another call's."""
        left, signature = self._gradients_left, matmul.signature
        call = max(
            left, key=lambda call: (signature in left[call], left[call][signature]), default=None
        )
        if call is None or not (self._all_are_observed or left[call][signature] > 0):
            return None
        if signature in left[call]:
            left[call][signature] -= matmul.gradients or 1
        return call
