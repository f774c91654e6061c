"""--lora-rank and --frozen-layers, applied to the copy of a model that is about to be traced."""

import re
from typing import Any

import torch
from torch import nn

from flopsight.core.errors import InputError
from flopsight.core.workload import ALL_LINEAR, Workload
from flopsight.counting.tracer import towers

_DEPTH = re.compile(r"(?<![^.])(\d+)\.")


def apply(module: nn.Module, workload: Workload) -> None:
    if workload.mtp:
        raise InputError("a traced model runs as transformers builds it. Leave out --mtp.")
    frozen: set[str] = set()
    if workload.lora_rank or workload.frozen_layers:
        frozen = _tower_weights(module)
    text_weights = [name for name, _ in module.named_parameters() if name not in frozen]
    frozen |= _frozen(text_weights, workload.frozen_layers)
    for name, weight in module.named_parameters():
        if workload.lora_rank or name in frozen:
            weight.requires_grad_(False)
    if not workload.lora_rank:
        return
    linear = {
        name: part
        for name, part in module.named_modules()
        if (isinstance(part, nn.Linear) or type(part).__name__ == "Conv1D") and _DEPTH.search(name)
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
            _adapt(part, workload.lora_rank)


def _matches(name: str, target: str) -> bool:
    return target == ALL_LINEAR or f".{name}".endswith(f".{target}")


def _tower_weights(module: nn.Module) -> set[str]:
    """Both options are about the text model. Its towers and their projectors are frozen."""
    text_paths = towers.text_model_paths(module)
    if not text_paths:
        return set()
    return {name for name, _ in module.named_parameters() if not towers.is_within(name, text_paths)}


def _frozen(names: list[str], layers: int) -> set[str]:
    """What comes before the first layer that trains, in the order that parameters are listed."""
    seen = set()
    for index, name in enumerate(names if layers else ()):
        depth = _DEPTH.search(name)
        if depth:
            seen.add(name[: depth.end()])
        if len(seen) > layers or (len(seen) == layers and not depth):
            return set(names[:index])
    if len(seen) < layers:
        raise InputError(f"--frozen-layers is {layers}, but the model has {len(seen)}.")
    return set(names if layers else ())


def _adapt(layer: Any, rank: int) -> None:
    shape = layer.weight.shape
    outputs, inputs = shape if isinstance(layer, nn.Linear) else reversed(shape)
    layer.lora_A = nn.Parameter(layer.weight.new_zeros(inputs, rank))
    layer.lora_B = nn.Parameter(layer.weight.new_zeros(rank, outputs))

    def add(layer: Any, args: tuple[torch.Tensor, ...], out: Any) -> Any:
        return out + args[0] @ layer.lora_A @ layer.lora_B if torch.is_tensor(out) else out

    layer.register_forward_hook(add)
