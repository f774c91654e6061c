"""Which framework trains a model, and how it shards it, in the planner's terms."""

import sys
from typing import Any


def framework_of(module: Any) -> str:
    """By the packages of the model's own classes, since a job may import unused ones."""
    packages = {type(part).__module__.partition(".")[0] for part in module.modules()}
    if "megatron" in packages:
        return "megatron-lm"
    if "torchtitan" in packages:
        return "torchtitan"
    if "deepspeed" in packages or any(hasattr(weight, "ds_id") for weight in module.parameters()):
        return "deepspeed"
    return "transformers" if "transformers" in packages else "pytorch"


def zero_stage_of(module: Any) -> int | None:
    """3 if the weights are sharded, 0 under DDP, and otherwise not known."""
    classes = {kind.__name__ for part in module.modules() for kind in type(part).__mro__}
    if classes & {"FSDPModule", "FullyShardedDataParallel"}:
        return 3
    if any(hasattr(weight, "ds_id") for weight in module.parameters()):
        return 3
    if "DeepSpeedEngine" in classes and hasattr(type(module), "zero_optimization_stage"):
        return int(module.zero_optimization_stage())
    ddp = getattr(sys.modules.get("torch.nn.parallel"), "DistributedDataParallel", ())
    return 0 if isinstance(module, ddp) else None
