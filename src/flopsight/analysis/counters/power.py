"""Watts against MFU, as a straight line for each kind of device."""

from collections.abc import Sequence
from statistics import correlation, fmean, linear_regression

from flopsight.core.counters import Points
from flopsight.reports.results.counters import PowerFit

_FEWEST_POINTS = 5
# A job at one steady pace says nothing of the slope.
_LEAST_RANGE = 0.05


def fit_power(device: str | None, against: str, pairs: Points) -> PowerFit | None:
    """The least-squares line, if there is one. Each of `pairs` is a share of the peak and watts."""
    percents = [100 * share for share, w in pairs if w > 0]
    watts = [w for _, w in pairs if w > 0]
    if len(percents) < _FEWEST_POINTS or max(percents) - min(percents) < 100 * _LEAST_RANGE:
        return None
    if min(watts) == max(watts):
        return None
    slope, intercept = linear_regression(percents, watts)
    errors = (
        abs(intercept + slope * share - w) / w for share, w in zip(percents, watts, strict=True)
    )
    return PowerFit(
        device=device,
        against=against,
        intercept_w=float(intercept),
        slope_w=float(slope),
        r_squared=float(correlation(percents, watts) ** 2),
        mean_error=fmean(errors),
        points=len(percents),
    )


def mfu_from_power(
    fits: Sequence[PowerFit], device: str | None, power_w: float | None
) -> float | None:
    """The MFU that this power suggests. Slopes differ fourfold, so only the device's fit serves."""
    if not (device and power_w):
        return None
    for fit in fits:
        if fit.device == device and fit.against == "mfu" and fit.slope_w > 0:
            mfu = (power_w - fit.intercept_w) / fit.slope_w / 100
            return mfu if 0 <= mfu <= 1 else None
    return None
