"""Telling an evaluation's generation from rollouts, in a job that has both.

An evaluation has lines of its own, and comes between two steps, so before a step's rollouts. Any
other generation serves the rollouts: as a plan, a judge's verdict or a discarded sample.
"""

from flopsight.meter.live.call_history import CallHistory
from flopsight.meter.live.call_stacks import CallStack
from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.row_matching import are_known_to_be_equal
from flopsight.meter.live.trained_data import calls_with_trained_rows


def without_evaluation(
    calls: list[ModelCall], history: CallHistory, trained: list[ModelCall]
) -> list[ModelCall]:
    """Of one step's generation, of which some is known or expected to be rollouts."""
    stacks = history.stacks
    usual = stacks.recent_work | stacks.work
    if not calls or calls[0].stack in usual:
        return calls
    usual |= {call.stack for call in calls_with_trained_rows(calls, trained)}
    recurring = history.frequent_stacks | (stacks.always_present or set())
    if any(call.stack in usual for call in calls):
        recurring -= _with_the_same_prompts(calls, history)
    for place, call in enumerate(calls):
        if call.stack in usual or call.stack in recurring:
            return calls[place:]
    # Rollouts are known by their lines only if those have been seen to stay the same.
    return [] if stacks.confirmed_work else calls


def _with_the_same_prompts(calls: list[ModelCall], history: CallHistory) -> set[CallStack]:
    """The stacks that begin as they did last time. Held-out prompts do, and a plan's do not."""
    first_calls = {call.stack: call for call in reversed(calls)}
    return {
        stack
        for stack, call in first_calls.items()
        if are_known_to_be_equal(history.stacks.previous_sample(stack), call.data_sample)
    }
