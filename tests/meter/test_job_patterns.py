"""Jobs whose steps are not one call of one fixed model. A matrix of n weights costs 2n a row going
forward, and as much for each gradient."""

import random
import time

import numpy as np
import pytest
import torch
from support import tiny
from support.metering import ONE, STEPS, metered, mlp, train
from torch import nn
from torch.nn.functional import linear

CALLS = 0
IDS = torch.arange(12).view(3, 4)


def loop(weights, loss, steps=STEPS):
    optimizer, losses = torch.optim.SGD(weights, 0.01), []
    for step in range(steps):
        losses.append(value := loss(step))
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [value.item() for value in losses]


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.python = mlp(4, 4), random.Random(1)
        self.others = {"new": np.random.default_rng(1), "old": np.random.RandomState(1)}

    def forward(self, x):
        global CALLS
        CALLS += 1
        noise = self.python.random() + sum(each.random() for each in self.others.values())
        return self.layer(x).mean() * noise / CALLS


def test_a_models_own_generators_and_counters_do_not_move():
    def losses():
        global CALLS
        CALLS = 0
        torch.manual_seed(0)
        model = Noisy()
        return loop(model.parameters(), lambda _: model(torch.ones(2, 4)))

    plain = losses()
    with metered():
        assert losses() == plain


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(50, 8), mlp(8, 8)

    def forward(self, ids):
        return self.layer(self.embed(ids))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_made_as_ever_and_counted():
    with metered() as job:
        model = torch.jit.trace(Tied(), IDS)
        loop(model.parameters(), lambda _: model(IDS).mean())
    assert job.totals == (STEPS, STEPS * 12, STEPS * 12 * 6 * 64)


@pytest.mark.parametrize(("frozen", "head"), [(False, 6 * 400), (True, 4 * 400)])
def test_a_head_outside_the_model_is_counted(frozen, head):
    with metered() as job:
        model = Tied()
        weight = torch.ones(50, 8) if frozen else model.embed.weight
        decay = lambda: sum(each.square().sum() for each in model.parameters())  # noqa: E731
        loop(model.parameters(), lambda _: linear(model(IDS), weight).mean() + decay())
    assert job.report.total_model_flops == STEPS * 12 * (6 * 64 + head)
    assert job.report.gaps == ()


class FusedHead(torch.autograd.Function):
    """As Liger's loss does, it makes its gradients in the forward pass."""

    @staticmethod
    def forward(ctx, hidden, weight, multiply):
        hidden = hidden.flatten(0, 1)
        logits = multiply(hidden, weight.T)
        ctx.grads = multiply(logits, weight).view(3, 4, 8), multiply(logits.T, hidden), None
        return logits.mean()

    @staticmethod
    def backward(ctx, _):
        return ctx.grads


def test_a_loss_that_is_fused_with_the_head_is_counted():
    with metered() as job:
        model = Tied()
        weight = model.embed.weight
        loop(model.parameters(), lambda _: FusedHead.apply(model(IDS), weight, torch.mm))
    assert job.report.total_model_flops == STEPS * 12 * 6 * (64 + 400)
    assert (job.report.gaps, job.report.mfu_range) == ((), None)


def test_a_kernel_that_cannot_be_seen_gives_a_lower_bound():
    def outside_torch(left, right):
        return torch.from_numpy(left.detach().numpy() @ right.detach().numpy())

    with metered() as job:
        model = Tied()
        weight = model.embed.weight
        loop(model.parameters(), lambda _: FusedHead.apply(model(IDS), weight, outside_torch))
    report = job.report
    assert report.gaps == ("FusedHead, which uses a 50×8 weight in an unseen kernel",)
    assert (report.mfu, report.hfu, report.sustained_mfu) == (None, None, None)
    assert report.mfu_range == (pytest.approx(12 * 6 * 64 / report.step_time_s / 1e12), None)
    assert str(report).startswith("MFU at least ")


def test_unfrozen_weights_are_counted_from_their_first_step(tmp_path):
    def loss(step):
        model[0].requires_grad_(step >= 2)
        return model(torch.ones(1, 4)).mean()

    with metered(tmp_path) as job:
        model = mlp(4, 8, 2)
        loop(model.parameters(), loss)
    assert job.report.total_model_flops == 2 * (2 * 32 + 4 * 16) + 4 * (4 * 32 + 6 * 16)
    assert job.report.attempts == 1


def test_alternating_heads_are_each_counted():
    with metered() as job:
        body, *heads = parts = nn.ModuleList([mlp(4, 8), mlp(8, 2), mlp(8, 30)])
        loop(parts.parameters(), lambda step: heads[step % 2](body(torch.ones(1, 4))).mean())
    assert job.report.total_model_flops == STEPS * 4 * 32 + STEPS // 2 * 6 * (16 + 240)


def test_a_cell_that_is_called_more_often_later():
    def loss(step):
        state = torch.ones(1, 4, requires_grad=True)
        for _ in range(5 if step else 2):
            state = cell(state)
        return head(state).mean()

    with metered() as job:
        cell, head = parts = nn.ModuleList([mlp(4, 4), mlp(4, 2)])
        loop(parts.parameters(), loss, steps=12)
    assert job.report.total_model_flops == 6 * (16 * (2 + 11 * 5) + 8 * 12)


def test_generation_in_every_step_is_part_of_the_step():
    def generate(step):
        model.eval().generate(IDS[1:2], max_new_tokens=3, min_new_tokens=3, pad_token_id=0)
        model.train()

    with metered() as job:
        model = tiny.model(use_cache=True)
        model.lm_head.register_forward_hook(lambda *_: time.sleep(0.02 * (not model.training)))
        train(model, after=generate)
    trained, generation = job.report.components
    assert (job.report.total_tokens, trained.model_flops) == (STEPS * 14, STEPS * ONE)
    # Six tokens pass the layers and three the head. The first call is not yet known to recur, and
    # the last one follows the last step.
    once = 2 * (2 * 7_680 * 6 + 3_200 * 3) + tiny.PER_PAIR // 3 * 21
    assert (generation.role, generation.model_flops) == ("generation", (STEPS - 2) * once)
    assert generation.seconds > 0.06 * (STEPS - 2)


def test_a_save_in_every_step_takes_none_of_the_steps_time(tmp_path):
    def log(step):
        time.sleep(0.05)
        torch.save(step, tmp_path / "progress")

    with metered() as job:
        train(tiny.model(), steps=10, after=log)
    assert job.report.step_time_s > 0.04


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_lora_leaves_recompute_out(reentrant):
    import peft

    def flops(checkpoints):
        with metered() as job:
            model = tiny.model()
            if checkpoints:
                model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            train(peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["down_proj"])))
        assert (job.report.hfu > job.report.mfu) == checkpoints
        return job.report.total_model_flops

    # Checkpointing makes the embedding's output need a gradient, so the backward pass goes on
    # through the first layer, the first adapter's input, and that layer's attention.
    further = 2 * (7_680 + 2 * 48) * 14 + 60 * tiny.PER_PAIR // 3
    assert flops(True) == flops(False) + STEPS * further


@pytest.mark.filterwarnings("ignore")
def test_ids_with_the_length_first():
    lengths = [7, 9, 20, 33]
    with metered() as job:
        model = nn.Sequential(nn.Embedding(50, 8), nn.TransformerEncoderLayer(8, 2, 16))
        ids = [torch.ones(length, 3, dtype=torch.long) for length in lengths]
        loop(model.parameters(), lambda step: model(ids[step]).mean(), len(ids))
    assert job.report.total_model_flops == sum(3 * (6 * 512 * n + 12 * 8 * n * n) for n in lengths)
