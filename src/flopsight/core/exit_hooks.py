"""Closing what is still open when the program ends."""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress

_open: dict[Callable[[], None], bool] = {}


def at_exit(close: Callable[[], None]) -> None:
    _open[close] = threading.current_thread() is threading.main_thread()


def cancel(close: Callable[[], None]) -> None:
    _open.pop(close, None)


def _run(only_main: bool) -> None:
    while due := [close for close, main in _open.items() if main or not only_main]:
        del _open[due[-1]]
        due[-1]()


def _register() -> None:
    # This comes before any library's `atexit` has shut it down, and in `multiprocessing` children,
    # which never run `atexit`. Other threads may still be training then, so theirs wait.
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(_run, True)  # type: ignore[attr-defined]
    atexit.register(_run, False)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_open.clear)


_register()
