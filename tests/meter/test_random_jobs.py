"""Random models and loops, each run three times: plain, under torch's counter, and metered."""

import random
import weakref
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from pytest import approx
from support import tiny
from support.metering import metered
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import flopsight

VOCABULARY = 50


def perceptron(rng, inputs, outputs):
    widths = [inputs, *(rng.randint(5, 40) for _ in range(rng.randint(0, 2))), outputs]
    layers = []
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), nn.Dropout(rng.choice([0, 0.1])), nn.Tanh()]
    return nn.Sequential(*layers)


class TextTower(nn.Module):
    """Causal attention, written out."""

    def __init__(self, rng, width):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 12)
        self.projection = nn.Linear(12, 36)
        self.mlp = perceptron(rng, 12, width)

    def forward(self, ids):
        query, key, value = self.projection(self.embedding(ids)).chunk(3, dim=-1)
        future = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
        weights = (query @ key.mT).masked_fill(future, -torch.inf).softmax(-1)
        return self.mlp(weights @ value).mean(1)

    @staticmethod
    def draw(rows, size):
        return torch.randint(VOCABULARY, (rows, size(4, 40)))


class ImageTower(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        channels = rng.randint(2, 6)
        self.convolution = nn.Conv2d(3, channels, 3, padding=1)
        self.norm = nn.BatchNorm2d(channels)
        self.mlp = perceptron(rng, channels, width)

    def forward(self, images):
        return self.mlp(self.norm(self.convolution(images)).mean((2, 3)))

    @staticmethod
    def draw(rows, size):
        return torch.randn(rows, 3, size(4, 12), size(4, 12))


class GraphTower(nn.Module):
    """Its work grows with the edges, whatever the batch's rows."""

    def __init__(self, rng, width):
        super().__init__()
        self.message = perceptron(rng, 7, width)

    def forward(self, edges):
        return self.message(edges).mean(0)

    @staticmethod
    def draw(rows, size):
        return torch.randn(size(10, 200), 7)


class RecurrentTower(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        self.cell = nn.Linear(5 + width, width)

    def forward(self, series):
        state = series.new_zeros(len(series), self.cell.out_features)
        for moment in series.unbind(1):
            state = self.cell(torch.cat([moment, state], dim=1)).tanh()
        return state

    @staticmethod
    def draw(rows, size):
        return torch.randn(rows, size(2, 8), 5)


TOWERS = {
    "input_ids": TextTower,
    "images": ImageTower,
    "edges": GraphTower,
    "series": RecurrentTower,
}


class RandomModel(nn.Module):
    """`forward` has side effects: it counts its calls, and takes from an iterator."""

    def __init__(self, rng, names):
        super().__init__()
        width = rng.randint(6, 24)
        self.towers = nn.ModuleDict({name: TOWERS[name](rng, width) for name in names})
        self.late_branch = perceptron(rng, width, width)
        self.branch_starts = rng.choice([10**9, 10**9, rng.randint(1, 80)])
        self.head = nn.Linear(width, 3)
        self.calls = 0
        self.temperatures = iter(range(1, 10**6))

    def forward(self, **batch):
        self.calls += 1
        features = sum(self.towers[name](value) for name, value in batch.items())
        if self.calls > self.branch_starts:
            features = self.late_branch(features)
        return self.head(features) * (1 + 1 / next(self.temperatures))


def train(seed, make_meter=lambda model: None, counter=None):
    """Returns all that the job can tell of itself. `counter` is entered for each step."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    names = rng.sample(list(TOWERS), rng.randint(1, 3))
    model = RandomModel(rng, names)
    teacher = RandomModel(rng, names).eval() if rng.random() < 0.3 else None
    if teacher:
        teacher.branch_starts = 10**9
    for tower in model.towers.values():
        tower.requires_grad_(rng.random() < 0.7)
    steps, accumulation = rng.randint(5, 70), rng.choice([1, 1, 2, 3])
    thaws_at, validates_every = rng.randint(0, 2 * steps), rng.choice([1000, 1000, 9])
    groups = [model.parameters()]
    if rng.random() < 0.3:
        groups = [model.towers.parameters(), [*model.head.parameters()]]
    optimizers = [torch.optim.SGD(group, 0.01, momentum=0.9) for group in groups]
    sizes_vary = rng.random() < 0.7

    def size(least, most):
        return rng.randint(least, most) if sizes_vary else most

    def draw_batch():
        rows = size(2, 6)
        return {name: TOWERS[name].draw(rows, size) for name in names}

    hook_calls, losses, batches, flops = [], [], [], 0
    model.head.register_forward_hook(lambda *_: hook_calls.append(None))
    meter = make_meter(model)
    for step in range(steps):
        if step == thaws_at:
            model.requires_grad_(True)
        with counter or nullcontext():
            for _ in range(accumulation):
                batch = draw_batch()
                batches += map(weakref.ref, batch.values())
                with torch.no_grad():
                    target = teacher(**batch) if teacher else 1
                loss = (model(**batch) - target).square().mean()
                loss.backward()
                losses.append(loss.item())
        flops += counter.get_total_flops() if counter else 0
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if meter:
            meter.step()
        if (step + 1) % validates_every == 0:
            with torch.no_grad():
                losses.append(model.eval()(**draw_batch()).sum().item())
            model.train()
    seen_by_the_job = {
        "losses": losses,
        "weights": [weight.tolist() for weight in model.state_dict().values()],
        "calls": (model.calls, len(hook_calls)),
        "random state": torch.get_rng_state().tolist(),
        "batches alive": sum(batch() is not None for batch in batches),
    }
    return seen_by_the_job, steps, flops


def under_run(seed, out):
    with metered(out):
        return train(seed)[0]


def under_a_meter(seed, out):
    meters = []

    def make_meter(model):
        meters.append(flopsight.Meter(model, out, peak_tflops=1))
        return meters[0]

    seen_by_the_job = train(seed, make_meter)[0]
    meters[0].close()
    return seen_by_the_job


@pytest.mark.parametrize("seed", range(24))
def test_the_count_is_right_and_the_job_is_unchanged(seed, tmp_path):
    plain, steps, _ = train(seed)
    *_, true_flops = train(seed, counter=FlopCounterMode(display=False))
    meter = under_a_meter if seed % 3 == 0 else under_run
    assert meter(seed, tmp_path) == plain

    report = flopsight.report(tmp_path, convention="unmasked")
    assert not {"meter-stopped", "count-has-gaps"} & set(tiny.codes(report))
    assert (report.total_steps, report.attempts) == (steps, 1)
    assert report.total_model_flops == approx(true_flops, rel=0.01)
