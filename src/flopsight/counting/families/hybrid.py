"""State-space and hybrid decoders."""

from flopsight.core.model import Block, Model
from flopsight.counting import layers
from flopsight.counting.config import MAX_LAYERS, Config
from flopsight.counting.families.decoder import FULL, language_model, read_shape, stack
from flopsight.counting.families.moe import MoeDefaults, qwen_mlps, read_mtp_depth, read_routing
from flopsight.counting.layers import PLAIN_MLP, Branch, mlp, moe

LINEAR = "linear_attention"

# Nemotron-H has spelled its layer kinds as letters, then as words, then as other words.
_NEMOTRON_KINDS = {
    **dict.fromkeys(("M", "mamba", LINEAR), "mamba"),
    **dict.fromkeys(("*", "attention", FULL), "attention"),
    **dict.fromkeys(("E", "moe"), "moe"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
}


def mamba2(config: Config) -> Model:
    hidden, head_dim = config.size("hidden_size", 4096), config.size("head_dim", 64)
    inner = hidden * config.size("expand", 2)
    heads = config.optional("num_heads") or inner // head_dim
    if heads * head_dim != inner:
        raise config.error(f"{heads} heads of {head_dim} do not make expand x hidden_size, {inner}")
    mixer = layers.mamba2(
        hidden,
        heads=heads,
        head_dim=head_dim,
        state=config.size("state_size", 128),
        groups=config.size("n_groups", 8),
        kernel=config.size("conv_kernel", 4),
        bias=config.flag("use_bias", False),
        conv_bias=config.flag("use_conv_bias", True),
    )
    blocks = [layers.layer(mixer, norm_params=hidden)] * config.layers("num_hidden_layers", 64)
    return language_model(config, hidden, blocks, vocab=32768)


def _nemotron_kinds(config: Config, list_key: str, pattern_key: str, default: str) -> list[str]:
    """Each layer's kind, from a list of words or else from a pattern of letters."""
    kinds = config.items(list_key, str) or list(config.text(pattern_key, default))
    if len(kinds) > MAX_LAYERS:
        raise config.error(f"{pattern_key} is over the limit of {MAX_LAYERS:,} layers")
    if unknown := set(kinds).difference(_NEMOTRON_KINDS):
        raise config.error(f"it has a layer of the unknown kind {min(unknown)!r}")
    return [_NEMOTRON_KINDS[kind] for kind in kinds]


def nemotron_h(config: Config) -> Model:
    config.accept_aliases(
        attention_head_dim="head_dim",
        layer_types="layers_block_type",
        num_local_experts="n_routed_experts",
        mamba_n_groups="n_groups",
        mamba_d_conv="conv_kernel",
        mamba_conv_bias="use_conv_bias",
    )
    kinds = _nemotron_kinds(config, "layers_block_type", "hybrid_override_pattern", "ME*-")
    config.data["num_hidden_layers"] = len(kinds)
    shape = read_shape(config, depth=len(kinds), hidden=4096, heads=32, kv_heads=8, head_dim=128)
    bias = config.flag("mlp_bias", False)

    def branch(kind: str) -> Branch:
        if kind == "attention":
            return shape.attention()
        if kind == "mlp":
            return mlp(shape.hidden, config.size("intermediate_size", 21504), PLAIN_MLP, bias=bias)
        if kind == "moe":
            shared = config.size("moe_shared_expert_intermediate_size", 7688, least=0)
            return moe(
                shape.hidden,
                config.size("moe_intermediate_size", 7688),
                *read_routing(config, "n_routed_experts", 8, 2),
                shared=mlp(shape.hidden, shared, PLAIN_MLP, bias=bias, prefix="shared_experts."),
                gated=False,
                latent=config.optional("moe_latent_size"),
                latent_bias=bias,
            )
        return layers.mamba2(
            shape.hidden,
            heads=config.size("mamba_num_heads", 128),
            head_dim=config.size("mamba_head_dim", 64),
            state=config.size("ssm_state_size", 128),
            groups=config.size("n_groups", 8),
            kernel=config.size("conv_kernel", 4),
            bias=config.flag("use_bias", False),
            conv_bias=config.flag("use_conv_bias", True),
        )

    def build(kind: str) -> Block:
        return shape.layer(branch(kind), norms=1)

    mtp_depth = read_mtp_depth(config, 0)
    mtp = _nemotron_kinds(config, "mtp_layers_block_type", "mtp_hybrid_override_pattern", "*E")
    return language_model(
        config,
        shape.hidden,
        stack(build, kinds),
        vocab=131072,
        mtp=stack(build, mtp) if mtp_depth else None,
        mtp_depth=mtp_depth,
    )


def qwen3_next(config: Config) -> Model:
    shape = read_shape(config, depth=48, hidden=2048, heads=16, kv_heads=2, head_dim=256)
    defaults = MoeDefaults(dense_width=5632, expert_width=512, experts=512, top_k=10)
    sparse, mlps = qwen_mlps(config, shape, defaults, shared_width=512)
    interval = config.size("full_attention_interval", 4)
    default_kinds = [LINEAR if (i + 1) % interval else FULL for i in range(shape.depth)]
    mixers = {
        FULL: shape.attention(
            bias=config.flag("attention_bias", False), extra_params=2 * shape.head_dim, gated=True
        ),
        LINEAR: layers.gated_delta_net(
            shape.hidden,
            key_heads=config.size("linear_num_key_heads", 16),
            value_heads=config.size("linear_num_value_heads", 32),
            key_dim=config.size("linear_key_head_dim", 128),
            value_dim=config.size("linear_value_head_dim", 128),
            kernel=config.size("linear_conv_kernel_dim", 4),
        ),
    }
    kinds = config.layer_types(default_kinds, (LINEAR, FULL))
    blocks = stack(
        lambda kind, is_sparse: shape.layer(mixers[kind], mlps[is_sparse]), kinds, sparse
    )
    mtp_depth = read_mtp_depth(config, 0)
    return language_model(config, shape.hidden, blocks, vocab=151936, mtp_depth=mtp_depth)
