"""the report of a metered run
Options replace what the meter recorded, and the run is scored again.

examples:
  flopsight report runs/baseline
  flopsight report runs/baseline --convention megatron --peak-tflops 800
"""

from argparse import ArgumentParser
from typing import Any

import flopsight
from flopsight.cli import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a meter's folder, or one run's")
    parser.add_argument("-n", "--num-devices", metavar="N", help="of the whole job")
    options.add_device(parser)
    options.add_model(parser)
    options.add_workload(parser, sequences=False)
    options.add_layout(parser, "tp", "pp")
    options.add_convention(parser)
    options.add_json(parser)


def handle(as_json: bool, paths: list[str], **given: Any) -> int:
    return options.emit(flopsight.report(*paths, **given), as_json)
