"""Padding that only a model's attention shows. Counts are by hand."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from support.metering import descend, metered, sgd
from torch import nn

from flopsight.meter import batches
from flopsight.meter.live.observation import sampling
from flopsight.meter.live.padding.length_rules import find_rule
from flopsight.meter.live.padding.sources import (
    LengthSource,
    copy_possible_sources,
    possible_lengths,
    read_lengths,
)

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")

WIDTH, FFN, HEAD, PAD = 16, 40, 24, 3
STEPS = 100


def encoder(layers=2, ffn=FFN, batch_first=True):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, ffn, 0, batch_first=batch_first)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


def encoder_flops(length, layers=2, ffn=FFN, is_causal=False):
    pairs = length * (length + 1) // 2 if is_causal else length**2
    return 3 * layers * (2 * length * (4 * WIDTH + 2 * ffn) * WIDTH + 4 * pairs * WIDTH)


def padded(lengths, width=None):
    """Ids, and flags that are true for their padding."""
    is_padding = torch.arange(width or max(lengths)) >= torch.tensor(lengths)[:, None]
    return torch.randint(10, 50, is_padding.shape).masked_fill(is_padding, PAD), is_padding


def train(model, step_of, texts=1, rows=(3, 5), lengths=(3, 30), steps=STEPS):
    """`step_of` is given the lengths of each text, and returns the output and its FLOPs."""
    rng, by_hand, tokens = random.Random(0), 0, 0
    with metered() as job:
        optimizer = sgd(model)
        for _ in range(steps):
            count = rng.randint(*rows)
            of_texts = [[rng.randint(*lengths) for _ in range(count)] for _ in range(texts)]
            output, flops = step_of(*of_texts)
            descend(optimizer, output)
            by_hand += flops
            tokens += sum(of_texts[0])
    return job.report, by_hand, tokens


def assert_exact(report, by_hand, tokens=None):
    assert report.total_model_flops == approx(by_hand, rel=1e-6)
    assert report.mfu_range is None
    assert report.count_check.steps < STEPS / 2
    assert tokens is None or report.total_tokens == tokens


class Retriever(nn.Module):
    def __init__(self, is_shared, layers):
        super().__init__()
        self.embedding, self.first = nn.Embedding(50, WIDTH), encoder(layers)
        self.second = self.first if is_shared else encoder(layers, ffn=3 * FFN)

    def encode(self, tower, ids, mask):
        return tower(self.embedding(ids), src_key_padding_mask=mask == 0)[:, 0]

    def forward(self, input_ids, attention_mask, document):
        queries = self.encode(self.first, input_ids, attention_mask)
        return queries + self.encode(self.second, document["ids"], document["real"])


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("width", [None, 32], ids=["to the longest", "to one length"])
@pytest.mark.parametrize("is_shared", [False, True])
def test_two_texts(is_shared, width, layers):
    model = Retriever(is_shared, layers)

    def step(queries, documents):
        (ids, padding), (other, other_padding) = padded(queries, width), padded(documents, width)
        output = model(ids, (~padding).long(), {"ids": other, "real": (~other_padding).float()})
        flops = sum(encoder_flops(n, layers) for n in queries)
        ffn = FFN if is_shared else 3 * FFN
        return output, flops + sum(encoder_flops(n, layers, ffn) for n in documents)

    assert_exact(*train(model, step, texts=2))


class CausalRanker(nn.Module):
    """Padding at the end of a causal row needs no mask, so its attention shows none."""

    def __init__(self, is_shared):
        super().__init__()
        self.embedding, self.first = nn.Embedding(50, WIDTH), encoder()
        self.second = self.first if is_shared else encoder()

    def forward(self, batch):
        scores = []
        for number, text in batch.items():
            layers = self.second if number else self.first
            causal = nn.Transformer.generate_square_subsequent_mask(text["input_ids"].shape[1])
            states = layers(self.embedding(text["input_ids"]), causal, is_causal=True)
            scores.append((states[..., 0] * text["attention_mask"]).sum(1))
        return torch.stack(scores)


@pytest.mark.parametrize(("texts", "is_shared"), [(2, True), (3, True), (2, False), (3, False)])
@pytest.mark.parametrize("width", [None, 32], ids=["to the longest", "to one length"])
def test_several_texts_under_causal_attention_that_masks_no_padding(width, texts, is_shared):
    model = CausalRanker(is_shared)

    def step(*of_texts):
        batch = {}
        for number, lengths in enumerate(of_texts):
            ids, padding = padded(lengths, width)
            mask = (~padding).long()
            loss_mask = mask * (torch.arange(mask.shape[1]) > 2)
            batch[number] = {"input_ids": ids, "loss_mask": loss_mask, "attention_mask": mask}
        lengths = itertools.chain(*of_texts)
        return model(batch), sum(encoder_flops(n, is_causal=True) for n in lengths)

    assert_exact(*train(model, step, texts=texts))


class HalfMasked(Retriever):
    def forward(self, input_ids, attention_mask, codes):
        queries = self.encode(self.first, input_ids, attention_mask)
        return queries + self.second(self.embedding(codes))[:, 0]


def test_a_second_input_as_long_as_the_text_keeps_all_its_positions():
    model = HalfMasked(False, 2)

    def step(lengths):
        ids, padding = padded(lengths)
        whole = len(lengths) * encoder_flops(max(lengths), ffn=3 * FFN)
        return model(ids, (~padding).long(), ids - 1), whole + sum(map(encoder_flops, lengths))

    assert_exact(*train(model, step))


class Masking(nn.Module):
    """`prepare` makes the ids that its encoder runs on. It masks the padding's id itself."""

    def __init__(self, prepare, batch_first=True):
        super().__init__()
        self.embedding, self.encoder = nn.Embedding(50, WIDTH), encoder(batch_first=batch_first)
        self.prepare, self.batch_first = prepare, batch_first

    def forward(self, *texts):
        ids = self.prepare(*texts)
        padding = ids == PAD if self.batch_first else (ids == PAD).T
        return self.encoder(self.embedding(ids), src_key_padding_mask=padding)


