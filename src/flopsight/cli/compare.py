"""before and after, and whether the two can be compared
Each side is a record, a log, a trace, a benchmark, or a report that was saved with --json.
Options apply to both sides. Where the two need unlike ones, save each one's report first.

examples:
  flopsight compare runs/baseline runs/change
  flopsight compare before.log after.log --device h100 --html change.html
  flopsight compare before.log after.log --device h100 --max-regression 2% --markdown
"""

from argparse import ArgumentParser
from typing import Any

import flopsight
from flopsight.cli import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE")
    parser.add_argument("after", metavar="AFTER")
    options.add_options(parser, flopsight.compare)
    options.add_output_formats(parser)


def handle(
    as_json: bool,
    markdown: bool,
    html: options.HtmlFile | None,
    before: str,
    after: str,
    **given: Any,
) -> int:
    return options.emit(flopsight.compare(before, after, **given), as_json, markdown, html)
