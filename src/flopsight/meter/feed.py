"""Handing figures to a sink from a thread, so that a slow or broken one never holds up a step."""

import threading
from collections import deque
from collections.abc import Callable

from flopsight.analysis.live import Figures

Sink = Callable[[Figures], object]

_MOST_WAITING = 256


class Feed:
    """A sink that falls behind loses its oldest figures. One that fails is tried again.

    `is_chosen` is asked once, in the feed's thread. If it says no, the sink is never called.
    """

    def __init__(
        self,
        sink: Sink,
        on_fault: Callable[[Exception], None],
        is_chosen: Callable[[], bool] = lambda: True,
    ) -> None:
        self.sink, self._on_fault, self._is_chosen = sink, on_fault, is_chosen
        self._waiting: deque[Figures] = deque(maxlen=_MOST_WAITING)
        self._wake = threading.Semaphore(0)
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="flopsight-sink", daemon=True)
        self._thread.start()

    def put(self, figures: Figures) -> None:
        self._waiting.append(dict(figures))
        self._wake.release()

    def close(self) -> None:
        self._closed = True
        self._wake.release()

    def ended(self, within_s: float) -> bool:
        self._thread.join(max(0.0, within_s))
        return not self._thread.is_alive()

    def _work(self) -> None:
        try:
            if not self._is_chosen():
                return
        except Exception as error:
            self._on_fault(error)
            return
        while self._waiting or not self._closed:
            if self._waiting:
                self._try(self.sink, self._waiting.popleft())
            else:
                self._wake.acquire()
        if close := getattr(self.sink, "close", None):
            self._try(close)

    def _try(self, action: Callable[..., object], *args: object) -> None:
        try:
            action(*args)
        except Exception as error:
            self._on_fault(error)
