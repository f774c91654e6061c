"""The margin that a formula keeps once calls have cost far more, or less, than it was sure of."""

from collections.abc import Callable
from math import sqrt

from flopsight.meter.live.cost.rates import Rates
from flopsight.meter.live.prediction.size_range import Sizes

_LEAST_SURPRISE = 0.05
# How far the range of an estimate reaches on each side.
STANDARD_ERRORS = 3


class Surprises:
    """Tells work that has changed once from work that is unusual now and then.

    An example of the second is a larger image in every tenth step. Between two of those a formula
    predicts well again, but the calls that are not observed have their share of them too.
    """

    def __init__(self) -> None:
        self.relative_margin = 0.0
        self._checks = self._count = 0
        self._summed_misses = self._summed_squares = 0.0
        self._recurs = False
        # How the formula priced calls before the latest one, if that one was a surprise.
        self._earlier_rates_at: Callable[[Sizes], Rates] | None = None

    def check(
        self,
        sizes: Sizes,
        flops: float,
        flops_of: Callable[[Rates], float],
        sure_rates_at: Callable[[Sizes], Rates] | None,
    ) -> None:
        """Take an observed call. `sure_rates_at` is given if the formula was sure of its cost."""
        if self._earlier_rates_at:
            miss_as_before = _miss(flops_of(self._earlier_rates_at(sizes)), flops)
            self._recurs |= abs(miss_as_before) < _LEAST_SURPRISE
            self._earlier_rates_at = None
        if sure_rates_at:
            self._checks += 1
            miss = _miss(flops_of(sure_rates_at(sizes)), flops)
            if abs(miss) >= _LEAST_SURPRISE:
                self._count += 1
                self._summed_misses += miss
                self._summed_squares += miss**2
                self._recurs |= self._count > 1
                self._earlier_rates_at = sure_rates_at
        if self._recurs:
            # The mean miss of all checks, and the standard error of that mean.
            scatter = STANDARD_ERRORS * sqrt(self._summed_squares)
            self.relative_margin = (abs(self._summed_misses) + scatter) / self._checks


def _miss(predicted_flops: float, flops: float) -> float:
    """By what share of its prediction a call cost more, or if negative less."""
    return flops / predicted_flops - 1 if predicted_flops else min(flops, 1.0)
