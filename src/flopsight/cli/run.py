"""measure the Model FLOPS Utilization (MFU) of an unchanged PyTorch or JAX job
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
from flopsight.reports.result import Result, document_of

_NO_REPORT = Code.NO_STEPS.warning(
    message="No torch model or jitted JAX function was trained, so there is no report.",
    action="See standard error for the cause.",
)


def configure(parser: ArgumentParser) -> None:
    options.add_options(parser, flopsight.run)
    parser.add_argument(
        "--json",
        dest="as_json",
        action="store_true",
        help="print the report as one line of JSON, after the job's own output",
    )
    options.add_html(parser)
    options.add_verbose(parser)
    parser.add_argument(
        "command", metavar="-- COMMAND", nargs=REMAINDER, help="the command that starts the job"
    )


def handle(
    as_json: bool,
    html: options.HtmlFile | None,
    verbose: bool,
    command: list[str],
    process_ends: bool,
    **given: Any,
) -> int:
    """Run the job and return its exit status, which no signal or error in reporting may replace."""
    from flopsight.integrations.process import StatusGuard, pass_on_status

    if command[:1] == ["--"]:
        command = command[1:]
    guard = StatusGuard()
    try:
        finished = flopsight.run(command, on_exit=guard.job_ended, **given)
        with _print_errors():
            _print_report(finished.report, as_json, verbose)
        if html and finished.report:
            with _print_errors():
                html.write(finished.report)
    finally:
        guard.close(process_ends)
    return pass_on_status(finished.returncode)


@contextmanager
def _print_errors() -> Iterator[None]:
    """Print any error to standard error, and carry on."""
    try:
        yield
    except Exception as error:
        streams.print_diagnostic(str(error))


def _print_report(report: Result | None, as_json: bool, verbose: bool) -> None:
    if as_json:
        result = report or Result(findings=(_NO_REPORT,))
        streams.write(sys.stdout, json.dumps({"mfu": None, **result.to_dict()}) + "\n", wait=True)
    elif report and sys.stderr:
        from flopsight.reports.text import print_document

        if sys.stderr.isatty():
            print(file=sys.stderr)
            print_document(document_of(report, verbose=verbose), stderr=True)
        else:
            streams.write(sys.stderr, f"\n{report.to_text(verbose=verbose)}\n", wait=True)
