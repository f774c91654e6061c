"""the ceiling for a workload: what bounds it, and whether it fits
examples:
  flopsight roofline --model llama-3.1-8b --device h100 --batch 32 --context 2k
  flopsight roofline --model llama-3.1-70b --device h100 --tp 4 --phase prefill --seq-len 4k
  flopsight roofline --model deepseek-v3 --device h200 --tp 8 --dtype fp8 --batch 64
"""

from argparse import ArgumentParser
from typing import Any

import flopsight
from flopsight.cli import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--batch", metavar="N", help="sequences in one pass (default: 1)")
    parser.add_argument("-n", "--num-devices", metavar="N", help="the same as --tp")
    options.add_device(parser)
    options.add_bench(parser)
    options.add_bytes(parser)
    options.add_model(parser)
    options.add_workload(parser, "decode")
    options.add_convention(parser)
    options.add_html(parser)
    options.add_json(parser)


def handle(as_json: bool, html: options.PageFile | None, **given: Any) -> int:
    return options.emit(flopsight.roofline(**given), as_json, html=html)
