"""Predicting the cost of a call that was not observed, from like calls that were.

A cost is a set of rates. Those on tokens and pairs are constants for most models. Other work, such
as an image tower's, is fitted as a sum of products of the inputs' dimensions, so each input scales
its own share. Every observed call is predicted before it is learned, and those errors alone decide
how far the law is trusted.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import isclose, prod, sqrt
from operator import mul
from typing import Literal, NamedTuple

import numpy as np

from flopsight.meter.live.size_range import SizeRange, Sizes, dimensions

Use = Literal["needed", "masked", "recompute", "repeated", "teacher"]


class RateKey(NamedTuple):
    """FLOPs of one `group` for each unit of `measure`.

    Those `needed` are the call's model FLOPs. A `teacher`'s are a frozen model's, which ran in this
    call's loss.
    """

    group: str
    measure: str
    use: Use = "needed"


Rates = dict[RateKey, float]
# A product of a call's dimensions and numeric arguments, each given by its index.
Monomial = tuple[int, ...]

_MOST_SAMPLES = 96
_MOST_REMEMBERED = 2048
_MOST_TERMS = 14
_MOST_INPUTS = 6
_MOST_AXES = 5
_ROUNDING = 1e-9
# A law holds if its last few predictions were this close.
_CLOSE = 0.005
# A law that holds may still miss what starts at far larger sizes, such as a sliding window.
_MARGIN_OF_EXTRAPOLATION = 0.05
_CHECKS_OF_A_FIT = 3
_CHECKS_OF_REPEATS = 8
_RECENT_ERRORS = 24
_STANDARD_ERRORS = 3
_CHECKS_OF_A_DRIFT = 8
# A drift may gather speed, so the margin allows for more than was seen.
_ROOM_FOR_DRIFT = 2


class Prediction(NamedTuple):
    """`relative_margin` is how far off the cost may be. It is 0 where the law has been exact."""

    rates: Rates
    relative_margin: float


class ScalingLaw:
    """The law of one kind of call. `sizes` are its inputs' sizes and its number of graph nodes."""

    def __init__(self) -> None:
        self._samples: deque[tuple[Sizes, Rates]] = deque(maxlen=_MOST_SAMPLES)
        self._remembered: dict[Sizes, Rates] = {}
        self._repeat_errors: deque[float] = deque(maxlen=_CHECKS_OF_REPEATS)
        self._fit_errors: deque[float] = deque(maxlen=_RECENT_ERRORS)
        # By what share of its prediction each recent call cost more, or if negative less.
        self._excesses: deque[float] = deque(maxlen=_RECENT_ERRORS)
        self._estimates_since_sample = 0
        self._range = SizeRange()
        self._measures: set[str] = set()
        self._fit: _Fit | None = None
        self._estimates = 0
        # Whether calls of one size have cost the same, and whether the fit predicts other sizes.
        self._repeats = True
        self._fit_holds = False

    def is_sure_of(self, sizes: Sizes, nodes_are_known: bool = True) -> bool:
        """Whether observing a call of these sizes would teach nothing.

        Before a call, its number of nodes is a guess.
        """
        if self._repeats and sizes in self._remembered:
            return True
        return self._fit_holds and self._range.covers(sizes, nodes_are_known)

    def is_noisy_at(self, sizes: Sizes) -> bool:
        """Whether the law has had its chance at such sizes, and no more than an estimate came."""
        return len(self._fit_errors) >= _RECENT_ERRORS and self._range.covers(sizes)

    def learn(self, sizes: Sizes, rates: Rates, flops_of: Callable[[Rates], float]) -> None:
        """`flops_of` prices rates on this call's own tokens."""
        flops = flops_of(rates)

        def error_of(predicted: Rates) -> float:
            miss = abs(flops_of(predicted) - flops)
            return miss / flops if flops else min(miss, 1.0)

        is_repeat = sizes in self._remembered
        if is_repeat:
            self._repeat_errors.append(error_of(self._remembered[sizes]))
            self._repeats = max(self._repeat_errors) <= _CLOSE
            if self._repeats and _same(self._remembered[sizes], rates):
                return
            if self._repeat_errors[-1] > _CLOSE:
                self._remembered.clear()
        if self._samples:
            predicted = self._fitted(sizes)
            self._fit_errors.append(error_of(predicted))
            if predicted_flops := flops_of(predicted):
                self._excesses.append(flops / predicted_flops - 1)
            if is_repeat and abs(self._lag()) > _CLOSE:
                self._repeats = False  # Each call is close to the last, and they drift together.
            self._fit_holds = self._latest_error() <= _CLOSE and (self._repeats or not is_repeat)

        measures = {key.measure for key in rates}
        if not measures <= self._measures:
            # A window that looked causal, for one: the earlier rates are of other measures.
            self._samples.clear()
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
        if not self._samples:
            return None
        if self._repeats and sizes in self._remembered:
            return Prediction(self._remembered[sizes], max(self._repeat_errors, default=0.0))
        rates = self._fitted(sizes)
        if self._fit_holds and self._range.covers(sizes):
            return Prediction(rates, _CLOSE if self._latest_error() else 0.0)
        if not self._fit_errors or not self._range.has_varied_as(sizes):
            # Nothing is known of the way in which this call differs. Attention grows by the square.
            return Prediction(rates, max(1.0, self._range.growth(sizes) ** 2 - 1))
        if self._fit_holds:
            return Prediction(rates, _MARGIN_OF_EXTRAPOLATION)
        # The mean of n samples is off by s/√n in every call, and N calls scatter by s·√N in all.
        self._estimates += 1
        spread = sqrt(sum(error**2 for error in self._fit_errors) / len(self._fit_errors))
        scatter = sqrt(self._estimates) - sqrt(self._estimates - 1)
        bias = 1 / sqrt(len(self._samples))
        return self._with_drift(rates, _STANDARD_ERRORS * spread * (bias + scatter))

    def _with_drift(self, rates: Rates, margin: float) -> Prediction:
        """A fit lags behind work that keeps growing or shrinking, so it is scaled to the last call.

        The lag built up over half of the samples, and the margin lets it go on at that rate.
        """
        self._estimates_since_sample += 1
        lag = self._lag()
        scale = 1 + self._excesses[-1] if lag else 0
        if scale <= 0:
            return Prediction(rates, margin)
        growth = 1 + self._estimates_since_sample / (len(self._samples) / 2)
        scaled = {key: rate * scale for key, rate in rates.items()}
        drift = _ROOM_FOR_DRIFT * abs(lag) * growth
        return Prediction(scaled, (margin + drift) / min(scale, 1))

    def _lag(self) -> float:
        """The mean excess of the recent calls over the fit. 0 if they only scatter around it."""
        checks = len(self._excesses)
        if checks < _CHECKS_OF_A_DRIFT:
            return 0.0
        lag = sum(self._excesses) / checks
        spread = sqrt(sum([(excess - lag) ** 2 for excess in self._excesses]) / (checks - 1))
        return lag if abs(lag) > _STANDARD_ERRORS * spread / sqrt(checks) else 0.0

    def _latest_error(self) -> float:
        if len(self._fit_errors) < _CHECKS_OF_A_FIT:
            return 1.0
        checks = _CHECKS_OF_A_FIT if self._repeats else _CHECKS_OF_REPEATS
        error = max(list(self._fit_errors)[-checks:])
        return error if error > _ROUNDING else 0.0

    def _fitted(self, sizes: Sizes) -> Rates:
        if self._fit is None:
            self._fit = _fit(self._samples)
        return self._fit.rates(sizes)


