"""Taking back what a trace leaves outside its copy of the model.

The copy runs the user's code, which may keep a tensor in a cache, a global or a helper object. One
from a trace has no data, and would break the user's next step. It may also draw random numbers, or
count its calls in a global.
"""

import dis
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import _lru_cache_wrapper, partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from flopsight.counting.tracer.values import tensors_in

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "flopsight", "pytest", "_pytest"}
_MOST_OBJECTS = 20_000
_MOST_ITEMS = 2000
_DEEPEST = 6


def _package(name: object) -> str:
    return str(name).partition(".")[0]


class _Holders:
    """Containers and caches that the model's code can reach, as they were."""

    def __init__(self, module: nn.Module) -> None:
        self.containers: list[tuple[Any, Any]] = []
        self.caches: list[tuple[Any, int]] = []
        self.undo: list[Callable[[], object]] = []
        self._files: set[int] = set()
        parts = list(module.modules())
        kinds = list(dict.fromkeys(kind for part in parts for kind in type(part).__mro__))
        own = [value for part in parts for value in vars(part).values()]
        own += [v for each in own if type(each) is dict for v in each.values() if _rewind(v)]
        own = list(filter(_is_shared, own))
        queue = deque((value, 0) for value in (*own, *kinds))
        seen: set[int] = set()
        while queue and len(seen) < _MOST_OBJECTS:
            value, depth = queue.popleft()
            if id(value) not in seen and depth <= _DEEPEST:
                seen.add(id(value))
                queue += ((inner, depth + 1) for inner in self._visit(value))

    def _visit(self, value: Any) -> list[Any]:
        kind = type(value)
        if rewind := _rewind(value):
            self.undo.append(rewind)
            return []
        if issubclass(kind, dict | list | deque):
            before = _contents(value)
            if before is None:
                return []
            self.containers.append((value, before))
            return list(before.values() if isinstance(before, dict) else before)
        if kind is _lru_cache_wrapper:
            if _package(value.__module__) not in _LIBRARIES:
                self.caches.append((value, value.cache_info().misses))
            return []
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is tuple:
            return list(value[:_MOST_ITEMS])
        named = issubclass(kind, type | FunctionType)
        origin = value.__name__ if kind is ModuleType else (value if named else kind).__module__
        if _package(origin) in _LIBRARIES or issubclass(kind, nn.Module | torch.Tensor):
            return []
        if kind is FunctionType:
            # Only what the function names, since a file imports much that it never runs.
            used = (value.__globals__.get(name) for name in value.__code__.co_names)
            if id(value.__globals__) not in self._files:
                self._files.add(id(value.__globals__))
                self.containers.append((value.__globals__, dict(value.__globals__)))
            self._keep_counters(value)
            cells = []
            for cell in value.__closure__ or ():
                with suppress(ValueError):
                    cells.append(cell.cell_contents)
            return [*used, *cells, value.__defaults__, getattr(value, "__wrapped__", None)]
        if issubclass(kind, type):
            self.containers.append((value, dict(vars(value))))
            return list(vars(value).values())
        attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else None
        return [attributes, kind]

    def _keep_counters(self, function: FunctionType) -> None:
        code, names = function.__code__, function.__globals__
        if dis.opmap["STORE_GLOBAL"] in code.co_code[::2]:
            stored = (op.argval for op in dis.get_instructions(code) if op.opname == "STORE_GLOBAL")
            numbers = {n: names[n] for n in stored if type(names.get(n)) in (int, float)}
            self.undo.append(partial(names.update, numbers))


def _rewind(value: Any) -> Callable[[], object] | None:
    """For a random generator, what puts it back to its present state."""
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if issubclass(kind, np.random.RandomState | torch.Generator):
        return partial(value.set_state, value.get_state())
    if issubclass(kind, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def _contents(container: Any) -> dict[Any, Any] | list[Any] | None:
    """What is really stored. A subclass's own methods may load or compute their items."""
    base: Any = next(kind for kind in (dict, list, deque) if issubclass(type(container), kind))
    if base.__len__(container) > _MOST_ITEMS:
        return None
    return dict(dict.items(container)) if base is dict else list(base.__iter__(container))


def _is_shared(value: object) -> bool:
    return not isinstance(value, int | float | str | dict | set | None)


def _restore(container: Any, before: Any) -> None:
    is_class = isinstance(container, type)
    now: Any = (dict(vars(container)) if is_class else _contents(container)) or type(before)()
    items = list(now.values() if isinstance(before, dict) else now)
    old = {id(item) for item in (before.values() if isinstance(before, dict) else before)}
    if not tensors_in([item for item in items if id(item) not in old]):
        return
    if not isinstance(before, dict):
        container.clear()
        container.extend(before)
        return
    for key in now:
        if key not in before:
            delattr(container, key) if is_class else container.pop(key)
        elif now[key] is not before[key]:
            setattr(container, key, before[key]) if is_class else container.update(
                {key: before[key]}
            )


@contextmanager
def taken_back(module: nn.Module) -> Iterator[None]:
    """A container that gained a tensor is put back, and a cache that was filled is emptied."""
    holders = _Holders(module)
    try:
        yield
    finally:
        for undo in holders.undo:
            undo()
        for container, before in holders.containers:
            _restore(container, before)
        for cache, misses in holders.caches:
            if cache.cache_info().misses != misses:
                cache.cache_clear()
