"""Evaluations that look like a step's work, and work that looks like one. Counts are by hand."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pytest import approx
from support import tiny
from support.metering import ROWS, components, descend, linear, metered, mlp, sgd
from torch import nn
from torch.utils.data import DataLoader

from flopsight import Meter
from flopsight.meter.live.observation.observer import OperatorObserver
from flopsight.meter.live.roles import row_matching, work_rules

TRAINED_CALL = linear(8, 16, passes=2)
FORWARD = linear(8, 16, passes=1)
FOUR_TOKENS = {"min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0, "use_cache": True}
# Four prompts of 8 ids in the tiny Llama. Its layers run on 11 positions, and its head on 4.
ROLLOUT = 4 * (tiny.exact(11) // 3 - (11 - 4) * 2 * 32 * 100)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def infer(model, batches, train_mode=False):
    was_training = model.training
    with torch.no_grad():
        outputs = [model.train(train_mode)(batch) for batch in batches]
    model.train(was_training)
    return outputs


def generate(model, ids):
    """A loop of the job's own, which adds four tokens."""
    for _ in range(4):
        infer(model, [ids])
        ids = torch.cat([ids, torch.randint(60, (len(ids), 1))], 1)
    return ids


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("corpus", [2_000, 20_000])
def test_a_loss_that_is_estimated_on_random_windows_of_the_training_text(corpus, seed):
    torch.manual_seed(seed)
    text = torch.randint(60, (corpus,))

    def windows():
        return text[torch.randint(corpus - 16, (8, 1)) + torch.arange(16)]

    with metered() as job:
        model = nn.Sequential(nn.Embedding(60, 8), mlp(8, 16))
        optimizer = sgd(model)
        for step in range(100):
            if step % 20 == 0:
                infer(model, [windows() for _ in range(40)])
            descend(optimizer, model(windows()))
    assert job.report.total_model_flops == 100 * linear(8, 16, rows=8 * 16)


@pytest.mark.parametrize("train_mode", [False, True])
@pytest.mark.parametrize(("shuffles", "rows"), [(False, ROWS), (True, ROWS), (True, 10 * ROWS)])
def test_the_accuracy_on_the_training_set_after_each_epoch(shuffles, rows, train_mode):
    data = torch.randn(30 * ROWS, 8)
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for _ in range(5):
            for batch in DataLoader(data, ROWS, shuffle=shuffles):
                descend(optimizer, model(batch))
            infer(model, DataLoader(data, rows, shuffle=shuffles), train_mode)
    assert job.report.total_model_flops == 150 * TRAINED_CALL
    assert job.report.mfu_range is None


@pytest.mark.parametrize("rows_of_a_call", [ROWS, 100 * ROWS])
def test_the_loss_on_the_whole_training_set_with_no_loader(rows_of_a_call):
    data = torch.randn(100 * ROWS, 8)
    first_evaluation = 0 if rows_of_a_call > ROWS else 20
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for step in range(100):
            if step % 20 == 0 and step >= first_evaluation:
                infer(model, data.split(rows_of_a_call))
            descend(optimizer, model(data[torch.randint(len(data), (ROWS,))]))
    assert job.report.total_model_flops == 100 * TRAINED_CALL


@pytest.mark.parametrize("train_mode", [False, True])
def test_rollouts_that_later_steps_train_on_are_work(train_mode):
    with metered() as job:
        policy = mlp(8, 16)
        optimizer = sgd(policy)
        for _ in range(8):
            observations = torch.randn(400, 8)
            infer(policy, observations.split(1), train_mode)
            for batch in observations[torch.randperm(400)].split(40):
                descend(optimizer, policy(batch))
    assert components(job.report) == {
        ("Sequential", "trained"): 8 * linear(8, 16, passes=2, rows=400),
        ("Sequential", "frozen"): 8 * linear(8, 16, passes=1, rows=400),
    }


class Player(nn.Linear):
    """It is given bytes for acting, and trains on floats, as Stable-Baselines3's policies do."""

    def forward(self, frames):
        return super().forward(frames.flatten(1) / (255 if frames.dtype == torch.uint8 else 1))


@pytest.mark.parametrize("levels", [2, 256])
def test_rollouts_on_frames_that_are_rescaled_or_have_few_values(levels):
    with metered() as job:
        policy = Player(16, 16)
        optimizer = sgd(policy)
        for _ in range(8):
            frames = torch.randint(levels, (40, 1, 16), dtype=torch.uint8)
            infer(policy, frames.split(2))
            for batch in frames.split(10):
                descend(optimizer, policy(batch / 255))
    assert job.report.total_model_flops == 8 * linear(16, 16, passes=1 + 2, rows=40)


