"""How much observing the meter may do. An observed matmul costs the host some 20 microseconds."""

import random

# Every step is observed at first, since most jobs show all their kinds of work early.
_FIRST_STEPS = 3
_EARLY_STEPS = 32
_EARLY_ALLOWANCE_S = 0.2
# For calls that no law can price yet: a sum to start with, and a share of the run's time.
_ALLOWANCE_S = 1.0
_SHARE_FOR_NEW_CALLS = 0.0015
# The share of the run's time for the sample that audits the count.
_SHARE_FOR_AUDITS = 0.0004
# A call that the meter has never seen the like of is observed even when the budget is spent.
_OVERDRAFT_S = 1.0


class ObservationBudget:
    """Times are seconds on the host's clock."""

    def __init__(self, now_s: float) -> None:
        self.spent_s = 0.0
        self._started_s = self._next_audit_s = now_s
        self._steps = 0
        self._spent_before_step_s = 0.0
        # Its own generator, which leaves the job's alone. Jitter keeps audits off a job's period.
        self._random = random.Random(0)

    def balance_s(self, now_s: float) -> float:
        return _ALLOWANCE_S + _SHARE_FOR_NEW_CALLS * (now_s - self._started_s) - self.spent_s

    def allows_new_size(self, now_s: float) -> bool:
        return self.balance_s(now_s) > 0

    def allows_new_kind(self, now_s: float) -> bool:
        return self.balance_s(now_s) > -_OVERDRAFT_S

    def samples_next_step(self, now_s: float, on_device: bool, laws_need_data: bool) -> bool:
        """Called at the end of each step. On a device, observed steps cannot be timed."""
        self._steps += 1
        step_cost_s = self.spent_s - self._spent_before_step_s
        if step_cost_s:
            self._spent_before_step_s = self.spent_s
            wait_s = step_cost_s / _SHARE_FOR_AUDITS * self._random.uniform(0.5, 1.5)
            self._next_audit_s = now_s + wait_s
        if self._steps < _FIRST_STEPS:
            return self.allows_new_kind(now_s)
        if self._steps < _EARLY_STEPS and self.spent_s < _EARLY_ALLOWANCE_S and not on_device:
            return True
        if laws_need_data and self.allows_new_size(now_s):
            return True
        return now_s >= self._next_audit_s
