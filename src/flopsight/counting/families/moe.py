"""Mixtures of experts. Each default is that of the family's config class in transformers."""

from flopsight.core.measures import CAUSAL
from flopsight.core.model import INPUT, Block, Model
from flopsight.counting.config import Config
from flopsight.counting.families.decoder import (
    FULL,
    Shape,
    language_model,
    shape,
    stack,
    window_masks,
)
from flopsight.counting.families.dense import qwen_window
from flopsight.counting.layers import Branch, latent_attention, linear, mlp, moe, window_mask


def routing(config: Config, key: str, experts: int, top_k: int | None) -> tuple[int, int]:
    """The number of experts, and how many of them a token visits."""
    experts, top_k = config.size(key, experts), config.size("num_experts_per_tok", top_k)
    if top_k > experts:
        raise config.error(f"num_experts_per_tok is {top_k}, but it has only {experts} experts")
    return experts, top_k


def mtp_depth(config: Config, default: int) -> int:
    config.rename(num_mtp_layers="num_nextn_predict_layers")
    depth = config.optional("num_nextn_predict_layers", default, least=0) or 0
    return depth and config.layers("num_nextn_predict_layers", depth)


def mixtral(config: Config) -> Model:
    config.rename(num_experts="num_local_experts")
    s = shape(config, 32, 4096, 32, 8)
    width = config.size("intermediate_size", 14336)
    block = s.layer(
        s.attention(window_mask(config.optional("sliding_window"))),
        moe(s.hidden, width, *routing(config, "num_local_experts", 8, 2)),
    )
    return language_model(config, s.hidden, [block] * s.depth, vocab=32000)


def qwen_mlps(
    config: Config, s: Shape, *, dense: int, width: int, shared: int, experts: int, top_k: int
) -> tuple[list[bool], dict[bool, Branch]]:
    """Which layers are sparse, and the MLP of each kind. The arguments are the defaults."""
    config.rename(num_local_experts="num_experts")
    step = config.size("decoder_sparse_step", 1)
    only_dense = set(config.items("mlp_only_layers") or ())
    has_experts = config.size("num_experts", experts, least=0) > 0
    sparse = [has_experts and i not in only_dense and (i + 1) % step == 0 for i in range(s.depth)]
    mlps = {False: mlp(s.hidden, config.size("intermediate_size", dense))}
    if any(sparse):
        always: Branch = []
        if shared:
            shared = config.size("shared_expert_intermediate_size", shared, least=0)
            always = mlp(s.hidden, shared, prefix="shared_expert.")
            always.append(linear("mlp", "shared_expert_gate", s.hidden, 1, False, INPUT))
        width = config.size("moe_intermediate_size", width)
        chosen = routing(config, "num_experts", experts, top_k)
        mlps[True] = moe(s.hidden, width, *chosen, shared=always)
    return sparse, mlps


def qwen2_moe(config: Config) -> Model:
    s = shape(config, 24, 2048, 16, 16)
    sparse, mlps = qwen_mlps(config, s, dense=5632, width=1408, shared=5632, experts=60, top_k=4)
    last = config.optional("max_window_layers", 28, least=0) or 0
    sliding = (i % 2 == 0 and i < last for i in range(s.depth))
    bias = config.flag("qkv_bias", True)
    blocks = stack(
        zip(window_masks(config, qwen_window(config), sliding), sparse, strict=True),
        lambda kind: s.layer(s.attention(kind[0], bias=bias, out_bias=False), mlps[kind[1]]),
    )
    return language_model(config, s.hidden, blocks, vocab=151936)


def qwen3_moe(config: Config) -> Model:
    s = shape(config, 24, 2048, 32, 4)
    sparse, mlps = qwen_mlps(config, s, dense=6144, width=768, shared=0, experts=128, top_k=8)
    attention = s.attention(
        window_mask(qwen_window(config)),
        bias=config.flag("attention_bias", False),
        vectors=2 * s.head_dim,
    )
    blocks = stack(sparse, lambda kind: s.layer(attention, mlps[kind]))
    return language_model(config, s.hidden, blocks, vocab=151936)


def _dense_then_sparse(
    config: Config,
    s: Shape,
    attention: Branch,
    *,
    dense: int,
    first: int,
    width: int,
    shared: int,
    experts: int,
    top_k: int | None,
    bias: bool = False,
) -> list[Block]:
    """DeepSeek's pattern: `first` dense layers, then experts beside `shared` ones."""
    config.rename(num_local_experts="n_routed_experts", num_experts="n_routed_experts")
    first = config.optional("first_k_dense_replace", first, least=0) or 0
    every = config.optional("moe_layer_freq") or 1

    def build(sparse: bool) -> Block:
        if not sparse:
            return s.layer(
                attention, mlp(s.hidden, config.size("intermediate_size", dense), bias=bias)
            )
        each = config.size("moe_intermediate_size", width)
        count = config.optional("n_shared_experts", shared, least=0) or 0
        always = mlp(s.hidden, each * count, bias=bias, prefix="shared_experts.")
        chosen = routing(config, "n_routed_experts", experts, top_k)
        return s.layer(attention, moe(s.hidden, each, *chosen, shared=always))

    return stack((i >= first and i % every == 0 for i in range(s.depth)), build)


