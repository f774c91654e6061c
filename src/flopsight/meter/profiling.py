"""What `run --profile` does alike for PyTorch and JAX."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from flopsight.core.finding_codes import Code
from flopsight.meter import notes
from flopsight.meter.faults import Faults
from flopsight.meter.recorder import Recorder


class Profiling:
    """Saves a profile of `steps` steady steps beside the file that `record` gives.

    `left` is the number of steps still to take. When the job starts a profiler of its own, the
    steps so far are dropped, and are taken again once that has ended.
    """

    def __init__(
        self, steps: int, recorder: Recorder, faults: Faults, record: Callable[[], Path | None]
    ) -> None:
        self.left = self._steps = steps
        self._recorder, self._faults, self._record = recorder, faults, record
        self._has_yielded = False

    def _give_up(self, error: Exception) -> None:
        self.left = 0
        remedy = "Check that the record's folder has free disk space."
        self._faults.warn(Code.PROFILE_FAILED, "There is no profile", error, remedy)

    def _note_no_profile(self) -> None:
        self._faults.note(notes.PROFILE_YIELDED if self._has_yielded else notes.PROFILE_MISSED)

    @contextmanager
    def _outside_the_steps(self) -> Iterator[None]:
        """The time in this block is the profiler's, and no step's."""
        start = self._recorder.now()
        yield
        self._recorder.set_aside("profiler", start, self._recorder.now())
