"""What a torch job does between the calls of its model: steps, loading, saving and compiling."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from time import perf_counter
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from flopsight.core.imports import when_imported
from flopsight.pytorch import calls, patching
from flopsight.pytorch.patching import After, Patches, skipped, tracing, unseen

# Inner functions are looked up at each call, so it does not matter who has imported the outer.
_SAVERS = (
    ("torch", "save"),
    ("safetensors.torch", "serialize_file"),
    ("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict"),
)
_MOST_OUTPUTS = 16


class Steps:
    """Tells `stepped` of each optimizer's step, and of one that a GradScaler skips.

    A step inside compiled code can only set `compiled` to a constant: Dynamo would compile again
    for each value of a counter. `backwards` counts backward passes.
    """

    def __init__(
        self,
        patches: Patches,
        stepped: Callable[[Any], None],
        created: Callable[[Any], None],
        backward: Callable[[Any], None],
    ) -> None:
        self.compiled = False
        self.backwards = 0
        self._heard = 0
        self._stepped, self._on_backward = stepped, backward
        tell = patches.guarded(self._tell)

        @skipped
        def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
            if tracing():
                self.compiled = True
            else:
                unseen(tell, optimizer)

        patches.on_close(register_optimizer_step_post_hook(hook).remove)
        patches.listen(torch.amp.GradScaler, "step", self._scaled)
        patches.listen(torch.optim.Optimizer, "__init__", lambda args, _: created(args[0]))
        patches.listen(torch.autograd, "_engine_run_backward", self._backward)

    def _tell(self, optimizer: Any) -> None:
        self._heard += 1
        self._stepped(optimizer)

    def _scaled(self, args: Any, kwargs: Any) -> After:
        heard, optimizer = self._heard, kwargs.get("optimizer") or args[1]
        return lambda _: self._tell(optimizer) if self._heard == heard else None

    def _backward(self, args: Any, kwargs: Any) -> None:
        self.backwards += 1
        self._on_backward(args[0] if args else ())


def on_loading(patches: Patches, before: Callable[..., After]) -> None:
    loading = torch.utils.data.dataloader
    patches.listen(loading.DataLoader, "__iter__", before)
    patches.listen(loading._BaseDataLoaderIter, "__next__", before)


def in_loader_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def on_saving(patches: Patches, before: Callable[..., After]) -> None:
    def saving(args: Any, kwargs: Any) -> After:
        # Pickling a tensor goes through torch.save too.
        return before() if kwargs.get("_use_new_zipfile_serialization", True) else None

    for home, name in _SAVERS:
        when_imported(home, lambda module, name=name: patches.listen(module, name, saving))  # type: ignore[misc]


def on_compiling(patches: Patches, compiled: Callable[[float, float], None]) -> None:
    """Tells `compiled` when each compilation began and ended."""
    began: list[float] = []
    start = patches.guarded(lambda *_: began.append(perf_counter()))
    end = patches.guarded(lambda *_: compiled(began.pop(), perf_counter()) if began else None)

    def register(module: Any) -> None:
        handler = module.callback_handler

        def remove() -> None:
            with suppress(ValueError):  # torch.compiler.reset() has cleared them.
                handler.remove_start_callback(start)
                handler.remove_end_callback(end)

        if patches.open:
            handler.register_start_callback(start)
            handler.register_end_callback(end)
            patches.on_close(remove)

    when_imported("torch._dynamo.callback", register)


def on_compiled_functions(patches: Patches) -> None:
    """A model that a compiled function calls is inlined, so the function is heard in its place."""
    original = torch.compile

    @wraps(original)
    def compile(model: Any = None, *args: Any, **kwargs: Any) -> Any:
        compiled = original(model, *args, **kwargs)
        if tracing() or not isinstance(model, FunctionType | MethodType):
            return compiled
        if compiled is model or str(model.__module__).startswith("torch."):
            return compiled

        @wraps(compiled)
        @skipped
        def call(*args: Any, **kwargs: Any) -> Any:
            if tracing() or patching.state.aside or patching.scripting():
                return compiled(*args, **kwargs)
            return calls.outermost(compiled, model, args, kwargs)

        return call

    patches.replace(torch, "compile", compile)


def model_of(function: Any, args: tuple[Any, ...]) -> nn.Module | None:
    """The largest trainable module that a function is given, or names."""
    owner = getattr(function, "__self__", None)
    names = function.__code__.co_names
    found = [owner, *args, *map(function.__globals__.get, names)]
    found += map(getattr(owner, "__dict__", {}).get, names)
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            found.append(cell.cell_contents)
    sizes = {
        part: sum(weight.numel() for weight in part.parameters() if weight.requires_grad)
        for part in found
        if isinstance(part, nn.Module)
    }
    return max((part for part in sizes if sizes[part]), key=sizes.__getitem__, default=None)


def on_backward_through(outputs: list[torch.Tensor], reached: Callable[..., None]) -> bool:
    """Returns whether a backward pass can reach any of `outputs`."""
    nodes = [node for output in outputs if (node := output.grad_fn)]
    if patching.compiles_autograd():
        # It would compile the hook.
        for _ in nodes[:1]:
            reached()
    else:
        for node in nodes[:_MOST_OUTPUTS]:
            node.register_prehook(reached)
    return bool(nodes)


def is_rehearsal() -> bool:
    """Whether a pipeline stage is running its model only to learn the shapes."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name not in ("_forward_metadata_inference", "_shape_inference"):
        frame = frame.f_back
    return frame is not None
