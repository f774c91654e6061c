"""When to audit out of turn, since work can change while sizes and graphs stay the same."""

from time import perf_counter

# The pace is taken over at least so many steps. It is new if it differs by this factor.
_STEPS_OF_A_PACE = 8
_CHANGE_OF_PACE = 1.2
# A step that costs so little to observe is audited whenever the run has grown by this factor.
_CHEAP_AUDIT_S = 0.005
_GROWTH_BETWEEN_CHEAP_AUDITS = 1.125
# The budget of these audits: a sum to start with, and a share of the run's time.
_ALLOWANCE_S = 0.15
_SHARE_OF_THE_RUN = 0.0003


class ChangeWatch:
    """Asks for an audit when steps take a new length of time, and in a short run when it is cheap.

    An audit counts a step's operators again, to check the prediction. A pace is the mean step time
    of a few steps. One that has been audited is not new when it returns, so a job whose pace only
    jitters is soon left alone.
    """

    def __init__(self) -> None:
        self._started_s = self._stretch_began_s = perf_counter()
        self._stretch_began_step = self._audited_step = 0
        self._latest_pace_s: float | None = None
        self._audited_paces_s: list[float] = []
        self._has_new_pace = self._has_asked = False
        self._audit_cost_s = self._spent_s = 0.0

    def note_audit(self, step: int, cost_s: float) -> None:
        """A whole step has just been observed, for whatever reason."""
        self._stretch_began_s = perf_counter()
        self._stretch_began_step = self._audited_step = step
        if self._latest_pace_s is not None and self._is_new(self._latest_pace_s):
            self._audited_paces_s.append(self._latest_pace_s)
        if self._has_asked:
            self._spent_s += cost_s
        self._has_new_pace = self._has_asked = False
        self._audit_cost_s = cost_s

    def note_changed_work(self) -> None:
        """An audit has failed. A return to an earlier pace may be a return to the earlier work."""
        self._audited_paces_s = [] if self._latest_pace_s is None else [self._latest_pace_s]

    def request_audit_if_due(self, step: int) -> bool:
        steps = step - self._stretch_began_step
        if steps < _STEPS_OF_A_PACE:
            return False
        now_s = perf_counter()
        pace_s = self._latest_pace_s = (now_s - self._stretch_began_s) / steps
        self._stretch_began_s, self._stretch_began_step = now_s, step
        self._has_new_pace |= self._is_new(pace_s)

        has_grown = step >= _GROWTH_BETWEEN_CHEAP_AUDITS * self._audited_step
        is_wanted = self._has_new_pace or (has_grown and self._audit_cost_s < _CHEAP_AUDIT_S)
        allowed_s = _ALLOWANCE_S + _SHARE_OF_THE_RUN * (now_s - self._started_s)
        self._has_asked |= is_wanted and self._spent_s < allowed_s
        return self._has_asked

    def _is_new(self, pace_s: float) -> bool:
        return all(
            max(pace_s, audited_s) > _CHANGE_OF_PACE * min(pace_s, audited_s)
            for audited_s in self._audited_paces_s
        )
