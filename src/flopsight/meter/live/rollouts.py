"""Which calls of a trained model make the data that it then trains on.

The data shows that best. But an agent's observations may be too plain to be recognised, or reach
training much later through a replay buffer. So calls that have once been an agent's stay so.
"""

from collections import Counter, deque
from dataclasses import dataclass, field

from flopsight.meter.live.calls import ModelCall

_FEWEST_CALLS_OF_A_ROLLOUT = 4
_REMEMBERED_COUNTS = 8
# Of the recent counts, the share that must be equal for that count to be the usual one.
_SHARE_OF_A_USUAL_COUNT = 2 / 3
_FEWEST_CALLS_OF_AN_EVALUATION = 8


@dataclass(kw_only=True)
class RolloutHistory:
    """The earlier rollouts of one purpose. `counts` are their calls, or for generation its runs."""

    is_agent: bool = False
    counts: deque[int] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_COUNTS))
    # The rows of each call in the latest that had no evaluation beside it.
    usual_rows: set[int] = field(default_factory=set)

    def usual_count_below(self, count: int) -> int | None:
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

    def without_an_evaluation(self, calls: list[ModelCall]) -> list[ModelCall]:
        """Evaluation episodes look like rollouts, and come with them. They show in the count."""
        usual = self.usual_count_below(len(calls))
        if usual is None or len(calls) < usual + _FEWEST_CALLS_OF_AN_EVALUATION:
            self.usual_rows = {call.rows for call in calls}
            return calls
        like_usual = [call for call in calls if call.rows in self.usual_rows]
        return (like_usual if len(like_usual) >= usual else calls)[-usual:]


def looks_like_an_agent(calls: list[ModelCall], trained: list[ModelCall]) -> bool:
    """Many calls with fewer rows than training has, on inputs that no loader gave."""
    trained_rows = max(call.rows for call in trained)
    small = sum(0 < call.rows < trained_rows for call in calls)
    has_loader = calls[0].batches_loaded != calls[-1].batches_loaded
    return small >= _FEWEST_CALLS_OF_A_ROLLOUT and not has_loader


def generation_runs(calls: list[ModelCall]) -> list[list[ModelCall]]:
    """The calls of each `generate`, or of each pass through a loop of the job's own."""
    runs: list[list[ModelCall]] = []
    for call in calls:
        if not runs or _is_a_prompt(call, runs[-1][-1]):
            runs.append([])
        runs[-1].append(call)
    return runs


def _is_a_prompt(call: ModelCall, previous: ModelCall) -> bool:
    """A later call has one token if there is a cache, and else as many as before or one more."""
    width, previous_width = _width(call), _width(previous)
    continues = call.rows == previous.rows and width - previous_width in (0, 1)
    return width > 1 and not continues


def _width(call: ModelCall) -> int:
    return (call.batch and call.batch.width) or 0
