"""Random models on padded inputs, against torch's counter on each row alone with no padding."""

import random

import pytest
import torch
from pytest import approx
from support.metering import descend, metered, sgd
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

WIDTH, PAD, LONGEST, STEPS = 8, 2, 12, 50


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH))

    def forward(self, states, is_real):
        scores = self.query(states) @ self.key(states).mT
        weights = scores.masked_fill(~is_real[:, None], -1e9).softmax(-1)
        return states + self.mlp(weights @ self.value(states))


class Tower(nn.Module):
    """It learns of its padding by ids, a mask of either polarity, or lengths."""

    def __init__(self, rng):
        super().__init__()
        self.form = rng.choice(["ids", "real", "padding", "lengths"])
        self.added = rng.choice([0, 0, 1, 3])
        self.width = rng.choice([None, LONGEST])
        self.embedding = nn.Embedding(50, WIDTH)
        self.blocks = nn.ModuleList(Block(rng.randint(9, 30)) for _ in range(rng.randint(1, 3)))

    def text(self, lengths, width):
        lengths = torch.tensor(lengths)
        is_real = torch.arange(width or max(lengths)) < lengths[:, None]
        forms = {"real": is_real.int(), "padding": ~is_real, "lengths": lengths}
        ids = torch.randint(3, 50, is_real.shape).masked_fill(~is_real, PAD)
        return {"ids": ids, self.form: forms.get(self.form, ids)}

    def forward(self, text):
        ids, given = text["ids"], text[self.form]
        if self.form == "lengths":
            is_real = torch.arange(ids.shape[1]) < given[:, None]
        else:
            is_real = given != {"ids": PAD, "real": 0, "padding": 1}[self.form]
        states = self.embedding(nn.functional.pad(ids, (self.added, 0)))
        is_real = nn.functional.pad(is_real, (self.added, 0), value=True)
        for block in self.blocks:
            states = block(states, is_real)
        return states[:, 0]


class Towers(nn.Module):
    def __init__(self, rng):
        super().__init__()
        towers = [Tower(rng) for _ in range(rng.randint(1, 3))]
        self.towers = nn.ModuleList(towers + towers[: rng.randint(0, 1)])

    def forward(self, *texts):
        return sum(tower(text) for tower, text in zip(self.towers, texts, strict=True))


def flops_of_one_row(tower, length):
    with FlopCounterMode(display=False) as counter:
        tower(tower.text([length], None)).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("seed", range(12))
def test_towers_on_padded_texts(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, possible = Towers(rng), range(2, LONGEST + 1)
    row_flops = [{n: flops_of_one_row(tower, n) for n in possible} for tower in model.towers]
    expected = 0
    with metered() as job:
        optimizer = sgd(model)
        for _ in range(STEPS):
            rows, texts = rng.randint(3, 6), []
            for tower, flops in zip(model.towers, row_flops, strict=True):
                lengths = rng.choices(possible, k=rows)
                texts.append(tower.text(lengths, tower.width))
                expected += sum(flops[n] for n in lengths)
            descend(optimizer, model(*texts))
    assert job.report.total_model_flops == approx(expected, rel=1e-6)
    assert job.report.mfu is not None
