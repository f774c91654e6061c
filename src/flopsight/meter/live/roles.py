"""Which calls a step needed, in which role, and which were evaluation.

A call that a backward pass reaches is training. Any other is part of the step if a framework says
so, if the step trains on its data, or if it comes with every step, as a teacher's does. What is
left is evaluation: above all, the trained model itself in eval mode on data of its own.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from flopsight.meter.live.call_rhythm import CallRhythm
from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.models import LiveModel
from flopsight.pytorch.patching import reads_unrecorded

_MOST_ROWS_COMPARED = 256
_FEWEST_DISTINCT_VALUES = 3
# For each trained call.
_MOST_TARGET_CALLS = 2
_MOST_ATTACK_CALLS = 20
_MOST_OCCASIONAL_CALLS = 4
_MOST_STEPS_ABSENT = 4
_STEPS_ALWAYS_COMPARED = 4


class _Purpose(NamedTuple):
    """What two calls that train nothing have in common if they serve the same end."""

    model: LiveModel
    train_mode: bool
    generates: bool
    differentiates: bool


def _purpose(call: ModelCall) -> _Purpose:
    assert call.kind.model is not None
    return _Purpose(
        call.kind.model.owner, call.kind.train_mode, call.generates, call.backward_passes > 0
    )


class RoleAssigner:
    """Gives the calls of each step their roles, and remembers what the last steps held."""

    def __init__(self) -> None:
        self._is_first_step = True
        self._step = self._batches_before_step = 0
        self._rhythms: dict[_Purpose, CallRhythm] = defaultdict(CallRhythm)
        self._in_last_step: Counter[_Purpose] = Counter()
        self._needed_in_last_step: Counter[_Purpose] = Counter()
        # Purposes that have come in consecutive steps, and for how many steps each has been absent.
        self._regular: dict[_Purpose, int] = {}
        self._steps_as_evaluation: Counter[_Purpose] = Counter()
        self._last_trained_data: list[torch.Tensor] = []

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
            elif not call.is_set_up:
                gradient_free.append(call)
        if gradient_free or self._in_last_step:
            needed = [] if job_has_ended else self._needed(calls, trained, gradient_free)
            for call in needed:
                call.role = "generation" if call.generates else "frozen"
            self._in_last_step = Counter(map(_purpose, gradient_free))
            self._needed_in_last_step = Counter(map(_purpose, needed))
        if self._regular:
            self._forget_absent_purposes(steps)
        if trained and trained[0].data_sample is not None:
            self._last_trained_data = _samples(trained)
        self._is_first_step = False
        self._step += steps
        if trained:
            self._batches_before_step = max(self._batches_before_step, trained[-1].batches_loaded)

    def _forget_absent_purposes(self, steps: int) -> None:
        for purpose, absent in list(self._regular.items()):
            self._regular[purpose] = 0 if purpose in self._in_last_step else absent + steps
            if self._regular[purpose] > _MOST_STEPS_ABSENT:
                del self._regular[purpose]

    def _needed(
        self, calls: Sequence[ModelCall], trained: list[ModelCall], gradient_free: list[ModelCall]
    ) -> list[ModelCall]:
        if not trained:
            return gradient_free  # The user has said that this is a step.
        trained_models = {_purpose(call).model for call in trained}
        needed = {call for call in gradient_free if call.in_training_step}
        undecided: dict[_Purpose, list[ModelCall]] = {}
        for call in gradient_free:
            if call.in_training_step is None:
                undecided.setdefault(_purpose(call), []).append(call)

        other_models = []
        for purpose, alike in undecided.items():
            self._rhythms[purpose].note(self._step, len(alike))
            is_trained = purpose.model in trained_models
            if not is_trained and not purpose.generates:
                other_models.append(purpose)
            elif is_trained and not any(
                (purpose.train_mode, purpose.generates, purpose.differentiates)
            ):
                needed.update(self._needed_in_eval_mode(purpose, alike, trained))
            elif self._recurs(purpose):
                needed.update(self._without_a_burst(purpose, alike))
            elif self._mirrors_first_step(alike, trained) or self._is_occasional(alike, trained):
                needed.update(alike)
            else:
                needed.update(self._feeding_the_step(alike, trained))

        position = {call: index for index, call in enumerate(calls)}
        evaluations = [
            call
            for call in gradient_free
            if call not in needed and _purpose(call) not in other_models
        ]
        has_rollouts = bool(needed)
        for purpose in other_models:
            alike = [
                call
                for call in undecided[purpose]
                if not _is_in_evaluation(call, evaluations, trained[0], position)
            ]
            is_usual = self._recurs(purpose) or self._is_first_step or has_rollouts
            if is_usual or self._is_occasional(alike, trained):
                needed.update(alike)
            else:
                needed.update(call for call in alike if position[call] > position[trained[0]])
                needed.update(self._feeding_the_step(alike, trained))
        return [call for call in gradient_free if call in needed]

    def _needed_in_eval_mode(
        self, purpose: _Purpose, alike: list[ModelCall], trained: list[ModelCall]
    ) -> list[ModelCall]:
        """Validation may come with every step too, so only the data can tell.

        Comparing makes the host wait for a device, so a steady pattern is checked ever more rarely.
        """
        if self._needed_in_last_step[purpose] == len(alike):
            return alike
        is_steady = (
            self._in_last_step[purpose] == len(alike) and not self._needed_in_last_step[purpose]
        )
        steps = self._steps_as_evaluation[purpose] + 1 if is_steady else 0
        self._steps_as_evaluation[purpose] = steps
        if steps > _STEPS_ALWAYS_COMPARED and steps.bit_count() > 1:
            return []
        return self._feeding_the_step(alike, trained)

    def _recurs(self, purpose: _Purpose) -> bool:
        if purpose in self._in_last_step:
            self._regular[purpose] = 0
        return purpose in self._regular

    def _without_a_burst(self, purpose: _Purpose, alike: list[ModelCall]) -> list[ModelCall]:
        """An evaluation may make calls like those of every step, such as an attack's, but more."""
        usual_count = self._rhythms[purpose].usual_count_before_burst
        if usual_count is None or purpose.generates:
            return alike
        return alike[-usual_count:]  # An evaluation comes between two steps, so it is the first.

    def _is_occasional(self, alike: list[ModelCall], trained: list[ModelCall]) -> bool:
        """A few calls that some steps make on their batch, as self-conditioning does."""
        if not alike or alike[0].generates or len(alike) > _MOST_OCCASIONAL_CALLS * len(trained):
            return False
        if not set(map(_rows, alike)) <= set(map(_rows, trained)):
            return False
        first_batch = trained[0].batches_loaded
        has_new_batch = first_batch > self._batches_before_step
        if has_new_batch and all(call.batches_loaded >= first_batch for call in alike):
            return True  # They came after a loader had given the step's batch.
        return self._rhythms[_purpose(alike[0])].is_frequent

    def _mirrors_first_step(self, alike: list[ModelCall], trained: list[ModelCall]) -> bool:
        """A target or an attack that is made from the batch, before it is known to recur."""
        most_calls = _MOST_ATTACK_CALLS if alike[0].backward_passes else _MOST_TARGET_CALLS
        if not self._is_first_step or alike[0].generates or len(alike) > most_calls * len(trained):
            return False
        return {call.sizes for call in alike} <= {call.sizes for call in trained}

    def _feeding_the_step(
        self, alike: list[ModelCall], trained: list[ModelCall]
    ) -> list[ModelCall]:
        """The calls on a batch of which the step then trains on some rows, for the first time."""
        trained_data = _as_bytes(_samples(trained))
        if not trained_data or not alike:
            return []
        # A model may be validated on its training data. Prompts, though, come round again.
        earlier_data = b"" if alike[0].generates else _as_bytes(self._last_trained_data)
        batches = set()
        for call in alike:
            if call.data_sample is not None and call.batches_loaded not in batches:
                rows = _distinctive_rows(call.data_sample)
                if any(row in trained_data and row not in earlier_data for row in rows):
                    batches.add(call.batches_loaded)
        # Rollouts may take several batches. Those before the first that matches are a validation's.
        first_batch = min(batches, default=None)
        if first_batch is None:
            return []
        return [call for call in alike if call.batches_loaded >= first_batch]


