"""Dense decoders. Each default is that of the family's config class in transformers."""

from dataclasses import replace

from flopsight.core import measures
from flopsight.core.model import Model
from flopsight.counting import layers
from flopsight.counting.config import Config
from flopsight.counting.families.decoder import Shape, language_model, shape, stack, window_masks
from flopsight.counting.layers import Branch, mlp, window_mask


def _uniform(config: Config, s: Shape, attention: Branch, ffn: Branch, vocab: int) -> Model:
    return language_model(config, s.hidden, [s.layer(attention, ffn)] * s.depth, vocab=vocab)


def llama(config: Config) -> Model:
    s = shape(config, 32, 4096, 32)
    ffn = mlp(
        s.hidden, config.size("intermediate_size", 11008), bias=config.flag("mlp_bias", False)
    )
    return _uniform(config, s, s.attention(bias=config.flag("attention_bias", False)), ffn, 32000)


def mistral(config: Config) -> Model:
    s = shape(config, 32, 4096, 32, 8)
    ffn = mlp(s.hidden, config.size("intermediate_size", 14336))
    masks = window_masks(config, config.optional("sliding_window", 4096), [True] * s.depth)
    blocks = stack(masks, lambda mask: s.layer(s.attention(mask), ffn))
    return language_model(config, s.hidden, blocks, vocab=32000)


def phi3(config: Config) -> Model:
    s = shape(config, 32, 3072, 32)
    mask = window_mask(config.optional("sliding_window"))
    ffn = mlp(s.hidden, config.size("intermediate_size", 8192), ("gate_up_proj", "down_proj"))
    return _uniform(config, s, s.attention(mask, names=("qkv_proj", "o_proj")), ffn, 32064)


def olmo2(config: Config) -> Model:
    s = shape(config, 32, 4096, 32)
    attention = s.attention(
        bias=config.flag("attention_bias", False), vectors=(s.heads + s.kv_heads) * s.head_dim
    )
    ffn = mlp(s.hidden, config.size("intermediate_size", 11008))
    return _uniform(config, s, attention, ffn, 50304)


def qwen_window(config: Config) -> int | None:
    """Qwen configs carry a `sliding_window` that counts only where it is switched on."""
    on = config.flag("use_sliding_window", False)
    return config.optional("sliding_window", 4096) if on else None


def _qwen(config: Config, s: Shape, *, bias: bool, out_bias: bool, vectors: int) -> Model:
    first = config.optional("max_window_layers", 28, least=0) or 0
    masks = window_masks(config, qwen_window(config), (i >= first for i in range(s.depth)))
    ffn = mlp(s.hidden, config.size("intermediate_size", 22016))
    blocks = stack(
        masks,
        lambda mask: s.layer(s.attention(mask, bias=bias, out_bias=out_bias, vectors=vectors), ffn),
    )
    return language_model(config, s.hidden, blocks, vocab=151936)


def qwen2(config: Config) -> Model:
    return _qwen(config, shape(config, 32, 4096, 32, 32), bias=True, out_bias=False, vectors=0)


def qwen3(config: Config) -> Model:
    s = shape(config, 32, 4096, 32, 32, 128)
    bias = config.flag("attention_bias", False)
    return _qwen(config, s, bias=bias, out_bias=bias, vectors=2 * s.head_dim)


def _gemma(config: Config, *, period: int, head_norms: int, vocab: int) -> Model:
    s = shape(config, 26, 2304, 8, 4, 256)
    window = config.optional("sliding_window", 4096)
    masks = window_masks(config, window, ((i + 1) % period != 0 for i in range(s.depth)))
    bidirectional = config.flag("use_bidirectional_attention", False)
    if bidirectional:
        band = f"pairs.band.{(window or 0) // 2}"
        masks = [measures.FULL if mask == measures.CAUSAL else band for mask in masks]
    bias, vectors = config.flag("attention_bias", False), head_norms * s.head_dim
    ffn = mlp(s.hidden, config.size("intermediate_size", 9216))
    blocks = stack(
        masks, lambda mask: s.layer(s.attention(mask, bias=bias, vectors=vectors), ffn, norms=4)
    )
    model = language_model(config, s.hidden, blocks, vocab=vocab, tied=True)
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
    config.rename(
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
        norms=4 * hidden,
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
        norms=4 * hidden,
        parallel=config.flag("use_parallel_residual", True),
    )
    blocks = [block] * config.layers("num_hidden_layers", 44)
    return language_model(config, hidden, blocks, vocab=50432, final_norm=2 * hidden)
