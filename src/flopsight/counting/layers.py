"""Attention, MLP, MoE and state-space layers, composed from primitives.

Leaf names follow transformers, so that LoRA targets can be given as users know them. Each function
returns a branch: parts that start from INPUT, the last of which is its output.
"""

from dataclasses import replace

from flopsight.core.measures import CAUSAL
from flopsight.core.model import (
    INPUT,
    AttentionCore,
    Block,
    Convolution,
    Matmul,
    Part,
    Scan,
    Vector,
)

Branch = list[Part]

LLAMA_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
GATED_MLP = ("gate_proj", "up_proj", "down_proj")
PLAIN_MLP = ("up_proj", "down_proj")


def window_mask(window: int | None) -> str:
    return f"pairs.window.{window}" if window else CAUSAL


def linear(
    group: str, name: str, inputs: int, outputs: int, bias: bool = False, *reads: str
) -> Matmul:
    return Matmul(
        name=f"{group}.{name}",
        group=group,
        inputs=inputs,
        outputs=outputs,
        bias=bias,
        reads=reads or None,
    )


def vector(size: int, name: str = "norm", *reads: str) -> Vector:
    return Vector(name=name, group="other", size=size, reads=reads or None)


def layer(*branches: Branch, norms: int = 0, parallel: bool = False) -> Block:
    """Branches on one residual stream, with `norms` parameters of normalisation among them.

    Inside a branch INPUT is the stream so far, unless the branches run in `parallel`.
    """
    parts: list[Part] = [vector(norms, "norm", INPUT)]
    stream: tuple[str, ...] = ("norm",)
    for branch in branches:
        for index, part in enumerate(branch):
            reads = part.reads or ((INPUT,) if index == 0 else None)
            if reads and INPUT in reads:
                part = replace(part, reads=(*(r for r in reads if r != INPUT), *stream))
            parts.append(part)
        if branch and not parallel:
            stream = (*stream, branch[-1].name)
    return Block(parts=tuple(parts))


def attention(
    hidden: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    mask: str,
    *,
    names: tuple[str, ...] = LLAMA_ATTENTION,
    bias: bool = False,
    out_bias: bool | None = None,
    vectors: int = 0,
    gated: bool = False,
) -> Branch:
    """Multi-head or grouped-query attention. Two `names` mean one fused QKV projection.

    Grouping shrinks the K and V projections only: every query head still scores every key.
    A `gated` layer makes an output gate beside its queries.
    """
    q, kv = heads * head_dim, kv_heads * head_dim
    widths = (q + 2 * kv,) if len(names) == 2 else (q * (1 + gated), kv, kv)
    inputs = [
        linear("attention", name, hidden, width, bias, INPUT)
        for name, width in zip(names, widths, strict=False)
    ]
    sources = tuple(part.name for part in inputs) * (3 // len(inputs))
    return [
        *inputs,
        vector(vectors, "attention.norm"),
        replace(core(heads, head_dim, head_dim, mask, sources), cached=2 * kv, kv_heads=kv_heads),
        linear("attention", names[-1], q, hidden, bias if out_bias is None else out_bias),
    ]


def core(heads: int, qk_dim: int, v_dim: int, mask: str, reads: tuple[str, ...]) -> AttentionCore:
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
    queries: Branch = [linear("attention", "q_proj", hidden, heads * qk_dim, False, INPUT)]
    if q_rank:
        queries = [
            linear("attention", "q_a_proj", hidden, q_rank, bias, INPUT),
            vector(q_rank, "attention.latent_norm"),
            linear("attention", "q_b_proj", q_rank, heads * qk_dim),
        ]
    keys = linear("attention", "kv_b_proj", kv_rank, heads * (plain_dim + v_dim))
    expanded = core(heads, qk_dim, v_dim, CAUSAL, (queries[-1].name, keys.name, keys.name))
    return [
        *queries,
        linear("attention", "kv_a_proj_with_mqa", hidden, kv_rank + rotary_dim, bias, INPUT),
        vector(kv_rank, "attention.latent_norm"),
        keys,
        replace(expanded, cached=kv_rank + rotary_dim, kv_heads=1),
        linear("attention", "o_proj", heads * v_dim, hidden, bias),
    ]


def mlp(
    hidden: int,
    width: int,
    names: tuple[str, ...] = GATED_MLP,
    *,
    bias: bool = False,
    prefix: str = "",
) -> Branch:
    """Gated if it has three `names`, or a fused `gate_up_proj`."""
    ups = [
        linear("mlp", prefix + name, hidden, width * (1 + (name == "gate_up_proj")), bias, INPUT)
        for name in names[:-1]
    ]
    return [*ups, linear("mlp", prefix + names[-1], width, hidden, bias, *(u.name for u in ups))]


def moe(
    hidden: int,
    width: int,
    experts: int,
    top_k: int,
    *,
    shared: Branch | None = None,
    gated: bool = True,
    bias: bool = False,
    latent: int | None = None,
    latent_bias: bool = False,
) -> Branch:
    """A router, `top_k` of the `experts` for each token, and the `shared` MLP that all visit.

    With `latent`, experts work at that width, between a projection down and one back up.
    """
    inner = latent or hidden
    name = "gate_up_proj" if gated else "up_proj"
    bank = [
        linear("experts", name, inner, width * (1 + gated), bias, *(() if latent else (INPUT,))),
        linear("experts", "down_proj", width, inner, bias),
    ]
    routed: Branch = [replace(part, copies=experts, visits=top_k) for part in bank]
    if latent:
        routed = [
            linear("mlp", "fc1_latent_proj", hidden, latent, latent_bias, INPUT),
            *routed,
            linear("mlp", "fc2_latent_proj", latent, hidden, latent_bias),
        ]
    parts = [linear("router", "gate", hidden, experts, bias, INPUT), *routed, *(shared or [])]
    return [*parts, vector(0, "moe.sum", *(part.name for part in parts))]


def _depthwise(channels: int, kernel: int, bias: bool) -> Convolution:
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
    """Each head keeps a head_dim x state matrix: one pass writes to it, one reads from it."""
    inner = heads * head_dim
    channels = inner + 2 * groups * state
    return [
        linear("mixer", "in_proj", hidden, inner + channels + heads, bias, INPUT),
        _depthwise(channels, kernel, conv_bias),
        vector(3 * heads + inner, "mixer.norm"),
        Scan(name="mixer.scan", group="scan", state=inner * state, products=2),
        linear("mixer", "out_proj", inner, hidden, bias),
    ]


def gated_delta_net(
    hidden: int, *, key_heads: int, value_heads: int, key_dim: int, value_dim: int, kernel: int
) -> Branch:
    """Each value head keeps a key_dim x value_dim matrix: recall by key, write, read by query."""
    keys, values = key_heads * key_dim, value_heads * value_dim
    return [
        linear("mixer", "in_proj_ba", hidden, 2 * value_heads, False, INPUT),
        linear("mixer", "in_proj_qkvz", hidden, 2 * keys + 2 * values, False, INPUT),
        _depthwise(2 * keys + values, kernel, False),
        vector(2 * value_heads + value_dim, "mixer.norm", "mixer.conv1d", "mixer.in_proj_ba"),
        Scan(name="mixer.scan", group="scan", state=values * key_dim, products=3),
        linear("mixer", "out_proj", values, hidden),
    ]
