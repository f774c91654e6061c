"""Scaling laws, against cost functions that are known."""

import math
import random

import pytest
from pytest import approx

from flopsight.meter.live.scaling import RateKey, ScalingLaw
from flopsight.meter.live.size_range import SizeRange

KEY = RateKey("other", "calls")
NODES = 40


def learn(law, sizes, flops):
    law.learn(sizes, {KEY: flops}, lambda rates: rates.get(KEY, 0))


@pytest.mark.parametrize("seed", range(20))
def test_each_input_scales_its_own_share(seed):
    rng, law = random.Random(seed), ScalingLaw()
    per_token, per_pair, per_pixel, per_row = (rng.randint(1, 1000) for _ in range(4))

    def draw():
        rows, length, height, width = (rng.randint(2, 50) for _ in range(4))
        flops = per_token * length + per_pair * length**2 + per_pixel * height * width + per_row
        return ((rows, length), (rows, 3, height, width), NODES), rows * flops

    unobserved = 0
    for _ in range(200):
        sizes, flops = draw()
        if law.is_sure_of(sizes):
            unobserved += 1
            prediction = law.predict(sizes)
            assert prediction.rates[KEY] == approx(flops, rel=0.02)
        else:
            learn(law, sizes, flops)
    assert unobserved > 150


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("seed", range(10))
def test_a_convolution_with_no_padding_is_soon_predicted(seed, axes):
    rng, law = random.Random(seed), ScalingLaw()
    observed = total = error = 0
    for _ in range(200):
        rows, sides = rng.randint(1, 4), [rng.randint(6, 20) for _ in range(axes)]
        sizes, flops = ((rows, 3, *sides), NODES), rows * math.prod(side - 2 for side in sides)
        total += flops
        if law.is_sure_of(sizes):
            error += law.predict(sizes).rates[KEY] - flops
        else:
            observed += 1
            learn(law, sizes, flops)
    assert observed < 30
    assert abs(error) < 0.005 * total


def test_a_law_is_not_trusted_before_it_has_predicted():
    law = ScalingLaw()
    for rows in (2, 8):
        learn(law, ((rows, 4), NODES), 10 * rows)
    assert law.is_sure_of(((8, 4), NODES))
    assert not law.is_sure_of(((5, 4), NODES))


def test_inputs_that_have_varied_together_say_nothing_of_varying_apart():
    law = ScalingLaw()
    for size in range(2, 12):
        learn(law, ((size,), (2 * size,), NODES), 7 * size)
    assert law.is_sure_of(((13,), (26,), NODES))
    assert not law.is_sure_of(((4,), (20,), NODES))
    assert law.predict(((4,), (20,), NODES)).relative_margin == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_range_keeps_exactly_the_relations_that_its_sizes_have(seed):
    """The nodes follow from two free dimensions, as does the third dimension."""
    rng, seen = random.Random(seed), SizeRange()
    a, b, c, d = (rng.randint(1, 9) for _ in range(4))

    def draw(more_nodes=0):
        x, y = rng.randint(1, 999), rng.randint(1, 999)
        return (x, y, a * x + b * y), c * x + d * y + more_nodes

    for _ in range(40):
        seen.widen(draw())
    assert seen.has_varied_as(draw())
    assert not seen.has_varied_as(draw(more_nodes=1))
    assert seen.covers(draw(more_nodes=1), nodes_are_known=False)
