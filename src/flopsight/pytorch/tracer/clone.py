"""A copy of a live module to trace, so that nothing of the user's is run, hooked or changed."""

import copy
from collections import OrderedDict
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from flopsight.pytorch.tracer.graph import META, Graph
from flopsight.pytorch.wrappers import inner

# Their layers compute a plain linear map, by kernels or from packed weights that hide it.
_QUANTISING = ("bitsandbytes", "torchao")
_CHECKPOINTS_BY = "_gradient_checkpointing_func"


def prefer_visible_kernels(config: Any, meta: bool) -> None:
    """Have a transformers model use operators that pass the dispatcher."""
    if getattr(config, "_attn_implementation", "eager") not in ("eager", "sdpa", None):
        config._attn_implementation_internal = "eager"
    if meta and hasattr(config, "_experts_implementation_internal"):
        config._experts_implementation_internal = "batched_mm"
    for part in vars(config).values():
        if _is_config(part):
            prefer_visible_kernels(part, meta)


def _is_config(value: object) -> bool:
    return hasattr(type(value), "model_type") and hasattr(type(value), "to_dict")


class Cloner:
    """Shards become whole, and hooks, wrappers and compiled code are left behind.

    On a real device the parameters share their memory with the user's, and buffers are copied.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._made: dict[int, Any] = {}
        self._originals: list[Any] = []
        self._switches_checkpoints = False

    def __call__(self, value: Any) -> Any:
        if id(value) in self._made:
            return self._made[id(value)]
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, torch.Tensor):
            return self._keep(value, self._tensor(value))
        if _is_config(value):
            config = self._keep(value, copy.deepcopy(value))
            prefer_visible_kernels(config, self._graph.meta)
            return config
        if type(value) in (list, tuple, set):
            return type(value)(map(self, value))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, self(item)) for key, item in value.items())
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, self(value.__self__))
        if isinstance(value, partial):
            keywords = self(value.keywords)
            keywords |= {"use_reentrant": False} if value.func is checkpoint else {}
            return partial(self(value.func), *self(value.args), **keywords)
        if hasattr(value, "_torchdynamo_orig_callable") and hasattr(value, "__wrapped__"):
            return self(value.__wrapped__)
        return META if isinstance(value, torch.device) and self._graph.meta else value

    def _keep(self, original: Any, made: Any) -> Any:
        self._originals.append(original)
        self._made[id(original)] = made
        return made

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, nn.Parameter):
            data = torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
            return nn.Parameter(data if self._graph.meta else tensor.detach(), tensor.requires_grad)
        return self._graph.twin(tensor.detach()) if self._graph.meta else tensor.detach().clone()

    def _module(self, module: nn.Module) -> nn.Module:
        if not self._made:
            parts = module.modules()
            self._switches_checkpoints = any(_CHECKPOINTS_BY in vars(part) for part in parts)
        if (wrapped := inner(module)) is not None:
            return self._keep(module, self(wrapped))  # type: ignore[no-any-return]
        if isinstance(module, nn.Linear) and type(module).__module__.startswith(_QUANTISING):
            plain = nn.Linear(
                module.in_features, module.out_features, module.bias is not None, META
            )
            return self._keep(module, plain.requires_grad_(module.weight.requires_grad))  # type: ignore[no-any-return]

        made: nn.Module = self._keep(module, object.__new__(type(module)))
        state = dict(vars(module))
        state.pop("_compiled_call_impl", None)
        # accelerate wraps `forward` on the instance, in closures over the original module.
        if "_hf_hook" in state or "_original_forward" in state:
            state.pop("forward", None)
        for name, hooks in state.items():
            if "_hooks" in name and isinstance(hooks, dict):
                state[name] = OrderedDict(item for item in hooks.items() if self._computes(item[1]))
        vars(made).update({name: self(value) for name, value in state.items()})
        return made

    def _computes(self, hook: object) -> bool:
        """Hooks that are part of the model: weight norm and pruning.

        A reentrant checkpoint under LoRA needs one that asks for the embedding's gradient. That
        gradient is no work that the model needs, so the copy does without both where it can.
        """
        if "make_inputs_require_grad" in getattr(hook, "__name__", ""):
            return not self._switches_checkpoints
        return (getattr(hook, "__module__", None) or "").startswith("torch.nn.utils")