RESHAPED_ROWS = {
    "class token": (lambda ids: F.pad(ids, (1, 0), value=1), lambda n, width: n + 1),
    "all but the last": (lambda ids: ids[:, :-1], lambda n, width: min(n, width - 1)),
    "all but the first": (lambda ids: ids[:, 1:], lambda n, width: n - 1),
    "start token": (
        lambda ids: F.pad(ids, (1, -1), value=1),
        lambda n, width: min(n + 1, width),
    ),
    "truncated": (lambda ids: ids[:, :16], lambda n, width: min(n, 16)),
    "padded further": (
        lambda ids: F.pad(ids, (0, 8 - ids.shape[1] % 8), value=PAD),
        lambda n, width: n,
    ),
}


@pytest.mark.parametrize("change", RESHAPED_ROWS)
def test_rows_that_the_model_changes_before_it_masks_them(change):
    prepare, length_of = RESHAPED_ROWS[change]
    model = Masking(prepare)

    def step(lengths):
        flops = sum(encoder_flops(length_of(n, max(lengths))) for n in lengths)
        return model(padded(lengths)[0]), flops

    assert_exact(*train(model, step))


def test_upsampled_rows():
    model = Masking(lambda ids: ids.repeat_interleave(2, 1))

    def step(lengths):
        return model(padded(lengths)[0]), sum(encoder_flops(2 * n) for n in lengths)

    assert_exact(*train(model, step)[:2])


def test_two_texts_that_the_model_stacks():
    model = Masking(lambda *texts: torch.cat(texts))

    def step(chosen, rejected):
        output = model(padded(chosen, 32)[0], padded(rejected, 32)[0])
        return output, sum(map(encoder_flops, chosen + rejected))

    assert_exact(*train(model, step, texts=2))


def test_ids_with_their_length_first():
    model = Masking(lambda ids: ids, batch_first=False)

    def step(lengths):
        return model(padded(lengths)[0].T), sum(map(encoder_flops, lengths))

    assert_exact(*train(model, step, lengths=(2, 9)))


class GivenLengths(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)

    def forward(self, ids, lengths):
        padding = torch.arange(ids.shape[1]) >= torch.as_tensor(lengths)[:, None]
        hidden = self.embedding(ids)
        return self.attention(hidden, hidden, hidden, key_padding_mask=padding)[0]