def test_self_play_whose_positions_reach_training_through_a_growing_buffer():
    with metered() as job:
        model, buffer = mlp(8, 16), torch.empty(0, 8)
        optimizer = sgd(model)
        for _ in range(10):
            searched = torch.randn(160, 8)
            infer(model, searched.split(1))
            buffer = torch.cat([buffer, searched[::8]])
            for _ in range(5):
                descend(optimizer, model(buffer[torch.randint(len(buffer), (16,))]))
    assert components(job.report)["Sequential", "frozen"] == linear(8, 16, passes=1, rows=1600)


def test_evaluating_the_training_set_row_by_row_is_no_agent():
    data = torch.randn(100, 8)
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for _ in range(5):
            infer(model, data.split(1))
            for batch in data.split(10):
                descend(optimizer, model(batch))
    # The first pass cannot be told from rollouts.
    assert components(job.report)["Sequential", "frozen"] == linear(8, 16, passes=1, rows=100)


@pytest.mark.parametrize("steps_of_a_rollout", [1, 4])
@pytest.mark.parametrize("evaluated_rows", [1, 2])
def test_evaluation_episodes_beside_rollouts(evaluated_rows, steps_of_a_rollout):
    with metered() as job:
        policy = mlp(8, 16)
        optimizer = sgd(policy)
        for rollout in range(20):
            observations = torch.randn(20, 2, 8)
            infer(policy, observations[:10])
            if rollout % 5 == 4:
                infer(policy, torch.randn(15, evaluated_rows, 8))
            infer(policy, observations[10:])
            for batch in observations.flatten(0, 1).chunk(steps_of_a_rollout):
                descend(optimizer, policy(batch))
    assert job.report.total_model_flops == 20 * linear(8, 16, passes=1 + 2, rows=40)


def test_an_evaluation_by_generation_where_every_step_generates():
    with metered() as job:
        model = nn.Sequential(nn.Embedding(60, 8), mlp(8, 16))
        optimizer = sgd(model)
        for step in range(40):
            descend(optimizer, model(generate(model, torch.randint(60, (ROWS, 10)))))
            for _ in range(3 if step % 10 == 4 else 0):
                generate(model, torch.randint(60, (ROWS, 10)))
    generated_rows = ROWS * (10 + 11 + 12 + 13)
    assert components(job.report)["Sequential", "generation"] == 40 * linear(
        8, 16, 1, generated_rows
    )


def test_logging_the_accuracy_of_a_batch_before_its_step():
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for step, batch in enumerate(DataLoader(torch.randn(60 * ROWS, 8), ROWS)):
            if step % 10 == 9:
                infer(model, [batch])
            descend(optimizer, model(batch))
    assert job.report.total_model_flops == 60 * TRAINED_CALL


def test_scoring_each_batch_once_before_several_steps_on_it_is_work():
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for batch in DataLoader(torch.randn(20 * ROWS, 8), ROWS):
            infer(model, [batch])
            for _ in range(3):
                descend(optimizer, model(batch))
    assert job.report.total_model_flops == 20 * (3 * TRAINED_CALL + FORWARD)


def test_a_reference_that_scores_a_stack_of_batches_at_once():
    with metered() as job:
        model, reference = mlp(16, 16), mlp(16, 16)
        optimizer = sgd(model)
        for batches in torch.randn(10, 4, 8, 16):
            infer(reference, [batches])
            for batch in batches:
                descend(optimizer, model(batch))
    assert job.report.total_model_flops == 40 * linear(16, 16, passes=1 + 2, rows=8)


def test_rollouts_that_are_scored_in_longer_packed_rows_than_they_train_in():
    with metered() as job:
        model = nn.Sequential(nn.Embedding(60, 8), mlp(8, 16))
        optimizer = sgd(model)
        for sequences in torch.randint(60, (10, 4, 1, 20)):
            infer(model, sequences.view(2, 1, 40))
            for sequence in sequences.flip(0):
                descend(optimizer, model(sequence))
    assert job.report.total_model_flops == 40 * linear(8, 16, passes=1 + 3, rows=20)


def test_a_validation_in_train_mode_after_every_second_step():
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for _ in range(30):
            for batch in DataLoader(torch.randn(2 * ROWS, 8), ROWS):
                descend(optimizer, model(batch))
            infer(model, DataLoader(torch.randn(ROWS, 8), ROWS), train_mode=True)
    assert job.report.total_model_flops == 60 * TRAINED_CALL


def test_a_sample_from_a_short_prompt_that_is_in_the_training_text():
    prompt = torch.tensor([[1, 2, 3, 4, 5, 6]])
    with metered() as job:
        model = nn.Sequential(nn.Embedding(60, 8), mlp(8, 16))
        optimizer = sgd(model)
        for step in range(60):
            if step % 20 == 10:
                ids = torch.cat([prompt, torch.randint(60, (1, 10))], 1)
                infer(model, [ids[:, :length] for length in range(6, 16)])
            batch = torch.randint(60, (8, 16))
            batch[3, 5:11] = prompt
            descend(optimizer, model(batch))
    assert job.report.total_model_flops == 60 * linear(8, 16, rows=8 * 16)


