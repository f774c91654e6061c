"""Work that changes while the inputs' sizes and the autograd graph stay the same."""

import random

import pytest
import torch
from support.metering import descend, linear, metered, mlp, sgd

from flopsight.meter.live.observation import change_watch, sampling

STEPS, ROWS, WIDTH = 240, 4, 8


@pytest.fixture
def clock(monkeypatch):
    """The seconds by which the pace of the steps is judged."""
    seconds = [0.0]
    monkeypatch.setattr(change_watch, "perf_counter", lambda: seconds[0])
    monkeypatch.setattr(change_watch, "_ALLOWANCE_S", 60)
    return seconds


def train(negatives_in_step, after_step=lambda negatives: None):
    """A contrastive loss outside the module. Returns the report, and each step's true FLOPs."""
    step_flops = []
    with metered() as job:
        model = mlp(WIDTH, WIDTH)
        optimizer = sgd(model)
        for step in range(STEPS):
            negatives = negatives_in_step(step)
            descend(optimizer, model(torch.ones(ROWS, WIDTH)) @ torch.ones(WIDTH, negatives))
            step_flops.append(linear(WIDTH, WIDTH, 2) + linear(WIDTH, negatives, 2))
            after_step(negatives)
    return job.report, step_flops


def assert_range_holds(report, step_flops):
    true_mfu = sum(step_flops[-report.steady_steps :]) / report.steady_time_s / 1e12
    low, high = report.mfu_range
    assert low <= true_mfu <= high


@pytest.mark.parametrize(("before", "after"), [(16, 256), (256, 16)])
def test_a_change_of_pace_brings_an_audit(clock, monkeypatch, before, after):
    monkeypatch.setattr(change_watch, "_CHEAP_AUDIT_S", 0)

    def take_time(negatives):
        clock[0] += negatives / 1000

    report, step_flops = train(lambda step: before if step < 100 else after, take_time)
    # The pace is read at least whenever the run has grown by an eighth.
    most_missed = 2 * 13 * linear(WIDTH, abs(after - before), 2)
    assert report.total_model_flops == pytest.approx(sum(step_flops), abs=most_missed)
    assert_range_holds(report, step_flops)


def test_a_return_to_earlier_work_brings_an_audit_too(clock, monkeypatch):
    monkeypatch.setattr(change_watch, "_CHEAP_AUDIT_S", 0)

    def take_time(negatives):
        clock[0] += negatives / 1000

    report, step_flops = train(lambda step: 256 if 60 <= step < 140 else 16, take_time)
    # The two delays lie within a quarter of the run so far, and err in opposite directions.
    most_missed = 140 // 4 * linear(WIDTH, 256 - 16, 2)
    assert report.total_model_flops == pytest.approx(sum(step_flops), abs=most_missed)
    assert_range_holds(report, step_flops)


def test_a_pace_that_only_jitters_is_soon_left_alone(clock, monkeypatch):
    monkeypatch.setattr(change_watch, "_CHEAP_AUDIT_S", 0)
    watch, audits = change_watch.ChangeWatch(), 0
    for stretch in range(1, 100):
        clock[0] += 10 * (0.05, 0.1, 0.15)[stretch % 3]
        if watch.request_audit_if_due(10 * stretch):
            watch.note_audit(10 * stretch, cost_s=0.01)
            audits += 1
    assert audits == 3


def test_a_request_that_no_audit_followed_costs_nothing(clock, monkeypatch):
    """No step is observed while a profiler runs."""
    monkeypatch.setattr(change_watch, "_ALLOWANCE_S", 0.15)
    watch = change_watch.ChangeWatch()
    watch.note_audit(3, cost_s=0.1)
    for step in range(20, 200, 10):
        clock[0] += 0.5
        assert watch.request_audit_if_due(step)


class DropsTokens(torch.nn.Module):
    """Only the first `kept` tokens of each row go through the layer."""

    def __init__(self):
        super().__init__()
        self.embed, self.layer = torch.nn.Embedding(9, WIDTH), torch.nn.Linear(WIDTH, WIDTH)
        self.kept = None

    def forward(self, input_ids):
        hidden = self.embed(input_ids)
        if self.kept is None:
            return self.layer(hidden)
        return torch.cat([self.layer(hidden[:, : self.kept]), hidden[:, self.kept :]], 1)


