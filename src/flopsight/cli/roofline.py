"""work out the most that a workload can reach, what bounds it, and whether it fits
The ceiling is given as Model FLOPS Utilization (MFU) and as tokens a second.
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
    options.add_options(parser, flopsight.roofline)
    options.add_html(parser)
    options.add_json(parser)


def handle(as_json: bool, html: options.HtmlFile | None, **given: Any) -> int:
    return options.emit(flopsight.roofline(**given), as_json, html=html)
