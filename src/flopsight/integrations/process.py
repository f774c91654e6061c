"""Running a command as if nothing stood between it and its caller."""

import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_TICK_S = 0.25
_WITNESS_S = 0.1


class _Witness:
    """An idle process in the job's group. A signal that kills it has reached the job as well.

    A terminal or a scheduler signals the whole group, and a second Ctrl-C would abort the clean
    stop that the first began. So only a signal that the witness survives is passed on.
    """

    def __init__(self) -> None:
        self._process = self._start()

    @staticmethod
    def _start() -> subprocess.Popen[bytes] | None:
        with suppress(OSError):
            quiet = subprocess.DEVNULL
            command = ["/bin/sh", "-c", "ulimit -c 0; read _"]
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
        return None

    def saw(self, number: int) -> bool:
        if self._process is None:
            return False
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(_WITNESS_S)
            self.close()
            self._process = self._start()
            return status in (-number, 128 + number)
        return False

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


def supervise(command: Sequence[str], env: Mapping[str, str], tick: Callable[[], None]) -> int:
    """Returns the command's status, which is negative for a signal. `tick` is called meanwhile."""
    caught: list[int] = []
    with ExitStack() as stack:
        for name in _FORWARDED if threading.current_thread() is threading.main_thread() else ():
            # One that is ignored, as under nohup, stays ignored for the job too.
            if (number := getattr(signal, name, None)) and signal.getsignal(
                number
            ) != signal.SIG_IGN:
                before = signal.signal(number, lambda number, _: caught.append(number))
                stack.callback(signal.signal, number, before or signal.SIG_DFL)
        witness = _Witness()
        stack.callback(witness.close)
        job = subprocess.Popen(command, env=env, close_fds=False)
        ended = threading.Thread(target=job.wait, daemon=True)
        ended.start()
        while ended.is_alive():
            ended.join(_TICK_S)
            while caught:
                if not witness.saw(number := caught.pop(0)):
                    job.send_signal(number)
            tick()
        return job.returncode
