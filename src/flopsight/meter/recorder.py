"""Cutting a stream of steps into windows of work and time."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from flopsight.analysis.timeline import SINGLE_STEPS
from flopsight.core.run import End, Line, RankLog, Window, merged
from flopsight.meter import clock
from flopsight.meter.batches import Batch
from flopsight.meter.tally import Recipe, Tally

DATA = "data"
BLOCKED = " blocked"  # No phase can have this name.

# A window lasts a sixtieth of the run so far, within these bounds: a short run has detail, and a
# day is under 2,000 lines.
_SHORTEST_S = 1.0
_LONGEST_S = 60.0
_MOST_IN_MEMORY = 2048

Interval = tuple[str, float, float]


@dataclass
class _Open:
    """A window whose times or counts may still be on the device."""

    start: float
    end: float = 0.0
    steps: int = 0
    tally: Tally = field(default_factory=Tally)
    seconds: dict[str, float] = field(default_factory=dict)
    on_device: list[Interval] = field(default_factory=list)
    profiled: bool = False


class Recorder:
    """Steps are timed back to back: each ends where the next begins, named phases aside.

    `added` and `intervals` hold what has happened since the last step, and join a window with the
    next one. A device's events are polled from the job's own thread, since a query from another
    would break a CUDA graph that is being captured.
    """

    def __init__(self, since_s: float = 0.0) -> None:
        self.log = RankLog(started=time.time() - since_s)
        self.listeners: list[Callable[[Line], None]] = []
        self.recipe = Recipe()
        self.now: clock.Clock = perf_counter
        self.origin = self.last = perf_counter() - since_s
        self.added: list[tuple[Batch | None, Any, int | float | None]] = []
        self.intervals: list[Interval] = []
        self.steps = 0
        self.window = _Open(self.origin)
        self._due = 0.0
        self._closed: deque[_Open] = deque()

    def step(self, now: float) -> None:
        if self.added or self.intervals:
            self._absorb(now)
        self.window.steps += 1
        self.last = now
        if now >= self._due:
            self.cut()
        elif self._closed:
            self._settle(wait=False)

    def _absorb(self, until: float) -> None:
        window = self.window
        for work in self.added:
            window.tally.add(*work)
        self.added.clear()
        later = [interval for interval in self.intervals if interval[1] >= until]
        for interval in self.intervals[: len(self.intervals) - len(later)]:
            name, start, end = interval
            if isinstance(start, clock.DeviceMark) and isinstance(end, clock.DeviceMark):
                window.on_device.append(interval)
            else:
                window.seconds[name] = window.seconds.get(name, 0.0) + end - start
        self.intervals[:] = later

    def cut(self, wait: bool = False) -> None:
        """End the window at the last step."""
        if self.window.steps:
            self.steps += self.window.steps
            self._end_window(self.last)
            length = min(_LONGEST_S, max(_SHORTEST_S, (self.last - self.origin) / 60))
            self._due = self.last + length * (self.steps >= SINGLE_STEPS)
        self._settle(wait)

    def finish(self) -> None:
        self.cut()
        now = self.now()
        if self.added or self.intervals:
            self._absorb(float("inf"))
            self._end_window(now)
        self._settle(wait=True)
        self.emit(End(end_s=round(perf_counter() - self.origin, 6)))

    def so_far(self) -> RankLog:
        """The log as if the run had ended with its last step and the phases since."""
        if self.log.end_s is not None:
            return self.log
        end_s = self.last - self.origin
        since = [
            Window(end_s=end_s, phases={name: end - start})
            for name, start, end in self.intervals
            if name not in (DATA, BLOCKED)
        ]
        end_s += sum(merged(since).phases.values())
        return replace(self.log, windows=[*self.log.windows, *since], end_s=end_s)

    def _end_window(self, end: float) -> None:
        self.window.end = end
        self.window.tally.send()
        self._closed.append(self.window)
        self.window = _Open(end, profiled=self.window.profiled)

    def _settle(self, wait: bool) -> None:
        while self._closed:
            window = self._closed[0]
            marks = [window.end, *(mark for _, *ends in window.on_device for mark in ends)]
            if not (all(clock.reached(m, wait) for m in marks) and window.tally.arrived(wait)):
                return
            self._closed.popleft()
            self.emit(self._measured(window))

    def _measured(self, window: _Open) -> Window:
        phases = window.seconds
        for name, start, end in window.on_device:
            phases[name] = phases.get(name, 0.0) + clock.between(start, end)
        data_s, blocked_s = phases.pop(DATA, 0.0), phases.pop(BLOCKED, 0.0)
        step_s = max(0.0, clock.between(window.start, window.end) - sum(phases.values()))
        step_s *= window.steps > 0
        return Window(
            end_s=round(window.end - self.origin, 6),
            steps=window.steps,
            step_s=round(step_s, 9),
            data_s=round(min(data_s, step_s), 9),
            blocked_s=round(min(blocked_s, step_s), 9),
            micro_batches=window.tally.calls,
            counts=window.tally.counts(self.recipe),
            phases={name: round(seconds, 9) for name, seconds in phases.items()},
            profiled=window.profiled,
        )

    def emit(self, line: Line) -> None:
        self.log.add(line)
        if len(self.log.windows) > _MOST_IN_MEMORY:
            self._thin()
        for listener in self.listeners:
            listener(line)

    def _thin(self) -> None:
        """Join neighbours in memory, so that it stays flat. The file keeps every window."""
        kept, rest = self.log.windows[: 4 * SINGLE_STEPS], self.log.windows[4 * SINGLE_STEPS :]
        for index in range(0, len(rest), 2):
            pair = rest[index : index + 2]
            kept += pair if any(window.profiled for window in pair) else [merged(pair)]
        self.log.windows = kept
