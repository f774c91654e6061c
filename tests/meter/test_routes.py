"""Branches that no argument shows, and that leave the number of autograd nodes as it was."""

import random

import pytest
import torch
from support.metering import descend, linear, metered, mlp, sgd
from torch import nn

from flopsight.meter.live.observation import change_watch, sampling
from flopsight.meter.live.observation.recurrences import Recurrences
from flopsight.meter.live.routes.route import Route, can_extrapolate_from

STEPS, ROWS, WIDTH, WIDE = 300, 4, 8, 200


@pytest.fixture(autouse=True)
def no_audits(monkeypatch):
    """Only the route can show a branch. The budget does not depend on this machine's speed."""
    monkeypatch.setattr(change_watch, "_ALLOWANCE_S", -60)
    monkeypatch.setattr(sampling, "_EARLY_ALLOWANCE_S", 0)
    monkeypatch.setattr(sampling, "_SHARE_FOR_AUDITS", 1e-9)
    monkeypatch.setattr(sampling, "_ALLOWANCE_S", 60)


class Branching(nn.Module):
    """`is_rare` chooses the branch. A subclass gives a step's FLOPs for each row of the batch."""

    def __init__(self):
        super().__init__()
        self.body, self.is_rare = mlp(WIDTH, WIDTH), False

    def flops_per_row(self):
        return linear(WIDTH, WIDTH, 2, rows=1) + self.branch_flops_per_row()


class HeadModules(Branching):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([mlp(WIDTH, 2), mlp(WIDTH, WIDE)])

    def forward(self, features):
        return self.heads[self.is_rare](self.body(features))

    def branch_flops_per_row(self):
        return linear(WIDTH, WIDE if self.is_rare else 2, rows=1)


class HeadsWeights(HeadModules):
    """As a fused loss does, it takes a head's weight and never calls the head."""

    def forward(self, features):
        return nn.functional.linear(self.body(features), self.heads[self.is_rare][0].weight)


class HeadParameters(HeadModules):
    def __init__(self):
        super().__init__()
        del self.heads
        self.narrow = nn.Parameter(torch.ones(WIDTH, 2) / WIDTH)
        self.wide = nn.Parameter(torch.ones(WIDTH, WIDE) / WIDTH)

    def forward(self, features):
        return self.body(features) @ (self.wide if self.is_rare else self.narrow)


class Teacher(Branching):
    def __init__(self):
        super().__init__()
        self.teacher = mlp(WIDTH, WIDE, WIDTH).requires_grad_(False)

    def target(self, features):
        return self.teacher(features)

    def forward(self, features):
        with torch.no_grad():
            target = self.target(features) if self.is_rare else features
        return self.body(features) - target

    def branch_flops_per_row(self):
        return 2 * linear(WIDTH, WIDE, 1, rows=1) if self.is_rare else 0


class TeacherOutsideTheModel(Teacher):
    def __init__(self):
        super().__init__()
        self.teachers = [self.teacher]
        del self.teacher

    def target(self, features):
        return self.teachers[0](features)


class FastPathTeacher(Teacher):
    """In eval mode and with no gradients, this layer runs as one operator and calls no module."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.TransformerEncoderLayer(WIDTH, 2, WIDE, batch_first=True)
        self.teacher.eval().requires_grad_(False)

    def target(self, features):
        self.length = len(features)
        return self.teacher(features[None])[0]

    def branch_flops_per_row(self):
        """Four projections, the MLP, and attention over the batch as one sequence."""
        return 2 * WIDTH * (4 * WIDTH + 2 * WIDE + 2 * self.length) if self.is_rare else 0


class SelfConditioning(Branching):
    def forward(self, features):
        if self.is_rare:
            with torch.no_grad():
                features = self.body(features)
        return self.body(features)

    def branch_flops_per_row(self):
        return linear(WIDTH, WIDTH, 1, rows=1) if self.is_rare else 0


MODELS = [
    HeadModules,
    HeadsWeights,
    HeadParameters,
    Teacher,
    TeacherOutsideTheModel,
    FastPathTeacher,
    SelfConditioning,
]


def train(model_class, is_rare, rows=lambda: ROWS, compiled=False, micro_batches=1):
    """Returns the report, and each step's true FLOPs."""
    step_flops = []
    with metered() as job:
        model = model_class()
        optimizer = sgd(model)
        run = torch.compile(model, backend="aot_eager") if compiled else model
        for step in range(STEPS):
            flops = 0
            for _ in range(micro_batches):
                model.is_rare = is_rare(step)
                features = torch.ones(rows(), WIDTH)
                run(features).square().mean().backward()
                flops += len(features) * model.flops_per_row()
            optimizer.step()
            optimizer.zero_grad()
            step_flops.append(flops)
    return job.report, step_flops