def test_pseudo_labels_that_are_made_in_eval_mode_are_work():
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for _ in range(3):
            for batch in DataLoader(torch.randn(20 * ROWS, 8), ROWS):
                (labels,) = infer(model, [batch])
                descend(optimizer, model(batch + torch.randn_like(batch) / 2) - labels)
            infer(model, DataLoader(torch.randn(3 * ROWS, 8), ROWS))
    assert job.report.total_model_flops == 60 * (TRAINED_CALL + FORWARD)


@pytest.mark.parametrize("is_one_batch", [False, True])
def test_pseudo_labels_of_which_only_the_confident_ones_are_kept(is_one_batch):
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for _ in range(60):
            labelled, unlabelled = torch.randn(2, 32, 8)
            (scores,) = infer(model, [unlabelled])
            batches = [labelled, unlabelled[scores.amax(1).topk(4).indices]]
            outputs = [model(torch.cat(batches))] if is_one_batch else map(model, batches)
            descend(optimizer, torch.cat(list(outputs)))
    assert job.report.total_model_flops == 60 * (linear(8, 16, 2, 36) + linear(8, 16, 1, 32))


@pytest.mark.parametrize("training_rows", [100, 400, 5_000])
def test_the_loss_on_a_random_training_batch_in_every_step_is_evaluation(training_rows):
    data = torch.randn(training_rows, 8)
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for _ in range(600):
            descend(optimizer, model(data[torch.randint(training_rows, (32,))]))
            infer(model, [data[torch.randint(training_rows, (32,))]])
    assert job.report.total_model_flops == approx(600 * linear(8, 16, 2, 32), rel=0.01)


@pytest.mark.parametrize("is_training_batch", [False, True])
def test_validating_on_the_same_data_before_every_step_is_evaluation(is_training_batch):
    held_out, batch = torch.randn(2, ROWS, 8)
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for _ in DataLoader(range(60)):
            infer(model, [batch if is_training_batch else held_out])
            descend(optimizer, model(batch))
    # In the first step, a call on the batch that it trains on may be selecting the data.
    assert job.report.total_model_flops == 60 * TRAINED_CALL + is_training_batch * FORWARD


@pytest.mark.parametrize(("has_loader", "held_out_rows"), [(True, 32), (False, 32), (False, 4)])
def test_validating_on_new_data_before_every_step_is_evaluation(has_loader, held_out_rows):
    data = torch.randn(60 * 32, 8)
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for batch in DataLoader(data, 32) if has_loader else data.split(32):
            infer(model, [torch.randn(held_out_rows, 8)])
            descend(optimizer, model(batch))
    assert job.report.total_model_flops == 60 * linear(8, 16, passes=2, rows=32)


def test_validating_on_a_second_loaders_batch_before_every_step_is_evaluation():
    loaders = [DataLoader(data, ROWS) for data in torch.randn(2, 60 * ROWS, 8)]
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for batch, held_out in zip(*loaders, strict=True):
            infer(model, [held_out])
            descend(optimizer, model(batch))
    assert job.report.total_model_flops == 60 * TRAINED_CALL


def test_rollouts_that_begin_after_many_evaluations_with_as_many_calls():
    with metered() as job:
        policy = mlp(8, 16)
        optimizer = sgd(policy)
        for step in range(240):
            observations = torch.randn(ROWS, 8)
            if step >= 200:
                infer(policy, observations.split(1))
            elif step % 10 == 5:
                infer(policy, torch.randn(ROWS, 1, 8))
            descend(optimizer, policy(observations))
    assert job.report.total_model_flops == 240 * TRAINED_CALL + 40 * FORWARD


def test_an_agent_whose_number_of_actions_varies_is_seldom_compared(monkeypatch):
    comparisons = []
    monkeypatch.setattr(work_rules, "are_known_to_differ", lambda *_: comparisons.append(1) is None)
    with metered() as job:
        agent = mlp(8, 16)
        optimizer = sgd(agent)
        for step in range(160):
            infer(agent, torch.randn(3 + step % 2, 1, 8))
            descend(optimizer, agent(torch.randn(32, 8)))
    assert components(job.report)["Sequential", "frozen"] == linear(8, 16, 1, rows=80 * 7 - 3)
    assert len(comparisons) < 20


def test_an_agent_that_acts_in_eval_mode_between_its_steps():
    with metered() as job:
        agent = mlp(8, 16)
        optimizer = sgd(agent)
        for _ in range(60):
            infer(agent, torch.randn(4, 1, 8))
            descend(optimizer, agent(torch.randn(32, 8)))
    # Acting is known by its coming again, so the first step's is left out.
    assert components(job.report) == {
        ("Sequential", "trained"): 60 * linear(8, 16, passes=2, rows=32),
        ("Sequential", "frozen"): 59 * linear(8, 16, passes=1, rows=4),
    }


