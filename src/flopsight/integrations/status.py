"""The live line. The launcher draws it from the record, so it costs the job nothing."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from flopsight.analysis.live import Live
from flopsight.core.errors import InputError
from flopsight.core.run import Interval
from flopsight.record.format import Tail
from flopsight.render.wording import live

_PLAIN_EVERY_S = 60.0
_SAVE, _RESTORE = "\0337", "\0338"


class Status:
    """On a terminal it keeps the last row, under the job's output. Elsewhere it is a plain line."""

    def __init__(self, markers: Path) -> None:
        self._markers = markers
        self._tail: Tail | None = None
        self._live: Live | None = None
        self._is_terminal = sys.stderr.isatty() and os.environ.get("TERM", "dumb") != "dumb"
        self._rows = 0
        self._due = 0.0

    def update(self) -> None:
        with suppress(OSError, InputError):
            if text := self._news():
                self._draw(text)

    def close(self) -> None:
        if self._rows:
            with suppress(OSError):
                self._write(f"{_SAVE}\033[r\033[{self._rows};1H\033[2K{_RESTORE}")

    def _news(self) -> str | None:
        # Any rank will do, but one of the latest attempt.
        if not (records := records_in(self._markers)):
            return None
        latest = min(path for path in records if _attempt(path) == _attempt(records[-1]))
        if self._tail is None or _attempt(self._tail.path) != _attempt(latest):
            self._tail, self._live = Tail(latest), None
        windows = [line for line in self._tail.read() if isinstance(line, Interval)]
        if not (windows and (log := self._tail.log)):
            return None
        if self._live is None:
            self._live = Live(log.rank, log.world_size)
            self._live.add(log.basis, [windows.pop(0)])  # The first step is warm-up.
        figures = self._live.add(log.basis, windows) if windows else {}
        return live(figures) if "step_time_s" in figures else None

    def _draw(self, text: str) -> None:
        size = os.get_terminal_size(sys.stderr.fileno()) if self._is_terminal else None
        if size is None or size.lines < 3:
            if time.monotonic() >= self._due:
                self._due = time.monotonic() + _PLAIN_EVERY_S
                self._write(f"{text}\n")
            return
        if size.lines != self._rows:
            self._rows = size.lines
            self._write(f"\033D\033M{_SAVE}\033[1;{size.lines - 1}r{_RESTORE}")
        line = f"\033[{size.lines};1H\033[2K\033[7m{text[: size.columns - 1]}\033[0m"
        self._write(f"{_SAVE}{line}{_RESTORE}")

    @staticmethod
    def _write(text: str) -> None:
        sys.stderr.write(text)
        sys.stderr.flush()


def records_in(markers: Path) -> list[Path]:
    """The files that the job's processes have opened, the earliest first."""
    return [marker.readlink() for marker in sorted(markers.iterdir())]


def _attempt(path: Path) -> tuple[Path, str]:
    return path.parent, path.name.partition(".")[0]
