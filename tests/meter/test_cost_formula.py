"""Cost formulas, against cost functions that are known."""

import math
import random

import pytest
from pytest import approx

from flopsight.meter.live.cost.rates import RateKey
from flopsight.meter.live.prediction.branch_formulas import BranchFormulas
from flopsight.meter.live.prediction.cost_formula import CostFormula
from flopsight.meter.live.prediction.size_range import SizeRange
from flopsight.meter.live.routes.route import Route

KEY = RateKey("other", "calls")
ROUTE = Route(weights=1000, nodes=40)


def learn(formula, sizes, flops):
    formula.learn(sizes, {KEY: flops}, lambda rates: rates.get(KEY, 0))


@pytest.mark.parametrize("seed", range(20))
def test_each_input_scales_its_own_share(seed):
    rng, formula = random.Random(seed), CostFormula()
    per_token, per_pair, per_pixel, per_row = (rng.randint(1, 1000) for _ in range(4))

    def draw():
        rows, length, height, width = (rng.randint(2, 50) for _ in range(4))
        flops = per_token * length + per_pair * length**2 + per_pixel * height * width + per_row
        return ((rows, length), (rows, 3, height, width), ROUTE), rows * flops

    unobserved = 0
    for _ in range(200):
        sizes, flops = draw()
        if formula.is_sure_of(sizes):
            unobserved += 1
            prediction = formula.predict(sizes)
            assert prediction.rates[KEY] == approx(flops, rel=0.02)
        else:
            learn(formula, sizes, flops)
    assert unobserved > 150


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("seed", range(10))
def test_a_convolution_with_no_padding_is_soon_predicted(seed, axes):
    rng, formula = random.Random(seed), CostFormula()
    observed = total = error = 0
    for _ in range(200):
        rows, sides = rng.randint(1, 4), [rng.randint(6, 20) for _ in range(axes)]
        sizes, flops = ((rows, 3, *sides), ROUTE), rows * math.prod(side - 2 for side in sides)
        total += flops
        if formula.is_sure_of(sizes):
            error += formula.predict(sizes).rates[KEY] - flops
        else:
            observed += 1
            learn(formula, sizes, flops)
    assert observed < 30
    assert abs(error) < 0.005 * total


def test_a_formula_is_not_trusted_before_it_has_predicted():
    formula = CostFormula()
    for rows in (2, 8):
        learn(formula, ((rows, 4), ROUTE), 10 * rows)
    assert formula.is_sure_of(((8, 4), ROUTE))
    assert not formula.is_sure_of(((5, 4), ROUTE))


def test_inputs_that_have_varied_together_say_nothing_of_varying_apart():
    formula = CostFormula()
    for size in range(2, 12):
        learn(formula, ((size,), (2 * size,), ROUTE), 7 * size)
    assert formula.is_sure_of(((13,), (26,), ROUTE))
    assert not formula.is_sure_of(((4,), (20,), ROUTE))
    assert formula.predict(((4,), (20,), ROUTE)).relative_margin == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_range_keeps_exactly_the_relations_that_its_sizes_have(seed):
    """The nodes follow from two free dimensions, as does the third dimension."""
    rng, seen = random.Random(seed), SizeRange()
    a, b, c, d = (rng.randint(1, 9) for _ in range(4))

    def draw(more_nodes=0):
        x, y = rng.randint(1, 999), rng.randint(1, 999)
        return (x, y, a * x + b * y), Route(1000, c * x + d * y + more_nodes)

    for _ in range(40):
        seen.widen(draw())
    assert seen.has_varied_as(draw())
    assert not seen.has_varied_as(draw(more_nodes=1))
    assert seen.covers(draw(more_nodes=1), route_is_known=False)


