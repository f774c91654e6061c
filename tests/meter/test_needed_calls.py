"""Which calls are a step's, and which of them train. Counts are by hand."""

import copy
import random
from contextlib import suppress

import pytest
import torch
from pytest import approx
from support import tiny
from support.metering import ROWS, components, descend, linear, metered, mlp, sgd
from torch import nn

from flopsight import Meter
from flopsight.meter.live import running_step
from flopsight.meter.live.observation import matmuls

ONE_LAYER = linear(8, 16, passes=2)


class Scored(nn.Linear):
    """It returns no tensor that a hook could sit on."""

    def forward(self, features, fails=False):
        self.loss = super().forward(features).square().mean()
        if fails:
            raise RuntimeError("out of memory")
        return self.loss.item()


@pytest.mark.parametrize("fails", [False, True])
def test_a_call_that_returns_no_tensor_trains_only_if_a_backward_pass_reaches_it(fails):
    with metered() as job:
        model = Scored(8, 16)
        optimizer = sgd(model)
        for step in range(60):
            if step % 10 == 5:
                with suppress(RuntimeError):
                    model.train(fails)(torch.randn(50, 8), fails)
            model.train()(torch.randn(ROWS, 8))
            model.loss.backward()
            optimizer.step()
    assert job.totals[::2] == (60, 60 * ONE_LAYER)


def test_a_policy_that_returns_a_distribution_for_each_move_of_an_episode():
    class Policy(nn.Linear):
        def forward(self, state):
            return torch.distributions.Categorical(logits=super().forward(state))

    with metered() as job:
        policy = Policy(8, 16)
        optimizer = sgd(policy)
        for _ in range(10):
            moves = [policy(torch.randn(ROWS, 8)) for _ in range(30)]
            descend(optimizer, sum(move.log_prob(move.sample()) for move in moves))
    assert components(job.report) == {("Policy", "trained"): 300 * ONE_LAYER}


class Potential(nn.Module):
    """The forces are the gradient of the energy, so even an evaluation has a backward pass."""

    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(mlp(8, 16), nn.Tanh(), mlp(16, 1))

    def forward(self, positions):
        energy = self.energy(positions.requires_grad_()).sum()
        return torch.autograd.grad(energy, positions, create_graph=self.training)[0]


def test_an_evaluation_that_takes_gradients_of_its_inputs_is_evaluation():
    totals = []
    for validates in (False, True):
        with metered() as job:
            model = Potential()
            optimizer = sgd(model)
            for step in range(40):
                descend(optimizer, model.train()(torch.randn(ROWS, 8)))
                for _ in range(3 if validates and step % 10 == 5 else 0):
                    model.eval()(torch.randn(50, 8))
        totals.append(job.totals)
    assert totals[0] == totals[1]
    assert "evaluation" in job.lost


def test_an_attack_in_eval_mode_is_part_of_adversarial_training():
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for _ in range(40):
            images = torch.randn(ROWS, 8)
            for _ in range(5):
                (gradient,) = torch.autograd.grad(
                    model.eval()(images.requires_grad_()).sum(), images
                )
                images = images.detach() + gradient.sign() / 10
            descend(optimizer, model.train()(images))
    assert job.totals[::2] == (40, 40 * 6 * ONE_LAYER)


def test_a_second_optimizer_that_sometimes_rests():
    rng = random.Random(0)
    with metered() as job:
        model = mlp(8, 16, 2)
        first, second = sgd(model[0]), sgd(model[1])
        for _ in range(300):
            descend(first, model(torch.ones(ROWS, 8)))
            if rng.random() < 0.9:
                second.step()
    assert job.totals[::2] == (300, 300 * (ONE_LAYER + linear(16, 2)))


def test_a_frozen_tower_that_is_called_with_gradients_on_before_the_loss():
    with metered() as job:
        trained, frozen = mlp(8, 16), mlp(4, 16).requires_grad_(False)
        optimizer = sgd(trained)
        for _ in range(100):
            texts = trained(torch.randn(ROWS, 8))
            images = frozen(torch.randn(ROWS, 4))
            descend(optimizer, texts @ images.T)
    assert job.report.mfu_range is None
    assert components(job.report) == {
        ("Sequential", "trained"): 100 * (ONE_LAYER + linear(16, ROWS, passes=2)),
        ("Sequential 2", "frozen"): 100 * linear(4, 16, passes=1),
    }


