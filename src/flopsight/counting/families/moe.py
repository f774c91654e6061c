"""Mixtures of experts. Each default is that of the family's config class in transformers."""

from typing import NamedTuple

from flopsight.core.measures import CAUSAL
from flopsight.core.model import INPUT, Block, Model
from flopsight.counting.config import Config
from flopsight.counting.families.decoder import (
    FULL,
    DecoderShape,
    language_model,
    read_shape,
    stack,
    window_masks,
)
from flopsight.counting.families.dense import qwen_window
from flopsight.counting.layers import Branch, latent_attention, linear, mlp, moe, window_mask

CHUNKED = "chunked_attention"


class MoeDefaults(NamedTuple):
    """A family's default sizes for its dense MLPs and its experts."""

    dense_width: int
    expert_width: int
    experts: int
    top_k: int | None


def read_routing(config: Config, key: str, experts: int, top_k: int | None) -> tuple[int, int]:
    """The number of experts, and how many of them a token visits."""
    experts, top_k = config.size(key, experts), config.size("num_experts_per_tok", top_k)
    if top_k > experts:
        raise config.error(f"num_experts_per_tok is {top_k}, but it has only {experts} experts")
    return experts, top_k


def read_mtp_depth(config: Config, default: int) -> int:
    config.accept_aliases(num_mtp_layers="num_nextn_predict_layers")
    depth = config.size_or_zero("num_nextn_predict_layers", default)
    return config.layers("num_nextn_predict_layers", depth) if depth else 0


def mixtral(config: Config) -> Model:
    config.accept_aliases(num_experts="num_local_experts")
    shape = read_shape(config, depth=32, hidden=4096, heads=32, kv_heads=8)
    width = config.size("intermediate_size", 14336)
    block = shape.layer(
        shape.attention(window_mask(config.optional("sliding_window"))),
        moe(shape.hidden, width, *read_routing(config, "num_local_experts", 8, 2)),
    )
    return language_model(config, shape.hidden, [block] * shape.depth, vocab=32000)


def qwen_mlps(
    config: Config, shape: DecoderShape, defaults: MoeDefaults, *, shared_width: int = 0
) -> tuple[list[bool], dict[bool, Branch]]:
    """Whether each layer is sparse, and the MLP by whether it is sparse.

    `shared_width` is the default for the shared expert, in a family that has one.
    """
    config.accept_aliases(num_local_experts="num_experts")
    step = config.size("decoder_sparse_step", 1)
    dense_layers = set(config.items("mlp_only_layers") or ())
    has_experts = config.size("num_experts", defaults.experts, least=0) > 0
    sparse = [
        has_experts and i not in dense_layers and (i + 1) % step == 0 for i in range(shape.depth)
    ]
    mlps = {False: mlp(shape.hidden, config.size("intermediate_size", defaults.dense_width))}
    if any(sparse):
        shared: Branch = []
        if shared_width:
            shared_width = config.size("shared_expert_intermediate_size", shared_width, least=0)
            shared = mlp(shape.hidden, shared_width, prefix="shared_expert.")
            shared.append(linear("mlp", "shared_expert_gate", shape.hidden, 1, reads=(INPUT,)))
        width = config.size("moe_intermediate_size", defaults.expert_width)
        routing = read_routing(config, "num_experts", defaults.experts, defaults.top_k)
        mlps[True] = moe(shape.hidden, width, *routing, shared=shared)
    return sparse, mlps


def qwen2_moe(config: Config) -> Model:
    shape = read_shape(config, depth=24, hidden=2048, heads=16, kv_heads=16)
    defaults = MoeDefaults(dense_width=5632, expert_width=1408, experts=60, top_k=4)
    sparse, mlps = qwen_mlps(config, shape, defaults, shared_width=5632)
    window_layers = config.size_or_zero("max_window_layers", 28)
    sliding = (i % 2 == 0 and i < window_layers for i in range(shape.depth))
    bias = config.flag("qkv_bias", True)

    def build(mask: str, is_sparse: bool) -> Block:
        return shape.layer(shape.attention(mask, bias=bias, out_bias=False), mlps[is_sparse])

    blocks = stack(build, window_masks(config, qwen_window(config), sliding), sparse)
    return language_model(config, shape.hidden, blocks, vocab=151936)


def qwen3_moe(config: Config) -> Model:
    shape = read_shape(config, depth=24, hidden=2048, heads=32, kv_heads=4)
    defaults = MoeDefaults(dense_width=6144, expert_width=768, experts=128, top_k=8)
    sparse, mlps = qwen_mlps(config, shape, defaults)
    attention = shape.attention(
        window_mask(qwen_window(config)),
        bias=config.flag("attention_bias", False),
        extra_params=2 * shape.head_dim,
    )
    blocks = stack(lambda is_sparse: shape.layer(attention, mlps[is_sparse]), sparse)
    return language_model(config, shape.hidden, blocks, vocab=151936)