def assert_exact(report, step_flops):
    assert report.total_model_flops == pytest.approx(sum(step_flops))
    assert report.mfu_range is None


def assert_exact_or_in_range(report, step_flops):
    if report.mfu_range is None:
        assert_exact(report, step_flops)
    else:
        true_mfu = sum(step_flops[-report.steady_steps :]) / report.steady_time_s / 1e12
        assert report.mfu_range[0] <= true_mfu <= report.mfu_range[1]


@pytest.mark.parametrize("model_class", MODELS)
def test_a_branch_that_was_observed_once_is_known_whenever_it_returns(model_class):
    rng = random.Random(0)
    report, step_flops = train(model_class, lambda step: step == 1 or rng.random() < 0.1)
    assert_exact(report, step_flops)
    assert report.count_check.steps < 20


@pytest.mark.parametrize("model_class", MODELS)
def test_a_branch_that_was_never_observed_widens_the_range(model_class):
    report, step_flops = train(model_class, lambda step: step in (100, 170, 201, 290))
    assert report.mfu_range is not None
    assert_exact_or_in_range(report, step_flops)


@pytest.mark.parametrize("model_class", MODELS)
def test_a_branch_with_a_period_is_awaited(model_class):
    """Its first three calls show the period. They are priced as the usual branch, with a margin."""
    report, step_flops = train(model_class, lambda step: step % 40 == 39)
    missed = 3 * (step_flops[39] - step_flops[0])
    assert report.total_model_flops == pytest.approx(sum(step_flops) - missed)
    assert_exact_or_in_range(report, step_flops)


@pytest.mark.parametrize("model_class", [HeadModules, Teacher, SelfConditioning])
def test_each_graph_of_a_compiled_model_has_its_own_price(model_class):
    torch.compiler.reset()
    rng = random.Random(0)
    report, step_flops = train(
        model_class, lambda step: step in (1, 2) or rng.random() < 0.1, compiled=True
    )
    assert_exact(report, step_flops)


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("model_class", MODELS)
@pytest.mark.parametrize("seed", range(2))
def test_random_branches_on_random_sizes(seed, model_class, micro_batches):
    rng = random.Random(seed)
    share = rng.uniform(0.03, 0.5)
    assert_exact_or_in_range(
        *train(
            model_class,
            lambda step: rng.random() < share,
            rows=lambda: rng.randint(2, 60),
            micro_batches=micro_batches,
        )
    )


@pytest.mark.parametrize("model_class", [HeadModules, HeadsWeights, HeadParameters])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("backward_passes", ["one for each call", "one for all"])
def test_a_head_belongs_to_the_call_that_used_it(model_class, set_to_none, backward_passes):
    """A gradient outlasts its micro-batch, and one pass may reach calls with different heads."""
    rng, step_flops = random.Random(0), []
    with metered() as job:
        model = model_class()
        optimizer = sgd(model)
        for step in range(STEPS):
            losses, flops = [], 0
            for _ in range(3):
                model.is_rare = step in (1, 2) or rng.random() < 0.1
                losses.append(model(torch.ones(ROWS, WIDTH)).square().mean())
                flops += ROWS * model.flops_per_row()
                if backward_passes == "one for each call":
                    losses.pop().backward()
            if losses:
                sum(losses).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none)
            if step == 60:
                optimizer = sgd(model)
            step_flops.append(flops)
    assert_exact(job.report, step_flops)


def test_a_head_stays_followed_after_an_evaluation_has_called_it_as_a_module():
    class Evaluated(HeadsWeights):
        def forward(self, features):
            if self.training:
                return super().forward(features)
            return [head(features) for head in self.heads]

    rng, flops = random.Random(0), 0
    with metered() as job:
        model = Evaluated()
        optimizer = sgd(model)
        for step in range(STEPS):
            model.is_rare = step in (1, 2) or rng.random() < 0.1
            descend(optimizer, model.train()(torch.ones(ROWS, WIDTH)))
            flops += ROWS * model.flops_per_row()
            if step == 20:
                with torch.no_grad():
                    model.eval()(torch.randn(50, WIDTH))
    assert_exact(job.report, [flops])


