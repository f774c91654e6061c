"""a live vLLM, SGLang or llama.cpp server, against its own ceiling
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
    add = parser.add_argument
    add("url", metavar="URL", help="the server, or its /metrics")
    add("--duration", metavar="S", help="30, 5min (default: until Ctrl-C)")
    add("--interval", metavar="S", help="between polls (default: 2)")
    add("--patience", metavar="S", help="to wait for a server that is away (default: 60)")
    add("--out", metavar="DIR", default="flopsight-runs", help="default: %(default)s")
    add("--quiet", action="store_true", help="print the report alone")
    add("--served-name", metavar="NAME", help="the model to watch, if it serves several")
    add("--context", metavar="N", help="the mean length of the sequences in decode")
    add("-n", "--num-devices", metavar="N", help="of all engines (default: --tp for each)")
    options.add_device(parser)
    options.add_bench(parser)
    options.add_bytes(parser)
    options.add_model(parser)
    options.add_convention(parser)
    options.add_html(parser)
    options.add_json(parser)


def handle(as_json: bool, html: options.PageFile | None, quiet: bool, **given: Any) -> int:
    from flopsight.reports.wording.inference import live_lines

    shown = None if quiet else live_lines(lambda line: print(line, file=sys.stderr))
    return options.emit(flopsight.watch(on_poll=shown, **given), as_json, html=html)
