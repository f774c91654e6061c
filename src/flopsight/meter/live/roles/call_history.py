"""What earlier steps have shown of each sort of call that trains nothing, such as a teacher's."""

from typing import Any, NamedTuple

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.roles.call_rhythm import CallRhythm
from flopsight.meter.live.roles.call_stacks import CallStack, StackHistory
from flopsight.meter.live.roles.rollouts import RolloutHistory

_MOST_STEPS_ABSENT = 4
# Comparing data makes the host wait for a device. So once a verdict has been given so many times in
# a row, it is checked only at intervals.
_VERDICTS_ALWAYS_CHECKED = 4
_VERDICTS_BETWEEN_CHECKS = 16
_EVALUATIONS_THAT_ARE_OBSERVED = 2
# The first step has no earlier data to compare with, so its verdict needs a second.
_STEPS_THAT_SETTLE_A_VERDICT = 2


class Purpose(NamedTuple):
    """What two calls that train nothing have in common if they serve the same end."""

    model: LiveModel
    train_mode: bool
    generates: bool
    has_input_gradients: bool
    # A part of the model that is called by itself and has no trainable weight, such as a tower.
    is_frozen_part: bool

    @classmethod
    def of(cls, call: ModelCall) -> "Purpose":
        kind, model = call.kind, call.kind.model
        assert model is not None
        is_part = model is not model.owner and not call.generates
        return cls(
            model=model.owner,
            train_mode=kind.train_mode,
            generates=call.generates,
            has_input_gradients=call.backward_passes > 0,
            is_frozen_part=is_part and not any(kind.trainable_flags),
        )

    @property
    def is_plain_eval_mode(self) -> bool:
        return not (self.train_mode or self.generates or self.has_input_gradients)


class CallHistory:
    """The steps that have had calls of one purpose, and whether those were work or evaluation.

    `begin_step` is called before a step's calls are judged, and `record_verdict` after.
    """

    def __init__(self) -> None:
        self.rhythm = CallRhythm()
        self.rollouts = RolloutHistory()
        # Whether the model trained in the latest step that had them.
        self.is_of_trained_model = False
        # Whether they have come in consecutive steps, and have not been long absent since.
        self.is_regular = False
        # The `data_sample` of the last such call of an earlier step.
        self.previous_sample: Any = None
        # How many batches the loaders had given by then.
        self.previous_batches_loaded = 0
        # Whether those that were work last time all came after a loader had given the step's batch.
        self.ran_after_batch_load = False
        # For each call of the latest step that had any, whether it was work.
        self.were_work: list[bool] = []
        self.stacks = StackHistory()
        self.consecutive_steps_as_work = 0
        # The most calls that one of those steps needed.
        self.most_calls_as_work = 0
        self._step = self._times_as_work = self._times_as_evaluation = 0
        # Consecutive evaluations at the same interval, none larger than an earlier one.
        self._evaluations_in_a_row = 0
        self._most_calls_as_evaluation = 0
        self._gap_of_evaluations: int | None = None

    @property
    def came_in_last_step(self) -> bool:
        return self.rhythm.latest_gap == 1

    @property
    def stacks_of_last_steps(self) -> set[CallStack]:
        """Those that have made such calls in any of the job's last three steps."""
        return self.stacks.seen_just_before(self._step)

    @property
    def is_settled_as_work(self) -> bool:
        return self.consecutive_steps_as_work >= _STEPS_THAT_SETTLE_A_VERDICT

    @property
    def has_only_been_evaluation(self) -> bool:
        is_known = self._times_as_evaluation >= _EVALUATIONS_THAT_ARE_OBSERVED
        return is_known and not self._times_as_work

    @property
    def should_compare_after_evaluations(self) -> bool:
        """False while the calls repeat an evaluation whose data need not be compared again."""
        return _is_check_due(self._evaluations_in_a_row)

    @property
    def should_compare_after_work(self) -> bool:
        return _is_check_due(self.consecutive_steps_as_work)

    def is_regular_in(self, step: int) -> bool:
        return self.is_regular and self.rhythm.steps_since_latest(step) <= _MOST_STEPS_ABSENT + 1

    def was_work_before(self, step: int) -> bool:
        return self.consecutive_steps_as_work > 0 and self.rhythm.steps_since_latest(step) == 1

    def begin_step(self, step: int, call_count: int, are_many: bool) -> None:
        """Note a step's calls, and whether they have become regular.

        That takes two consecutive steps. If they `are_many` and were no work last time, it takes
        three, since two may be a periodic evaluation and an epoch's last.
        """
        self._step, was_regular = step, self.is_regular_in(step)
        came_twice_before = self.came_in_last_step
        self.rhythm.note(step, call_count)
        has_come_often_enough = came_twice_before or not are_many or any(self.were_work)
        self.is_regular = was_regular or (self.came_in_last_step and has_come_often_enough)
        if not self.came_in_last_step:
            self.consecutive_steps_as_work = self.most_calls_as_work = 0
        gap = self.rhythm.latest_gap
        if gap != self._gap_of_evaluations or call_count > self._most_calls_as_evaluation:
            self._gap_of_evaluations, self._most_calls_as_evaluation = gap, call_count
            self._evaluations_in_a_row = 0

    def record_verdict(self, calls: list[ModelCall], ran_after_batch_load: bool) -> None:
        """Those of the step's `calls` that were work have been given a role."""
        self.were_work = [call.role is not None for call in calls]
        # Only generation's samples are compared later, and they may be on a device.
        first_samples = {
            call.stack: call.data_sample if call.generates else None for call in reversed(calls)
        }
        self.stacks.record(self._step, first_samples, {call.stack for call in calls if call.role})
        work = sum(self.were_work)
        self.previous_sample = calls[-1].data_sample
        self.previous_batches_loaded = calls[-1].batches_loaded
        self.ran_after_batch_load = ran_after_batch_load
        if work:
            self._times_as_work += 1
            self._evaluations_in_a_row = 0
            self.consecutive_steps_as_work += 1
            self.most_calls_as_work = max(self.most_calls_as_work, work)
        else:
            self._times_as_evaluation += 1
            self._evaluations_in_a_row += 1
            self.consecutive_steps_as_work = self.most_calls_as_work = 0


def _is_check_due(like_verdicts: int) -> bool:
    return like_verdicts < _VERDICTS_ALWAYS_CHECKED or like_verdicts % _VERDICTS_BETWEEN_CHECKS == 0