def _deepseek_layers(
    config: Config,
    shape: DecoderShape,
    attention: Branch,
    defaults: MoeDefaults,
    *,
    dense_layers: int,
    shared_experts: int = 1,
    bias: bool = False,
) -> list[Block]:
    """Some dense layers, and then layers with routed and shared experts. Counts are defaults."""
    config.accept_aliases(num_local_experts="n_routed_experts", num_experts="n_routed_experts")
    dense_layers = config.size_or_zero("first_k_dense_replace", dense_layers)
    step = config.optional("moe_layer_freq") or 1

    def build(is_sparse: bool) -> Block:
        if not is_sparse:
            width = config.size("intermediate_size", defaults.dense_width)
            return shape.layer(attention, mlp(shape.hidden, width, bias=bias))
        width = config.size("moe_intermediate_size", defaults.expert_width)
        shared_width = width * config.size_or_zero("n_shared_experts", shared_experts)
        shared = mlp(shape.hidden, shared_width, bias=bias, prefix="shared_experts.")
        routing = read_routing(config, "n_routed_experts", defaults.experts, defaults.top_k)
        return shape.layer(attention, moe(shape.hidden, width, *routing, shared=shared))

    return stack(build, (i >= dense_layers and i % step == 0 for i in range(shape.depth)))


def _mla(config: Config, shape: DecoderShape) -> Branch:
    return latent_attention(
        shape.hidden,
        shape.heads,
        q_rank=config.optional("q_lora_rank", 1536, least=0),
        kv_rank=config.size("kv_lora_rank", 512),
        plain_dim=config.size("qk_nope_head_dim", 128, least=0),
        rotary_dim=config.size("qk_rope_head_dim", 64, least=0),
        v_dim=config.size("v_head_dim", 128),
        bias=config.flag("attention_bias", False),
    )


def deepseek_v2(config: Config) -> Model:
    shape = read_shape(config, depth=32, hidden=4096, heads=32)
    defaults = MoeDefaults(dense_width=11008, expert_width=1407, experts=64, top_k=None)
    attention = _mla(config, shape)
    bias = config.flag("mlp_bias", False)
    blocks = _deepseek_layers(
        config, shape, attention, defaults, dense_layers=0, shared_experts=2, bias=bias
    )
    return language_model(config, shape.hidden, blocks, vocab=102400)


def deepseek_v3(config: Config) -> Model:
    shape = read_shape(config, depth=61, hidden=7168, heads=128)
    defaults = MoeDefaults(dense_width=18432, expert_width=2048, experts=256, top_k=8)
    blocks = _deepseek_layers(config, shape, _mla(config, shape), defaults, dense_layers=3)
    mtp_depth = read_mtp_depth(config, 1)
    return language_model(config, shape.hidden, blocks, vocab=129280, mtp_depth=mtp_depth)


def glm4_moe(config: Config) -> Model:
    shape = read_shape(config, depth=46, hidden=4096, heads=96, kv_heads=8)
    attention = shape.attention(
        bias=config.flag("attention_bias", False),
        out_bias=False,
        extra_params=2 * shape.head_dim if config.flag("use_qk_norm", False) else 0,
    )
    defaults = MoeDefaults(dense_width=10944, expert_width=1408, experts=128, top_k=8)
    blocks = _deepseek_layers(config, shape, attention, defaults, dense_layers=1)
    mtp_depth = read_mtp_depth(config, 1)
    return language_model(config, shape.hidden, blocks, vocab=151552, mtp_depth=mtp_depth)


def gpt_oss(config: Config) -> Model:
    config.accept_aliases(num_experts="num_local_experts")
    shape = read_shape(config, depth=36, hidden=2880, heads=64, kv_heads=8, head_dim=64)
    routing = read_routing(config, "num_local_experts", 128, 4)
    experts = moe(shape.hidden, config.size("intermediate_size", 2880), *routing, bias=True)
    window = config.optional("sliding_window", 128)
    bias = config.flag("attention_bias", True)
    sinks = shape.heads
    blocks = stack(
        lambda mask: shape.layer(shape.attention(mask, bias=bias, extra_params=sinks), experts),
        window_masks(config, window, (i % 2 == 0 for i in range(shape.depth))),
    )
    return language_model(config, shape.hidden, blocks, vocab=201088)


def llama4(config: Config) -> Model:
    shape = read_shape(config, depth=48, hidden=5120, heads=40, kv_heads=8, head_dim=128)
    width = config.size("intermediate_size", 8192)
    shared = mlp(shape.hidden, width, prefix="shared_expert.")
    routing = read_routing(config, "num_local_experts", 16, 1)
    experts = moe(shape.hidden, width, *routing, shared=shared)
    dense = mlp(shape.hidden, config.size("intermediate_size_mlp", 16384))
    step = config.size("interleave_moe_layer_step", 1)
    listed = config.items("moe_layers")
    sparse_layers = set(range(step - 1, shape.depth, step) if listed is None else listed)
    masks = _llama4_masks(config, shape.depth)
    bias = config.flag("attention_bias", False)

    def build(mask: str, is_sparse: bool) -> Block:
        return shape.layer(shape.attention(mask, bias=bias), experts if is_sparse else dense)

    blocks = stack(build, masks, (i in sparse_layers for i in range(shape.depth)))
    return language_model(config, shape.hidden, blocks, vocab=202048)


def _llama4_masks(config: Config, depth: int) -> list[str]:
    # Despite its name, `no_rope_layers` holds 1 for a layer that has RoPE, and those are chunked.
    interval = config.size("no_rope_layer_interval", 4)
    has_rope = config.items("no_rope_layers") or [(i + 1) % interval for i in range(depth)]
    if len(has_rope) < depth:
        raise config.error(f"no_rope_layers has {len(has_rope)} entries for {depth} layers")
    chunk = config.optional("attention_chunk_size", 8192)
    default = [CHUNKED if rope else FULL for rope in has_rope[:depth]]
    types = config.layer_types(default, (CHUNKED, FULL))
    return [f"pairs.chunk.{chunk}" if chunk and kind == CHUNKED else CAUSAL for kind in types]
