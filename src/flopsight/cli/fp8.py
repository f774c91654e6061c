"""check whether FP8 is supported, accurate and worth it for a model
examples:
  flopsight fp8 --model llama-3.1-70b --device h100
  flopsight fp8 --model distilbert/distilgpt2 --eval sample.txt
"""

from argparse import ArgumentParser
from typing import Any

import flopsight
from flopsight.cli import options


def configure(parser: ArgumentParser) -> None:
    options.add_options(parser, flopsight.fp8)
    options.add_json(parser)


def handle(as_json: bool, **given: Any) -> int:
    return options.emit(flopsight.fp8(**given), as_json)
