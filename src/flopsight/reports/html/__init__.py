"""A result as one self-contained page. Jinja escapes every word, and `charts` those in a chart."""

from pathlib import Path

import jinja2

from flopsight.core.finding import Finding
from flopsight.core.version import __version__
from flopsight.reports import blocks
from flopsight.reports.html import other_pages, report_page
from flopsight.reports.html.elements import Chart, Page
from flopsight.reports.report import Report
from flopsight.reports.result import Result
from flopsight.reports.results.benchmark import Benchmark
from flopsight.reports.results.comparison import Compared
from flopsight.reports.results.fleet import Fleet
from flopsight.reports.results.inference import Roofline


def _page(result: Result) -> Page:
    if isinstance(result, Report):
        return report_page.page(result)
    if isinstance(result, Compared):
        return other_pages.compared(result)
    if isinstance(result, Fleet):
        return other_pages.of_fleet(result)
    if isinstance(result, Roofline):
        return other_pages.roofline(result)
    return (
        other_pages.benchmark(result)
        if isinstance(result, Benchmark)
        else other_pages.plain(result)
    )


def html(result: Result) -> str:
    from plotly.offline import get_plotlyjs

    page = _page(result)
    sections = [
        each._replace(blocks=[b for b in each.blocks if _filled(b)]) for each in page.sections
    ]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["words"] = blocks.printable
    kinds = {"chart": Chart, "table": blocks.Table, "facts": blocks.Facts, "finding": Finding}
    for name, kind in kinds.items():
        environment.tests[name] = lambda block, kind=kind: isinstance(block, kind)
    drawn = any(isinstance(block, Chart) for each in sections for block in each.blocks)
    return environment.get_template("page.html").render(
        page=page,
        sections=[each for each in sections if each.blocks],
        version=__version__,
        plotly=get_plotlyjs() if drawn else None,
    )


def _filled(block: object) -> bool:
    return bool(block.rows) if isinstance(block, blocks.Facts | blocks.Table) else block is not None
