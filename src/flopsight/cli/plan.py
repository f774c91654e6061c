"""find the parallel layouts that should train a model fastest
Each has its memory, step time and Model FLOPS Utilization (MFU).
Give a model, or a run's log, record or traces to calibrate on. Beside a run, an option fills in
what the run does not say, and otherwise changes it. The output of nccl-tests may be given too.

examples:
  flopsight plan --model llama-3.1-70b --device h100 -n 512 --seq-len 8k --global-batch 512
  flopsight plan --model llama-3.1-8b --device a100 -n 8 --seq-len 2k --tp 2 --recompute none
  flopsight plan train.log --device h100
  flopsight plan runs/baseline all_reduce.txt -n 1024 --global-batch 8192
"""

from argparse import ArgumentParser
from typing import Any

import flopsight
from flopsight.cli import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="*",
        help="a run's record, log or traces to calibrate on, or the output of nccl-tests",
    )
    options.add_options(parser, flopsight.plan)
    options.add_output_formats(parser)
    options.add_verbose(parser, "print every table, and the settings for every framework")


def handle(
    as_json: bool,
    markdown: bool,
    html: options.HtmlFile | None,
    verbose: bool,
    paths: list[str],
    **given: Any,
) -> int:
    return options.emit(flopsight.plan(*paths, **given), as_json, markdown, html, verbose=verbose)
