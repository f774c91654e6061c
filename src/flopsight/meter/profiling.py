"""Choosing the steps to profile, and keeping them out of the timing."""

from collections.abc import Callable
from pathlib import Path

from flopsight.core.finding import Finding
from flopsight.meter.faults import Faults
from flopsight.meter.recorder import Recorder
from flopsight.pytorch.profile import Capture
from flopsight.record.folder import PROFILE

# The rule looks at no clock, so that every rank takes the same steps.
_FIRST_STEPS = 3
_STEPS_SINCE_COMPILING = 2
_MISSED = Finding(
    code="profile-missed",
    severity="warning",
    message="The job ended before its steps were steady, so nothing was profiled.",
    action="Run at least four steps after the last compilation.",
)


class Profiling:
    def __init__(
        self, steps: int, recorder: Recorder, faults: Faults, record: Callable[[], Path | None]
    ) -> None:
        self.left = steps
        self._recorder, self._faults, self._record = recorder, faults, record
        self._capture: Capture | None = None

    def stepped(self) -> None:
        recorder = self._recorder
        if self._capture:
            self.left -= 1
            self._guarded(self._capture.step if self.left else self._save)
        elif recorder.window.profiled:
            recorder.cut()
            recorder.window.profiled = False
        elif self.left and recorder.total_steps >= max(
            _FIRST_STEPS, recorder.compiled_in + _STEPS_SINCE_COMPILING
        ):
            self._guarded(self._start)

    def close(self) -> None:
        if self._capture:
            self._guarded(self._save)
        elif self.left:
            self._faults.note(_MISSED)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._capture, self.left = None, 0
            remedy = "Use one profiler at a time, and check the space beside the record."
            self._faults.warn("profile-failed", "There is no profile", error, remedy)

    def _start(self) -> None:
        recorder = self._recorder
        recorder.cut()
        start = recorder.now()
        self._capture = Capture()
        recorder.window.profiled = True
        recorder.set_aside("profiler", start, recorder.now())

    def _save(self) -> None:
        recorder, capture, self._capture, self.left = self._recorder, self._capture, None, 0
        assert capture is not None
        recorder.cut()
        # In the next step a rank waits for those that take longer to save.
        recorder.window.profiled = recorder.log.world_size > 1
        start, record = recorder.now(), self._record()
        capture.save(record and record.with_suffix(PROFILE))
        recorder.set_aside("profiler", start, recorder.now())
