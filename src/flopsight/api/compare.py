"""`compare`: what changed between two jobs, two saved reports or two benchmarks."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from flopsight.analysis import gates
from flopsight.analysis.analyze import analyze
from flopsight.analysis.compare import benchmarks, changes
from flopsight.analysis.compare.compared_report import ComparedReport, read_compared_report
from flopsight.api.evidence_kinds import EvidenceKind, refuse_unused
from flopsight.api.job_evidence import JobEvidence
from flopsight.api.options.declaration import Option, with_options
from flopsight.api.options.evidence import EvidenceKeywords
from flopsight.api.options.shared import Convention, Number, Unpack
from flopsight.api.options.unused import given_options, refuse_options
from flopsight.api.report_options import read_report_options
from flopsight.core import quantities
from flopsight.core.errors import DamagedArchive, InputError
from flopsight.core.file_opening import decode_text, open_bytes
from flopsight.core.files import parse_json, read_json
from flopsight.core.quantities import optional
from flopsight.counting.framework_rules import convention_name
from flopsight.hardware.catalogue import catalogue
from flopsight.reports.report import Report
from flopsight.reports.result import Result
from flopsight.reports.results.benchmark import Benchmark
from flopsight.reports.results.comparison import ComparisonResult
from flopsight.sources import benchmark_file

Evidence = str | os.PathLike[str] | Report | Benchmark

# A saved report has one of these keys near its start.
_REPORT_KEY = re.compile(rb'"(schema|active_params|mfu_by_convention)"\s*:')
_SEARCHED_BYTES = 4096
_TAIL_BYTES = 2**20
# The end of a compressed file is reached only by unpacking all of it.
_MOST_UNPACKED_BYTES = 16 * 2**20
# The comparison itself uses these, whatever its sides are.
_ALWAYS_USED = {"convention", "devices_file"}
_NOTHING_TO_SCORE = "both sides are reports already, so {option} changes nothing. Leave it out."


@with_options
def compare(
    before: Evidence,
    after: Evidence,
    *,
    max_regression: Annotated[
        Number, Option("SHARE", "exit with status 1 if more speed than this is lost, such as 2%")
    ] = None,
    convention: Convention = None,
    **options: Unpack[EvidenceKeywords],
) -> ComparisonResult:
    """What changed from `before` to `after`, and whether the two can be compared.

    Each side is a path, or a result of `report`, `calc` or `benchmark`. The options apply to each
    side that is not a report yet. Bad input raises `InputError`.
    """
    most_loss = optional(quantities.margin, max_regression, "--max-regression")
    convention = None if convention is None else convention_name(convention)
    names = (_side_name(before, "before"), _side_name(after, "after"))
    if names == ("-", "-"):
        raise InputError("only one side can be standard input. Give a path for the other.")
    keywords = {"convention": convention, **options}
    first, second = _load_if_saved(before), _load_if_saved(after)

    if isinstance(first, Benchmark) and isinstance(second, Benchmark):
        refuse_options(given_options(keywords), keywords, _NOTHING_TO_SCORE)
        compared = benchmarks.compare(first, second, names)
        gate = None if most_loss is None else benchmarks.gate(compared, second, most_loss)
        return replace(compared, gate=gate)
    if isinstance(first, Benchmark) or isinstance(second, Benchmark):
        raise InputError(
            "only one side is a benchmark. Give two benchmarks, or pass this one to --bench."
        )

    if isinstance(first, ComparedReport) and isinstance(second, ComparedReport):
        refuse_options(given_options(keywords), keywords.keys() - _ALWAYS_USED, _NOTHING_TO_SCORE)
    else:
        first, second = _score_sides([first, second], keywords)
    devices = catalogue(options.get("devices_file"))
    compared = changes.compare(first, second, names, convention, devices)
    if most_loss is None:
        return compared
    return replace(compared, gate=gates.max_regression_gate(compared, most_loss))


def _side_name(side: Evidence, role: str) -> str:
    return role if isinstance(side, Result) else str(side)


def _score_sides(
    sides: Sequence[ComparedReport | Path], keywords: Mapping[str, Any]
) -> list[ComparedReport]:
    """Report on the sides that are not reports yet. An option needs a use on one side only."""
    options = read_report_options(keywords)
    kinds = EvidenceKind(0)
    opened: list[ComparedReport | JobEvidence] = []
    for side in sides:
        if isinstance(side, Path):
            evidence = JobEvidence([side], options, is_compared=True)
            kinds |= evidence.kinds()
            opened.append(evidence)
        else:
            opened.append(side)
    refuse_unused([keyword for keyword in options.given if keyword not in _ALWAYS_USED], kinds)
    return [
        side
        if isinstance(side, ComparedReport)
        else read_compared_report(analyze(side.run()).to_dict(), "")
        for side in opened
    ]


def _load_if_saved(given: Evidence) -> ComparedReport | Benchmark | Path:
    """A report or a benchmark that exists already, or else the path of a job's evidence."""
    if isinstance(given, Benchmark):
        return given
    if isinstance(given, Report):
        return read_compared_report(given.to_dict(), "the report")
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"a {type(given).__name__} cannot be compared. Give a path, or a report.")
    path = Path(given).expanduser()
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return path
    if benchmark_file.is_benchmark(path):
        return benchmark_file.read(path)
    head, last_line = _head_and_last_line(path)
    # `run --json` ends the job's own output with its report.
    if last_line.startswith(b'{"mfu":') and b'"mfu_by_convention":' in last_line:
        report = None
        with suppress(InputError):
            report = parse_json(decode_text(last_line), str(path))
        if report:
            return read_compared_report(report, str(path))
    if head.lstrip().startswith(b"{") and _REPORT_KEY.search(head):
        return read_compared_report(read_json(path), str(path))
    return path


def _head_and_last_line(path: Path) -> tuple[bytes, bytes]:
    """Both are empty if the file is no text to look into. The reader of evidence then says why."""
    with suppress(InputError, DamagedArchive), open_bytes(path) as file:
        head = file.read(_SEARCHED_BYTES)
        if file.seekable():
            file.seek(max(file.tell(), path.stat().st_size - _TAIL_BYTES))
        text = head + file.read(_MOST_UNPACKED_BYTES)
        if file.read(1):
            return head, b""
        return head, text[-_TAIL_BYTES:].strip().rpartition(b"\n")[2]
    return b"", b""
