"""Hooking the outermost call of every module, with its arguments and its result.

A forward hook would be traced into compiled code, would not see keywords, and would be saved with
the model. But a module's `__call__` first looks at `_compiled_call_impl`, which compiled code does
not. So a descriptor of that name sits on `nn.Module` itself, and no user's class or instance
refers to flopsight.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from flopsight.meter.hooks.layer_weights import LAYER_SIZES, WeightCount, learn_size
from flopsight.pytorch import patching
from flopsight.pytorch.patching import (
    AfterHook,
    Patches,
    call_uncompiled,
    in_compiled_code,
    never_compiled,
    no_result_needed,
)

_SLOT = "_compiled_call_impl"
# Watching a submodule takes a stack frame, and a recursive model may need all that there are.
_MOST_WATCHED_DEPTH = 24
_dynamo_is_tracing = torch.compiler.is_dynamo_compiling

BeforeCall = Callable[[Any, tuple[Any, ...], dict[str, Any], WeightCount], AfterHook]


class SubmoduleWatcher(Protocol):
    def enter_module(self, module: nn.Module) -> None: ...

    def leave_module(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...


class _ThreadState(threading.local):
    # The weights that this thread's outermost call has run so far. None outside any call.
    weights: WeightCount | None = None
    # The same, while nobody watches submodules in detail. Adding to it is all that they pay for.
    unwatched_weights: WeightCount | None = None
    watchers: tuple[SubmoduleWatcher, ...] = ()
    watched_depth = 0


_thread = _ThreadState()
_listeners: list[tuple[Patches, BeforeCall]] = []


class _CallSlot:
    @never_compiled
    def __get__(self, module: Any, kind: type | None = None) -> Any:
        if module is None:
            return None
        compiled = module.__dict__.get(_SLOT)
        if _dynamo_is_tracing():
            return compiled
        weights = _thread.unwatched_weights
        if weights is not None:
            if compiled is None:  # A compiled module is counted by its graphs.
                size = LAYER_SIZES.get(id(module))
                weights.seen += call_uncompiled(learn_size, module) if size is None else size
            return compiled
        if in_compiled_code() or patching.state.aside or patching.in_jit_trace():
            return compiled
        # PEFT and DeepSpeed read the attribute to learn whether a module is compiled.
        if sys._getframe(1).f_code.co_name != "_wrapped_call_impl":
            return compiled
        if _thread.weights is not None:
            return partial(_call_submodule, module)
        return partial(outermost, compiled or module._call_impl, module)

    def __set__(self, module: Any, compiled: Any) -> None:
        module.__dict__[_SLOT] = compiled

    def __delete__(self, module: Any) -> None:
        if _SLOT not in module.__dict__:
            raise AttributeError(_SLOT)
        del module.__dict__[_SLOT]


def hook_calls(patches: Patches, before: BeforeCall) -> None:
    """`before(subject, args, kwargs, weights)` is told of each outermost call.

    `weights` counts on as the call runs. The hook stays until `patches` close.
    """
    listener = patches, before
    _listeners.append(listener)
    if len(_listeners) == 1:
        setattr(nn.Module, _SLOT, _CallSlot())

    def unhook() -> None:
        _listeners.remove(listener)
        if not _listeners:
            setattr(nn.Module, _SLOT, None)

    patches.on_close(unhook)


def watch_submodules(watcher: SubmoduleWatcher) -> None:
    """From a listener: report each submodule that runs, until the outermost call ends."""
    _thread.watchers = (*_thread.watchers, watcher)


def stop_watching_submodules() -> None:
    """For the rest of this thread's outermost call."""
    _thread.watchers, _thread.unwatched_weights = (), _thread.weights


def running_weights() -> WeightCount:
    """The count of this thread's outermost call. Outside any call, one that nobody reads."""
    return _thread.weights or WeightCount()


def counted_as(size: int, run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap compiled code, so that it adds `size` to the weights of each call that runs it."""

    @never_compiled
    def call(*args: Any) -> Any:
        if weights := _thread.weights:
            weights.seen += size
            weights.has_compiled_graph = True
        return run(*args)

    return call


@never_compiled
def _call_submodule(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    watchers, weights, depth = _thread.watchers, _thread.weights, _thread.watched_depth
    compiled = module.__dict__.get(_SLOT)
    if weights and compiled is None:
        size = LAYER_SIZES.get(id(module))
        weights.seen += call_uncompiled(learn_size, module) if size is None else size
    for watcher in watchers:
        call_uncompiled(watcher.enter_module, module)
    _thread.watched_depth = depth + 1
    if depth == _MOST_WATCHED_DEPTH:
        _thread.unwatched_weights = weights
    try:
        return (compiled or module._call_impl)(*args, **kwargs)
    finally:
        _thread.watched_depth = depth
        if depth == _MOST_WATCHED_DEPTH and _thread.watchers:
            _thread.unwatched_weights = None
        for watcher in watchers:
            call_uncompiled(watcher.leave_module, args, kwargs)


@never_compiled
def outermost(run: Callable[..., Any], subject: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a call of `subject`, a module or a compiled function. Report it unless it is nested.

    A call that no listener takes, such as that of a loss module, is transparent: the models that
    it calls are outermost.
    """
    after_hooks = []
    weights = WeightCount()
    for patches, before in _listeners if _thread.weights is None else ():
        if after := patches.run(before, subject, args, kwargs, weights):
            after_hooks.append((patches, after))
    if not after_hooks:
        return run(*args, **kwargs)
    _thread.weights = weights
    _thread.unwatched_weights = None if _thread.watchers else weights
    result = None
    try:
        result = run(*args, **kwargs)
    finally:
        _thread.weights = _thread.unwatched_weights = None
        _thread.watchers = ()
        for patches, after in after_hooks:
            if after is not no_result_needed:
                patches.run(after, result)
    return result
