"""Where a chart's bars and a gauge's marks go, in percent of their track. They need no script."""

from typing import NamedTuple

from flopsight.reports.charts import Bar, BarChart
from flopsight.reports.document import Gauge

# A gauge's scale ends this far beyond what it shows.
_GAUGE_MARGIN = 1.25


class Span(NamedTuple):
    """A stretch of a track. It prints as its CSS."""

    left: float
    width: float

    def __str__(self) -> str:
        return f"left: {self.left:.2f}%; width: {self.width:.2f}%"


class PlacedBar(NamedTuple):
    """A bar with its own span, its whisker's, and that of zero if any bar is negative."""

    bar: Bar
    span: Span
    whisker: Span | None
    zero: Span | None


def place_bars(chart: BarChart) -> list[PlacedBar]:
    ends = [end for bar in chart.bars for end in (bar.start + bar.value, *(bar.interval or ()))]
    low = min(0, *ends)
    high = chart.maximum or max(0, *ends)
    return [
        PlacedBar(
            bar,
            _span((bar.start, bar.start + bar.value), low, high),
            _span(bar.interval, low, high) if bar.interval else None,
            _span((0, 0), low, high) if low else None,
        )
        for bar in chart.bars
    ]


def place_gauge(gauge: Gauge) -> tuple[Span, Span]:
    """The spans of what is expected, and of what was measured."""
    high = min(1, _GAUGE_MARGIN * max(*gauge.expected, *gauge.measured))
    return _span(gauge.expected, 0, high), _span(gauge.measured, 0, high)


def _span(ends: tuple[float, float], low: float, high: float) -> Span:
    left, right = sorted(min(1, (end - low) / (high - low or 1)) * 100 for end in ends)
    return Span(left, right - left)
