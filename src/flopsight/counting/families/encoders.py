"""Encoders, and the T5 encoder-decoder."""

from dataclasses import replace

from flopsight.core.measures import CAUSAL, CROSS, FULL, SEQUENCES, TARGET
from flopsight.core.model import (
    ENCODER_OUTPUT,
    INPUT,
    AttentionCore,
    Block,
    BlockPart,
    Convolution,
    Model,
    WeightMatmul,
)
from flopsight.counting import layers
from flopsight.counting.config import Config
from flopsight.counting.families.decoder import HeadAndGaps, unknown_head_gap
from flopsight.counting.families.dense import cross_attention_gap
from flopsight.counting.layers import Branch, elementwise, embedding, linear, mlp


def _non_layer(*parts: BlockPart) -> Block:
    """A block for embeddings, a final norm or a head."""
    return Block(parts=(elementwise(0, "stream", reads=(INPUT,)), *parts), layer=False)


def _sequence_head(name: str, inputs: int, outputs: int) -> WeightMatmul:
    """A head that reads one token of each sequence."""
    return replace(linear("head", name, inputs, outputs, bias=True), measure=SEQUENCES)


def _text_head(
    config: Config, hidden: int, vocab: int, *, base_head: list[BlockPart]
) -> HeadAndGaps:
    """The head of BERT or DistilBERT, whose heads differ in name only.

    `base_head` is what the base model has in a head's place.
    """
    pooler = _sequence_head("pooler", hidden, hidden)
    tied = config.flag("tie_word_embeddings", True)
    masked_lm: list[BlockPart] = [
        linear("head", "transform", hidden, hidden, bias=True),
        elementwise(2 * hidden),
        replace(linear("head", "decoder", hidden, vocab, bias=True), tied=tied),
    ]
    if not tied and base_head:
        # Untied, BERT keeps a second copy of the decoder's bias.
        masked_lm.append(elementwise(vocab, "bias"))
    next_sentence: list[BlockPart] = [pooler, _sequence_head("seq_relationship", hidden, 2)]
    heads: dict[str, list[BlockPart]] = {
        "ForMaskedLM": masked_lm,
        "LMHeadModel": masked_lm,
        "ForPreTraining": [*next_sentence, *masked_lm],
        "ForNextSentencePrediction": next_sentence,
        "ForSequenceClassification": [pooler, _sequence_head("classifier", hidden, config.labels)],
        "ForMultipleChoice": [pooler, _sequence_head("classifier", hidden, 1)],
        "ForTokenClassification": [linear("head", "classifier", hidden, config.labels, bias=True)],
        "ForQuestionAnswering": [linear("head", "qa_outputs", hidden, 2, bias=True)],
    }
    name = config.architecture or "ForMaskedLM"
    for suffix, parts in heads.items():
        if name.endswith(suffix):
            return parts, ()
    return base_head, unknown_head_gap(name)


def _encoder_layer(
    config: Config, hidden: int, heads: int, width: int, names: tuple[str, ...], mask: str = FULL
) -> Block:
    """`names` are those of attention's four projections, and then of the MLP's two."""
    head_dim = config.head_width(hidden, heads)
    return layers.layer(
        layers.attention(hidden, heads, heads, head_dim, mask, names=names[:4], bias=True),
        mlp(hidden, width, names[4:], bias=True),
        norm_params=4 * hidden,
    )


def bert(config: Config) -> Model:
    hidden, vocab = config.size("hidden_size", 768), config.size("vocab_size", 30522)
    positions = config.size("max_position_embeddings", 512)
    causal = config.flag("is_decoder", False)
    block = _encoder_layer(
        config,
        hidden,
        config.size("num_attention_heads", 12),
        config.size("intermediate_size", 3072),
        ("query", "key", "value", "output.dense", "intermediate.dense", "output.dense"),
        CAUSAL if causal else FULL,
    )
    rows = vocab + positions + config.size("type_vocab_size", 2, least=0)
    pooler = _sequence_head("pooler", hidden, hidden)
    head, gaps = _text_head(config, hidden, vocab, base_head=[pooler])
    return Model(
        name=config.name,
        blocks=(
            _non_layer(embedding(rows, hidden), elementwise(2 * hidden)),
            *[block] * config.layers("num_hidden_layers", 12),
            _non_layer(*head),
        ),
        hidden=hidden,
        vocab=vocab,
        generates=causal,
        max_len=positions,
        gaps=gaps + cross_attention_gap(config),
    )


def distilbert(config: Config) -> Model:
    config.accept_aliases(
        hidden_size="dim", num_attention_heads="n_heads", num_hidden_layers="n_layers"
    )
    hidden, vocab = config.size("dim", 768), config.size("vocab_size", 30522)
    positions = config.size("max_position_embeddings", 512)
    names = ("q_lin", "k_lin", "v_lin", "out_lin", "lin1", "lin2")
    block = _encoder_layer(
        config, hidden, config.size("n_heads", 12), config.size("hidden_dim", 3072), names
    )
    head, gaps = _text_head(config, hidden, vocab, base_head=[])
    return Model(
        name=config.name,
        blocks=(
            _non_layer(embedding(vocab + positions, hidden), elementwise(2 * hidden)),
            *[block] * config.layers("n_layers", 6),
            _non_layer(*head),
        ),
        hidden=hidden,
        vocab=vocab,
        generates=False,
        max_len=positions,
        gaps=gaps,
    )


