"""Megatron-Core: its backward passes, its layout, its batches, and the model that it is set to."""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.imports import when_imported
from flopsight.core.model import Model
from flopsight.models.shapes import Latent, from_shapes
from flopsight.pytorch.frameworks.hidden_states import HiddenStates
from flopsight.pytorch.patching import After, Patches

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
# Settings of a `TransformerConfig` with which a model is no plain stack of attention and MLPs.
_UNDESCRIBED_SETTINGS = (
    "attention_output_gate",
    "experimental_attention_variant",
    "heterogeneous_block_specs",
    "is_hybrid_model",
    "linear_attention_type",
    "moe_latent_size",
    "mtp_num_layers",
    "window_attn_skip_freq",
)


class Place(NamedTuple):
    """The `degrees` of each kind of parallelism, and this rank's pipeline `stage`."""

    degrees: dict[str, int]
    stage: int


def on_backward(patches: Patches, before: Callable[[Any, Any], After]) -> None:
    """Megatron's schedules call autograd's C++ engine themselves, past torch's own function.

    `before` is given the arguments that torch's function would have had.
    """

    def begins(args: Any, kwargs: Any) -> After:
        output = args[0] if args else kwargs["output"]
        retains_graph = creates_graph = False
        return before(((output,), (), retains_graph, creates_graph), {})

    when_imported(
        _SCHEDULES, lambda schedules: patches.listen(schedules, "custom_backward", begins)
    )


def refuse_unmeasured_schedules(patches: Patches) -> None:
    """Stop the meter, and not the job, where its count would be wrong."""

    def refuse(setting: str, args: Any, kwargs: Any) -> After:
        raise InputError(f"Megatron's schedule for {setting} cannot be measured.")

    # This one runs each layer in pieces, and never calls the model.
    overlapped = partial(refuse, "overlap_moe_expert_parallel_comm")
    when_imported(
        "megatron.core.models.gpt.gpt_model",
        lambda gpt: patches.listen(gpt.GPTModel, "build_schedule_plan", overlapped),
    )
    # This one shares each sample among a different number of ranks.
    hybrid = partial(refuse, "hybrid_context_parallel")
    when_imported(
        _SCHEDULES,
        lambda schedules: patches.listen(
            schedules, "hybrid_context_parallel_forward_backward", hybrid
        ),
    )


def place(modules: Iterable[Any]) -> Place | None:
    """None unless the job has set up Megatron's process groups, or given `modules` their own."""
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None:
        return None
    try:
        if state.model_parallel_is_initialized():
            return _place_in_global_groups(state)
        model = next(filter(is_causal_model, modules), None)
        return None if model is None else _place_in_groups(model.pg_collection)
    except AttributeError as error:
        version = getattr(sys.modules["megatron.core"], "__version__", "of this version")
        raise InputError(
            f"the layout of Megatron-Core {version} is not understood: {error}."
        ) from error


def _place_in_global_groups(state: Any) -> Place:
    degrees = {
        "tp": state.get_tensor_model_parallel_world_size(),
        "pp": state.get_pipeline_model_parallel_world_size(),
        "cp": state.get_context_parallel_world_size(),
        "ep": state.get_expert_model_parallel_world_size(),
    }
    return Place(degrees, state.get_pipeline_model_parallel_rank())


def _place_in_groups(collection: Any) -> Place:
    """A `ProcessGroupCollection` lacks the groups that a job does not use."""
    groups = {kind: getattr(collection, kind, None) for kind in ("tp", "pp", "cp", "ep")}
    degrees = {kind: group.size() for kind, group in groups.items() if group is not None}
    return Place(degrees, collection.pp.rank())


def _megatron_classes(module: object) -> set[str]:
    return {
        kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("megatron.")
    }


def is_causal_model(module: object) -> bool:
    return not _megatron_classes(module).isdisjoint(("GPTModel", "MambaModel"))


def batch_arguments(module: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a causal model that decide its work, under the names that others use.

    Only `padding_mask` shows padding, and only `packed_seq_params` parts documents.
    """
    config = module.config
    hidden = arguments.get("decoder_input") if module.pre_process else module.decoder.input_tensor
    batch: dict[str, Any] = {}
    if hidden is None:
        main = batch["input_ids"] = arguments.get("input_ids")
    else:
        positions, rows, width = hidden.shape
        if config.sequence_parallel:
            positions *= config.tensor_model_parallel_size
        main = batch["inputs_embeds"] = HiddenStates((rows, positions, width))
    is_padding = arguments.get("padding_mask")
    if is_padding is not None and main is not None and is_padding.shape == main.shape[:2]:
        batch["is_padding"] = is_padding
    offsets = getattr(arguments.get("packed_seq_params"), "cu_seqlens_q", None)
    if offsets is not None:
        batch["cu_seqlens_q"] = offsets
        batch["context_slices"] = config.context_parallel_size
    return batch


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
        experts=experts,
        top_k=config.moe_router_topk if experts else None,
        expert_ffn=config.moe_ffn_hidden_size,
        shared_ffn=config.moe_shared_expert_intermediate_size,
        sparse=_layers_with_experts(config),
        positions=module.max_sequence_length if has_learned_positions else None,
        bias=config.add_bias_linear,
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


def recompute(module: Any) -> str:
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


def _layers_with_experts(config: Any) -> list[bool]:
    frequency = config.moe_layer_freq
    if isinstance(frequency, int):
        return [index % frequency == 0 for index in range(config.num_layers)]
    return [bool(has_experts) for has_experts in frequency]


def _latent_attention(config: Any) -> Latent:
    return Latent(
        q_rank=config.q_lora_rank,
        kv_rank=config.kv_lora_rank,
        plain_dim=config.qk_head_dim,
        rotary_dim=config.qk_pos_emb_head_dim,
        v_dim=config.v_head_dim,
    )
