"""Lays out a document as one self-contained HTML file.

Jinja escapes all text, apart from the text in charts, which `figures` escapes.
"""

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
    Section,
    Table,
    TextOnly,
    visible_blocks,
)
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
    environment.filters.update(printable=printable, plotly_figure=plotly_figure)
    environment.tests.update(
        table=lambda block: isinstance(block, Table),
        command=lambda block: isinstance(block, Command),
        facts=lambda block: isinstance(block, Facts),
        finding=lambda block: isinstance(block, Finding),
    )
    sections = list(_visible_sections(document))
    has_charts = any(section.chart for section in sections)
    return environment.get_template("page.html").render(
        first_screen=document.first_screen,
        sections=sections,
        version=__version__,
        plotly=get_plotlyjs() if has_charts else None,
    )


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
