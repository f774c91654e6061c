"""One report from the evidence of one job: a record, traces, or both."""

import os
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

from flopsight.analysis.ceiling import Limits
from flopsight.analysis.run import report_run
from flopsight.analysis.traced import report_traces
from flopsight.api.evidence import sort_out
from flopsight.api.records import rebaser
from flopsight.api.subject import Subject, flag, split_options
from flopsight.api.traces import Batch, trace_peak, trace_work
from flopsight.core import quantities
from flopsight.core.errors import InputError, choice
from flopsight.core.finding import Finding
from flopsight.core.profile import WINDOWS
from flopsight.core.quantities import Quantity, optional
from flopsight.core.result import RunReport, TraceReport
from flopsight.devices.catalogue import catalogue
from flopsight.models.frameworks import convention_name
from flopsight.record.folder import latest_profiles, open_run


def report(
    *paths: str | os.PathLike[str],
    model: object = None,
    seq_len: Quantity | None = None,
    device: str | None = None,
    num_devices: Quantity | None = None,
    dtype: str | None = None,
    peak_tflops: Quantity | None = None,
    devices_file: str | os.PathLike[str] | None = None,
    convention: str | None = None,
    tp: Quantity | None = None,
    pp: Quantity | None = None,
    sustained_tflops: Quantity | None = None,
    clock_mhz: Quantity | None = None,
    rated_clock_mhz: Quantity | None = None,
    window: str | Quantity | None = None,
    tokens: Quantity | None = None,
    global_batch: Quantity | None = None,
    steps: Quantity | None = None,
    micro_batches: Quantity | None = None,
    kernels_file: str | os.PathLike[str] | None = None,
    jobs: Quantity | None = None,
    dask: str | None = None,
    executor: Executor | None = None,
    **options: Any,
) -> RunReport | TraceReport:
    """What `flopsight report` prints. Every option of the command is a keyword of the same name.

    Options replace what the meter recorded, and the record is scored again. Traces are read on
    `executor`, if one is given. Bad input raises `InputError`.
    """
    if not paths:
        raise InputError("no record or trace. Give a meter's folder, or a profiler's files.")
    stretch, sliding = _windows(window)
    model_options, workload_options = split_options(options | {"window": sliding})
    subject = Subject(model, model_options)
    length = optional(quantities.length, seq_len, "--seq-len")
    workload_options = replace(workload_options, seq_len=length)
    if not subject.known and (stray := [name for name, value in options.items() if value]):
        raise InputError(f"{flag(stray[0])} counts the model again, so it needs --model too.")
    typed = {"tp": tp, "pp": pp, "num_devices": num_devices, "global_batch": global_batch}
    typed |= {"tokens": tokens, "steps": steps, "micro_batches": micro_batches, "jobs": jobs}
    sizes = {name: quantities.count(n, flag(name)) for name, n in typed.items() if n is not None}
    asked = None if convention is None else convention_name(convention)
    limits = _limits(sustained_tflops, clock_mhz, rated_clock_mhz, devices_file)
    hardware = device, dtype, peak_tflops, devices_file

    found = sort_out([Path(path).expanduser() for path in paths])
    run = open_run(found.records) if found.records else None
    if run and (stray := [name for name in ("tokens", "global_batch") if name in sizes]):
        raise InputError(f"the record has the size of its steps. Leave out {flag(stray[0])}.")
    traces = found.traces or (latest_profiles(run) if run else [])
    profile = None
    findings: list[Finding] = []
    if traces:
        # Only traces need numpy.
        from flopsight.api.profiles import Reading, read_profile
        from flopsight.readers.trace.classes import Classes

        reading = Reading(
            window=stretch or "steps",
            classes=Classes(kernels_file),
            jobs=sizes.get("jobs"),
            dask=dask,
            executor=executor,
        )
        stages = sizes.get("pp") or (run.stages() if run else None)
        profile, findings = read_profile(traces, reading, stages, needed=bool(found.traces))
    elif stretch or steps or micro_batches or kernels_file:
        raise InputError(
            "--window, --steps, --micro-batches and --kernels-file are for traces, and there is "
            "none. Record one with `flopsight run --profile 3`."
        )
    if profile:
        given: dict[str, Any] = {n: sizes[n] for n in ("steps", "micro_batches") if n in sizes}
        profile = replace(profile, **given)

    if run:
        ledger = subject.ledger(subject.workload(workload_options)) if subject.known else None
        split = {name: size for name, size in sizes.items() if name in ("tp", "pp")}
        return report_run(
            replace(run, findings=(*run.findings, *findings)),
            convention=asked,
            seq_len=length,
            rebase=rebaser(ledger, split, sizes.get("num_devices"), *hardware),
            profile=profile,
            limits=limits,
        )
    assert profile
    devices = sizes.get("num_devices", profile.world_size)
    batch = Batch(
        tokens=sizes.get("tokens"),
        sequences=sizes.get("global_batch"),
        replicas=devices / sizes.get("tp", profile.tp) / (profile.stages or 1),
    )
    ledger, counts = trace_work(profile, subject, workload_options, batch)
    peak, notes = trace_peak(profile, *hardware)
    return report_traces(
        profile,
        peak=peak,
        num_devices=devices,
        model=ledger,
        counts=counts,
        convention=asked,
        limits=limits,
        findings=[*findings, *notes],
    )


def _windows(window: str | Quantity | None) -> tuple[str | None, Quantity | None]:
    """A word is the stretch of a trace. A number is, as in every command, a sliding window."""
    if isinstance(window, str) and not window.strip()[:1].isdigit():
        return choice(window, WINDOWS, "--window"), None
    return None, window


def _limits(
    sustained_tflops: Quantity | None,
    clock_mhz: Quantity | None,
    rated_clock_mhz: Quantity | None,
    devices_file: str | os.PathLike[str] | None,
) -> Limits:
    if sustained_tflops is not None and clock_mhz is not None:
        raise InputError("--sustained-tflops and --clock-mhz each give the ceiling. Leave out one.")
    return Limits(
        sustained_flops_per_s=optional(quantities.tflops, sustained_tflops, "--sustained-tflops"),
        clock_hz=optional(quantities.megahertz, clock_mhz, "--clock-mhz"),
        rated_clock_hz=optional(quantities.megahertz, rated_clock_mhz, "--rated-clock-mhz"),
        devices=catalogue(devices_file) if devices_file else None,
    )
