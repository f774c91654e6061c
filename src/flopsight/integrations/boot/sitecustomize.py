"""Python runs this at the start of every process under `flopsight run`.

The job's Python may be another, and older, than flopsight's, so this file asks little of it.
"""

import importlib.util
import os
import sys


def _load_flopsight(folder: str) -> None:
    """The launcher's own copy, without the other packages that lie beside it."""
    home = os.path.dirname(os.path.dirname(folder))
    spec = importlib.util.spec_from_file_location("flopsight", os.path.join(home, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["flopsight"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _say(text: str) -> None:
    """Write past Python's buffer, and only if standard error can take it now."""
    import contextlib
    import select

    with contextlib.suppress(Exception):
        if sys.stderr and (os.name == "nt" or select.select([], [2], [], 0)[1]):
            os.write(2, text.encode(errors="replace"))


def _main() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != folder]
    try:
        if "FLOPSIGHT_RUN" in os.environ and "flopsight" not in sys.modules:
            _load_flopsight(folder)
            importlib.import_module("flopsight.integrations.injected").arm()
    except Exception as error:
        sys.modules.pop("flopsight", None)
        _say(f"flopsight: {sys.executable} is not metered: {error!r}\n")
    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize") is None:
        sys.modules["sitecustomize"] = ours
    else:
        importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    _main()
