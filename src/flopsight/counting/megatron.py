"""A Megatron-Core model as its `TransformerConfig` describes it."""

from typing import Any

from flopsight.core.literals import Recompute
from flopsight.core.model import Model
from flopsight.counting.shapes import LatentAttentionSizes, from_shapes

# Settings of a `TransformerConfig` with which a model is no plain stack of attention and MLPs.
_UNDESCRIBED_SETTINGS = (
    "attention_output_gate",
    "experimental_attention_variant",
    "heterogeneous_block_specs",
    "is_hybrid_model",
    "linear_attention_type",
    "moe_latent_size",
    "mtp_num_layers",
)


def _megatron_classes(module: object) -> set[str]:
    return {
        kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("megatron.")
    }


def is_causal_model(module: object) -> bool:
    return not _megatron_classes(module).isdisjoint(("GPTModel", "MambaModel"))


def described_model(module: Any) -> Model | None:
    """The whole model of which `module` is this rank's part, if its config describes all of it."""
    if "GPTModel" not in _megatron_classes(module) or not _follows_its_config(module):
        return None
    config = module.config
    has_learned_positions = module.position_embedding_type == "learned_absolute"
    experts = config.num_moe_experts or None
    return from_shapes(
        depth=config.num_layers,
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_query_groups,
        head_dim=config.kv_channels,
        ffn=config.ffn_hidden_size,
        vocab=module.vocab_size,
        gated=config.gated_linear_unit,
        tied=module.share_embeddings_and_output_weights,
        window=_window(config),
        sliding=_layers_with_a_window(config),
        experts=experts,
        top_k=config.moe_router_topk if experts else None,
        expert_ffn=config.moe_ffn_hidden_size,
        shared_ffn=config.moe_shared_expert_intermediate_size,
        shared_gate=getattr(config, "moe_shared_expert_gate", False),
        sparse=_layers_with_experts(config),
        positions=module.max_sequence_length if has_learned_positions else None,
        bias=config.add_bias_linear,
        norm_bias=config.normalization == "LayerNorm",
        latent=_latent_attention(config) if config.multi_latent_attention else None,
    )


def _follows_its_config(module: Any) -> bool:
    config = module.config
    if any(getattr(config, setting, None) for setting in _UNDESCRIBED_SETTINGS):
        return False
    # A critic or a reward model has another head in place of the vocabulary's.
    if module.post_process and getattr(module.output_layer, "output_size", 0) != module.vocab_size:
        return False
    if config.window_size is None:
        return True
    # Attention of a model's own, such as Gemma's, may have the window on some layers only.
    kernels = [part for name, part in module.named_modules() if name.endswith(".core_attention")]
    is_standard = all(type(kernel).__module__.startswith("megatron.core.") for kernel in kernels)
    return is_standard and isinstance(config.window_size, tuple | list)


def recompute(module: Any) -> Recompute:
    """What the config has every layer recompute. Recompute of some layers is left out."""
    config = module.config
    if config.recompute_granularity == "selective":
        parts = getattr(config, "recompute_modules", None) or ["core_attn"]
        return "selective" if "core_attn" in parts else "none"
    if config.recompute_granularity != "full":
        return "none"
    layers = len(module.decoder.layers)
    if config.recompute_method == "block" and config.recompute_num_layers < layers:
        return "none"
    return "full"


def _window(config: Any) -> int | None:
    """Megatron counts the keys before a query, and has -1 for no limit."""
    if config.window_size is None or config.window_size[0] < 0:
        return None
    return int(config.window_size[0]) + 1


def _layers_with_a_window(config: Any) -> list[bool] | None:
    """A number n gives every nth layer full attention. A list has 1 for a layer with the window."""
    frequency = getattr(config, "window_attn_skip_freq", None)
    if frequency is None:
        return None
    if isinstance(frequency, int):
        return [(index + 1) % frequency != 0 for index in range(config.num_layers)]
    return [bool(has_window) for has_window in frequency]


def _layers_with_experts(config: Any) -> list[bool]:
    frequency = config.moe_layer_freq
    if isinstance(frequency, int):
        return [index % frequency == 0 for index in range(config.num_layers)]
    return [bool(has_experts) for has_experts in frequency]


def _latent_attention(config: Any) -> LatentAttentionSizes:
    return LatentAttentionSizes(
        q_rank=config.q_lora_rank,
        kv_rank=config.kv_lora_rank,
        plain_dim=config.qk_head_dim,
        rotary_dim=config.qk_pos_emb_head_dim,
        v_dim=config.v_head_dim,
    )
