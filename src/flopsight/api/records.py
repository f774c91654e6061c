"""A meter's record of training, scored again with the options of `report`."""

from dataclasses import replace
from functools import partial

from flopsight.analysis.attached_evidence import AttachedEvidence
from flopsight.analysis.run import Run
from flopsight.analysis.runs.record import run_from_record
from flopsight.api.hardware_options import HardwareOptions
from flopsight.api.logs.units import log_units
from flopsight.api.report_options import ReportOptions
from flopsight.bench.peak import resolve_observed_peak, resolve_peak
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.ledger import Ledger
from flopsight.core.peak import Peak
from flopsight.core.record import Record, TrainingBasis, check_layout
from flopsight.sources.logs.runs import LoggedRun


def score_record(
    record: Record,
    logged: LoggedRun | None,
    evidence: AttachedEvidence,
    options: ReportOptions,
    findings: list[Finding],
) -> Run:
    """The record's run. A log beside it adds the figures that the framework printed."""
    model = options.model
    ledger = model.ledger(model.workload(options.workload)) if model.is_known else None
    run = run_from_record(
        replace(record, findings=(*record.findings, *findings)),
        convention=options.convention,
        seq_len=options.workload.seq_len,
        rebase=partial(_apply_options, options, ledger),
        evidence=evidence,
    )
    if logged is None or run.evidence is None:
        return run
    # A log counts every position of a batch, padding too.
    real_share = 1 - (run.speed.padding_share or 0)
    step_positions = round((run.speed.tokens_per_step or 0) / real_share) or None
    padded_length = (run.seq_len or 0) / real_share or None
    units = log_units(logged, options, run.hardware.num_devices, padded_length, step_positions)
    return replace(run, evidence=replace(run.evidence, printed=units.printed(logged)))


def stated_by_record(record: Record) -> set[str]:
    """The options of a job's size, device and layout whose values the record gives itself."""
    run = run_from_record(record)
    is_stated = {
        "device": run.hardware.device not in (None, "cpu"),
        "dtype": run.hardware.dtype,
        "seq_len": run.seq_len,
        "micro_batch": run.setup.micro_batch,
        "zero": run.setup.zero is not None,
        **dict.fromkeys(("num_devices", "global_batch", "tokens", "recompute"), True),
        **dict.fromkeys(("tp", "pp", "cp", "ep"), True),
    }
    return {keyword for keyword, value in is_stated.items() if value}


def _apply_options(
    options: ReportOptions, ledger: Ledger | None, basis: TrainingBasis, world_size: int
) -> TrainingBasis:
    """What one attempt recorded of its layout, peak and model, with the user's in their place."""
    tp, pp = options.tp or basis.tp, options.pp or basis.pp
    if (tp, pp) != (basis.tp, basis.pp):
        if ledger is None and (basis.ledger is None or basis.ledger.origin != "config"):
            raise InputError(
                "the meter counted only the part of the model that one rank holds. With --tp or "
                "--pp, give --model or --params too."
            )
        basis = basis.changed(tp=tp, pp=pp, repeated=(), observed=False)
        check_layout(world_size, basis.tp, basis.pp, basis.cp)
    if options.setup.cp not in (None, basis.cp):
        raise InputError(
            f"the meter counted its sequences for a context parallelism of {basis.cp}. Leave out "
            "--cp, or give it to `flopsight run`."
        )
    if options.num_devices:
        if options.num_devices % world_size:
            raise InputError(f"--num-devices must be a multiple of the {world_size} ranks.")
        basis = basis.changed(devices=options.num_devices // world_size)
    hardware = options.hardware
    if hardware.device or hardware.dtype or hardware.peak_tflops:
        basis = basis.changed(
            peak=_given_peak(hardware, basis),
            dtype_is_given=basis.dtype_is_given or hardware.dtype is not None,
        )
    if ledger:
        basis = basis.changed(ledger=ledger, stage=None, observed=False)
    return basis


def _given_peak(hardware: HardwareOptions, basis: TrainingBasis) -> Peak:
    """The record fills in the device or the dtype, whichever the user left out."""
    recorded = basis.peak
    if recorded and recorded.basis != "datasheet" and not hardware.names_device:
        how = "measured" if recorded.basis == "measured" else "given"
        raise InputError(
            f"the record's peak was {how} for {recorded.dtype}. With --dtype, give --device or "
            "--peak-tflops too."
        )
    if recorded and not hardware.device:
        hardware = hardware._replace(device=recorded.device)
    if hardware.dtype:
        return resolve_peak(*hardware)
    recorded_dtype = recorded.dtype if recorded else basis.dtype
    return resolve_observed_peak(*hardware._replace(dtype=recorded_dtype))
