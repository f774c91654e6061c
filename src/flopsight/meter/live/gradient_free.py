"""What is noted of a call that may not be training, so that `roles` can judge it later."""

from collections.abc import Sequence

from flopsight.meter import batch_inputs
from flopsight.meter.live import inputs
from flopsight.meter.live.calls import ModelCall

_MOST_SAMPLES = 256
_MOST_SAMPLED_VALUES = 2**20
_CACHE_ARGUMENTS = ("past_key_values", "cache", "kv_cache")


class DataSamples:
    """Keeps a little of the inputs of one step's calls, within a bound on its memory."""

    def __init__(self) -> None:
        self.taken = self._values = 0

    def take(self, call: ModelCall, arguments: batch_inputs.BatchParts) -> None:
        """A trained call's sample is always kept, since the others are compared with it."""
        has_room = self.taken < _MOST_SAMPLES and self._values < _MOST_SAMPLED_VALUES
        is_training = call.kind.makes_graph and call.kind.train_mode
        if has_room or is_training:
            call.data_sample = inputs.data_sample(arguments)
            self.taken += 1
            self._values += 0 if call.data_sample is None else call.data_sample.numel()


def notice_generation_loop(
    call: ModelCall, arguments: batch_inputs.BatchParts, earlier_calls: Sequence[ModelCall]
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