@pytest.mark.parametrize("is_on_a_device", [False, True])
@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_lengths_and_attention_with_a_matrix_for_each_head(kind, is_on_a_device, monkeypatch):
    if is_on_a_device:
        monkeypatch.setattr(batches, "is_remote", lambda value: isinstance(value, torch.Tensor))
    model = GivenLengths()

    def step(lengths):
        ids = torch.randint(50, (len(lengths), max(lengths)))  # Nothing but a name shows padding.
        return model(ids, kind(lengths)), sum(encoder_flops(n, 1, 0) for n in lengths)

    assert_exact(*train(model, step, rows=(4, 4)))


def test_lengths_from_before_the_rows_were_truncated():
    model, steps = GivenLengths(), itertools.count()

    def step(lengths):
        if next(steps) > 5:
            lengths[0] += 30
        kept = [min(n, 32) for n in lengths]
        output = model(torch.randint(50, (len(lengths), 32)), torch.tensor(lengths))
        lengths[:] = kept
        return output, sum(encoder_flops(n, 1, 0) for n in kept)

    assert_exact(*train(model, step))


@pytest.mark.parametrize("odd_step", [0, 1, 2])
def test_one_batch_with_a_gap_in_its_mask_changes_no_other(odd_step):
    model, steps = Retriever(False, 2), itertools.count()

    def step(queries, documents):
        (ids, padding), (other, other_padding) = padded(queries), padded(documents, 32)
        other_padding[0, 1] = next(steps) == odd_step
        output = model(ids, (~padding).long(), {"ids": other, "real": (~other_padding).long()})
        of_documents = sum(encoder_flops(n, ffn=3 * FFN) for n in documents)
        return output, sum(map(encoder_flops, queries)) + of_documents

    report, by_hand, _ = train(model, step, texts=2)
    assert report.total_model_flops == approx(by_hand, rel=0.01)


def test_the_tokens_are_the_first_texts_though_it_has_no_padding():
    model = Retriever(False, 2)

    def step(queries, documents):
        queries[:] = [32] * len(queries)
        (ids, padding), (other, other_padding) = padded(queries), padded(documents, 32)
        output = model(ids, (~padding).long(), {"ids": other, "real": (~other_padding).long()})
        of_documents = sum(encoder_flops(n, ffn=3 * FFN) for n in documents)
        return output, sum(map(encoder_flops, queries)) + of_documents

    assert_exact(*train(model, step, texts=2))


class Translator(nn.Module):
    """As in torch's tutorial, the length comes first."""

    def __init__(self, masks_target=True):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, HEAD)
        self.transformer = nn.Transformer(WIDTH, 2, 2, 2, FFN, 0)
        self.masks_target = masks_target

    def forward(self, src, tgt):
        hidden = self.transformer(
            self.embedding(src),
            self.embedding(tgt),
            tgt_mask=torch.ones(len(tgt), len(tgt), dtype=torch.bool).triu(1),
            src_key_padding_mask=src.T == PAD,
            memory_key_padding_mask=src.T == PAD,
            tgt_key_padding_mask=tgt.T == PAD if self.masks_target else None,
        )
        return self.head(hidden)


def decoder_flops(source, target, layers=2):
    cross = 2 * (2 * source + 2 * target) * WIDTH**2 + 4 * source * target * WIDTH
    return encoder_flops(target, layers, is_causal=True) + 3 * layers * cross


def translation_flops(source, target):
    return encoder_flops(source) + decoder_flops(source, target) + 3 * 2 * target * WIDTH * HEAD


@pytest.mark.parametrize("masks_target", [False, True])
@pytest.mark.parametrize("width", [None, 32], ids=["to the longest", "to one length"])
def test_a_translator(width, masks_target):
    model = Translator(masks_target)

    def step(sources, targets):
        output = model(padded(sources, width)[0].T, padded(targets, width)[0].T)
        return output, sum(map(translation_flops, sources, targets))

    assert_exact(*train(model, step, texts=2))


class WrittenOutAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, hidden, context, mask):
        inputs = zip(self.linears, (hidden, context, context), strict=False)
        query, key, value = (linear(each)[:, None] for linear, each in inputs)
        weights = (query @ key.mT).masked_fill(mask == 0, -1e9).softmax(-1)
        return self.linears[-1]((weights @ value)[:, 0])


