"""Whether a step still does what was counted: the same calls, training the same weights."""

from collections import Counter
from typing import Literal

from flopsight.meter.passes import Pass, Root

Pattern = frozenset[tuple[tuple[Root, int], float]]

_MOST_COUNTS = 100
# A job's calls must keep to another pattern for so many steps to be counted again, and not often.
_SETTLED, _MOST_SETTLED = 3, 5


class Counted:
    def __init__(self) -> None:
        self.main: Root | None = None
        self.roots: set[Root] = set()
        self._kinds: set[tuple[Root, int]] = set()
        self._earlier: list[set[tuple[Root, int]]] = []
        self._pattern: Pattern = frozenset()
        self._other: Pattern | None = None
        self._running = self._settled = 0

    def wants(self, root: Root, trainable: int) -> bool:
        """Whether this call may have to be counted, so that its arguments must be kept."""
        return (root, trainable) not in self._kinds or self._running == _SETTLED - 1

    def learn(self, found: list[Pass], main: Root) -> None:
        self.main, self.roots = main, {each.root for each in found}
        self._kinds = {(each.root, each.trainable) for each in found}
        self._earlier.append(self._kinds)
        self._pattern, self._other, self._running = self._of(found), None, 0

    def judge(self, found: list[Pass], alone: bool) -> Literal["same", "new", "differs"]:
        """Among ranks, only a change that all of them see at once begins a new count."""
        kinds = {(each.root, each.trainable) for each in found}
        if kinds == self._kinds and (len(kinds) == 1 or self._of(found) == self._pattern):
            self._running = 0
            return "same"
        pattern = self._of(found)
        self._running, self._other = self._running * (pattern == self._other) + 1, pattern
        if len(self._earlier) >= _MOST_COUNTS or not all(each.call for each in found):
            return "differs"
        roots = {each.root for each in found}
        thawed = roots == self.roots and kinds not in self._earlier
        if thawed or roots.isdisjoint(self.roots):
            return "new"
        if alone and self._running == _SETTLED and self._settled < _MOST_SETTLED:
            self._settled += 1
            return "new"
        return "differs"

    def _of(self, found: list[Pass]) -> Pattern:
        """Each kind of call, for one of the main model's."""
        calls = Counter((each.root, each.trainable) for each in found)
        batches = sum(each.root is self.main for each in found) or 1
        return frozenset((kind, n / batches) for kind, n in calls.items())
