"""Acting on a module once the job has imported it, without importing it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[Any], object]]] = {}


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """A fault in a later `action` must not break the job's import, so it is dropped."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(action)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        later = sys.meta_path[sys.meta_path.index(_Finder) + 1 :]
        found = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, found), None)
        loader: Any = spec and spec.loader
        if not hasattr(loader, "exec_module") or isinstance(loader, type):
            return spec
        execute = loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            for action in _waiting.pop(module.__name__, ()):
                with suppress(Exception):
                    action(module)

        loader.exec_module = execute_then_act
        return spec
