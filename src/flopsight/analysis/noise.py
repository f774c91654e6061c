"""How well a run's speed is known, and whether a change in it is more than noise.

Neighbouring steps are alike, so the scatter is that of a few long stretches, and not of steps.
"""

from collections.abc import Sequence
from math import exp, hypot, sqrt

from flopsight.reports.report import Noise

_MOST_STRETCHES = 10
# Student's t at 97.5%, from 1 degree of freedom on.
_T = (
    *(12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262),
    *(2.228, 2.201, 2.179, 2.160, 2.145, 2.131, 2.120, 2.110, 2.101),
)


def of(pieces: Sequence[tuple[float, float]]) -> Noise | None:
    """`pieces` are consecutive, each with its work and its time. The speed is a ratio of sums."""
    work, time_s = sum(each for each, _ in pieces), sum(each for _, each in pieces)
    if len(pieces) < 2 or not (work and time_s):
        return None
    n, done = min(_MOST_STRETCHES, len(pieces)), 0.0
    excess: dict[int, float] = {}
    for own, own_s in pieces:
        place = min(n - 1, int((done + own / 2) / work * n))
        excess[place] = excess.get(place, 0) + own_s / time_s - own / work
        done += own
    if (n := len(excess)) < 2:
        return None
    error = sqrt(sum(each**2 for each in excess.values()) * n / (n - 1))
    return Noise(relative_error=error, stretches=n)


def around(speed: float, noise: Noise | None) -> tuple[float, float] | None:
    """The 95% interval of one speed."""
    return interval(speed, noise, Noise(relative_error=0, stretches=_MOST_STRETCHES))


def interval(ratio: float, before: Noise | None, after: Noise | None) -> tuple[float, float] | None:
    """The 95% interval of a ratio of two speeds, by Welch's method."""
    if not (before and after):
        return None
    error = hypot(before.relative_error, after.relative_error)
    spread = sum(each.relative_error**4 / max(1, each.stretches - 1) for each in (before, after))
    freedom = int(error**4 / spread + 1e-9) if spread else len(_T)
    reach = exp(min(50, _T[max(1, min(freedom, len(_T))) - 1] * error))
    return ratio / reach, ratio * reach
