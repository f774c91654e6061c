"""The one rule that finds warm-up and stalls, in a meter's record and in a log alike.

It looks at consecutive intervals, each with its work, its steps and its time. An interval is off
the pace only if it is so both for its work and for its steps, so a step that is long because its
batch is large is not slow. It must also lie far outside the usual scatter.
"""

from typing import NamedTuple

import numpy as np

from flopsight.core.arrays import Flags, Floats, Ints

MOST_WARM_UP_INTERVALS = 10
# A figure from fewer steps than this gets a warning.
FEWEST_STEADY_STEPS = 5
# How far off the usual pace an interval must be, as a share of that pace.
_WARM_UP_DEVIATION = 0.05
_RECOMPILE_DEVIATION = 2.0
STALL_DEVIATION = 0.2
# Intervals of 3 and of 9 times the usual length, which stand out even from a slow stretch.
_LONG_STALL_DEVIATIONS = (2.0, 8.0)
_SKIPPED_DEVIATION = 0.8
_SCATTER_MULTIPLE = 6
# Slow intervals that come more often, or last longer, are how the job runs.
_MOST_STALLED_SHARE = 0.15
_INTERVALS_IN_A_SLOWDOWN = 6
_INTERVALS_IN_A_FINAL_SLOWDOWN = 3
# Stalls that move the mean pace by less, or that are shorter in all, stay in it.
_LEAST_EFFECT = 0.02
LEAST_STALL_S = 0.25
# With fewer, there is no usual pace to stall from.
_FEWEST_INTERVALS = 5


class Timing(NamedTuple):
    """Amounts, and the seconds that they took, for each interval."""

    amount: Floats
    seconds: Floats


class Pace:
    """How far each interval is from the usual pace, which is that of the `usable` ones.

    A difference of up to `resolution_s` may be the clock's rounding, and counts as none.
    """

    def __init__(self, work: Timing, steps: Timing, usable: Flags, resolution_s: float = 0) -> None:
        self._work, self.steps = work, steps.amount
        self._deviations, self._scatters = [], []
        is_work_in_steps = all(map(np.array_equal, work, steps))
        for amount, seconds in (steps,) if is_work_in_steps else (work, steps):
            with np.errstate(all="ignore"):
                expected_s = amount * _median((seconds / amount)[usable], self.steps[usable])
                differs = abs(seconds - expected_s) > resolution_s
                deviation = np.nan_to_num(np.where(differs, seconds / expected_s - 1, 0), posinf=0)
            self._deviations.append(deviation)
            scatter = _median(abs(deviation[usable]), self.steps[usable])
            self._scatters.append(_SCATTER_MULTIPLE * scatter)

    def off_by(self, least_deviation: float) -> Ints:
        """1 for an interval that is slower by more than this, -1 for a faster one, and else 0."""
        is_slower = is_faster = np.ones(len(self.steps), bool)
        for deviation, scatter in zip(self._deviations, self._scatters, strict=True):
            is_slower = is_slower & (deviation > max(least_deviation, scatter))
            is_faster = is_faster & (deviation < -max(least_deviation, scatter))
        return is_slower.astype(np.int64) - is_faster

    def warm_up_length(self, known: Flags) -> int:
        """How many intervals at the start are warm-up: at most ten, and at most half.

        Those are the `known` ones and all straight after them that are off the pace. A compiler
        often runs again when a shape first changes, so a far slower one extends the warm-up.
        """
        most = min(MOST_WARM_UP_INTERVALS, len(known) // 2)
        direction = self.off_by(_WARM_UP_DEVIATION)
        # A start that stays faster than the rest is the pace before a slowdown.
        is_unsettled = known | ((direction != 0) & ~_lasting(direction < 0, self.steps))
        is_recompile = self.off_by(_RECOMPILE_DEVIATION) > 0
        length = 0
        for index in range(most):
            if is_recompile[index] or (index == length and is_unsettled[index]):
                length = index + 1
        return length

    def stalls(self, candidates: Flags, least_s: float = LEAST_STALL_S) -> Flags:
        """Those of the `candidates` that are rare and brief, and far slower than the rest."""
        stalled = np.zeros(len(candidates), bool)
        # A very long interval is judged apart, since it may lie among mildly slow ones.
        for deviation in (STALL_DEVIATION, *_LONG_STALL_DEVIATIONS):
            slow = candidates & (self.off_by(deviation) > 0)
            brief = slow & ~_lasting(slow, self.steps)
            if self._are_rare(stalled | brief):
                stalled |= brief
        if not self._matter(stalled, candidates, least_s):
            stalled[:] = False
        return stalled

    def skipped(self, candidates: Flags) -> Flags:
        """The rare ones of the `candidates` that are too fast to have done their work."""
        too_fast: Flags = candidates & (self.off_by(_SKIPPED_DEVIATION) < 0)
        return too_fast if self._are_rare(too_fast) else np.zeros(len(too_fast), bool)

    def _are_rare(self, stalled: Flags) -> bool:
        if len(stalled) < _FEWEST_INTERVALS:
            return False
        share = self.steps[stalled].sum() / np.nansum(self.steps)
        return bool(stalled.sum() == 1 or share <= _MOST_STALLED_SHARE)

    def _matter(self, stalled: Flags, candidates: Flags, least_s: float) -> bool:
        effect = self._mean_pace(candidates) / self._mean_pace(candidates & ~stalled) - 1
        return abs(effect) > _LEAST_EFFECT and bool(self._work.seconds[stalled].sum() > least_s)

    def _mean_pace(self, chosen: Flags) -> float:
        amount, seconds = self._work
        return float(seconds[chosen].sum() / (amount[chosen].sum() or 1)) or 1.0


def _median(values: Floats, steps: Floats) -> float:
    """The value of the median step, since a meter's later intervals hold many more steps."""
    if not np.ptp(steps) > 0:
        return float(np.median(values))
    order = np.argsort(values, kind="stable")
    steps_so_far = np.cumsum(steps[order])
    return float(values[order][np.searchsorted(steps_so_far, steps_so_far[-1] / 2)])


def _lasting(flags: Flags, steps: Floats) -> Flags:
    """The flags in a row of six intervals, or in a final row of three that hold six steps."""
    if not flags.any():
        return flags
    window = np.ones(_INTERVALS_IN_A_SLOWDOWN)
    ends_a_row = np.convolve(flags, window) >= len(window)
    lasting: Flags = np.convolve(ends_a_row, window)[len(window) - 1 :][: len(flags)] > 0
    final_row = np.logical_and.accumulate(flags[::-1])[::-1]
    if final_row.sum() >= _INTERVALS_IN_A_FINAL_SLOWDOWN and steps[final_row].sum() >= len(window):
        lasting |= final_row
    return lasting
