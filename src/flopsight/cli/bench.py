"""measure what this machine's device sustains in matmuls, memory or whole models
To measure all devices at once: torchrun --nproc-per-node gpu -m flopsight bench matmul

examples:
  flopsight bench matmul --quick
  flopsight bench matmul --quick --model gpt2 --seq-len 1k
  flopsight bench memory --quick
  flopsight bench model --quick --only flan-t5-small-inference
"""

import os
from argparse import ArgumentParser
from typing import Any

import flopsight
from flopsight.cli import INTERRUPTED_STATUS, options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "kind",
        metavar="matmul|memory|model",
        help="what to measure: the rate of matmuls, the memory's bandwidth, or a model's steps",
    )
    options.add_options(parser, flopsight.benchmark)
    parser.set_defaults(out="flopsight-bench")
    options.add_html(parser)
    options.add_json(parser)


def handle(as_json: bool, html: options.HtmlFile | None, **given: Any) -> int:
    benchmark = flopsight.benchmark(**given)
    # Under torchrun every rank has the result, and one prints it.
    if benchmark.num_devices == 1 or os.environ.get("RANK", "0") == "0":
        options.emit(benchmark, as_json, html=html)
    return 0 if benchmark.complete else INTERRUPTED_STATUS
