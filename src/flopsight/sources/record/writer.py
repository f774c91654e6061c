"""Appending to a record from a thread, so that a slow disk never holds up a step."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from flopsight.core.record import RankLog, RecordLine
from flopsight.sources.record.folder import AttemptPlace, create
from flopsight.sources.record.format import encode, header

_CLOSE_TIMEOUT_S = 5.0


class RecordWriter:
    """Writes one rank's record. Each line reaches the kernel at once, so it outlives a kill.

    After an error, which goes to `on_fault`, lines are dropped, and the file stays readable.
    """

    def __init__(
        self,
        find_place: Callable[[], AttemptPlace],
        log: RankLog,
        on_fault: Callable[[Exception], None],
        on_open: Callable[[Path], None] | None = None,
    ) -> None:
        self._on_open = on_open
        self.path: Path | None = None
        self._queue: SimpleQueue[RecordLine | threading.Event | None] = SimpleQueue()
        self._failed = False
        self._thread = threading.Thread(
            target=self._work,
            args=(find_place, log, on_fault),
            name="flopsight-record",
            daemon=True,
        )
        self._thread.start()

    def write(self, line: RecordLine) -> None:
        if not self._failed:
            self._queue.put(line)

    def flush(self, within_s: float = _CLOSE_TIMEOUT_S) -> bool:
        """Wait briefly for the lines so far. Returns whether the file has them all."""
        if self._thread.is_alive():
            done = threading.Event()
            self._queue.put(done)
            return done.wait(within_s) and not self._failed
        return not self._failed

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _work(
        self,
        find_place: Callable[[], AttemptPlace],
        log: RankLog,
        on_fault: Callable[[Exception], None],
    ) -> None:
        try:
            self.path, descriptor = create(find_place(), log.rank)
            with os.fdopen(descriptor, "wb", buffering=0) as file:
                self._append(file.fileno(), header(log))
                if self._on_open:
                    self._on_open(self.path)
                while (item := self._queue.get()) is not None:
                    if isinstance(item, threading.Event):
                        item.set()
                    else:
                        self._append(file.fileno(), encode(item))
        except Exception as error:
            self._failed = True
            on_fault(error)
            while not self._queue.empty():
                if isinstance(item := self._queue.get(), threading.Event):
                    item.set()

    @staticmethod
    def _append(descriptor: int, data: bytes) -> None:
        while data:
            data = data[os.write(descriptor, data) :]
