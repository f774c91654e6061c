"""A decoder described by its shape alone."""

from flopsight.core.errors import InputError
from flopsight.core.model import Model
from flopsight.models import layers
from flopsight.models.config import Config
from flopsight.models.families.decoder import language_model, shape


def from_shapes(
    *,
    depth: int,
    hidden: int,
    heads: int,
    kv_heads: int | None,
    head_dim: int | None,
    ffn: int,
    vocab: int,
    gated: bool,
    tied: bool,
    window: int | None,
    experts: int | None,
    top_k: int | None,
) -> Model:
    """A pre-norm transformer with no biases and no learned positions."""
    if (experts is None) != (top_k is None) or (top_k or 0) > (experts or 0):
        raise InputError(
            "give --experts and --top-k together, with --top-k no more than --experts."
        )
    if head_dim is None and hidden % heads:
        raise InputError(f"--hidden {hidden} is no multiple of --heads {heads}. Give --head-dim.")
    if heads % (kv_heads or heads):
        raise InputError(f"--heads {heads} is no multiple of --kv-heads {kv_heads}. Correct one.")
    config = Config({"num_hidden_layers": depth}, f"{depth} layers of width {hidden}")
    s = shape(config, depth, hidden, heads, kv_heads, head_dim)
    mlp = layers.mlp(hidden, ffn, layers.GATED_MLP if gated else layers.PLAIN_MLP)
    if experts and top_k:
        mlp = layers.moe(hidden, ffn, experts, top_k, gated=gated)
    block = s.layer(s.attention(layers.window_mask(window)), mlp)
    return language_model(config, hidden, [block] * depth, vocab=vocab, tied=tied)
