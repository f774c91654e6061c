"""Turns a chart's data into a Plotly figure, as plain dictionaries.

A colour is a CSS variable, which `page.js` resolves for the light or the dark theme. No chart
relies on colour alone: a label, a pattern or a symbol always makes the same distinction.
"""

from collections.abc import Sequence
from html import escape
from math import log10
from typing import Any

from flopsight.core.quantities import shorten_name
from flopsight.core.safe_text import printable
from flopsight.reports.charts import (
    Axis,
    ChartSeries,
    LineChart,
    RooflineChart,
    StackedChart,
    TimelineChart,
)

# A figure or any part of one, in Plotly's JSON schema.
Spec = dict[str, Any]

# The nth series of a chart takes the nth of each style.
_COLOURS = ("--good", "--loss", "--third", "--ink", "--plain")
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x", "star", "cross")
_PATTERNS = ("", "/", ".", "x")

_TICK_FORMATS = {"percent": ".3~%", "integer": "d"}
_BACKGROUND: Spec = {"type": "rect", "layer": "below", "line": {"width": 0}}
_PATTERN: Spec = {"fgcolor": "--paper", "size": 7, "fillmode": "overlay"}
_LANE_PX = 38
_LONGEST_HOVER = 100
# A stacked chart with more positions than this is drawn as areas.
_MAX_STACKED_BARS = 64


def plotly_figure(chart: TimelineChart | LineChart | StackedChart | RooflineChart) -> Spec:
    match chart:
        case TimelineChart():
            return _timeline_figure(chart)
        case LineChart():
            return _line_figure(chart)
        case StackedChart():
            return _stacked_figure(chart)
        case RooflineChart():
            return _roofline_figure(chart)


def _escape(text: str, max_length: int = 60) -> str:
    """Plotly reads HTML tags in a label, and `%{...}` in a hover text."""
    return escape(shorten_name(printable(text), max_length), quote=False).replace("%{", "%&#123;")


def _nth(styles: Sequence[str], index: int) -> str:
    return styles[index % len(styles)]


def _axis(axis: Axis) -> Spec:
    spec: Spec = {"title": {"text": _escape(axis.title), "font": {"size": 13}}}
    if axis.tick_format:
        spec["tickformat"] = _TICK_FORMATS[axis.tick_format]
    if axis.maximum:
        spec["range"] = [0, axis.maximum]
    elif axis.from_zero:
        spec["rangemode"] = "tozero"
    if axis.log:
        spec["type"] = "log"
    if axis.ticks:
        spec["tickvals"] = list(axis.ticks)
    elif axis.log:
        spec["dtick"] = 1
    return spec


def _timeline_figure(chart: TimelineChart) -> Spec:
    traces = []
    # A name may take kilobytes and have a thousand bars, so each bar has only its number.
    name_numbers: dict[str, int] = {}
    for index, (lane, bars) in enumerate(chart.lanes.items()):
        colour = _nth(_COLOURS, index)
        traces.append(
            {
                "type": "bar",
                "orientation": "h",
                "name": lane,
                "y": [lane] * len(bars),
                "base": [round(bar.start, 5) for bar in bars],
                "x": [round(bar.length, 5) for bar in bars],
                "hovertext": [_escape(bar.hover_text, _LONGEST_HOVER) for bar in bars],
                "hoverinfo": "text",
                "customdata": [
                    name_numbers.setdefault(bar.whole_name, len(name_numbers)) for bar in bars
                ],
                "marker": {"color": colour, "line": {"color": colour, "width": 0.3}},
            }
        )
    x_axis = _axis(Axis(chart.unit, maximum=chart.end)) | {"fixedrange": False}
    x_axis |= {"minallowed": 0, "maxallowed": chart.end}
    return _xy_figure(
        traces,
        x_axis,
        {"autorange": "reversed", "ticksuffix": " "},
        height=_LANE_PX * len(traces) + 70,
        showlegend=False,
        barmode="overlay",
        meta={"whole_names": list(map(printable, name_numbers))},
    )


