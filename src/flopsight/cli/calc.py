"""work out Model FLOPS Utilization (MFU) from a job's size and speed
examples:
  flopsight calc --params 70.6B --tokens 4M --step-time 6.2 --device h100 -n 512
  flopsight calc --model llama-3-8b --seq-len 8k --tokens-per-s 6785 --device h100
  flopsight calc --params 8B --phase decode --batch 32 --tokens-per-s 5500 --device h100
  flopsight calc --tflops 400 --device h100
  flopsight calc --params 8B --target-mfu 40% --token-budget 15T --device h100 -n 1024
"""

from argparse import ArgumentParser
from typing import Any

import flopsight
from flopsight.cli import options


def configure(parser: ArgumentParser) -> None:
    options.add_options(parser, flopsight.calc)
    options.add_json(parser)
    options.add_verbose(parser)


def handle(as_json: bool, verbose: bool, **given: Any) -> int:
    return options.emit(flopsight.calc(**given), as_json, verbose=verbose)
