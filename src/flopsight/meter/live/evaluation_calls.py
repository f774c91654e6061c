"""Which calls of a frozen model belong to a step's evaluation, as a reward model's may."""

from bisect import bisect
from collections.abc import Mapping, Sequence

from flopsight.meter.live.call_history import CallHistory
from flopsight.meter.live.call_sites import CallSite, most_shared_frames
from flopsight.meter.live.calls import ModelCall


class Evaluation:
    """The `calls` of a step that are known to be an evaluation.

    `trained` are the step's training calls, and `other_work` what else it is known to need.
    `position` is each call's place in the step. The evaluation `is_repeated` if the last steps had
    one too. It `is_all_that_is_new` unless the step is the first, or has new rollouts.
    """

    def __init__(
        self,
        *,
        calls: Sequence[ModelCall],
        trained: Sequence[ModelCall],
        other_work: Sequence[ModelCall],
        position: Mapping[ModelCall, int],
        is_repeated: bool,
        is_all_that_is_new: bool,
    ) -> None:
        self._last, self._first_trained, self._position = calls[-1], trained[0], position
        self._is_repeated, self._is_all_that_is_new = is_repeated, is_all_that_is_new
        self._trained_positions = [position[call] for call in trained]
        self._sites = {call.site for call in calls if call.site}
        self._work_sites = {call.site for call in (*trained, *other_work) if call.site}
        self._leads: dict[CallSite, int] = {}

    def includes(self, call: ModelCall, history: CallHistory) -> bool:
        """By the lines that make the call if they tell, and otherwise by its place."""
        if call.site in history.sites_without_evaluation:
            return False
        last = self._last
        trained_before = self._training_calls_before(call)
        if not self._is_repeated and trained_before == self._training_calls_before(last):
            if lead := self._lead_over_work(call.site):
                return lead > 0
            if self._is_all_that_is_new and call.site not in history.latest_work_sites:
                return True
        if trained_before:
            return False
        if self._position[call] < self._position[last] and not self._training_calls_before(last):
            return True
        return call.batches_loaded == last.batches_loaded != self._first_trained.batches_loaded

    def _training_calls_before(self, call: ModelCall) -> int:
        return bisect(self._trained_positions, self._position[call])

    def _lead_over_work(self, site: CallSite) -> int:
        """How many more frames the site shares with the evaluation's than with the work's."""
        if not self._work_sites:
            return 0
        if site not in self._leads:
            with_work = most_shared_frames(site, self._work_sites)
            self._leads[site] = most_shared_frames(site, self._sites) - with_work
        return self._leads[site]
