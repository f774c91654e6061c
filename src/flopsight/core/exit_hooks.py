"""Closing what is still open when the program ends."""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress

# Each callback, with whether the main thread registered it.
_callbacks: dict[Callable[[], None], bool] = {}


def at_exit(close: Callable[[], None]) -> None:
    _callbacks[close] = threading.current_thread() is threading.main_thread()


def cancel(close: Callable[[], None]) -> None:
    _callbacks.pop(close, None)


def _run_callbacks(only_main: bool) -> None:
    """Run the newest first. A callback may register or cancel others."""
    while due := [close for close, is_main in _callbacks.items() if is_main or not only_main]:
        newest = due[-1]
        del _callbacks[newest]
        newest()


# This runs before any library's `atexit` has shut it down, and in `multiprocessing` children, which
# never run `atexit`. Other threads may still be training then, so their callbacks wait.
with suppress(AttributeError, RuntimeError):
    threading._register_atexit(_run_callbacks, True)  # type: ignore[attr-defined]
atexit.register(_run_callbacks, False)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_callbacks.clear)
