"""Dense decoders. Each default is that of the family's config class in transformers."""

from dataclasses import replace
from functools import partial

from flopsight.core import measures
from flopsight.core.model import Model
from flopsight.counting import layers
from flopsight.counting.config import Config
from flopsight.counting.families.decoder import (
    DecoderShape,
    language_model,
    read_shape,
    stack,
    window_masks,
)
from flopsight.counting.layers import Branch, mlp, window_mask


def _uniform(config: Config, shape: DecoderShape, *branches: Branch, vocab: int) -> Model:
    blocks = [shape.layer(*branches)] * shape.depth
    return language_model(config, shape.hidden, blocks, vocab=vocab)


def llama(config: Config) -> Model:
    shape = read_shape(config, depth=32, hidden=4096, heads=32)
    width = config.size("intermediate_size", 11008)
    ffn = mlp(shape.hidden, width, bias=config.flag("mlp_bias", False))
    attention = shape.attention(bias=config.flag("attention_bias", False))
    return _uniform(config, shape, attention, ffn, vocab=32000)


def mistral(config: Config) -> Model:
    shape = read_shape(config, depth=32, hidden=4096, heads=32, kv_heads=8)
    ffn = mlp(shape.hidden, config.size("intermediate_size", 14336))
    masks = window_masks(config, config.optional("sliding_window", 4096), [True] * shape.depth)
    blocks = stack(lambda mask: shape.layer(shape.attention(mask), ffn), masks)
    return language_model(config, shape.hidden, blocks, vocab=32000)


def phi3(config: Config) -> Model:
    shape = read_shape(config, depth=32, hidden=3072, heads=32)
    mask = window_mask(config.optional("sliding_window"))
    ffn = mlp(shape.hidden, config.size("intermediate_size", 8192), ("gate_up_proj", "down_proj"))
    attention = shape.attention(mask, names=("qkv_proj", "o_proj"))
    return _uniform(config, shape, attention, ffn, vocab=32064)


def olmo2(config: Config) -> Model:
    shape = read_shape(config, depth=32, hidden=4096, heads=32)
    qk_norms = (shape.heads + shape.kv_heads) * shape.head_dim
    attention = shape.attention(bias=config.flag("attention_bias", False), extra_params=qk_norms)
    ffn = mlp(shape.hidden, config.size("intermediate_size", 11008))
    return _uniform(config, shape, attention, ffn, vocab=50304)


def qwen_window(config: Config) -> int | None:
    """Qwen configs carry a `sliding_window` that counts only where it is switched on."""
    on = config.flag("use_sliding_window", False)
    return config.optional("sliding_window", 4096) if on else None


def _qwen(config: Config, shape: DecoderShape, **attention_options: int) -> Model:
    first_sliding = config.size_or_zero("max_window_layers", 28)
    sliding = (i >= first_sliding for i in range(shape.depth))
    masks = window_masks(config, qwen_window(config), sliding)
    ffn = mlp(shape.hidden, config.size("intermediate_size", 22016))
    blocks = stack(lambda mask: shape.layer(shape.attention(mask, **attention_options), ffn), masks)
    return language_model(config, shape.hidden, blocks, vocab=151936)


def qwen2(config: Config) -> Model:
    shape = read_shape(config, depth=32, hidden=4096, heads=32, kv_heads=32)
    return _qwen(config, shape, bias=True, out_bias=False)


def qwen3(config: Config) -> Model:
    shape = read_shape(config, depth=32, hidden=4096, heads=32, kv_heads=32, head_dim=128)
    bias = config.flag("attention_bias", False)
    return _qwen(config, shape, bias=bias, extra_params=2 * shape.head_dim)


def _gemma(config: Config, *, period: int, head_norms: int, vocab: int) -> Model:
    """The last of every `period` layers has full attention, and the others have a window."""
    shape = read_shape(config, depth=26, hidden=2304, heads=8, kv_heads=4, head_dim=256)
    window = config.optional("sliding_window", 4096)
    masks = window_masks(config, window, ((i + 1) % period != 0 for i in range(shape.depth)))
    bidirectional = config.flag("use_bidirectional_attention", False)
    if bidirectional:
        band = f"pairs.band.{(window or 0) // 2}"
        masks = [measures.FULL if mask == measures.CAUSAL else band for mask in masks]
    attention = partial(
        shape.attention,
        bias=config.flag("attention_bias", False),
        extra_params=head_norms * shape.head_dim,
    )
    ffn = mlp(shape.hidden, config.size("intermediate_size", 9216))
    blocks = stack(lambda mask: shape.layer(attention(mask), ffn, norms=4), masks)
    model = language_model(config, shape.hidden, blocks, vocab=vocab, tied=True)
    return replace(model, generates=not bidirectional)


def gemma2(config: Config) -> Model:
    model = _gemma(config, period=2, head_norms=0, vocab=256000)
    gap = "the bidirectional mask, which in Gemma 2 depends on the attention kernel"
    return model if model.generates else replace(model, gaps=(*model.gaps, gap))


def gemma3(config: Config) -> Model:
    period = config.optional("sliding_window_pattern") or 6
    return _gemma(config, period=period, head_norms=2, vocab=262208)


def cross_attention_gap(config: Config) -> tuple[str, ...]:
    present = config.flag("add_cross_attention", False)
    return ("cross-attention: its encoder is not part of this config",) if present else ()


def gpt2(config: Config) -> Model:
    config.accept_aliases(
        hidden_size="n_embd",
        num_attention_heads="n_head",
        num_hidden_layers="n_layer",
        max_position_embeddings="n_positions",
    )
    hidden, heads = config.size("n_embd", 768), config.size("n_head", 12)
    width = config.head_width(hidden, heads)
    block = layers.layer(
        layers.attention(
            hidden, heads, heads, width, measures.CAUSAL, names=("c_attn", "c_proj"), bias=True
        ),
        mlp(hidden, config.optional("n_inner") or 4 * hidden, ("c_fc", "c_proj"), bias=True),
        norm_params=4 * hidden,
    )
    model = language_model(
        config,
        hidden,
        [block] * config.layers("n_layer", 12),
        vocab=50257,
        tied=True,
        final_norm=2 * hidden,
        positions=config.size("n_positions", 1024),
    )
    return replace(model, gaps=model.gaps + cross_attention_gap(config))


def gpt_neox(config: Config) -> Model:
    hidden, heads = config.size("hidden_size", 6144), config.size("num_attention_heads", 64)
    attention = layers.attention(
        hidden,
        heads,
        heads,
        config.head_width(hidden, heads),
        measures.CAUSAL,
        names=("query_key_value", "dense"),
        bias=config.flag("attention_bias", True),
    )
    width = config.size("intermediate_size", 24576)
    block = layers.layer(
        attention,
        mlp(hidden, width, ("dense_h_to_4h", "dense_4h_to_h"), bias=True),
        norm_params=4 * hidden,
        parallel=config.flag("use_parallel_residual", True),
    )
    blocks = [block] * config.layers("num_hidden_layers", 44)
    return language_model(config, hidden, blocks, vocab=50432, final_norm=2 * hidden)
