"""Seeing through the modules that frameworks wrap a model in."""

from functools import lru_cache

from torch import nn

_WRAPPED_IN = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "_FabricModule": "_forward_module",
}


@lru_cache(maxsize=64)
def _holds_in(kind: type) -> str | None:
    return next(filter(None, (_WRAPPED_IN.get(base.__name__) for base in kind.__mro__)), None)


def inner(module: nn.Module) -> nn.Module | None:
    kind: type = type(module)
    name = _holds_in(kind)
    return module._modules.get(name) if name else None


def unwrap(module: nn.Module) -> nn.Module:
    while (wrapped := inner(module)) is not None:
        module = wrapped
    return module


def pretrained(module: nn.Module) -> nn.Module | None:
    """The transformers model that is all of `module`, but for wrappers and adapters."""
    module = unwrap(module)
    if any(kind.__name__ == "PeftModel" for kind in type(module).__mro__):
        module = unwrap(module.get_base_model())  # type: ignore[operator]
    is_one = any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
    return module if is_one else None


def class_name(module: nn.Module) -> str:
    """Sharding makes a subclass, and TorchScript a class of its own."""
    names = [kind.__name__ for kind in type(module).__mro__]
    own = names[0].removeprefix("FSDP") if "FSDPModule" in names else names[0]
    return str(getattr(module, "original_name", own))


def is_redirected(module: nn.Module) -> bool:
    """Lightning runs a whole `training_step` as the `forward` of a module that DDP wraps."""
    forward = vars(unwrap(module)).get("forward")
    return forward is not None and getattr(forward, "__name__", "") == "wrapped_forward"
