"""Which calls a step needed, in which role, and which were evaluation.

A call that a backward pass reaches is training. Any other is part of the step if a framework says
so, if the step trains on its data, or if it comes with every step, as a teacher's does. What is
left is evaluation: above all, the trained model itself in eval mode on data of its own.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flopsight.meter.live.call_rhythm import CallRhythm
from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.trained_data import TrainedData, has_same_data, total_rows

# For each trained call.
_MOST_TARGET_CALLS = 2
_MOST_ATTACK_CALLS = 20
_MOST_OCCASIONAL_CALLS = 4
_MOST_STEPS_ABSENT = 4
_TIMES_ALWAYS_COMPARED = 4
_EVALUATIONS_THAT_ARE_OBSERVED = 2
# An agent acts on one observation for each environment, and trains on at least so many times more.
_LEAST_TRAINED_FOR_EACH_ACTED = 8


class _Purpose(NamedTuple):
    """What two calls that train nothing have in common if they serve the same end."""

    model: LiveModel
    train_mode: bool
    generates: bool
    differentiates: bool

    @property
    def is_plain_inference(self) -> bool:
        return not (self.train_mode or self.generates or self.differentiates)


def _purpose(call: ModelCall) -> _Purpose:
    assert call.kind.model is not None
    return _Purpose(
        call.kind.model.owner, call.kind.train_mode, call.generates, call.backward_passes > 0
    )


@dataclass(kw_only=True)
class _History:
    """What is known of the calls of one purpose, of those that no framework has spoken for."""

    rhythm: CallRhythm = field(default_factory=CallRhythm)
    latest_call: ModelCall | None = None
    # In the latest step that had any: how many there were, and how many steps before had as many,
    # none of them needed.
    count: int = 0
    like_evaluations: int = 0
    # Whether those that the latest step needed all came after a loader had given its batch.
    followed_the_batch: bool = False
    # Of the steps that had such calls, those that needed none and those that needed some.
    times_evaluated: int = 0
    times_needed: int = 0


@dataclass(kw_only=True)
class _Step:
    """The step whose calls are being judged.

    `own_batch` is the number of the first batch that a loader gave it, if one did. It
    `has_rollouts` if it trains on generation or rollouts of a kind that the last step did not have.
    """

    position: dict[ModelCall, int]
    trained: list[ModelCall]
    own_batch: int | None
    has_generation: bool = False
    has_rollouts: bool = False

    def on_own_batch(self, calls: list[ModelCall]) -> list[ModelCall]:
        if self.own_batch is None:
            return []
        return [call for call in calls if call.batches_loaded >= self.own_batch]

    def follows_training(self, call: ModelCall) -> bool:
        return self.position[call] > self.position[self.trained[0]]


class RoleAssigner:
    """Gives the calls of each step their roles, and remembers what the last steps held."""

    def __init__(self) -> None:
        self._is_first_step = True
        self._steps = self._batches_before_step = 0
        self._histories: dict[_Purpose, _History] = defaultdict(_History)
        self._in_last_step: set[_Purpose] = set()
        self._needed_in_last_step: Counter[_Purpose] = Counter()
        # Purposes that have come in consecutive steps, and for how many steps each has been absent.
        self._regular: dict[_Purpose, int] = {}
        self._trained_data = TrainedData()

    def is_regular(self, call: ModelCall) -> bool:
        """Whether such a call comes with every step, so that its data need not be compared."""
        return _purpose(call) in self._regular

    def expects_to_need(self, call: ModelCall) -> bool:
        """Before its step has ended: whether a call that trains nothing looks like part of it."""
        if call.in_training_step is not None:
            return call.in_training_step
        if call.kind.makes_graph or call.generates:
            return True
        return _purpose(call) in self._needed_in_last_step

    def expects_evaluation(self, call: ModelCall) -> bool:
        """Before its step has ended: whether every call like it has been an evaluation."""
        if call.in_training_step is not None:
            return not call.in_training_step
        history = None if call.kind.makes_graph else self._histories.get(_purpose(call))
        if history is None or history.times_needed:
            return False
        return history.times_evaluated >= _EVALUATIONS_THAT_ARE_OBSERVED

    def assign(self, calls: Sequence[ModelCall], steps: int, job_has_ended: bool) -> None:
        """Set each call's role. `calls` are those of one step, or of a routine's `steps`."""
        trained, gradient_free = [], []
        for call in calls:
            if call.ignored:
                continue
            if call.kind.model is None:
                call.role = None if job_has_ended else "trained"
            elif call.is_training:
                call.role = "trained" if any(call.kind.trainable_flags) else "frozen"
                trained.append(call)
            elif not (call.is_set_up or job_has_ended):
                gradient_free.append(call)
        if gradient_free or self._in_last_step:
            self._assign_gradient_free(calls, trained, gradient_free)
        if self._regular:
            self._forget_absent_purposes(steps)
        self._trained_data.remember(trained)
        self._is_first_step = False
        self._steps += steps
        if trained:
            self._batches_before_step = max(self._batches_before_step, trained[-1].batches_loaded)

    def _forget_absent_purposes(self, steps: int) -> None:
        for purpose, absent in list(self._regular.items()):
            self._regular[purpose] = 0 if purpose in self._in_last_step else absent + steps
            if self._regular[purpose] > _MOST_STEPS_ABSENT:
                del self._regular[purpose]

    def _assign_gradient_free(
        self, calls: Sequence[ModelCall], trained: list[ModelCall], gradient_free: list[ModelCall]
    ) -> None:
        undecided: dict[_Purpose, list[ModelCall]] = {}
        for call in gradient_free:
            if call.in_training_step is None:
                undecided.setdefault(_purpose(call), []).append(call)
        if not trained:
            _mark_as_needed(gradient_free)  # The user has said that this is a step.
        else:
            _mark_as_needed([call for call in gradient_free if call.in_training_step])
            if undecided:
                self._judge(self._new_step(calls, trained), undecided, gradient_free)
        self._in_last_step = set(undecided)
        self._needed_in_last_step = Counter(
            purpose for purpose, alike in undecided.items() for call in alike if call.role
        )

    def _new_step(self, calls: Sequence[ModelCall], trained: list[ModelCall]) -> _Step:
        first_batch = trained[0].batches_loaded
        return _Step(
            position={call: index for index, call in enumerate(calls)},
            trained=trained,
            own_batch=first_batch if first_batch > self._batches_before_step else None,
        )

    def _judge(
        self,
        step: _Step,
        undecided: dict[_Purpose, list[ModelCall]],
        gradient_free: list[ModelCall],
    ) -> None:
        """Generation first, then the trained models, then the others, which may serve either."""
        trained_models = {_purpose(call).model for call in step.trained}
        other_models = []
        for purpose in sorted(undecided, key=lambda purpose: not purpose.generates):
            alike = undecided[purpose]
            self._histories[purpose].rhythm.note(self._steps, len(alike))
            if not purpose.generates and purpose.model not in trained_models:
                other_models.append(purpose)
            elif purpose.is_plain_inference:
                self._conclude(step, purpose, alike, self._needed_in_eval_mode(step, alike))
            else:
                self._conclude(step, purpose, alike, self._needed_of_trained_model(step, alike))

        evaluations = [
            call for call in gradient_free if not call.role and _purpose(call) not in other_models
        ]
        for purpose in other_models:
            alike = undecided[purpose]
            rest = [call for call in alike if not _is_in_evaluation(step, call, evaluations)]
            needed = self._needed_of_other_model(step, purpose, rest)
            self._conclude(step, purpose, alike, needed)

    def _conclude(
        self, step: _Step, purpose: _Purpose, alike: list[ModelCall], needed: list[ModelCall]
    ) -> None:
        _mark_as_needed(needed)
        step.has_generation |= purpose.generates and bool(needed)
        history = self._histories[purpose]
        is_like_evaluation = not needed and len(alike) == history.count
        history.like_evaluations = history.like_evaluations + 1 if is_like_evaluation else 0
        history.count, history.latest_call = len(alike), alike[-1]
        history.followed_the_batch = bool(needed) and step.on_own_batch(needed) == needed
        if needed:
            history.times_needed += 1
        else:
            history.times_evaluated += 1

    def _needed_of_trained_model(self, step: _Step, alike: list[ModelCall]) -> list[ModelCall]:
        """Also for generation, by whichever model."""
        purpose = _purpose(alike[0])
        if self._recurs(purpose):
            return alike if purpose.generates else self._without_an_evaluation(step, alike)
        if self._mirrors_first_step(step, alike) or self._is_occasional(step, alike):
            return alike
        return self._feeding_the_step(step, alike)

    def _needed_in_eval_mode(self, step: _Step, alike: list[ModelCall]) -> list[ModelCall]:
        """Validation may come with every step too, so the data must tell.

        The first step has no earlier data to compare with, so the second is judged afresh.
        """
        purpose = _purpose(alike[0])
        if self._steps > 1 and self._needed_in_last_step[purpose] == len(alike):
            return alike
        if feeding := self._feeding_the_step(step, alike):
            return feeding
        history = self._histories[purpose]
        if not self._is_first_step:
            if purpose not in self._in_last_step or not _is_worth_comparing(history, alike):
                return []
            if history.latest_call is None or has_same_data(history.latest_call, alike[-1]):
                return []
        return _labelling_the_batch(step, alike) or self._acting(step, alike)

    def _acting(self, step: _Step, alike: list[ModelCall]) -> list[ModelCall]:
        """An agent's choices of action between two steps, which fill its replay buffer."""
        history = self._histories[_purpose(alike[0])]
        calls = history.rhythm.without_a_burst(alike)
        trained_rows = total_rows(step.trained[:1])
        is_small = all(
            0 < _LEAST_TRAINED_FOR_EACH_ACTED * total_rows([call]) <= trained_rows for call in calls
        )
        has_loader = calls[0].batches_loaded != calls[-1].batches_loaded
        is_few = total_rows(calls) <= trained_rows
        return calls if is_small and is_few and not (has_loader or self._is_first_step) else []

    def _needed_of_other_model(
        self, step: _Step, purpose: _Purpose, alike: list[ModelCall]
    ) -> list[ModelCall]:
        recurs = self._recurs(purpose)
        if not alike or step.has_rollouts:
            return alike
        if recurs:
            return self._without_an_evaluation(step, alike)
        if self._is_occasional(step, alike):
            return alike
        if self._is_first_step:
            # A teacher's accuracy may be measured before training, on a loader's batches.
            own = step.on_own_batch(alike)
            earlier_batches = {call.batches_loaded for call in alike[: len(alike) - len(own)]}
            if step.own_batch is None or len(earlier_batches) <= len(step.trained) + 1:
                return alike
        else:
            own = [call for call in alike if step.follows_training(call)]
        if len(own) == len(alike):
            return alike
        needed = {*own, *self._feeding_the_step(step, alike)}
        return [call for call in alike if call in needed]

    def _recurs(self, purpose: _Purpose) -> bool:
        if purpose in self._in_last_step:
            self._regular[purpose] = 0
        return purpose in self._regular

    def _without_an_evaluation(self, step: _Step, alike: list[ModelCall]) -> list[ModelCall]:
        """An evaluation may make calls like those of every step, such as an EMA teacher's."""
        history = self._histories[_purpose(alike[0])]
        if history.followed_the_batch and (own := step.on_own_batch(alike)):
            return own
        return history.rhythm.without_a_burst(alike)

    def _is_occasional(self, step: _Step, alike: list[ModelCall]) -> bool:
        """A few calls that some steps make on their batch, as self-conditioning does."""
        if alike[0].generates or len(alike) > _MOST_OCCASIONAL_CALLS * len(step.trained):
            return False
        if not set(map(_rows, alike)) <= set(map(_rows, step.trained)):
            return False
        rhythm = self._histories[_purpose(alike[0])].rhythm
        return step.on_own_batch(alike) == alike or rhythm.is_frequent

    def _mirrors_first_step(self, step: _Step, alike: list[ModelCall]) -> bool:
        """A target or an attack that is made from the batch, before it is known to recur."""
        if not self._is_first_step or alike[0].generates:
            return False
        most_calls = _MOST_ATTACK_CALLS if alike[0].backward_passes else _MOST_TARGET_CALLS
        has_trained_sizes = {call.sizes for call in alike} <= {call.sizes for call in step.trained}
        return has_trained_sizes and len(alike) <= most_calls * len(step.trained)

    def _feeding_the_step(self, step: _Step, alike: list[ModelCall]) -> list[ModelCall]:
        purpose = _purpose(alike[0])
        if not _is_worth_comparing(self._histories[purpose], alike):
            return []
        feeding = self._trained_data.calls_that_feed(alike, step.trained, step.has_generation)
        is_of_policy = purpose.generates or any(
            _purpose(call).model is purpose.model for call in step.trained
        )
        step.has_rollouts |= bool(feeding) and is_of_policy and purpose not in self._in_last_step
        return feeding


