"""Attention, MLP, MoE and state-space layers, composed from primitives.

Leaf names follow transformers, so that LoRA targets can be given as users know them. Each function
returns a branch: a list of parts, of which the first reads INPUT and the last gives the output.
"""

from collections.abc import Sequence
from dataclasses import replace

from flopsight.core.measures import CAUSAL
from flopsight.core.model import (
    INPUT,
    AttentionCore,
    Block,
    BlockPart,
    Convolution,
    ElementwiseParams,
    EmbeddingTable,
    Scan,
    WeightMatmul,
)

Branch = list[BlockPart]
Names = tuple[str, ...]

LLAMA_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
GATED_MLP = ("gate_proj", "up_proj", "down_proj")
PLAIN_MLP = ("up_proj", "down_proj")


def window_mask(window: int | None) -> str:
    return f"pairs.window.{window}" if window else CAUSAL


def linear(
    group: str, name: str, inputs: int, outputs: int, *, bias: bool = False, reads: Names = ()
) -> WeightMatmul:
    return WeightMatmul(
        name=f"{group}.{name}", group=group, inputs=inputs, outputs=outputs, bias=bias, reads=reads
    )


def embedding(rows: int, width: int, *, tied: bool = False) -> EmbeddingTable:
    return EmbeddingTable(name="embedding", group="embedding", rows=rows, width=width, tied=tied)


def elementwise(size: int, name: str = "norm", *, reads: Names = ()) -> ElementwiseParams:
    """Parameters that cost no FLOPs. With a size of 0, it only joins the parts that it `reads`."""
    return ElementwiseParams(name=name, group="other", size=size, reads=reads)


def layer(*branches: Branch, norm_params: int = 0, parallel: bool = False) -> Block:
    """A layer made of branches that each add to one residual stream.

    Inside a branch INPUT is the stream so far, unless the branches run in `parallel`.
    """
    parts: list[BlockPart] = [elementwise(norm_params, reads=(INPUT,))]
    residual_stream = ["norm"]
    for branch in branches:
        for part in branch:
            if INPUT in part.reads:
                other_inputs = [name for name in part.reads if name != INPUT]
                part = replace(part, reads=(*other_inputs, *residual_stream))
            parts.append(part)
        if not parallel:
            residual_stream.append(branch[-1].name)
    return Block(parts=tuple(parts))


def attention(
    hidden: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    mask: str,
    *,
    names: Names = LLAMA_ATTENTION,
    bias: bool = False,
    out_bias: bool | None = None,
    extra_params: int = 0,
    gated: bool = False,
) -> Branch:
    """Multi-head or grouped-query attention. Two `names` mean one fused QKV projection.

    Grouping shrinks the K and V projections only: every query head still scores every key.
    `extra_params` are QK norms or sinks. A `gated` layer makes an output gate beside its queries.
    """
    q_width, kv_width = heads * head_dim, kv_heads * head_dim

    def projection(name: str, width: int) -> WeightMatmul:
        return linear("attention", name, hidden, width, bias=bias, reads=(INPUT,))

    if len(names) == 2:
        q = k = v = projection(names[0], q_width + 2 * kv_width)
        projections = [q]
    else:
        q = projection(names[0], 2 * q_width if gated else q_width)
        k, v = projection(names[1], kv_width), projection(names[2], kv_width)
        projections = [q, k, v]
    core = attention_core(heads, head_dim, head_dim, mask, (q.name, k.name, v.name))
    return [
        *projections,
        elementwise(extra_params, "attention.norm"),
        replace(core, cached=2 * kv_width, kv_heads=kv_heads),
        linear(
            "attention", names[-1], q_width, hidden, bias=bias if out_bias is None else out_bias
        ),
    ]


def attention_core(heads: int, qk_dim: int, v_dim: int, mask: str, reads: Names) -> AttentionCore:
    return AttentionCore(
        name="attention.core",
        group="attention_core",
        cached=heads * (qk_dim + v_dim),
        kv_heads=heads,
        heads=heads,
        qk_dim=qk_dim,
        v_dim=v_dim,
        measure=mask,
        reads=reads,
    )


