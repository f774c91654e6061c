"""Building a decoder from its sizes alone, where there is no config."""

from collections.abc import Sequence
from typing import NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.model import INPUT, Block, Model
from flopsight.counting import layers
from flopsight.counting.config import MAX_LAYERS, Config
from flopsight.counting.families.decoder import language_model, read_shape, stack


class LatentAttentionSizes(NamedTuple):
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
    sliding: Sequence[bool] | None = None,
    experts: int | None = None,
    top_k: int | None = None,
    expert_ffn: int | None = None,
    shared_ffn: int | None = None,
    shared_gate: bool = False,
    sparse: Sequence[bool] | None = None,
    positions: int | None = None,
    bias: bool = False,
    norm_bias: bool | None = None,
    latent: LatentAttentionSizes | None = None,
    mtp_depth: int = 0,
) -> Model:
    """A pre-norm transformer.

    `sliding` says which layers have the window, and `sparse` which have the experts, if not all do.
    With `shared_gate`, one output of a linear layer scales the shared expert. The norms have a bias
    if the linear layers do, unless `norm_bias` says otherwise.
    """
    if depth > MAX_LAYERS:
        raise InputError(f"--layers is over the limit of {MAX_LAYERS:,}.")
    if (experts is None) != (top_k is None) or (top_k or 0) > (experts or 0):
        raise InputError(
            "give --experts and --top-k together, with --top-k no more than --experts."
        )
    if head_dim is None and hidden % heads:
        raise InputError(
            f"--hidden {hidden} is not a multiple of --heads {heads}. Give --head-dim."
        )
    if heads % (kv_heads or heads):
        raise InputError(
            f"--heads {heads} is not a multiple of --kv-heads {kv_heads}. Correct one."
        )
    config = Config({"num_hidden_layers": depth}, f"{depth} layers of width {hidden}")
    shape = read_shape(
        config, depth=depth, hidden=hidden, heads=heads, kv_heads=kv_heads, head_dim=head_dim
    )
    names = layers.GATED_MLP if gated else layers.PLAIN_MLP
    if norm_bias is None:
        norm_bias = bias
    norm_vectors = 2 if norm_bias else 1

    def build(has_experts: bool, has_window: bool) -> Block:
        attention = shape.attention(layers.window_mask(window if has_window else None), bias=bias)
        if latent:
            attention = layers.latent_attention(hidden, heads, **latent._asdict(), bias=False)
        mlp = layers.mlp(hidden, ffn, names, bias=bias)
        if has_experts and experts and top_k:
            shared = layers.mlp(hidden, shared_ffn, names, prefix="shared.") if shared_ffn else []
            if shared and shared_gate:
                shared.append(layers.linear("mlp", "shared_expert_gate", hidden, 1, reads=(INPUT,)))
            mlp = layers.moe(hidden, expert_ffn or ffn, experts, top_k, gated=gated, shared=shared)
        return shape.layer(attention, mlp, norms=2 * norm_vectors)

    every_layer = [True] * shape.depth
    return language_model(
        config,
        hidden,
        stack(build, sparse if experts and sparse else every_layer, sliding or every_layer),
        vocab=vocab,
        tied=tied,
        final_norm=norm_vectors * hidden,
        positions=positions or 0,
        mtp_depth=mtp_depth,
    )
