"""Attention over a padded text joined with an image. Counts are by hand."""

import random

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from support.metering import descend, metered, sgd
from torch import nn

from flopsight.meter import batches

WIDTH, ROWS, STEPS, LONGEST = 16, 3, 120, 20
TEXT_FFN, IMAGE_FFN, JOINT_FFN = 24, 40, 56


class TwoStreams(nn.Module):
    """One block with weights for the text, for the image, and for the two joined."""

    def __init__(self, text_first):
        super().__init__()
        self.text_first = text_first
        self.txt_in, self.img_in = nn.Linear(TEXT_FFN, WIDTH), nn.Linear(IMAGE_FFN, WIDTH)
        self.out = nn.Linear(WIDTH, JOINT_FFN)

    def forward(self, image, text, text_mask=None, joint_mask=None):
        order = 1 if self.text_first else -1
        if joint_mask is None:
            masks = [text_mask, text_mask.new_ones(image.shape[:2])]
            joint_mask = torch.cat(masks[::order], 1)
        joined = torch.cat([self.txt_in(text), self.img_in(image)][::order], 1)[:, None]
        mask = joint_mask.bool()[:, None, None]
        return self.out(F.scaled_dot_product_attention(joined, joined, joined, mask))


def row_flops(words, patches):
    """The inputs need no gradient, so their layers make two passes."""
    joined = words + patches
    inputs = 4 * WIDTH * (words * TEXT_FFN + patches * IMAGE_FFN)
    return inputs + 6 * joined * WIDTH * JOINT_FFN + 12 * WIDTH * joined**2


def train(model, image_sizes, masks_of, width=None, flops_of=row_flops):
    rng, by_hand = random.Random(0), 0
    with metered() as job:
        optimizer = sgd(model)
        for _ in range(STEPS):
            lengths = [rng.randint(1, LONGEST) for _ in range(ROWS)]
            patches = rng.choice(image_sizes)
            is_real = torch.arange(width or max(lengths)) < torch.tensor(lengths)[:, None]
            image, text = (
                torch.randn(ROWS, patches, IMAGE_FFN),
                torch.randn(*is_real.shape, TEXT_FFN),
            )
            descend(optimizer, model(image, text, **masks_of(is_real, patches)))
            by_hand += sum(flops_of(words, patches) for words in lengths)
    return job.report, by_hand


def mask_of_text(is_real, patches):
    return {"text_mask": is_real.long()}


def mask_on_the_left(is_real, patches):
    return {"text_mask": is_real.flip(1)}


def mask_of_both(is_real, patches):
    return {"joint_mask": F.pad(is_real, (0, patches), value=True)}


@pytest.mark.parametrize("width", [None, LONGEST], ids=["to the longest", "to one length"])
@pytest.mark.parametrize(
    "image_sizes", [[36], [LONGEST], [9, 16, 36, 49]], ids=["one size", "the text's", "buckets"]
)
@pytest.mark.parametrize(
    ("text_first", "masks_of"),
    [(True, mask_of_text), (False, mask_of_text), (False, mask_on_the_left), (True, mask_of_both)],
)
def test_the_texts_padding_is_left_out(text_first, masks_of, image_sizes, width):
    report, by_hand = train(TwoStreams(text_first), image_sizes, masks_of, width)
    assert report.total_model_flops == approx(by_hand, rel=1e-6)
    assert report.mfu_range is None
    assert report.count_check.steps < STEPS


@pytest.mark.parametrize("masks_of", [mask_of_text, mask_of_both])
def test_masks_on_a_device(masks_of, monkeypatch):
    monkeypatch.setattr(batches, "is_remote", torch.is_tensor)
    report, by_hand = train(TwoStreams(text_first=True), [16, 36], masks_of)
    assert report.total_model_flops == approx(by_hand, rel=1e-6)


class FusedProjections(nn.Module):
    """As in Flux's own code, each stream makes its queries, keys and values in one matmul."""

    def __init__(self):
        super().__init__()
        self.txt_qkv, self.img_qkv = nn.Linear(TEXT_FFN, 3 * WIDTH), nn.Linear(IMAGE_FFN, 3 * WIDTH)

    def forward(self, image, text, text_mask):
        joined = torch.cat([self.txt_qkv(text), self.img_qkv(image)], 1)[:, None]
        mask = F.pad(text_mask.bool(), (0, image.shape[1]), value=True)[:, None, None]
        return F.scaled_dot_product_attention(*joined.chunk(3, -1), mask)


def test_two_projections_with_different_inputs_are_no_cross_attention():
    def flops_of(words, patches):
        projections = 4 * 3 * WIDTH * (words * TEXT_FFN + patches * IMAGE_FFN)
        return projections + 12 * WIDTH * (words + patches) ** 2

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = FusedProjections()

        def forward(self, image, text, text_mask):
            return self.attention(image, text, text_mask)

    report, by_hand = train(Block(), [16, 36], mask_of_text, flops_of=flops_of)
    assert report.total_model_flops == approx(by_hand, rel=1e-6)


def test_keys_that_are_hidden_at_random_are_no_padding():
    def hidden_at_random(is_real, patches):
        masks.append(torch.rand(ROWS, LONGEST + patches) < 0.7)
        return {"joint_mask": masks[-1]}

    masks = []
    torch.manual_seed(0)
    report, _ = train(TwoStreams(text_first=True), [36], hidden_at_random, LONGEST)
    joined = LONGEST + 36
    hidden_pairs = joined * sum(int((~mask).sum()) for mask in masks)
    by_hand = STEPS * ROWS * row_flops(LONGEST, 36) - 12 * WIDTH * hidden_pairs
    assert report.total_model_flops == approx(by_hand, rel=0.01)