class WrittenOutDecoder(nn.Module):
    """It is called with hidden states, and no name says which attention is which."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(WrittenOutAttention() for _ in range(4))

    def forward(self, x, memory, src_mask, tgt_mask):
        for own, other in zip(self.blocks[::2], self.blocks[1::2], strict=True):
            x = other(own(x, x, tgt_mask), memory, src_mask)
        return x


@pytest.mark.parametrize("width", [None, 32], ids=["to the longest", "to one length"])
def test_a_decoder_that_is_given_square_masks(width):
    model = WrittenOutDecoder()

    def step(sources, targets):
        source, target = (~padded(each, width)[1][:, None, None] for each in (sources, targets))
        x, memory = (
            torch.randn(len(mask), mask.shape[-1], WIDTH, requires_grad=True)
            for mask in (target, source)
        )
        causal = target.expand(-1, -1, target.shape[-1], -1).tril()
        mlp = 3 * 2 * 2 * 2 * WIDTH * FFN * sum(targets)
        return model(x, memory, source, causal), sum(map(decoder_flops, sources, targets)) - mlp

    assert_exact(*train(model, step, texts=2)[:2])


def test_attention_with_no_queries():
    real = ~padded([3, 5, 4])[1][:, None, None]
    with metered() as job:
        model = WrittenOutAttention()
        output = model(torch.ones(3, 0, WIDTH), torch.ones(3, 5, WIDTH), real)
        descend(sgd(model), output.sum())
    assert job.report.total_steps == 1


class Recogniser(nn.Module):
    """A convolution makes one frame of four samples."""

    def __init__(self):
        super().__init__()
        self.frames, self.encoder = nn.Conv1d(1, WIDTH, 2, 2), encoder()
        self.more_frames = nn.Conv1d(WIDTH, WIDTH, 2, 2)

    def forward(self, sound, lengths):
        frames = self.more_frames(self.frames(sound[:, None])).mT
        padding = torch.arange(frames.shape[1]) >= lengths[:, None] // 4
        return self.encoder(frames, src_key_padding_mask=padding)


def test_sound_with_its_lengths_in_samples():
    model = Recogniser()

    def step(frames):
        output = model(torch.randn(len(frames), 4 * max(frames)), 4 * torch.tensor(frames))
        convolutions = 2 * (2 * 2 * 2 * WIDTH) + 3 * (2 * 2 * WIDTH**2)
        return output, sum(encoder_flops(n) + n * convolutions for n in frames)

    assert_exact(*train(model, step)[:2])


class ZeroPadded(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = encoder()

    def forward(self, features):
        return self.encoder(features, src_key_padding_mask=features.abs().sum(-1) == 0)


def test_features_that_are_padded_with_zeros():
    model = ZeroPadded()

    def step(lengths):
        features = torch.randn(len(lengths), 32, WIDTH) * ~padded(lengths, 32)[1][..., None]
        return model(features.requires_grad_()), sum(map(encoder_flops, lengths))

    assert_exact(*train(model, step)[:2])


class Synthesiser(ZeroPadded):
    """Each row has as many frames as its phonemes' durations add up to."""

    def forward(self, frames, durations):
        padding = torch.arange(frames.shape[1]) >= durations.sum(1, keepdim=True)
        return self.encoder(frames, src_key_padding_mask=padding)


def test_padding_that_no_argument_gives_is_estimated_within_a_range(monkeypatch):
    monkeypatch.setattr(sampling.Sampling, "_balance_s", lambda self: 1 if self.steps < 40 else -1)
    model = Synthesiser()

    def step(first_durations, second_durations):
        durations = torch.tensor([first_durations, second_durations]).T
        output = model(torch.randn(16, 32, WIDTH, requires_grad=True), durations)
        return output, sum(map(encoder_flops, durations.sum(1).tolist()))

    report, by_hand, _ = train(model, step, 2, rows=(16, 16), lengths=(1, 16), steps=300)
    low, high = report.mfu_range
    assert abs(report.total_model_flops / by_hand - 1) < (high - low) / (high + low) < 0.2


