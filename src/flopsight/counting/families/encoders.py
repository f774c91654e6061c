"""Encoders, and the T5 encoder-decoder."""

from dataclasses import replace

from flopsight.core.measures import CAUSAL, CROSS, FULL, SEQUENCES, TARGET, TOKENS
from flopsight.core.model import (
    INPUT,
    MEMORY,
    AttentionCore,
    Block,
    Convolution,
    Lookup,
    Matmul,
    Model,
    Part,
)
from flopsight.counting import layers
from flopsight.counting.config import Config
from flopsight.counting.families.decoder import unknown_head
from flopsight.counting.families.dense import cross_attention_gap
from flopsight.counting.layers import LLAMA_ATTENTION, Branch, linear, mlp, vector


def _outside(*parts: Part) -> Block:
    return Block(parts=(vector(0, "stream", INPUT), *parts), layer=False)


def _lookup(rows: int, width: int, *, tied: bool = False) -> Lookup:
    return Lookup(name="embedding", group="embedding", rows=rows, width=width, tied=tied)


def _once(name: str, inputs: int, outputs: int) -> Matmul:
    """A head that reads one token of each sequence."""
    return replace(linear("head", name, inputs, outputs, True), measure=SEQUENCES)


def _text_head(
    config: Config, hidden: int, vocab: int, *, bare: list[Part]
) -> tuple[list[Part], tuple[str, ...]]:
    """BERT's and DistilBERT's heads, which differ in name only. `bare` is the base model's."""
    pooler = _once("pooler", hidden, hidden)
    tied = config.flag("tie_word_embeddings", True)
    masked: list[Part] = [
        linear("head", "transform", hidden, hidden, True),
        vector(2 * hidden),
        replace(linear("head", "decoder", hidden, vocab, True), tied=tied),
    ]
    if not tied and bare:
        # Untied, BERT keeps a second copy of the decoder's bias.
        masked.append(vector(vocab, "bias"))
    next_sentence: list[Part] = [pooler, _once("seq_relationship", hidden, 2)]
    heads: dict[str, list[Part]] = {
        "ForMaskedLM": masked,
        "LMHeadModel": masked,
        "ForPreTraining": [*next_sentence, *masked],
        "ForNextSentencePrediction": next_sentence,
        "ForSequenceClassification": [pooler, _once("classifier", hidden, config.labels)],
        "ForMultipleChoice": [pooler, _once("classifier", hidden, 1)],
        "ForTokenClassification": [linear("head", "classifier", hidden, config.labels, True)],
        "ForQuestionAnswering": [linear("head", "qa_outputs", hidden, 2, True)],
    }
    name = config.architecture or "ForMaskedLM"
    found = next((parts for suffix, parts in heads.items() if name.endswith(suffix)), None)
    return (bare, unknown_head(name)) if found is None else (found, ())


def _layer(
    config: Config, hidden: int, heads: int, width: int, names: tuple[str, ...], mask: str = FULL
) -> Block:
    head_dim = config.head_width(hidden, heads)
    return layers.layer(
        layers.attention(hidden, heads, heads, head_dim, mask, names=names[:4], bias=True),
        mlp(hidden, width, names[4:], bias=True),
        norms=4 * hidden,
    )


def bert(config: Config) -> Model:
    hidden, vocab = config.size("hidden_size", 768), config.size("vocab_size", 30522)
    positions = config.size("max_position_embeddings", 512)
    causal = config.flag("is_decoder", False)
    block = _layer(
        config,
        hidden,
        config.size("num_attention_heads", 12),
        config.size("intermediate_size", 3072),
        ("query", "key", "value", "output.dense", "intermediate.dense", "output.dense"),
        CAUSAL if causal else FULL,
    )
    rows = vocab + positions + config.size("type_vocab_size", 2, least=0)
    head, gaps = _text_head(config, hidden, vocab, bare=[_once("pooler", hidden, hidden)])
    return Model(
        name=config.name,
        family="",
        blocks=(
            _outside(_lookup(rows, hidden), vector(2 * hidden)),
            *[block] * config.layers("num_hidden_layers", 12),
            _outside(*head),
        ),
        hidden=hidden,
        vocab=vocab,
        generates=causal,
        max_len=positions,
        gaps=gaps + cross_attention_gap(config),
    )


def distilbert(config: Config) -> Model:
    config.rename(hidden_size="dim", num_attention_heads="n_heads", num_hidden_layers="n_layers")
    hidden, vocab = config.size("dim", 768), config.size("vocab_size", 30522)
    positions = config.size("max_position_embeddings", 512)
    names = ("q_lin", "k_lin", "v_lin", "out_lin", "lin1", "lin2")
    block = _layer(
        config, hidden, config.size("n_heads", 12), config.size("hidden_dim", 3072), names
    )
    head, gaps = _text_head(config, hidden, vocab, bare=[])
    return Model(
        name=config.name,
        family="",
        blocks=(
            _outside(_lookup(vocab + positions, hidden), vector(2 * hidden)),
            *[block] * config.layers("n_layers", 6),
            _outside(*head),
        ),
        hidden=hidden,
        vocab=vocab,
        generates=False,
        max_len=positions,
        gaps=gaps,
    )


