"""Watching the matmuls that a job runs, with their real arguments.

Every operator passes the dispatcher's `BackendSelect` key on its way to a kernel, and for a matmul
that key does nothing. While someone watches, a Python function is registered there for the matmuls
alone, and passes each call on unchanged. It sits below autograd, autocast and tensor subclasses, so
it sees what the device runs: in eager code, TorchScript, compiled code and the backward pass.

Two other ways would disturb the job. A dispatch mode turns `torch.compile` off and sends some
operators down other numerical paths. A process can have one profiler, which belongs to the job.
"""

import os
import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, Protocol

import torch

from flopsight.meter.kernels import flash_attention
from flopsight.meter.live.observation import matmuls
from flopsight.pytorch.patching import call_uncompiled, in_backward, never_compiled

# By operator name. A reader takes the arguments by their names in the schema, and the result.
READERS = {
    **matmuls.READERS,
    **dict.fromkeys(flash_attention.FORWARD_OPERATORS, flash_attention.read_forward),
    **dict.fromkeys(flash_attention.BACKWARD_OPERATORS, flash_attention.read_backward),
}
SOFTMAXES = ("_softmax", "_safe_softmax")
TOP_K = "topk"
# A kernel that is running must outlive its registration, which needs a handle to it.
CAN_UNWATCH_IN_A_KERNEL = hasattr(torch.library, "get_kernel")

_KEY = torch._C.DispatchKey.BackendSelect
_KEY_NAME = "BackendSelect"
_KEYS_BELOW = torch._C._dispatch_keyset_full_after(_KEY)


class Watcher(Protocol):
    """`overhead_s` grows by the time that watching takes."""

    overhead_s: float

    def on_operator(self, name: str, arguments: dict[str, Any], result: Any) -> None: ...


class _ThreadState(threading.local):
    # A kernel may call other matmuls, as a convolution does. Only the outermost is reported.
    in_operator = False


_thread = _ThreadState()


class _Hooks:
    """The process's one set of registrations, shared by all watchers."""

    def __init__(self) -> None:
        self.watchers: tuple[Watcher, ...] = ()
        self.owner_thread = 0
        self.other_threads_multiply = False
        self._libraries: list[Any] = []
        self._kernels: dict[Any, Callable[..., Any]] = {}
        self._recent_kernels: list[object] = []

    def register(self) -> None:
        self.owner_thread = self.owner_thread if in_backward() else threading.get_ident()
        libraries: dict[str, Any] = {}
        for name, overload in _overloads():
            if torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), _KEY):
                continue
            if overload not in self._kernels:
                self._kernels[overload] = _kernel(name, overload)
            if overload.namespace not in libraries:
                libraries[overload.namespace] = torch.library.Library(overload.namespace, "IMPL")
            library = libraries[overload.namespace]
            library.impl(overload, self._kernels[overload], _KEY_NAME, with_keyset=True)
        self._libraries += libraries.values()
        self._forget_resolved_kernels()

    def unregister(self) -> None:
        """The dispatcher's tables have no lock, so they stay as they are once threads use them."""
        if self.other_threads_multiply or not self._libraries:
            return
        if CAN_UNWATCH_IN_A_KERNEL:
            # A thread may have entered a kernel and be waiting for the GIL. This keeps it alive.
            self._recent_kernels = [torch.library.get_kernel(op, _KEY) for op in self._kernels]
        while self._libraries:
            self._libraries.pop()._destroy()
        self._forget_resolved_kernels()

    def _forget_resolved_kernels(self) -> None:
        """The compiler's Python dispatcher remembers which key has an operator's kernel."""
        for overload in self._kernels:
            overload._dispatch_cache.clear()

    def forked(self) -> None:
        self.watchers, self.other_threads_multiply = (), False
        self.unregister()


_hooks = _Hooks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_hooks.forked)


def in_operator() -> bool:
    """Whether a watched operator is running, which stands for all the work inside it."""
    return _thread.in_operator


def watch(watcher: Watcher) -> None:
    if watcher not in _hooks.watchers:
        _hooks.watchers = (*_hooks.watchers, watcher)
        _hooks.register()


def watch_new_operators() -> None:
    """A library that has just been imported may have added some."""
    if _hooks.watchers:
        _hooks.register()


def set_owner_thread() -> None:
    """This thread runs the job from now on, so its matmuls need not keep the hooks in place."""
    _hooks.owner_thread = threading.get_ident()


def unwatch(watcher: Watcher) -> None:
    if watcher in _hooks.watchers:
        _hooks.watchers = tuple(other for other in _hooks.watchers if other is not watcher)
        if not _hooks.watchers:
            _hooks.unregister()


_found: dict[str, list[Any]] = {}


def _overloads() -> Iterator[tuple[str, Any]]:
    """Every form of each operator that exists in this torch, or in a package imported so far."""
    for name in (*READERS, *SOFTMAXES, TOP_K):
        namespace, _, short_name = name.rpartition("::")
        if name not in _found:
            packet = getattr(getattr(torch.ops, namespace or "aten"), short_name, None)
            if packet is None and namespace:
                continue
            forms = [getattr(packet, form) for form in packet.overloads()] if packet else []
            _found[name] = [form for form in forms if _reaches_a_kernel(form)]
        for overload in _found[name]:
            yield name, overload


def _reaches_a_kernel(overload: Any) -> bool:
    name = overload.name()
    if not torch._C._dispatch_has_kernel(name):
        return False
    return not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")


def _kernel(name: str, overload: Any) -> Callable[..., Any]:
    argument_names = [argument.name for argument in overload._schema.arguments]
    redispatch = overload._handle.redispatch_boxed

    @never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if _thread.in_operator:
            return redispatch(keys & _KEYS_BELOW, *args, **kwargs)
        _thread.in_operator = True
        try:
            result = redispatch(keys & _KEYS_BELOW, *args, **kwargs)
            call_uncompiled(_report, name, argument_names, args, kwargs, result)
        finally:
            _thread.in_operator = False
        return result

    return kernel


def _report(
    name: str, argument_names: list[str], args: Any, kwargs: dict[str, Any], result: Any
) -> None:
    if args[0].is_meta:
        return  # The compiler is working out shapes.
    started = perf_counter()
    if threading.get_ident() != _hooks.owner_thread and not in_backward():
        _hooks.other_threads_multiply = True
    arguments = dict(zip(argument_names, args, strict=False))
    arguments.update(kwargs)
    for watcher in _hooks.watchers:
        watcher.on_operator(name, arguments, result)
        watcher.overhead_s += perf_counter() - started
