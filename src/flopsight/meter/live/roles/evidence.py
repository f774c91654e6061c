"""What is noted of a call that may not be training, so that `assigner` can judge it later."""

from collections.abc import Sequence

from flopsight.meter import batch_inputs
from flopsight.meter.batch_inputs import BatchParts
from flopsight.meter.frameworks import trainers
from flopsight.meter.live import inputs
from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.generation import Generation
from flopsight.meter.live.roles.assigner import RoleAssigner
from flopsight.meter.live.roles.call_stacks import current_stack

_MOST_SAMPLES = 256
_MOST_SAMPLED_VALUES = 2**20
_CACHE_ARGUMENTS = ("past_key_values", "cache", "kv_cache")


class RoleEvidence:
    """Notes on each call of the running step what decides its role: its place, stack and data.

    After the first step, one whose calls all train needs none of that.
    """

    def __init__(self, roles: RoleAssigner, step_calls: Sequence[ModelCall]) -> None:
        self._roles, self._step_calls = roles, step_calls
        self._samples: _DataSamples | None = None

    def end_step(self) -> None:
        self._samples = None

    def note_training_call(self, call: ModelCall, arguments: BatchParts) -> None:
        """Any earlier call of the step that may be an evaluation is compared with this one."""
        if self._samples:
            self._samples.take(call, arguments)
            call.stack = current_stack()

    def note_possible_evaluation(
        self,
        call: ModelCall,
        arguments: BatchParts,
        generation: Generation | None,
        is_first_step: bool,
    ) -> None:
        """`generation` is the `generate` that makes the call, if one does."""
        if generation:
            generation.add(call, arguments)
        else:
            call.in_training_step = trainers.in_training_step()
            if not call.kind.makes_graph:
                _notice_generation_loop(call, arguments, self._step_calls)
        if call.in_training_step is None:
            call.stack = (generation.calls[0].stack if generation else ()) or current_stack()
        if call.in_loader:
            return
        is_undecided = call.in_training_step is None and not call.kind.decodes
        is_prompt = generation is not None and len(generation.calls) == 1
        may_be_compared = is_undecided and (is_prompt or not self._roles.is_regular(call))
        if may_be_compared or is_first_step:
            self._samples = self._samples or _DataSamples()
            self._samples.take(call, arguments)


class _DataSamples:
    """Keeps a little of the inputs of one step's calls, within a bound on its memory."""

    def __init__(self) -> None:
        self.taken = self._values = 0

    def take(self, call: ModelCall, arguments: BatchParts) -> None:
        """A trained call's sample is always kept, since the others are compared with it."""
        has_room = self.taken < _MOST_SAMPLES and self._values < _MOST_SAMPLED_VALUES
        is_training = call.kind.makes_graph and call.kind.train_mode
        if has_room or is_training:
            call.data_sample = inputs.data_sample(arguments)
            self.taken += 1
            self._values += 0 if call.data_sample is None else call.data_sample.numel()


def _notice_generation_loop(
    call: ModelCall, arguments: BatchParts, earlier_calls: Sequence[ModelCall]
) -> None:
    """A loop of the job's own passes a cache, or ids that are one longer each time."""
    earlier: list[ModelCall] = []
    for other in reversed(earlier_calls[-2:]):
        if other.kind.model is not call.kind.model or other.kind.makes_graph:
            break
        earlier.insert(0, other)
    if batch_inputs.first_present(arguments, _CACHE_ARGUMENTS) is not None:
        loop = [*earlier[-1:], call]
    elif earlier and earlier[-1].generates and _added_tokens(earlier[-1], call) in {0, 1}:
        loop = [call]  # Past the model's longest context, a loop crops its ids.
    elif len(earlier) == 2 and _added_tokens(*earlier) == _added_tokens(earlier[1], call) == 1:
        loop = [*earlier, call]
    else:
        return
    for each in loop:
        each.generates = True


def _added_tokens(earlier: ModelCall, later: ModelCall) -> int | None:
    """How many tokens each row has gained from one call to the next, if all have gained alike."""
    before, after = earlier.batch, later.batch
    if not (before and after and before.width and after.width) or before.rows != after.rows:
        return None
    if earlier.batches_loaded != later.batches_loaded:
        return None
    added = after.width - before.width
    if type(before.lengths) is list and after.lengths != [n + added for n in before.lengths]:
        return None
    return added
