"""Building a decoder from its sizes alone, where there is no config."""

from collections.abc import Sequence
from typing import NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.model import Block, Model
from flopsight.counting import layers
from flopsight.counting.config import Config
from flopsight.counting.families.decoder import language_model, read_shape, stack


class Latent(NamedTuple):
    """The sizes of multi-head latent attention. `plain_dim` is the part of a key without RoPE."""

    q_rank: int | None
    kv_rank: int
    plain_dim: int
    rotary_dim: int
    v_dim: int


def from_shapes(
    *,
    depth: int,
    hidden: int,
    heads: int,
    ffn: int,
    vocab: int,
    gated: bool,
    tied: bool,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    window: int | None = None,
    experts: int | None = None,
    top_k: int | None = None,
    expert_ffn: int | None = None,
    shared_ffn: int | None = None,
    sparse: Sequence[bool] | None = None,
    positions: int | None = None,
    bias: bool = False,
    latent: Latent | None = None,
    mtp_depth: int = 0,
) -> Model:
    """A pre-norm transformer. `sparse` says which layers have the experts, if not all do."""
    if (experts is None) != (top_k is None) or (top_k or 0) > (experts or 0):
        raise InputError(
            "give --experts and --top-k together, with --top-k no more than --experts."
        )
    if head_dim is None and hidden % heads:
        raise InputError(f"--hidden {hidden} is no multiple of --heads {heads}. Give --head-dim.")
    if heads % (kv_heads or heads):
        raise InputError(f"--heads {heads} is no multiple of --kv-heads {kv_heads}. Correct one.")
    config = Config({"num_hidden_layers": depth}, f"{depth} layers of width {hidden}")
    shape = read_shape(
        config, depth=depth, hidden=hidden, heads=heads, kv_heads=kv_heads, head_dim=head_dim
    )
    attention = shape.attention(layers.window_mask(window), bias=bias)
    if latent:
        attention = layers.latent_attention(hidden, heads, **latent._asdict(), bias=False)
    names = layers.GATED_MLP if gated else layers.PLAIN_MLP
    # A model with biases has LayerNorm, with two vectors where RMSNorm has one.
    norm_vectors = 2 if bias else 1

    def build(has_experts: bool) -> Block:
        mlp = layers.mlp(hidden, ffn, names, bias=bias)
        if has_experts and experts and top_k:
            shared = layers.mlp(hidden, shared_ffn, names, prefix="shared.") if shared_ffn else []
            mlp = layers.moe(hidden, expert_ffn or ffn, experts, top_k, gated=gated, shared=shared)
        return shape.layer(attention, mlp, norms=2 * norm_vectors)

    return language_model(
        config,
        hidden,
        stack(build, sparse if experts and sparse else [True] * shape.depth),
        vocab=vocab,
        tied=tied,
        final_norm=norm_vectors * hidden,
        positions=positions or 0,
        mtp_depth=mtp_depth,
    )
