"""Seeing each call of a compiled JAX function, by wrapping `jax.jit` before the job uses it.

JAX dispatches a known call in C++, past any hook. So the job is given a stand-in for each jitted
function, which calls the real one and then reports which of its programs ran.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from time import perf_counter
from types import MethodType
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import jax
from jax._src import core, source_info_util

from flopsight.core.import_hooks import when_imported
from flopsight.meter.jax.program import JittedProgram

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
# An argument's hash if it is static, and otherwise its structure and its arrays' shapes.
_Signature = dict[int | str, object]


class Listener(Protocol):
    """Is told of the job's calls while it `is_on`. Times are those of `perf_counter`."""

    is_on: bool

    def called(self, program: JittedProgram, results: Any, began: float) -> None: ...

    def compiled(self, start: float, end: float) -> None: ...

    def failed(self, error: Exception) -> None: ...


class _LastCompile(threading.local):
    end = 0.0


_last_compile = _LastCompile()


def watch_calls(listener: Listener) -> None:
    """Raises if this JAX lacks what is needed, before anything is changed."""
    probe = jax.jit(lambda: None)
    _ = probe._cache_size, probe.trace, jax.no_tracing, core.trace_state_clean
    _ = jax.stages.Traced.lower, jax.stages.Lowered.compile, jax.stages.Compiled.__call__
    # Our frames are then left out of a program's source locations.
    source_info_util.register_exclusion(__file__)
    jax.monitoring.register_event_duration_secs_listener(_note_compile)

    jit = jax.jit = _watching(jax.jit, "jax", listener)
    when_imported(
        "jax.experimental.pjit",
        lambda module: setattr(module, "pjit", _watching(module.pjit, module.__name__, listener)),
    )
    pmap: Any = sys.modules.get("jax._src.pmap")
    if hasattr(pmap, "api"):
        pmap.api = _ModuleWithJit(pmap.api, jit)
    _watch_ahead_of_time(listener)


def _note_compile(event: str, seconds: float, **details: Any) -> None:
    if event == _COMPILE_EVENT:
        _last_compile.end = perf_counter()


class _ModuleWithJit:
    """`pmap` compiles with a private module's `jit`, which all of `jax.numpy` shares."""

    def __init__(self, module: Any, jit: Callable[..., Any]) -> None:
        self._module, self.jit = module, jit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _watching(jit: Callable[..., Any], module_name: str, listener: Listener) -> Any:
    @wraps(jit)
    def watching_jit(*args: Any, **options: Any) -> Any:
        made = jit(*args, **options)
        if hasattr(made, "_cache_size"):
            return WatchedFunction(made, listener)
        # With options alone, it is a decorator.
        return made if args else partial(watching_jit, **options)

    # It is pickled by the name under which it can be found.
    watching_jit.__module__ = module_name
    return watching_jit


class WatchedFunction:
    """Stands in for a jitted function, and has its attributes."""

    __slots__ = ("__dict__", "__weakref__", "_jitted", "_known_size", "_listener", "_programs")

    def __init__(self, jitted: Any, listener: Listener) -> None:
        update_wrapper(self, jitted)
        self.__wrapped__ = getattr(jitted, "__wrapped__", jitted)
        self._jitted, self._listener = jitted, listener
        self._programs = _ProgramsBySignature(jitted)
        self._known_size = 0

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._jitted)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _same, (self._jitted,)

    def __deepcopy__(self, memo: object) -> "WatchedFunction":
        return self

    def __repr__(self) -> str:
        return repr(self._jitted)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        began = perf_counter()
        results = self._jitted(*args, **kwargs)
        if self._listener.is_on and core.trace_state_clean():
            try:
                self._report(args, kwargs, results, began)
            except Exception as error:
                self._listener.failed(error)
        return results

    def _report(self, args: Any, kwargs: Any, results: Any, began: float) -> None:
        # JAX's cache grows with any new kind of call, even one whose arguments look like another's.
        listener, cache_size = self._listener, self._jitted._cache_size()
        program = None
        if _last_compile.end > began:
            listener.compiled(began, _last_compile.end)
        elif cache_size == self._known_size:
            program = self._programs.find(args, kwargs)
        if program is None and not jax.config.jax_disable_jit:
            self._known_size = cache_size
            # This finds the job's own trace in JAX's cache, and would raise before it made another.
            with jax.no_tracing(True):
                traced = self._jitted.trace(*args, **kwargs)
            program = JittedProgram(traced, results)
            self._programs.add(args, kwargs, program)
        if program and program.has_work:
            listener.called(program, results, began)


