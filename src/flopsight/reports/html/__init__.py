"""Lays out a document as one self-contained HTML file.

Jinja escapes all text, apart from the text in charts, which `figures` escapes.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

import jinja2

from flopsight.core.finding import Finding
from flopsight.core.safe_text import printable
from flopsight.core.version import __version__
from flopsight.reports.charts import BarChart
from flopsight.reports.document import (
    Block,
    Command,
    Document,
    Facts,
    Links,
    LongName,
    Section,
    Table,
    TextOnly,
    split_commands,
    visible_blocks,
)
from flopsight.reports.html.bars import place_bars, place_gauge
from flopsight.reports.html.figures import plotly_figure


def render_html(document: Document) -> str:
    from plotly.offline import get_plotlyjs

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(
        printable=printable,
        plotly_figure=plotly_figure,
        place_bars=place_bars,
        place_gauge=place_gauge,
        split_commands=split_commands,
        anchor=_anchor,
    )
    environment.tests.update(
        table=lambda block: isinstance(block, Table),
        command=lambda block: isinstance(block, Command),
        facts=lambda block: isinstance(block, Facts),
        finding=lambda block: isinstance(block, Finding),
        links=lambda block: isinstance(block, Links),
        long_name=lambda cell: isinstance(cell, LongName),
        bars=lambda chart: isinstance(chart, BarChart),
    )
    sections = list(_visible_sections(document))
    needs_plotly = any(each.chart and not isinstance(each.chart, BarChart) for each in sections)
    return environment.get_template("page.html").render(
        first_screen=document.first_screen,
        sections=sections,
        titles=[section.title for section in sections],
        version=__version__,
        plotly=get_plotlyjs() if needs_plotly else None,
    )


def _anchor(title: str) -> str:
    return re.sub(r"\W+", "-", title.lower()).strip("-")


def _visible_sections(document: Document) -> Iterator[Section]:
    """The sections in HTML's order, with one for each title and none that is empty."""
    in_order = sorted(document.sections, key=lambda section: section.placement)
    for _, group in groupby(in_order, key=lambda section: section.title):
        parts = list(group)
        blocks = _visible_blocks(parts)
        chart = parts[0].chart
        if isinstance(chart, BarChart) and not chart.bars:
            chart = None
        if blocks or chart:
            yield parts[0]._replace(blocks=blocks, chart=chart)


def _visible_blocks(sections: Iterable[Section]) -> list[Block]:
    """The sections' blocks. Neighbouring facts become one list, so that their values line up."""
    blocks: list[Block] = []
    for section in sections:
        for block in visible_blocks(section.blocks, without=TextOnly):
            if isinstance(block, Facts) and blocks and isinstance(blocks[-1], Facts):
                blocks[-1] = Facts([*blocks[-1].rows, *block.rows])
            elif not isinstance(block, Table) or block.rows:
                blocks.append(block)
    return blocks
