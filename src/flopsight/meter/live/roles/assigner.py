"""Giving each call of a step its role, or none if it was an evaluation.

A call that a backward pass reaches is `trained`. Any other that the step needs is `generation` or
`frozen`. A framework may say which those are, and for the rest `work_rules` decide.
"""

from collections.abc import Sequence

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.roles.call_history import CallHistory, Purpose
from flopsight.meter.live.roles.call_stacks import CallStack
from flopsight.meter.live.roles.loader_calls import LoaderCalls
from flopsight.meter.live.roles.rollouts import place_of_first_usual_call
from flopsight.meter.live.roles.trained_data import TrainedData
from flopsight.meter.live.roles.work_rules import (
    MOST_OCCASIONAL_PER_TRAINING_CALL,
    CallGroup,
    WorkRules,
    mark_as_work,
)

_MOST_HISTORIES = 256


class RoleAssigner:
    """Gives the calls of each step their roles, and remembers what the last steps held."""

    def __init__(self) -> None:
        self._steps = self._batches_before_step = 0
        self._steps_in_a_row_with_evaluation = 0
        # The purpose that came last is at the end.
        self._histories: dict[Purpose, CallHistory] = {}
        self._trained_data = TrainedData()
        self._loader_calls = LoaderCalls()
        # Kept only for steps that train weights without a call of a module.
        self._stacks_of_last_step: set[CallStack] = set()

    def is_regular(self, call: ModelCall) -> bool:
        """Whether such a call comes with every step, so that its data need not be compared."""
        purpose = Purpose.of(call)
        history = self._histories.get(purpose)
        if history is None or (purpose.is_plain_eval_mode and history.is_of_trained_model):
            return False
        if purpose.generates and call.stack not in history.stacks.work:
            return False
        return history.is_regular_in(self._steps)

    def expects_to_need(self, call: ModelCall) -> bool:
        """Before its step has ended: whether a call that trains nothing looks like part of it."""
        if call.in_training_step is not None:
            return call.in_training_step
        if call.kind.makes_graph or call.generates or call.in_loader:
            return True
        history = self._histories.get(Purpose.of(call))
        return history is not None and history.was_work_before(self._steps)

    def expects_evaluation(self, call: ModelCall) -> bool:
        """Before its step has ended: whether every call like it has been an evaluation."""
        if call.in_training_step is not None:
            return not call.in_training_step
        if call.kind.makes_graph or call.in_loader:
            return False
        history = self._histories.get(Purpose.of(call))
        return history is not None and history.has_only_been_evaluation

    def assign(self, calls: Sequence[ModelCall], steps: int, job_has_ended: bool) -> None:
        """Set each call's role. `calls` are those of one step, or of a routine's `steps`."""
        trained, gradient_free, of_loaders = [], [], []
        for call in calls:
            if call.ignored:
                continue
            if call.kind.model is None:
                call.role = None if job_has_ended else "trained"
            elif call.is_training:
                call.role = "trained" if any(call.kind.trainable_flags) else "frozen"
                trained.append(call)
            elif call.is_set_up or job_has_ended:
                continue
            elif call.in_loader:
                of_loaders.append(call)
            else:
                gradient_free.append(call)
        if not trained and calls[0].nodes:
            mark_as_work(self._feeding_weights_without_a_module(gradient_free))
        elif not trained:
            mark_as_work(gradient_free)  # The user has said that this is a step.
        elif gradient_free:
            self._assign_gradient_free(calls, trained, gradient_free)
        if of_loaders:
            work = self._loader_calls.work_among(of_loaders, calls, len(trained), self._steps == 0)
            mark_as_work(work)
        if all(call.role for call in gradient_free):
            self._steps_in_a_row_with_evaluation = 0
        else:
            self._steps_in_a_row_with_evaluation += 1
        self._trained_data.remember(trained)
        self._steps += steps
        if trained:
            self._batches_before_step = max(self._batches_before_step, trained[-1].batches_loaded)

    def _feeding_weights_without_a_module(self, calls: list[ModelCall]) -> list[ModelCall]:
        """A step's frozen calls, less an evaluation that other lines make before the usual ones."""
        calls = [call for call in calls if call.in_training_step is not False]
        usual, self._stacks_of_last_step = self._stacks_of_last_step, {c.stack for c in calls}
        return calls[place_of_first_usual_call(calls, usual) :]

    def _assign_gradient_free(
        self, calls: Sequence[ModelCall], trained: list[ModelCall], gradient_free: list[ModelCall]
    ) -> None:
        mark_as_work([call for call in gradient_free if call.in_training_step])
        undecided: dict[Purpose, list[ModelCall]] = {}
        for call in gradient_free:
            if call.in_training_step is None:
                undecided.setdefault(Purpose.of(call), []).append(call)
        if not undecided:
            return
        groups = [
            CallGroup(purpose, own, self._history_of(purpose)) for purpose, own in undecided.items()
        ]
        for group in groups:
            are_many = len(group.calls) > MOST_OCCASIONAL_PER_TRAINING_CALL * len(trained)
            group.history.begin_step(self._steps, len(group.calls), are_many)
        rules = WorkRules(
            calls=calls,
            trained=trained,
            trained_data=self._trained_data,
            batches_before_step=self._batches_before_step,
            is_first_step=self._steps == 0,
            always_evaluates=self._steps_in_a_row_with_evaluation > 1,
        )
        rules.judge(groups, gradient_free)
        if all(call.role for call in gradient_free):
            for group in groups:
                group.history.stacks.confirm()

    def _history_of(self, purpose: Purpose) -> CallHistory:
        history = self._histories.pop(purpose, None) or CallHistory()
        if len(self._histories) >= _MOST_HISTORIES:
            del self._histories[next(iter(self._histories))]
        self._histories[purpose] = history
        return history