def draw_branch(rng):
    """A cost in rows and length. Some branches have work in a measure that others lack."""
    per_token, per_pair, per_row = (rng.randint(1, 1000) for _ in range(3))
    key = rng.choice([KEY, RateKey("other", "tokens")])
    return lambda rows, n: {key: rows * (per_token * n + per_pair * n * n // 50 + 50 * per_row)}


@pytest.mark.parametrize("stretch", [1, 2, 5, 150])
@pytest.mark.parametrize("seed", range(10))
def test_one_branch_is_never_priced_as_another(seed, stretch):
    rng, formulas = random.Random(seed), BranchFormulas()
    branches = {nodes: draw_branch(rng) for nodes in rng.sample(range(10, 40), rng.randint(2, 5))}
    observed = 0
    for call in range(900):
        if call % stretch == 0:
            nodes = rng.choice(list(branches))
        rows, length = rng.randint(1, 8), rng.randint(20, 250)
        sizes, rates = ((rows, length), Route(1000, nodes)), branches[nodes](rows, length)
        formula = formulas.formula_for(sizes)
        if formula.is_sure_of(sizes):
            assert sum(formula.predict(sizes).rates.values()) == approx(sum(rates.values()), 0.01)
        else:
            observed += 1
            formulas.learn(sizes, rates, lambda rates: sum(rates.values()))
    assert observed < 20 * len(branches)


def test_a_graph_that_grows_with_the_length_is_predicted_at_new_lengths():
    formulas = BranchFormulas()
    for length in range(10, 100, 7):
        learn(formulas, ((4, length), Route(1000, 3 * length)), 100 * length)
    sizes = ((4, 50), Route(1000, 150))
    prediction = formulas.formula_for(sizes).predict(sizes)
    assert (prediction.rates[KEY], prediction.relative_margin) == approx((5000, 0))


def test_a_failed_check_at_one_size_casts_doubt_on_the_others():
    formula = CostFormula()
    for rows in range(2, 20, 2):
        learn(formula, ((rows, 4), ROUTE), 10 * rows)
    learn(formula, ((9, 4), ROUTE), 30 * 9)
    assert not formula.is_sure_of(((8, 4), ROUTE))


def test_an_input_with_another_axis_keeps_its_work_and_gets_a_margin():
    formula = CostFormula()
    for rows in range(2, 9):
        learn(formula, ((rows, 4), ROUTE), 10 * rows)
    prediction = formula.predict(((2, 4, 4), ROUTE))
    assert 20 <= prediction.rates[KEY] <= 80
    assert prediction.relative_margin >= 1


@pytest.mark.parametrize("tasks", [(0, 1, 2, 3, 4), ("tag", "parse", "translate")])
def test_an_argument_may_choose_the_branch(tasks):
    rng, formulas = random.Random(0), BranchFormulas()
    flops_per_token = {task: rng.randint(1, 1000) for task in tasks}
    for _ in range(20 * len(tasks)):
        task, length = rng.choice(tasks), rng.randint(10, 99)
        learn(formulas, ((4, length), task, ROUTE), flops_per_token[task] * length)
    for task in tasks:
        sizes = ((4, 55), task, ROUTE)
        prediction = formulas.formula_for(sizes).predict(sizes)
        assert prediction.rates[KEY] == approx(flops_per_token[task] * 55)
        assert prediction.relative_margin == 0


def formula_after(costs):
    formula = CostFormula()
    for flops in costs:
        learn(formula, ((4, 4), ROUTE), flops)
    return formula.predict(((4, 4), ROUTE))


def test_a_heavy_call_in_every_tenth_step_is_not_forgotten_between_two():
    prediction = formula_after([300 if step % 10 == 9 else 100 for step in range(39)])
    assert prediction.rates[KEY] == 100
    assert 100 * (1 + prediction.relative_margin) >= 0.9 * 100 + 0.1 * 300


def test_work_that_has_changed_once_is_exact_again():
    assert formula_after([100] * 20 + [300] * 20) == ({KEY: 300}, 0)


def test_one_call_of_a_size_is_not_trusted_if_sizes_do_not_explain_the_cost():
    rng, formula = random.Random(0), CostFormula()
    for length in range(20, 50):
        learn(formula, ((4, length), ROUTE), length * rng.choice([3, 4]))
    assert not formula.is_sure_of(((4, 30), ROUTE))


def test_calls_stay_observed_for_a_while_after_a_new_branch():
    formulas, sizes = BranchFormulas(), ((4, 4), ROUTE)
    learn(formulas, sizes, 100)
    assert formulas.is_sure_of(sizes, route_is_known=False)
    learn(formulas, ((4, 4), ROUTE._replace(nodes=45)), 170)
    for _ in range(8):
        assert not formulas.is_sure_of(sizes, route_is_known=False)
        learn(formulas, sizes, 100)
    assert formulas.is_sure_of(sizes, route_is_known=False)
