"""Acting on a module once the job has imported it, without importing it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[Any], object]]] = {}


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Call `action` with the module `name`: now if it is loaded, and else once it is.

    An error in a deferred `action` is dropped, since it must not break the job's import.
    """
    if name in sys.modules:
        action(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(action)
    if _HookFinder not in sys.meta_path:
        sys.meta_path.insert(0, _HookFinder)


class _HookFinder:
    """An import finder that lets the others find a module, and then wraps its loader."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        finders = sys.meta_path[sys.meta_path.index(_HookFinder) + 1 :]
        specs = (f.find_spec(name, path, target) for f in finders if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        loader: Any = spec.loader if spec else None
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
