"""State-space and hybrid decoders."""

from flopsight.core.model import Block, Model
from flopsight.counting import layers
from flopsight.counting.config import MAX_LAYERS, Config
from flopsight.counting.families.decoder import FULL, language_model, shape, stack
from flopsight.counting.families.moe import mtp_depth, qwen_mlps, routing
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
    blocks = [layers.layer(mixer, norms=hidden)] * config.layers("num_hidden_layers", 64)
    return language_model(config, hidden, blocks, vocab=32768)


def _nemotron_kinds(config: Config, words: str, letters: str, default: str) -> list[str]:
    spelled = config.items(words, str) or list(config.text(letters, default))
    if len(spelled) > MAX_LAYERS:
        raise config.error(f"{letters} is over the limit of {MAX_LAYERS:,} layers")
    if unknown := set(spelled).difference(_NEMOTRON_KINDS):
        raise config.error(f"it has a layer of the unknown kind {min(unknown)!r}")
    return [_NEMOTRON_KINDS[kind] for kind in spelled]


def nemotron_h(config: Config) -> Model:
    config.rename(
        attention_head_dim="head_dim",
        layer_types="layers_block_type",
        num_local_experts="n_routed_experts",
        mamba_n_groups="n_groups",
        mamba_d_conv="conv_kernel",
        mamba_conv_bias="use_conv_bias",
    )
    kinds = _nemotron_kinds(config, "layers_block_type", "hybrid_override_pattern", "ME*-")
    config.data["num_hidden_layers"] = len(kinds)
    s = shape(config, len(kinds), 4096, 32, 8, 128)
    bias = config.flag("mlp_bias", False)

    def branch(kind: str) -> Branch:
        if kind == "attention":
            return s.attention()
        if kind == "mlp":
            return mlp(s.hidden, config.size("intermediate_size", 21504), PLAIN_MLP, bias=bias)
        if kind == "moe":
            shared = config.size("moe_shared_expert_intermediate_size", 7688, least=0)
            return moe(
                s.hidden,
                config.size("moe_intermediate_size", 7688),
                *routing(config, "n_routed_experts", 8, 2),
                shared=mlp(s.hidden, shared, PLAIN_MLP, bias=bias, prefix="shared_experts."),
                gated=False,
                latent=config.optional("moe_latent_size"),
                latent_bias=bias,
            )
        return layers.mamba2(
            s.hidden,
            heads=config.size("mamba_num_heads", 128),
            head_dim=config.size("mamba_head_dim", 64),
            state=config.size("ssm_state_size", 128),
            groups=config.size("n_groups", 8),
            kernel=config.size("conv_kernel", 4),
            bias=config.flag("use_bias", False),
            conv_bias=config.flag("use_conv_bias", True),
        )

    def build(kind: str) -> Block:
        return s.layer(branch(kind), norms=1)

    depth = mtp_depth(config, 0)
    extra = _nemotron_kinds(config, "mtp_layers_block_type", "mtp_hybrid_override_pattern", "*E")
    return language_model(
        config,
        s.hidden,
        stack(kinds, build),
        vocab=131072,
        mtp=stack(extra, build) if depth else None,
        mtp_depth=depth,
    )


def qwen3_next(config: Config) -> Model:
    s = shape(config, 48, 2048, 16, 2, 256)
    sparse, mlps = qwen_mlps(config, s, dense=5632, width=512, shared=512, experts=512, top_k=10)
    interval = config.size("full_attention_interval", 4)
    usual = [LINEAR if (i + 1) % interval else FULL for i in range(s.depth)]
    mixers = {
        FULL: s.attention(
            bias=config.flag("attention_bias", False), vectors=2 * s.head_dim, gated=True
        ),
        LINEAR: layers.gated_delta_net(
            s.hidden,
            key_heads=config.size("linear_num_key_heads", 16),
            value_heads=config.size("linear_num_value_heads", 32),
            key_dim=config.size("linear_key_head_dim", 128),
            value_dim=config.size("linear_value_head_dim", 128),
            kernel=config.size("linear_conv_kernel_dim", 4),
        ),
    }
    blocks = stack(
        zip(config.layer_types(usual, (LINEAR, FULL)), sparse, strict=True),
        lambda kind: s.layer(mixers[kind[0]], mlps[kind[1]]),
    )
    return language_model(config, s.hidden, blocks, vocab=151936, mtp_depth=mtp_depth(config, 0))
