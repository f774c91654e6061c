"""Padding where the layers' rows are not simply the batch's tokens. Counts are by hand."""

import random

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from support.metering import descend, metered, sgd
from torch import nn

from flopsight.meter import batches

WIDTH, HEAD = 16, 24
STEPS = 120


class Attention(nn.Module):
    def __init__(self, is_causal, is_fused):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.is_causal, self.is_fused = is_causal, is_fused

    def forward(self, hidden, real):
        query, key, value = self.qkv(hidden)[:, None].chunk(3, -1)
        allowed = real.bool()[:, None, None].expand(-1, -1, real.shape[1], -1)
        allowed = allowed.tril() if self.is_causal else allowed
        if self.is_fused:
            return F.scaled_dot_product_attention(query, key, value, allowed)[:, 0]
        scores = (query @ key.mT).masked_fill(~allowed, -1e9)
        return (scores.softmax(-1) @ value)[:, 0]


def attention_flops(length, is_causal):
    pairs = length * (length + 1) // 2 if is_causal else length**2
    return 3 * (2 * length * WIDTH * 3 * WIDTH + 4 * pairs * WIDTH)


class TextModel(nn.Module):
    """It puts `prefix` before each row, and applies its head to the tokens alone."""

    def __init__(self, is_causal, is_fused):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, HEAD)
        self.attention = Attention(is_causal, is_fused)

    def forward(self, input_ids, attention_mask, prefix):
        added = prefix.shape[1]
        hidden = torch.cat([prefix, self.embedding(input_ids)], 1)
        hidden = self.attention(hidden, F.pad(attention_mask, (added, 0), value=1))
        return self.head(hidden[:, added:].contiguous())


def text_flops(lengths, added, is_causal):
    head = 3 * 2 * WIDTH * HEAD
    return sum(attention_flops(n + added, is_causal) + n * head for n in lengths)


def padded_batches(shortest, longest, pads_left=False):
    rng = random.Random(0)
    for _ in range(STEPS):
        lengths = [rng.randint(shortest, longest) for _ in range(rng.randint(2, 4))]
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        yield lengths, mask.flip(1) if pads_left else mask


class SoftPrompted(nn.Module):
    def __init__(self, *options):
        super().__init__()
        self.prompt = nn.Parameter(torch.randn(1, 7, WIDTH))
        self.text = TextModel(*options)

    def forward(self, input_ids, attention_mask):
        return self.text(input_ids, attention_mask, self.prompt.expand(len(input_ids), -1, -1))


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("pads_left", [False, True])
def test_a_soft_prompt(pads_left, is_causal, is_fused):
    by_hand = tokens = 0
    with metered() as job:
        model = SoftPrompted(is_causal, is_fused)
        optimizer = sgd(model)
        for lengths, mask in padded_batches(3, 40, pads_left):
            descend(optimizer, model(input_ids=mask, attention_mask=mask))
            by_hand += text_flops(lengths, 7, is_causal)
            tokens += sum(lengths)
    assert job.totals == (STEPS, tokens, approx(by_hand, rel=1e-6))
    assert job.report.mfu_range is None


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.text = nn.Conv2d(3, WIDTH, 2, 2), TextModel(True, True)

    def forward(self, input_ids, attention_mask, pixel_values):
        return self.text(input_ids, attention_mask, self.patches(pixel_values).flatten(2).mT)


def test_an_images_embeddings_before_the_text():
    by_hand = 0
    with metered() as job:
        model = Captioner()
        optimizer = sgd(model)
        for lengths, mask in padded_batches(10, 40):
            images = torch.randn(len(mask), 3, 6, 6)
            descend(optimizer, model(input_ids=mask, attention_mask=mask, pixel_values=images))
            by_hand += text_flops(lengths, 9, True) + len(mask) * 2 * (2 * 9 * 12 * WIDTH)
    assert job.report.total_model_flops == approx(by_hand, rel=1e-6)


