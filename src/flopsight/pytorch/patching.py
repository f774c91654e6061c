"""Hooking torch's functions without torch.compile noticing.

Dynamo meets a hook in two ways. It may trace into one from compiled code: there
`in_compiled_code()` is true, and the hook does nothing. Or, after a graph break, it may take the
hook's own frame for code to compile: it takes no `never_compiled` frame, and nothing under
`call_uncompiled`.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

Function = TypeVar("Function", bound=Callable[..., Any])
# What a hook returns before a call: a function that wants the call's result, or None.
AfterHook = Callable[[Any], None] | None

_frames: Any = torch._C._dynamo.eval_frame
in_compiled_code = torch.compiler.is_compiling
# Whatever a hook does to a tensor under torch.jit.trace ends up in the graph.
in_jit_trace = torch._C._is_tracing
is_profiler_on = torch._C._autograd._profiler_enabled
# Autograd numbers the nodes of its graph in the order that a thread makes them.
next_node_number = torch._C._autograd._get_sequence_nr


class _HookState(threading.local):
    """Whether this thread is inside `aside()`, and inside `unrecorded()`."""

    aside = False
    is_unrecorded = False


state = _HookState()


def never_compiled(function: Function) -> Function:
    """Have Dynamo skip a function's own frame. What it calls may still be compiled."""
    if hasattr(_frames, "set_code_exec_strategy"):
        actions = _frames._FrameAction
        strategy = _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        _frames.skip_code(function.__code__)
    return function


@never_compiled
def call_uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function with Dynamo switched off, for it and for all that it calls."""
    prior = _frames.set_eval_frame(None)
    try:
        return function(*args)
    finally:
        _frames.set_eval_frame(prior)


@contextmanager
def aside() -> Iterator[None]:
    """Switch off this thread's hooks and the job's autocast, for code that is flopsight's own."""
    before = state.aside
    state.aside = True
    try:
        with torch._C._DisableAutocast():
            yield
    finally:
        state.aside = before


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Whether a custom autograd function's forward is running: both modes of autograd are off."""
    # `no_grad` switches off only the backward mode.
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_capturing_cuda_graph() -> bool:
    """Whether a CUDA graph is being captured. Nothing may be queued, queried or copied then."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextmanager
def unrecorded() -> Iterator[None]:
    """Keep the meter's own operators out of the job's graph, profiler and dispatch modes."""
    if state.is_unrecorded:
        yield
        return
    with ExitStack() as undo:
        undo.enter_context(torch.no_grad())
        if is_profiler_on():
            torch._C._autograd._enable_record_function(False)
            undo.callback(torch._C._autograd._enable_record_function, True)
        if torch._C._len_torch_dispatch_stack():
            undo.enter_context(_disable_current_modes())
        state.is_unrecorded = True
        undo.callback(setattr, state, "is_unrecorded", False)
        yield


def reads_unrecorded(function: Function) -> Function:
    """`unrecorded` for a function that makes no graph. It costs nothing where nobody records."""

    @wraps(function)
    def call(*args: Any) -> Any:
        if not (is_profiler_on() or torch._C._len_torch_dispatch_stack()):
            return function(*args)
        with unrecorded():
            return function(*args)

    return cast(Function, call)


@contextmanager
def hidden_from_the_job() -> Iterator[None]:
    """`unrecorded` for the meter's own matmuls, which its hooks must not see either."""
    with aside(), unrecorded():
        yield


def compiles_autograd() -> bool:
    """Whether compiled autograd will run a backward pass that begins now."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and bool(vars(module).get("compiled_autograd_enabled"))


def is_tracing() -> bool:
    """Whether code runs only to be traced, or on fake tensors, so that it computes nothing."""
    if torch.fx._symbolic_trace._is_fx_tracing_flag:
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_without_data(value: object) -> bool:
    """Whether it is a tensor on the meta device, or a fake one."""
    return isinstance(value, torch.Tensor) and (value.is_meta or isinstance(value, FakeTensor))


def no_result_needed(result: Any) -> None:
    """What a hook returns to take a call whose end it need not be told of."""


class Patches:
    """Attributes that stay replaced until `close`. Hooks' errors go to `on_fault`, not the job."""

    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self.open = True
        self._on_fault = on_fault
        self._undo = ExitStack()

    @never_compiled
    def run(self, hook: Callable[..., Any], *args: Any) -> Any:
        """Call a hook, unseen by Dynamo and with its faults caught."""
        if not self.open:
            return None
        prior = _frames.set_eval_frame(None)
        try:
            return hook(*args)
        except Exception as error:
            self._on_fault(error)
            return None
        finally:
            _frames.set_eval_frame(prior)

    def guarded(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self.run, hook)

    def listen(self, owner: Any, name: str, before: Callable[..., AfterHook]) -> None:
        """Hook a function: call `before(args, kwargs)` ahead of each call of `owner.name`.

        If that returns a function, it is then given the call's result, or None if the call raised.
        """
        if not hasattr(owner, name):
            return
        original = getattr(owner, name)
        run = self.run

        @wraps(original)
        @never_compiled
        def call(*args: Any, **kwargs: Any) -> Any:
            if in_compiled_code() or state.aside:
                return original(*args, **kwargs)
            after = run(before, args, kwargs)
            result = None
            try:
                result = original(*args, **kwargs)
            finally:
                if after:
                    run(after, result)
            return result

        if isinstance(owner, ModuleType):
            # Pickle finds a function by its name, and must find this one.
            call.__module__, call.__qualname__ = owner.__name__, name
        self.replace(owner, name, call)

    def replace(self, owner: Any, name: str, new: object) -> None:
        if not self.open:
            return
        old = vars(owner).get(name) or getattr(owner, name)
        setattr(owner, name, new)

        def undo() -> None:
            # If someone has wrapped it since, it stays, and passes every call through.
            if vars(owner).get(name) is new:
                setattr(owner, name, old)

        self._undo.callback(undo)

    def on_close(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)

    def close(self) -> None:
        self.open = False
        self._undo.close()