def test_what_a_dataloader_computes_is_not_counted_by_a_meter():
    def project(rows):
        return torch.stack(rows) @ torch.ones(8, 8)

    model = mlp(8, 16)
    loader = torch.utils.data.DataLoader(torch.ones(40 * ROWS, 8), ROWS, collate_fn=project)
    with Meter(model, peak_tflops=1) as meter:
        optimizer = sgd(model)
        for batch in meter.iter(loader):
            descend(optimizer, model(batch))
            meter.step()
    assert meter.report().total_model_flops == 40 * ONE_LAYER


def test_evaluations_in_two_consecutive_steps_do_not_make_later_ones_work():
    with metered() as job:
        model = mlp(8, 16)
        average, optimizer = copy.deepcopy(model), sgd(model)
        for step in range(100):
            descend(optimizer, model(torch.randn(ROWS, 8)))
            if step in (10, 11, 40, 60, 80):
                with torch.no_grad():
                    average(torch.randn(ROWS, 8))
    # The second of the pair looks like a teacher's call.
    assert job.report.total_model_flops <= 100 * ONE_LAYER + linear(8, 16, passes=1)


@pytest.mark.parametrize("is_average", [False, True])
def test_sampling_in_two_consecutive_steps_is_evaluation(is_average):
    with metered() as job:
        model = mlp(8, 16)
        sampler, optimizer = copy.deepcopy(model) if is_average else model, sgd(model)
        for step in range(100):
            descend(optimizer, model(torch.randn(ROWS, 8)))
            with torch.no_grad():
                for _ in range(30 if step in (50, 51, 55, 59) else 0):
                    sampler(torch.randn(ROWS, 8))
    assert job.report.total_model_flops == 100 * ONE_LAYER


def test_many_calls_that_begin_late_are_work_from_their_third_step():
    with metered() as job:
        model, teacher = mlp(8, 16), mlp(8, 32)
        optimizer = sgd(model)
        for step in range(100):
            with torch.no_grad():
                for _ in range(30 if step >= 50 else 0):
                    teacher(torch.randn(ROWS, 8))
            descend(optimizer, model(torch.randn(ROWS, 8)))
    assert components(job.report)["Sequential 2", "frozen"] == 48 * 30 * linear(8, 32, passes=1)


def test_a_step_with_more_trained_calls_than_are_kept_has_a_gap(monkeypatch):
    monkeypatch.setattr(running_step, "_MOST_CALLS", 16)
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for _ in range(8):
            descend(optimizer, sum(model(torch.ones(ROWS, 8)) for _ in range(40)))
    assert job.report.mfu is None
    assert "count-has-gaps" in tiny.codes(job.report)


def test_a_model_that_is_copied_for_each_step_stays_one_component():
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for _ in range(200):
            learner = copy.deepcopy(model)
            learner(torch.ones(ROWS, 8)).sum().backward()
            model[0].weight.grad = learner[0].weight.grad
            optimizer.step()
            del learner
    assert components(job.report) == {("Sequential", "trained"): 200 * ONE_LAYER}


def test_a_second_model_with_the_same_weights_and_another_stride_is_counted_anew():
    with metered() as job:
        for stride in (1, 2):
            model = nn.Conv1d(8, 16, 1, stride)
            optimizer = sgd(model)
            for _ in range(100):
                descend(optimizer, model(torch.ones(1, 8, 2 * ROWS)))
            del model, optimizer
    assert job.totals[::2] == (100, 100 * ONE_LAYER)


class Reshaping(nn.Linear):
    """Some calls make more nodes, and some of those also drop half of the rows."""

    def forward(self, features):
        hidden = super().forward(features)
        hidden = hidden[: self.rows] * 1 if self.rows else hidden
        return hidden @ self.weight


