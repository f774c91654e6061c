"""Every form in which a batch can state its sequences gives the same count."""

import random

import numpy as np
import pytest
import torch
from support import tiny

from flopsight import Meter
from flopsight.meter import batches

WIDTH = 12


def counted(batch):
    with Meter(tiny.CONFIG, peak_tflops=1) as meter:
        meter.step(batch)
    return meter.report().total_model_flops


def padded(row, fill=0):
    return row + [fill] * (WIDTH - len(row))


@pytest.mark.parametrize("array", [torch.tensor, np.array, list, "as on a device"])
@pytest.mark.parametrize("seed", range(8))
def test_padded_and_packed_batches(array, seed, monkeypatch):
    if isinstance(array, str):
        monkeypatch.setattr(batches, "is_remote", torch.is_tensor)
        monkeypatch.setattr(batches, "_padded_on_host", lambda parts: None)
        array = torch.tensor
    draw = random.Random(seed)
    packs = [[draw.randint(1, 4) for _ in range(draw.randint(1, 3))] for _ in range(3)]
    ids = array([[5] * WIDTH] * 3)
    mask = [padded([1] * sum(pack)) for pack in packs]
    segments = [padded([i + 1 for i, n in enumerate(pack) for _ in range(n)]) for pack in packs]
    positions = [padded([at for n in pack for at in range(n)]) for pack in packs]
    lengths = [n for pack in packs for n in pack]

    for rows in (mask, [row[::-1] for row in mask], [list(map(bool, row)) for row in mask]):
        batch = {"input_ids": ids, "attention_mask": array(rows)}
        assert counted(batch) == tiny.exact(*map(sum, packs))
    for packing in (
        {"attention_mask": array(segments)},
        {"attention_mask": array(mask), "position_ids": array(positions)},
        {"attention_mask": array(segments), "position_ids": array(positions)},
        {"cu_seq_lens_q": array(np.cumsum([0, *lengths]).tolist())},
    ):
        assert counted({"input_ids": ids, **packing}) == tiny.exact(*lengths)


def test_a_flattened_batch_has_positions_alone():
    batch = {"input_ids": torch.ones(1, 5).long(), "position_ids": torch.tensor([[0, 1, 0, 1, 2]])}
    assert counted(batch) == tiny.exact(2, 3)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("positions", "lengths"),
    [
        ([7, 2, 9, 0, 11, 4, 1, 8, 5, 10, 3, 6], [12]),
        ([5, 4, 3, 2, 1, 0, 1, 2, 3, 4, 5, 6], [12]),
        ([2, 1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9], [12]),
        ([0, 2, 4, 6, 8, 0, 2, 4, 6, 8, 10, 12], [5, 7]),
        (list(range(12))[::-1], [12]),
        ([8, 9, 10, 0, 1, 2, 3, 0, 0, 1, 2, 3], [3, 4, 1, 4]),
        ([2, 3, 4, 5, 2, 3, 4, 1, 1, 1, 1, 1], [4, 3, 1, 1, 1, 1, 1]),
    ],
    ids=[
        "shuffled",
        "distances",
        "near the start",
        "strided",
        "reversed",
        "continued",
        "offset and padded",
    ],
)
def test_only_positions_that_count_upwards_show_packing(positions, lengths, on_device, monkeypatch):
    if on_device:
        monkeypatch.setattr(batches, "is_remote", torch.is_tensor)
    batch = {"input_ids": torch.ones(1, WIDTH).long(), "position_ids": torch.tensor([positions])}
    assert counted(batch) == tiny.exact(*lengths)


def test_without_a_mask_every_position_is_real():
    ids = torch.ones(2, 6, dtype=torch.long)
    for batch in (
        ids,
        (ids, ids),
        [ids, ids],
        ids.numpy(),
        {"inputs_embeds": torch.ones(2, 6, 32)},
    ):
        assert counted(batch) == tiny.exact(6, 6)
    assert counted({"input_ids": [[1, 2, 3], [4]]}) == tiny.exact(3, 1)


def test_a_mask_of_pairs_is_not_guessed_at():
    with Meter(tiny.CONFIG, peak_tflops=1) as meter:
        meter.step({"input_ids": torch.ones(1, 4).long(), "attention_mask": torch.ones(1, 1, 4, 4)})
    assert "mask-unread" in tiny.codes(meter.report())


PADDED = tiny.batch(3, 7)
IDS, MASK, LABELS = PADDED.values()


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("batch", "lengths"),
    [
        ((IDS, MASK, LABELS), (3, 7)),
        ([IDS, LABELS, MASK.bool()], (3, 7)),
        ({"input_ids": IDS, "attn_mask": MASK}, (3, 7)),
        ({"tokens": IDS, "padding_mask": MASK == 0}, (3, 7)),
        ({"tokens": IDS, "mask": MASK}, (3, 7)),
        ({"input_ids": IDS, "attention_mask": (MASK - 1) * 1e9}, (3, 7)),
        ({"input_ids": IDS, "attention_mask": MASK.float().log()}, (3, 7)),
        ({"input_ids": IDS, "attention_mask": MASK * 0.0}, (7, 7)),
        ({"tokens": IDS, "mask": MASK * (torch.arange(7) > 1)}, (7, 7)),
        ((IDS, IDS % 2), (7, 7)),
        ((torch.arange(2), IDS), (7, 7)),
        ({"idx": torch.arange(2), "text": IDS}, (7, 7)),
        ((torch.arange(2), PADDED), (3, 7)),
        ([PADDED, tiny.batch(4)], (3, 7, 4)),
        (
            {"chosen_input_ids": IDS, "chosen_attention_mask": MASK, "rejected_input_ids": IDS},
            (3, 7, 7, 7),
        ),
    ],
)
def test_batches_as_loaders_make_them(batch, lengths, on_device, monkeypatch):
    if on_device:
        monkeypatch.setattr(batches, "is_remote", torch.is_tensor)
    assert counted(batch) == tiny.exact(*lengths)


def test_parts_that_the_job_will_join_are_not_guessed_at():
    with pytest.warns(RuntimeWarning, match="how they are joined"):
        assert counted({"prompt_input_ids": IDS, "chosen_input_ids": IDS}) is None