@pytest.mark.parametrize("labels_its_batch", [False, True])
def test_a_validation_in_every_step_seldom_waits_for_the_device(labels_its_batch, monkeypatch):
    on_host, steps_that_wait = row_matching._on_host, set()
    monkeypatch.setattr(
        row_matching, "_on_host", lambda sample: steps_that_wait.add(step) or on_host(sample)
    )
    held_out = torch.randn(2, ROWS, 8)
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for step, batch in enumerate(DataLoader(torch.randn(100 * ROWS, 8), ROWS)):
            infer(model, [batch] if labels_its_batch else [])
            descend(optimizer, model(batch))
            infer(model, held_out[: 1 if labels_its_batch else 1 + step % 2])
    assert job.report.total_model_flops == 100 * (TRAINED_CALL + labels_its_batch * FORWARD)
    assert len(steps_that_wait) < 20


def test_the_accuracy_of_a_teacher_before_training():
    with metered() as job:
        student, teacher = mlp(8, 16), mlp(8, 16).eval()
        optimizer = sgd(student)
        infer(teacher, DataLoader(torch.randn(10 * ROWS, 8), ROWS))
        for batch in DataLoader(torch.randn(20 * ROWS, 8), ROWS):
            (targets,) = infer(teacher, [batch])
            descend(optimizer, student(batch) - targets)
    assert job.report.total_model_flops == 20 * (TRAINED_CALL + FORWARD)


@pytest.mark.parametrize(("has_loader", "samples"), [(True, 1), (True, 20), (False, 20)])
def test_a_teacher_that_is_also_evaluated(has_loader, samples):
    data = torch.randn(20 * ROWS, 8)
    with metered() as job:
        student, teacher = mlp(8, 16), mlp(8, 16).eval()
        optimizer = sgd(student)
        for _ in range(4):
            for batch in DataLoader(data, ROWS) if has_loader else data.split(ROWS):
                (targets,) = infer(teacher, [batch])
                descend(optimizer, student(batch) - targets)
            infer(teacher, torch.randn(samples, ROWS, 8))
    assert job.report.total_model_flops == 80 * (TRAINED_CALL + FORWARD)


def test_sampling_from_an_average_of_a_model_that_conditions_on_itself():
    with metered() as job:
        model = mlp(8, 16)
        average, optimizer = copy.deepcopy(model), sgd(model)
        for step in range(80):
            batch = torch.randn(ROWS, 8)
            infer(model, [batch], train_mode=True)
            descend(optimizer, model(batch))
            if step % 20 == 9:
                infer(average, torch.randn(30, ROWS, 8))
    assert job.report.total_model_flops == 80 * (TRAINED_CALL + FORWARD)


def test_a_preview_outside_the_training_step_is_evaluation():
    def training_step():
        infer(model, [torch.randn(ROWS, 8)], train_mode=True)
        descend(optimizer, model(torch.randn(ROWS, 8)))

    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for step in range(60):
            training_step()
            if step % 20 == 9:
                infer(model, [torch.randn(64, 8)], train_mode=True)
    assert job.report.total_model_flops == 60 * (TRAINED_CALL + FORWARD)


def test_a_validation_in_every_step_is_soon_left_unobserved():
    held_out, observed = torch.randn(ROWS, 8), []
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for _ in range(20):
            descend(optimizer, model(torch.randn(ROWS, 8)))
            infer(model, [held_out])
            observed.append(job._tracker.calls[-1].observation is not None)
    assert observed == [True] * 2 + [False] * 18


def test_the_time_of_observing_an_evaluation_is_taken_out_once(monkeypatch):
    on_operator = OperatorObserver.on_operator

    def slow_in_evaluation(*arguments):
        time.sleep(0 if model.training else 0.2)
        on_operator(*arguments)

    monkeypatch.setattr(OperatorObserver, "on_operator", slow_in_evaluation)
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for step in range(3):
            descend(optimizer, model(torch.randn(ROWS, 8)))
            infer(model, torch.randn(int(step == 0), ROWS, 8))
            time.sleep(0.05)
    second_step = job.meter.recorder.log.intervals[1]
    assert second_step.phases["meter"] >= 0.2
    assert second_step.step_s >= 0.05


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_teachers_slow_first_call_is_not_its_time(is_compiled):
    def slow_compiler(graph, _):
        time.sleep(1)
        return graph

    with metered() as job:
        student, teacher = mlp(8, 16), mlp(8, 16).eval()
        if is_compiled:
            teacher = torch.compile(teacher, backend=slow_compiler)
        else:
            hook = teacher.register_forward_hook(lambda *_: time.sleep(1) or hook.remove())
        optimizer = sgd(student)
        for batch in torch.randn(40, ROWS, 8):
            (targets,) = infer(teacher, [batch])
            time.sleep(0.005)
            descend(optimizer, student(batch) - targets)
    (frozen,) = (each for each in job.report.components if each.role == "frozen")
    assert frozen.seconds == approx(0, abs=0.5)
    assert job.lost["compilation" if is_compiled else "warm-up"] > 0.9


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(8, 32), mlp(32, 8)

    def encode(self, images):
        return self.encoder(images)

    def decode(self, latents):
        return self.decoder(latents)


