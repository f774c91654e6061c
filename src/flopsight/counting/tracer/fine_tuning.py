"""--lora-rank and --frozen-layers, applied to the copy of a model that is about to be traced."""

import re
from typing import Any

import torch
from torch import nn

from flopsight.core.errors import InputError
from flopsight.core.workload import ALL_LINEAR, Workload
from flopsight.counting.tracer import towers

# A numeric part of a path, as in `layers.12.`, marks a repeated layer.
_LAYER_PREFIX = re.compile(r"(?<![^.])(\d+)\.")


def freeze_and_adapt(module: nn.Module, workload: Workload) -> None:
    """Apply LoRA and frozen layers to the text model. With either, towers are frozen too."""
    if workload.mtp:
        raise InputError("a traced model runs as transformers builds it. Leave out --mtp.")
    if not (workload.lora_rank or workload.frozen_layers):
        return
    names = [name for name, _ in module.named_parameters()]
    text_paths = towers.text_model_paths(module)
    text_names = [name for name in names if not text_paths or towers.is_within(name, text_paths)]
    frozen = set(names).difference(text_names)
    if workload.frozen_layers:
        frozen.update(_through_first_layers(text_names, workload.frozen_layers))
    for name, weight in module.named_parameters():
        if workload.lora_rank or name in frozen:
            weight.requires_grad_(False)
    if workload.lora_rank:
        _add_adapters(module, workload, frozen)


def _add_adapters(module: nn.Module, workload: Workload, frozen: set[str]) -> None:
    linear = {
        name: part
        for name, part in module.named_modules()
        if isinstance(part, nn.Linear) or type(part).__name__ == "Conv1D"
        if _LAYER_PREFIX.search(name)
    }
    for target in workload.lora_targets:
        if not any(_matches(name, target) for name in linear):
            names = dict.fromkeys(name.rpartition(".")[2] for name in linear)
            raise InputError(
                f"the model has no linear layer {target!r} to adapt. Choose --lora-targets from "
                f"{', '.join(names)}, or {ALL_LINEAR}."
            )
    for name, part in linear.items():
        if f"{name}.weight" not in frozen and any(_matches(name, t) for t in workload.lora_targets):
            _add_adapter(part, workload.lora_rank)


def _matches(name: str, target: str) -> bool:
    return target == ALL_LINEAR or f".{name}".endswith(f".{target}")


def _through_first_layers(names: list[str], layers: int) -> list[str]:
    """The parameters of the first `layers` layers, and all before them, such as embeddings."""
    seen_layers = set()
    for index, name in enumerate(names):
        prefix = _LAYER_PREFIX.search(name)
        if prefix:
            seen_layers.add(name[: prefix.end()])
        if len(seen_layers) > layers or (len(seen_layers) == layers and not prefix):
            return names[:index]
    if len(seen_layers) < layers:
        raise InputError(f"--frozen-layers is {layers}, but the model has {len(seen_layers)}.")
    return names


def _add_adapter(layer: Any, rank: int) -> None:
    # transformers' Conv1D is a linear layer that stores its weight transposed.
    shape = layer.weight.shape
    outputs, inputs = shape if isinstance(layer, nn.Linear) else reversed(shape)
    layer.lora_A = nn.Parameter(layer.weight.new_zeros(inputs, rank))
    layer.lora_B = nn.Parameter(layer.weight.new_zeros(rank, outputs))

    def add(layer: Any, args: tuple[torch.Tensor, ...], out: Any) -> Any:
        return out + args[0] @ layer.lora_A @ layer.lora_B if torch.is_tensor(out) else out

    layer.register_forward_hook(add)
