"""follow a live vLLM, SGLang or llama.cpp server, and set it against its ceiling
It gives Model FLOPS Utilization (MFU) and Model Bandwidth Utilization (MBU).
It prints a line for each poll, and the report at Ctrl-C or after --duration. For an API key, set
FLOPSIGHT_SERVER_TOKEN.

examples:
  flopsight watch http://localhost:8000 --model llama-3.1-8b --device h100
  flopsight watch localhost:8000 --model llama-3.1-70b --device h100 --tp 4 --duration 5min
"""

import sys
from argparse import ArgumentParser
from typing import Any

import flopsight
from flopsight.cli import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the address of the server, or of its /metrics")
    options.add_options(parser, flopsight.watch)
    parser.set_defaults(out="flopsight-runs")
    parser.add_argument("--quiet", action="store_true", help="print no line for each poll")
    options.add_html(parser)
    options.add_json(parser)
    options.add_verbose(parser)


def handle(
    as_json: bool, html: options.HtmlFile | None, quiet: bool, verbose: bool, **given: Any
) -> int:
    from flopsight.reports.wording.serving import poll_printer

    on_poll = None if quiet else poll_printer(lambda line: print(line, file=sys.stderr))
    return options.emit(
        flopsight.watch(on_poll=on_poll, **given), as_json, html=html, verbose=verbose
    )
