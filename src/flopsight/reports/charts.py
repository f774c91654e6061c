"""The data of a document's charts. `html/bars.py` and `html/figures.py` draw them.

A chart's `description` is read out to those who cannot see it.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

Colour = Literal["good", "loss", "plain"]
TickFormat = Literal["percent", "integer"]


class Axis(NamedTuple):
    """An axis. With a `maximum` it runs from zero to that, and otherwise it fits the data."""

    title: str = ""
    tick_format: TickFormat | None = None
    from_zero: bool = False
    maximum: float | None = None
    log: bool = False
    ticks: Sequence[float] = ()


def percent_axis(title: str = "", maximum: float | None = None) -> Axis:
    return Axis(title, "percent", from_zero=True, maximum=maximum)


def time_axis(longest_s: float) -> tuple[Axis, int]:
    """An axis in the unit that suits a run's length, and the seconds in that unit."""
    if longest_s > 7200:
        return Axis("hours"), 3600
    if longest_s > 300:
        return Axis("minutes"), 60
    return Axis("seconds"), 1


class Bar(NamedTuple):
    """A horizontal bar of length `value` that begins at `start`. `interval` is its whisker.

    A bar with an `anchor` can be linked to.
    """

    label: str
    value: float
    value_text: str
    colour: Colour = "good"
    start: float = 0
    hatched: bool = False
    interval: tuple[float, float] | None = None
    anchor: str = ""


class BarChart(NamedTuple):
    """Horizontal bars, from the top down. A chart without bars is not shown.

    The scale runs to `maximum`, or else to the longest bar.
    """

    description: str
    bars: Sequence[Bar]
    maximum: float | None = None


class ChartSeries(NamedTuple):
    """A line or a set of markers. `hover_texts` and `hollow`, if given, have an item per point."""

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    mode: Literal["lines", "markers", "lines+markers"] = "lines"
    hover_texts: Sequence[str] | None = None
    hollow: Sequence[bool] | None = None
    colour: Colour | None = None


class LineChart(NamedTuple):
    """Lines or markers on common axes. `shaded` holds ranges of x that get a grey background."""

    description: str
    series: Sequence[ChartSeries]
    x_axis: Axis
    y_axis: Axis
    shaded: Sequence[tuple[float, float]] = ()


class StackedChart(NamedTuple):
    """Named `layers` stacked at each `x`. `callouts` label the stacks at some values of x."""

    description: str
    x: Sequence[int]
    layers: Mapping[str, Sequence[float]]
    x_axis: Axis
    y_axis: Axis
    callouts: Mapping[int, str]


class RooflinePoint(NamedTuple):
    """A run or an operator on a roofline chart."""

    flops_per_byte: float
    flops_per_s: float
    hover_text: str


class RooflineChart(NamedTuple):
    """A device's roofline, with named groups of points and perhaps a line at a run's mean rate."""

    peak_flops_per_s: float
    bandwidth_bytes_per_s: float
    groups: Mapping[str, Sequence[RooflinePoint]]
    mean_flops_per_s: float | None = None
    description: str = "The roofline, with the work on it"


class TimelineBar(NamedTuple):
    """A stretch of time on a timeline, in the unit of its axis.

    The `whole_name` of its kernel is too long to hover, so it is shown under the chart.
    """

    start: float
    length: float
    hover_text: str
    whole_name: str


class TimelineChart(NamedTuple):
    """Named `lanes` of stretches on an axis from zero to `end`, which the reader can zoom."""

    description: str
    lanes: Mapping[str, Sequence[TimelineBar]]
    unit: str
    end: float


Chart = BarChart | LineChart | StackedChart | RooflineChart | TimelineChart
