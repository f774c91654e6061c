"""Which calls of a frozen model belong to a step's evaluation, as a reward model's may."""

from bisect import bisect
from collections.abc import Mapping, Sequence

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.roles.call_stacks import CallStack, StackHistory, most_shared_frames


class Evaluation:
    """The `calls` of a step that are known to be an evaluation.

    `trained` are the step's training calls, and `other_work` what else it is known to need.
    `position` is each call's place in the step. The evaluation `is_in_every_step` if the last steps
    had one too. It `explains_new_calls` unless the step is the first, or has new rollouts.
    """

    def __init__(
        self,
        *,
        calls: Sequence[ModelCall],
        trained: Sequence[ModelCall],
        other_work: Sequence[ModelCall],
        position: Mapping[ModelCall, int],
        is_in_every_step: bool,
        explains_new_calls: bool,
    ) -> None:
        self._last, self._first_trained, self._position = calls[-1], trained[0], position
        self._is_in_every_step, self._explains_new_calls = is_in_every_step, explains_new_calls
        self._trained_positions = [position[call] for call in trained]
        last_place = position[self._last]
        later_work = (position[call] for call in other_work if position[call] > last_place)
        self._next_work_position = min(later_work, default=len(position))
        self._stacks = {call.stack for call in calls if call.stack}
        self._work_stacks = {call.stack for call in (*trained, *other_work) if call.stack}
        self._extra_frames: dict[CallStack, int] = {}

    def includes(self, call: ModelCall, earlier: StackHistory) -> bool:
        """By the lines that make the call if they tell, and otherwise by its place."""
        extra_frames = self._extra_frames_shared_with_evaluation(call.stack)
        if call.stack in earlier.confirmed_work or extra_frames < 0:
            return False
        is_beside = self._training_calls_before(call) == self._training_calls_before(self._last)
        if is_beside and not self._is_in_every_step:
            is_new = call.stack not in earlier.latest_work
            if extra_frames > 0 or (is_new and self._explains_new_calls):
                return True
        if self._training_calls_before(call):
            return False
        precedes_it = is_beside and self._position[call] < self._position[self._last]
        return precedes_it or self._uses_the_evaluations_batch(call)

    def _training_calls_before(self, call: ModelCall) -> int:
        return bisect(self._trained_positions, self._position[call])

    def _uses_the_evaluations_batch(self, call: ModelCall) -> bool:
        """Whether no loader has given a batch, and no work has begun, since the evaluation."""
        if self._position[call] > self._next_work_position:
            return False
        batch = self._last.batches_loaded
        return call.batches_loaded == batch and batch != self._first_trained.batches_loaded

    def _extra_frames_shared_with_evaluation(self, stack: CallStack) -> int:
        """Negative if the stack shares more frames with the work's."""
        if not self._work_stacks:
            return 0
        if stack not in self._extra_frames:
            with_work = most_shared_frames(stack, self._work_stacks)
            self._extra_frames[stack] = most_shared_frames(stack, self._stacks) - with_work
        return self._extra_frames[stack]
