"""Megatron-Core: its backward passes, its layout and its batches."""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.import_hooks import when_imported
from flopsight.counting.megatron import is_causal_model
from flopsight.meter.frameworks.hidden_states import HiddenStates
from flopsight.meter.frameworks.versions import not_understood
from flopsight.pytorch.patching import AfterHook, Patches

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"


class RankPlace(NamedTuple):
    """The `degrees` of each kind of parallelism, and this rank's pipeline `stage`."""

    degrees: dict[str, int]
    stage: int


def on_backward(patches: Patches, before: Callable[[Any, Any], AfterHook]) -> None:
    """Megatron's schedules call autograd's C++ engine themselves, past torch's own function.

    `before` is given the arguments that torch's function would have had.
    """

    def begins(args: Any, kwargs: Any) -> AfterHook:
        output = args[0] if args else kwargs["output"]
        retains_graph = creates_graph = False
        return before(((output,), (), retains_graph, creates_graph), {})

    when_imported(
        _SCHEDULES, lambda schedules: patches.listen(schedules, "custom_backward", begins)
    )


def refuse_unmeasured_schedules(patches: Patches) -> None:
    """Stop the meter, and not the job, where its count would be wrong."""

    def refuse(setting: str, args: Any, kwargs: Any) -> AfterHook:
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


def place(modules: Iterable[Any]) -> RankPlace | None:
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
        raise not_understood("megatron.core", f"the layout ({error})") from error


def _place_in_global_groups(state: Any) -> RankPlace:
    degrees = {
        "tp": state.get_tensor_model_parallel_world_size(),
        "pp": state.get_pipeline_model_parallel_world_size(),
        "cp": state.get_context_parallel_world_size(),
        "ep": state.get_expert_model_parallel_world_size(),
    }
    return RankPlace(degrees, state.get_pipeline_model_parallel_rank())


def _place_in_groups(collection: Any) -> RankPlace:
    """A `ProcessGroupCollection` lacks the groups that a job does not use."""
    groups = {kind: getattr(collection, kind, None) for kind in ("tp", "pp", "cp", "ep")}
    degrees = {kind: group.size() for kind, group in groups.items() if group is not None}
    return RankPlace(degrees, collection.pp.rank())


def batch_arguments(module: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a causal model that decide its work, under the names that others use.

    Only `padding_mask` shows padding, and only `packed_seq_params` marks where documents end.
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
