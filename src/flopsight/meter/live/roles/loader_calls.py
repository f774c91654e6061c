"""Judging the model calls that a dataset makes, as of a frozen encoder or of an agent.

They serve whatever their batch is loaded for. The first call after the load shows what that is, and
the job's lines that load it are then known for later steps.
"""

from collections import defaultdict
from collections.abc import Sequence

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.roles.call_stacks import CallStack

# A loader may be a batch ahead of training, and making its iterator may run the dataset too.
_LOADS_AHEAD = 2
# One line of a job may zip so many loaders.
_MOST_ZIPPED = 8
_MOST_STACKS = 64


class LoaderCalls:
    """Remembers the call stacks that have loaded batches for training."""

    def __init__(self) -> None:
        self._training_stacks: set[CallStack] = set()

    def work_among(
        self,
        of_loaders: list[ModelCall],
        calls: Sequence[ModelCall],
        training_calls: int,
        is_first_step: bool,
    ) -> list[ModelCall]:
        """`calls` are all of the step's. Those outside loaders must have their roles by now."""
        by_stack: dict[CallStack, list[ModelCall]] = defaultdict(list)
        for call in of_loaders:
            if call.in_training_step is not False:
                by_stack[call.stack].append(call)
        next_calls, work = _next_calls(calls), []
        for stack, own in by_stack.items():
            is_known = stack in self._training_stacks
            if is_known or _load_for_training(own, next_calls, training_calls, is_first_step):
                work += own
                if len(self._training_stacks) < _MOST_STACKS:
                    self._training_stacks.add(stack)
        return work


def _next_calls(calls: Sequence[ModelCall]) -> dict[ModelCall, ModelCall]:
    """For each call in a loader, the step's next call outside one, if there is any."""
    found = {}
    next_call = None
    for call in reversed(calls):
        if not call.in_loader:
            next_call = call
        elif next_call:
            found[call] = next_call
    return found


def _load_for_training(
    calls: list[ModelCall],
    next_calls: dict[ModelCall, ModelCall],
    training_calls: int,
    is_first_step: bool,
) -> bool:
    """Whether the `calls` of one stack come right before work, in no more loads than it can use.

    More loads are a pass over the data, as for its statistics.
    """
    if any(next_calls[call].role is None for call in calls if call in next_calls):
        return False
    spare_loads = len({call.batches_loaded for call in calls}) - training_calls - _LOADS_AHEAD
    if is_first_step:
        return spare_loads <= _MOST_ZIPPED
    last = calls[-1]
    loads_until_work = next_calls.get(last, last).batches_loaded - last.batches_loaded
    return spare_loads <= 0 and loads_until_work <= 1