def test_a_compiled_graph_that_runs_the_same_weights_in_another_order_has_its_own_price():
    class Pooling(Branching):
        def forward(self, features):
            return self.body(features)[::2] if self.is_rare else self.body(features[::2])

        def flops_per_row(self):
            return linear(WIDTH, WIDTH, 2, rows=1) / (1 if self.is_rare else 2)

    torch.compiler.reset()
    rng = random.Random(0)
    assert_exact(*train(Pooling, lambda step: step in (1, 2) or rng.random() < 0.1, compiled=True))


def test_dropped_layers_of_unequal_sizes_are_counted_exactly():
    class Dropping(nn.ModuleList):
        def forward(self, hidden):
            for place in self.kept:
                hidden = hidden + self[place](hidden)
            return hidden

    rng, flops, widths = random.Random(0), 0, [4, 9, 17, 30, 64, 100]
    with metered() as job:
        model = Dropping(mlp(WIDTH, width, WIDTH) for width in widths)
        optimizer = sgd(model)
        for _ in range(STEPS):
            model.kept = [0] + [place for place in range(1, 6) if rng.random() < 0.7]
            descend(optimizer, model(torch.ones(ROWS, WIDTH, requires_grad=True)))
            flops += sum(2 * linear(WIDTH, widths[place]) for place in model.kept)
    assert job.report.total_model_flops == pytest.approx(flops)
    assert job.report.count_check.steps < STEPS / 4


def test_only_routes_that_repeat_one_block_can_extrapolate_from_early():
    assert can_extrapolate_from([Route(100 + 30 * blocks, 5 + 7 * blocks) for blocks in (1, 2, 5)])
    assert not can_extrapolate_from([Route(100, 5), Route(130, 12)])
    assert not can_extrapolate_from([Route(weights, 5) for weights in (100, 130, 190)])
    assert not can_extrapolate_from([Route(100, 5), Route(130, 12), Route(500, 19)])
    assert can_extrapolate_from([Route(weights, 5) for weights in range(100, 108)])


def test_a_call_is_expected_only_after_two_equal_gaps():
    recurrences = Recurrences()
    for step in (3, 10, 20):
        recurrences.note("teacher", step)
    assert recurrences.next_expected(21) is None
    recurrences.note("teacher", 30)
    assert recurrences.next_expected(31) == 40
    assert recurrences.next_expected(41) is None


class Convolutions(nn.Sequential):
    """Freezing a convolution's weight leaves the autograd graph with as many nodes."""

    def __init__(self):
        super().__init__(*(nn.Conv1d(WIDTH, WIDTH, 1, bias=False) for _ in range(2)))


@pytest.mark.parametrize("frozen_from", [200, 1201, 1202, 1203])
@pytest.mark.parametrize("is_linear", [False, True])
def test_a_weight_that_is_frozen_late_in_a_routine_is_soon_noticed(is_linear, frozen_from):
    steps = frozen_from + 40
    with metered() as job:
        model = mlp(WIDTH, WIDTH, WIDTH) if is_linear else Convolutions()
        features = torch.ones(ROWS, WIDTH) if is_linear else torch.ones(1, WIDTH, ROWS)
        optimizer = sgd(model)
        for step in range(steps):
            model[1].requires_grad_(step < frozen_from)
            descend(optimizer, model(features))
    one_pass = linear(WIDTH, WIDTH, 1)
    flops = one_pass * (5 * frozen_from + 4 * (steps - frozen_from))
    most_late_steps = 0 if is_linear else frozen_from // 256
    assert flops <= job.report.total_model_flops <= flops + most_late_steps * one_pass
    assert job.report.mfu_range is None


def test_a_layer_that_has_no_hash_is_on_the_route_too():
    class Unhashable(nn.Identity):
        __hash__ = None

    class Model(HeadModules):
        def forward(self, features):
            return Unhashable()(super().forward(features))

    assert_exact(*train(Model, lambda step: step % 7 == 1))


def test_a_layer_that_trains_in_a_single_late_step_leaves_no_gap():
    for trained_step in (600, 601):
        with metered() as job:
            model = mlp(WIDTH, WIDTH, WIDTH)
            optimizer = sgd(model)
            for step in range(650):
                model[0].requires_grad_(step == trained_step)
                descend(optimizer, model(torch.ones(ROWS, WIDTH)))
        passes = [5 if step == trained_step else 3 for step in range(650)]
        assert not job.report.gaps
        assert_exact_or_in_range(job.report, [linear(WIDTH, WIDTH, each) for each in passes])
