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

from flopsight.core.import_hooks import when_imported
from flopsight.meter.hooks import module_calls
from flopsight.pytorch import patching
from flopsight.pytorch.patching import AfterHook, Patches, in_compiled_code, never_compiled

# Inner functions are looked up at each call, so it does not matter who has imported the outer.
_SAVERS = (
    ("torch", "save"),
    ("safetensors.torch", "serialize_file"),
    ("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict"),
)


class OptimizerSteps:
    """Tells `stepped` of each optimizer's step, and of one that a GradScaler skips.

    A step inside compiled code can only set `compiled` to a constant: Dynamo would compile again
    for each value of a counter.
    """

    def __init__(
        self,
        patches: Patches,
        stepped: Callable[[Any], None],
        created: Callable[[Any], None],
    ) -> None:
        self.compiled = False
        self._steps_seen = 0
        self._stepped = stepped

        @never_compiled
        def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
            if in_compiled_code():
                self.compiled = True
            else:
                self._steps_seen += 1
                patches.run(stepped, optimizer)

        patches.on_close(register_optimizer_step_post_hook(hook).remove)
        patches.listen(torch.amp.GradScaler, "step", self._scaled)
        patches.listen(torch.optim.Optimizer, "__init__", lambda args, _: created(args[0]))

    def _scaled(self, args: Any, kwargs: Any) -> AfterHook:
        seen, optimizer = self._steps_seen, kwargs.get("optimizer") or args[1]
        return lambda _: self._stepped(optimizer) if self._steps_seen == seen else None


def on_loading(patches: Patches, before: Callable[..., AfterHook]) -> None:
    loading = torch.utils.data.dataloader
    patches.listen(loading.DataLoader, "__iter__", before)
    patches.listen(loading._BaseDataLoaderIter, "__next__", before)


def in_loader_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def on_saving(patches: Patches, before: Callable[..., AfterHook]) -> None:
    def saving(args: Any, kwargs: Any) -> AfterHook:
        # Pickling a tensor goes through torch.save too.
        return before() if kwargs.get("_use_new_zipfile_serialization", True) else None

    for home, name in _SAVERS:
        when_imported(home, lambda module, name=name: patches.listen(module, name, saving))  # type: ignore[misc]


def on_compiling(
    patches: Patches,
    compiled: Callable[[float, float], None],
    compiling: Callable[[], None] = lambda: None,
) -> None:
    """Tells `compiling` that a compilation begins, and `compiled` when each began and ended."""
    began: list[float] = []

    def note_start(*_: Any) -> None:
        began.append(perf_counter())
        compiling()

    start = patches.guarded(note_start)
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


def on_compiled_graphs(patches: Patches, captured: Callable[[Any, Any], Any]) -> None:
    """Tells `captured` of each graph that Dynamo hands to a backend, and of that backend.

    It may return a wrapper for the compiled code. Code that is exported or saved gets none.
    """
    tell = patches.guarded(captured)

    def hook(module: Any) -> None:
        original = module.OutputGraph.call_user_compiler

        @wraps(original)
        def call_user_compiler(self: Any, graph_module: Any, *args: Any, **kwargs: Any) -> Any:
            wrap = tell(graph_module, self.compiler_fn)
            compiled = original(self, graph_module, *args, **kwargs)
            is_kept = self.export or getattr(self, "package", None) is not None
            return wrap(compiled) if wrap and not is_kept else compiled

        patches.replace(module.OutputGraph, "call_user_compiler", call_user_compiler)

    when_imported("torch._dynamo.output_graph", hook)


def on_compiled_functions(patches: Patches) -> None:
    """A model that a compiled function calls is inlined, so the function is hooked in its place."""
    original = torch.compile

    @wraps(original)
    def compile(model: Any = None, *args: Any, **kwargs: Any) -> Any:
        compiled = original(model, *args, **kwargs)
        if in_compiled_code() or not isinstance(model, FunctionType | MethodType):
            return compiled
        if compiled is model or str(model.__module__).startswith("torch."):
            return compiled

        @wraps(compiled)
        @never_compiled
        def call(*args: Any, **kwargs: Any) -> Any:
            if in_compiled_code() or patching.state.aside or patching.in_jit_trace():
                return compiled(*args, **kwargs)
            return module_calls.outermost(compiled, model, *args, **kwargs)

        # By this, Dynamo knows its own wrappers, and unwraps one that is compiled again.
        call._torchdynamo_wrapper_id = id(call)  # type: ignore[attr-defined]
        call.__wrapped__ = getattr(compiled, "__wrapped__", compiled)
        return call

    patches.replace(torch, "compile", compile)


def model_of(function: Any, args: tuple[Any, ...]) -> nn.Module | None:
    """The module with the most trainable weights that a function is given, or names."""
    owner = getattr(function, "__self__", None)
    names = function.__code__.co_names
    found = [owner, *args, *map(function.__globals__.get, names)]
    found += map(getattr(owner, "__dict__", {}).get, names)
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            found.append(cell.cell_contents)
    sizes = {
        part: _trainable_and_all_weights(part) for part in found if isinstance(part, nn.Module)
    }
    return max((part for part in sizes if any(sizes[part])), key=sizes.__getitem__, default=None)


def _trainable_and_all_weights(module: nn.Module) -> tuple[int, int]:
    weights = [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
    trainable = sum(weight.numel() for weight in weights if weight.requires_grad)
    return trainable, sum(weight.numel() for weight in weights)


def is_rehearsal() -> bool:
    """Whether a pipeline stage is running its model only to learn the shapes."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name not in ("_forward_metadata_inference", "_shape_inference"):
        frame = frame.f_back
    return frame is not None
