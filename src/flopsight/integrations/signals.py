"""Passing the launcher's signals on to the job, each one once."""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

# These cannot be caught, or do not end a process.
_NOT_ENDING = "KILL STOP CHLD CONT URG WINCH INFO TSTP TTIN TTOU"
# These are for the job even if the program that calls `flopsight.run` handles them.
_ALWAYS_THE_JOBS = "INT TERM HUP QUIT USR1 USR2"
# After a real fault, a handler that returns would repeat it for ever. So these are blocked and
# polled: the kernel then holds one that was sent, and still ends the process on a real one.
_FAULTS = "SEGV BUS FPE ILL"

# A scheduler signals a job's processes one by one, and needs a moment to reach them all.
_SPREAD_S = 0.1
_ANSWER_S = 1.0
# It prints each signal that it gets, and a dot for each line of input. A signal interrupts `read`.
_WITNESS_SCRIPT = """
for number; do trap "echo $number; interrupted=1" $number; done
while interrupted=; if read _; then echo .; else [ "$interrupted" ]; fi; do :; done
"""


def _numbers(names: str) -> set[int]:
    numbers = (getattr(signal, f"SIG{name}", None) for name in names.split())
    return {number for number in numbers if number is not None}


def fault_signals() -> set[int]:
    return _numbers(_FAULTS)


def ending_signals() -> set[int]:
    """The signals that would end this process, and that this thread can catch.

    One that is ignored, as under nohup, is left out, and so stays ignored for the job too.
    """
    if threading.current_thread() is not threading.main_thread():
        return set()
    numbers = set()
    for number in set(signal.valid_signals()) - _numbers(_NOT_ENDING):
        handler = signal.getsignal(number)
        is_the_jobs = number in _numbers(_ALWAYS_THE_JOBS) and handler != signal.SIG_IGN
        if handler == signal.SIG_DFL or is_the_jobs:
            numbers.add(int(number))
    return numbers


class SignalRelay:
    """Catches signals from now until `close`, and calls `wake` for each.

    A terminal or a scheduler signals the whole process group, job included, and a second Ctrl-C
    would abort the clean stop that the first began. So only a signal that the witness did not get
    is passed on.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._numbers = ending_signals()
        self._caught: list[int] = []
        self._blocked: set[int] = set()
        self._witness: _Witness | None = None
        self._handlers_before: dict[int, Any] = {
            number: signal.signal(number, self._catch) for number in self._numbers
        }

    def job_started(self) -> None:
        """This comes after the start, since a job would inherit blocked signals."""
        if sys.platform == "win32" or not self._numbers:
            return
        self._witness = _Witness(self._numbers)
        faults = self._numbers & fault_signals()
        self._blocked = faults - set(signal.pthread_sigmask(signal.SIG_BLOCK, faults))
        for number in faults:
            signal.signal(number, signal.SIG_DFL)

    def forward(self, job: subprocess.Popen[bytes]) -> None:
        """Send the job what was caught since the last call, unless it has it already."""
        if not (caught := self._take_caught()):
            return
        time.sleep(_SPREAD_S)
        delivered = self._witness.signals_seen() if self._witness else set()
        if not _shares_our_group(job):
            delivered = set()
        # What came during the wait is judged now if the witness has just reported it.
        later = self._take_caught()
        self._caught += [number for number in later if number not in delivered]
        for number in caught:
            if number not in delivered:
                with suppress(OSError):
                    job.send_signal(number)
        if self._caught:
            self._wake()

    def close(self) -> None:
        if self._witness:
            self._witness.close()
        if self._blocked:
            self._take_caught()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self._blocked)
        for number, handler in self._handlers_before.items():
            if signal.getsignal(number) == self._catch:
                signal.signal(number, handler or signal.SIG_DFL)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        self._caught.append(number)
        self._wake()

    def _take_caught(self) -> list[int]:
        caught, self._caught = self._caught, []
        if self._blocked:
            caught += [signal.sigwait([number]) for number in self._blocked & signal.sigpending()]
        return caught


class _Witness:
    """An idle shell in the job's process group. A signal that reaches it has reached the job."""

    def __init__(self, numbers: set[int]) -> None:
        self._command = ["/bin/sh", "-c", _WITNESS_SCRIPT, "sh", *map(str, numbers)]
        self._shell: subprocess.Popen[bytes] | None = None
        self._start()

    def signals_seen(self) -> set[int]:
        """Those that it has got since the last call."""
        shell, answer = self._shell, b""
        if not (shell and shell.stdin and shell.stdout):
            return set()
        if (status := shell.poll()) is not None:  # The signal came before its traps were set.
            self.close()
            self._start()
            return {-status}
        with suppress(OSError, ValueError):
            shell.stdin.write(b"\n")
            while b"." not in answer and select.select([shell.stdout], [], [], _ANSWER_S)[0]:
                if not (more := shell.stdout.read(4096)):
                    break
                answer += more
        return {int(word) for word in answer.split() if word.isdigit()}

    def close(self) -> None:
        shell, self._shell = self._shell, None
        if shell:
            shell.kill()
            shell.communicate()

    def _start(self) -> None:
        pipe = subprocess.PIPE
        with suppress(OSError):
            self._shell = subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0, env={}
            )


def _shares_our_group(job: subprocess.Popen[bytes]) -> bool:
    """`timeout` and `setsid` move to a group of their own, which a terminal does not signal."""
    try:
        return sys.platform == "win32" or os.getpgid(job.pid) == os.getpgrp()
    except OSError:
        return True
