"""One report from the evidence of one job: a record, a log, traces and counters."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from flopsight.analysis import gates
from flopsight.analysis.analyze import Beside, finished
from flopsight.analysis.log_report import audited, report_log
from flopsight.analysis.profile_report import report_traces
from flopsight.analysis.record_report import report_run
from flopsight.api import counters, logs, measured
from flopsight.api.options.declaration import Option, with_options
from flopsight.api.options.evidence import EvidenceKeywords
from flopsight.api.options.shared import Convention, Number, Unpack
from flopsight.api.records import rebaser
from flopsight.api.request import Request, read_request
from flopsight.api.served import report_inference
from flopsight.api.traces import Batch, trace_peak, trace_work
from flopsight.core import quantities
from flopsight.core.counters import Counters
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import optional
from flopsight.core.record import Record
from flopsight.reports.results.evidence import CounterReport, LogReport, RunReport, TraceReport
from flopsight.reports.results.inference import ServingReport
from flopsight.sources.benchmark_file import is_benchmark
from flopsight.sources.input_files import Found, sort_out
from flopsight.sources.logs import runs
from flopsight.sources.profiler.profile import NO_KERNELS, Profile
from flopsight.sources.record.folder import latest_profiles, open_run

AnyReport = RunReport | TraceReport | LogReport | CounterReport | ServingReport


@with_options
def report(
    *paths: str | os.PathLike[str],
    min_mfu: Annotated[
        Number, Option("SHARE", "fail the gate, and exit 1, if MFU is below this: 35%")
    ] = None,
    convention: Convention = None,
    **options: Unpack[EvidenceKeywords],
) -> AnyReport | Any:
    """MFU and where the rest went, from the `paths` of one job's record, log, traces and counters.

    Traces are read on `executor`, if one is given. A saved benchmark alone is returned as a
    benchmark. Bad input raises `InputError`.
    """
    if (
        len(paths) == 1
        and min_mfu is None
        and is_benchmark(first := Path(str(paths[0])).expanduser())
    ):
        return measured.benchmarks(first)[0]
    least = optional(quantities.ratio, min_mfu, "--min-mfu")
    found = of_evidence(paths, lenient=False, convention=convention, **options)
    return found if least is None else replace(found, gate=gates.least_mfu(found, least))


def of_evidence(paths: Sequence[Any], *, lenient: bool, **options: Any) -> AnyReport:
    """If `lenient`, an option may be meant for other evidence, and a log may give no MFU."""
    if not paths:
        raise InputError("nothing to report. Give a meter's folder, a log, or a profiler's files.")
    request = read_request(options)
    found = sort_out([Path(path).expanduser() for path in paths])
    run = open_run(found.records) if found.records else None
    if run and (served := run.inference()):
        if found.traces or found.logs or found.counters:
            raise InputError("a record of inference is reported by itself. Leave out the rest.")
        held = measured.benchmarks([*found.benchmarks, *measured.benchmarks(request.bench)])
        scored = report_inference(served, run.source, request, held)
        return replace(scored, findings=(*scored.findings, *run.findings))
    traces = found.traces or (latest_profiles(run) if run else [])
    if not lenient:
        request.refuse_strays(
            record=bool(run),
            log=bool(found.logs),
            traces=bool(traces),
            counters=bool(found.counters),
        )
    logged, findings = _logged(found, request, lenient)
    stages = run.stages() if run else logged.facts.pp if logged else None
    profile, unread = _profile(traces, request, stages, needed=bool(found.traces))
    findings += unread
    dumped = _counters(found, request)
    beside = Beside(
        benchmarks=measured.benchmarks([*found.benchmarks, *measured.benchmarks(request.bench)]),
        profile=profile,
        counters=dumped,
        limits=request.limits,
        claimed_mfu=request.claimed_mfu,
    )
    if run:
        return _of_record(run, logged, beside, request, findings)
    if logged:
        return _of_log(logged, beside, request, findings, lenient)
    if profile:
        return _of_traces(profile, beside, request, findings)
    if not dumped:
        raise InputError("a benchmark is no job. Give the job's record, log or traces beside it.")
    return finished(counters.alone(dumped, request, options), beside)


def _counters(found: Found, request: Request) -> Counters | None:
    if not found.counters:
        return None
    from flopsight.sources.counters.read import read_counters

    return counters.chosen(read_counters(found.counters), request)


def _logged(
    found: Found, request: Request, lenient: bool
) -> tuple[runs.LoggedRun | None, list[Finding]]:
    if not found.logs:
        return None, []
    from flopsight.sources.logs import column_names
    from flopsight.sources.logs.read import read_log

    number = request.sizes.get("run")
    log = read_log(found.logs, column_names.parse(request.columns), number, stray_columns=lenient)
    return runs.choose(log, None if log.chosen else number)


def _profile(
    traces: Sequence[Path], request: Request, stages: int | None, *, needed: bool
) -> tuple[Profile | None, list[Finding]]:
    if not traces:
        return None, []
    from flopsight.sources.profiler.kernel_names import Classes
    from flopsight.sources.profiler.read import Reading, read_profile

    sizes = request.sizes
    reading = Reading(
        window=request.window or "steps",
        classes=Classes(request.kernels_file),
        jobs=sizes.get("jobs"),
        dask=request.dask,
        executor=request.executor,
    )
    profile, findings = read_profile(traces, reading, sizes.get("pp") or stages, needed=needed)
    marked = profile and profile.window == "steps" and profile.steps
    if marked and sizes.get("steps", marked) != marked:
        raise InputError(f"the trace marks {marked:g} steps of its own. Leave out --steps.")
    given: dict[str, Any] = {n: sizes[n] for n in ("steps", "micro_batches") if n in sizes}
    return profile and replace(profile, **given), findings


def _of_record(
    run: Record,
    logged: runs.LoggedRun | None,
    beside: Beside,
    request: Request,
    findings: list[Finding],
) -> RunReport:
    subject, sizes = request.subject, request.sizes
    ledger = subject.ledger(subject.workload(request.workload)) if subject.known else None
    split = {name: size for name, size in sizes.items() if name in ("tp", "pp")}
    found = report_run(
        replace(run, findings=(*run.findings, *findings)),
        convention=request.convention,
        seq_len=request.seq_len,
        rebase=rebaser(ledger, split, sizes.get("num_devices"), *request.hardware),
        beside=beside,
    )
    if logged is None:
        return found
    real = 1 - (found.padding_share or 0)
    step_tokens = round((found.tokens_per_step or 0) / real) or None
    width = (found.seq_len or 0) / real or None
    return audited(
        found, logged, logs.size_of(logged, request, found.num_devices, width, step_tokens)
    )


def _of_log(
    logged: runs.LoggedRun,
    beside: Beside,
    request: Request,
    findings: list[Finding],
    lenient: bool,
) -> LogReport:
    if beside.counters and not (request.hardware.device or logged.facts.device):
        device = counters.own_device(beside.counters, request)
        request = replace(request, hardware=request.hardware._replace(device=device))
    if beside.benchmarks and not (request.hardware.device or logged.facts.device):
        device = beside.benchmarks[-1].device
        request = replace(request, hardware=request.hardware._replace(device=device))
    job = logs.resolve(logged, request, beside.profile)
    if job.missing:
        asked = logs.ask(logged, job.missing)
        if not lenient:
            raise InputError(asked)
        action = "Give those options to compare MFU too."
        findings = [
            *findings,
            Code.LOG_INCOMPLETE.info(message=asked, action=action),
        ]
    return report_log(
        logged,
        job.size,
        ledger=job.ledger,
        sample=job.sample,
        peak=job.peak,
        convention=request.convention,
        findings=[*findings, *job.findings],
        beside=beside,
    )


def _of_traces(
    profile: Profile, beside: Beside, request: Request, findings: list[Finding]
) -> TraceReport:
    sizes = request.sizes
    devices = sizes.get("num_devices", profile.world_size)
    batch = Batch(
        tokens=sizes.get("tokens"),
        sequences=sizes.get("global_batch"),
        replicas=devices / sizes.get("tp", profile.tp) / (profile.stages or 1),
    )
    peak, notes = trace_peak(profile, *request.hardware)
    if profile.cut and not profile.on_device and peak and peak.device not in (None, "cpu"):
        profile = replace(profile, blind=True, findings=(NO_KERNELS, *profile.findings))
    ledger, counts = trace_work(profile, request.subject, request.workload, batch)
    beside, peak = replace(beside, profile=profile), None if profile.blind else peak
    return report_traces(
        profile,
        peak=peak,
        num_devices=devices,
        model=ledger,
        counts=counts,
        convention=request.convention,
        beside=beside,
        findings=[*findings, *notes],
    )
