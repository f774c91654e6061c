"""Metering a JAX job from outside: its steps and pauses are found among its compiled calls."""

import threading
from collections.abc import Callable
from functools import partial, wraps
from operator import attrgetter
from time import perf_counter
from typing import Any

from flopsight.core import exit_hooks
from flopsight.core.finding_codes import Code
from flopsight.core.import_hooks import when_imported
from flopsight.core.measures import divide
from flopsight.meter.auto.plan import Plan
from flopsight.meter.faults import Faults
from flopsight.meter.hooked_meter import HookedMeter
from flopsight.meter.jax.calls import watch_calls
from flopsight.meter.jax.forward_calls import ForwardCalls
from flopsight.meter.jax.jax_meter import JaxMeter
from flopsight.meter.jax.profiling import JaxProfiling
from flopsight.meter.jax.program import JittedProgram

# The functions that save a checkpoint, by module.
_SAVERS = {
    "orbax.checkpoint": (
        "CheckpointManager.save",
        "CheckpointManager.wait_until_finished",
        "Checkpointer.save",
        "AsyncCheckpointer.save",
    ),
    "flax.training.checkpoints": ("save_checkpoint", "save_checkpoint_multiprocess"),
    "flax.serialization": ("to_bytes",),
    "equinox": ("tree_serialise_leaves",),
    "keras": ("Model.save", "Model.save_weights"),
}
# A manager is asked to save after every step, and mostly returns at once.
_SHORTEST_SAVE_S = 0.005


class _JaxJobMeter(HookedMeter, JaxMeter):
    def __init__(self, plan: Plan) -> None:
        super().__init__(perf_counter() - plan.began, plan.on_open, plan.options)
        self.profiling = JaxProfiling(plan.profile, self, self._record_path)


class JaxJob:
    """Finds the steps of an unmodified JAX job, and reports them to a meter.

    A step is one call of each function that takes a gradient. The meter starts with the first such
    call, so a process that never trains has no record. Once the job has taken a gradient of its
    weights, a gradient of the inputs alone is no step.
    """

    def __init__(self, plan: Plan) -> None:
        self.is_on = True
        self._plan = plan
        self._meter: _JaxJobMeter | None = None
        self._thread: int | None = None
        self._lock = threading.RLock()
        self._last_compile = (0.0, 0.0)
        self._trains_weights = False
        # The functions that took a gradient in this step, and in the last.
        self._trained: list[str] = []
        self._usually_trained: list[str] = []
        self._trained_until = 0.0
        self._last_training: JittedProgram | None = None
        self._forward_calls = ForwardCalls()
        watch_calls(self)
        for module, names in _SAVERS.items():
            when_imported(module, partial(self._watch_savers, names))

    def called(self, program: JittedProgram, results: Any, began: float) -> None:
        with self._lock:
            count = program.count
            self._trains_weights |= count.may_train_weights
            trains = count.may_train_weights if self._trains_weights else count.trains
            if trains:
                self._thread = threading.get_ident()
            self._add_call(program, results, began, trains)

    def _add_call(self, program: JittedProgram, results: Any, began: float, trains: bool) -> None:
        if self._meter is None and not trains:
            self._forward_calls.note_before_training(program)
        elif self._meter is None:
            self._start(program, results, began)
        elif meter := self._own_meter():
            if trains:
                meter.clock.follow(program.signal(results))
                self._trained_once(meter, program)
            else:
                start = meter.clock.mark(max(began, self._last_compile[1]))
                meter.clock.follow(program.signal(results))
                free_since = max(meter.recorder.free_since(), self._trained_until)
                self._forward_calls.add(program, free_since, start, meter.clock.now())

    def compiled(self, start: float, end: float) -> None:
        if self._meter is None:
            self._last_compile = start, end
        elif meter := self._own_meter():
            self._last_compile = start, end
            meter.recorder.compiled(meter.clock.mark(start), meter.clock.mark(end))

    def failed(self, error: Exception) -> None:
        self.is_on = False
        if self._meter:
            self._meter.fail(error)
        else:
            Faults().warn(Code.METER_STOPPED, "The job is not metered", error, "")

    def close(self) -> None:
        meter = self._meter
        assert meter
        try:
            if self.is_on and meter.on:
                if self._trained:
                    self._end_step(meter)
                if self._last_training:
                    self._forward_calls.settle(meter, self._last_training, has_job_ended=True)
                meter.profiling.close()
        except Exception as error:
            self.failed(error)
        self.is_on = False
        meter.close()

    def _own_meter(self) -> _JaxJobMeter | None:
        """The job is the thread that last trained. Others, such as a loader's, are not."""
        is_own = threading.get_ident() == self._thread and self._meter and self._meter.on
        return self._meter if is_own else None

    def _start(self, program: JittedProgram, results: Any, began: float) -> None:
        meter = self._meter = _JaxJobMeter(self._plan)
        exit_hooks.at_exit(self.close)
        if not meter.on:
            return
        meter.recorder.set_aside("start-up", meter.recorder.origin, began)
        if self._last_compile[0] >= began:
            meter.recorder.compiled(*self._last_compile)
        meter.clock.follow(program.signal(results))
        meter.begin(program.name, program.count, program.devices)
        self._trained_once(meter, program)

    def _trained_once(self, meter: _JaxJobMeter, program: JittedProgram) -> None:
        plan = self._plan
        if program.name in self._trained and not plan.accumulation:
            self._end_step(meter)
        self._forward_calls.settle(meter, program)
        self._last_training = program
        meter.add_call(program.name, program.count)
        # Functions that take turns, as a GAN's do, are given the same batch.
        if not self._trained or program.name == self._trained[0]:
            tokens = None
            if plan.tokens is not None:
                tokens = 0 if self._trained else divide(plan.tokens, meter.recorder.log.world_size)
            meter.add_tokens(program.count, tokens)
        self._trained.append(program.name)
        self._trained_until = meter.clock.now()
        is_whole = self._trained == self._usually_trained and not plan.accumulation
        if is_whole or len(self._trained) == plan.accumulation:
            self._end_step(meter)
            meter.profiling.stepped()

    def _end_step(self, meter: _JaxJobMeter) -> None:
        self._usually_trained, self._trained = self._trained, []
        self._forward_calls.end_step()
        meter.recorder.step(self._trained_until)

    def _saved(self, start: float, end: float) -> None:
        meter = self._own_meter()
        if meter and end - start > _SHORTEST_SAVE_S:
            meter.recorder.set_aside("checkpoint", meter.clock.mark(start), meter.clock.mark(end))

    def _watch_savers(self, names: tuple[str, ...], module: Any) -> None:
        for path in names:
            owner_name, _, name = path.rpartition(".")
            owner = attrgetter(owner_name)(module) if owner_name else module
            setattr(owner, name, self._timed_as_checkpoint(getattr(owner, name)))

    def _timed_as_checkpoint(self, save: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(save)
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = perf_counter()
            result = save(*args, **kwargs)
            try:
                if result is not False:
                    self._saved(start, perf_counter())
            except Exception as error:
                self.failed(error)
            return result

        return timed
