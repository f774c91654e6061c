"""When to audit out of turn, since work can change while sizes and graphs stay the same."""

from time import perf_counter

# The pace is taken over at least so many steps, and has changed if it differs by this factor.
_STEPS_OF_A_PACE = 8
_CHANGE_OF_PACE = 1.2
# A step that costs so little to observe is audited whenever the run has grown by this factor.
_CHEAP_AUDIT_S = 0.005
_GROWTH_BETWEEN_CHEAP_AUDITS = 1.125
# The budget of these audits: a sum to start with, and a share of the run's time.
_ALLOWANCE_S = 0.15
_SHARE_OF_THE_RUN = 0.0003


class ChangeWatch:
    """Asks for an audit when steps become faster or slower, and in a short run when it is cheap."""

    def __init__(self) -> None:
        self._started_s = self._stretch_began_s = perf_counter()
        self._stretch_began_step = self._audited_step = 0
        # The seconds that a step took in the latest stretch, and at the time of the last audit.
        self._latest_pace_s: float | None = None
        self._audited_pace_s: float | None = None
        self._pace_has_changed = False
        self._audit_cost_s = self._spent_s = 0.0

    def note_audit(self, step: int, cost_s: float) -> None:
        """A whole step has just been observed, for whatever reason."""
        self._stretch_began_s = perf_counter()
        self._stretch_began_step = self._audited_step = step
        self._audited_pace_s, self._pace_has_changed = self._latest_pace_s, False
        self._audit_cost_s = cost_s

    def asks_for_audit(self, step: int) -> bool:
        steps = step - self._stretch_began_step
        if steps < _STEPS_OF_A_PACE:
            return False
        now_s = perf_counter()
        pace_s = self._latest_pace_s = (now_s - self._stretch_began_s) / steps
        self._stretch_began_s, self._stretch_began_step = now_s, step
        if self._audited_pace_s is None:
            self._audited_pace_s = pace_s
        faster, slower = sorted((pace_s, self._audited_pace_s))
        self._pace_has_changed |= slower > _CHANGE_OF_PACE * faster

        has_grown = step >= _GROWTH_BETWEEN_CHEAP_AUDITS * self._audited_step
        is_wanted = self._pace_has_changed or (has_grown and self._audit_cost_s < _CHEAP_AUDIT_S)
        allowed_s = _ALLOWANCE_S + _SHARE_OF_THE_RUN * (now_s - self._started_s)
        if not is_wanted or self._spent_s >= allowed_s:
            return False
        self._spent_s += self._audit_cost_s
        return True
