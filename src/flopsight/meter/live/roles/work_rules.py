"""The rules that tell a step's work from an evaluation, among calls that train nothing.

Work is what the step needs: rollouts, a teacher's pass, pseudo-labels. No rule can see whether an
output is used, so they go by a call's data, its place in the step, and how often it comes.
docs/live-count.md lists them under "Training or evaluation".
"""

from collections.abc import Sequence
from typing import NamedTuple

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.roles.call_history import CallHistory, Purpose
from flopsight.meter.live.roles.evaluation_calls import Evaluation
from flopsight.meter.live.roles.generation_rules import without_evaluation
from flopsight.meter.live.roles.rollouts import (
    from_first_usual_call,
    has_far_fewer_rows,
    has_plain_observations,
    looks_like_an_agent,
)
from flopsight.meter.live.roles.row_matching import are_known_to_differ, resemble
from flopsight.meter.live.roles.trained_data import TrainedData, calls_with_trained_rows

_MOST_TARGETS_PER_TRAINING_CALL = 2
_MOST_ATTACKS_PER_TRAINING_CALL = 20
MOST_OCCASIONAL_PER_TRAINING_CALL = 4
_MOST_COMPARED_TRAINING_CALLS = 2
_FEWEST_ROWS_OF_AN_AGENTS_BATCH = 8


class CallGroup(NamedTuple):
    """One step's calls of one purpose."""

    purpose: Purpose
    calls: list[ModelCall]
    history: CallHistory


def mark_as_work(calls: list[ModelCall]) -> None:
    for call in calls:
        call.role = "generation" if call.generates else "frozen"


def _order_of_judging(group: CallGroup) -> tuple[bool, bool]:
    return not group.purpose.generates, not group.purpose.train_mode


