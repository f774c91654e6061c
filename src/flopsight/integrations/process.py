"""Running a command as if nothing stood between it and its caller."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Any

from flopsight.integrations.signals import SignalRelay, ending_signals, fault_signals

_TICK_S = 0.25
_REPORT_GRACE_S = 3


def supervise(
    command: Sequence[str],
    env: Mapping[str, str],
    on_tick: Callable[[], None],
    on_exit: Callable[[int], None] | None = None,
) -> int:
    """Run `command`, and return its status, which is negative for a signal.

    `on_tick` is called a few times a second meanwhile. `on_exit` gets the status while signals are
    still caught, and handlers that it installs are kept. `OSError` means that it could not start.
    """
    # Unlike an Event, a SimpleQueue is safe to use in a signal handler.
    wakeups: SimpleQueue[None] = SimpleQueue()
    with _statuses_kept(), closing(SignalRelay(lambda: wakeups.put(None))) as relay:
        job = subprocess.Popen(command, env=env, close_fds=False)
        relay.job_started()

        def await_job() -> None:
            job.wait()
            wakeups.put(None)

        threading.Thread(target=await_job, daemon=True).start()
        while job.returncode is None:
            with suppress(Empty):
                wakeups.get(timeout=_TICK_S)
            relay.forward(job)
            with suppress(Exception):  # No fault of ours may leave the job an orphan.
                on_tick()
        if on_exit:
            on_exit(job.returncode)
        return job.returncode


@contextmanager
def _statuses_kept() -> Iterator[None]:
    """Where SIGCHLD is ignored, the kernel discards a child's status, and every job gives 0."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    is_ignored = sys.platform != "win32" and signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
    if not (is_ignored and in_main_thread):
        yield
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)


class StatusGuard:
    """Keeps the job's status for a launcher that is signalled while it reports.

    The report gets a few more seconds. Then the launcher ends as the job did, without it.
    """

    def __init__(self) -> None:
        self.returncode: int | None = None
        self._deadline: float | None = None
        self._numbers = ending_signals() - fault_signals()
        self._handlers_before: dict[int, Any] = {n: signal.getsignal(n) for n in self._numbers}

    def job_ended(self, returncode: int) -> None:
        self.returncode = returncode
        for number in self._numbers:
            signal.signal(number, self._signalled)

    def close(self, process_ends: bool) -> None:
        """Put the handlers back, or if the process is about to end, ignore signals until then."""
        for number, handler in self._handlers_before.items():
            signal.signal(number, signal.SIG_IGN if process_ends else handler or signal.SIG_DFL)
        if self._deadline is not None and sys.platform != "win32":
            signal.alarm(0)

    def _signalled(self, number: int, frame: FrameType | None) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + _REPORT_GRACE_S
            if sys.platform != "win32" and signal.SIGALRM in self._numbers:
                signal.alarm(_REPORT_GRACE_S)
        elif time.monotonic() >= self._deadline:
            os._exit(pass_on_status(self.returncode or 0))


def pass_on_status(returncode: int) -> int:
    """The exit status that stands for the job's. If a signal killed the job, it kills us too."""
    if returncode >= 0:
        return returncode
    number = -returncode
    if sys.platform != "win32":
        import resource

        # The launcher's core dump would replace the job's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number
