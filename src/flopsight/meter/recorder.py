"""Cutting a stream of steps into windows of work and time."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import itemgetter
from time import perf_counter
from typing import Any

from flopsight.core.record import EndLine, Interval, RankLog, RecordLine, merge_intervals
from flopsight.core.steady_state import MOST_WARM_UP_INTERVALS
from flopsight.meter import clock
from flopsight.meter.batches import Batch
from flopsight.meter.tally import BatchTally, CountingRecipe
from flopsight.meter.work_tally import WorkTally

DATA = "data"
METER = "meter"
COMPILATION = "compilation"
BLOCKED = " blocked"  # No phase can have this name.

# A window lasts a sixtieth of the run so far, within these bounds: a short run has detail, and a
# day is under 2,000 lines. Nor has it more than an eighth of the steps so far.
_SHORTEST_S = 3.0
_LONGEST_S = 60.0
_MOST_IN_MEMORY = 2048
_MOST_WAITS = 2**14
# On a device, timing a wait for other ranks takes two events, and a step may have thousands.
_WAITS_EVERY = 8
# Long enough for the kernels of an optimizer's step.
_IDLE_DEVICE_S = 0.25
_POLL_S = 0.001

# What some time was spent on, its start and its end.
Stretch = tuple[str, float, float]
# One micro-batch as the meter was told of it: its size, its tokens and its FLOPs.
StatedWork = tuple[Batch | None, Any, int | float | None]


def window_s(so_far_s: float) -> float:
    return min(_LONGEST_S, max(_SHORTEST_S, so_far_s / 60))


@dataclass
class _Open:
    """A window whose times or counts may still be on the device."""

    start: float
    end: float = 0.0
    steps: int = 0
    tally: BatchTally = field(default_factory=BatchTally)
    seconds: dict[str, float] = field(default_factory=dict)
    on_device: list[Stretch] = field(default_factory=list)
    work: WorkTally = field(default_factory=WorkTally)
    profiled: bool = False
    observed: bool = False
    first: int = 0
    readings: dict[str, float] | None = None


_STEPS_BEFORE_PROFILING, _STEPS_SINCE_COMPILING = 3, 2


class Recorder:
    """Steps are timed back to back: each ends where the next begins, named phases aside.

    `added` and `stretches` hold what has happened since the last step, and join a window with the
    next one. A device's events are polled from the job's own thread, since a query from another
    would break a CUDA graph that is being captured.
    """

    def __init__(self, since_s: float = 0.0) -> None:
        self.log = RankLog(started=time.time() - since_s)
        self.listeners: list[Callable[[RecordLine], None]] = []
        self.recipe = CountingRecipe()
        self.now: clock.Clock = perf_counter
        self.origin = self.last = perf_counter() - since_s
        self.added: list[StatedWork] = []
        self.stretches: list[Stretch] = []
        self.steps = 0
        self.window = _Open(self.origin)
        self.compiled_in = 0
        self.readings: Callable[[], dict[str, float] | None] | None = None
        self.on_device = False
        # Prices the steps whose work is still open. It is told whether it may wait.
        self.settle_work: Callable[[bool], None] | None = None
        self._due = self._blocked_s = 0.0
        self._most_steps = 1
        self._ended: float | None = None
        # Steps that have ended and are still in a routine's log, and what brings them here.
        self.uncounted_steps = 0
        self.count_logged_steps: Callable[[], None] = lambda: None
        self._closed: deque[_Open] = deque()

    @property
    def total_steps(self) -> int:
        return self.steps + self.window.steps + self.uncounted_steps

    def times_waits(self) -> bool:
        return self.now is perf_counter or self.total_steps % _WAITS_EVERY == 2

    def wait(self, name: str, start: float, end: float) -> None:
        if len(self.stretches) < _MOST_WAITS:
            self.stretches.append((name, start, end))

    def set_aside(self, name: str, start: float, end: float) -> None:
        """Time outside the steps. What was timed within it belongs to it."""
        outside = [each for each in self.stretches if each[1] < start or each[2] > end]
        self.stretches[:] = sorted([*outside, (name, start, end)], key=itemgetter(1))

    def take_out(self, name: str, seconds: float) -> None:
        """Time outside the steps that was scattered through the running one."""
        self.window.seconds[name] = self.window.seconds.get(name, 0.0) + seconds

    def work_tally(self, is_observed: bool) -> WorkTally:
        """Where the running step's work goes. On a device, observed steps are timed apart."""
        if self.on_device and is_observed != self.window.observed:
            self.cut()
            self.window.observed = is_observed
        return self.window.work

    def compiled(self, start: float, end: float) -> None:
        self.compiled_in = self.total_steps + 1
        self.set_aside(COMPILATION, start, end)

    def compiling_s(self, start: float, end: float) -> float:
        """The time that compiling took between two moments of the running step."""
        return sum(
            ended - began
            for name, began, ended in self.stretches
            if name == COMPILATION and start <= began and ended <= end
        )

    @property
    def is_ready_to_profile(self) -> bool:
        """Whether warm-up is over. It looks at no clock, so that all ranks take the same steps."""
        return self.total_steps >= max(
            _STEPS_BEFORE_PROFILING, self.compiled_in + _STEPS_SINCE_COMPILING
        )

    def free_since(self) -> float:
        """The end of the last step, or of what has been set aside since."""
        return max([self.last, *(end for _, _, end in self.stretches)])

    def end_at(self, moment: float) -> float:
        """Leave what came after `moment` to the next attempt. Returns when this one ends."""
        self.count_logged_steps()
        self.stretches[:] = [each for each in self.stretches if each[1] < moment]
        self._ended = float(moment)
        return self._ended

    def room(self) -> tuple[float, int]:
        """The moment and the number of further steps at which the window will end."""
        return self._due, self._most_steps - self.window.steps

    def step(self, now: float, steps: int = 1) -> None:
        if self.added or self.stretches:
            self._absorb(now)
        self.window.steps += steps
        self.last = now
        if now >= self._due or self.window.steps >= self._most_steps:
            self.cut()
        elif self._closed:
            self._settle(wait=False)

    def _absorb(self, until: float) -> None:
        window = self.window
        for work in self.added:
            window.tally.add(*work)
        self.added.clear()
        later = [stretch for stretch in self.stretches if stretch[1] >= until]
        for stretch in self.stretches:
            name, start, end = stretch
            if start >= until:
                continue
            if isinstance(start, clock.DeviceMark) and isinstance(end, clock.DeviceMark):
                window.on_device.append(stretch)
            else:
                window.seconds[name] = window.seconds.get(name, 0.0) + end - start
        self.stretches[:] = later

    def cut(self, wait: bool = False) -> None:
        """End the window at the last step."""
        self.count_logged_steps()
        if self.window.steps:
            self.steps += self.window.steps
            self._most_steps = self.steps // 8
            self._end_window(self.last)
            self._due = self.last
            # Each of the first steps has its own interval, so that warm-up can be cut off exactly.
            if self.steps >= MOST_WARM_UP_INTERVALS:
                self._due += window_s(self.last - self.origin)
        self._settle(wait)

    def cut_once_device_is_idle(self) -> bool:
        """Emit every step so far. False if the device stays busy: it may be waiting for a rank.

        The next step then ends a window too, which shows at once that the run has gone on.
        """
        queue_end, deadline = self.now(), time.monotonic() + _IDLE_DEVICE_S
        while not clock.reached(queue_end, wait=False):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_S)
        self.cut(wait=True)
        self._due = self.last
        return True

    def finish(self) -> None:
        self.cut()
        now = self._ended or self.now()
        if self.added or self.stretches or self.window.work.unpriced_steps:
            self._absorb(float("inf"))
            self._end_window(now)
        self._settle(wait=True)
        self.emit(EndLine(end_s=round((self._ended or perf_counter()) - self.origin, 6)))

    def so_far(self) -> RankLog:
        """The log as if the run had ended with its last step and the phases since."""
        if self.log.end_s is not None:
            return self.log
        self.count_logged_steps()
        end_s = self.last - self.origin
        since = [
            Interval(end_s=end_s, phases={name: end - start})
            for name, start, end in self.stretches
            if name not in (DATA, BLOCKED)
        ]
        end_s += sum(merge_intervals(since).phases.values())
        return replace(self.log, intervals=[*self.log.intervals, *since], end_s=end_s)

    def _end_window(self, end: float) -> None:
        self.window.end = end
        self.window.readings = self.readings() if self.readings else None
        self.window.tally.send()
        self._closed.append(self.window)
        profiled, observed = self.window.profiled, self.window.observed
        self.window = _Open(end, profiled=profiled, observed=observed, first=self.steps)

    def _settle(self, wait: bool) -> None:
        if self.on_device and clock.is_capturing():
            return
        while self._closed:
            window = self._closed[0]
            if window.work.unpriced_steps and self.settle_work:
                self.settle_work(wait)
                if window.work.unpriced_steps:
                    return
            timed = (*window.on_device, *window.work.timed)
            marks = [window.end, *(mark for _, *ends in timed for mark in ends)]
            if not (all(clock.reached(m, wait) for m in marks) and window.tally.arrived(wait)):
                return
            self._closed.popleft()
            self.emit(self._measured(window))

    def _measured(self, window: _Open) -> Interval:
        phases = window.seconds
        for name, start, end in window.on_device:
            phases[name] = phases.get(name, 0.0) + clock.between(start, end)
        data_s, blocked_s = phases.pop(DATA, 0.0), phases.pop(BLOCKED, 0.0)
        if isinstance(window.end, clock.DeviceMark):
            steps = range(window.first, window.first + window.steps)
            timed = len(steps[(2 - window.first) % _WAITS_EVERY :: _WAITS_EVERY])
            self._blocked_s = blocked_s / timed if timed else self._blocked_s
            blocked_s = self._blocked_s * window.steps
        step_s = 0.0
        if window.steps:
            step_s = max(0.0, clock.between(window.start, window.end) - sum(phases.values()))
        return Interval(
            end_s=round(window.end - self.origin, 6),
            steps=window.steps,
            step_s=round(step_s, 9),
            data_s=round(min(data_s, step_s), 9),
            blocked_s=round(min(blocked_s, step_s), 9),
            micro_batches=window.tally.calls,
            counts=window.tally.counts(self.recipe),
            phases={name: round(seconds, 9) for name, seconds in phases.items()},
            profiled=window.profiled,
            device=window.readings,
            work=window.work.work(),
            audit=window.work.audit(),
            observed=window.observed,
        )

    def emit(self, line: RecordLine) -> None:
        self.log.add(line)
        if len(self.log.intervals) > _MOST_IN_MEMORY:
            self._thin()
        for listener in self.listeners:
            listener(line)

    def _thin(self) -> None:
        """Join neighbours in memory, so that it stays flat. The file keeps every window."""
        kept_count = 4 * MOST_WARM_UP_INTERVALS
        kept, rest = self.log.intervals[:kept_count], self.log.intervals[kept_count:]
        for index in range(0, len(rest), 2):
            pair = rest[index : index + 2]
            kept += pair if any(window.profiled for window in pair) else [merge_intervals(pair)]
        self.log.intervals = kept
