"""`report`: MFU and where the rest went, from the evidence of one job."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from flopsight.analysis import gates
from flopsight.analysis.analyze import analyze
from flopsight.api.evidence_kinds import refuse_unused
from flopsight.api.hardware_options import read_benchmarks
from flopsight.api.job_evidence import JobEvidence
from flopsight.api.layout_checks import refuse_unused_layout
from flopsight.api.options.declaration import Option, with_options
from flopsight.api.options.evidence import EvidenceKeywords
from flopsight.api.options.layout import LAYOUT_KEYWORDS
from flopsight.api.options.shared import Convention, Number, Unpack
from flopsight.api.options.unused import given_options, refuse_options
from flopsight.api.report_options import read_report_options
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.quantities import optional
from flopsight.reports.report import Report
from flopsight.sources.benchmark_file import is_benchmark


@with_options
def report(
    *paths: str | os.PathLike[str],
    min_mfu: Annotated[
        Number, Option("SHARE", "exit with status 1 if the MFU is below this, such as 35%")
    ] = None,
    convention: Convention = None,
    **options: Unpack[EvidenceKeywords],
) -> Report | Any:
    """MFU and where the rest went, from the `paths` of one job's record, log, traces and counters.

    Traces are read on `executor`, if one is given. A saved benchmark alone is returned as a
    benchmark. Bad input raises `InputError`.
    """
    if not paths:
        raise InputError("nothing to report. Give a meter's folder, a log, or a profiler's files.")
    keywords = {"convention": convention, **options}
    first = Path(str(paths[0])).expanduser()
    if len(paths) == 1 and min_mfu is None and is_benchmark(first):
        message = "a benchmark is shown as it was measured. Leave out {option}."
        refuse_options(given_options(keywords), keywords, message)
        return read_benchmarks(first)[0]

    least_mfu = optional(quantities.ratio, min_mfu, "--min-mfu")
    report_options = read_report_options(keywords)
    evidence = JobEvidence(paths, report_options)
    refuse_unused(report_options.given, evidence.kinds())
    run = evidence.run()
    result = analyze(run)
    # A record, traces and a server have other uses for these three.
    has_profile = run.evidence and run.evidence.profile
    shared = set() if run.speed_source == "log" and not has_profile else {"tp", "pp", "ep"}
    refuse_unused_layout(result, run, report_options.given, LAYOUT_KEYWORDS - shared)
    if least_mfu is None:
        return result
    return replace(result, gate=gates.min_mfu_gate(result, least_mfu))
