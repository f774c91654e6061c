"""When JAX's devices finish their work, learned without making the job wait.

JAX has no timing events. A thread waits for one small result of each call, and notes the time.
"""

import threading
from contextlib import suppress
from queue import SimpleQueue
from time import perf_counter, sleep
from typing import Any

import jax

from flopsight.meter.clock import DeviceMark

# A device that finishes nothing for so long, and for so many of its longest calls, is stuck.
_PATIENCE_S = 10.0
_PATIENCE_CALLS = 3
_POLL_S = 0.001
_NEWEST_ARRAYS = 32
# Between looks for a running array. Each look holds the GIL, so the pauses grow.
_PAUSES_S = (0.001, 0.004, 0.016, 0.064, 0)


class _Completion:
    """The end of one call on its devices. Its `moment` is set by the waiting thread."""

    moment = 0.0
    is_known = False


class _Event:
    """Like a CUDA event: the later of a moment on the host, and the end of the work before it."""

    def __init__(self, host_moment: float, work: _Completion, clock: "DeviceClock") -> None:
        self._host_moment, self._work, self._clock = host_moment, work, clock

    @property
    def moment(self) -> float:
        return max(self._host_moment, self._work.moment)

    def query(self) -> bool:
        return self._work.is_known

    def synchronize(self) -> None:
        self._clock.wait_for(self._work)

    def elapsed_time(self, end_event: Any, /) -> float:
        return float(1000 * (end_event.moment - self.moment))


class DeviceClock:
    """Marks moments on the devices' timeline, after the calls whose results it was given."""

    def __init__(self) -> None:
        self._latest = _Completion()
        self._latest.is_known = True
        self._queue: SimpleQueue[tuple[Any, _Completion] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last_end = self._longest_s = 0.0

    def follow(self, result: Any) -> None:
        """`result` is an array that the latest call makes, or None. It is held until ready."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._note_ends, name="flopsight", daemon=True)
            self._thread.start()
        self._latest = _Completion()
        self._queue.put((result, self._latest))

    def now(self) -> DeviceMark:
        return self.mark(perf_counter())

    def mark(self, host_moment: float) -> DeviceMark:
        mark = DeviceMark(host_moment)
        mark.event = _Event(host_moment, self._latest, self)
        return mark

    def wait(self) -> None:
        self.wait_for(self._latest)

    def wait_for(self, work: _Completion) -> None:
        began = perf_counter()
        while not work.is_known:
            patience_s = max(_PATIENCE_S, _PATIENCE_CALLS * self._longest_s)
            if perf_counter() - max(began, self._last_end) > patience_s:
                raise TimeoutError("the devices have not finished their last steps")
            sleep(_POLL_S)

    def close(self) -> None:
        self._queue.put(None)

    def _note_ends(self) -> None:
        while call := self._queue.get():
            start, ended = perf_counter(), [call[1]]
            has_waited = _has_waited_for(call[0])
            del call
            end = perf_counter()
            if not has_waited:
                later_calls, end = self._wait_for_all_calls()
                ended += later_calls
            for number, work in enumerate(ended, 1):
                work.moment = start + (end - start) * number / len(ended)
                work.is_known = True
            self._last_end, self._longest_s = end, max(self._longest_s, end - start)

    def _wait_for_all_calls(self) -> tuple[list[_Completion], float]:
        """A result that the job has donated cannot be waited for, and the newest array can.

        Returns the later calls that have then ended too, which are taken to have been equally long,
        and the moment of that end. While the job dispatches a call, its donated arguments are gone
        and its results do not exist yet. So one look that finds no running array proves nothing.
        """
        ended, first_look = [], perf_counter()
        for pause_s in _PAUSES_S:
            while not self._queue.empty():
                if call := self._queue.get():
                    ended.append(call[1])
            running = running_array(newest_arrays())
            if running is None:
                sleep(pause_s)
            elif _has_waited_for(running):
                return ended, perf_counter()
        return ended, first_look


def newest_arrays() -> list[Any]:
    """The results of the latest call are among them."""
    return [each for each in jax.live_arrays()[:_NEWEST_ARRAYS] if not each.is_deleted()]


def running_array(arrays: list[Any]) -> Any:
    """The smallest that is still being computed, if any is."""
    with suppress(RuntimeError):  # Another thread has donated one meanwhile.
        running = [each for each in arrays if not each.is_ready()]
        return min(running, key=lambda array: array.size, default=None)
    return arrays[0]


def _has_waited_for(array: Any) -> bool:
    """The job meets its own errors when it reads its results."""
    with suppress(Exception):
        array.block_until_ready()
        return True
    return False
