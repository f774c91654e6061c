"""The search, the window and the findings, on devices whose speed is known by construction."""

import random
from dataclasses import replace

import pytest
from pytest import approx

from flopsight.analysis import benchmark_findings
from flopsight.bench import search, shapes, window
from flopsight.bench.saturation import is_flat
from flopsight.bench.session import spread
from flopsight.reports.results.benchmark import Benchmark, MatmulRate, MatmulShape, ModelShape


@pytest.fixture
def clock(monkeypatch, fake_time):
    for module in (window, search):
        monkeypatch.setattr(module, "perf_counter", fake_time)
    return fake_time


class Card:
    """Its time goes by whole waves of tiles, and a launch takes 5 us. Work is queued."""

    tile, is_gpu = (128, 256), True

    def __init__(self, clock, units):
        self.units, self._clock, self._queued = units, clock, 0

    def seconds(self, shape):
        tiles = -(-shape.m // 128) * -(-shape.n // 256)
        return 5e-6 + -(-tiles // self.units) * self.units * 128 * 256 * 2 * (shape.k + 200) / 8e14

    def matmul(self, shape):
        def run():
            self._queued += self.seconds(shape)

        return run

    def wait(self):
        self._clock.sleep(self._queued)
        self._queued = 0


@pytest.mark.parametrize("units", [58, 108, 132, 142, 148, 304])
def test_the_search_fills_whole_waves(units, clock):
    card, start = Card(clock, units), clock()
    found = search.search(card, 2)
    best = found.shapes[0]
    assert found.flops_per_s == approx(best.flops / card.seconds(best))
    assert found.flops_per_s > 0.975 * 8e14
    assert clock() - start < 2.5


def test_the_window_counts_completed_work_after_the_rate_has_settled(clock):
    """It starts at 200 calls a second, and is down to 100 after three seconds."""
    start = clock()
    held, _ = window.sustain(
        lambda: clock.sleep(min(0.01, 0.005 + (clock() - start) / 600)),
        tuple,
        work=7,
        duration_s=10,
        readings=lambda: {"power_w": 650},
    )
    assert (held.rate, held.drift, held.power_w) == approx((700, 0, 650), abs=1e-6)
    assert held.iterations * 7 / held.seconds == approx(held.rate)
    assert held.settled
    assert 10 <= held.seconds < 10.3


def test_a_rate_that_keeps_falling_is_drift(clock):
    start = clock()
    held, best = window.sustain(lambda: clock.sleep(0.01 * 1.05 ** (clock() - start)), tuple, 1, 10)
    # The thirds lie about 7 s apart.
    assert held.drift == approx(1.05**-7 - 1, abs=0.03)
    assert best > held.rate
    assert not held.settled


def test_the_interval_holds_the_true_rate_nineteen_times_in_twenty(clock):
    draw, hits = random.Random(0), 0
    for _ in range(200):
        held, _ = window.sustain(lambda: clock.sleep(draw.uniform(0.05, 0.15)), tuple, 1, 10)
        hits += held.interval[0] < 10 < held.interval[1]
    assert 180 <= hits <= 198


@pytest.mark.parametrize(
    ("rates", "flat"),
    [([10, 10], False), ([10, 10.2, 10.3], True), ([10, 10.2, 10.4], False), ([5, 10, 9, 8], True)],
)
def test_saturation(rates, flat):
    assert is_flat(rates, 0.03) == flat


def test_the_best_rate_of_a_model_is_a_harmonic_mean():
    def shape(share, rate):
        sizes = {"shape": (), "timed_shape": (), "components": (), "pass_": "forward"}
        return ModelShape(share=share, flops_per_s=rate, **sizes)

    # Half at 50, a quarter that only bursts past 100, and a quarter that was not timed.
    assert shapes.best_rate([shape(0.5, 50), shape(0.25, 130)], 100) == approx(1 / 0.015)


@pytest.mark.parametrize("seed", range(20))
def test_a_smaller_shape_keeps_its_alignment(seed):
    draw = random.Random(seed)
    shape = MatmulShape(*(draw.randrange(1, 200_000) for _ in range(3)))
    small = shapes._shrink(shape, 3e9, 2**26)
    assert small.flops <= 3e9
    assert [size % 256 for size in small[:3]] == [size % 256 for size in shape[:3]]


B200 = Benchmark(
    kind="matmul",
    complete=True,
    started=0,
    duration_s=15,
    device="b200",
    device_name="",
    dtype="bf16",
)


def codes(**fields):
    return [finding.code for finding in benchmark_findings.findings(replace(B200, **fields))]


def test_a_node_trains_at_its_slowest_card():
    rates = [1460, 1421, 1440, 1439, 1445, 1430, 1450, 1427]
    found = spread("bf16", rates)
    assert (found.slowest, found.spread, found.cost) == approx((1, 39 / 1421, 18 / 1439))
    assert codes(spreads=[found]) == []
    assert codes(spreads=[spread("bf16", [*rates, 1200])], ranks=["a"] * 9) == ["straggler"]


@pytest.mark.parametrize(("held", "expected"), [(1421e12, []), (1100e12, ["below-published"])])
def test_a_card_far_below_its_kind(held, expected):
    rate = MatmulRate(
        dtype="bf16", status="measured", sustained_flops_per_s=held, published_flops_per_s=1439e12
    )
    assert codes(matmuls=[rate]) == expected