def _mla(config: Config, s: Shape) -> Branch:
    return latent_attention(
        s.hidden,
        s.heads,
        q_rank=config.optional("q_lora_rank", 1536, least=0),
        kv_rank=config.size("kv_lora_rank", 512),
        plain_dim=config.size("qk_nope_head_dim", 128, least=0),
        rotary_dim=config.size("qk_rope_head_dim", 64, least=0),
        v_dim=config.size("v_head_dim", 128),
        bias=config.flag("attention_bias", False),
    )


def deepseek_v2(config: Config) -> Model:
    s = shape(config, 32, 4096, 32)
    blocks = _dense_then_sparse(
        config, s, _mla(config, s), dense=11008, first=0, width=1407, shared=2, experts=64,
        top_k=None, bias=config.flag("mlp_bias", False),
    )  # fmt: skip
    return language_model(config, s.hidden, blocks, vocab=102400)


def deepseek_v3(config: Config) -> Model:
    s = shape(config, 61, 7168, 128)
    blocks = _dense_then_sparse(
        config, s, _mla(config, s), dense=18432, first=3, width=2048, shared=1, experts=256, top_k=8
    )
    return language_model(config, s.hidden, blocks, vocab=129280, mtp_depth=mtp_depth(config, 1))


def glm4_moe(config: Config) -> Model:
    s = shape(config, 46, 4096, 96, 8)
    attention = s.attention(
        bias=config.flag("attention_bias", False),
        out_bias=False,
        vectors=2 * s.head_dim * config.flag("use_qk_norm", False),
    )
    blocks = _dense_then_sparse(
        config, s, attention, dense=10944, first=1, width=1408, shared=1, experts=128, top_k=8
    )
    return language_model(config, s.hidden, blocks, vocab=151552, mtp_depth=mtp_depth(config, 1))


def gpt_oss(config: Config) -> Model:
    config.rename(num_experts="num_local_experts")
    s = shape(config, 36, 2880, 64, 8, 64)
    chosen = routing(config, "num_local_experts", 128, 4)
    experts = moe(s.hidden, config.size("intermediate_size", 2880), *chosen, bias=True)
    window, bias = config.optional("sliding_window", 128), config.flag("attention_bias", True)
    blocks = stack(
        window_masks(config, window, (i % 2 == 0 for i in range(s.depth))),
        lambda mask: s.layer(s.attention(mask, bias=bias, vectors=s.heads), experts),
    )
    return language_model(config, s.hidden, blocks, vocab=201088)


def llama4(config: Config) -> Model:
    s = shape(config, 48, 5120, 40, 8, 128)
    width = config.size("intermediate_size", 8192)
    shared = mlp(s.hidden, width, prefix="shared_expert.")
    mlps = {
        True: moe(s.hidden, width, *routing(config, "num_local_experts", 16, 1), shared=shared),
        False: mlp(s.hidden, config.size("intermediate_size_mlp", 16384)),
    }
    step, listed = config.size("interleave_moe_layer_step", 1), config.items("moe_layers")
    sparse = set(range(step - 1, s.depth, step) if listed is None else listed)

    # Despite its name, `no_rope_layers` holds 1 for a layer that has RoPE, and those are chunked.
    interval = config.size("no_rope_layer_interval", 4)
    rope = config.items("no_rope_layers") or [(i + 1) % interval for i in range(s.depth)]
    if len(rope) < s.depth:
        raise config.error(f"no_rope_layers has {len(rope)} entries for {s.depth} layers")
    chunk, chunked = config.optional("attention_chunk_size", 8192), "chunked_attention"
    types = config.layer_types([chunked if r else FULL for r in rope[: s.depth]], (chunked, FULL))
    masks = [f"pairs.chunk.{chunk}" if chunk and kind == chunked else CAUSAL for kind in types]
    bias = config.flag("attention_bias", False)
    blocks = stack(
        ((mask, i in sparse) for i, mask in enumerate(masks)),
        lambda kind: s.layer(s.attention(kind[0], bias=bias), mlps[kind[1]]),
    )
    return language_model(config, s.hidden, blocks, vocab=202048)
