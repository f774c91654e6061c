"""When a routine begins, and when the steps that it has logged join the record."""

from collections.abc import Callable

from flopsight.meter.live.calls import TrackedStep
from flopsight.meter.live.count import LiveCount
from flopsight.meter.live.ended_step import EndedStep
from flopsight.meter.recorder import Recorder

_MOST_LOGGED_STEPS = 128


class RoutineSteps:
    """Counts a routine's steps when an interval or an audit is due, or when the routine ends.

    `add_work(steps, ended)` is the meter's function that adds their batches and FLOPs.
    """

    def __init__(
        self, live: LiveCount, recorder: Recorder, add_work: Callable[[EndedStep, float], None]
    ) -> None:
        self._live, self._tracker, self._recorder = live, live.tracker, recorder
        self._add_work = add_work
        self._due_s = 0.0
        self._most_steps = 0
        # How many of the micro-batches that the recorder holds are of steps that have ended.
        self._micro_batches_in_steps = 0
        recorder.count_logged_steps = self._count

    def begin_if_regular(self, last_step: TrackedStep) -> None:
        self._tracker.begin_routine(last_step, self._count)
        self._plan_next_count()

    def end_step(self) -> bool:
        """Log the end of a step. False if the job is not keeping to a routine."""
        recorder, tracker = self._recorder, self._tracker
        routine = tracker.routine
        if routine is None:
            return False
        ended = recorder.now()
        # During the capture of a CUDA graph, the device's clock gives no mark.
        if (recorder.on_device and type(ended) is float) or not routine.end_step(ended):
            return False
        recorder.uncounted_steps = routine.steps
        self._micro_batches_in_steps = len(recorder.added)
        if ended >= self._due_s or routine.steps >= self._most_steps:
            self._count()
            if tracker.sampling.is_due(ended) or self._live.formulas_need_data:
                tracker.leave_routine()
                self._live.begin_step(ended)
        return True

    def _plan_next_count(self) -> None:
        due_s, steps = self._recorder.room()
        sampling = self._tracker.sampling
        self._due_s = min(due_s, sampling.next_audit_s)
        self._most_steps = min(steps, _MOST_LOGGED_STEPS, sampling.steps_until_rare_call() or steps)

    def _count(self) -> None:
        recorder, routine = self._recorder, self._tracker.routine
        if routine is None or not routine.steps:
            return
        of_open_step = recorder.added[self._micro_batches_in_steps :]
        del recorder.added[self._micro_batches_in_steps :]
        tracked = self._tracker.take_routine_steps(may_join=not recorder.added)
        recorder.uncounted_steps = 0
        self._add_work(self._live.assign_roles(tracked), routine.last_step_ended)
        recorder.step(routine.last_step_ended, tracked.steps)
        recorder.added += of_open_step
        self._plan_next_count()