@pytest.mark.parametrize("decoder_trains", [False, True])
def test_a_frozen_encoder_of_a_model_that_the_loss_goes_through(decoder_trains):
    with metered() as job:
        vae, denoiser = Autoencoder().eval().requires_grad_(False), mlp(32, 32)
        vae.decoder.requires_grad_(decoder_trains)
        optimizer = sgd(nn.ModuleList([denoiser, vae]))
        for _ in range(30):
            with torch.no_grad():
                latents = vae.encode(torch.randn(ROWS, 8))
            descend(optimizer, vae.decode(denoiser(latents)))
    decoder = linear(32, 8, passes=3 if decoder_trains else 2)
    assert job.report.total_model_flops == 30 * (linear(8, 32, 1) + linear(32, 32, 2) + decoder)


def test_the_baseline_of_a_frozen_model_that_an_adapter_trains_through():
    with metered() as job:
        adapter, backbone = mlp(8, 8), mlp(8, 16).eval().requires_grad_(False)
        optimizer = sgd(adapter)
        infer(backbone, torch.randn(20, ROWS, 8))
        for _ in range(30):
            descend(optimizer, backbone(adapter(torch.randn(ROWS, 8))))
    assert job.report.total_model_flops == 30 * (linear(8, 8, 2) + linear(8, 16, 2))


@pytest.mark.parametrize("steps_of_a_rollout", [1, 3])
def test_greedy_evaluation_just_before_sampled_rollouts(steps_of_a_rollout):
    with metered() as job:
        model = tiny.model()
        optimizer = sgd(model)
        for iteration in range(8):
            for _ in range(2 if iteration % 4 == 0 else 0):
                model.eval().generate(torch.randint(3, 60, (4, 8)), do_sample=False, **FOUR_TOKENS)
            rollouts = [
                model.eval().generate(torch.randint(3, 60, (4, 8)), do_sample=True, **FOUR_TOKENS)
                for _ in range(steps_of_a_rollout)
            ]
            for ids in reversed(rollouts):
                descend(optimizer, model.train()(ids).logits)
    generation = components(job.report)["LlamaForCausalLM", "generation"]
    assert generation == 8 * steps_of_a_rollout * ROLLOUT


def test_rollouts_that_dynamic_sampling_discards_are_work():
    with metered() as job:
        model = tiny.model()
        optimizer = sgd(model)
        for runs in [1, 1, 1, 2, 1, 1, 2, 1]:
            for _ in range(runs):
                prompts = torch.randint(3, 60, (4, 8))
                ids = model.eval().generate(prompts, do_sample=True, **FOUR_TOKENS)
            descend(optimizer, model.train()(ids).logits)
    assert components(job.report)["LlamaForCausalLM", "generation"] == 10 * ROLLOUT


@pytest.mark.parametrize("is_in_a_function", [False, True])
@pytest.mark.parametrize("period", [2, 10])
def test_validation_through_a_frozen_model(period, is_in_a_function):
    def validate():
        for batch in torch.randn(2, ROWS, 8):
            infer(critic, [batch, *infer(model, [batch])])

    with metered() as job:
        model, critic = mlp(8, 8), mlp(8, 16).eval().requires_grad_(False)
        optimizer = sgd(model)
        for step, batch in enumerate(DataLoader(torch.randn(40 * ROWS, 8), ROWS)):
            if step % period == 0 and is_in_a_function:
                validate()
            elif step % period == 0 and step > 1:
                infer(critic, infer(model, [torch.randn(ROWS, 8)]))
            descend(optimizer, critic(model(batch)) - infer(critic, [batch])[0])
    assert job.report.total_model_flops == 40 * (linear(8, 8, 2) + linear(8, 16, 2 + 1))


def test_refilling_a_buffer_of_a_frozen_models_activations_is_work():
    with metered() as job:
        autoencoder, frozen = mlp(16, 32), mlp(8, 16).eval().requires_grad_(False)
        optimizer = sgd(autoencoder)
        for _ in range(6):
            for activations in infer(frozen, torch.randn(10, ROWS, 8)):
                descend(optimizer, autoencoder(activations))
    assert job.report.total_model_flops == 60 * (FORWARD + linear(16, 32, 2))


