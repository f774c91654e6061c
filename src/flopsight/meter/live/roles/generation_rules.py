"""Telling an evaluation's generation from rollouts, in a job that has both.

An evaluation has lines of its own, and comes between two steps, so before a step's rollouts. Any
other generation serves the rollouts: as a plan, a judge's verdict or a discarded sample.
"""

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.roles.call_history import CallHistory
from flopsight.meter.live.roles.call_stacks import CallStack
from flopsight.meter.live.roles.row_matching import are_known_to_be_equal, share_with_added_ids
from flopsight.meter.live.roles.trained_data import calls_with_trained_rows

_LEAST_SHARE_OF_PROMPTS = 1 / 3


def without_evaluation(
    calls: list[ModelCall], history: CallHistory, trained: list[ModelCall]
) -> list[ModelCall]:
    """Those of one step's generating `calls` that are work: all from the first usual one on."""
    stacks = history.stacks
    usual = stacks.recent_work | stacks.work
    if not calls or calls[0].stack in usual:
        return calls
    usual |= {call.stack for call in calls_with_trained_rows(calls, trained)}
    usual |= _making_later_prompts(calls)
    always_present = stacks.always_present or set()
    recurring = history.stacks_of_last_steps | always_present
    if stacks.confirmed_work or any(call.stack in usual for call in calls):
        recurring -= _with_the_same_prompts(calls, history)
    if history.came_in_last_step:
        # Self-play may propose its tasks from one prompt, in every step from the first on.
        recurring |= always_present
    for place, call in enumerate(calls):
        if call.stack in usual or call.stack in recurring:
            return calls[place:]
    # No call has a usual stack. That makes them an evaluation, if the rollouts' stacks are known.
    return [] if stacks.confirmed_work else calls


def _making_later_prompts(calls: list[ModelCall]) -> set[CallStack]:
    """The stack of the first calls, if the next ones' prompts hold what it has generated."""
    first = calls[0]
    place = next((place for place, call in enumerate(calls) if call.stack != first.stack), 0)
    if not place:
        return set()
    samples = first.data_sample, calls[place - 1].data_sample, calls[place].data_sample
    return {first.stack} if share_with_added_ids(*samples) >= _LEAST_SHARE_OF_PROMPTS else set()


def _with_the_same_prompts(calls: list[ModelCall], history: CallHistory) -> set[CallStack]:
    """The stacks that begin as they did last time. Held-out prompts do, and a plan's seldom do."""
    first_calls = {call.stack: call for call in reversed(calls)}
    return {
        stack
        for stack, call in first_calls.items()
        if are_known_to_be_equal(history.stacks.previous_sample(stack), call.data_sample)
    }