def latent_attention(
    hidden: int,
    heads: int,
    *,
    q_rank: int | None,
    kv_rank: int,
    plain_dim: int,
    rotary_dim: int,
    v_dim: int,
    bias: bool,
) -> Branch:
    """MLA: queries, keys and values pass through low ranks, and Q-K is wider than V."""
    qk_dim = plain_dim + rotary_dim
    latent_width = kv_rank + rotary_dim
    queries: Branch = [linear("attention", "q_proj", hidden, heads * qk_dim, reads=(INPUT,))]
    if q_rank:
        queries = [
            linear("attention", "q_a_proj", hidden, q_rank, bias=bias, reads=(INPUT,)),
            elementwise(q_rank, "attention.latent_norm"),
            linear("attention", "q_b_proj", q_rank, heads * qk_dim),
        ]
    kv = linear("attention", "kv_b_proj", kv_rank, heads * (plain_dim + v_dim))
    core = attention_core(heads, qk_dim, v_dim, CAUSAL, (queries[-1].name, kv.name, kv.name))
    return [
        *queries,
        linear("attention", "kv_a_proj_with_mqa", hidden, latent_width, bias=bias, reads=(INPUT,)),
        elementwise(kv_rank, "attention.latent_norm"),
        kv,
        replace(core, cached=latent_width, kv_heads=1),
        linear("attention", "o_proj", heads * v_dim, hidden, bias=bias),
    ]


def mlp(
    hidden: int, width: int, names: Names = GATED_MLP, *, bias: bool = False, prefix: str = ""
) -> Branch:
    """An MLP, which is gated if it has three `names` or a fused `gate_up_proj`."""
    *up_names, down_name = (prefix + name for name in names)
    up_width = 2 * width if "gate_up_proj" in names else width
    ups = [linear("mlp", name, hidden, up_width, bias=bias, reads=(INPUT,)) for name in up_names]
    return [*ups, linear("mlp", down_name, width, hidden, bias=bias, reads=_names_of(ups))]


def moe(
    hidden: int,
    width: int,
    experts: int,
    top_k: int,
    *,
    shared: Sequence[BlockPart] = (),
    gated: bool = True,
    bias: bool = False,
    latent: int | None = None,
    latent_bias: bool = False,
) -> Branch:
    """A router, `top_k` of the `experts` for each token, and the `shared` MLP that all visit.

    With `latent`, experts work at that width, between a projection down and one back up.
    """

    def expert_matmul(name: str, inputs: int, outputs: int) -> WeightMatmul:
        matmul = linear("experts", name, inputs, outputs, bias=bias)
        return replace(matmul, copies=experts, visits=top_k)

    if gated:
        up = expert_matmul("gate_up_proj", latent or hidden, 2 * width)
    else:
        up = expert_matmul("up_proj", latent or hidden, width)
    down = expert_matmul("down_proj", width, latent or hidden)
    routed = [replace(up, reads=(INPUT,)), down]
    if latent:
        routed = [
            linear("mlp", "fc1_latent_proj", hidden, latent, bias=latent_bias, reads=(INPUT,)),
            up,
            down,
            linear("mlp", "fc2_latent_proj", latent, hidden, bias=latent_bias),
        ]
    parts = [linear("router", "gate", hidden, experts, bias=bias, reads=(INPUT,)), *routed, *shared]
    return [*parts, elementwise(0, "moe.sum", reads=_names_of(parts))]


def _names_of(parts: Sequence[BlockPart]) -> Names:
    return tuple(part.name for part in parts)


def _depthwise_conv(channels: int, kernel: int, *, bias: bool) -> Convolution:
    return Convolution(
        name="mixer.conv1d", group="mixer", inputs=kernel, outputs=channels, bias=bias
    )


def mamba2(
    hidden: int,
    *,
    heads: int,
    head_dim: int,
    state: int,
    groups: int,
    kernel: int,
    bias: bool,
    conv_bias: bool,
) -> Branch:
    """A Mamba-2 mixer. One pass writes to each head's head_dim x state matrix, and one reads it."""
    inner = heads * head_dim
    channels = inner + 2 * groups * state
    return [
        linear("mixer", "in_proj", hidden, inner + channels + heads, bias=bias, reads=(INPUT,)),
        _depthwise_conv(channels, kernel, bias=conv_bias),
        elementwise(3 * heads + inner, "mixer.norm"),
        Scan(name="mixer.scan", group="scan", state=inner * state, state_passes=2),
        linear("mixer", "out_proj", inner, hidden, bias=bias),
    ]


def gated_delta_net(
    hidden: int, *, key_heads: int, value_heads: int, key_dim: int, value_dim: int, kernel: int
) -> Branch:
    """A Gated DeltaNet mixer, in which each value head keeps a key_dim x value_dim matrix.

    The three passes over it recall by key, write, and read by query.
    """
    keys, values = key_heads * key_dim, value_heads * value_dim
    return [
        linear("mixer", "in_proj_ba", hidden, 2 * value_heads, reads=(INPUT,)),
        linear("mixer", "in_proj_qkvz", hidden, 2 * keys + 2 * values, reads=(INPUT,)),
        _depthwise_conv(2 * keys + values, kernel, bias=False),
        elementwise(
            2 * value_heads + value_dim, "mixer.norm", reads=("mixer.conv1d", "mixer.in_proj_ba")
        ),
        Scan(name="mixer.scan", group="scan", state=values * key_dim, state_passes=3),
        linear("mixer", "out_proj", values, hidden),
    ]