def test_samples_from_an_average_of_the_weights_are_no_buffer():
    with metered() as job:
        model = mlp(8, 16)
        average = copy.deepcopy(model).requires_grad_(False)
        model.register_parameter("log_variance", nn.Parameter(torch.zeros(())))
        optimizer = sgd(model)
        for step in range(60):
            if step % 15 == 0:
                infer(average, torch.randn(10, 2, 8))
            descend(optimizer, model(torch.randn(ROWS, 8)))
    # Those before the first step cannot be told from a teacher's.
    assert job.report.total_model_flops == 60 * TRAINED_CALL + linear(8, 16, 1, rows=20)


def test_a_reward_model_scores_rollouts_that_are_discarded_and_those_of_an_evaluation():
    def roll_out(ids):
        ids = generate(model, ids)
        infer(reward, [ids])
        return ids

    with metered() as job:
        model, reward = (nn.Sequential(nn.Embedding(60, 8), mlp(8, n)) for n in (16, 4))
        optimizer = sgd(model)
        prompts = iter(DataLoader(torch.randint(60, (99 * ROWS, 10)), ROWS))
        for step in range(30):
            if step % 7 == 5:
                roll_out(torch.randint(60, (ROWS, 10)))
            for _ in range(1 + step % 3):
                ids = roll_out(next(prompts))
            descend(optimizer, model(ids))
    rollout = linear(8, 16, 1, ROWS * (10 + 11 + 12 + 13)) + linear(8, 4, 1, ROWS * 14)
    assert job.report.total_model_flops == 60 * rollout + 30 * linear(8, 16, rows=ROWS * 14)


def test_the_tokens_of_a_soft_prompt_are_those_of_the_frozen_model():
    with metered() as job:
        prompt, model = nn.Embedding(2, 32), tiny.model().requires_grad_(False)
        optimizer = sgd(prompt)
        for _ in range(5):
            text = model.get_input_embeddings()(torch.randint(60, (ROWS, 10)))
            inputs = torch.cat([prompt(torch.arange(2)).expand(ROWS, -1, -1), text], 1)
            descend(optimizer, model(inputs_embeds=inputs).logits)
    assert job.report.total_tokens == 5 * ROWS * 12


def test_a_frozen_judge_of_longer_texts_does_not_give_the_tokens():
    with metered() as job:
        model, judge = tiny.model(), tiny.model().requires_grad_(False)
        optimizer = sgd(model)
        for _ in range(5):
            hidden = model.model(torch.randint(60, (ROWS, 10))).last_hidden_state
            descend(optimizer, judge(inputs_embeds=hidden.repeat(1, 3, 1)).logits)
    assert job.report.total_tokens == 5 * ROWS * 10


def test_a_frozen_metric_that_ran_before_the_first_step_refills_no_buffer():
    with metered() as job:
        model, metric = mlp(8, 16), mlp(5, 7).eval().requires_grad_(False)
        optimizer = sgd(model)
        for step in range(60):
            if step % 15 == 0:
                infer(metric, torch.randn(10, 2, 5))
            descend(optimizer, model(torch.randn(ROWS, 8)))
    assert job.report.total_model_flops == 60 * TRAINED_CALL + linear(5, 7, 1, rows=20)


@pytest.mark.parametrize(
    ("plans", "judges", "lost"),
    [(range(30), (), 1), ((), range(10, 30), 0), ((), (3, 4, 11, 19, 20, 28), 0)],
)
def test_generation_that_serves_the_rollouts_is_work(plans, judges, lost):
    """A plan before the first rollout cannot be told from an evaluation."""

    with metered() as job:
        model = nn.Sequential(nn.Embedding(60, 8), mlp(8, 16))
        optimizer = sgd(model)
        for step in range(30):
            if step in plans:
                generate(model, torch.randint(60, (ROWS, 10)))
            rollouts = generate(model, torch.randint(60, (ROWS, 10)))
            if step in judges:
                generate(model, torch.randint(60, (ROWS, 10)))
            descend(optimizer, model(rollouts))
    runs = 30 + len(plans) + len(judges) - lost
    one_run = linear(8, 16, 1, ROWS * (10 + 11 + 12 + 13))
    assert components(job.report)["Sequential", "generation"] == runs * one_run


@pytest.mark.parametrize(
    ("steps", "is_reported", "is_a_gap"),
    [(range(60), True, True), (range(20), True, False), (range(0, 60, 20), False, False)],
)
def test_a_teacher_in_another_thread_is_reported(steps, is_reported, is_a_gap):
    with metered() as job, ThreadPoolExecutor(1) as pool:
        model, teacher = mlp(8, 16), mlp(8, 16).requires_grad_(False)
        optimizer = sgd(model)
        for step, batch in enumerate(torch.randn(60, ROWS, 8)):
            if step in steps:
                pool.submit(teacher, batch).result()
            descend(optimizer, model(batch))
    assert job.report.total_model_flops == 60 * TRAINED_CALL
    assert ("other-thread" in tiny.codes(job.report)) == is_reported
    assert ("count-has-gaps" in tiny.codes(job.report)) == is_a_gap
    assert (job.report.mfu is None) == is_a_gap


