"""The live line. The launcher draws it from the record, so it costs the job nothing."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from flopsight.analysis.records.live_figures import LiveTotals
from flopsight.core import streams
from flopsight.core.errors import InputError
from flopsight.core.record import Interval
from flopsight.reports.wording.summary import live_line
from flopsight.sources.record.folder import place_of
from flopsight.sources.record.format import RecordTail

_PLAIN_EVERY_S = 60.0
_SAVE, _RESTORE = "\0337", "\0338"


class LiveLine:
    """The job's latest figures: on a terminal's last row, or else as a plain line each minute."""

    def __init__(self) -> None:
        self._tail: RecordTail | None = None
        self._live: LiveTotals | None = None
        is_tty = sys.stderr is not None and sys.stderr.isatty()
        self._is_terminal = is_tty and os.environ.get("TERM", "dumb") != "dumb"
        self._rows = 0
        self._due = 0.0

    def update(self, records: list[Path]) -> None:
        """Draw what is new in the job's `records`, of which the last is the latest."""
        with suppress(OSError, InputError):
            if text := self._new_figures(records):
                self._draw(text)

    def close(self) -> None:
        if self._rows:
            give_row_back = f"{_SAVE}\033[r\033[{self._rows};1H\033[2K{_RESTORE}"
            streams.write(sys.stderr, give_row_back, wait=True)

    def _new_figures(self, records: list[Path]) -> str | None:
        # Any rank will do, but one of the latest attempt.
        attempt = place_of(records[-1])
        latest = min(path for path in records if place_of(path) == attempt)
        if self._tail is None or place_of(self._tail.path) != attempt:
            self._tail, self._live = RecordTail(latest), None
        intervals = [line for line in self._tail.read() if isinstance(line, Interval)]
        if not (intervals and (log := self._tail.log)):
            return None
        if self._live is None:
            self._live = LiveTotals(log.rank, log.world_size)
            self._live.add(log.basis, [intervals.pop(0)])  # The first step is warm-up.
        figures = self._live.add(log.basis, intervals) if intervals else {}
        return live_line(figures) if "step_time_s" in figures else None

    def _draw(self, text: str) -> None:
        size = os.get_terminal_size(sys.stderr.fileno()) if self._is_terminal else None
        if size is None or size.lines < 3:
            if time.monotonic() >= self._due:
                self._due = time.monotonic() + _PLAIN_EVERY_S
                streams.write(sys.stderr, f"{text}\n")
            return
        if size.lines != self._rows:
            self._rows = size.lines
            keep_last_row = f"\033D\033M{_SAVE}\033[1;{size.lines - 1}r{_RESTORE}"
            streams.write(sys.stderr, keep_last_row)
        line = f"\033[{size.lines};1H\033[2K\033[7m{text[: size.columns - 1]}\033[0m"
        streams.write(sys.stderr, f"{_SAVE}{line}{_RESTORE}")
