"""What a live transformers module says that its config does not."""

from torch import nn

from flopsight.core.model import Model
from flopsight.core.workload import Workload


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


def is_as_read(module: nn.Module, model: Model, workload: Workload) -> bool:
    """Whether the config's count is this module's: nothing added, removed, frozen or wrapped."""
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
