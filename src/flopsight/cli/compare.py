"""compare two runs, and say what changed and whether that is more than noise
The leading figure is Model FLOPS Utilization (MFU) if that means the same for both, or else speed.
Each side is a record, a log, a trace, a benchmark, or a report that was saved with --json.
Options apply to both sides. If the two need different ones, save each one's report first.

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
    parser.add_argument("before", metavar="BEFORE", help="the run to compare against")
    parser.add_argument("after", metavar="AFTER", help="the run to judge")
    options.add_options(parser, flopsight.compare)
    options.add_output_formats(parser)
    options.add_verbose(parser, "print every finding and table")


def handle(
    as_json: bool,
    markdown: bool,
    html: options.HtmlFile | None,
    verbose: bool,
    before: str,
    after: str,
    **given: Any,
) -> int:
    compared = flopsight.compare(before, after, **given)
    return options.emit(compared, as_json, markdown, html, verbose=verbose)
