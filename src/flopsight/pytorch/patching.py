"""Listening to torch's functions without torch.compile noticing.

Dynamo meets a listener in two ways. It may trace into one from compiled code: there
`in_compiled_code()` is true, and the listener steps aside. Or, after a graph break, it may take the
listener's own frame for code to compile: it takes no `never_compiled` frame, and nothing under
`call_uncompiled`.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch.utils._python_dispatch import _disable_current_modes

Function = TypeVar("Function", bound=Callable[..., Any])
After = Callable[[Any], None] | None

_frames: Any = torch._C._dynamo.eval_frame
in_compiled_code = torch.compiler.is_compiling
# Whatever a listener does to a tensor under torch.jit.trace ends up in the graph.
in_jit_trace = torch._C._is_tracing
profiling = torch._C._autograd._profiler_enabled
# Autograd numbers the nodes of its graph in the order that a thread makes them.
next_node_number = torch._C._autograd._get_sequence_nr


class _State(threading.local):
    aside = False
    is_unrecorded = False


state = _State()


def never_compiled(function: Function) -> Function:
    if hasattr(_frames, "set_code_exec_strategy"):
        actions = _frames._FrameAction
        strategy = _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        _frames.skip_code(function.__code__)
    return function


@never_compiled
def call_uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    prior = _frames.set_eval_frame(None)
    try:
        return function(*args)
    finally:
        _frames.set_eval_frame(prior)


@contextmanager
def aside() -> Iterator[None]:
    """What the meter itself runs is not the job's, and is not under the job's autocast."""
    before, state.aside = state.aside, True
    try:
        with torch._C._DisableAutocast():
            yield
    finally:
        state.aside = before


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """A custom autograd function's forward has both modes of autograd off. `no_grad` has one."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def capturing() -> bool:
    """Whether a CUDA graph is being captured. Nothing may be queued, queried or copied then."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextmanager
def unrecorded() -> Iterator[None]:
    """The meter's own operators stay out of the job's graph, profiler and dispatch modes."""
    if state.is_unrecorded:
        yield
        return
    with ExitStack() as undo:
        undo.enter_context(torch.no_grad())
        if profiling():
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
        if not (profiling() or torch._C._len_torch_dispatch_stack()):
            return function(*args)
        with unrecorded():
            return function(*args)

    return cast(Function, call)


@contextmanager
def hidden_from_the_job() -> Iterator[None]:
    """For matmuls of the meter's own, which its hooks must not see either."""
    with aside(), unrecorded():
        yield


def compiles_autograd() -> bool:
    """Reading Dynamo's config is slow, so it is read only once something has been compiled."""
    dynamo = vars(torch).get("_dynamo")
    return bool(dynamo and dynamo.utils.counters and dynamo.config.compiled_autograd)


def no_result_needed(result: Any) -> None:
    """What a listener returns to take a call whose end it need not be told of."""


class Patches:
    """Replaced attributes, until `close`. A listener's fault goes to `on_fault`, not to the job."""

    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self.open = True
        self._on_fault = on_fault
        self._undo = ExitStack()

    @never_compiled
    def run(self, listener: Callable[..., Any], *args: Any) -> Any:
        """Call a listener, unseen by Dynamo and with its faults caught."""
        if not self.open:
            return None
        prior = _frames.set_eval_frame(None)
        try:
            return listener(*args)
        except Exception as error:
            self._on_fault(error)
            return None
        finally:
            _frames.set_eval_frame(prior)

    def guarded(self, listener: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self.run, listener)

    def listen(self, owner: Any, name: str, before: Callable[..., After]) -> None:
        """`before(args, kwargs)` may return a function for the result (None on an error)."""
        if not hasattr(owner, name):
            return
        original, run = getattr(owner, name), self.run

        @wraps(original)
        @never_compiled
        def call(*args: Any, **kwargs: Any) -> Any:
            if in_compiled_code() or state.aside:
                return original(*args, **kwargs)
            after, result = run(before, args, kwargs), None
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
