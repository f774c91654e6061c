"""Watts against MFU, as a straight line for each kind of device."""

from collections.abc import Sequence
from statistics import correlation, fmean, linear_regression

from flopsight.core.counters import Points
from flopsight.reports.results.counters import PowerFit

_FEWEST_POINTS = 5
# A job at one steady pace says nothing of the slope.
_LEAST_RANGE = 0.05


def fit(device: str | None, against: str, pairs: Points) -> PowerFit | None:
    """By least squares. `pairs` are a share of the peak, and watts."""
    shares, watts = [100 * share for share, w in pairs if w > 0], [w for _, w in pairs if w > 0]
    if len(shares) < _FEWEST_POINTS or max(shares) - min(shares) < 100 * _LEAST_RANGE:
        return None
    if min(watts) == max(watts):
        return None
    slope, intercept = linear_regression(shares, watts)
    errors = (
        abs(intercept + slope * share - w) / w for share, w in zip(shares, watts, strict=True)
    )
    return PowerFit(
        device=device,
        against=against,
        intercept_w=float(intercept),
        slope_w=float(slope),
        r_squared=float(correlation(shares, watts) ** 2),
        mean_error=fmean(errors),
        points=len(shares),
    )


def estimate(fits: Sequence[PowerFit], device: str | None, power_w: float | None) -> float | None:
    """Slopes differ fourfold between devices, so a fit serves its own kind alone."""
    for each in fits:
        if (
            device
            and power_w
            and (each.device, each.against) == (device, "mfu")
            and each.slope_w > 0
        ):
            share = (power_w - each.intercept_w) / each.slope_w / 100
            return share if 0 <= share <= 1 else None
    return None
