"""MFU from numbers that you have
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
    add = parser.add_argument_group("speed").add_argument
    add("--step-time", metavar="S", help="with loader and optimizer: 6.2, 6200ms")
    add("--tokens", metavar="N", help="real tokens in a step, on all devices: 4M, 4Mi")
    add("--global-batch", "--batch", metavar="N", help="sequences in a step, on all devices")
    add("--micro-batch", metavar="N", help="sequences in one pass on one device")
    add("--tokens-per-s", metavar="X", help="on all devices together")
    add("--tflops", metavar="X", help="achieved model TFLOP/s of one device")
    add("-n", "--num-devices", metavar="N", help="default: 1")
    add = parser.add_argument_group("questions").add_argument
    add("--target-mfu", "--mfu", metavar="X", help="solve for the speed at this MFU: 40%%")
    add("--token-budget", metavar="N", help="give the days to train on this many tokens")
    add("--claimed-mfu", metavar="X", help="explain someone else's figure for the same run")
    options.add_device(parser)
    options.add_bench(parser)
    options.add_model(parser)
    options.add_workload(parser)
    options.add_bytes(parser)
    options.add_convention(parser)
    options.add_json(parser)


def handle(as_json: bool, **given: Any) -> int:
    return options.emit(flopsight.calc(**given), as_json)
