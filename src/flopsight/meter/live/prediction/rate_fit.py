"""Fitting observed calls' rates as sums of products of their inputs' dimensions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import prod, sqrt
from operator import mul

import numpy as np

from flopsight.meter.live.cost.rates import RateKey, Rates
from flopsight.meter.live.prediction.size_range import Sizes, dimensions
from flopsight.meter.live.routes.route import Route

# A product of a call's dimensions and numeric arguments, each given by its index.
Monomial = tuple[int, ...]

_MOST_TERMS = 14
_MOST_INPUTS = 6
_MOST_AXES = 5
_ROUNDING = 1e-9
# A unit column that the chosen ones leave less than this of, squared, is a sum of them.
_LEAST_SQUARED_LENGTH = 3e-14
# One column explains about 1/n of the noise in n samples, and the best of many several times that.
_GAIN_OF_NOISE = 12
# The share of the squared error that weak columns may leave, and still be kept.
_LEFT_BY_A_PAYOFF = 0.01


def _monomials(sizes: Sizes) -> Iterator[Monomial]:
    """What a layer's work may be in proportion to, the likeliest first."""
    tensors: list[Monomial] = []
    numbers: list[Monomial] = []
    index = 0
    for size in sizes:
        if isinstance(size, Route):
            numbers += [(index + place,) for place in range(len(size))]
            index += len(size)
        elif isinstance(size, tuple):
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
        # Cross-attention, with the batch first or the length first.
        yield (*first, *second[1:])
        yield (*first, second[0])
    # A convolution with no padding has (height - 2) * (width - 2) outputs, which multiplies out.
    for batch_axis, *axes in (tensor for tensor in tensors if len(tensor) <= _MOST_AXES):
        for count in range(1, len(axes)):
            yield from ((batch_axis, *some) for some in combinations(axes, count))


@dataclass(frozen=True, kw_only=True)
class RateFit:
    """The `latest` call's rates. Each that has varied has a coefficient for each monomial."""

    latest: Rates
    variables: int = 0
    monomials: Sequence[Monomial] = ()
    coefficients: Sequence[tuple[RateKey, list[float]]] = ()

    def rates(self, sizes: Sizes) -> Rates:
        if not self.coefficients:
            return self.latest
        variables = dimensions(sizes)
        if len(variables) != self.variables:
            return self.latest  # An input has gained or lost an axis, so no monomial applies.
        values = [prod(map(variables.__getitem__, each)) for each in self.monomials]
        rates = dict(self.latest)
        for key, factors in self.coefficients:
            rates[key] = max(0.0, sum(map(mul, factors, values)))
        return rates


def fit_rates(all_samples: Sequence[tuple[Sizes, Rates]]) -> RateFit:
    latest_sizes, latest_rates = all_samples[-1]
    count = len(dimensions(latest_sizes))
    samples = [(values, r) for s, r in all_samples if len(values := dimensions(s)) == count]
    keys = list({key: None for _, rates in samples for key in rates})
    table = np.array([[rates.get(key, 0.0) for key in keys] for _, rates in samples])
    varies = np.ptp(table, axis=0) > _ROUNDING * table.max(axis=0, initial=0)
    varying_keys = [key for key, changed in zip(keys, varies, strict=True) if changed]
    if not varying_keys:
        return RateFit(latest=latest_rates)

    monomials = list(_monomials(latest_sizes))
    features = _values_of(monomials, [values for values, _ in samples])
    targets = table[:, varies]
    scales = np.linalg.norm(features, axis=0)
    scales[scales == 0] = 1
    features = features / scales
    chosen = _choose_columns(features, targets / np.linalg.norm(targets, axis=0))
    solution = np.linalg.lstsq(features[:, chosen], targets, rcond=None)[0] / scales[chosen, None]
    return RateFit(
        latest=latest_rates,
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

    Weaker columns are kept only if together they do what noise cannot: they make the fit exact with
    a sample to spare, or remove nearly all of its error with half of the samples to spare.
    """
    samples = len(features)
    chosen: list[int] = []
    before_a_weak_one: list[int] | None = None
    unexplained = unexplained_before_a_weak_one = (targets**2).sum()
    while len(chosen) < min(_MOST_TERMS, samples) and unexplained >= _ROUNDING**2:
        lengths = (features**2).sum(axis=0)
        independent = lengths > _LEAST_SQUARED_LENGTH
        if not independent.any():
            break
        gains = ((features.T @ targets) ** 2).sum(axis=1) / np.where(independent, lengths, np.inf)
        # Of columns that are equally good, the earliest is the likeliest.
        best = int(np.argmax(gains >= gains.max() * (1 - _ROUNDING)))
        is_weak = gains[best] < unexplained * min(0.5, _GAIN_OF_NOISE / samples)
        if chosen and is_weak and before_a_weak_one is None:
            before_a_weak_one, unexplained_before_a_weak_one = list(chosen), unexplained
        chosen.append(best)
        direction = features[:, best : best + 1] / sqrt(lengths[best])
        targets = targets - direction @ (direction.T @ targets)
        features = features - direction @ (direction.T @ features)
        unexplained = (targets**2).sum()
        has_paid_off = unexplained < _LEFT_BY_A_PAYOFF * unexplained_before_a_weak_one
        if has_paid_off and 2 * len(chosen) <= samples:
            before_a_weak_one = None
    if unexplained < _ROUNDING**2 and len(chosen) < samples:
        return chosen
    return before_a_weak_one or chosen
