"""Hooking the outermost call of every module, with its arguments and its result.

A forward hook would be traced into compiled code, would not see keywords, and would be saved with
the model. But a module's `__call__` first looks at `_compiled_call_impl`, which compiled code does
not. So a descriptor of that name sits on `nn.Module` itself, and no user's class or instance
refers to flopsight.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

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
_dynamo_is_tracing = torch.compiler.is_dynamo_compiling

# The submodules and the compiled graphs that an outermost call has run, in their order.
Layers = list[Any]
BeforeCall = Callable[[Any, tuple[Any, ...], dict[str, Any], Layers], AfterHook]


class SubmoduleWatcher(Protocol):
    def enter_module(self, module: nn.Module) -> None: ...

    def leave_module(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...


class _ThreadState(threading.local):
    # Those of the running call. None outside any call.
    layers: Layers | None = None
    # The same list, if nobody watches the call in detail. It is all that its submodules pay for.
    unwatched_layers: Layers | None = None
    watchers: tuple[SubmoduleWatcher, ...] = ()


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
        layers = _thread.unwatched_layers
        if layers is not None:
            if compiled is None:
                layers.append(module)
            return compiled
        if in_compiled_code() or patching.state.aside or patching.in_jit_trace():
            return compiled
        if _thread.layers is not None:
            return partial(_call_submodule, module)
        return partial(outermost, compiled or module._call_impl, module)

    def __set__(self, module: Any, compiled: Any) -> None:
        module.__dict__[_SLOT] = compiled


def hook_calls(patches: Patches, before: BeforeCall) -> None:
    """`before(subject, args, kwargs, layers)` is told of each outermost call.

    `layers` is empty then, and fills as the call runs. Whoever keeps it keeps the model alive. The
    hook stays until `patches` close.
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


def running_layers() -> Layers:
    """Those of this thread's running call. Outside any call, a list that nobody reads."""
    return [] if _thread.layers is None else _thread.layers


def listed_as(layer: object, run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap compiled code, so that `layer` joins the layers of each call that runs it."""

    @never_compiled
    def call(*args: Any) -> Any:
        if _thread.layers is not None:
            _thread.layers.append(layer)
        return run(*args)

    return call


@never_compiled
def _call_submodule(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    watchers, compiled = _thread.watchers, module.__dict__.get(_SLOT)
    if compiled is None and _thread.layers is not None:
        _thread.layers.append(module)
    for watcher in watchers:
        call_uncompiled(watcher.enter_module, module)
    try:
        return (compiled or module._call_impl)(*args, **kwargs)
    finally:
        for watcher in watchers:
            call_uncompiled(watcher.leave_module, args, kwargs)


@never_compiled
def outermost(run: Callable[..., Any], subject: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a call of `subject`, a module or a compiled function. Report it unless it is nested.

    A call that no listener takes, such as that of a loss module, is transparent: the models that
    it calls are outermost.
    """
    after_hooks = []
    layers: Layers = []
    for patches, before in _listeners if _thread.layers is None else ():
        if after := patches.run(before, subject, args, kwargs, layers):
            after_hooks.append((patches, after))
    if not after_hooks:
        return run(*args, **kwargs)
    _thread.layers = layers
    _thread.unwatched_layers = None if _thread.watchers else layers
    result = None
    try:
        result = run(*args, **kwargs)
    finally:
        _thread.layers = _thread.unwatched_layers = None
        _thread.watchers = ()
        for patches, after in after_hooks:
            if after is not no_result_needed:
                patches.run(after, result)
    return result