def _scatter_trace(style_index: int, series: ChartSeries) -> Spec:
    colour = f"--{series.colour}" if series.colour else _nth(_COLOURS, style_index)
    symbol = _nth(_SYMBOLS, style_index)
    trace: Spec = {
        "type": "scatter",
        "mode": series.mode,
        "name": _escape(series.name, 40),
        "x": list(series.x),
        "y": list(series.y),
        "line": {"color": colour, "width": 2, "dash": _nth(_DASHES, style_index)},
        "marker": {"color": colour, "size": 8, "symbol": symbol},
    }
    if series.hover_texts is not None:
        trace["hovertext"] = [_escape(text, _LONGEST_HOVER) for text in series.hover_texts]
        trace["hoverinfo"] = "text"
    if series.hollow is not None:
        symbols = [f"{symbol}-open" if hollow else symbol for hollow in series.hollow]
        trace["marker"]["symbol"] = symbols
    return trace


def _xy_figure(traces: list[Spec], x_axis: Spec, y_axis: Spec, **layout: Any) -> Spec:
    defaults = {"height": 340, "xaxis": x_axis, "yaxis": y_axis, "showlegend": len(traces) > 1}
    return {"data": traces, "layout": defaults | layout}


def _line_figure(chart: LineChart) -> Spec:
    traces = [_scatter_trace(index, series) for index, series in enumerate(chart.series)]
    band = {**_BACKGROUND, "yref": "paper", "y0": 0, "y1": 1, "fillcolor": "--line"}
    bands = [{**band, "x0": start, "x1": end} for start, end in chart.shaded]
    return _xy_figure(traces, _axis(chart.x_axis), _axis(chart.y_axis), shapes=bands)


def _stacked_figure(chart: StackedChart) -> Spec:
    as_bars = len(chart.x) <= _MAX_STACKED_BARS
    traces = [
        {"name": name, "x": list(chart.x), "y": list(values), **_layer_style(index, as_bars)}
        for index, (name, values) in enumerate(chart.layers.items())
        if any(values)
    ]
    x_axis = _axis(chart.x_axis)
    if as_bars:
        x_axis["dtick"] = max(1, len(chart.x) // 16)
    arrow = {"ax": 0, "ay": -22, "arrowcolor": "--ink"}
    callouts = [
        {**arrow, "x": x, "y": sum(stack), "text": chart.callouts[x]}
        for x, *stack in zip(chart.x, *chart.layers.values(), strict=True)
        if x in chart.callouts
    ]
    return _xy_figure(
        traces, x_axis, _axis(chart.y_axis), barmode="stack", showlegend=True, annotations=callouts
    )


def _layer_style(index: int, as_bars: bool) -> Spec:
    colour = _nth(_COLOURS, index)
    pattern = {**_PATTERN, "shape": _nth(_PATTERNS, index), "fgopacity": 0.8}
    if as_bars:
        return {"type": "bar", "marker": {"color": colour, "pattern": pattern}}
    return {
        "type": "scatter",
        "stackgroup": "all",
        "fillcolor": colour,
        "fillpattern": pattern,
        "line": {"width": 1, "shape": "hvh", "color": colour},
    }


def _roofline_figure(chart: RooflineChart) -> Spec:
    peak, bandwidth = chart.peak_flops_per_s, chart.bandwidth_bytes_per_s
    ridge = peak / bandwidth
    intensities = [point.flops_per_byte for group in chart.groups.values() for point in group]
    left = min(1, ridge / 10, *(intensity / 2 for intensity in intensities))
    right = max(10 * ridge, *(intensity * 2 for intensity in intensities))
    unit, unit_name = (1e12, "TFLOP/s") if peak >= 1e12 else (1e9, "GFLOP/s")

    heights = [left * bandwidth / unit, peak / unit, peak / unit]
    roof = _scatter_trace(0, ChartSeries("the roof", [left, ridge, right], heights))
    traces = [roof | {"line": {"color": "--plain", "width": 2}, "hoverinfo": "skip"}]
    for index, (name, points) in enumerate(chart.groups.items()):
        x = [point.flops_per_byte for point in points]
        y = [point.flops_per_s / unit for point in points]
        hover_texts = [point.hover_text for point in points]
        trace = _scatter_trace(index, ChartSeries(name, x, y, "markers", hover_texts))
        if len(points) == 1:
            trace["marker"]["size"] = 14
        traces.append(trace)
    if chart.mean_flops_per_s:
        mean = chart.mean_flops_per_s / unit
        traces.append(
            _scatter_trace(1, ChartSeries("this run, on average", [left, right], [mean] * 2))
        )

    x_axis = _axis(Axis("FLOPs for each byte", log=True)) | {"range": [log10(left), log10(right)]}
    return _xy_figure(traces, x_axis, _axis(Axis(unit_name, log=True)))
