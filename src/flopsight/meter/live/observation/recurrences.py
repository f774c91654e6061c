"""When a rare call will come again, if it keeps to a period as a regulariser or a teacher may."""

from collections.abc import Hashable
from dataclasses import dataclass

_MOST_FOLLOWED = 64


@dataclass(slots=True)
class _Sighting:
    step: int
    steps_since_earlier: int | None = None


class Recurrences:
    """Predicts the next step of a periodic call, once it has come three times at equal intervals.

    A call is known to be unusual only after it has run, when it is too late to observe it.
    """

    def __init__(self) -> None:
        self._latest: dict[Hashable, _Sighting] = {}
        self._expected_steps: set[int] = set()

    def note(self, call: Hashable, step: int) -> None:
        """`call` names a sort of call that ran in `step`, and that cannot be predicted yet."""
        earlier = self._latest.pop(call, None)
        if earlier is None:
            self._latest[call] = _Sighting(step)
        elif earlier.step == step:
            self._latest[call] = earlier
        else:
            period = step - earlier.step
            if period > 1 and period == earlier.steps_since_earlier:
                self._expected_steps.add(step + period)
            self._latest[call] = _Sighting(step, period)
        if len(self._latest) > _MOST_FOLLOWED:
            del self._latest[next(iter(self._latest))]

    def next_expected(self, step: int) -> int | None:
        """The first step, from `step` on, in which such a call is expected."""
        if not self._expected_steps:
            return None
        self._expected_steps = {each for each in self._expected_steps if each >= step}
        return min(self._expected_steps, default=None)
