"""One rank's intervals in time: which are warm-up, which steady, and whether the pace changed."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from flopsight.core.measures import ELEMENTS, FLOPS, PADDED, TOKENS
from flopsight.core.record import Interval

# The meter gives each of the first steps its own interval, so that warm-up can be cut off exactly.
SINGLE_STEPS = 10
_SLOW_START = 1.3
_LATE_COMPILE = 3.0
_FEWEST_UNOBSERVED_STEPS = 5


class Split(NamedTuple):
    warm_up: list[Interval]
    steady: list[Interval]
    other: list[Interval]
    observed: list[Interval]


def size(interval: Interval) -> float:
    """The work that an interval's time should be in proportion to."""
    counts = interval.counts
    flops = sum([part.model_flops for part in interval.work.values()])
    if flops and counts.get(TOKENS) and PADDED + TOKENS in counts:
        return flops * counts[PADDED + TOKENS] / counts[TOKENS]
    return flops or counts.get(FLOPS) or counts.get(PADDED + TOKENS) or counts.get(ELEMENTS) or 0


def split(intervals: Sequence[Interval]) -> Split:
    """On a device, the steps that the meter observed are not steady, if enough others are."""
    stepped = [interval for interval in intervals if interval.steps and not interval.profiled]
    other = [interval for interval in intervals if not interval.steps or interval.profiled]
    warm_up, steady = _cut_warm_up(stepped)
    unobserved = [interval for interval in steady if not interval.observed]
    if sum([interval.steps for interval in unobserved]) < _FEWEST_UNOBSERVED_STEPS:
        return Split(warm_up, steady, other, [])
    return Split(warm_up, unobserved, other, [each for each in steady if each.observed])


def _cut_warm_up(stepped: list[Interval]) -> tuple[list[Interval], list[Interval]]:
    """Warm-up is the first step and the slow ones after it, up to half of the steps."""
    if len(stepped) < 3:
        return stepped[:1], stepped[1:]

    # Intervals grow longer, so those after the single steps say best what is usual.
    later = stepped[max(len(stepped) // 2, min(SINGLE_STEPS, len(stepped) - 3)) :][:32]
    per_step = median(interval.training_s / interval.steps for interval in later)
    per_work = median(interval.step_s / (size(interval) or 1) for interval in later)

    def slow(interval: Interval, factor: float) -> bool:
        """A step that is long because its batch is large is not slow."""
        by_work = interval.step_s / (size(interval) or 1) > factor * per_work
        return by_work and interval.training_s / interval.steps > factor * per_step

    cut, steps, most = 1, stepped[0].steps, sum([interval.steps for interval in stepped]) / 2
    for index, interval in enumerate(stepped[1:], start=1):
        steps += interval.steps
        if steps > most or index > max(cut, SINGLE_STEPS):
            break
        # A compiler often strikes again a step or two later, when a shape first changes.
        if slow(interval, _SLOW_START if index == cut else _LATE_COMPILE):
            cut = index + 1
    return stepped[:cut], stepped[cut:]
