"""MFU and where the rest went, from a record, profiler traces, or both
Options replace what the meter recorded, and the run is scored again.

examples:
  flopsight report runs/baseline
  flopsight report runs/baseline --convention megatron --peak-tflops 800
  flopsight report traces/ --clock-mhz 1410
  flopsight report rank0.json.gz --model llama-3-8b --seq-len 8k --global-batch 64
"""

from argparse import ArgumentParser
from typing import Any

import flopsight
from flopsight.cli import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a meter's folder, or traces")
    parser.add_argument("-n", "--num-devices", metavar="N", help="of the whole job")
    options.add_device(parser)
    add = parser.add_argument_group("ceiling", "What no kernel could pass.").add_argument
    add("--sustained-tflops", metavar="X", help="the rate that large matmuls hold")
    add("--clock-mhz", metavar="MHZ", help="the clock that the device holds")
    add("--rated-clock-mhz", metavar="MHZ", help="the peak's clock, if not the catalogue's")
    add = parser.add_argument_group("traces").add_argument
    add("--window", metavar="steps|all", help="default: steps (a number is a sliding window)")
    add("--tokens", metavar="N", help="in one step, over all ranks")
    add("--global-batch", "--batch", metavar="N", help="sequences in one step, over all ranks")
    add("--steps", metavar="N", help="in the window, if the trace marks none")
    add("--micro-batches", metavar="M", help="in one step of a pipeline, for the theory")
    add("--kernels-file", metavar="FILE", help="your own kernel classes, in CSV")
    add("-j", "--jobs", metavar="N", help="processes that read (default: the cores, up to 8)")
    add("--dask", metavar="ADDRESS", help="read on this Dask scheduler's workers")
    options.add_model(parser, window=False)
    options.add_workload(parser)
    options.add_layout(parser, "tp", "pp")
    options.add_convention(parser)
    options.add_json(parser)


def handle(as_json: bool, paths: list[str], **given: Any) -> int:
    return options.emit(flopsight.report(*paths, **given), as_json)
