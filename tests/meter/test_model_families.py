"""Padding in transformers and PEFT models with unusual inputs or layers. Counts are by hand."""

import random

import peft
import pytest
import torch
import transformers
from pytest import approx
from support.metering import descend, metered, sgd

from flopsight.meter import batches

WIDTH, FFN, VOCABULARY, STEPS = 32, 48, 90, 50
PADDING_ID, END_ID = 0, 1


def padded_text(rng, rows, width):
    """Ids that end with `END_ID`, and their lengths."""
    lengths = [rng.randint(2, width) for _ in range(rows)]
    ids = [[7] * (n - 1) + [END_ID] + [PADDING_ID] * (width - n) for n in lengths]
    return torch.tensor(ids), lengths


def assert_counted(model, step, rel=1e-6):
    """`step(rng)` returns the output and its FLOPs."""
    rng, by_hand = random.Random(0), 0
    with metered() as job:
        optimizer = sgd(model.train())
        for _ in range(STEPS):
            output, flops = step(rng)
            descend(optimizer, output)
            by_hand += flops
    assert job.report.total_model_flops == approx(by_hand, rel=rel)
    assert job.report.mfu_range is None


def t5():
    sizes = {"d_model": WIDTH, "d_kv": 8, "num_heads": 4, "d_ff": FFN, "num_layers": 1}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def bart():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": FFN}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    ids = {"pad_token_id": PADDING_ID, "eos_token_id": END_ID, "decoder_start_token_id": END_ID}
    config = transformers.BartConfig(vocab_size=VOCABULARY, d_model=WIDTH, **sizes, **ids)
    return transformers.BartForConditionalGeneration(config)


def seamless():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": FFN, "layerdrop": 0.0}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    config = transformers.SeamlessM4Tv2Config(vocab_size=VOCABULARY, hidden_size=WIDTH, **sizes)
    return transformers.SeamlessM4Tv2ForTextToText(config)


def translation_flops(source, target):
    """Each side has four projections and an MLP, and two projections of cross-attention."""
    weights = (source + target) * (6 * WIDTH**2 + 2 * WIDTH * FFN) + target * WIDTH * VOCABULARY
    pairs = source**2 + target * (target + 1) // 2 + source * target
    return 6 * weights + 12 * WIDTH * pairs


@pytest.mark.parametrize("way", ["forward with labels", "no labels", "no labels, on a device"])
@pytest.mark.parametrize("build", [t5, bart])
def test_an_encoder_decoder_leaves_out_the_padding_of_its_target(build, way, monkeypatch):
    if way.endswith("device"):
        monkeypatch.setattr(batches, "is_remote", torch.is_tensor)
    model = build()

    def step(rng):
        (ids, sources), (labels, targets) = padded_text(rng, 4, 20), padded_text(rng, 4, 12)
        batch = {"input_ids": ids, "attention_mask": (ids != PADDING_ID).long()}
        labels = labels.masked_fill(labels == PADDING_ID, -100)
        if way == "forward with labels":
            output = model.forward(**batch, labels=labels)
        else:
            shifted = model.prepare_decoder_input_ids_from_labels(labels)
            output = model(**batch, decoder_input_ids=shifted)
        return output.logits, sum(map(translation_flops, sources, targets))

    assert_counted(model, step)


def test_the_sides_of_seamless_m4t_are_told_apart_by_its_own_names():
    model = seamless()

    def step(rng):
        (ids, sources), (labels, targets) = padded_text(rng, 4, 12), padded_text(rng, 4, 12)
        labels = labels.masked_fill(labels == PADDING_ID, -100)
        output = model(input_ids=ids, attention_mask=(ids != PADDING_ID).long(), labels=labels)
        return output.logits, sum(map(translation_flops, sources, targets))

    assert_counted(model, step)


@pytest.mark.parametrize("build", [t5, bart])
def test_an_encoder_that_is_called_alone_has_no_target(build):
    encoder = build().get_encoder()

    def step(rng):
        ids, lengths = padded_text(rng, 4, 20)
        output = encoder(input_ids=ids, attention_mask=(ids != PADDING_ID).long())
        weights = 4 * WIDTH**2 + 2 * WIDTH * FFN
        return output.last_hidden_state, sum(6 * n * weights + 12 * WIDTH * n**2 for n in lengths)

    assert_counted(encoder, step)


@pytest.mark.parametrize("shares_weights", [False, True])
@pytest.mark.parametrize("shape", [(4, 16), (2, 32), (2, 16), (4, 15)], ids=str)
def test_debertas_table_of_positions_has_no_padding(shape, shares_weights):
    """Its 64 rows are a multiple of the batch's positions, and a head is 16 wide."""
    config = transformers.DebertaV2Config(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=FFN,
        num_hidden_layers=1,
        num_attention_heads=2,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=32,
        share_att_key=shares_weights,
    )
    model = transformers.DebertaV2Model(config)

    def step(rng):
        ids, lengths = padded_text(rng, *shape)
        output = model(input_ids=ids, attention_mask=(ids != PADDING_ID).long())
        # Each token's query and key also meet the 64 positions, which are projected twice.
        for_each_token = 4 * WIDTH**2 + 2 * WIDTH * FFN + 2 * 64 * WIDTH
        flops = sum(6 * n * for_each_token + 12 * WIDTH * n**2 for n in lengths)
        return output.last_hidden_state, flops + 6 * 2 * 64 * WIDTH**2

    assert_counted(model, step)


class TwoLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.layer = torch.nn.Linear(WIDTH, FFN, bias=False)

    def forward(self, input_ids, attention_mask):
        return self.layer(self.embedding(input_ids))


@pytest.mark.parametrize("shape", [(4, 8), (2, 8), (3, 8)], ids=str)
def test_doras_identity_matrix_has_no_padding(shape):
    """Its 32 rows are a multiple of the batch's positions in the first two cases."""
    rank = 4
    config = peft.LoraConfig(r=rank, target_modules=["layer"], use_dora=True)
    model = peft.inject_adapter_in_model(config, TwoLayers())

    def step(rng):
        ids, lengths = padded_text(rng, *shape)
        # The embedding is frozen, so neither the layer nor the first adapter has an input gradient.
        for_each_token = 2 * WIDTH * FFN + 4 * WIDTH * rank + 6 * rank * FFN
        on_identity = 2 * WIDTH * (WIDTH * rank + rank * FFN)
        return model(ids, (ids != PADDING_ID).long()), sum(lengths) * for_each_token + on_identity

    assert_counted(model, step)


def test_tokens_that_are_flattened_are_no_table():
    class Flattening(TwoLayers):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(WIDTH, VOCABULARY)

        def forward(self, input_ids, attention_mask):
            states = self.embedding(input_ids)
            twice = self.layer(states).sum() + self.layer(states.flatten(0, 1)).sum()
            return 1e-3 * twice + self.head(states.reshape(1, -1, WIDTH))

    model = Flattening()

    def step(rng):
        ids, lengths = padded_text(rng, 4, 12)
        flops = 6 * sum(lengths) * WIDTH * (2 * FFN + VOCABULARY)
        return model(ids, (ids != PADDING_ID).long()), flops

    assert_counted(model, step)