class Listener(nn.Module):
    """Four samples make a frame. The head runs on each clip's mean."""

    def __init__(self, *options):
        super().__init__()
        self.frames, self.head = nn.Conv1d(1, WIDTH, 4, 4), nn.Linear(WIDTH, HEAD)
        self.attention = Attention(*options)

    def forward(self, input_values, attention_mask):
        frames = self.frames(input_values[:, None]).mT.contiguous()
        return self.head(self.attention(frames, attention_mask[:, ::4]).mean(1))


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
def test_clips_of_sound(is_causal, is_fused):
    by_hand = 0
    with metered() as job:
        model = Listener(is_causal, is_fused)
        optimizer = sgd(model)
        for lengths, mask in padded_batches(20, 100):
            mask = mask.repeat_interleave(4, 1)
            descend(optimizer, model(torch.randn(mask.shape), attention_mask=mask))
            for frames in lengths:
                convolution, head = 2 * (2 * frames * 4 * WIDTH), 3 * 2 * WIDTH * HEAD
                by_hand += convolution + attention_flops(frames, is_causal) + head
    # A causal mask's share of the pairs depends a little on the length.
    assert job.report.total_model_flops == approx(by_hand, rel=0.005 if is_causal else 1e-6)
    assert job.report.total_tokens is None


class Normalised(nn.Module):
    """As DoRA does, it reads a layer's weight by running the layer on an identity matrix."""

    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, HEAD)

    def forward(self, input_ids, attention_mask):
        with torch.no_grad():
            norm = self.layer(torch.eye(WIDTH)).norm()
        return self.layer(self.embedding(input_ids)) / norm


def test_a_layer_that_runs_on_the_tokens_and_on_something_else():
    by_hand = 0
    with metered() as job:
        model = Normalised()
        optimizer = sgd(model)
        for lengths, mask in padded_batches(10, 40):
            descend(optimizer, model(input_ids=mask, attention_mask=mask))
            by_hand += 2 * WIDTH * HEAD * (3 * sum(lengths) + WIDTH)
    assert job.report.total_model_flops == approx(by_hand, rel=1e-6)


class Switch(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, WIDTH)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, HEAD) for _ in range(4))

    def forward(self, input_ids, attention_mask):
        hidden = self.embedding(input_ids)
        choices = hidden[..., :4].argmax(-1)
        return torch.cat([expert(hidden[choices == n]) for n, expert in enumerate(self.experts)])


def test_padding_that_is_routed_to_experts_by_argmax():
    torch.manual_seed(0)
    tokens = 0
    with metered() as job:
        model = Switch()
        optimizer = sgd(model)
        for lengths, mask in padded_batches(10, 40):
            descend(optimizer, model(torch.randint(50, mask.shape), mask))
            tokens += sum(lengths)
    assert job.report.total_model_flops == approx(3 * 2 * tokens * WIDTH * HEAD, rel=1e-6)


class SelfMasking(nn.Module):
    """It is given no mask, and makes one from its ids."""

    def __init__(self, *options):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(50, WIDTH), Attention(*options)

    def forward(self, ids):
        return self.attention(self.embedding(ids), ids != 7)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("pads_left", [False, True])
def test_a_mask_that_the_model_makes_from_a_padding_id(pads_left, is_causal, is_fused):
    by_hand = tokens = 0
    with metered() as job:
        model = SelfMasking(is_causal, is_fused)
        optimizer = sgd(model)
        for lengths, mask in padded_batches(3, 40, pads_left):
            descend(optimizer, model(torch.randint(10, 50, mask.shape).masked_fill(mask == 0, 7)))
            by_hand += sum(attention_flops(n, is_causal) for n in lengths)
            tokens += sum(lengths)
    assert job.totals == (STEPS, tokens, approx(by_hand, rel=1e-6))


def test_an_id_that_ends_the_rows_and_is_not_masked_is_no_padding():
    by_hand = 0
    with metered() as job:
        model = SelfMasking(True, True)
        optimizer = sgd(model)
        for _, mask in padded_batches(3, 40):
            descend(optimizer, model(torch.randint(10, 50, mask.shape) * mask))
            by_hand += len(mask) * attention_flops(mask.shape[1], True)
    assert job.report.total_model_flops == approx(by_hand, rel=1e-6)


FFN = 40


