"""what this machine's device holds under load: matmul, memory or model
To measure all devices at once: torchrun --nproc-per-node gpu -m flopsight bench matmul

examples:
  flopsight bench matmul --quick
  flopsight bench matmul --quick --model gpt2 --seq-len 1k
  flopsight bench memory --quick
  flopsight bench model --quick --only flan-t5-small-inference
"""

import os
from argparse import ArgumentParser
from typing import Any

import flopsight
from flopsight.cli import options


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("kind", metavar="matmul|memory|model")
    add("--device", metavar="cuda|cuda:N|cpu", help="default: a GPU, if there is one")
    add("--dtype", nargs="+", help="default: all for matmul, and else bf16, or fp32 on a CPU")
    add("--duration", metavar="S", help="of each figure's window (default: 15, 5 and 10)")
    add("--quick", action="store_true", help="a short search, and windows of 1 s")
    add("--out", metavar="DIR|FILE.json", default="flopsight-bench", help="default: %(default)s")
    options.add_devices_file(parser)
    add = parser.add_argument_group("matmul and model").add_argument
    add("--model", help="a config file, its folder, a Hub id or a built-in name")
    add("--seq-len", metavar="T", help="default: 4k for matmul, and 512 for model")
    add("--phase", metavar="train|inference", help="matmul also takes decode")
    add = parser.add_argument_group("matmul").add_argument
    add("--micro-batch", "--batch", metavar="N", help="sequences in one pass (default: 1)")
    add("--tp", metavar="N", help="the degree of tensor parallelism")
    add = parser.add_argument_group("model").add_argument
    add("--only", metavar="NAME", nargs="+", help="these workloads of the suite")
    add("--noise-band", metavar="SHARE", help="a gain under this is none (default: 3%%)")
    add("--max-batch", metavar="N")
    add("--max-memory", metavar="SIZE", help="8GB (default: what is free)")
    options.add_html(parser)
    options.add_json(parser)


def handle(as_json: bool, html: options.PageFile | None, **given: Any) -> int:
    found = flopsight.benchmark(**given)
    if found.num_devices == 1 or os.environ.get("RANK", "0") == "0":
        options.emit(found, as_json, html=html)
    return 0 if found.complete else 130
