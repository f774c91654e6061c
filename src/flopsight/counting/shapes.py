"""A decoder described by its shape alone."""

from collections.abc import Sequence
from typing import NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.model import Block, Model
from flopsight.counting import layers
from flopsight.counting.config import Config
from flopsight.counting.families.decoder import language_model, shape, stack


class Latent(NamedTuple):
    """The sizes of multi-head latent attention."""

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
    s = shape(config, depth, hidden, heads, kv_heads, head_dim)
    attention = s.attention(layers.window_mask(window), bias=bias)
    if latent:
        attention = layers.latent_attention(hidden, heads, **latent._asdict(), bias=False)
    names = layers.GATED_MLP if gated else layers.PLAIN_MLP

    def block(has_experts: bool) -> Block:
        mlp = layers.mlp(hidden, ffn, names, bias=bias)
        if has_experts and experts and top_k:
            shared = layers.mlp(hidden, shared_ffn, names, prefix="shared.") if shared_ffn else None
            mlp = layers.moe(hidden, expert_ffn or ffn, experts, top_k, gated=gated, shared=shared)
        return s.layer(attention, mlp, norms=2 + 2 * bias)

    return language_model(
        config,
        hidden,
        stack(sparse if experts and sparse else [True] * s.depth, block),
        vocab=vocab,
        tied=tied,
        final_norm=hidden * (1 + bias),
        positions=positions or 0,
        mtp_depth=mtp_depth,
    )
