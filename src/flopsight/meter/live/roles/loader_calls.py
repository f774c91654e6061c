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
        self, of_loaders: list[ModelCall], calls: Sequence[ModelCall], training_calls: int
    ) -> list[ModelCall]:
        """`calls` are all of the step's. Those outside loaders must have their roles by now."""
        by_stack: dict[CallStack, list[ModelCall]] = defaultdict(list)
        for call in of_loaders:
            if call.in_training_step is not False:
                by_stack[call.stack].append(call)
        # More loads than training can use are a pass over the data, as for its statistics.
        most_loads = training_calls + _LOADS_AHEAD
        if not self._training_stacks:
            most_loads += _MOST_ZIPPED
        before_work, work = _followed_by_work(calls), []
        for stack, own in by_stack.items():
            loads = len({call.batches_loaded for call in own})
            is_new = loads <= most_loads and before_work.issuperset(own)
            if is_new and len(self._training_stacks) < _MOST_STACKS:
                self._training_stacks.add(stack)
            if is_new or stack in self._training_stacks:
                work += own
        return work


def _followed_by_work(calls: Sequence[ModelCall]) -> set[ModelCall]:
    """The calls in loaders after which the next other call is work, or the step has no other."""
    found = set()
    next_call_is_work = True
    for call in reversed(calls):
        if not call.in_loader:
            next_call_is_work = call.role is not None
        elif next_call_is_work:
            found.add(call)
    return found