class Translator(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, HEAD)
        self.transformer = nn.Transformer(WIDTH, 2, 1, 1, FFN, 0, batch_first=batch_first)

    def forward(self, src, tgt, **masks):
        length = tgt.shape[1 if self.transformer.batch_first else 0]
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        hidden = self.transformer(
            self.embedding(src), self.embedding(tgt), tgt_mask=future, **masks
        )
        return self.head(hidden)


class SelfMaskingTranslator(Translator):
    def forward(self, src, tgt):
        padding = {"src_key_padding_mask": src == 0, "tgt_key_padding_mask": tgt == 0}
        return super().forward(src, tgt, memory_key_padding_mask=src == 0, **padding)


def translation_flops(source, target):
    square, mlp = WIDTH * WIDTH, 2 * WIDTH * FFN
    weights = source * (4 * square + mlp + 2 * square) + target * (6 * square + mlp + WIDTH * HEAD)
    pairs = source**2 + target * (target + 1) // 2 + source * target
    return 3 * (2 * weights + 4 * pairs * WIDTH)


@pytest.mark.parametrize("is_given_masks", [False, True])
def test_torchs_transformer_on_a_padded_source_and_target(is_given_masks):
    rng, by_hand = random.Random(1), 0
    with metered() as job:
        model = Translator() if is_given_masks else SelfMaskingTranslator()
        optimizer = sgd(model)
        for sources, source in padded_batches(3, 20):
            targets = [rng.randint(3, 20) for _ in sources]
            target = (torch.arange(max(targets)) < torch.tensor(targets)[:, None]).long()
            masks = {
                "src_key_padding_mask": source == 0,
                "memory_key_padding_mask": source == 0,
                "tgt_key_padding_mask": target == 0,
            }
            ids = [real * torch.randint(1, 50, real.shape) for real in (source, target)]
            descend(optimizer, model(*ids, **(masks if is_given_masks else {})))
            by_hand += sum(map(translation_flops, sources, targets))
    assert job.report.total_model_flops == approx(by_hand, rel=1e-6)


class UnnamedTranslator(Translator):
    def forward(self, first, second, unused):
        return super().forward(first, second)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("batch_first", [False, True])
def test_two_texts_whose_lengths_meet_by_chance(batch_first):
    rng, by_hand = random.Random(0), 0
    with metered() as job:
        model = UnnamedTranslator(batch_first)
        optimizer = sgd(model)
        for step in range(150):
            target = rng.randint(9, 30)
            source = (
                [target, 2 * target, 2 * target + 1][step % 3] if step % 2 else rng.randint(9, 60)
            )
            texts = [torch.ones(3, length, dtype=torch.long) for length in (source, target)]
            texts = texts if batch_first else [text.T for text in texts]
            descend(optimizer, model(*texts, torch.ones(target, target)))
            by_hand += 3 * translation_flops(source, target)
    assert job.report.total_model_flops == approx(by_hand, rel=0.002)
    assert job.report.count_check.steps < 100


class Matcher(nn.Module):
    """The right operand of its last matmul has a new shape in nearly every call."""

    def __init__(self):
        super().__init__()
        self.embedding, self.project = nn.Embedding(50, WIDTH), nn.Linear(5, WIDTH)

    def forward(self, input_ids, candidates):
        return self.embedding(input_ids).mean(1) @ self.project(candidates).T


def test_a_matmul_between_two_inputs_gets_a_formula():
    rng, by_hand = random.Random(0), 0
    with metered() as job:
        model = Matcher()
        optimizer = sgd(model)
        for _ in range(300):
            count = rng.randint(50, 5000)
            descend(optimizer, model(torch.ones(3, 9, dtype=torch.long), torch.ones(count, 5)))
            by_hand += 2 * count * WIDTH * (2 * 5 + 3 * 3)
    assert job.report.total_model_flops == approx(by_hand, rel=1e-6)
    assert job.report.count_check.steps < 100


class FlaggedTranslator(Translator):
    def forward(self, src, tgt, src_pad_mask, tgt_pad_mask):
        padding = {"src_key_padding_mask": ~src_pad_mask, "tgt_key_padding_mask": ~tgt_pad_mask}
        return super().forward(src, tgt, memory_key_padding_mask=~src_pad_mask, **padding)