def _same(first: Rates, second: Rates) -> bool:
    keys = first.keys() | second.keys()
    return all(isclose(first.get(key, 0), second.get(key, 0), rel_tol=_ROUNDING) for key in keys)


def _monomials(sizes: Sizes) -> Iterator[Monomial]:
    """What a layer's work may be in proportion to, the likeliest first."""
    tensors: list[Monomial] = []
    numbers: list[Monomial] = []
    index = 0
    for size in sizes:
        if isinstance(size, tuple):
            tensors.append(tuple(range(index, index + len(size))))
            index += len(size)
        elif not isinstance(size, str):
            numbers.append((index,))
            index += 1
    tensors = list(filter(None, tensors))[:_MOST_INPUTS]
    yield from tensors
    yield ()
    yield from numbers
    for tensor in tensors:
        yield from (tensor[:axes] for axes in range(1, len(tensor)))
        # Attention grows with the square of one axis, or of all that follow the batch.
        yield from ((*tensor, axis) for axis in tensor)
        yield (*tensor, *tensor[1:])
        yield (*tensor, *tensor)
        yield from ((*tensor, *number) for number in numbers)
    for first, second in combinations(tensors, 2):
        yield (*first, *second[1:])
    # A convolution with no padding has (height - 2) * (width - 2) outputs, which multiplies out.
    for batch_axis, *axes in (tensor for tensor in tensors if len(tensor) <= _MOST_AXES):
        for count in range(1, len(axes)):
            yield from ((batch_axis, *some) for some in combinations(axes, count))


