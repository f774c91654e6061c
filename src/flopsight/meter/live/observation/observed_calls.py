"""The calls of the running step that are observed, and the time that observing them takes."""

from time import perf_counter
from typing import Any

from flopsight.meter.batch_inputs import BatchParts
from flopsight.meter.hooks import module_calls
from flopsight.meter.live import inputs
from flopsight.meter.live.calls import ModelCall, Observation, TrackedStep
from flopsight.meter.live.observation.observer import OperatorObserver
from flopsight.meter.live.padding.sources import copy_possible_sources


class ObservedCalls:
    """`calls` are those whose operators `observer` records, until their step ends."""

    def __init__(self, observer: OperatorObserver) -> None:
        self.calls: list[ModelCall] = []
        self._observer = observer
        # The observer's total time, when the last step ended and when the latest call began.
        self._overhead_before_step_s = self._overhead_before_call_s = 0.0

    def begin_step_code(self, step_code: ModelCall) -> None:
        """Observe the code that runs before a step's first call of a model."""
        step_code.observation = Observation()
        self.calls.append(step_code)
        self._observer.begin_call(step_code, None)

    def begin(self, call: ModelCall, subject: Any, arguments: BatchParts) -> None:
        """Observe a call that is about to run, and keep what pricing it needs of its arguments."""
        observer = self._observer
        started, self._overhead_before_call_s = perf_counter(), observer.overhead_s
        call.observation = Observation()
        if call.may_hide_padding:
            call.observation.argument_copies = copy_possible_sources(arguments)
        self.calls.append(call)
        real_tokens = None
        if call.batch and call.batch.width:
            call.labels = inputs.labelled_positions(arguments)
            real_tokens = inputs.real_tokens(arguments, call.batch)
        if call.data_sample is None and call.kind.makes_graph:
            call.data_sample = inputs.data_sample(arguments)
        observer.overhead_s += perf_counter() - started
        observer.begin_call(call, subject, real_tokens)
        module_calls.watch_submodules(observer)

    def resume(self, call: ModelCall) -> None:
        """Resume a direct call at its next layer, whether or not it is observed."""
        self._observer.resume_call(call)
        if call.observation:
            module_calls.watch_submodules(self._observer)

    def end(self, call: ModelCall) -> None:
        """Any call has returned, observed or not."""
        observer = self._observer
        observer.end_call()
        if call.observation:
            call.overhead_s = observer.overhead_s - self._overhead_before_call_s
        call.overhead_until_end_s = observer.overhead_s - self._overhead_before_step_s

    def end_step(self, step: TrackedStep, next_calls: list[ModelCall]) -> None:
        """Charge the step with the time. The next step may have made some calls already."""
        observer = self._observer
        step.is_observed = any(call.observation for call in step.calls)
        trained = (call for call in step.calls if call.backward_passes and call.kind.train_mode)
        observer.trained_model = next(filter(None, (call.kind.model for call in trained)), None)
        self.calls = [call for call in next_calls if call.observation]
        if not self.calls:
            observer.forget_call()
        step.overhead_s = observer.overhead_s - self._overhead_before_step_s
        self._overhead_before_step_s = observer.overhead_s
