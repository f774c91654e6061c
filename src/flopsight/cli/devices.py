"""list the known devices with their peaks, and those of this machine
examples:
  flopsight devices
  flopsight devices h100
  flopsight devices cpu --dtype bf16
"""

from argparse import ArgumentParser
from typing import Any

import flopsight
from flopsight.cli import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "name",
        metavar="[NAME]",
        nargs="?",
        help="the device to show: a name such as h100, the name that a driver gives it, cpu "
        "or local",
    )
    options.add_options(parser, flopsight.list_devices)
    options.add_json(parser)


def handle(as_json: bool, **given: Any) -> int:
    return options.emit(flopsight.list_devices(**given), as_json)
