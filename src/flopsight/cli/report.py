"""report a run's Model FLOPS Utilization (MFU), and where the rest went
It reads a record of `flopsight run`, a training log, profiler traces or hardware counters. Options
replace what the record or the log says.
A file may be compressed, or - for standard input.

examples:
  flopsight report runs/baseline --convention 6nd
  flopsight report train.log --device h100 --html report.html
  flopsight report export.csv --columns tokens_per_s=Value --params 8B --device h100 -n 8
  flopsight report train.log counters.prom
  flopsight report traces/ --clock-mhz 1410
  flopsight report traces/rank0.json --model llama-3-8b --seq-len 8k --global-batch 64
"""

from argparse import ArgumentParser
from typing import Any

import flopsight
from flopsight.cli import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="+",
        help="a run's record, a training log, profiler traces or a dump of hardware counters",
    )
    options.add_options(parser, flopsight.report)
    options.add_output_formats(parser)
    options.add_verbose(parser)


def handle(
    as_json: bool,
    markdown: bool,
    html: options.HtmlFile | None,
    verbose: bool,
    paths: list[str],
    **given: Any,
) -> int:
    return options.emit(flopsight.report(*paths, **given), as_json, markdown, html, verbose=verbose)