def _is_in_evaluation(
    call: ModelCall,
    evaluations: list[ModelCall],
    first_trained: ModelCall,
    position: dict[ModelCall, int],
) -> bool:
    """Whether a frozen model's call serves an evaluation: it precedes one, or shares its batch."""
    if not evaluations or position[call] > position[first_trained]:
        return False
    last = evaluations[-1]
    if position[call] < position[last] < position[first_trained]:
        return True
    return call.batches_loaded == last.batches_loaded != first_trained.batches_loaded


def _rows(call: ModelCall) -> int | None:
    return call.batch.rows if call.batch else None


def _samples(calls: Sequence[ModelCall]) -> list[torch.Tensor]:
    return [call.data_sample for call in calls if call.data_sample is not None]


@reads_unrecorded
def _as_bytes(samples: Sequence[torch.Tensor]) -> bytes:
    return b"".join(sample.cpu().numpy().tobytes() for sample in samples)


@reads_unrecorded
def _distinctive_rows(sample: torch.Tensor) -> list[bytes]:
    """Rows of ids lose the run at each end, which may be padding or fall to the labels' shift."""
    rows = []
    for row in sample[:_MOST_ROWS_COMPARED].cpu().numpy():
        if not sample.is_floating_point():
            changes = np.flatnonzero(row[1:] != row[:-1])
            row = row[changes[0] + 1 : changes[-1] + 1] if len(changes) else row[:0]
        if len(set(row.tolist())) >= _FEWEST_DISTINCT_VALUES:
            rows.append(row.tobytes())
    return rows
