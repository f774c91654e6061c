"""A copy of a live module to trace, so that nothing of the user's is run, hooked or changed."""

import copy
from collections import OrderedDict
from functools import partial, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from flopsight.counting.tracer.graph import META, Graph
from flopsight.pytorch.wrappers import inner

# Their layers compute a plain linear map, by kernels or from packed weights that hide it.
_QUANTISING = ("bitsandbytes", "torchao")
# transformers gathers hidden states and router logits by hooks, and the model computes on them.
_MODEL_HOOKS = ("torch.nn.utils", "transformers.utils.output_capturing")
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


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None  # The variable is not bound yet.


class Cloner:
    """Shards become whole, and hooks, wrappers and compiled code are left behind.

    On a real device the parameters share their memory with the user's, and buffers are copied.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._made: dict[int, Any] = {}
        self._originals: list[Any] = []
        self._part_ids: set[int] = set()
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
            return MethodType(self(value.__func__), self(value.__self__))
        if isinstance(value, partial):
            keywords = self(value.keywords)
            keywords |= {"use_reentrant": False} if value.func is checkpoint else {}
            return partial(self(value.func), *self(value.args), **keywords)
        if hasattr(value, "_torchdynamo_orig_callable") and hasattr(value, "__wrapped__"):
            return self(value.__wrapped__)
        if isinstance(value, FunctionType) and self._refers_to_model(value, set()):
            return self._function(value)
        return META if isinstance(value, torch.device) and self._graph.meta else value

    def _keep(self, original: Any, made: Any) -> Any:
        self._originals.append(original)
        self._made[id(original)] = made
        return made

    def _refers_to_model(self, value: Any, seen: set[int]) -> bool:
        """Whether `value` is a module or weight of the model, or a callable that holds one."""
        if id(value) in self._part_ids:
            return True
        if id(value) in seen:
            return False
        seen.add(id(value))
        held: list[Any] = []
        if isinstance(value, MethodType):
            held = [value.__self__] if isinstance(value.__self__, nn.Module) else []
        elif isinstance(value, partial):
            held = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, FunctionType):
            held = [*map(_contents, value.__closure__ or ()), *(value.__defaults__ or ())]
        return any(self._refers_to_model(item, seen) for item in held)

    def _function(self, function: FunctionType) -> FunctionType:
        """A patched `forward` often closes over the one it replaced, which would run the user's
        module. In this copy of the function, the variables that hold the model hold its clone."""
        cells = function.__closure__ or ()
        closure = tuple(
            CellType() if self._refers_to_model(_contents(cell), set()) else cell for cell in cells
        )
        made = FunctionType(function.__code__, function.__globals__, closure=closure)
        self._keep(function, update_wrapper(made, function))
        del made.__dict__["__wrapped__"]
        vars(made).update(vars(function))
        made.__kwdefaults__ = function.__kwdefaults__
        made.__defaults__ = tuple(
            self(default) if self._refers_to_model(default, set()) else default
            for default in function.__defaults__ or ()
        )
        for cell, own in zip(cells, closure, strict=True):
            if own is not cell:
                own.cell_contents = self(cell.cell_contents)
        return made

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, nn.Parameter):
            data = torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
            return nn.Parameter(data if self._graph.meta else tensor.detach(), tensor.requires_grad)
        return self._graph.twin(tensor.detach()) if self._graph.meta else tensor.detach().clone()

    def _module(self, module: nn.Module) -> nn.Module:
        if not self._made:
            parts = list(module.modules())
            self._part_ids = {id(part) for part in (*parts, *module.parameters())}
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
        """Hooks that are part of the model: weight norm, pruning and transformers' outputs.

        A reentrant checkpoint under LoRA needs one that asks for the embedding's gradient. That
        gradient is no work that the model needs, so the copy does without both where it can.
        """
        if "make_inputs_require_grad" in getattr(hook, "__name__", ""):
            return not self._switches_checkpoints
        return (getattr(hook, "__module__", None) or "").startswith(_MODEL_HOOKS)
