"""whether FP8 is ready and worth it: hardware, software, accuracy and memory
examples:
  flopsight fp8 --model llama-3.1-70b --device h100
  flopsight fp8 --model distilbert/distilgpt2 --eval sample.txt
"""

from argparse import ArgumentParser
from typing import Any

import flopsight
from flopsight.cli import options


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", metavar="NAME", help="h100, a100 (default: this machine's)")
    add("--eval", metavar="FILE", help="text, or JSON Lines with `text`, to run the real model on")
    add("--eval-tokens", metavar="N", help="how much of it (default: 8k)")
    add("--recipe", metavar="rowwise|tensorwise", help="the scales (default: rowwise)")
    add("--speedup", metavar="X", help="that you expect or have measured (default: 1.6)")
    options.add_devices_file(parser)
    options.add_model(parser)
    options.add_json(parser)


def handle(as_json: bool, **given: Any) -> int:
    return options.emit(flopsight.fp8(**given), as_json)
