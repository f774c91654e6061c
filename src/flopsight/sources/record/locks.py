"""Marking a run as in use, so that no other job resumes it meanwhile.

Each process that works on a run has a shared POSIX lock on the file `.lock` in its folder. The
kernel drops such a lock when the process dies, and forked loader workers do not inherit it. On a
file system without locks, every run looks free.

No process can take a lock for another. So a job *reserves* its run for its launcher, with a small
file that stands until the launcher has its own lock, or for ten seconds at most.
"""

import errno
import json
import os
import sys
import threading
import time
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path

from flopsight.core.process_id import ProcessId
from flopsight.core.streams import open_above_standard, standard_descriptors_reserved

if sys.platform != "win32":
    import fcntl

_LOCK_FILE = ".lock"
# A launcher that was killed on another machine leaves its reservation behind.
_RESERVATION_LASTS_S = 10.0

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


def reserve(run: Path, process: ProcessId) -> None:
    """Keep `run` in use until `process` has had time to `hold` it."""
    with suppress(OSError), standard_descriptors_reserved():
        _reservation_file(run, process).write_text(json.dumps(process))


def cancel_reservation(run: Path, process: ProcessId) -> None:
    with suppress(OSError):
        _reservation_file(run, process).unlink()


def remove_files(run: Path) -> None:
    """Remove the lock and the reservations of a run that has no record."""
    for path in run.glob(f"{_LOCK_FILE}*"):
        path.unlink(missing_ok=True)


def _reservation_file(run: Path, process: ProcessId) -> Path:
    return run / f"{_LOCK_FILE}-{process.pid}-{zlib.crc32(os.fsencode(process.space)):08x}"


def _is_reserved(run: Path) -> bool:
    for path in run.glob(f"{_LOCK_FILE}-*"):
        with suppress(OSError, TypeError, ValueError), standard_descriptors_reserved():
            is_recent = time.time() - path.stat().st_mtime < _RESERVATION_LASTS_S
            if is_recent and not ProcessId(*json.loads(path.read_text())).has_ended():
                return True
    return False


def _lock(run: Path, only_if_free: bool) -> None:
    if sys.platform == "win32":
        return
    if run not in _descriptors:
        _descriptors[run] = open_above_standard(run / _LOCK_FILE, os.O_RDWR | os.O_CREAT)
    is_reserved = False
    if only_if_free:
        fcntl.lockf(_descriptors[run], fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Under this lock, no reservation is made and none is turned into a lock.
        is_reserved = _is_reserved(run)
    fcntl.lockf(_descriptors[run], fcntl.LOCK_SH)
    if is_reserved:
        raise BlockingIOError(errno.EAGAIN, "the run is reserved")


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