def _extent(config: Config, key: str, default: int) -> tuple[int, int]:
    """A size given as one number, or as height and width."""
    if not isinstance(config.data.get(key), list | tuple):
        return (config.size(key, default),) * 2
    sides = config.items(key) or []
    if len(sides) != 2 or min(sides) < 1:
        raise config.error(f"{key} must be one positive number or two, not {sides}")
    return sides[0], sides[1]


def vit(config: Config) -> Model:
    hidden, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    image, patch = _extent(config, "image_size", 224), _extent(config, "patch_size", 16)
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
        names=LLAMA_ATTENTION,
        bias=config.flag("qkv_bias", True),
        out_bias=True,
    )
    ffn = mlp(hidden, config.size("intermediate_size", 3072), ("fc1", "fc2"), bias=True)
    name = config.architecture or "ForImageClassification"
    classifies = name.endswith("ForImageClassification")
    gaps = () if classifies else unknown_head(name)
    pooler = _once("pooler", hidden, config.optional("pooler_output_size") or hidden)
    head = [] if gaps else [_once("classifier", hidden, config.labels) if classifies else pooler]
    return Model(
        name=config.name,
        family="",
        blocks=(
            _outside(patches, _lookup(tokens + 1, hidden)),
            *[layers.layer(attention, ffn, norms=4 * hidden)]
            * config.layers("num_hidden_layers", 12),
            _outside(vector(2 * hidden), *head),
        ),
        hidden=hidden,
        generates=False,
        max_len=tokens,
        patch=patch,
        gaps=gaps,
    )


def _on_target(branch: Branch) -> Branch:
    return [
        replace(part, measure=TARGET + part.measure)
        if isinstance(part, Matmul | AttentionCore)
        else part
        for part in branch
    ]


def _cross_attention(hidden: int, heads: int, head_dim: int) -> Branch:
    """Queries come from the target; keys and values from the source, once for each token there."""
    inner = heads * head_dim
    q, k, v, o = (
        replace(linear("attention", f"cross.{name}", *shape, False, *reads), measure=measure)
        for name, shape, reads, measure in (
            ("q", (hidden, inner), (INPUT,), TARGET + TOKENS),
            ("k", (hidden, inner), (MEMORY,), TOKENS),
            ("v", (hidden, inner), (MEMORY,), TOKENS),
            ("o", (inner, hidden), (), TARGET + TOKENS),
        )
    )
    core = layers.core(heads, head_dim, head_dim, CROSS, (q.name, k.name, v.name))
    return [q, k, v, replace(core, name="attention.cross.core"), o]


def t5(config: Config) -> Model:
    config.rename(
        hidden_size="d_model",
        num_attention_heads="num_heads",
        num_hidden_layers="num_layers",
        head_dim="d_kv",
    )
    hidden, vocab = config.size("d_model", 512), config.size("vocab_size", 32128)
    heads, head_dim = config.size("num_heads", 8), config.size("d_kv", 64)
    gated = config.text("feed_forward_proj", "relu").startswith("gated-")
    ffn = mlp(hidden, config.size("d_ff", 2048), ("wi_0", "wi_1", "wo") if gated else ("wi", "wo"))
    position_bias = vector(config.size("relative_attention_num_buckets", 32) * heads, "positions")

    def attention(mask: str) -> Branch:
        return layers.attention(hidden, heads, heads, head_dim, mask, names=("q", "k", "v", "o"))

    depth = config.layers("num_layers", 6)
    blocks = [
        _outside(_lookup(vocab, hidden), position_bias),
        *[layers.layer(attention(FULL), ffn, norms=2 * hidden)] * depth,
        _outside(vector(hidden)),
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
            norms=3 * hidden,
        )
        tied = config.flag("tie_word_embeddings", True)
        head = [replace(linear("head", "lm_head", hidden, vocab), tied=tied)] if generates else []
        blocks += [
            replace(
                _outside(_lookup(vocab, hidden, tied=True), position_bias), starts_decoder=True
            ),
            *[decoder] * depth,
            _outside(vector(hidden), *_on_target([*head])),
        ]
    return Model(
        name=config.name,
        family="",
        blocks=tuple(blocks),
        hidden=hidden,
        vocab=vocab,
        generates=generates,
        max_len=config.optional("n_positions", 512),
        gaps=() if generates else unknown_head(name),
    )