def policy_and_reward():
    return (nn.Sequential(nn.Embedding(60, 8), mlp(8, outputs)) for outputs in (16, 4))


GENERATION = linear(8, 16, 1, ROWS * (10 + 11 + 12 + 13))
REWARD = linear(8, 4, 1, ROWS * 14)
TRAINING_ON_ROLLOUTS = linear(8, 16, rows=ROWS * 14)


@pytest.mark.parametrize("period", [1, 2, 3])
@pytest.mark.parametrize(
    ("steps_of_a_round", "has_baseline", "has_fixed_prompts"),
    [(4, False, True), (4, False, False), (4, True, True), (1, False, True), (2, True, True)],
)
def test_an_evaluation_after_each_round_of_rejection_sampling(
    steps_of_a_round, has_baseline, has_fixed_prompts, period
):
    held_out = torch.randint(60, (2, ROWS, 10))

    def evaluate():
        for prompts in held_out if has_fixed_prompts else torch.randint(60, (2, ROWS, 10)):
            infer(reward, [generate(model, prompts)])

    with metered() as job:
        model, reward = policy_and_reward()
        optimizer = sgd(model)
        for round_number in range(12):
            if round_number % period == 0 and (round_number or has_baseline):
                evaluate()
            kept = []
            for prompts in torch.randint(60, (steps_of_a_round, ROWS, 10)):
                kept.append(generate(model, prompts))
                infer(reward, kept[-1:])
            for ids in DataLoader(torch.cat(kept), ROWS):
                descend(optimizer, model(ids))
    one_step = GENERATION + REWARD + TRAINING_ON_ROLLOUTS
    assert job.report.total_model_flops == 12 * steps_of_a_round * one_step


def test_a_plan_before_the_rollouts_of_each_round_is_work_from_the_second_on():
    with metered() as job:
        model, _ = policy_and_reward()
        optimizer = sgd(model)
        for _ in range(10):
            generate(model, torch.randint(60, (ROWS, 10)))
            rollouts = generate(model, torch.randint(60, (ROWS, 10)))
            for _ in range(6):
                descend(optimizer, model(rollouts))
    assert components(job.report)["Sequential", "generation"] == (9 + 10) * GENERATION


def test_self_play_that_proposes_its_tasks_from_one_prompt():
    prompt = torch.randint(60, (ROWS, 10))
    with metered() as job:
        model, _ = policy_and_reward()
        optimizer = sgd(model)
        for _ in range(30):
            generate(model, prompt)
            descend(optimizer, model(generate(model, torch.randint(60, (ROWS, 10)))))
    assert components(job.report)["Sequential", "generation"] == (29 + 30) * GENERATION


@pytest.mark.parametrize(("period", "has_fixed_prompts"), [(10, False), (3, True)])
def test_an_evaluation_in_a_step_that_has_no_rollouts(period, has_fixed_prompts):
    held_out = torch.randint(60, (ROWS, 10))
    with metered() as job:
        model, _ = policy_and_reward()
        optimizer = sgd(model)
        for step in range(80):
            if step % period == period - 1:
                generate(model, held_out if has_fixed_prompts else torch.randint(60, (ROWS, 10)))
            ids = torch.randint(60, (ROWS, 14))
            if step % 4 < 2:
                ids = generate(model, ids[:, :10])
            descend(optimizer, model(ids))
    assert job.report.total_model_flops == 40 * GENERATION + 80 * TRAINING_ON_ROLLOUTS


@pytest.mark.parametrize("period", [1, 2])
def test_an_agent_that_is_evaluated_after_each_update(period):
    def play(turns):
        observations = torch.randn(turns, 1, 8)
        infer(model, observations)
        return observations[:, 0]

    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for update in range(12):
            for batch in play(48 + 6 * (update % 3)).chunk(6):
                descend(optimizer, model(batch))
            if update % period == 0:
                play(20)
    turns = 12 * 54
    assert job.report.total_model_flops == turns * linear(8, 16, 1 + 2, rows=1)


