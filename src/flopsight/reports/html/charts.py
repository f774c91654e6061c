"""Plotly figures as plain data. A colour is a CSS variable, which the page resolves for its theme.

Whatever a colour tells apart, a label, a pattern or a symbol does too.
"""

from collections.abc import Mapping, Sequence
from html import escape
from math import log10
from typing import Any, NamedTuple

from flopsight.core.quantities import clipped
from flopsight.reports.blocks import printable
from flopsight.reports.html.elements import Chart

Figure = dict[str, Any]

GOOD, LOSS, PLAIN, INK = "--good", "--loss", "--plain", "--ink"
_COLOURS = (GOOD, LOSS, "--third", INK, PLAIN)
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x", "star", "cross")
_PATTERNS = ("", "/", ".", "x")
_ROW = 42


def text(words: str, most: int = 60) -> str:
    """Plotly reads tags in a label, and `%{...}` in a hover text."""
    return escape(clipped(printable(words), most), quote=False).replace("%{", "%&#123;")


class Bar(NamedTuple):
    label: str
    value: float
    shown: str
    colour: str = GOOD
    base: float = 0
    hatched: bool = False
    interval: tuple[float, float] | None = None


def bars(about: str, rows: Sequence[Bar], axis: Figure) -> Chart | None:
    """Each label stands above its bar, so that no screen is too narrow for it."""
    if not rows:
        return None
    pattern = {"shape": ["/" * row.hatched for row in rows], "fgcolor": "--paper", "size": 7}
    trace = {
        "type": "bar",
        "orientation": "h",
        "y": list(range(len(rows))),
        "x": [row.value for row in rows],
        "base": [row.base for row in rows],
        "width": 0.36,
        "marker": {
            "color": [row.colour for row in rows],
            "line": {"color": [row.colour for row in rows], "width": 1},
            "pattern": {**pattern, "fillmode": "overlay", "fgopacity": 0.9},
        },
        "hoverinfo": "skip",
    }
    if any(row.interval for row in rows):
        reach = [(row.value, *(row.interval or (row.value, row.value))) for row in rows]
        trace["error_x"] = {
            "array": [high - value for value, _, high in reach],
            "arrayminus": [value - low for value, low, _ in reach],
            "color": INK,
            "thickness": 1.2,
        }
    track: Figure = {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "layer": "below"}
    track |= {"fillcolor": "--card", "line": {"width": 0}}
    common = {"xref": "paper", "yanchor": "bottom", "showarrow": False, "borderpad": 0}
    common |= {"bgcolor": "--paper"}
    labels = [
        {**common, "x": x, "xanchor": side, "y": place - 0.23, "text": words}
        for place, row in enumerate(rows)
        for x, side, words in (
            (0, "left", text(row.label, 38)),
            (1, "right", f"<b>{text(row.shown)}</b>"),
        )
    ]
    layout = {
        "height": _ROW * len(rows) + 56,
        "margin": {"l": 12, "r": 16, "t": 4, "b": 40},
        "annotations": labels,
        "shapes": [{**track, "y0": at - 0.18, "y1": at + 0.18} for at in range(len(rows))],
        "xaxis": {"zeroline": any(row.value < 0 for row in rows), "showgrid": False, **axis},
        "yaxis": {"visible": False, "range": [len(rows) - 0.6, -0.7]},
    }
    return Chart(about, {"data": [trace], "layout": layout})


def axis(title: str, **more: Any) -> Figure:
    return {"title": {"text": text(title), "font": {"size": 13}}, **more}


def shares(title: str, most: float | None = None) -> Figure:
    span: Figure = {"range": [0, most]} if most else {"rangemode": "tozero"}
    return axis(title, tickformat=".3~%", **span)


def line(number: int, name: str, x: Sequence[Any], y: Sequence[Any], mode: str = "lines") -> Figure:
    colour = _COLOURS[number % len(_COLOURS)]
    return {
        "type": "scatter",
        "mode": mode,
        "name": text(name, 40),
        "x": list(x),
        "y": list(y),
        "line": {"color": colour, "width": 2, "dash": _DASHES[number % len(_DASHES)]},
        "marker": {"color": colour, "size": 8, "symbol": _SYMBOLS[number % len(_SYMBOLS)]},
    }


def points(
    number: int, name: str, x: Sequence[Any], y: Sequence[Any], said: Sequence[str]
) -> Figure:
    hover = {"hovertext": [text(each, 100) for each in said], "hoverinfo": "text"}
    return line(number, name, x, y, "markers") | hover


def plot(about: str, traces: Sequence[Figure], x: Figure, y: Figure, **layout: Any) -> Chart:
    layout |= {"height": 340, "xaxis": x, "yaxis": y, "showlegend": len(traces) > 1}
    return Chart(about, {"data": list(traces), "layout": layout})


def stacked(
    about: str, places: Sequence[int], layers: Mapping[str, Sequence[float]], x: Figure, y: Figure
) -> Chart:
    """Bars, or past a few dozen, areas."""
    traces = []
    for number, (name, values) in enumerate(layers.items()):
        colour = _COLOURS[number % len(_COLOURS)]
        pattern = {"shape": _PATTERNS[number % len(_PATTERNS)], "size": 7, "fillmode": "overlay"}
        pattern |= {"fgcolor": "--paper", "fgopacity": 0.8}
        own: Figure = {"type": "bar", "marker": {"color": colour, "pattern": pattern}}
        if len(places) > 64:
            own = {"type": "scatter", "stackgroup": "all", "fillcolor": colour}
            own |= {"fillpattern": pattern, "line": {"width": 1, "shape": "hvh", "color": colour}}
        if any(values):
            traces.append({"name": name, "x": list(places), "y": list(values), **own})
    whole = {"dtick": max(1, len(places) // 16)} if len(places) <= 64 else {}
    chart = plot(about, traces, x | whole, y, barmode="stack")
    chart.figure["layout"]["showlegend"] = True
    return chart


def roof(
    peak: float,
    bandwidth: float,
    groups: dict[str, Sequence[tuple[float, float, str]]],
    level: float | None = None,
) -> Chart:
    """Each point is FLOPs for a byte, FLOP/s, and its name. `level` is a run's mean FLOP/s."""
    ridge, every = peak / bandwidth, [point for group in groups.values() for point in group]
    least = min(1, ridge / 10, *(point[0] / 2 for point in every))
    most = max(10 * ridge, *(point[0] * 2 for point in every))
    unit, name = (1e12, "TFLOP/s") if peak >= 1e12 else (1e9, "GFLOP/s")
    edge = line(
        0, "the roof", [least, ridge, most], [least * bandwidth / unit, peak / unit, peak / unit]
    )
    traces: list[Figure] = [edge | {"line": {"color": PLAIN, "width": 2}, "hoverinfo": "skip"}]
    for number, (label, group) in enumerate(groups.items()):
        x, y, said = zip(*group, strict=True)
        traces.append(points(number, label, x, [rate / unit for rate in y], said))
        traces[-1]["marker"]["size"] = 14 if len(group) == 1 else 8
    if level:
        traces.append(line(1, "this run, on average", [least, most], [level / unit] * 2))
    across = axis("FLOPs for each byte", type="log", dtick=1, range=[log10(least), log10(most)])
    return plot(
        "The roofline, with the work on it", traces, across, axis(name, type="log", dtick=1)
    )
