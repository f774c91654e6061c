"""A copy of a live module to trace, so that nothing of the user's is run, hooked or changed."""

import copy
from collections import OrderedDict
from functools import partial, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from flopsight.counting.tracer.build import is_config, prefer_visible_kernels
from flopsight.counting.tracer.graph import META, TraceGraph
from flopsight.pytorch.wrappers import unwrap, wrapped_module

# Their layers compute a plain linear map, by kernels or from packed weights that hide it.
_QUANTISING_PACKAGES = ("bitsandbytes", "torchao")
# transformers gathers hidden states and router logits by hooks, and the model computes on them.
_HOMES_OF_MODEL_HOOKS = ("torch.nn.utils", "transformers.utils.output_capturing")


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None  # The variable is not bound yet.


class ModuleCloner:
    """Copies a model. Shards become whole, and hooks, wrappers and compiled code are left behind.

    On a real device the parameters share their memory with the user's, and buffers are copied.
    """

    def __init__(self, graph: TraceGraph, model: nn.Module) -> None:
        self._graph = graph
        self._clones: dict[int, Any] = {}
        self._originals: list[Any] = []  # Kept alive, so that no other object takes their ids
        model = unwrap(model)
        modules = list(model.modules())
        self._model_ids = {id(part) for part in (*modules, *model.parameters())}
        self._can_drop_reentrancy = any("_gradient_checkpointing_func" in vars(m) for m in modules)

    def clone(self, value: Any) -> Any:
        """A copy of a module or of one of its attributes. Other kinds of object are shared."""
        if id(value) in self._clones:
            return self._clones[id(value)]
        if isinstance(value, nn.Module):
            return self._clone_module(value)
        if isinstance(value, torch.Tensor):
            return self._remember(value, self._clone_tensor(value))
        if is_config(value):
            config = self._remember(value, copy.deepcopy(value))
            prefer_visible_kernels(config, self._graph.on_meta)
            return config
        if type(value) in (list, tuple, set):
            return type(value)(map(self.clone, value))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, self.clone(item)) for key, item in value.items())
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(self.clone(value.__func__), self.clone(value.__self__))
        if isinstance(value, partial):
            keywords = self.clone(value.keywords)
            if value.func is checkpoint:
                keywords["use_reentrant"] = False
            return partial(self.clone(value.func), *self.clone(value.args), **keywords)
        if hasattr(value, "_torchdynamo_orig_callable") and hasattr(value, "__wrapped__"):
            return self.clone(value.__wrapped__)
        if isinstance(value, FunctionType) and self._refers_to_model(value, set()):
            return self._clone_function(value)
        return META if isinstance(value, torch.device) and self._graph.on_meta else value

    def _remember(self, original: Any, clone: Any) -> Any:
        self._originals.append(original)
        self._clones[id(original)] = clone
        return clone

    def _refers_to_model(self, value: Any, seen: set[int]) -> bool:
        """Whether `value` is a module or weight of the model, or a callable that holds one."""
        if id(value) in self._model_ids:
            return True
        if id(value) in seen:
            return False
        seen.add(id(value))
        captured: list[Any] = []
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            captured = [value.__self__]
        elif isinstance(value, partial):
            captured = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, FunctionType):
            captured = [*map(cell_contents, value.__closure__ or ()), *(value.__defaults__ or ())]
        return any(self._refers_to_model(item, seen) for item in captured)

    def _clone_function(self, function: FunctionType) -> FunctionType:
        """A copy in which the variables that hold the model hold its clone.

        A patched `forward` often closes over the one it replaced, which runs the user's module.
        """
        cells = function.__closure__ or ()
        new_cells = tuple(
            CellType() if self._refers_to_model(cell_contents(cell), set()) else cell
            for cell in cells
        )
        clone = FunctionType(function.__code__, function.__globals__, closure=new_cells)
        self._remember(function, update_wrapper(clone, function))
        del clone.__dict__["__wrapped__"]
        vars(clone).update(vars(function))
        clone.__kwdefaults__ = function.__kwdefaults__
        clone.__defaults__ = tuple(
            self.clone(default) if self._refers_to_model(default, set()) else default
            for default in function.__defaults__ or ()
        )
        for cell, new_cell in zip(cells, new_cells, strict=True):
            if new_cell is not cell:
                new_cell.cell_contents = self.clone(cell.cell_contents)
        return clone

    def _clone_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        on_meta = self._graph.on_meta
        if isinstance(tensor, nn.Parameter):
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
            return nn.Parameter(empty if on_meta else tensor.detach(), tensor.requires_grad)
        return self._graph.meta_twin(tensor.detach()) if on_meta else tensor.detach().clone()

    def _clone_module(self, module: nn.Module) -> Any:
        if (wrapped := wrapped_module(module)) is not None:
            return self._remember(module, self.clone(wrapped))
        is_quantised = type(module).__module__.startswith(_QUANTISING_PACKAGES)
        if is_quantised and isinstance(module, nn.Linear):
            has_bias = module.bias is not None
            plain = nn.Linear(module.in_features, module.out_features, has_bias, META)
            return self._remember(module, plain.requires_grad_(module.weight.requires_grad))

        clone = self._remember(module, object.__new__(type(module)))
        attributes = dict(vars(module))
        attributes.pop("_compiled_call_impl", None)
        # accelerate wraps `forward` on the instance, in closures over the original module.
        if "_hf_hook" in attributes or "_original_forward" in attributes:
            attributes.pop("forward", None)
        for name, hooks in attributes.items():
            if "_hooks" in name and isinstance(hooks, dict):
                kept = ((key, hook) for key, hook in hooks.items() if self._is_model_hook(hook))
                attributes[name] = OrderedDict(kept)
        vars(clone).update(self.clone(attributes))
        return clone

    def _is_model_hook(self, hook: object) -> bool:
        """Whether a hook is part of the model: weight norm, pruning or transformers' outputs.

        A reentrant checkpoint under LoRA needs one that asks for the embedding's gradient. That
        gradient is no work that the model needs, so the copy does without both where it can.
        """
        if "make_inputs_require_grad" in getattr(hook, "__name__", ""):
            return not self._can_drop_reentrancy
        return (getattr(hook, "__module__", None) or "").startswith(_HOMES_OF_MODEL_HOOKS)