@pytest.mark.parametrize("period", [1, 10])
def test_weights_without_a_module_after_a_frozen_models_calls(period):
    """As a sparse autoencoder's are, when a job calls its `encode` and `decode`."""
    with metered() as job:
        frozen, weight = mlp(8, 16).eval().requires_grad_(False), nn.Parameter(torch.ones(16, 32))
        optimizer = torch.optim.SGD([weight], 1e-3)
        for _ in range(200 // period):
            buffer = infer(frozen, torch.randn(period + 2, ROWS, 8))
            for activations in buffer[:period]:
                descend(optimizer, activations @ weight)
    assert job.report.mfu_range is None
    assert components(job.report) == {
        ("model", "trained"): 200 * linear(16, 32, 2),
        ("Sequential", "frozen"): 200 // period * (period + 2) * FORWARD,
    }


def test_weights_without_a_module_on_batches_of_several_sizes():
    sizes = torch.tensor([4, 32, 9])[torch.randint(3, (200,))].tolist()
    with metered() as job:
        frozen, weight = mlp(8, 16).eval().requires_grad_(False), nn.Parameter(torch.ones(16, 32))
        optimizer = torch.optim.SGD([weight], 1e-3)
        for rows in sizes:
            descend(optimizer, frozen(torch.randn(rows, 8)) @ weight)
    assert job.report.mfu_range is None
    assert job.report.total_model_flops == sum(sizes) * (linear(8, 16, 1, 1) + linear(16, 32, 2, 1))


def test_the_validation_of_weights_without_a_module():
    with metered() as job:
        frozen, weight = mlp(8, 16).eval().requires_grad_(False), nn.Parameter(torch.ones(16, 32))
        optimizer = torch.optim.SGD([weight], 1e-3)
        for step in range(60):
            descend(optimizer, frozen(torch.randn(ROWS, 8)) @ weight)
            with torch.no_grad():
                for batch in torch.randn(5 if step % 7 == 1 else 0, ROWS, 8):
                    frozen(batch) @ weight
    assert job.report.total_model_flops == 60 * (FORWARD + linear(16, 32, 2))


@pytest.mark.parametrize(("first_round", "steps_of_a_round"), [(5, 1), (0, 2), (0, 5)])
def test_generation_that_makes_the_rollouts_prompts_is_work(first_round, steps_of_a_round):
    def propose(ids):
        for _ in range(12):
            infer(model, [ids])
            ids = torch.cat([ids, torch.randint(60, (ROWS, 1))], 1)
        return ids[:, 4:14]

    seed = torch.randint(60, (ROWS, 3))
    with metered() as job:
        model, _ = policy_and_reward()
        optimizer = sgd(model)
        for round_number in range(15):
            has_proposer = round_number >= first_round
            prompts = propose(seed) if has_proposer else torch.randint(60, (ROWS, 10))
            rollouts = generate(model, prompts)
            for _ in range(steps_of_a_round):
                descend(optimizer, model(rollouts))
    proposals = (15 - first_round) * linear(8, 16, 1, ROWS * sum(range(3, 15)))
    assert components(job.report)["Sequential", "generation"] == proposals + 15 * GENERATION


def test_rollouts_that_go_into_a_replay_buffer():
    with metered() as job:
        model, _ = policy_and_reward()
        optimizer, buffer = sgd(model), []
        for step in range(100):
            if step % 5 == 0:
                buffer += generate(model, torch.randint(60, (ROWS, 10)))
            newest_first = torch.stack(buffer[::-1])
            descend(optimizer, model(newest_first[-ROWS:] if step > 20 else newest_first[:ROWS]))
    assert components(job.report)["Sequential", "generation"] == 20 * GENERATION


def test_a_dataset_that_calls_a_model_in_a_prefetching_thread_is_no_gap():
    model, encoder = mlp(8, 16), mlp(8, 8).requires_grad_(False)
    with metered() as job, ThreadPoolExecutor(1) as pool:
        optimizer = sgd(model)
        loader = DataLoader(
            torch.randn(60 * ROWS, 8), ROWS, collate_fn=lambda rows: encoder(torch.stack(rows))
        )
        batches = iter(loader)
        for _ in range(60):
            descend(optimizer, model(pool.submit(next, batches).result()))
    assert job.report.total_model_flops == 60 * TRAINED_CALL
    assert job.report.mfu_range is None
    assert "other-thread" not in tiny.codes(job.report)


def test_such_a_dataset_is_no_gap_for_a_meter_in_the_loop_either():
    model, encoder = mlp(8, 16), mlp(8, 8).requires_grad_(False)
    optimizer = sgd(model)
    data = torch.randn(60 * ROWS, 8)
    batches = iter(DataLoader(data, ROWS, collate_fn=lambda rows: encoder(torch.stack(rows))))
    with Meter(model, peak_tflops=1, out=None) as meter, ThreadPoolExecutor(1) as pool:
        for _ in range(60):
            batch = pool.submit(next, batches).result()
            descend(optimizer, model(batch))
            meter.step(batch)
    report = meter.report()
    assert report.total_model_flops == 60 * TRAINED_CALL
    assert report.mfu_range is None
    assert "other-thread" not in tiny.codes(report)
