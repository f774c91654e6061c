"""Predicting the cost of a call that was not observed, from like calls that were.

A cost is a set of rates. Those on tokens and pairs are constants for most models. Other work, such
as an image tower's, is fitted as a sum of products of the inputs' dimensions, so each input scales
its own share. Every observed call is predicted before it is learned, and those errors alone decide
how far the formula is trusted.
"""

from collections import deque
from collections.abc import Callable, Collection
from math import isclose, sqrt
from typing import NamedTuple

from flopsight.meter.live.cost.rates import Rates
from flopsight.meter.live.prediction.rate_fit import RateFit, fit_rates
from flopsight.meter.live.prediction.size_range import SizeRange, Sizes, choices_in, route_in
from flopsight.meter.live.prediction.surprises import STANDARD_ERRORS, Surprises
from flopsight.meter.live.routes.route import Route, can_extrapolate_from

_MOST_SAMPLES = 96
_MOST_REMEMBERED = 2048
_ROUNDING = 1e-9
# A formula holds if its last few predictions were this close.
_CLOSE = 0.005
# A formula that holds may still miss what starts at far larger sizes, such as a sliding window.
_MARGIN_OF_EXTRAPOLATION = 0.05
_CHECKS_OF_AN_EXACT_FIT = 3
_CHECKS_OF_A_CLOSE_FIT = 8
# A fit is linear in an argument. Any two of its values lie on a line, and a third confirms it.
_CHOICES_OF_A_RULE = 3
_CHECKS_OF_A_POOR_FIT = 12
_CHECKS_OF_REPEATS = 8
_RECENT_ERRORS = 24
# An early fit may predict almost nothing, which says little of how the cost scatters.
_MOST_EXCESS = 3
_CHECKS_OF_A_DRIFT = 8
# A drift may gather speed, so the margin allows for more than was seen.
_ROOM_FOR_DRIFT = 2


class Prediction(NamedTuple):
    """`relative_margin` is how far off the cost may be. It is 0 if the formula has been exact."""

    rates: Rates
    relative_margin: float


