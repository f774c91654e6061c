"""Choosing the steps to profile, and keeping them out of the timing."""

import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from flopsight.core.literals import Role
from flopsight.core.streams import standard_descriptors_reserved
from flopsight.core.work import ROLE_RANGES
from flopsight.meter import notes
from flopsight.meter.faults import Faults
from flopsight.meter.hooks.torch_profiler import Capture, job_profilers, profiler_is_free
from flopsight.meter.profiling import Profiling
from flopsight.meter.recorder import Recorder
from flopsight.sources.record.folder import TRACE_SUFFIX

# A schedule that repeats may never leave enough steps free, and each try costs the job time.
_MAX_TRIES = 3


class TorchProfiling(Profiling):
    """Records the steps with `torch.profiler`."""

    def __init__(
        self, steps: int, recorder: Recorder, faults: Faults, record: Callable[[], Path | None]
    ) -> None:
        super().__init__(steps, recorder, faults, record)
        self._capture: Capture | None = None
        self._tries = 0
        self._pid = os.getpid()
        if steps:
            job_profilers.watch()

    def stepped(self) -> None:
        """Call this at the end of each step."""
        self._guarded(self._advance)

    def step_begins(self) -> None:
        """Call this after the meter's own work between two steps, which the profile leaves out."""
        self._guarded(self._begin_step)

    def mark_role(self, role: Role) -> Callable[[], None] | None:
        """While recording, open a range around work in this role. Returns what ends it."""
        capture = self._capture
        if capture is None or capture.overrun or threading.get_ident() != capture.thread:
            return None
        self._guarded(partial(capture.begin_range, ROLE_RANGES[role]))
        return partial(self._guarded, capture.end_range)

    def close(self) -> None:
        """Save the steps so far, or say why there are none."""
        self._guarded(self._finish)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            with job_profilers.lock:
                action()
        except Exception as error:
            self._capture = None
            self._give_up(error)

    def _advance(self) -> None:
        recorder, capture = self._recorder, self._capture
        if capture and capture.overrun:
            if not job_profilers.in_session:
                self._drop(capture)
        elif capture:
            capture.end_step()
            self.left -= 1
            if not self.left:
                self._save(capture)
        elif recorder.window.profiled:
            recorder.cut()
            recorder.window.profiled = False
        elif self.left and recorder.is_ready_to_profile:
            if profiler_is_free():
                self._start()
            else:
                self._has_yielded = True

    def _begin_step(self) -> None:
        if self._capture and not self._capture.overrun:
            self._capture.begin_step()

    def _finish(self) -> None:
        capture = self._capture
        if capture and not capture.overrun:
            if self._has_yielded and self.left == self._steps:
                self._drop(capture)  # It holds no whole step.
            else:
                self._save(capture)
        elif capture and not job_profilers.in_session:
            self._drop(capture)
        if self.left:
            self._note_no_profile()

    def _start(self) -> None:
        recorder = self._recorder
        recorder.cut()
        with self._outside_the_steps():
            self._tries += 1
            self._capture = Capture(first_step=recorder.total_steps)
            job_profilers.before_start = lambda: self._guarded(self._give_way)
            recorder.window.profiled = True

    def _give_way(self) -> None:
        """The job is about to prepare or start a profiler, perhaps in the middle of a step."""
        if self._capture is None or os.getpid() != self._pid:
            return
        self._has_yielded = True
        if threading.get_ident() == self._capture.thread:
            self._drop(self._capture)
        else:
            self._capture.overrun = True

    def _drop(self, capture: Capture) -> None:
        with self._outside_the_steps():
            self._stop(capture)
        self.left = self._steps
        if self._tries == _MAX_TRIES:
            self.left = 0
            self._faults.note(notes.PROFILE_YIELDED)

    def _save(self, capture: Capture) -> None:
        recorder, self.left = self._recorder, 0
        recorder.cut()
        # In the next step a rank waits for those that take longer to save.
        recorder.window.profiled = recorder.log.world_size > 1
        with self._outside_the_steps():
            self._stop(capture)
            if record := self._record():
                with standard_descriptors_reserved():
                    capture.save(record.with_suffix(TRACE_SUFFIX))

    def _stop(self, capture: Capture) -> None:
        self._capture = job_profilers.before_start = None
        capture.stop()
