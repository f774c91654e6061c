"""One rank's windows in time: which are warm-up, which steady, and whether the pace changed."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from flopsight.core.measures import ELEMENTS, FLOPS, PADDED, TOKENS
from flopsight.core.run import Window

# The meter gives each of the first steps its own window, so that warm-up can be cut off exactly.
SINGLE_STEPS = 10
_SLOW_START = 1.3
_LATE_COMPILE = 3.0


class Split(NamedTuple):
    warm_up: list[Window]
    steady: list[Window]
    other: list[Window]


def size(window: Window) -> float:
    """The work that a window's time should be in proportion to."""
    counts = window.counts
    return counts.get(FLOPS) or counts.get(PADDED + TOKENS) or counts.get(ELEMENTS) or 0


def split(windows: Sequence[Window]) -> Split:
    """Warm-up is the first step and the slow ones after it, up to half of the steps."""
    stepped = [window for window in windows if window.steps and not window.profiled]
    other = [window for window in windows if not window.steps or window.profiled]
    if len(stepped) < 3:
        return Split(stepped[:1], stepped[1:], other)

    # Windows grow longer, so those after the single steps say best what is usual.
    later = stepped[max(len(stepped) // 2, min(SINGLE_STEPS, len(stepped) - 3)) :][:32]
    per_step = median(window.step_s / window.steps for window in later)
    per_work = median(window.step_s / (size(window) or 1) for window in later)

    def slow(window: Window, factor: float) -> bool:
        """A step that is long because its batch is large is not slow."""
        by_work = window.step_s / (size(window) or 1) > factor * per_work
        return by_work and window.step_s / window.steps > factor * per_step

    cut, steps, most = 1, stepped[0].steps, sum([window.steps for window in stepped]) / 2
    for index, window in enumerate(stepped[1:], start=1):
        steps += window.steps
        if steps > most or index > max(cut, SINGLE_STEPS):
            break
        # A compiler often strikes again a step or two later, when a shape first changes.
        if slow(window, _SLOW_START if index == cut else _LATE_COMPILE):
            cut = index + 1
    return Split(stepped[:cut], stepped[cut:], other)
