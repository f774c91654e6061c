"""Marking a run as in use, so that no other job resumes it meanwhile.

Each process that works on a run has a shared POSIX lock on the file `.lock` in its folder. The
kernel drops such a lock when the process dies, and forked loader workers do not inherit it. On a
file system without locks, every run looks free.
"""

import errno
import os
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

from flopsight.core.streams import standard_descriptors_reserved

if sys.platform != "win32":
    import fcntl

LOCK_FILE = ".lock"

# Closing any descriptor of a file drops the process's lock on it, so holders share one.
_descriptors: dict[Path, int] = {}
_holders: Counter[Path] = Counter()
_mutex = threading.Lock()


def hold(run: Path, *, only_if_free: bool = False) -> bool:
    """Mark `run` as in use until `release`.

    With `only_if_free`, it returns False and holds nothing if another process uses the run. Of two
    processes that ask at once, one gets it.
    """
    run = run.resolve()
    with _mutex:
        try:
            _lock(run, only_if_free)
        except OSError as error:
            is_taken = error.errno in (errno.EAGAIN, errno.EACCES) and run in _descriptors
            if is_taken and only_if_free:
                _close_if_unheld(run)
                return False
        _holders[run] += 1
        return True


def release(run: Path) -> None:
    run = run.resolve()
    with _mutex:
        if _holders[run]:
            _holders[run] -= 1
        _close_if_unheld(run)


def _lock(run: Path, only_if_free: bool) -> None:
    if sys.platform == "win32":
        return
    if run not in _descriptors:
        with standard_descriptors_reserved():
            _descriptors[run] = os.open(run / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
    if only_if_free:
        fcntl.lockf(_descriptors[run], fcntl.LOCK_EX | fcntl.LOCK_NB)
    fcntl.lockf(_descriptors[run], fcntl.LOCK_SH)


def _close_if_unheld(run: Path) -> None:
    if not _holders[run] and run in _descriptors:
        with suppress(OSError):
            os.close(_descriptors.pop(run))


def _forget_after_fork() -> None:
    global _mutex
    _mutex = threading.Lock()
    _descriptors.clear()
    _holders.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_after_fork)
