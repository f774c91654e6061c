"""Undoing what a trace leaves outside its copy of the model.

The copy runs the user's code, which may keep a tensor in a cache, a global or a helper object. One
from a trace has no data, and would break the user's next step. It may also draw random numbers, or
count its calls in a global.
"""

import dis
import random
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import _lru_cache_wrapper, partial
from types import FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from flopsight.counting.tracer.clone import cell_contents
from flopsight.counting.tracer.values import tensors_in
from flopsight.pytorch.patching import aside

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "flopsight", "pytest", "_pytest"}
_MOST_OBJECTS = 20_000
_MOST_ITEMS = 2000
_MOST_DEPTH = 6


@contextmanager
def isolate_from_job() -> Iterator[None]:
    """Run with gradients on and without compiling, and put the global random states back."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # Checking a distribution's arguments would read values.
        stack.enter_context(patch.object(torch.distributions.Distribution, "_validate_args", False))
        stack.enter_context(aside())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def undo_afterwards(module: nn.Module) -> Iterator[None]:
    """Put back any container that gained a tensor, and empty any cache that was filled."""
    snapshot = _ReachableSnapshot(module)
    try:
        yield
    finally:
        snapshot.restore()


class _ReachableSnapshot:
    """The containers, caches, counters and random generators that a model's code can reach."""

    def __init__(self, module: nn.Module) -> None:
        self._rewinds: list[Callable[[], object]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._cache_misses: dict[Any, int] = {}
        self._globals_ids: set[int] = set()
        queue = deque((value, 0) for value in _shared_with_clone(module))
        seen: set[int] = set()
        while queue and len(seen) < _MOST_OBJECTS:
            value, depth = queue.popleft()
            if id(value) not in seen and depth <= _MOST_DEPTH:
                seen.add(id(value))
                queue += ((child, depth + 1) for child in self._save(value))

    def restore(self) -> None:
        for rewind in self._rewinds:
            rewind()
        for container, before in self._containers:
            _restore_if_gained_tensor(container, before)
        for cache, misses in self._cache_misses.items():
            if cache.cache_info().misses != misses:
                cache.cache_clear()

    def _save(self, value: Any) -> list[Any]:
        """Save an object's state, and return the objects that it leads to.

        It goes by `type(value)`, since `isinstance` may run the code of a lazy proxy.
        """
        kind = type(value)
        if rewind := _generator_rewind(value):
            self._rewinds.append(rewind)
            return []
        if issubclass(kind, dict | list | deque):
            before = _copy_contents(value)
            if before is None:
                return []
            self._containers.append((value, before))
            return _items(before)
        if kind is _lru_cache_wrapper:
            if not _is_library(value.__module__):
                self._cache_misses[value] = value.cache_info().misses
            return []
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is tuple:
            return list(value[:_MOST_ITEMS])
        if _is_library(_home_of(value)) or issubclass(kind, nn.Module | torch.Tensor):
            return []
        if kind is FunctionType:
            return self._save_function(value)
        if issubclass(kind, type):
            self._containers.append((value, dict(vars(value))))
            return list(vars(value).values())
        attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else None
        return [attributes, kind]

    def _save_function(self, function: FunctionType) -> list[Any]:
        code, namespace = function.__code__, function.__globals__
        if id(namespace) not in self._globals_ids:
            self._globals_ids.add(id(namespace))
            self._containers.append((namespace, dict(namespace)))
        if dis.opmap["STORE_GLOBAL"] in code.co_code[::2]:
            stored = (op.argval for op in dis.get_instructions(code) if op.opname == "STORE_GLOBAL")
            counters = {n: namespace[n] for n in stored if type(namespace.get(n)) in (int, float)}
            self._rewinds.append(partial(namespace.update, counters))
        # Only the globals that the function names, since a file imports much that it never runs.
        named = map(namespace.get, code.co_names)
        cells = map(cell_contents, function.__closure__ or ())
        return [*named, *cells, function.__defaults__, getattr(function, "__wrapped__", None)]


def _shared_with_clone(module: nn.Module) -> list[Any]:
    """The attributes and classes through which a copy of a model may reach the user's objects."""
    modules = list(module.modules())
    attributes = [value for part in modules for value in vars(part).values()]
    in_dicts = [item for value in attributes if type(value) is dict for item in value.values()]
    shared = [v for v in attributes if not isinstance(v, int | float | str | dict | set | None)]
    classes = dict.fromkeys(kind for part in modules for kind in type(part).__mro__)
    return [*shared, *filter(_generator_rewind, in_dicts), *classes]


def _home_of(value: Any) -> object:
    """The name of the Python module that defines an object, or that it is."""
    kind = type(value)
    if kind is ModuleType:
        return value.__name__
    return value.__module__ if issubclass(kind, type | FunctionType) else kind.__module__


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _generator_rewind(value: Any) -> Callable[[], object] | None:
    """For a random generator, a function that puts it back to its present state."""
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if issubclass(kind, np.random.RandomState | torch.Generator):
        return partial(value.set_state, value.get_state())
    if issubclass(kind, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def _copy_contents(container: Any) -> dict[Any, Any] | list[Any] | None:
    """What is really stored, unless it is too much. A subclass's methods may compute its items."""
    base: Any = next(kind for kind in (dict, list, deque) if issubclass(type(container), kind))
    if base.__len__(container) > _MOST_ITEMS:
        return None
    return dict(dict.items(container)) if base is dict else list(base.__iter__(container))


def _items(contents: dict[Any, Any] | list[Any]) -> list[Any]:
    return list(contents.values() if isinstance(contents, dict) else contents)


def _restore_if_gained_tensor(container: Any, before: Any) -> None:
    is_class = isinstance(container, type)
    now = dict(vars(container)) if is_class else _copy_contents(container)
    old_ids = {id(item) for item in _items(before)}
    if not now or not tensors_in([item for item in _items(now) if id(item) not in old_ids]):
        return
    if isinstance(now, list):
        container.clear()
        container.extend(before)
        return
    for key, item in now.items():
        if key in before and item is before[key]:
            continue
        if is_class and key in before:
            setattr(container, key, before[key])
        elif is_class:
            delattr(container, key)
        elif key in before:
            container.update({key: before[key]})
        else:
            container.pop(key)
