"""Giving a backward matmul to its call under compiled autograd, where no autograd node runs."""

from collections import Counter
from collections.abc import Sequence

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.observation.matmuls import Matmul


class NodelessGradients:
    """Matches the matmuls of one backward pass with the forward ones of the calls that it reaches.

    Each forward matmul has at most two gradients, which have the same three sizes. If only some of
    the calls are observed, their matmuls cannot be told from the others', so none stays observed.
    """

    def __init__(self, reached: Sequence[ModelCall]) -> None:
        if not all(call.observation for call in reached):
            for call in reached:
                call.observation = None
        # The latest call first, which is the order of a backward pass.
        self._expected: dict[ModelCall, Counter[object]] = {}
        for call in reversed(reached):
            if call.observation:
                forward = (each for each in call.observation.forward if not each.under_no_grad)
                signatures: Counter[object] = Counter(each.matmul.signature for each in forward)
                self._expected[call] = signatures + signatures

    def call_of(self, matmul: Matmul) -> ModelCall | None:
        """The latest call that still expects a gradient of these sizes, or else that had any."""
        signature = matmul.signature
        for call, expected in self._expected.items():
            if expected[signature] > 0:
                expected[signature] -= matmul.gradients or 1
                return call
        alike = (call for call, expected in self._expected.items() if signature in expected)
        return next(alike, next(iter(self._expected), None))
