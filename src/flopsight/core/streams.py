"""Sharing the standard streams with a job, when they may be closed, full or broken."""

import os
import select
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from flopsight.core.safe_text import safe_message

_STDERR = 2


def print_diagnostic(message: str) -> None:
    """Print one line on standard error, or drop it if the stream cannot take it now.

    Secrets and control codes are taken out of it.
    """
    write(sys.stderr, f"flopsight: {safe_message(message)}\n")


def write(stream: TextIO | None, text: str, *, wait: bool = False) -> None:
    """Write `text`, and never raise. Only with `wait` does it wait for a slow reader.

    It goes past Python's buffer. Text that is left there fails again in the job's next `print`,
    and at exit, where it turns the status into 120.
    """
    if stream is None:  # The descriptor was closed when Python started.
        return
    with suppress(Exception):
        is_original = stream in (sys.__stdout__, sys.__stderr__)
        if not is_original:  # A notebook or a logger has replaced it.
            stream.write(text)
            stream.flush()
            return
        data = text.encode(stream.encoding, "replace")
        while data and _takes_output(stream.fileno(), wait):
            with suppress(BlockingIOError):
                data = data[os.write(stream.fileno(), data) :]


def _takes_output(descriptor: int, wait: bool) -> bool:
    """False for a full pipe, and for a broken one, whose SIGPIPE may kill the job."""
    if sys.platform == "win32":
        return True
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT)
    ready = poller.poll(None if wait else 0)
    return any(not events & (select.POLLERR | select.POLLHUP) for _, events in ready)


class _Placeholders:
    """Descriptors that stand in for closed standard ones, shared by the threads that need them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.descriptors: list[int] = []
        self.users = 0


_placeholders = _Placeholders()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_placeholders.reset)


@contextmanager
def standard_descriptors_reserved() -> Iterator[None]:
    """Keep files that are opened in this block off descriptors 0 to 2.

    A new file gets the lowest free number. In a job that was started with `2>&-`, the record would
    become its standard error.
    """
    with _placeholders.lock:
        while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= _STDERR:
            _placeholders.descriptors.append(descriptor)
        os.close(descriptor)
        _placeholders.users += 1
    try:
        yield
    finally:
        with _placeholders.lock:
            _placeholders.users -= 1
            while _placeholders.descriptors and not _placeholders.users:
                os.close(_placeholders.descriptors.pop())


def open_above_standard(path: Path, flags: int) -> int:
    """Open a file that stays open, on a descriptor above 2.

    Reserving is not enough for it. Another thread may have a file on a closed stream's number
    during the reservation, as during any import, and free that number just before this opens.
    """
    with standard_descriptors_reserved(), ExitStack() as low_descriptors:
        descriptor = os.open(path, flags, 0o666)
        while descriptor <= _STDERR:
            low_descriptors.callback(os.close, descriptor)
            descriptor = os.dup(descriptor)
        return descriptor
