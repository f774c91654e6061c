"""count a model's FLOPs, component by component
examples:
  flopsight flops llama-3.1-70b --seq-len 8k
  flopsight flops config.json --lora-rank 16 --recompute full
  flopsight flops deepseek-v3 --phase decode --context 32k --batch 64
  flopsight flops gemma-3-27b --seq-len 8k --images 4
"""

import json
from argparse import ArgumentParser
from typing import Any

import flopsight
from flopsight.cli import options
from flopsight.core.errors import InputError
from flopsight.reports.result import SCHEMA


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="[MODEL]", nargs="?", help="the model to count, as with --model"
    )
    parser.add_argument(
        "--list",
        dest="list_names",
        action="store_true",
        help="list the names of the built-in models",
    )
    options.add_options(parser, flopsight.flops)
    options.add_json(parser)


def handle(
    as_json: bool, list_names: bool, source: str | None, model: str | None = None, **given: Any
) -> int:
    if list_names:
        from flopsight.counting.load_config import built_in_configs

        names = sorted(built_in_configs())
        if as_json:
            print(json.dumps({"schema": SCHEMA, "findings": [], "models": names}, indent=2))
        else:
            print("\n".join(names))
        return 0
    if source is not None and model is not None:
        raise InputError("the model is given twice. Leave out --model.")
    return options.emit(flopsight.flops(model if source is None else source, **given), as_json)