def test_padding_that_an_audit_is_the_first_to_see_gives_a_range(monkeypatch):
    def begin_step(self, *_):
        self.samples_step = self.steps < 3 or self.steps == 40

    monkeypatch.setattr(sampling.Sampling, "begin_step", begin_step)
    monkeypatch.setattr(sampling.Sampling, "is_due", lambda self, _: self.steps == 40)
    monkeypatch.setattr(sampling.Sampling, "steps_until_rare_call", lambda self: 1)

    class SelfMasking(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.encoder = nn.Embedding(50, WIDTH), ZeroPadded().encoder

        def forward(self, ids):
            return self.encoder(self.embedding(ids), src_key_padding_mask=ids == 0)

    model, by_hand = SelfMasking(), 0
    with metered() as job:
        optimizer = sgd(model)
        for step in range(200):
            lengths = [16] * 4 if step < 10 else [16, 12, 8, 4]
            is_real = torch.arange(16) < torch.tensor(lengths)[:, None]
            descend(optimizer, model(torch.randint(1, 50, (4, 16)) * is_real))
            by_hand += sum(map(encoder_flops, lengths))
    low, high = job.report.mfu_range
    assert 0.05 < job.report.total_model_flops / by_hand - 1 < (high - low) / (high + low) < 0.2


class Forecaster(ZeroPadded):
    def forward(self, features):
        is_future = (torch.arange(features.shape[1]) >= 5).expand(len(features), -1)
        return self.encoder(features, src_key_padding_mask=is_future)


def test_keys_that_every_row_hides_alike_are_no_padding():
    model = Forecaster()

    def step(lengths):
        output = model(torch.randn(len(lengths), 9, WIDTH, requires_grad=True))
        hidden_pairs = 3 * 2 * 4 * (9 * 4) * WIDTH
        return output, len(lengths) * (encoder_flops(9) - hidden_pairs)

    assert_exact(*train(model, step)[:2])


class InContextLearner(ZeroPadded):
    def forward(self, table, train_size):
        is_test_row = torch.arange(table.shape[1]) >= train_size[:, None]
        return self.encoder(table, src_key_padding_mask=is_test_row)


def test_positions_beyond_each_rows_context_are_no_padding():
    model = InContextLearner()

    def step(sizes):
        output = model(torch.randn(len(sizes), 32, WIDTH, requires_grad=True), torch.tensor(sizes))
        return output, sum(encoder_flops(32) - 3 * 2 * 4 * 32 * (32 - n) * WIDTH for n in sizes)

    report, by_hand, _ = train(model, step)
    assert report.total_model_flops == approx(by_hand, rel=0.02)


class DiffusionBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn1, self.attn2 = WrittenOutAttention(), WrittenOutAttention()

    def forward(self, latents, text, mask):
        return self.attn2(self.attn1(latents, latents, torch.ones(())), text, mask)


class Denoiser(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.blocks = nn.ModuleList(DiffusionBlock() for _ in range(layers))

    def forward(self, latents, text, text_mask):
        for block in self.blocks:
            latents = block(latents, text, text_mask[:, None, None])
        return latents


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("latents", [20, 32])
def test_latents_keep_their_positions_though_the_text_has_as_many(latents, layers):
    model = Denoiser(layers)

    def step(lengths):
        noise, text = (torch.randn(len(lengths), n, WIDTH).requires_grad_() for n in (latents, 32))
        weights = sum(2 * (6 * latents + 2 * n) * WIDTH**2 for n in lengths)
        pairs = sum(latents * (latents + n) for n in lengths)
        return model(noise, text, ~padded(lengths, 32)[1]), 3 * layers * (
            weights + 4 * pairs * WIDTH
        )

    assert_exact(*train(model, step)[:2])


class Reader(nn.Module):
    """Its queries have no attention of their own."""

    def __init__(self):
        super().__init__()
        self.attention, self.head = WrittenOutAttention(), nn.Linear(WIDTH, HEAD)

    def forward(self, queries, text, text_mask):
        return self.head(self.attention(queries, text, text_mask[:, None, None]))


def test_queries_that_only_attend_to_a_text_of_their_own_length():
    model = Reader()

    def step(lengths):
        queries, text = (torch.randn(len(lengths), 32, WIDTH).requires_grad_() for _ in range(2))
        weights = sum(2 * (2 * (32 + n) * WIDTH + 32 * HEAD) * WIDTH for n in lengths)
        output = model(queries, text, ~padded(lengths, 32)[1])
        return output, 3 * (weights + 4 * 32 * sum(lengths) * WIDTH)

    assert_exact(*train(model, step)[:2])


class Recommender(nn.Module):
    """Padding attends to itself, so that no softmax is over nothing."""

    def __init__(self, is_causal):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(50, WIDTH), WrittenOutAttention()
        self.is_causal = is_causal

    def forward(self, items):
        allowed = (items != PAD)[:, None, None].expand(-1, -1, items.shape[1], -1)
        allowed = allowed.tril() if self.is_causal else allowed
        hidden = self.embedding(items)
        return self.attention(hidden, hidden, allowed | torch.eye(items.shape[1], dtype=torch.bool))


@pytest.mark.parametrize("pads_left", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_mask_that_keeps_its_diagonal(is_causal, pads_left):
    model = Recommender(is_causal)

    def step(lengths):
        items = padded(lengths, 32)[0]
        flops = sum(encoder_flops(n, 1, 0, is_causal) for n in lengths)
        return model(items.flip(1) if pads_left else items), flops

    assert_exact(*train(model, step))


class Summariser(Translator):
    """It makes its decoder's ids from its labels, as a wrapper around T5 or BART does."""

    def forward(self, input_ids, attention_mask, labels):
        return super().forward(
            input_ids.masked_fill(attention_mask == 0, PAD).T, labels.clamp(min=0).T
        )


def test_a_target_whose_padding_only_its_labels_show():
    model = Summariser(masks_target=False)

    def step(sources, targets):
        (ids, padding), (labels, ignored) = padded(sources), padded(targets)
        output = model(
            ids.masked_fill(padding, 0), (~padding).long(), labels.masked_fill(ignored, -100)
        )
        return output, sum(map(translation_flops, sources, targets))

    assert_exact(*train(model, step, texts=2))


def test_the_padding_id_inside_a_row_is_a_real_token():
    ids = torch.tensor([[0, 0, 4, 0, 5], [3, 0, 4, 0, 0], [0, 0, 0, 0, 0]])
    source = LengthSource("ids", "rows", 0)
    assert read_lengths([source], {"ids": ids})[source].lengths == [3, 3, 0]


@pytest.mark.parametrize("seed", range(40))
def test_a_rule_that_is_found_on_one_batch_holds_on_the_next(seed):
    rng = random.Random(seed)
    added, pads_left = rng.choice([0, 1, 7]), rng.random() < 0.5
    form = rng.choice(
        [
            lambda ids, padding: ids,
            lambda ids, padding: ids.T,
            lambda ids, padding: padding,
            lambda ids, padding: (~padding)[:, None, None].int(),
            lambda ids, padding: torch.zeros(ids.shape).masked_fill(padding, -torch.inf),
            lambda ids, padding: (~padding).sum(1),
        ]
    )

    def batch():
        lengths = rng.sample(range(2, 40), 6)
        parts = [part.flip(1) if pads_left else part for part in padded(lengths)]
        arguments = {"labels": torch.randint(9, (6,)), "inputs": {"mask": form(*parts)}}
        return arguments, [length + added for length in lengths]

    first, shown = batch()
    rule = find_rule(shown, max(shown), possible_lengths(copy_possible_sources(first)), leeway=0)
    second, expected = batch()
    assert rule.lengths(read_lengths(list(rule.sources), second)) == expected


@pytest.mark.parametrize("hidden_by", [None, float("-inf"), -1e9])
def test_scores_that_have_blown_up_are_no_mask(hidden_by):
    length = 12

    class Attention(nn.Linear):
        def forward(self, features):
            states = super().forward(features)
            scores = 1e4 * states @ features.transpose(1, 2)
            if hidden_by:
                scores = scores + torch.full((length, length), hidden_by).triu(1)
            return scores.softmax(-1) @ states

    with metered() as job:
        model = Attention(WIDTH, WIDTH)
        optimizer = torch.optim.SGD(model.parameters(), 0)
        for _ in range(6):
            descend(optimizer, model(torch.randn(4, length, WIDTH, requires_grad=True)))
    pairs = length * (length + 1) // 2 if hidden_by else length**2
    assert job.report.total_model_flops == 6 * 4 * 3 * (2 * length * WIDTH + 4 * pairs) * WIDTH
