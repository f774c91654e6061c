"""Before and after, from any evidence or from saved reports."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from flopsight.analysis import gates
from flopsight.analysis.analyze import analyze
from flopsight.analysis.compare import benchmarks, changes
from flopsight.analysis.compare.side import Side, side_of
from flopsight.api.options.declaration import Option, flag, with_options
from flopsight.api.options.evidence import EvidenceKeywords
from flopsight.api.options.shared import Convention, Number, Unpack
from flopsight.api.report import read_run
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.files import read_json
from flopsight.counting.framework_rules import convention_name
from flopsight.hardware.catalogue import catalogue
from flopsight.reports.report import Report
from flopsight.reports.result import Result
from flopsight.reports.results.benchmark import Benchmark
from flopsight.reports.results.comparison import Compared
from flopsight.sources import benchmark_file

Evidence = str | os.PathLike[str] | Report | Benchmark

_KEY = re.compile(rb'"(schema|active_params|mfu_by_convention)"\s*:')
_SNIFFED = 4096


@with_options
def compare(
    before: Evidence,
    after: Evidence,
    *,
    max_regression: Annotated[
        Number, Option("SHARE", "fail the gate, and exit 1, if more speed than this is lost: 2%")
    ] = None,
    convention: Convention = None,
    **options: Unpack[EvidenceKeywords],
) -> Compared:
    """What changed from `before` to `after`, and whether the two can be compared.

    Each side is a path, or a result of `report`, `calc` or `benchmark`. The options apply to each
    side that is not a report yet. Bad input raises `InputError`.
    """
    most = None if max_regression is None else quantities.margin(max_regression, "--max-regression")
    asked = None if convention is None else convention_name(convention)
    sides = before, after
    if [str(each) for each in sides if not isinstance(each, Result)] == ["-", "-"]:
        raise InputError("only one side can be standard input. Give a path for the other.")
    first, second = (
        word if isinstance(each, Result) else str(each)
        for word, each in (("before", before), ("after", after))
    )
    saved = [_saved(each) for each in sides]
    stray = [name for name, value in options.items() if value and name != "devices_file"]
    if stray and all(saved):
        raise InputError(
            f"both sides are reports already, so {flag(stray[0])} changes nothing. Leave it out."
        )
    if isinstance(saved[0], Benchmark) and isinstance(saved[1], Benchmark):
        compared = benchmarks.compare(saved[0], saved[1], (first, second))
        gate = None if most is None else benchmarks.gate(compared, saved[1], most)
        return replace(compared, gate=gate)
    if any(isinstance(each, Benchmark) for each in saved):
        raise InputError("only one side is a benchmark. Give two, or pass it to --bench.")
    a, b = (
        found if isinstance(found, Side) else _read(each, convention, options)
        for each, found in zip(sides, saved, strict=True)
    )
    compared = changes.compare(a, b, (first, second), asked, catalogue(options.get("devices_file")))
    return (
        compared if most is None else replace(compared, gate=gates.most_regression(compared, most))
    )


def _read(path: Evidence, convention: str | None, options: EvidenceKeywords) -> Side:
    report = analyze(read_run([path], lenient=True, convention=convention, **options))
    return side_of(report.to_dict(), "")


def _saved(given: Evidence) -> Side | Benchmark | None:
    if isinstance(given, Benchmark):
        return given
    if isinstance(given, Report):
        return side_of(given.to_dict(), "the report")
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"a {type(given).__name__} cannot be compared. Give a path, or a report.")
    path = Path(given).expanduser()
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    if benchmark_file.is_benchmark(path):
        return benchmark_file.read(path)
    with path.open("rb") as file:
        head = file.read(_SNIFFED)
        file.seek(max(0, path.stat().st_size - 2**20))
        last = file.read().strip().rpartition(b"\n")[2]
    # `run --json` ends the job's own output with its report.
    if last.startswith(b'{"mfu":') and b'"mfu_by_convention":' in last:
        with suppress(json.JSONDecodeError):
            return side_of(json.loads(last.decode(errors="replace")), str(path))
    is_report = head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{") and _KEY.search(head)
    return side_of(read_json(path), str(path)) if is_report else None