@pytest.mark.parametrize("kept_rows", [ROWS, ROWS // 2])
def test_a_graph_with_more_nodes_and_the_same_matmuls(kept_rows):
    is_rare = kept_rows == ROWS
    other_steps = {150, 250} if is_rare else set(range(150, 300))
    with metered() as job:
        model = Reshaping(8, 16)
        optimizer = sgd(model)
        for step in range(300):
            model.rows = kept_rows if step in other_steps else None
            descend(optimizer, model(torch.ones(ROWS, 8)))
    rows = 300 * ROWS - len(other_steps) * (ROWS - kept_rows)
    by_hand = 300 * ONE_LAYER + linear(16, 8, rows=rows)
    assert job.report.total_model_flops == approx(by_hand, rel=0.002)
    assert job.report.mfu_range is None
    assert job.report.count_check.steps < 75


def test_a_grouped_matmul_whose_right_operand_is_cut_among_the_groups():
    arguments = {"self": torch.ones(3, 4, 8), "mat2": torch.ones(8, 48)}
    assert matmuls.READERS["_grouped_mm"](arguments, None).flops == 2 * 4 * 8 * 48


def attack(model, iterations, rows=ROWS):
    images = torch.randn(rows, 8)
    for _ in range(iterations):
        (gradient,) = torch.autograd.grad(model.eval()(images.requires_grad_()).sum(), images)
        images = images.detach() + gradient.sign() / 10
    return images


def test_an_attack_after_the_optimizer_is_freed_is_no_step():
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for _ in range(20):
            descend(optimizer, model(torch.randn(ROWS, 8)))
        del optimizer
        attack(model, 30)
    assert job.totals[::2] == (20, 20 * ONE_LAYER)
    assert "no-optimizer" not in tiny.codes(job.report)


def test_an_evaluation_may_attack_as_every_step_does():
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for step in range(70):
            images = attack(model, 3)
            descend(optimizer, model.train()(images))
            if step % 20 == 19:
                attack(model, 40)
    assert job.totals[::2] == (70, 70 * 4 * ONE_LAYER)


def train_with_occasional_calls(calls_in_step, by_teacher, has_loader):
    """The calls are on a view of the batch that shares no value with the trained call's."""
    batches, calls = torch.randn(300 * ROWS, 8), 0
    loader = torch.utils.data.DataLoader(batches, ROWS) if has_loader else batches.split(ROWS)
    with metered() as job:
        model = mlp(8, 16)
        other = mlp(8, 16).eval().requires_grad_(False) if by_teacher else model
        optimizer = sgd(model)
        for step, batch in enumerate(loader):
            with torch.no_grad():
                for _ in range(calls_in_step(step)):
                    other(batch + 1)
                    calls += 1
            descend(optimizer, model(batch))
    counted_calls = (job.report.total_model_flops - 300 * ONE_LAYER) / linear(8, 16, passes=1)
    return counted_calls, calls


@pytest.mark.parametrize("by_teacher", [False, True])
@pytest.mark.parametrize("pattern", ["every second", "every tenth", "by chance"])
def test_calls_that_follow_the_loading_of_a_steps_batch_are_its_work(pattern, by_teacher):
    rng = random.Random(0)
    calls_in_step = {
        "every second": lambda step: step % 2,
        "every tenth": lambda step: int(step % 10 == 9),
        "by chance": lambda step: rng.choice([0, 0, 0, 3]) if step else 0,
    }
    counted_calls, calls = train_with_occasional_calls(calls_in_step[pattern], by_teacher, True)
    assert counted_calls == calls


@pytest.mark.parametrize("by_teacher", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_with_no_loader_frequent_calls_are_work_once_their_rhythm_shows(seed, by_teacher):
    rng = random.Random(seed)
    calls_in_step = (lambda step: int(rng.random() < 0.25)) if seed else (lambda step: step % 2)
    counted_calls, calls = train_with_occasional_calls(calls_in_step, by_teacher, False)
    assert calls - 3 <= counted_calls <= calls


@pytest.mark.parametrize("by_teacher", [False, True])
def test_with_no_loader_a_call_in_every_tenth_step_is_an_evaluation(by_teacher):
    counted_calls, _ = train_with_occasional_calls(lambda step: step % 10 == 9, by_teacher, False)
    assert counted_calls == 0


def test_a_backward_pass_through_a_call_of_an_earlier_step_is_a_gap():
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for _ in range(10):
            first, second = model(torch.ones(ROWS, 8)), model(torch.ones(ROWS, 8))
            descend(optimizer, first)
            descend(optimizer, second)
    assert job.report.mfu is None
    assert any("earlier step" in gap for gap in job.report.gaps)


def test_a_state_that_is_never_detached_is_a_gap():
    with metered() as job:
        model, state = mlp(8, 8), torch.ones(ROWS, 8)
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
        for _ in range(10):
            state = model(state)
            state.sum().backward(retain_graph=True)
            optimizer.step()
    assert any("earlier step" in gap for gap in job.report.gaps)


def test_the_gradients_of_each_sample_are_counted():
    def loss(weights, sample):
        return torch.func.functional_call(model, weights, sample[None]).sum()

    with metered() as job:
        model = mlp(8, 16, 4)
        optimizer = sgd(model)
        for _ in range(10):
            weights = {name: weight.detach() for name, weight in model.named_parameters()}
            gradients = torch.vmap(torch.func.grad(loss), (None, 0))(weights, torch.ones(ROWS, 8))
            for name, weight in model.named_parameters():
                weight.grad = gradients[name].mean(0)
            optimizer.step()
    assert job.report.total_model_flops == 10 * (ONE_LAYER + linear(16, 4))


def test_a_hook_that_compresses_gradients_counts_in_hfu_alone():
    def compress(weight):
        weight.grad @ torch.ones(8, 2)

    with metered() as job:
        model = mlp(8, 16)
        model[0].weight.register_post_accumulate_grad_hook(compress)
        optimizer = sgd(model)
        for _ in range(60):
            descend(optimizer, model(torch.ones(ROWS, 8)))
    assert job.report.total_model_flops == 60 * ONE_LAYER
    assert job.report.hfu / job.report.mfu == approx(1 + 2 * 16 * 8 * 2 / ONE_LAYER)


@pytest.mark.parametrize("period", [1, 2, 5])
def test_a_generator_that_trains_now_and_then_on_the_output_that_the_critic_saw(period):
    with metered() as job:
        generator, critic = mlp(8, 16), nn.Linear(16, 1)
        generator_optimizer, critic_optimizer = sgd(generator), sgd(critic)
        for step in range(100):
            fake = generator(torch.randn(ROWS, 8))
            descend(critic_optimizer, critic(fake.detach()))
            if step % period == period - 1:
                descend(generator_optimizer, critic(fake))
    every_step = linear(8, 16, passes=1) + linear(16, 1, passes=2)
    generators_step = linear(8, 16, passes=1) + linear(16, 1)
    assert not job.report.gaps
    assert job.report.total_steps == 100
    missed = 100 * every_step + 100 // period * generators_step - job.report.total_model_flops
    # Until its rhythm shows, one untrained call of the generator may pass for an evaluation.
    assert missed in (0, linear(8, 16, passes=1))


@pytest.mark.parametrize("rows_at_once", [10, 20, 200])
def test_a_pass_of_an_encoder_and_a_decoder_over_the_training_set_is_an_evaluation(rows_at_once):
    torch.manual_seed(0)
    encoder, decoder, data = nn.Linear(24, 16), nn.Linear(16, 24), torch.randn(200, 24)
    both = nn.ModuleList([encoder, decoder])
    with metered() as job:
        optimizer = sgd(both)
        for _ in range(4):
            both.train()
            for batch in torch.utils.data.DataLoader(data, 20, shuffle=True):
                descend(optimizer, decoder(encoder(batch)))
            both.eval()
            with torch.no_grad():
                for batch in data.split(rows_at_once):
                    decoder(encoder(batch))
    assert job.totals[::2] == (40, linear(24, 16, passes=5, rows=800))


def test_rollouts_of_an_encoder_and_an_actor_are_both_work():
    torch.manual_seed(0)
    encoder, actor = nn.Linear(24, 16), nn.Linear(16, 4)
    with metered() as job:
        optimizer = sgd(nn.ModuleList([encoder, actor]))
        for _ in range(6):
            observations = torch.randn(8, 16, 24)
            with torch.no_grad():
                for of_environments in observations:
                    actor(encoder(of_environments))
            for batch in observations.flatten(0, 1).split(32):
                descend(optimizer, actor(encoder(batch)))
    by_hand = linear(24, 16, passes=3, rows=6 * 128) + linear(16, 4, passes=4, rows=6 * 128)
    assert job.report.total_model_flops == by_hand


def test_scoring_all_items_in_eval_mode_without_a_call_is_an_evaluation():
    users, items, layer = nn.Embedding(30, 8), nn.Embedding(500, 8), nn.Linear(8, 16)
    model = nn.ModuleList([users, items, layer])
    with metered() as job:
        optimizer = sgd(model)
        for step in range(30):
            if step % 10 == 1:
                model.eval()
                with torch.no_grad():
                    (2 * users.weight) @ (2 * items.weight).T
            model.train()
            descend(optimizer, layer(users(torch.arange(ROWS))))
    assert job.report.total_model_flops == 30 * linear(8, 16)
    assert job.report.mfu_range is None


def test_a_head_that_scores_the_steps_own_features_to_pick_hard_ones_is_work():
    torch.manual_seed(0)
    backbone, head = nn.Linear(24, 16), nn.Linear(16, 4)
    with metered() as job:
        optimizer = sgd(nn.ModuleList([backbone, head]))
        for _ in range(30):
            features = backbone(torch.randn(32, 24))
            with torch.no_grad():
                hardest = head.eval()(features.detach()).amax(1).topk(8).indices
            descend(optimizer, head.train()(features[hardest]))
    step = linear(24, 16, passes=2, rows=32) + linear(16, 4, passes=1, rows=32)
    assert job.report.total_model_flops == 30 * (step + linear(16, 4, rows=8))
