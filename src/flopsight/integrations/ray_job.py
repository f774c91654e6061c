"""A job in one of Ray's workers, which trains in tasks that a driver sends it.

Two things set it apart. Ray ends a worker without running `atexit`, so the record must be whole
before each task's result is sent. And a threaded or async actor runs its tasks on several threads.
"""

import asyncio
import os
import sys
import threading
from collections.abc import Iterator
from time import perf_counter
from types import FrameType
from typing import Any

from flopsight.core.streams import print_diagnostic
from flopsight.meter.auto.job import Job
from flopsight.meter.auto.job_meter import TorchJobMeter
from flopsight.meter.auto.plan import Plan
from flopsight.pytorch.patching import is_capturing_cuda_graph, next_node_number

# Ray calls this method of its `Worker` when a task has returned or raised, before it replies.
_TASK_END_HOOK = "record_task_log_end"
# The function by which Ray calls an actor's method.
_METHOD_EXECUTOR = "actor_method_executor"
# A thread whose stack holds only these packages and Ray's core is waiting for work.
_WAITING_PACKAGES = frozenset(("asyncio", "concurrent", "queue", "selectors", "threading"))
# Writing the record after tasks may take this long, plus this share of the worker's time.
_WRITING_BUDGET_S = 1.0
_WRITING_BUDGET_SHARE = 0.002


class RayJob(Job):
    """Follows the training from thread to thread, and writes its steps down after each task."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        core: Any = sys.modules["ray._private.worker"]
        self._ray_core_folder = os.path.dirname(core.__file__) + os.sep
        self._written: tuple[TorchJobMeter, int] | None = None
        self._writing_s = 0.0
        self._calls_before_provisional: int | None = None
        # Held by a thread that acts in the place of the job's own.
        self._handover = threading.RLock()
        if hasattr(core.Worker, _TASK_END_HOOK):
            self._patches.listen(core.Worker, _TASK_END_HOOK, self._task_ends)
        else:
            print_diagnostic(
                f"the tasks of Ray {sys.modules['ray'].__version__} cannot be followed, so a "
                "worker that is killed loses its last steps. The job continues."
            )

    def _own_meter(self) -> TorchJobMeter | None:
        with self._handover:
            if not self._is_on_own_thread() and _runs_a_task() and self._own_thread_is_idle():
                self._follow_this_thread()
            return super()._own_meter()

    def _before_call(self, can_train: bool) -> bool:
        if not self._is_on_own_thread():
            with self._handover:
                self._follow_caller_if_it_trains(can_train)
        return super()._before_call(can_train)

    def _follow_caller_if_it_trains(self, can_train: bool) -> None:
        """Another thread calls a model. It is the job's if it trains, or if it runs a task.

        The meter follows one thread. Any other may be a prefetcher's, or be about to train, as Ray
        Train's is. So before the first training, the meter follows any caller provisionally, and
        discards that thread's calls if another one takes over.
        """
        if can_train or _runs_a_task():
            if self._is_provisional or self._own_thread_is_idle():
                self._follow_this_thread()
        elif self.meter is None and self._own_thread_is_idle():
            self._follow_this_thread()
            self._calls_before_provisional = len(self._tracker.calls)

    @property
    def _is_provisional(self) -> bool:
        return self.meter is None and self._calls_before_provisional is not None

    def _follow_this_thread(self) -> None:
        tracker = self._tracker
        if self._is_provisional:
            for call in tracker.calls[self._calls_before_provisional :]:
                call.ignored = True
        self._calls_before_provisional = None
        tracker.leave_routine()
        tracker.observer.switch(False)  # Operator hooks belong to the thread that set them.
        tracker.follow_this_thread()
        tracker.note_activity()
        # Autograd numbers its nodes by thread, and a step's calls must stay in order.
        for call in tracker.calls:
            call.first_node = next_node_number()

    def _task_ends(self, args: Any, kwargs: Any) -> None:
        meter = self.meter
        if meter is None or not meter.on or self._written == (meter, meter.recorder.total_steps):
            return
        started = perf_counter()
        budget_s = _WRITING_BUDGET_S + _WRITING_BUDGET_SHARE * (started - self._plan.began)
        if self._writing_s > budget_s or is_capturing_cuda_graph():
            return
        with self._handover:
            if not (self._is_on_own_thread() or self._own_thread_is_idle()):
                return
            if self._write_steps_so_far(meter):
                self._written = meter, meter.recorder.total_steps
        self._writing_s += perf_counter() - started

    def _write_steps_so_far(self, meter: TorchJobMeter) -> bool:
        """Returns whether the record now has every step."""
        self._tracker.leave_routine()
        if self._is_on_own_thread():
            self._end_unannounced_step()
        if self._possible_end or not self._has_stepped:
            return False  # One optimizer has stepped, and another may follow.
        return meter.end_provisionally()

    def _is_on_own_thread(self) -> bool:
        return threading.get_ident() == self._tracker.observer.thread

    def _own_thread_is_idle(self) -> bool:
        """Whether the thread that last ran the job's code has ended, or is waiting for more."""
        top = sys._current_frames().get(self._tracker.observer.thread)
        for frame in _stack(top):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            is_rays = frame.f_code.co_filename.startswith(self._ray_core_folder)
            if not (is_rays or package in _WAITING_PACKAGES):
                return False
        return True


def _runs_a_task() -> bool:
    """Whether this thread is in an actor's method, or runs the event loop of an async actor."""
    if asyncio._get_running_loop() is not None:
        return True
    return any(frame.f_code.co_name == _METHOD_EXECUTOR for frame in _stack(sys._getframe()))


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
