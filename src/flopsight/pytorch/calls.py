"""Hearing the outermost call of each module, with its arguments and its result.

A forward hook would be traced into compiled code, and would not hear keywords. But a module's
`__call__` first looks at `_compiled_call_impl`, which compiled code does not. A descriptor under
that name sits on `nn.Module` while roots are being looked for, and then on their classes alone.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from flopsight.pytorch import patching
from flopsight.pytorch.patching import After, Patches, skipped, tracing, unseen
from flopsight.pytorch.wrappers import inner, is_redirected

_SLOT = "_compiled_call_impl"


class _State(threading.local):
    inside = False


_state = _State()
_listeners: list["Calls"] = []
_classes: set[type] = set()


class _Slot:
    @skipped
    def __get__(self, module: Any, kind: type | None = None) -> Any:
        if module is None:
            return None
        if tracing() or _state.inside or patching.state.aside or patching.scripting():
            return module.__dict__.get(_SLOT)
        return partial(_call, module)

    def __set__(self, module: Any, compiled: Any) -> None:
        module.__dict__[_SLOT] = compiled


_slot = _Slot()


@skipped
def _call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return outermost(module.__dict__.get(_SLOT) or module._call_impl, module, args, kwargs)


@skipped
def outermost(run: Callable[..., Any], subject: Any, args: Any, kwargs: Any) -> Any:
    """Run a call of `subject`, a module or a compiled function, that is inside no other."""
    if _state.inside:
        return run(*args, **kwargs)
    afters, result = unseen(_enter, subject, args, kwargs), None
    if afters is None:
        return run(*args, **kwargs)
    try:
        result = run(*args, **kwargs)
    finally:
        unseen(_leave, afters, result)
    return result


def _enter(subject: Any, args: Any, kwargs: Any) -> list[After] | None:
    if isinstance(subject, nn.Module) and is_redirected(subject):
        return None
    if (
        _search(False)
        and isinstance(subject, nn.Module)
        and next(subject.parameters(), None) is not None
    ):
        _watch(subject)
    heard = [] if patching.in_backward() else _listeners
    afters = [listener.before(subject, args, kwargs) for listener in heard]
    _state.inside = isinstance(subject, nn.Module) or any(afters)
    return afters


def _leave(afters: list[After], result: Any) -> None:
    _state.inside = False
    for after in filter(None, afters):
        after(result)
    _search(any(listener.searching for listener in _listeners))


def _search(wanted: bool) -> bool:
    """Returns whether the search was on. It is off during a call, where Dynamo could see it."""
    was = vars(nn.Module).get(_SLOT) is _slot
    if wanted != was:
        setattr(nn.Module, _SLOT, _slot if wanted else None)
    return was


def _watch(module: nn.Module | None) -> None:
    """A job may evaluate the model that its wrappers hold."""
    while module is not None:
        if type(module) not in _classes and _SLOT not in vars(type(module)):
            _classes.add(type(module))
            setattr(type(module), _SLOT, _slot)
        module = inner(module)


class Calls:
    """`before(subject, args, kwargs)` hears each call, until `patches` close."""

    def __init__(self, patches: Patches, before: Callable[[Any, Any, Any], After]) -> None:
        self.before = patches.guarded(before)
        self.searching = False
        _listeners.append(self)
        patches.on_close(self._close)

    def search(self, on: bool) -> None:
        self.searching = on
        _search(not _state.inside and any(listener.searching for listener in _listeners))

    def watch(self, module: nn.Module) -> None:
        _watch(module)

    def _close(self) -> None:
        _listeners.remove(self)
        self.search(False)
        while _classes and not _listeners:
            with suppress(AttributeError):
                delattr(_classes.pop(), _SLOT)