def _height_and_width(config: Config, key: str, default: int) -> tuple[int, int]:
    """A size given as one number, or as height and width."""
    if not isinstance(config.data.get(key), list | tuple):
        return (config.size(key, default),) * 2
    sides = config.items(key) or []
    if len(sides) != 2 or min(sides) < 1:
        raise config.error(f"{key} must be one positive number or two, not {sides}")
    return sides[0], sides[1]


def vit(config: Config) -> Model:
    hidden, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    image = _height_and_width(config, "image_size", 224)
    patch = _height_and_width(config, "patch_size", 16)
    tokens = (image[0] // patch[0]) * (image[1] // patch[1]) + 1
    if tokens == 1:
        raise config.error("patch_size is larger than image_size")
    patches = Convolution(
        name="embedding.projection",
        group="embedding",
        inputs=config.size("num_channels", 3) * patch[0] * patch[1],
        outputs=hidden,
        bias=True,
        measure="patches",
    )
    attention = layers.attention(
        hidden,
        heads,
        heads,
        config.optional("head_dim") or config.head_width(hidden, heads),
        FULL,
        bias=config.flag("qkv_bias", True),
        out_bias=True,
    )
    ffn = mlp(hidden, config.size("intermediate_size", 3072), ("fc1", "fc2"), bias=True)
    block = layers.layer(attention, ffn, norm_params=4 * hidden)
    head, gaps = _vit_head(config, hidden)
    return Model(
        name=config.name,
        blocks=(
            _non_layer(patches, embedding(tokens + 1, hidden)),
            *[block] * config.layers("num_hidden_layers", 12),
            _non_layer(elementwise(2 * hidden), *head),
        ),
        hidden=hidden,
        generates=False,
        max_len=tokens,
        patch=patch,
        gaps=gaps,
    )


def _vit_head(config: Config, hidden: int) -> HeadAndGaps:
    name = config.architecture or "ForImageClassification"
    pooler_width = config.optional("pooler_output_size") or hidden
    if name.endswith("ForImageClassification"):
        return [_sequence_head("classifier", hidden, config.labels)], ()
    if gaps := unknown_head_gap(name):
        return [], gaps
    return [_sequence_head("pooler", hidden, pooler_width)], ()


def _on_target(branch: Branch) -> Branch:
    """The branch, counted for each of the decoder's tokens in place of the encoder's."""
    return [
        replace(part, measure=TARGET + part.measure)
        if isinstance(part, WeightMatmul | AttentionCore)
        else part
        for part in branch
    ]


def _cross_attention(hidden: int, heads: int, head_dim: int) -> Branch:
    """Queries come from the target; keys and values from the source, once for each token there."""
    inner = heads * head_dim
    q = linear("attention", "cross.q", hidden, inner, reads=(INPUT,))
    k = linear("attention", "cross.k", hidden, inner, reads=(ENCODER_OUTPUT,))
    v = linear("attention", "cross.v", hidden, inner, reads=(ENCODER_OUTPUT,))
    core = layers.attention_core(heads, head_dim, head_dim, CROSS, (q.name, k.name, v.name))
    o = linear("attention", "cross.o", inner, hidden)
    return [*_on_target([q]), k, v, replace(core, name="attention.cross.core"), *_on_target([o])]


def t5(config: Config) -> Model:
    config.accept_aliases(
        hidden_size="d_model",
        num_attention_heads="num_heads",
        num_hidden_layers="num_layers",
        head_dim="d_kv",
    )
    hidden, vocab = config.size("d_model", 512), config.size("vocab_size", 32128)
    heads, head_dim = config.size("num_heads", 8), config.size("d_kv", 64)
    gated = config.text("feed_forward_proj", "relu").startswith("gated-")
    ffn = mlp(hidden, config.size("d_ff", 2048), ("wi_0", "wi_1", "wo") if gated else ("wi", "wo"))
    buckets = config.size("relative_attention_num_buckets", 32)
    position_bias = elementwise(buckets * heads, "positions")

    def attention(mask: str) -> Branch:
        return layers.attention(hidden, heads, heads, head_dim, mask, names=("q", "k", "v", "o"))

    depth = config.layers("num_layers", 6)
    blocks = [
        _non_layer(embedding(vocab, hidden), position_bias),
        *[layers.layer(attention(FULL), ffn, norm_params=2 * hidden)] * depth,
        _non_layer(elementwise(hidden)),
    ]
    name = config.architecture or "ForConditionalGeneration"
    encoder_only = name.endswith(("EncoderModel", "ForTokenClassification"))
    generates = name.endswith(("ForConditionalGeneration", "WithLMHeadModel"))
    if not encoder_only:
        if config.optional("num_decoder_layers"):
            depth = config.layers("num_decoder_layers", depth)
        decoder = layers.layer(
            _on_target(attention(CAUSAL)),
            _cross_attention(hidden, heads, head_dim),
            _on_target(ffn),
            norm_params=3 * hidden,
        )
        tied = config.flag("tie_word_embeddings", True)
        lm_head = replace(linear("head", "lm_head", hidden, vocab), tied=tied)
        head = _on_target([lm_head]) if generates else []
        decoder_start = _non_layer(embedding(vocab, hidden, tied=True), position_bias)
        blocks += [
            replace(decoder_start, starts_decoder=True),
            *[decoder] * depth,
            _non_layer(elementwise(hidden), *head),
        ]
    return Model(
        name=config.name,
        blocks=tuple(blocks),
        hidden=hidden,
        vocab=vocab,
        generates=generates,
        max_len=config.optional("n_positions", 512),
        gaps=() if generates else unknown_head_gap(name),
    )
