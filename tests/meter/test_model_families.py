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


def assert_counted(model, step, rel=1e-6, may_have_range=False):
    """`step(rng)` returns the output and its FLOPs."""
    rng, by_hand = random.Random(0), 0
    with metered() as job:
        optimizer = sgd(model.train())
        for _ in range(STEPS):
            output, flops = step(rng)
            descend(optimizer, output)
            by_hand += flops
    assert job.report.total_model_flops == approx(by_hand, rel=rel)
    assert may_have_range or job.report.mfu_range is None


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


def band_pairs(length, reach):
    return sum(
        min(length - 1, query + reach) - max(0, query - reach) + 1 for query in range(length)
    )


@pytest.mark.parametrize("width", [None, 24, 29], ids=["to the longest", "to 3 windows", "to 29"])
def test_longformer_attends_within_its_window_and_pads_to_it(width):
    sizes = {"hidden_size": WIDTH, "intermediate_size": FFN, "num_attention_heads": 4}
    config = transformers.LongformerConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, attention_window=[8, 4], **sizes
    )
    model = transformers.LongformerForMaskedLM(config)

    def step(rng):
        ids, lengths = padded_text(rng, 3, width or rng.randint(9, 30))
        weights = 2 * (4 * WIDTH**2 + 2 * WIDTH * FFN) + WIDTH * (WIDTH + VOCABULARY)
        pairs = sum(band_pairs(n, reach) for n in lengths for reach in (4, 2))
        output = model(input_ids=ids, attention_mask=(ids != PADDING_ID).long()).logits
        return output, 6 * weights * sum(lengths) + 12 * WIDTH * pairs

    assert_counted(model, step)


def test_a_soft_prompt_before_longformers_text_is_work():
    sizes = {"hidden_size": WIDTH, "intermediate_size": FFN, "num_attention_heads": 4}
    config = transformers.LongformerConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, attention_window=8, **sizes
    )

    class Prompted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = transformers.LongformerModel(config, add_pooling_layer=False)
            self.prompt = torch.nn.Parameter(torch.randn(3, 8, WIDTH))

        def forward(self, input_ids):
            words = self.encoder.get_input_embeddings()(input_ids)
            return self.encoder(inputs_embeds=torch.cat([self.prompt, words], 1))[0]

    model = Prompted()
    row_flops = 6 * (4 * WIDTH**2 + 2 * WIDTH * FFN) * 21 + 12 * WIDTH * band_pairs(21, 4)
    assert_counted(model, lambda rng: (model(torch.full((3, 13), 7)), 3 * row_flops))


@pytest.mark.parametrize("has_global_token", [False, True])
def test_leds_encoder_does_too(has_global_token):
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": FFN}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    config = transformers.LEDConfig(
        vocab_size=VOCABULARY, d_model=WIDTH, attention_window=8, **sizes
    )
    model = transformers.LEDForConditionalGeneration(config)

    def step(rng):
        (ids, sources), (labels, targets) = (padded_text(rng, 3, rng.randint(9, 30)) for _ in "st")
        batch = {"input_ids": ids, "attention_mask": (ids != PADDING_ID).long()}
        flops = sum(map(translation_flops, sources, targets))
        flops -= 12 * WIDTH * sum(n * n - band_pairs(n, 4) for n in sources)
        if has_global_token:
            batch["global_attention_mask"] = (torch.arange(ids.shape[1]) == 0).long().expand_as(ids)
            # It has a query, keys and values of its own. It sees all tokens, and they see it.
            flops += sum(6 * WIDTH**2 * (1 + 2 * n) + 24 * WIDTH * n for n in sources)
        return model(**batch, labels=labels.masked_fill(labels == PADDING_ID, -100)).logits, flops

    if has_global_token:
        # The global token's own attention keeps its padding.
        assert_counted(model, step, rel=0.01, may_have_range=True)
    else:
        assert_counted(model, step)