def train_dropping_tokens(seed, drops_in_step):
    """Returns the report, and each step's true FLOPs."""
    rng, step_flops = random.Random(seed), []
    with metered() as job:
        model = DropsTokens()
        optimizer = sgd(model)
        for step in range(STEPS):
            length = rng.randint(64, 256)
            model.kept = 16 if drops_in_step(step) else None
            descend(optimizer, model(torch.ones(ROWS, length, dtype=torch.long)))
            step_flops.append(6 * WIDTH**2 * ROWS * (model.kept or length))
    return job.report, step_flops


@pytest.mark.parametrize("seed", range(4))
def test_a_branch_that_returns_is_priced_as_before(seed, monkeypatch):
    monkeypatch.setattr(sampling, "_ALLOWANCE_S", 60)
    report, step_flops = train_dropping_tokens(seed, lambda step: 80 <= step < 160)
    assert report.total_model_flops == pytest.approx(sum(step_flops))


@pytest.mark.parametrize("period", [2, 10, 30])
def test_a_rare_branch_with_smaller_matmuls_is_not_priced_as_the_usual_one(period, monkeypatch):
    monkeypatch.setattr(change_watch, "_ALLOWANCE_S", -60)
    report, step_flops = train_dropping_tokens(0, lambda step: step > 40 and step % period == 0)
    if report.mfu_range:
        assert_range_holds(report, step_flops)
    else:
        assert report.total_model_flops == pytest.approx(sum(step_flops))


def test_cheap_steps_are_audited_as_the_run_grows(clock, monkeypatch):
    monkeypatch.setattr(change_watch, "_CHEAP_AUDIT_S", 60)
    report, step_flops = train(lambda step: 16 if step < 100 else 256)
    assert report.total_model_flops == pytest.approx(sum(step_flops), rel=0.2)
    assert_range_holds(report, step_flops)


@pytest.mark.parametrize("slope", [4, -4])
def test_the_range_holds_work_that_drifts_after_the_budget_is_spent(monkeypatch, slope):
    monkeypatch.setattr(change_watch, "_ALLOWANCE_S", -60)
    monkeypatch.setattr(sampling, "_EARLY_ALLOWANCE_S", 60)
    monkeypatch.setattr(sampling, "_ALLOWANCE_S", -1)
    monkeypatch.setattr(sampling, "_OVERDRAFT_S", 60)
    report, step_flops = train(lambda step: 500 + slope * (step - STEPS // 2))
    assert report.count_check.steps < 40
    assert_range_holds(report, step_flops)


@pytest.mark.parametrize("takes_ids", [False, True])
def test_a_jagged_batch_is_counted_by_its_real_lengths(takes_ids):
    rng, tokens = random.Random(0), 0
    with metered() as job:
        layers = [torch.nn.Embedding(9, WIDTH)] if takes_ids else []
        model = torch.nn.Sequential(*layers, torch.nn.Linear(WIDTH, WIDTH))
        optimizer = sgd(model)
        for _ in range(60):
            lengths = [rng.randint(2, 30) for _ in range(ROWS)]
            rows = [torch.ones(n).long() if takes_ids else torch.ones(n, WIDTH) for n in lengths]
            batch = torch.nested.nested_tensor(rows, layout=torch.jagged)
            descend(optimizer, model(batch).values())
            tokens += sum(lengths)
    passes = 3 if takes_ids else 2
    assert job.report.total_model_flops == pytest.approx(passes * 2 * WIDTH**2 * tokens)
    assert job.report.total_tokens == (tokens if takes_ids else None)


@pytest.mark.parametrize("limit", [float("inf"), float("nan"), 1e300])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_argument_that_means_no_limit_leaves_the_count_exact(limit):
    class Clamped(torch.nn.Linear):
        def forward(self, features, limit):
            return super().forward(features)

    rng, rows = random.Random(0), 0
    with metered() as job:
        model = Clamped(WIDTH, WIDTH)
        optimizer = sgd(model)
        for _ in range(STEPS):
            features = torch.ones(rng.randint(2, 500), WIDTH)
            descend(optimizer, model(features, limit))
            rows += len(features)
    assert job.report.total_model_flops == pytest.approx(2 * 2 * WIDTH**2 * rows)
    assert job.report.mfu_range is None
