"""Recording JAX's profile of a few steady steps, and keeping them out of the timing."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any

import jax
from jax._src import profiler

from flopsight.core.finding_codes import Code
from flopsight.meter import notes
from flopsight.meter.jax.jax_meter import JaxMeter
from flopsight.sources.record.folder import XPLANE_SUFFIX


class Profiling:
    """Saves a profile of `steps` steps beside the file that `record` gives.

    If the job starts a profile of its own, the steps so far are dropped, and are taken later.
    """

    def __init__(self, steps: int, meter: JaxMeter, record: Callable[[], Path | None]) -> None:
        self._left = self._steps = steps
        self._meter, self._record = meter, record
        self._folder: Path | None = None
        self._step_mark = ExitStack()
        self._has_yielded = False
        self._start_trace = profiler.start_trace
        if steps:
            jax.profiler.start_trace = profiler.start_trace = self._giving_way(profiler.start_trace)

    def stepped(self) -> None:
        if self._left or self._meter.recorder.window.profiled:
            self._guarded(self._advance)

    def close(self) -> None:
        if self._folder:
            self._guarded(lambda: self._stop(is_kept=self._left < self._steps))
        if self._left == self._steps > 0:
            missed = notes.PROFILE_YIELDED if self._has_yielded else notes.PROFILE_MISSED
            self._meter.faults.note(missed)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._left = 0
            remedy = "Check that the record's folder has free disk space."
            self._meter.faults.warn(Code.PROFILE_FAILED, "There is no profile", error, remedy)

    def _advance(self) -> None:
        recorder = self._meter.recorder
        if self._folder:
            self._left -= 1
            if self._left:
                self._mark_step()
            else:
                self._stop(is_kept=True)
        elif recorder.window.profiled:
            recorder.cut()
            recorder.window.profiled = False
        elif recorder.is_ready_to_profile:
            self._start()

    def _start(self) -> None:
        recorder, clock = self._meter.recorder, self._meter.clock
        if profiler._profile_state.profile_session is not None:
            self._has_yielded = True
            return
        recorder.cut()
        start = clock.now()
        # Steps that are still queued would be in the profile too.
        clock.wait()
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        folder = Path(tempfile.mkdtemp())
        self._start_trace(folder, profiler_options=options)
        self._folder = folder
        self._mark_step()
        recorder.window.profiled = True
        recorder.set_aside("profiler", start, clock.now())

    def _mark_step(self) -> None:
        self._step_mark.close()
        number = self._meter.recorder.total_steps
        self._step_mark.enter_context(jax.profiler.StepTraceAnnotation("step", step_num=number))

    def _stop(self, *, is_kept: bool) -> None:
        recorder, clock = self._meter.recorder, self._meter.clock
        folder, self._folder = self._folder, None
        assert folder
        self._step_mark.close()
        recorder.cut()
        start = clock.now()
        try:
            clock.wait()
        finally:
            jax.profiler.stop_trace()
        if is_kept and (record := self._record()):
            shutil.move(next(folder.rglob("*.xplane.pb")), record.with_suffix(XPLANE_SUFFIX))
        shutil.rmtree(folder)
        recorder.set_aside("profiler", start, clock.now())

    def _giving_way(self, start_trace: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(start_trace)
        def start_jobs_trace(*args: Any, **kwargs: Any) -> Any:
            if self._folder:
                self._has_yielded, self._left = True, self._steps
                self._guarded(lambda: self._stop(is_kept=False))
            return start_trace(*args, **kwargs)

        return start_jobs_trace
