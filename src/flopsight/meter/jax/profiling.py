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

from flopsight.meter.jax.jax_meter import JaxMeter
from flopsight.meter.profiling import Profiling
from flopsight.sources.record.folder import XPLANE_SUFFIX


class JaxProfiling(Profiling):
    """Records the steps with `jax.profiler`."""

    def __init__(self, steps: int, meter: JaxMeter, record: Callable[[], Path | None]) -> None:
        super().__init__(steps, meter.recorder, meter.faults, record)
        self._clock = meter.clock
        self._folder: Path | None = None
        self._step_mark = ExitStack()
        self._start_trace = profiler.start_trace
        if steps:
            jax.profiler.start_trace = profiler.start_trace = self._giving_way(profiler.start_trace)

    def stepped(self) -> None:
        if self.left or self._recorder.window.profiled:
            self._guarded(self._advance)

    def close(self) -> None:
        if self._folder:
            self._guarded(lambda: self._stop(is_kept=self.left < self._steps))
        if self.left == self._steps > 0:
            self._note_no_profile()

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._give_up(error)

    def _advance(self) -> None:
        recorder = self._recorder
        if self._folder:
            self.left -= 1
            if self.left:
                self._mark_step()
            else:
                self._stop(is_kept=True)
        elif recorder.window.profiled:
            recorder.cut()
            recorder.window.profiled = False
        elif recorder.is_ready_to_profile:
            self._start()

    def _start(self) -> None:
        if profiler._profile_state.profile_session is not None:
            self._has_yielded = True
            return
        self._recorder.cut()
        with self._outside_the_steps():
            # Steps that are still queued would be in the profile too.
            self._clock.wait()
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0
            folder = Path(tempfile.mkdtemp())
            self._start_trace(folder, profiler_options=options)
            self._folder = folder
            self._mark_step()
            self._recorder.window.profiled = True

    def _mark_step(self) -> None:
        self._step_mark.close()
        number = self._recorder.total_steps
        self._step_mark.enter_context(jax.profiler.StepTraceAnnotation("step", step_num=number))

    def _stop(self, *, is_kept: bool) -> None:
        folder, self._folder = self._folder, None
        assert folder
        self._step_mark.close()
        self._recorder.cut()
        with self._outside_the_steps():
            try:
                self._clock.wait()
            finally:
                jax.profiler.stop_trace()
            if is_kept and (record := self._record()):
                shutil.move(next(folder.rglob("*.xplane.pb")), record.with_suffix(XPLANE_SUFFIX))
            shutil.rmtree(folder)

    def _giving_way(self, start_trace: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(start_trace)
        def start_jobs_trace(*args: Any, **kwargs: Any) -> Any:
            if self._folder:
                self._has_yielded, self.left = True, self._steps
                self._guarded(lambda: self._stop(is_kept=False))
            return start_trace(*args, **kwargs)

        return start_jobs_trace
