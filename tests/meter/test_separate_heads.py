"""A head that the job calls itself leaves out its backbone's padding. Counts are by hand."""

import itertools
import random

import pytest
import torch
from pytest import approx
from support.metering import descend, metered
from torch import nn

from flopsight.meter import batches

WIDTH, CLASSES, STEPS = 16, 200, 80
# Forward, and the gradients of the weight and of the input.
BACKBONE_FLOPS, HEAD_FLOPS = 6 * WIDTH * WIDTH, 6 * WIDTH * CLASSES


class Backbone(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(50, width), nn.Linear(width, width)

    def forward(self, input_ids, attention_mask):
        return self.layer(self.embedding(input_ids))


class PooledHead(nn.Linear):
    def forward(self, states):
        return super().forward(states[:, 0])


def text(rng, rows, width=None):
    lengths = torch.tensor([rng.randint(3, 20) for _ in range(rows)])
    mask = (torch.arange(width or lengths.max() + 1) < lengths[:, None]).long()
    return {"input_ids": mask * 7, "attention_mask": mask}, int(lengths.sum())


def assert_counted(modules, step):
    """`step(rng, rows)` returns the output and its FLOPs."""
    rng, by_hand = random.Random(0), 0
    with metered() as job:
        optimizer = torch.optim.SGD(nn.ModuleList(modules).parameters(), 1e-3)
        for _ in range(STEPS):
            output, flops = step(rng, rng.randint(2, 5))
            descend(optimizer, output)
            by_hand += flops
    assert job.report.total_model_flops == approx(by_hand, rel=1e-6)
    assert job.report.mfu_range is None
    assert job.report.count_check.steps < STEPS


WAYS_TO_CALL = {
    "whole": lambda head, states: head(states),
    "flattened": lambda head, states: head(states.flatten(0, 1)),
    "shifted": lambda head, states: head(states[:, :-1]),
    "length first": lambda head, states: head(states.transpose(0, 1)),
    "in chunks": lambda head, states: torch.cat([head(each) for each in states.chunk(3, 1)], 1),
    "by rows": lambda head, states: torch.cat([head(row) for row in states]),
}


@pytest.mark.parametrize("width", [None, 24], ids=["to the longest", "to one length"])
@pytest.mark.parametrize("way", WAYS_TO_CALL)
def test_a_head_runs_on_the_real_tokens(way, width):
    backbone, norm, head = Backbone(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def step(rng, rows):
        batch, tokens = text(rng, rows, width)
        output = WAYS_TO_CALL[way](head, norm(backbone(**batch)))
        return output, tokens * (BACKBONE_FLOPS + HEAD_FLOPS)

    assert_counted([backbone, norm, head], step)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("width", [None, 24])
@pytest.mark.parametrize("in_turn", [False, True])
def test_one_head_follows_two_texts(in_turn, width, on_device, monkeypatch):
    if on_device:
        monkeypatch.setattr(batches, "is_remote", torch.is_tensor)
    backbone, head = Backbone(), nn.Linear(WIDTH, CLASSES)

    def step(rng, rows):
        (first, tokens), (second, more_tokens) = text(rng, rows, width), text(rng, rows, width)
        states = (backbone(**batch) for batch in (first, second))
        outputs = [head(each).sum() for each in (states if in_turn else list(states))]
        return sum(outputs) * 1e-3, (tokens + more_tokens) * (BACKBONE_FLOPS + HEAD_FLOPS)

    assert_counted([backbone, head], step)


def test_a_probe_of_a_frozen_backbone_and_a_second_layer_after_it():
    backbone, probe, last = Backbone(), nn.Linear(WIDTH, CLASSES), nn.Linear(CLASSES, 3)

    def step(rng, rows):
        batch, tokens = text(rng, rows)
        with torch.no_grad():
            states = backbone(**batch)
        flops = BACKBONE_FLOPS / 3 + HEAD_FLOPS * 2 / 3 + 6 * CLASSES * 3
        return last(probe(states)), tokens * flops

    assert_counted([probe, last], step)


@pytest.mark.parametrize("way", ["pools them itself", "pooled", "picked", "some of each row"])
def test_a_head_on_fewer_positions_has_no_padding_to_lose(way):
    backbone = Backbone()
    head = (PooledHead if way == "pools them itself" else nn.Linear)(WIDTH, CLASSES)

    def step(rng, rows):
        batch, tokens = text(rng, rows)
        states = backbone(**batch)
        given, positions = {
            "pools them itself": (states, rows),
            "pooled": (states[:, 0], rows),
            "picked": (states[batch["attention_mask"] == 1], tokens),
            "some of each row": (states[:, :2], 2 * rows),
        }[way]
        return head(given), tokens * BACKBONE_FLOPS + positions * HEAD_FLOPS

    assert_counted([backbone, head], step)


@pytest.mark.parametrize(("is_frozen", "features"), [(False, WIDTH), (True, WIDTH + 1)])
def test_other_features_as_long_as_the_text_keep_all_their_positions(is_frozen, features):
    """They have no gradient, or are not as wide as a layer of the backbone."""
    backbone, projector = Backbone().requires_grad_(not is_frozen), nn.Linear(features, WIDTH)

    def step(rng, rows):
        batch, tokens = text(rng, rows, 24)
        output = backbone(**batch) + projector(torch.randn(rows, 24, features))
        backbone_flops = tokens * BACKBONE_FLOPS / (3 if is_frozen else 1)
        return output, backbone_flops + rows * 24 * 4 * features * WIDTH

    assert_counted([backbone, projector], step)


def test_a_head_that_is_called_for_several_samples_of_dropout():
    backbone, head = Backbone(), nn.Linear(WIDTH, CLASSES)

    def step(rng, rows):
        batch, tokens = text(rng, rows)
        states = backbone(**batch)
        output = sum(head(nn.functional.dropout(states)) for _ in range(3))
        return output, tokens * (BACKBONE_FLOPS + 3 * HEAD_FLOPS)

    assert_counted([backbone, head], step)


def test_a_shifted_head_on_full_rows_counts_what_it_ran():
    backbone, head = Backbone(), nn.Linear(WIDTH, CLASSES)

    def step(rng, rows):
        ones = torch.ones(rows, 9, dtype=torch.long)
        return head(backbone(ones, ones)[:, :-1]), rows * (9 * BACKBONE_FLOPS + 8 * HEAD_FLOPS)

    assert_counted([backbone, head], step)


class Generator(nn.Module):
    """It pools the text, and makes 24 vectors of its own."""

    def __init__(self):
        super().__init__()
        self.pooled, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, states):
        return self.last(self.pooled(states[:, :1]).expand(-1, 24, -1))


def test_a_head_that_pools_and_then_makes_as_many_vectors():
    backbone, head = Backbone(), Generator()

    def step(rng, rows):
        batch, tokens = text(rng, rows, 24)
        return head(backbone(**batch)), (tokens + rows) * BACKBONE_FLOPS + rows * 24 * HEAD_FLOPS

    assert_counted([backbone, head], step)


def test_vectors_that_are_as_many_as_the_positions_only_in_some_steps():
    backbone, head = Backbone(), nn.Linear(WIDTH, CLASSES)
    widths = itertools.cycle([22, 23, 24])

    def step(rng, rows):
        batch, tokens = text(rng, rows, next(widths))
        output = head(backbone(**batch)[:, :1].expand(-1, 24, -1))
        return output, tokens * BACKBONE_FLOPS + rows * 24 * HEAD_FLOPS

    assert_counted([backbone, head], step)


def test_a_projection_of_a_students_states_after_the_teachers_call():
    student, head = Backbone(), nn.Linear(WIDTH, CLASSES)
    teacher = Backbone(2 * WIDTH).requires_grad_(False)

    def step(rng, rows):
        batch, tokens = text(rng, rows)
        states, targets = student(**batch), teacher(**batch)
        output = head(states)[..., : 2 * WIDTH] - targets
        return output, tokens * (BACKBONE_FLOPS + HEAD_FLOPS + 2 * (2 * WIDTH) ** 2)

    assert_counted([student, head], step)


def test_a_head_that_takes_the_mask_too_and_runs_on_the_pooled_vector_as_well():
    class MaskedHead(nn.Linear):
        def forward(self, states, mask):
            return super().forward(states).sum() * mask.float().mean()

    backbone, head = Backbone(), MaskedHead(WIDTH, CLASSES)

    def step(rng, rows):
        batch, tokens = text(rng, rows)
        states, mask = backbone(**batch), batch["attention_mask"]
        output = 1e-3 * (head(states, mask) + head(states[:, 0], mask))
        return output, tokens * BACKBONE_FLOPS + (tokens + rows) * HEAD_FLOPS

    assert_counted([backbone, head], step)


def test_a_probe_that_is_a_weight_without_a_module():
    backbone, weights = Backbone().requires_grad_(False), nn.ParameterList()
    weights.append(torch.zeros(WIDTH, CLASSES))

    def step(rng, rows):
        batch, tokens = text(rng, rows)
        return backbone(**batch) @ weights[0], tokens * (BACKBONE_FLOPS + 2 * HEAD_FLOPS) / 3

    assert_counted([weights], step)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_hidden_states_in_a_dict_whose_keys_are_layer_numbers(is_frozen):
    class LayerHead(nn.Linear):
        def forward(self, states):
            return super().forward(states[1])

    backbone, head = Backbone().requires_grad_(not is_frozen), LayerHead(WIDTH, CLASSES)
    flops = (BACKBONE_FLOPS + 2 * HEAD_FLOPS) / 3 if is_frozen else BACKBONE_FLOPS + HEAD_FLOPS

    def step(rng, rows):
        batch, tokens = text(rng, rows)
        return head({1: backbone(**batch)}), tokens * flops

    assert_counted([backbone, head], step)