def test_masks_of_other_names_may_be_true_for_real_tokens():
    source = torch.tensor([[3, 4, 5, 6, 7], [3, 4, 0, 0, 0]])
    target = torch.tensor([[3, 0, 0], [4, 5, 6]])
    with metered() as job:
        model = FlaggedTranslator()
        descend(sgd(model), model(source, target, source != 0, target != 0))
    assert job.report.total_model_flops == translation_flops(5, 1) + translation_flops(2, 3)


class TransposingTranslator(Translator):
    def forward(self, src, tgt, **masks):
        return super().forward(src.T, tgt.T, **masks)


def test_a_translator_that_is_given_its_lengths_first():
    source, target = torch.ones(7, 2, dtype=torch.long), torch.ones(5, 2, dtype=torch.long)
    with metered() as job:
        model = TransposingTranslator()
        descend(sgd(model), model(source, target, tgt_key_padding_mask=target.T == 0))
    assert job.report.total_model_flops == 2 * translation_flops(7, 5)


@pytest.mark.parametrize(("other", "lengths"), [("labels", [1, 2]), ("text_ids", None)])
def test_a_sounds_padding_is_not_taken_out_of_a_text(other, lengths):
    mask = torch.tensor([[1, 0], [1, 1]])
    parts = {"input_values": torch.ones(2, 2), "attention_mask": mask, other: mask + 1}
    assert batches.read(parts, has_decoder=False).lengths == lengths


class Perceiver(nn.Module):
    def __init__(self):
        super().__init__()
        self.latents = nn.Parameter(torch.randn(1, 1, 6, WIDTH))
        self.project, self.attention = nn.Linear(4, WIDTH), Attention(False, True)

    def forward(self, features, attention_mask):
        keys, real = self.project(features)[:, None], attention_mask.bool()[:, None, None]
        latents = self.latents.expand(len(keys), -1, -1, -1)
        latents = F.scaled_dot_product_attention(latents, keys, keys, real)[:, 0]
        return self.attention(latents, torch.ones(latents.shape[:2]))


def test_latents_that_attend_to_a_padded_signal_have_no_padding():
    by_hand = 0
    with metered() as job:
        model = Perceiver()
        optimizer = sgd(model)
        for lengths, mask in padded_batches(10, 60):
            descend(optimizer, model(torch.randn(*mask.shape, 4), mask))
            for n in lengths:
                by_hand += (
                    2 * (2 * n * 4 * WIDTH) + 3 * 4 * 6 * n * WIDTH + attention_flops(6, False)
                )
    assert job.report.total_model_flops == approx(by_hand, rel=1e-6)


@pytest.mark.parametrize("is_on_a_device", [False, True])
def test_a_signal_with_gaps_inside_its_mask_is_not_padded(is_on_a_device, monkeypatch):
    monkeypatch.setattr(batches, "is_remote", lambda value: is_on_a_device and value is not None)
    mask = torch.tensor([[1, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 1], [0, 1, 1, 0], [1, 0, 0, 1]])
    parts = {"features": torch.ones(5, 4, 2), "attention_mask": mask}
    lengths = batches.read(parts, has_decoder=False).lengths
    assert torch.as_tensor(lengths).flatten().tolist() == [4, 2, 1, 2, 4]


@pytest.mark.parametrize("widths", [None, (20, 20), (21, 20), (20, 12)], ids=str)
def test_a_head_that_is_called_after_a_decoder_runs_on_the_real_target(widths):
    rng, by_hand = random.Random(1), 0
    with metered() as job:
        model = SelfMaskingTranslator()
        optimizer, head, model.head = sgd(model), model.head, nn.Identity()
        for _ in range(STEPS):
            sides = [[rng.randint(3, most) for _ in range(4)] for most in (20, 12)]
            ids = [
                (torch.arange(width) < torch.tensor(lengths)[:, None])
                * torch.randint(1, 50, (4, width))
                for lengths, width in zip(sides, widths or map(max, sides), strict=True)
            ]
            descend(optimizer, head(model(*ids)))
            by_hand += sum(map(translation_flops, *sides))
    assert job.report.total_model_flops == approx(by_hand, rel=1e-6)
