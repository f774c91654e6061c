"""Which framework trains a model, and how it shards it, in the planner's terms."""

import sys
from typing import Any

_ZERO_STAGE_OF_FSDP_STRATEGY = {"NO_SHARD": 0, "SHARD_GRAD_OP": 2, "_HYBRID_SHARD_ZERO2": 2}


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
    """The ZeRO stage of DeepSpeed, FSDP or DDP, under any other wrappers. None if none is used."""
    if any(hasattr(weight, "ds_id") for weight in module.parameters()):
        return 3
    ddp = getattr(sys.modules.get("torch.nn.parallel"), "DistributedDataParallel", ())
    for part in module.modules():
        classes = {kind.__name__ for kind in type(part).__mro__}
        if "FSDPModule" in classes:
            return 3
        if "FullyShardedDataParallel" in classes:
            strategy = getattr(vars(part).get("sharding_strategy"), "name", "")
            return _ZERO_STAGE_OF_FSDP_STRATEGY.get(strategy, 3)
        if "DeepSpeedEngine" in classes and hasattr(type(part), "zero_optimization_stage"):
            return int(part.zero_optimization_stage())
        if isinstance(part, ddp):
            return 0
    return None
