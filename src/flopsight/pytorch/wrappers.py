"""Seeing through the modules that frameworks wrap a model in."""

from functools import lru_cache
from inspect import signature
from typing import Any

from torch import nn

# By class name, the attribute in which each wrapper holds its model.
_WRAPPED_IN = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "_FabricModule": "_forward_module",
    # Megatron's.
    "_BaseDataParallel": "module",
    "Float16Module": "module",
    "MegatronFSDP": "module",
}


@lru_cache(maxsize=64)
def _wrapped_attribute(kind: type) -> str | None:
    return next(filter(None, (_WRAPPED_IN.get(base.__name__) for base in kind.__mro__)), None)


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """The module directly inside a wrapper, or None if this is no wrapper."""
    kind: type = type(module)
    name = _wrapped_attribute(kind)
    return module._modules.get(name) if name else None


def unwrap(module: nn.Module) -> nn.Module:
    while (wrapped := wrapped_module(module)) is not None:
        module = wrapped
    return module


def frozen_but_differentiated(module: nn.Module) -> list[nn.Module]:
    """Layers whose frozen weight FSDP 1 has put in one flat parameter with trainable ones.

    Autograd computes the gradient of all of that parameter, and FSDP drops the frozen part.
    """
    layers = []
    for part in module.modules():
        flat: Any = getattr(vars(part).get("_handle"), "flat_param", None)
        if flat is not None and flat.requires_grad and flat._params:
            weights = (*flat._params, *flat._shared_params)
            holders = (*flat._param_infos, *flat._shared_param_infos)
            for weight, (name, layer, *_) in zip(weights, holders, strict=True):
                if name == "weight" and not weight.requires_grad:
                    layers.append(layer)
    return layers


def has_base_class(module: object, name: str) -> bool:
    """`isinstance` by the class's name, so that its package need not be imported."""
    return any(kind.__name__ == name for kind in type(module).__mro__)


def find_transformers_model(module: nn.Module) -> nn.Module | None:
    """The transformers model that is all of `module`, but for wrappers and adapters."""
    module = unwrap(module)
    if has_base_class(module, "PeftModel"):
        module = unwrap(module.get_base_model())  # type: ignore[operator]
    return module if has_base_class(module, "PreTrainedModel") else None


def class_name(module: nn.Module) -> str:
    """The name of the user's class, which FSDP 2 subclasses and TorchScript replaces."""
    names = [kind.__name__ for kind in type(module).__mro__]
    name = names[0].removeprefix("FSDP") if "FSDPModule" in names else names[0]
    return str(getattr(module, "original_name", name)) if "ScriptModule" in names else name


def argument_names(module: nn.Module) -> list[str]:
    """The names of the arguments that `forward` takes by position."""
    try:
        parameters = signature(
            type(find_transformers_model(module) or unwrap(module)).forward
        ).parameters
    except (AttributeError, TypeError, ValueError):
        return []  # TorchScript has its own kind of `forward`.
    return [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD][1:]


def is_redirected(module: nn.Module) -> bool:
    """Whether `forward` is a whole `training_step`, as Lightning makes it under DDP."""
    forward = vars(unwrap(module)).get("forward")
    return forward is not None and getattr(forward, "__name__", "") == "wrapped_forward"