def _same(jitted: Any) -> Any:
    return jitted


class _ProgramsBySignature:
    """A function's programs. Flattening is slow, so only the arguments that differ are read."""

    def __init__(self, jitted: Any) -> None:
        info = getattr(jitted, "_jit_info", None)
        self._static_positions = getattr(info, "static_argnums", ())
        self._static_names = getattr(info, "static_argnames", ())
        self._known: list[tuple[_Signature, JittedProgram]] = []
        self._differing: list[int | str] = []
        self._by_difference: dict[object, JittedProgram] = {}

    def add(self, args: Any, kwargs: Any, program: JittedProgram) -> None:
        signature = self._signature(args, kwargs, [*range(len(args)), *kwargs])
        self._known.append((signature, program))
        first = self._known[0][0]
        names = [name for name in first | signature if first.get(name) != signature.get(name)]
        entries = self._known[-1:]
        if new := [name for name in names if name not in self._differing]:
            self._differing += new
            self._by_difference, entries = {}, self._known
        for each, its_program in entries:
            self._by_difference[tuple(map(each.get, self._differing))] = its_program

    def find(self, args: Any, kwargs: Any) -> JittedProgram | None:
        if not self._differing:
            return self._by_difference.get(())
        signature = self._signature(args, kwargs, self._differing)
        return self._by_difference.get(tuple(map(signature.get, self._differing)))

    def _signature(self, args: Any, kwargs: Any, names: list[int | str]) -> _Signature:
        signature: _Signature = {}
        for name in names:
            if isinstance(name, int) and name < len(args):
                is_static = (
                    name in self._static_positions or name - len(args) in self._static_positions
                )
                value = args[name]
            elif name in kwargs:
                is_static, value = name in self._static_names, kwargs[name]
            else:
                continue
            if is_static:
                signature[name] = hash(value)  # The value itself may hold arrays.
            else:
                leaves, structure = jax.tree_util.tree_flatten(value)
                signature[name] = structure, tuple([_array_type(each) for each in leaves])
        return signature


def _array_type(leaf: Any) -> object:
    return getattr(leaf, "shape", ()), getattr(leaf, "dtype", None)


def _watch_ahead_of_time(listener: Listener) -> None:
    """`jit(f).lower(x).compile()` passes its trace from each stage to the next."""
    stages: Any = jax.stages
    traces: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
    programs: WeakKeyDictionary[Any, JittedProgram] = WeakKeyDictionary()

    def after(kind: type, name: str, hook: Callable[[Any, Any, float], None]) -> None:
        method = getattr(kind, name)

        @wraps(method)
        def watched(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            began = perf_counter()
            result = method(self, *args, **kwargs)
            try:
                if listener.is_on:
                    hook(self, result, began)
            except Exception as error:
                listener.failed(error)
            return result

        setattr(kind, name, watched)

    def pass_trace_on(stage: Any, next_stage: Any, began: float) -> None:
        listener.compiled(began, perf_counter())
        traces[next_stage] = stage if isinstance(stage, stages.Traced) else traces.get(stage)

    def called(compiled: Any, results: Any, began: float) -> None:
        if traced := traces.pop(compiled, None):
            programs[compiled] = JittedProgram(traced, results)
        program = programs.get(compiled)
        if program and program.has_work:
            listener.called(program, results, began)

    after(stages.Traced, "lower", pass_trace_on)
    after(stages.Lowered, "compile", pass_trace_on)
    after(stages.Compiled, "__call__", called)
