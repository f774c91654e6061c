"""measure a PyTorch job, with no change to its code
The command's output, signals and exit status pass through. The report goes to standard error.

examples:
  flopsight run -- python train.py
  flopsight run --out runs/baseline --profile 3 -- torchrun --nproc-per-node 2 train.py
"""

import json
import sys
from argparse import REMAINDER, ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import flopsight
from flopsight.cli import options
from flopsight.core import streams
from flopsight.core.finding_codes import Code
from flopsight.reports.result import Result

_NO_REPORT = Code.NO_STEPS.warning(
    message="No torch model was trained, so there is no report.",
    action="See standard error for the cause.",
)


def configure(parser: ArgumentParser) -> None:
    options.add_options(parser, flopsight.run)
    parser.add_argument(
        "--json", dest="as_json", action="store_true", help="end the output with a line of JSON"
    )
    options.add_html(parser)
    parser.add_argument("command", metavar="-- COMMAND", nargs=REMAINDER)


def handle(
    as_json: bool,
    html: options.PageFile | None,
    command: list[str],
    process_ends: bool,
    **given: Any,
) -> int:
    """Returns the job's status, which no signal and no fault in the reporting may replace."""
    from flopsight.integrations.process import StatusGuard, pass_on_status

    if command[:1] == ["--"]:
        command = command[1:]
    guard = StatusGuard()
    try:
        finished = flopsight.run(command, on_exit=guard.job_ended, **given)
        with _faults_said():
            _print_report(finished.report, as_json)
        if html and finished.report:
            with _faults_said():
                html.write(finished.report)
    finally:
        guard.close(process_ends)
    return pass_on_status(finished.returncode)


@contextmanager
def _faults_said() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        streams.say(str(error))


def _print_report(report: Result | None, as_json: bool) -> None:
    if as_json:
        result = report or Result(findings=(_NO_REPORT,))
        streams.write(sys.stdout, json.dumps({"mfu": None, **result.to_dict()}) + "\n", wait=True)
    elif report and sys.stderr:
        from flopsight.reports.text import plain_text, show

        if sys.stderr.isatty():
            print(file=sys.stderr)
            show(report, stderr=True)
        else:
            streams.write(sys.stderr, f"\n{plain_text(report)}\n", wait=True)
