"""What a live transformers module says that its config does not."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from flopsight.core.model import Model
from flopsight.core.workload import Workload
from flopsight.pytorch.wrappers import pretrained

_SAME_ARITHMETIC = ("transformers.", "torch.", "accelerate.", "liger_kernel", "unsloth", "kernels")


def _flags(module: nn.Module) -> list[bool]:
    flags = (vars(part).get("gradient_checkpointing") for part in module.modules())
    return [bool(flag) for flag in flags if flag is not None]


def checkpoints_every_layer(module: nn.Module) -> bool:
    layers = [
        part
        for part in module.modules()
        if any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(part).__mro__)
    ]
    return bool(layers) and all(part.gradient_checkpointing for part in layers)


def _has_own_forward(module: nn.Module) -> bool:
    """Kernel libraries replace `forward` with the same arithmetic. A user may do anything."""
    for part in (pretrained(module) or module).modules():
        forward = getattr(part.forward, "__func__", part.forward)
        library = any(kind.__module__.startswith("transformers.") for kind in type(part).__mro__)
        if library and not (getattr(forward, "__module__", None) or "").startswith(
            _SAME_ARITHMETIC
        ):
            return True
    return False


def is_plain_call(arguments: Mapping[str, Any]) -> bool:
    """Whether a call leaves the model's masks and head as its config has them."""
    keep = arguments.get("logits_to_keep", 0)
    mask = arguments.get("attention_mask")
    return getattr(mask, "ndim", 2) <= 2 and isinstance(keep, int) and not keep


def is_as_read(module: nn.Module, model: Model, workload: Workload) -> bool:
    """Whether the config's count is this module's: nothing added, removed, frozen or wrapped."""
    if _has_own_forward(module):
        return False
    weights = list(module.parameters())
    if sum(weight.numel() for weight in weights) != model.params or model.gaps:
        return False
    if workload.phase != "train":
        return True
    checkpoints = any(_flags(module)) or any(
        type(part).__name__ == "CheckpointWrapper" for part in module.modules()
    )
    stated = workload.recompute != "none"
    return all(weight.requires_grad for weight in weights) and (stated or not checkpoints)
