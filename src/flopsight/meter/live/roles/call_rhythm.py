"""The steps in which one sort of call has come, which tell training from an evaluation."""

from collections import deque

from flopsight.meter.live.calls import ModelCall

_REMEMBERED_GAPS = 8
# A call in every step or in every second is no evaluation.
_LONGEST_REGULAR_GAP = 2
# Evaluations keep to a period, or are far apart. A call that comes by chance does neither.
_LONGEST_MEAN_OF_RANDOM_GAPS = 12
_STEPS_OF_A_USUAL_COUNT = 8
_BURST = 3


class CallRhythm:
    """When calls that serve one end have come, and how many of them in a step."""

    def __init__(self) -> None:
        self._latest_step: int | None = None
        self._gaps: deque[int] = deque(maxlen=_REMEMBERED_GAPS)
        self._usual_count = self._steps_with_usual_count = 0
        # Set if the latest step had several times the usual number of calls: that usual number.
        self._usual_count_before_burst: int | None = None

    def note(self, step: int, count: int) -> None:
        if self._latest_step is not None:
            self._gaps.append(step - self._latest_step)
        self._latest_step = step
        is_settled = self._steps_with_usual_count >= _STEPS_OF_A_USUAL_COUNT
        follows_burst = self._usual_count_before_burst is not None
        self._usual_count_before_burst = None
        if count == self._usual_count:
            self._steps_with_usual_count += 1
        elif is_settled and count > _BURST * self._usual_count and not follows_burst:
            self._usual_count_before_burst = self._usual_count
        else:
            self._usual_count, self._steps_with_usual_count = count, 1

    @property
    def latest_gap(self) -> int | None:
        """The steps from the time before the latest to the latest."""
        return self._gaps[-1] if self._gaps else None

    def steps_since_latest(self, step: int) -> int:
        return step - (self._latest_step or 0)

    def without_a_burst(self, calls: list[ModelCall]) -> list[ModelCall]:
        """The latest step's calls. An evaluation comes between two steps, so a burst is first."""
        usual_count = self._usual_count_before_burst
        return calls if usual_count is None else calls[-usual_count:]

    @property
    def is_frequent(self) -> bool:
        """Whether the calls come too often, or too irregularly, to be an evaluation."""
        gaps = self._gaps
        if not gaps:
            return False
        if max(gaps) == min(gaps):
            return len(gaps) > 1 and gaps[0] <= _LONGEST_REGULAR_GAP
        return sum(gaps) / len(gaps) <= _LONGEST_MEAN_OF_RANDOM_GAPS
