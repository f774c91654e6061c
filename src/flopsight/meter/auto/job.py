"""Metering a torch job from outside: its models, steps and pauses are found by hooks."""

import os
import threading
from collections import Counter, deque
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple
from weakref import ref

from flopsight.analysis.records.live_figures import Figures
from flopsight.core import exit_hooks
from flopsight.core.finding_codes import Code
from flopsight.meter import notes
from flopsight.meter.auto.job_meter import TorchJobMeter
from flopsight.meter.auto.optimizer_set import OptimizerSet
from flopsight.meter.auto.plan import Plan
from flopsight.meter.faults import Faults
from flopsight.meter.hooks import events
from flopsight.meter.live.ended_step import EndedStep
from flopsight.meter.live.tracker import CallTracker
from flopsight.meter.meter import LEAST_TIMED_WAIT_S
from flopsight.pytorch.patching import AfterHook, Patches, in_backward, is_capturing_cuda_graph
from flopsight.sources.record.own_run import own_run

_MOST_COMPILATIONS = 256


class _StepEnd(NamedTuple):
    """A moment at which a step may have ended, after so many calls and backward passes."""

    calls: int
    moment: float
    backward_passes: int


class Job:
    """Finds the steps of an unmodified torch job, and reports them to a meter.

    A step ends when every optimizer has stepped, or where one of them did, once it steps again. The
    meter starts with the first call that can train, so a process that never trains has no record.
    """

    def __init__(self, plan: Plan) -> None:
        self.meter: TorchJobMeter | None = None
        self._plan, self._pid = plan, os.getpid()
        self._own_run = own_run(plan.options.get("resume", False))
        self._created = OptimizerSet()
        self._expected = OptimizerSet()
        self._stepped = OptimizerSet()
        self._possible_end: _StepEnd | None = None
        self._backward_passes_counted = 0
        self._trained: set[object] = set()
        self._has_stepped = self._has_new_optimizer = False
        # Whether an optimizer steps where no step can be ended: compiled, or in a backward pass.
        self._steps_unseen = False
        # It may have been freed since. A later backward pass, as in an attack, is then no step.
        self._has_used_optimizer = False
        self._optimizers_per_step = 0
        self._loading_since = 0.0
        # The start and end of each compilation before the meter began, such as a teacher's.
        self._early_compilations: deque[tuple[float, float]] = deque(maxlen=_MOST_COMPILATIONS)
        self._last_save_step, self._saves_every_step = -2, False
        self._patches = patches = Patches(self._failed)
        self._optimizers = events.OptimizerSteps(
            patches, self._optimizer_stepped, self._optimizer_created
        )
        self._tracker = CallTracker(patches, self._failed, self._before_call)
        self._tracker.on_replayed_step = self._step_was_replayed
        events.on_loading(patches, self._loading)
        events.on_saving(patches, self._saving)
        events.on_compiling(patches, self._compiled)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=partial(_stop_in_fork, ref(self)))

    def step(self) -> None:
        self._patches.guarded(self._step)()

    def figures(self) -> Figures:
        try:
            return self.meter.figures() if self.meter and self.meter.on else {}
        except Exception as error:
            self._failed(error)
            return {}

    def close(self) -> None:
        self._patches.guarded(self._finish)()
        self._patches.close()
        exit_hooks.cancel(self.close)
        if self.meter and os.getpid() == self._pid:
            self.meter.close()

    def stop_in_fork(self) -> None:
        """A fork of a job that is training is its helper, such as a loader's worker."""
        if self.meter is not None:
            self._patches.open = False

    def _failed(self, error: Exception) -> None:
        self._patches.close()
        if self.meter:
            self.meter.fail(error)
        else:
            Faults().warn(Code.METER_STOPPED, "The job is not metered", error, "")

    def _own_meter(self) -> TorchJobMeter | None:
        """Threads that the job starts, such as a loader's, are not the job."""
        return self.meter if threading.get_ident() == self._tracker.observer.thread else None

    def _start(self, began: float) -> TorchJobMeter:
        plan = self._plan
        options = plan.options | {"resume": self._own_run}
        self.meter = TorchJobMeter(perf_counter() - began, plan.on_open, plan.profile, options)
        self._pid, self._has_stepped = os.getpid(), False
        self._tracker.follow_this_thread()
        if self.meter.on:
            self.meter.follow(self._tracker, plan.tokens)
        while self._early_compilations:
            self.meter.recorder.compiled(*self._early_compilations.popleft())
        if plan.told_of_steps:
            self.meter.keep_figures()
        exit_hooks.cancel(self.close)
        exit_hooks.at_exit(self.close)
        return self.meter

    def _before_call(self, can_train: bool) -> bool:
        """Returns whether the call is the job's."""
        if self.meter is None:
            if events.in_loader_worker():
                return False
            if not can_train:
                return threading.get_ident() == self._tracker.observer.thread
            self._start(self._plan.began)
        if not (self._tracker.claim_training_thread(can_train) and self.meter and self.meter.on):
            return False
        self._end_unannounced_step()
        return True

    def _end_unannounced_step(self) -> None:
        """End a step that no optimizer announced, now that the next one begins."""
        plan, optimizers = self._plan, self._optimizers
        stepped_in_compiled_code, optimizers.compiled = optimizers.compiled, False
        self._steps_unseen |= stepped_in_compiled_code
        if plan.told_of_steps or not self._has_had_backward() or self.meter is None:
            return
        if plan.accumulation:
            reached = Counter(c.kind.model for c in self._tracker.calls if c.backward_passes)
            if min(reached.values(), default=0) >= plan.accumulation:
                self._step()
        elif stepped_in_compiled_code or self._all_have_stepped():
            self._step()
        elif not (self._expected or self._has_used_optimizer) and not self._awaits_backward():
            self.meter.faults.note(notes.NO_OPTIMIZER)
            self._step()

    def _all_have_stepped(self) -> bool:
        """An optimizer that rests is not waited for, unless a graph that it may need is alive.

        A generator that trains in every fifth step may reuse the output that the critic was given.
        """
        if not (self._stepped and self._stepped.includes(self._expected)):
            return False
        is_one_resting = len(self._created) > len(self._stepped)
        return not (is_one_resting and self._tracker.backward.has_unused_graph())

    def _has_had_backward(self) -> bool:
        return self._tracker.backward.passes != self._backward_passes_counted

    def _awaits_backward(self) -> bool:
        """A head that is applied in chunks has its backward passes before the model's own."""
        calls = self._tracker.calls[1:2]
        return any(c.nodes and c.kind.train_mode and not c.backward_passes for c in calls)

    def _optimizer_created(self, optimizer: Any) -> None:
        self._created.add(optimizer)
        self._expected.add(optimizer)
        self._has_new_optimizer = True
        self._tracker.note_optimizer()

    def _optimizer_stepped(self, optimizer: Any) -> None:
        plan, tracker = self._plan, self._tracker
        if tracker.routine and (meter := self._own_meter()):
            if plan.told_of_steps:
                return
            if self._optimizers_per_step == 1:
                is_logged = meter.routine_steps.end_step()
            else:
                is_logged = self._log_one_of_several(optimizer, meter)
            if is_logged:
                return
            tracker.leave_routine()
        if is_capturing_cuda_graph():
            tracker.cuda_graphs.open_capture.ends_step = True
            return
        if self.meter is None and self._has_had_backward() and not events.in_loader_worker():
            self._start(plan.began)  # It trains tensors that are in no module.
        meter = self._own_meter()
        if meter is None and not self._has_stepped and tracker.other_threads.this_one_may_train():
            tracker.start_again_in_this_thread()  # The meter has followed another. A step is lost.
            self._backward_passes_counted = tracker.backward.passes
        if meter is None or plan.told_of_steps:
            return
        if plan.accumulation:
            self._end_unannounced_step()
            return
        end = self._possible_end
        if end and optimizer in self._stepped and tracker.backward.passes > end.backward_passes:
            # Some optimizer is idle, or steps less often.
            self._expected = self._stepped.copy()
            self._end_step(end)
        self._expected.add(optimizer)
        if not self._has_had_backward():
            if tracker.idle_since:
                tracker.idle_since = meter.recorder.now()
            return
        self._stepped.add(optimizer)
        self._has_used_optimizer = True
        if in_backward():
            self._steps_unseen = True
            return
        if self._all_have_stepped():
            self._step()
        else:
            self._possible_end = self._here(meter)
            tracker.idle_since = self._possible_end.moment

    def _log_one_of_several(self, optimizer: Any, meter: TorchJobMeter) -> bool:
        """Log an optimizer's step in the routine. False if the job has left its routine."""
        routine = self._tracker.routine
        if optimizer in self._stepped or not (routine and routine.calls_in_open_step):
            return False
        if len(self._stepped) + 1 < self._optimizers_per_step:
            self._stepped.add(optimizer)
            self._possible_end = self._here(meter)
            return True
        if not meter.routine_steps.end_step():
            return False
        self._stepped.clear()
        self._possible_end = None
        return True

    def _here(self, meter: TorchJobMeter) -> _StepEnd:
        calls, backward_passes = self._tracker.progress()
        return _StepEnd(calls, meter.recorder.now(), backward_passes)

    def _step_was_replayed(self) -> None:
        if not self._plan.told_of_steps:
            self._step()

    def _step(self) -> None:
        if self._tracker.routine is None and is_capturing_cuda_graph():
            return  # The step is being recorded, and has not run.
        if self.meter is None and self._has_had_backward():
            self._start(self._plan.began)
        meter = self._own_meter()
        if meter and not meter.routine_steps.end_step():
            self._tracker.leave_routine()
            self._end_step(self._here(meter))

    def _end_step(self, end: _StepEnd) -> None:
        self._backward_passes_counted, self._possible_end = end.backward_passes, None
        self._stepped.clear()
        meter = self.meter
        if meter is None or not meter.on:
            return
        step = meter.count.assign_roles(self._tracker.end_step(end.calls))
        if self._has_new_optimizer or not (step.main and step.main.copy in self._trained):
            meter = self._meter_for(step, meter)
        if not self._has_stepped:
            if step.started:
                meter.recorder.set_aside("start-up", meter.recorder.origin, step.started)
            step = step.without_earlier_evaluation()
            self._has_stepped = True
        # A routine needs each step's end to be announced. Otherwise the next call has to find it.
        self._optimizers_per_step = len(self._expected)
        is_announced = bool(self._expected) and not (self._plan.accumulation or self._steps_unseen)
        meter.end_step(step, end.moment, is_announced or self._plan.told_of_steps)

    def _meter_for(self, step: EndedStep, meter: TorchJobMeter) -> TorchJobMeter:
        """Other models with an optimizer of their own are another training: a new attempt.

        An actor and a critic that take turns have their optimizers from the start.
        """
        models = {model.copy for model in step.trained_models}
        is_another = self._has_new_optimizer and self._trained and models.isdisjoint(self._trained)
        if is_another and models and not self._plan.told_of_steps:
            recorder = meter.recorder
            since = [each for each in recorder.stretches if each[1] >= step.started]
            began = recorder.end_at(step.started)
            meter.close()
            meter = self._start(began)
            meter.recorder.stretches += since
            self._trained.clear()
        self._trained |= models
        if step.main:
            self._trained.add(step.main.copy)
        self._has_new_optimizer = False
        return meter

    def _finish(self) -> None:
        if (meter := self.meter) is None or os.getpid() != self._pid or not meter.on:
            return
        self._tracker.follow_this_thread()
        self._tracker.leave_routine()
        if self._possible_end:
            self._end_step(self._possible_end)
        self._end_unannounced_step()
        meter = self.meter or meter  # The last step may have begun another attempt.
        if self._has_stepped:
            meter.end_job(self._tracker.end_step())
        else:
            meter.faults.note(notes.NO_STEPS)

    def _loading(self, args: Any, kwargs: Any) -> AfterHook:
        tracker = self._tracker
        if tracker.routine is None and not tracker.is_paused and self._own_meter():
            self._end_unannounced_step()
        if self.meter is None and threading.get_ident() != tracker.observer.thread:
            tracker.batches_loaded += 1  # This thread may turn out to be the one that trains.
            return None
        loading_ends = tracker.loading_begins()
        if not (loading_ends and self._own_meter()):
            return loading_ends
        self._loading_since = tracker.now()
        return self._loaded

    def _loaded(self, batch: Any) -> None:
        self._tracker.loading_ends(batch)
        meter, since = self.meter, self._loading_since
        # On a device, only a wait that left its queue empty lies between the two events.
        if meter and perf_counter() - since > LEAST_TIMED_WAIT_S and meter.on:
            meter.note_wait_for_data(since)

    def _compiled(self, start: float, end: float) -> None:
        if self.meter is None:
            self._early_compilations.append((start, end))

    def _saving(self) -> AfterHook:
        if not (meter := self._own_meter()) or not self._has_stepped:
            return None
        self._tracker.leave_routine()
        self._end_unannounced_step()
        step = meter.recorder.total_steps
        if step != self._last_save_step:
            self._saves_every_step = step == self._last_save_step + 1
        self._last_save_step = step
        # Gathering the state is part of a checkpoint. Before a save in every step, it is the step.
        start = None if self._saves_every_step else self._tracker.idle_since
        start = start or meter.recorder.now()

        def saved(_: Any) -> None:
            end = meter.recorder.now()
            meter.recorder.set_aside("checkpoint", start, end)
            if self._tracker.idle_since:
                self._tracker.idle_since = end
            self._tracker.note_activity()

        return saved


def _stop_in_fork(job: "ref[Job]") -> None:
    if alive := job():
        alive.stop_in_fork()