class WorkRules:
    """Judges one step. Each rule returns those of a group's calls that are work.

    `calls` are all of the step's, and `trained` those that a backward pass reached. Loaders had
    given `batches_before_step` when the last step trained. A job `always_evaluates` if its last
    two steps did.
    """

    def __init__(
        self,
        *,
        calls: Sequence[ModelCall],
        trained: list[ModelCall],
        trained_data: TrainedData,
        batches_before_step: int,
        is_first_step: bool,
        always_evaluates: bool,
    ) -> None:
        self._calls = calls
        self._position = {call: index for index, call in enumerate(calls)}
        self._trained, self._trained_data = trained, trained_data
        # A backward pass may go through a frozen model too, such as a VAE's decoder.
        self._reached_models = {Purpose.of(call).model for call in trained}
        self._trained_models = {Purpose.of(c).model for c in trained if c.role == "trained"}
        self._batches_before_training = trained[0].batches_loaded - batches_before_step
        self._is_first_step, self._always_evaluates = is_first_step, always_evaluates
        self._most_occasional_calls = MOST_OCCASIONAL_PER_TRAINING_CALL * len(trained)
        self._has_generation = False
        self._of_other_models: list[CallGroup] = []
        self._agents: set[LiveModel] = set()
        # Whether it trains on generation or on a trained model's calls that the last step lacked.
        self._has_new_rollouts = False

    def judge(self, groups: list[CallGroup], gradient_free: list[ModelCall]) -> None:
        """Generation first, then the trained models, then other models, which may serve either."""
        for group in sorted(groups, key=_order_of_judging):
            model_trains = group.purpose.model in self._trained_models
            group.history.is_of_trained_model = model_trains and not group.purpose.is_frozen_part
            if group.purpose.generates:
                self._record(group, self._work_in_generation(group))
            elif not group.history.is_of_trained_model:
                self._of_other_models.append(group)
            elif group.purpose.is_plain_eval_mode:
                self._record(group, self._work_in_eval_mode(group))
            else:
                self._record(group, self._work_of_trained_model(group))

        unjudged = {call for group in self._of_other_models for call in group.calls}
        evaluation = self._evaluation([call for call in gradient_free if call not in unjudged])
        for group in self._of_other_models:
            rest = group.calls
            if evaluation:
                rest = [
                    call for call in rest if not evaluation.includes(call, group.history.stacks)
                ]
            work = self._work_of_other_model(group._replace(calls=rest)) if rest else []
            self._record(group, work)

    def _evaluation(self, judged: list[ModelCall]) -> Evaluation | None:
        calls = [call for call in judged if not call.role]
        if not calls:
            return None
        return Evaluation(
            calls=calls,
            trained=self._trained,
            other_work=[call for call in judged if call.role],
            position=self._position,
            is_in_every_step=self._always_evaluates,
            explains_new_calls=not (self._is_first_step or self._has_new_rollouts),
        )

    def _is_built_like_a_trained_model(self, group: CallGroup) -> bool:
        """Or like a part of one."""
        shapes = group.purpose.model.weight_shapes
        return any(shapes <= model.weight_shapes for model in self._trained_models)

    def _record(self, group: CallGroup, work: list[ModelCall]) -> None:
        mark_as_work(work)
        self._has_generation |= group.purpose.generates and bool(work)
        if group.history.rollouts.is_agent:
            self._agents.add(group.purpose.model)
        ran_after_batch_load = bool(work) and self._after_batch_load(work) == work
        group.history.record_verdict(group.calls, ran_after_batch_load)

    # By the sort of call

    def _work_in_generation(self, group: CallGroup) -> list[ModelCall]:
        calls = group.calls
        if not group.history.is_regular:
            # Rollouts that go into a replay buffer are only a small part of the next step's rows.
            known_stacks = group.history.stacks.confirmed_work
            calls = self._feeding_the_step(group) or [c for c in calls if c.stack in known_stacks]
            self._note_rollouts(group, calls)
        return without_evaluation(calls, group.history, self._trained)

    def _work_of_trained_model(self, group: CallGroup) -> list[ModelCall]:
        """In train mode, or with gradients for its inputs."""
        if group.history.is_regular:
            return self._usual_calls(group)
        if self._mirrors_first_training_call(group) or self._is_occasional(group):
            return group.calls
        return self._rollouts(group)

    def _work_in_eval_mode(self, group: CallGroup) -> list[ModelCall]:
        """A job may validate in every step, so coming regularly is not enough here."""
        history = group.history
        if known := self._work_as_in_last_steps(group):
            return known
        if self._logs_accuracy_on_its_batch(group):
            return []
        if rollouts := self._rollouts(group):
            return rollouts
        if not history.should_compare_after_evaluations:
            return []
        return self._pseudo_labelling(group) or self._acting(group)

    def _work_as_in_last_steps(self, group: CallGroup) -> list[ModelCall]:
        """The verdict of the last steps, while it is settled and the calls are like theirs."""
        calls, history = group.calls, group.history
        if not history.is_settled_as_work:
            return []
        if len(calls) == len(history.were_work) and not all(history.were_work):
            # Each step validates too. The verdict is found afresh now and then.
            if history.should_compare_after_work:
                return []
            pairs = zip(calls, history.were_work, strict=True)
            return [call for call, was_work in pairs if was_work]
        if len(calls) > history.most_calls_as_work:
            return []
        if history.should_compare_after_work and not self._has_new_data(group):
            return []
        return history.rollouts.record_and_trim(calls)

    def _work_of_other_model(self, group: CallGroup) -> list[ModelCall]:
        """Of a model that the step does not train: a teacher, a reward model or an average."""
        if self._has_new_rollouts:
            return group.calls
        if group.history.is_regular:
            return self._usual_calls(group)
        if self._is_occasional(group):
            return group.calls
        if refills := self._refilling_a_buffer(group):
            return refills
        if self._is_first_step:
            sure = self._without_an_initial_evaluation(group)
        else:
            sure = [call for call in group.calls if self._follows_training(call)]
        if len(sure) == len(group.calls):
            return sure
        work = {*sure, *self._feeding_the_step(group)}
        return [call for call in group.calls if call in work]

    # The rules

    def _rollouts(self, group: CallGroup) -> list[ModelCall]:
        """The calls of a trained model that make the data which it trains on."""
        earlier_rollouts = group.history.rollouts
        may_be_agent = looks_like_an_agent(group.calls, self._trained)
        if may_be_agent and self._is_still_an_agent(group):
            calls = group.calls
        else:
            calls = self._feeding_the_step(group)
            if may_be_agent and not calls and self._acts_before_training(group):
                calls = group.calls
            if may_be_agent:
                earlier_rollouts.is_agent = bool(calls)
        stacks = group.history.stacks
        usual_stacks = stacks.recent_work | stacks.confirmed_work
        usual_stacks |= group.history.stacks_of_last_steps
        calls = from_first_usual_call(calls, usual_stacks)
        self._note_rollouts(group, calls)
        return earlier_rollouts.record_and_trim(calls) if calls else []

    def _is_still_an_agent(self, group: CallGroup) -> bool:
        """The second rollout is checked too, since the first may have been the training set."""
        earlier_rollouts = group.history.rollouts
        if earlier_rollouts.is_agent and len(earlier_rollouts.counts) == 1:
            return not self._trained_data.holds_earlier_rows(group.calls)
        return earlier_rollouts.is_agent

    def _note_rollouts(self, group: CallGroup, calls: list[ModelCall]) -> None:
        self._has_new_rollouts |= bool(calls) and not group.history.came_in_last_step

    def _acts_before_training(self, group: CallGroup) -> bool:
        """Where observations are too plain to compare, training cannot begin without rollouts.

        If the model has also made such calls in train mode, those in eval mode are an evaluation.
        """
        if not self._is_first_step or group.purpose.model in self._agents:
            return False
        return has_plain_observations(group.calls, self._trained)

    def _logs_accuracy_on_its_batch(self, group: CallGroup) -> bool:
        """For some batches, a few calls after the loading of the batch, with no more rows.

        Calls for every batch may be work, such as scoring it once before several steps on it.
        """
        calls, history = group.calls, group.history
        batches_since = self._trained[0].batches_loaded - history.previous_batches_loaded
        comes_with_every_batch = batches_since <= self._batches_before_training
        if comes_with_every_batch or history.came_in_last_step or self._has_generation:
            return False
        is_few = len(calls) <= self._most_occasional_calls
        most_rows = max(call.rows for call in self._trained)
        is_small = all(0 < call.rows <= most_rows for call in calls)
        return is_few and is_small and self._after_batch_load(calls) == calls

    def _feeding_the_step(self, group: CallGroup) -> list[ModelCall]:
        if not group.history.should_compare_after_evaluations:
            return []
        calls = self._trained_data.calls_that_feed(group.calls, self._trained, self._has_generation)
        return [] if calls and self._shares_only_activations(calls) else calls

    def _shares_only_activations(self, calls: list[ModelCall]) -> bool:
        """Whether the rows that they share with the step were made by trained layers, not by work.

        Such rows change with every update. So a decoder's pass over the training set has those of
        the next step and of no earlier one, just as rollouts do.
        """
        on_data = [call for call in self._trained if not call.has_input_with_gradient]
        if len(on_data) in (0, len(self._trained)) or calls[0].generates:
            return False
        previous = self._calls[self._position[calls[0]] - 1]
        if previous.role and previous.kind.model:
            return False
        if looks_like_an_agent(calls, self._trained) and has_far_fewer_rows(calls, self._trained):
            return False
        return not calls_with_trained_rows(calls, on_data)

    def _usual_calls(self, group: CallGroup) -> list[ModelCall]:
        """Of calls that come in every step. An evaluation may add more, as of an EMA teacher."""
        calls = group.calls
        if group.history.ran_after_batch_load:
            # A step may take further batches, as dynamic sampling does.
            on_its_batch = set(self._after_batch_load(calls) or calls)
            usual_stacks = group.history.stacks.work
            calls = [call for call in calls if call in on_its_batch or call.stack in usual_stacks]
        return group.history.rhythm.without_a_burst(calls)

    def _is_occasional(self, group: CallGroup) -> bool:
        """A few calls that some steps make on their batch, as self-conditioning does."""
        calls = group.calls
        if len(calls) > self._most_occasional_calls:
            return False
        if not {call.rows for call in calls} <= {call.rows for call in self._trained}:
            return False
        if self._batches_before_training > 0:
            return self._after_batch_load(calls) == calls
        return group.history.rhythm.is_frequent

    def _mirrors_first_training_call(self, group: CallGroup) -> bool:
        """A target or an attack that is made from the batch, before it is known to recur."""
        most_calls = _MOST_TARGETS_PER_TRAINING_CALL
        if group.purpose.has_input_gradients:
            most_calls = _MOST_ATTACKS_PER_TRAINING_CALL
        if not self._is_first_step or len(group.calls) > most_calls * len(self._trained):
            return False
        return {call.sizes for call in group.calls} <= {call.sizes for call in self._trained}

    def _pseudo_labelling(self, group: CallGroup) -> list[ModelCall]:
        """A few calls in every step, on data of which the step trains on a part or a noisy copy."""
        if not (self._is_first_step or group.history.came_in_last_step):
            return []
        calls = self._after_batch_load(group.calls) or group.calls
        if len(calls) > self._most_occasional_calls or not (
            self._is_first_step or self._has_new_data(group)
        ):
            return []
        trained = [call.data_sample for call in self._trained[:_MOST_COMPARED_TRAINING_CALLS]]
        if any(resemble(call.data_sample, sample) for call in calls for sample in trained):
            return calls
        return calls if self._trained_data.has_some_rows_of(calls, self._trained) else []

    def _acting(self, group: CallGroup) -> list[ModelCall]:
        """An agent's choices of action in every step, each on one new observation."""
        if not group.history.came_in_last_step or self._batches_before_training > 0:
            return []
        calls = group.history.rhythm.without_a_burst(group.calls)
        trained_rows = self._trained[0].rows
        is_few = len(calls) <= trained_rows and trained_rows >= _FEWEST_ROWS_OF_AN_AGENTS_BATCH
        is_acting = is_few and all(call.rows == 1 for call in calls)
        return calls if is_acting and self._has_new_data(group) else []

    def _without_an_initial_evaluation(self, group: CallGroup) -> list[ModelCall]:
        """In the first step. A teacher's accuracy may have been measured on a loader's batches.

        So may the baseline of a frozen model that is trained through, with or without a loader.
        """
        calls = group.calls
        on_step_batch = self._after_batch_load(calls)
        earlier = calls[: len(calls) - len(on_step_batch)]
        # A loop with two loaders may call the teacher between the one's batch and the other's.
        is_a_pass = len({call.batches_loaded for call in earlier}) > len(self._trained) + 1
        if group.purpose.model in self._reached_models:
            is_a_pass |= len(earlier) > self._most_occasional_calls
        return on_step_batch if is_a_pass else calls

    def _refilling_a_buffer(self, group: CallGroup) -> list[ModelCall]:
        """A frozen model that made the first steps' data makes more, as for a sparse autoencoder.

        The first fill may have had another caller, so until a refill is confirmed only the line
        that calls the model must be the same.
        """
        stacks, model = group.history.stacks, group.purpose.model
        if stacks.confirmed_work:
            calls = [call for call in group.calls if call.stack in stacks.work]
        else:
            lines = {stack[-1:] for stack in stacks.work}
            calls = [call for call in group.calls if call.stack[-1:] in lines]
        if not calls or model in self._reached_models or not self._may_make_the_input(calls[0]):
            return []
        # Samples from an average of the trained weights make every other call an evaluation's.
        return [] if any(map(self._is_built_like_a_trained_model, self._of_other_models)) else calls

    def _may_make_the_input(self, call: ModelCall) -> bool:
        """Whether the step trains on vectors as wide as a layer of the model, not on its inputs."""
        assert call.kind.model is not None
        batch = self._trained[0].batch
        if batch is None or not 0 < len(batch.shape) <= 2:
            return False
        is_as_wide = call.kind.model.has_layer_of_width(batch.shape[-1])
        return is_as_wide and (call.batch and call.batch.shape) != batch.shape

    # Where a call stands

    def _has_new_data(self, group: CallGroup) -> bool:
        return are_known_to_differ(group.history.previous_sample, group.calls[-1].data_sample)

    def _after_batch_load(self, calls: list[ModelCall]) -> list[ModelCall]:
        """Those after a loader had given the step its first batch. Empty if no loader did."""
        if self._batches_before_training <= 0:
            return []
        return [call for call in calls if call.batches_loaded >= self._trained[0].batches_loaded]

    def _follows_training(self, call: ModelCall) -> bool:
        return self._position[call] > self._position[self._trained[0]]
