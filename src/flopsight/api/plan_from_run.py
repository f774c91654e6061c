"""A plan that is calibrated on a run's record, log or traces.

An option fills in what the run's evidence does not say. One that the evidence does say is a change,
and the plan is of the changed job. The model and the software are always the run's own.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flopsight.analysis.plan_request import MeasuredRun, PlanRequest, Scoring
from flopsight.analysis.planned_run import PlannedRun, plan_run
from flopsight.analysis.run import Run
from flopsight.api.evidence_kinds import refuse_unused
from flopsight.api.hardware_options import HardwareOptions
from flopsight.api.job_evidence import JobEvidence
from flopsight.api.options.declaration import flag, parse_option
from flopsight.api.options.layout import read_setup
from flopsight.api.plan_jobs import (
    Measurements,
    batch_of,
    checked_job,
    cluster_assumptions,
    planned_device,
)
from flopsight.api.report_options import read_report_options
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.file_opening import display_name
from flopsight.core.finding_codes import Code
from flopsight.core.layout import LAYOUT_FIELDS
from flopsight.core.measures import Span, uniform_counts
from flopsight.core.peak import Peak
from flopsight.planner.calibration import calibrate, with_kernel_times
from flopsight.planner.job import TrainingJob
from flopsight.planner.search import LayoutSearch
from flopsight.planner.usual_shape import flops_per_token

# A plan may change these and the layout. All other options describe the run.
_JOB = ("device", "dtype", "num_devices", "global_batch", "tokens", "seq_len")
# These warnings about a run put a plan that rests on it in doubt too.
_DOUBTS = (
    Code.LOG_OVERRIDDEN,
    Code.LOG_MISREAD,
    Code.LOG_PRECISION,
    Code.LOG_LORA,
    Code.LOG_OBJECTIVE,
    Code.WHOLE_RUN,
    Code.COUNT_HAS_GAPS,
)


def request_from_run(
    paths: Sequence[Path],
    options: Mapping[str, Any],
    measurements: Measurements,
    convention: str | None,
) -> PlanRequest:
    options = {**options, "convention": convention, "bench": None}
    fixed = {key: value for key, value in options.items() if key not in (*LAYOUT_FIELDS, *_JOB)}
    evidence = JobEvidence(paths, read_report_options(fixed))
    stated = evidence.stated_keywords()
    of_run = {key: value for key, value in options.items() if key not in stated}
    evidence.use_options(report_options := read_report_options(of_run))
    refuse_unused(set(report_options.given) - {*LAYOUT_FIELDS, "convention"}, evidence.kinds())
    run = evidence.run()
    planned = _planned(run)
    measured = _calibrated(run, planned, measurements, display_name(paths[0]))

    assumptions = list(planned.assumptions)
    if not planned.is_layout_known:
        assumptions.append(f"that the run's layout was the best, {planned.trial.layout.describe()}")
    if planned.trial.fits == "no":
        assumptions.append(
            "none of the run's own memory savings, without which it is estimated not to fit"
        )
    filled = [flag(key) for key in (*_JOB, *LAYOUT_FIELDS) if of_run.get(key) is not None]
    if filled:
        assumptions.append(f"that the run itself had the given {', '.join(filled)}")
    changes = {
        key: value for key, value in options.items() if key in stated or key not in LAYOUT_FIELDS
    }
    request = _changed_request(planned, measured, changes, measurements)
    return request._replace(
        assumptions=[*assumptions, *cluster_assumptions(request.job, request.setup, measurements)],
        findings=[f for f in (*run.findings, *run.flops.findings) if f.code in _DOUBTS],
    )


def _planned(run: Run) -> PlannedRun:
    if (run.share_of_peak(run.flops.model_flops) or 0) > 1:
        raise InputError(
            "the run is faster than its devices' peak, so an input is wrong. `flopsight report` "
            "says what to check."
        )
    return plan_run(run)


def _calibrated(
    run: Run, planned: PlannedRun, measurements: Measurements, source: str
) -> MeasuredRun:
    peak = run.hardware.peak
    share_of_peak = run.share_of_peak(run.flops.model_flops)
    assert peak and share_of_peak and run.flops.convention
    job, layout = measurements.apply(planned.job), planned.trial.layout
    # The time of the planned job's step at the run's speed, whose batch may have been rounded.
    real_share = 1 - (run.speed.padding_share or 0)
    token_flops = planned.flops_per_token * planned.extra_work * real_share
    step_flops = token_flops * job.global_batch * job.seq_len
    step_s = step_flops / (share_of_peak * peak.flops_per_s * job.num_devices)
    slowdown = step_s / LayoutSearch(job, planned.setup).trial(layout).step_s

    profile = run.evidence.profile if run.evidence else None
    has_kernel_times = bool(profile and profile.steps and profile.on_device and not profile.blind)
    if profile and profile.steps and has_kernel_times:
        seconds = {part: time_s / profile.steps for part, time_s in profile.seconds.items()}
        job = with_kernel_times(job, layout, seconds)
    calibration = calibrate(job, layout, step_s, has_kernel_times=has_kernel_times)
    job = job._replace(constants=calibration.constants)
    trial = LayoutSearch(job, planned.setup).trial(layout)
    if trial.fits == "no":
        trial = trial._replace(fits="tight")
    scoring = Scoring(
        model=run.model,
        convention=run.flops.convention,
        flops_per_token=token_flops,
        attention_share=run.flops.share_by_group.get("attention_core", 0),
        peak=peak,
    )
    return MeasuredRun(source, job, trial, scoring, calibration, slowdown)


def _changed_request(
    planned: PlannedRun,
    measured: MeasuredRun,
    options: Mapping[str, Any],
    measurements: Measurements,
) -> PlanRequest:
    """The run's job with the options' changes. Its layout is searched, but for what they give."""
    old = measured.job
    hardware = HardwareOptions.read(*map(options.get, HardwareOptions._fields))
    num_devices = hardware.count_devices(options.get("num_devices")) or old.num_devices
    seq_len = parse_option(options, "seq_len", quantities.length) or old.seq_len
    batch = batch_of(
        parse_option(options, "global_batch", quantities.count),
        parse_option(options, "tokens", quantities.count),
        seq_len,
    )
    device, dtype, peak = old.cluster.device, old.chip.dtype, measured.scoring.peak
    if hardware.device or hardware.dtype:
        hardware = hardware._replace(
            device=hardware.device or device.id, dtype=hardware.dtype or dtype
        )
        device, peak = planned_device(hardware, measurements)
        dtype = peak.dtype
    setup = read_setup(options).with_fallback(planned.setup.without_layout())
    job = checked_job(
        old.shape, device, setup, dtype, seq_len, batch or old.global_batch, num_devices
    )
    if device == old.cluster.device:
        job = measurements.apply(job)
    job = job._replace(constants=old.constants, recomputed_share=old.recomputed_share)
    return PlanRequest(
        job=job,
        setup=setup,
        scoring=_rescored(measured.scoring, old, job, peak),
        is_shape_assumed=planned.is_shape_assumed,
        run=measured,
    )


def _rescored(scoring: Scoring, old: TrainingJob, new: TrainingJob, peak: Peak) -> Scoring:
    """A token's work changes with the sequence's length as the model's own count does."""

    def token_flops(seq_len: int) -> float:
        counts = uniform_counts(scoring.model.measures() - _observed(scoring), 1, Span(seq_len))
        return scoring.model.flops(scoring.convention, counts) or flops_per_token(
            old.shape, seq_len
        )

    growth = (
        token_flops(new.seq_len) / token_flops(old.seq_len) if new.seq_len != old.seq_len else 1
    )
    return scoring._replace(
        flops_per_token=scoring.flops_per_token * growth,
        attention_share=1 - (1 - scoring.attention_share) / growth
        if scoring.attention_share
        else 0,
        peak=peak,
    )


def _observed(scoring: Scoring) -> set[str]:
    """A record's observed FLOPs are measures of their own, which no length gives."""
    return {name for name in scoring.model.measures() if name.startswith("observed.")}
