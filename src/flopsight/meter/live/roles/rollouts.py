"""Which calls of a trained model make the data that it then trains on.

Their data shows that best. But an agent's observations may be too plain to be recognised, or reach
training much later through a replay buffer. So calls that have once been an agent's stay so.
"""

from collections import Counter, deque
from dataclasses import dataclass, field

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.roles.call_stacks import CallStack
from flopsight.meter.live.roles.trained_data import are_too_plain_to_compare

_FEWEST_CALLS_OF_A_ROLLOUT = 4
_REMEMBERED_COUNTS = 8
# Of the recent counts, the share that must be equal for that count to be the usual one.
_SHARE_OF_A_USUAL_COUNT = 2 / 3
_FEWEST_CALLS_OF_AN_EVALUATION = 8
# With no data to go by, an agent's calls must be this much smaller than a training call.
_LEAST_RATIO_OF_TRAINED_TO_PLAIN_ROWS = 4


@dataclass(kw_only=True)
class RolloutHistory:
    """The earlier rollouts of one purpose. `counts` are their numbers of calls."""

    is_agent: bool = False
    counts: deque[int] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_COUNTS))
    # The rows of each call in the latest that had no evaluation beside it.
    usual_rows: set[int] = field(default_factory=set)

    def _record_count(self, count: int) -> int | None:
        """Note a step's `count`. Returns the usual one, if there is one and this exceeds it.

        A count that comes twice in a row may be the new usual one.
        """
        earlier = list(self.counts)
        self.counts.append(count)
        if not earlier or count == earlier[-1]:
            return None
        usual, times = Counter(earlier).most_common(1)[0]
        is_usual = times >= max(2, _SHARE_OF_A_USUAL_COUNT * len(earlier))
        return usual if is_usual and count > usual else None

    def record_and_trim(self, calls: list[ModelCall]) -> list[ModelCall]:
        """Note a step's rollouts, and return them less any calls beyond their usual number.

        Those are evaluation episodes, which look like rollouts and come with them.
        """
        usual = self._record_count(len(calls))
        if usual is None or len(calls) < usual + _FEWEST_CALLS_OF_AN_EVALUATION:
            self.usual_rows = {call.rows for call in calls}
            return calls
        like_usual = [call for call in calls if call.rows in self.usual_rows]
        return (like_usual if len(like_usual) >= usual else calls)[-usual:]


def place_of_first_usual_call(calls: list[ModelCall], usual_stacks: set[CallStack]) -> int:
    """0 if no call has one of those stacks."""
    return next((place for place, call in enumerate(calls) if call.stack in usual_stacks), 0)


def from_first_usual_call(calls: list[ModelCall], usual_stacks: set[CallStack]) -> list[ModelCall]:
    """Rollouts, less an episode that other lines of the job have run just before them."""
    first = place_of_first_usual_call(calls, usual_stacks)
    return calls[first:] if first >= _FEWEST_CALLS_OF_A_ROLLOUT else calls


def looks_like_an_agent(calls: list[ModelCall], trained: list[ModelCall]) -> bool:
    """Many calls with fewer rows than training has, on inputs that no loader gave."""
    trained_rows = max(call.rows for call in trained)
    small = sum(0 < call.rows < trained_rows for call in calls)
    has_loader = calls[0].batches_loaded != calls[-1].batches_loaded
    return small >= _FEWEST_CALLS_OF_A_ROLLOUT and not has_loader


def has_plain_observations(calls: list[ModelCall], trained: list[ModelCall]) -> bool:
    """Whether the calls are far smaller than training's, on inputs too plain to be compared."""
    if any(call.batch and call.batch.width for call in calls):
        return False  # Ids, as of a text that is sampled before training.
    return has_far_fewer_rows(calls, trained) and are_too_plain_to_compare(calls)


def has_far_fewer_rows(calls: list[ModelCall], trained: list[ModelCall]) -> bool:
    most_rows = max(call.rows for call in trained) / _LEAST_RATIO_OF_TRAINED_TO_PLAIN_ROWS
    return calls[0].rows <= most_rows
