"""The calls that a dataset makes, as of a frozen encoder or of an agent that fills a buffer.

They serve whatever their batch is loaded for, so they follow the first call after the load.
"""

from collections.abc import Sequence

from flopsight.meter.live.calls import ModelCall

# A loader may be a batch ahead of training, and making its iterator may run the dataset too.
_LOADS_AHEAD = 2


def loading_for_the_step(calls: Sequence[ModelCall]) -> list[ModelCall]:
    """Those of a step's `calls` that load its batches. All the others have their roles."""
    found = []
    next_call_is_work = True
    for call in reversed(calls):
        if not call.in_loader:
            next_call_is_work = call.role is not None
        elif next_call_is_work and call.in_training_step is not False:
            found.append(call)
    return found


def without_an_earlier_pass(calls: list[ModelCall], training_calls: int) -> list[ModelCall]:
    """In the first step. A job may go through its loader before training, as for statistics."""
    loads = sorted({call.batches_loaded for call in calls})
    latest_loads = set(loads[-(training_calls + _LOADS_AHEAD) :])
    return [call for call in calls if call.batches_loaded in latest_loads]