class CostFormula:
    """Predicts calls' rates. `sizes` are a call's inputs' sizes, and then its route."""

    def __init__(self) -> None:
        self._samples: deque[tuple[Sizes, Rates]] = deque(maxlen=_MOST_SAMPLES)
        self._remembered: dict[Sizes, Rates] = {}
        self._repeat_errors: deque[float] = deque(maxlen=_CHECKS_OF_REPEATS)
        self._fit_errors: deque[float] = deque(maxlen=_RECENT_ERRORS)
        # By what share of its prediction each recent call cost more, or if negative less.
        self._excesses: deque[float] = deque(maxlen=_RECENT_ERRORS)
        self._estimates_since_sample = 0
        # The routes and the choices that the fit has predicted since it last missed.
        self._predicted_routes: set[Route] = set()
        self._predicted_choices: set[Sizes] = set()
        self._surprises = Surprises()
        self._range = SizeRange()
        self._measures: set[str] = set()
        self._fit: RateFit | None = None
        self._estimates = 0
        self._same_sizes_cost_same = True
        self._fit_holds = False

    def is_sure_of(self, sizes: Sizes, route_is_known: bool = True) -> bool:
        """Whether observing a call of these sizes would teach nothing.

        Before a call, its route is a guess.
        """
        if self._same_sizes_cost_same and sizes in self._remembered:
            # If the sizes do not explain the cost, something else may decide it.
            keeps_missing = not self._fit_holds and len(self._fit_errors) >= _CHECKS_OF_A_POOR_FIT
            return not keeps_missing or len(self._repeat_errors) >= _CHECKS_OF_REPEATS
        return self.holds_for_branch(sizes) and self._range.covers(sizes, route_is_known)

    def holds_for_branch(self, sizes: Sizes) -> bool:
        """Whether the fit has predicted calls. Those of two branches say nothing of a third."""
        routes, choices = self._predicted_routes, self._predicted_choices
        return (
            self._fit_holds
            and (sizes[-1] in routes or can_extrapolate_from(routes))
            and (len(choices) >= _CHOICES_OF_A_RULE or choices_in(sizes) in choices)
        )

    def range_where_sure(self, route: Route) -> SizeRange | None:
        """The sizes at which the fit holds for the route, if no argument chooses a branch."""
        is_simple = self._predicted_choices == {()} and route in self._predicted_routes
        return self._range if self._fit_holds and is_simple else None

    def holds_for_any_route(self) -> bool:
        return self._fit_holds and can_extrapolate_from(self._predicted_routes)

    def has_enough_samples_at(self, sizes: Sizes) -> bool:
        """Whether more observed calls of such sizes would hardly improve the estimate."""
        if self._fit_holds and not self.holds_for_branch(sizes):
            return False
        return len(self._fit_errors) >= _RECENT_ERRORS and self._range.covers(sizes)

    def learn(self, sizes: Sizes, rates: Rates, flops_of: Callable[[Rates], float]) -> None:
        """Check the formula against an observed call, and then add that call to its samples.

        `flops_of` prices rates on this call's own tokens.
        """
        flops = flops_of(rates)
        sure_rates_at = self._present_rates(sizes) if self.is_sure_of(sizes) else None
        self._surprises.check(sizes, flops, flops_of, sure_rates_at)
        remembered = self._remembered.get(sizes)
        if remembered is not None:
            self._check_repeat(_relative_error(flops_of(remembered), flops))
            if self._same_sizes_cost_same and _same(remembered, rates):
                return
        if self._samples:
            predicted_flops = flops_of(self._fitted(sizes))
            self._check_fit(sizes, predicted_flops, flops, remembered is not None)
        self._add_sample(sizes, rates)

    def _present_rates(self, sizes: Sizes) -> Callable[[Sizes], Rates]:
        """How calls are priced now, before the formula learns from a call of these `sizes`."""
        fit, remembered = self._fit_of_samples(), self._remembered.get(sizes)

        def rates_at(other: Sizes) -> Rates:
            return remembered if remembered is not None and other == sizes else fit.rates(other)

        return rates_at

    def _check_repeat(self, error: float) -> None:
        self._repeat_errors.append(error)
        self._same_sizes_cost_same = max(self._repeat_errors) <= _CLOSE
        if error > _CLOSE:
            self._remembered.clear()

    def _check_fit(
        self, sizes: Sizes, predicted_flops: float, flops: float, is_repeat: bool
    ) -> None:
        error = _relative_error(predicted_flops, flops)
        if self.holds_for_branch(sizes) and self._range.covers(sizes):
            tolerance = _MARGIN_OF_EXTRAPOLATION if self._latest_error() else _CLOSE
            if error > tolerance:
                self._remembered.clear()  # The work may have changed, at those sizes too.
        self._fit_errors.append(error)
        if error > _CLOSE:
            self._predicted_routes.clear()
            self._predicted_choices.clear()
        else:
            self._predicted_routes.add(route_in(sizes))
            self._predicted_choices.add(choices_in(sizes))
        if predicted_flops:
            self._excesses.append(flops / predicted_flops - 1)
        if is_repeat and abs(self._mean_bias()) > _CLOSE:
            # Each call is close to the last, and they drift together.
            self._same_sizes_cost_same = False
        varies_at_one_size = is_repeat and not self._same_sizes_cost_same
        self._fit_holds = self._latest_error() <= _CLOSE and not varies_at_one_size

    def _add_sample(self, sizes: Sizes, rates: Rates) -> None:
        measures = {key.measure for key in rates}
        if not measures <= self._measures:
            # A window that looked causal, for one: the earlier rates are of other measures.
            self._samples.clear()
            self._range = SizeRange()
            self._measures |= measures
        if not self._samples or not _same(self._fitted(sizes), rates):
            self._fit = None
        self._samples.append((sizes, rates))
        self._estimates_since_sample = 0
        if len(self._remembered) >= _MOST_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]
        self._remembered[sizes] = rates
        self._range.widen(sizes)

    def predict(self, sizes: Sizes) -> Prediction | None:
        """Ask once for each call: an estimate's margin is what it adds to that of the total."""
        if not self._samples:
            return None
        prediction = self._predict(sizes)
        # An estimate's own margin allows for such calls already.
        if prediction.relative_margin < self._surprises.relative_margin and self.is_sure_of(sizes):
            return Prediction(prediction.rates, self._surprises.relative_margin)
        return prediction

    def _predict(self, sizes: Sizes) -> Prediction:
        if self._same_sizes_cost_same and sizes in self._remembered:
            return Prediction(self._remembered[sizes], max(self._repeat_errors, default=0.0))
        rates = self._fitted(sizes)
        holds = self.holds_for_branch(sizes)
        if holds and self._range.covers(sizes):
            return Prediction(rates, _CLOSE if self._latest_error() else 0.0)
        is_unchecked = not self._fit_errors or (self._fit_holds and not holds)
        if is_unchecked or not self._range.has_varied_as(sizes):
            # Nothing is known of the way in which this call differs.
            return Prediction(rates, max(1.0, self._range.most_growth(sizes) - 1))
        if holds:
            return Prediction(rates, _MARGIN_OF_EXTRAPOLATION)
        # The mean of n samples is off by s/√n in every call, and N calls scatter by s·√N in all.
        self._estimates += 1
        excesses = [min(excess, _MOST_EXCESS) for excess in self._excesses]
        spread = max(_root_mean_square(self._fit_errors), _root_mean_square(excesses))
        scatter = sqrt(self._estimates) - sqrt(self._estimates - 1)
        bias = 1 / sqrt(len(self._samples))
        return self._with_drift(rates, STANDARD_ERRORS * spread * (bias + scatter))

    def _with_drift(self, rates: Rates, margin: float) -> Prediction:
        """A fit lags behind work that keeps growing or shrinking, so it is scaled to the last call.

        The lag built up over half of the samples, and the margin lets it go on at that rate.
        """
        self._estimates_since_sample += 1
        bias = self._mean_bias()
        if not bias or self._excesses[-1] <= -1:
            return Prediction(rates, margin)
        scale = 1 + self._excesses[-1]
        growth = 1 + self._estimates_since_sample / (len(self._samples) / 2)
        scaled = {key: rate * scale for key, rate in rates.items()}
        drift = _ROOM_FOR_DRIFT * abs(bias) * growth
        return Prediction(scaled, (margin + drift) / min(scale, 1))

    def _mean_bias(self) -> float:
        """The mean excess of the recent calls over the fit. 0 if they only scatter around it."""
        checks = len(self._excesses)
        if checks < _CHECKS_OF_A_DRIFT:
            return 0.0
        bias = sum(self._excesses) / checks
        spread = sqrt(sum([(excess - bias) ** 2 for excess in self._excesses]) / (checks - 1))
        return bias if abs(bias) > STANDARD_ERRORS * spread / sqrt(checks) else 0.0

    def _latest_error(self) -> float:
        """The worst of the recent checks: 0 if they were exact, and 1 if there are too few.

        A fit that is only close may have been lucky, so it needs more checks than an exact one.
        """
        errors = list(self._fit_errors)
        needed = _CHECKS_OF_AN_EXACT_FIT if self._same_sizes_cost_same else _CHECKS_OF_A_CLOSE_FIT
        if len(errors) >= needed and max(errors[-needed:]) <= _ROUNDING:
            return 0.0
        if len(errors) < _CHECKS_OF_A_CLOSE_FIT:
            return 1.0
        return max(errors[-_CHECKS_OF_A_CLOSE_FIT:])

    def _fitted(self, sizes: Sizes) -> Rates:
        return self._fit_of_samples().rates(sizes)

    def _fit_of_samples(self) -> RateFit:
        if self._fit is None:
            self._fit = fit_rates(self._samples)
        return self._fit


def _root_mean_square(values: Collection[float]) -> float:
    return sqrt(sum([value**2 for value in values]) / len(values)) if values else 0.0


def _relative_error(predicted_flops: float, flops: float) -> float:
    miss = abs(predicted_flops - flops)
    return miss / flops if flops else min(miss, 1.0)


def _same(first: Rates, second: Rates) -> bool:
    keys = first.keys() | second.keys()
    return all(isclose(first.get(key, 0), second.get(key, 0), rel_tol=_ROUNDING) for key in keys)
