"""Naming a process, so that another one can tell whether it has ended."""

import os
import sys
from contextlib import suppress
from typing import NamedTuple


class ProcessId(NamedTuple):
    """`space` names the machine and the container, within which `pid` has its meaning."""

    pid: int
    space: str

    def has_ended(self) -> bool:
        """False if that cannot be told, as for a process on another machine."""
        if sys.platform == "win32" or self.space != _pid_space():
            return False
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False


def this_process() -> ProcessId:
    return ProcessId(os.getpid(), _pid_space())


def _pid_space() -> str:
    if sys.platform == "win32":
        return ""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{os.uname().nodename} {namespace}"
