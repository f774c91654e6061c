"""One report from the evidence of one job: a record, a log, traces and counters."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from flopsight.analysis import gates
from flopsight.analysis.analyze import analyze
from flopsight.analysis.attached_evidence import AttachedEvidence
from flopsight.analysis.run import Run
from flopsight.analysis.runs.log import run_from_log
from flopsight.analysis.runs.profile import run_from_profile
from flopsight.analysis.runs.record import run_from_record
from flopsight.api import counters, logs
from flopsight.api.hardware_options import read_benchmarks
from flopsight.api.options.declaration import Option, with_options
from flopsight.api.options.evidence import EvidenceKeywords
from flopsight.api.options.shared import Convention, Number, Unpack
from flopsight.api.records import rebaser
from flopsight.api.request import Request, read_request
from flopsight.api.served import run_from_inference
from flopsight.api.traces import Batch, trace_peak, trace_work
from flopsight.core import quantities
from flopsight.core.counters import Counters
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import optional
from flopsight.core.record import Record
from flopsight.reports.report import Report
from flopsight.reports.results.benchmark import Benchmark
from flopsight.sources.benchmark_file import is_benchmark
from flopsight.sources.input_files import InputFiles, sort_out
from flopsight.sources.logs import runs
from flopsight.sources.profiler.profile import NO_KERNELS, Profile
from flopsight.sources.record.folder import latest_profiles, open_record


@with_options
def report(
    *paths: str | os.PathLike[str],
    min_mfu: Annotated[
        Number, Option("SHARE", "fail the gate, and exit 1, if MFU is below this: 35%")
    ] = None,
    convention: Convention = None,
    **options: Unpack[EvidenceKeywords],
) -> Report | Any:
    """MFU and where the rest went, from the `paths` of one job's record, log, traces and counters.

    Traces are read on `executor`, if one is given. A saved benchmark alone is returned as a
    benchmark. Bad input raises `InputError`.
    """
    if (
        len(paths) == 1
        and min_mfu is None
        and is_benchmark(first := Path(str(paths[0])).expanduser())
    ):
        return read_benchmarks(first)[0]
    least = optional(quantities.ratio, min_mfu, "--min-mfu")
    found = analyze(read_run(paths, lenient=False, convention=convention, **options))
    return found if least is None else replace(found, gate=gates.least_mfu(found, least))


def read_run(paths: Sequence[Any], *, lenient: bool, **options: Any) -> Run:
    """The run that `paths` are evidence of. A record leads, then a log, then traces, then counters.

    If `lenient`, an option may be meant for other evidence, and a log may give no MFU.
    """
    if not paths:
        raise InputError("nothing to report. Give a meter's folder, a log, or a profiler's files.")
    request = read_request(options)
    files = sort_out([Path(path).expanduser() for path in paths])
    record = open_record(files.records) if files.records else None
    benchmarks = read_benchmarks([*files.benchmarks, *read_benchmarks(request.bench)])
    if record and (served := record.inference()):
        if files.traces or files.logs or files.counters:
            raise InputError("a record of inference is reported by itself. Leave out the rest.")
        run = run_from_inference(served, record.source, request, benchmarks)
        return replace(run, findings=(*run.findings, *record.findings))

    traces = files.traces or (latest_profiles(record) if record else [])
    if not lenient:
        request.refuse_strays(
            record=bool(record),
            log=bool(files.logs),
            traces=bool(traces),
            counters=bool(files.counters),
        )
    logged, findings = _logged(files, request, lenient)
    stages = None
    if record:
        stages = record.stages()
    elif logged:
        stages = logged.facts.pp
    profile, profile_findings = _profile(traces, request, stages, needed=bool(files.traces))
    findings += profile_findings
    dumped = _counters(files, request)
    evidence = AttachedEvidence(profile=profile, counters=dumped, limits=request.limits)

    if record:
        run = _of_record(record, logged, evidence, request, findings)
    elif logged:
        run = _of_log(logged, evidence, benchmarks, request, findings, lenient)
    elif profile:
        run = _of_traces(profile, evidence, request, findings)
    elif dumped:
        run = replace(counters.run_from_counters(dumped, request, benchmarks), evidence=evidence)
    else:
        raise InputError("a benchmark is no job. Give the job's record, log or traces beside it.")
    return replace(run, benchmarks=benchmarks, claimed_mfu=request.claimed_mfu)


def _counters(found: InputFiles, request: Request) -> Counters | None:
    if not found.counters:
        return None
    from flopsight.sources.counters.read import read_counters

    return counters.chosen(read_counters(found.counters), request)


def _logged(
    found: InputFiles, request: Request, lenient: bool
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
    record: Record,
    logged: runs.LoggedRun | None,
    evidence: AttachedEvidence,
    request: Request,
    findings: list[Finding],
) -> Run:
    subject, sizes = request.subject, request.sizes
    ledger = subject.ledger(subject.workload(request.workload)) if subject.known else None
    split = {name: size for name, size in sizes.items() if name in ("tp", "pp")}
    run = run_from_record(
        replace(record, findings=(*record.findings, *findings)),
        convention=request.convention,
        seq_len=request.seq_len,
        rebase=rebaser(ledger, split, sizes.get("num_devices"), *request.hardware),
        evidence=evidence,
    )
    if logged is None or run.evidence is None:
        return run
    # A log counts every position of a batch, padding too.
    real_share = 1 - (run.speed.padding_share or 0)
    step_positions = round((run.speed.tokens_per_step or 0) / real_share) or None
    padded_length = (run.seq_len or 0) / real_share or None
    units = logs.size_of(logged, request, run.hardware.num_devices, padded_length, step_positions)
    return replace(run, evidence=replace(run.evidence, printed=units.printed(logged)))


def _of_log(
    logged: runs.LoggedRun,
    evidence: AttachedEvidence,
    benchmarks: Sequence[Benchmark],
    request: Request,
    findings: list[Finding],
    lenient: bool,
) -> Run:
    if not (request.hardware.device or logged.facts.device):
        device = counters.own_device(evidence.counters, request) if evidence.counters else None
        if device is None and benchmarks:
            device = benchmarks[-1].device
        request = replace(request, hardware=request.hardware._replace(device=device))
    job = logs.resolve(logged, request, evidence.profile)
    if job.missing:
        asked = logs.ask(logged, job.missing)
        if not lenient:
            raise InputError(asked)
        action = "Give those options to compare MFU too."
        findings = [
            *findings,
            Code.LOG_INCOMPLETE.info(message=asked, action=action),
        ]
    return run_from_log(
        logged,
        job.size,
        ledger=job.ledger,
        sample=job.sample,
        peak=job.peak,
        convention=request.convention,
        findings=[*findings, *job.findings],
        evidence=evidence,
    )


def _of_traces(
    profile: Profile, evidence: AttachedEvidence, request: Request, findings: list[Finding]
) -> Run:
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
    return run_from_profile(
        profile,
        peak=None if profile.blind else peak,
        num_devices=devices,
        model=ledger,
        counts=counts,
        convention=request.convention,
        evidence=evidence,
        findings=[*findings, *notes],
    )