@dataclass(frozen=True, kw_only=True)
class _Fit:
    """Rates that never changed, and for each other one its coefficient of each monomial."""

    constants: Rates
    variables: int = 0
    monomials: Sequence[Monomial] = ()
    coefficients: Sequence[tuple[RateKey, list[float]]] = ()

    def rates(self, sizes: Sizes) -> Rates:
        if not self.coefficients:
            return self.constants
        variables = dimensions(sizes)
        if len(variables) != self.variables:
            return self.constants
        values = [prod(map(variables.__getitem__, each)) for each in self.monomials]
        rates = dict(self.constants)
        for key, factors in self.coefficients:
            rates[key] = max(0.0, sum(map(mul, factors, values)))
        return rates


def _fit(all_samples: Sequence[tuple[Sizes, Rates]]) -> _Fit:
    latest_sizes, latest_rates = all_samples[-1]
    count = len(dimensions(latest_sizes))
    samples = [(values, r) for s, r in all_samples if len(values := dimensions(s)) == count]
    keys = list({key: None for _, rates in samples for key in rates})
    table = np.array([[rates.get(key, 0.0) for key in keys] for _, rates in samples])
    varies = np.ptp(table, axis=0) > _ROUNDING * table.max(axis=0, initial=0)
    varying_keys = [key for key, changed in zip(keys, varies, strict=True) if changed]
    constants = {key: rate for key, rate in latest_rates.items() if key not in varying_keys}
    if not varying_keys:
        return _Fit(constants=constants)

    monomials = list(_monomials(latest_sizes))
    features = _values_of(monomials, [values for values, _ in samples])
    targets = table[:, varies]
    scales = np.linalg.norm(features, axis=0)
    scales[scales == 0] = 1
    features = features / scales
    chosen = _choose_columns(features, targets / np.linalg.norm(targets, axis=0))
    solution = np.linalg.lstsq(features[:, chosen], targets, rcond=None)[0] / scales[chosen, None]
    return _Fit(
        constants=constants,
        variables=count,
        monomials=[monomials[column] for column in chosen],
        coefficients=list(zip(varying_keys, solution.T.tolist(), strict=True)),
    )


def _values_of(monomials: Sequence[Monomial], samples: Sequence[list[float]]) -> np.ndarray:
    """A row for each sample's dimensions, and a column for each monomial."""
    # Short monomials are filled up with the index of a last dimension that is always 1.
    variables = np.array([[*values, 1] for values in samples], dtype=float)
    degree = max(map(len, monomials))
    indices = np.array([each + (-1,) * (degree - len(each)) for each in monomials], dtype=int)
    products: np.ndarray = variables[:, indices].prod(axis=2)
    return products


def _choose_columns(features: np.ndarray, targets: np.ndarray) -> list[int]:
    """Forward selection. Each further column must explain more than a fit of noise would.

    Weaker columns are kept only if they make the fit exact with a sample to spare, which noise
    cannot do.
    """
    samples = len(features)
    chosen: list[int] = []
    before_a_weak_one: list[int] | None = None
    unexplained = (targets**2).sum()
    while len(chosen) < min(_MOST_TERMS, samples) and unexplained >= _ROUNDING**2:
        lengths = (features**2).sum(axis=0)
        independent = lengths > _ROUNDING**1.5
        if not independent.any():
            break
        gains = ((features.T @ targets) ** 2).sum(axis=1) / np.where(independent, lengths, np.inf)
        # Of columns that are equally good, the earliest is the likeliest.
        best = int(np.argmax(gains >= gains.max() * (1 - _ROUNDING)))
        is_weak = gains[best] < unexplained * min(0.5, 12 / samples)
        if chosen and is_weak and before_a_weak_one is None:
            before_a_weak_one = list(chosen)
        chosen.append(best)
        direction = features[:, best : best + 1] / sqrt(lengths[best])
        targets = targets - direction @ (direction.T @ targets)
        features = features - direction @ (direction.T @ features)
        unexplained = (targets**2).sum()
    if unexplained < _ROUNDING**2 and len(chosen) < samples:
        return chosen
    return before_a_weak_one or chosen