def _mark_as_needed(calls: list[ModelCall]) -> None:
    for call in calls:
        call.role = "generation" if call.generates else "frozen"


def _is_worth_comparing(history: _History, alike: list[ModelCall]) -> bool:
    """Comparing data makes the host wait for a device, so a like evaluation is checked ever more
    rarely."""
    times = history.like_evaluations + 1
    is_due = times <= _TIMES_ALWAYS_COMPARED or times.bit_count() == 1
    return is_due or len(alike) != history.count


def _labelling_the_batch(step: _Step, alike: list[ModelCall]) -> list[ModelCall]:
    """A few calls after a loader has given the step's batch, such as those for pseudo-labels."""
    own = step.on_own_batch(alike)
    is_few = len(own) <= _MOST_OCCASIONAL_CALLS * len(step.trained)
    most_rows = max(total_rows([call]) for call in step.trained)
    return own if is_few and all(0 < total_rows([call]) <= most_rows for call in own) else []


def _is_in_evaluation(step: _Step, call: ModelCall, evaluations: list[ModelCall]) -> bool:
    """Whether a frozen model's call serves an evaluation: it precedes one, or shares its batch."""
    if not evaluations or step.follows_training(call):
        return False
    last = evaluations[-1]
    if step.position[call] < step.position[last] and not step.follows_training(last):
        return True
    return call.batches_loaded == last.batches_loaded != step.trained[0].batches_loaded


def _rows(call: ModelCall) -> int | None:
    return call.batch.rows if call.batch else None
