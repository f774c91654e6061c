"""measure a PyTorch job, with no change to its code
The command's output, signals and exit status pass through. The report goes to standard error.

examples:
  flopsight run -- python train.py
  flopsight run --out runs/baseline --profile 3 -- torchrun --nproc-per-node 2 train.py
"""

import json
import os
import signal
import sys
from argparse import REMAINDER, ArgumentParser
from contextlib import suppress
from typing import Any

import flopsight
from flopsight.cli import options
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.result import Result

_NO_REPORT = Finding(
    code="no-steps",
    severity="warning",
    message="No torch model was trained, so there is no report.",
    action="See standard error for the cause.",
)


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", help="where records go (default: flopsight-runs)")
    add("--resume", action="store_true", help="continue the latest run there")
    add("--profile", metavar="N", help="keep a profiler trace of N steady steps")
    add("--quiet", action="store_true", help="show no live line")
    add("--json", dest="as_json", action="store_true", help="end the output with a line of JSON")
    options.add_html(parser)
    add = parser.add_argument_group("the job", "Where it cannot be told from the job.").add_argument
    add("--model", help="count this config, Hub id or built-in name, not the module")
    add("--accumulation", metavar="N", help="forward passes in one step")
    add("--tokens", metavar="N", help="real tokens in one step, over all ranks")
    add("--seq-len", metavar="T", help="tokens in a sequence")
    add("--recompute", metavar="none|selective|full", help="activation checkpointing, for HFU")
    options.add_device(parser, devices_file=False)
    options.add_layout(parser)
    add = parser.add_argument_group("sinks").add_argument
    add("--tensorboard", metavar="DIR")
    add("--wandb", action="store_true", help="log to the job's run, or to a new one")
    add("--mlflow", action="store_true", help="log to the job's run, or to a new one")
    add("--prometheus", metavar="[HOST:]PORT", help="serve counters; on loopback unless HOST")
    parser.add_argument("command", metavar="-- COMMAND", nargs=REMAINDER)


def handle(as_json: bool, html: options.PageFile | None, command: list[str], **given: Any) -> int:
    finished = flopsight.run(command[command[:1] == ["--"] :], **given)
    # Nothing may replace the job's status, not even a closed pipe.
    with suppress(OSError):
        if as_json:
            said = finished.report or Result(findings=(_NO_REPORT,))
            print(json.dumps({"mfu": None, **said.to_dict()}), flush=True)
        elif finished.report:
            from flopsight.render.text import show

            print(file=sys.stderr)
            show(finished.report, stderr=True)
    try:
        if html and finished.report:
            html.write(finished.report)
    except InputError as error:
        print(f"flopsight: {error}", file=sys.stderr)
    if (number := -finished.returncode) > 0:
        with suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        return 128 + number
    return finished.returncode
