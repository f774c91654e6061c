"""`analyze`: the one way from a `Run` to a `Report`."""

from dataclasses import replace
from typing import TYPE_CHECKING

from flopsight.analysis.expected import attach_expectation
from flopsight.analysis.matmul_verdict import attach_matmul_verdict, attach_verdict_by_bounds
from flopsight.analysis.peers import attach_peers
from flopsight.analysis.planned_run import PlannedRun, plan_run
from flopsight.analysis.run import Run
from flopsight.analysis.verdict import judge
from flopsight.core.errors import InputError
from flopsight.core.finding import HOW_TO_PROFILE, by_severity
from flopsight.core.finding_codes import CONTRADICTIONS, Code
from flopsight.reports.report import Report, Verdict

if TYPE_CHECKING:
    from flopsight.analysis.attached_evidence import AttachedEvidence

_SECONDS_PER_DAY = 86400
_ADVICE_FOR_A_MEASURED_SPEED = (
    Code.ABOVE_EXPECTED,
    Code.BELOW_EXPECTED,
    Code.ABOVE_BAND,
    Code.BELOW_BAND,
    Code.BELOW_CEILING,
    Code.ABOVE_PEERS,
    Code.BELOW_PEERS,
)


def analyze(run: Run) -> Report:
    """The run's figures and verdict, and all that its other evidence adds to them."""
    report = attach_peers(_headline(run))
    if run.roofline:
        report = run.roofline.attach_to(report)
    # Imports are most of the time of `calc`, so what it seldom needs is imported late.
    if run.benchmarks:
        from flopsight.analysis.benchmark_findings import attach_benchmarks

        report = attach_benchmarks(report, run)
    try:
        planned = plan_run(run)
    except InputError:
        planned = None
    if planned:
        report = attach_expectation(report, run, planned)
    else:
        report = attach_matmul_verdict(report, run)
    if run.evidence:
        report = _attach_evidence(report, run, run.evidence, planned)
        report = _with_next_step(attach_verdict_by_bounds(report, run))
    findings = list(report.findings)
    doubt = next((each for each in findings if each.code in CONTRADICTIONS), None)
    is_contradicted = doubt and report.mfu and report.verdict.status != "above-peak"
    if doubt and is_contradicted:
        message = f"Other evidence contradicts this figure, as {doubt.code} says."
        report = replace(report, verdict=Verdict(status="not-judged", message=message))
    if run.target_mfu or is_contradicted:
        # A target has no timer to doubt and no job to profile. The verdict says where it lies.
        findings = [each for each in findings if each.code not in _ADVICE_FOR_A_MEASURED_SPEED]
    return replace(report, findings=by_severity(findings))


def _with_next_step(report: Report) -> Report:
    """Counters alone can show that a run is slow, and not why."""
    breakdown = report.breakdown
    is_slow = report.verdict.status in ("under-ceiling", "below-ceiling")
    if breakdown is None or breakdown.waterfall or report.serving or not is_slow:
        return report
    advice = f"Only a profile can show where the rest goes. {HOW_TO_PROFILE}"
    return replace(report, breakdown=replace(breakdown, profile_advice=advice))


def _attach_evidence(
    report: Report, run: Run, evidence: "AttachedEvidence", planned: PlannedRun | None
) -> Report:
    from flopsight.analysis.breakdown.attach import attach_waterfall
    from flopsight.analysis.counters.cross_check import attach_counters
    from flopsight.analysis.log_audit import attach_log_audit

    # A record or a log has totals, and only those can have a framework's own figure beside them.
    if run.totals:
        report = attach_log_audit(report, run, evidence.printed)
    report = attach_counters(report, evidence.counters, evidence.limits)
    return attach_waterfall(report, run, evidence, planned)


def _headline(run: Run) -> Report:
    """The report of the steady window alone."""
    model, flops, hardware, speed = run.model, run.flops, run.hardware, run.speed
    peak = hardware.peak
    sustained_peak = peak.sustained_flops_per_s if peak else None
    verdict, verdict_findings = judge(run)
    is_by_band = run.mfu and not run.roofline and verdict.status != "above-peak"
    peak_findings = peak.findings if peak else ()
    time_to_train_s = None
    if run.token_budget and speed.tokens_per_s:
        time_to_train_s = run.token_budget / speed.tokens_per_s
    return Report(
        findings=by_severity([*verdict_findings, *flops.findings, *peak_findings, *run.findings]),
        mfu=run.mfu,
        mfu_range=run.mfu_range,
        hfu=run.hfu,
        convention=flops.convention,
        mfu_by_convention=run.mfu_by_convention,
        mfu_vs_sustained_peak=run.mfu_against(sustained_peak),
        mfu_vs_16bit_peak=run.mfu_against(hardware.peak_16bit_flops_per_s),
        assumptions=run.assumptions,
        verdict=verdict,
        band_verdict=verdict if is_by_band else None,
        model=model.name,
        origin=model.origin,
        phase=model.phase,
        params=model.params,
        active_params=model.active_params,
        trainable_params=model.trainable_params,
        recompute=model.recompute,
        gaps=model.gaps,
        formula=flops.formula,
        model_flops_per_token=flops.model_flops_per_token,
        flops_share_by_group=flops.share_by_group,
        model_flops_per_s_per_device=run.model_flops_per_s_per_device,
        device=hardware.device,
        device_name=hardware.device_name,
        num_devices=hardware.num_devices,
        dtype=hardware.dtype,
        peak_flops_per_s=hardware.peak_flops_per_s,
        peak_basis=peak.basis if peak else None,
        peak_source=peak.source if peak else None,
        sustained_peak_flops_per_s=sustained_peak,
        sustained_peak_basis="catalogue" if sustained_peak else None,
        step_time_s=speed.step_time_s,
        tokens_per_step=speed.tokens_per_step,
        tokens_per_s=speed.tokens_per_s,
        tokens_per_s_per_device=speed.tokens_per_s_per_device,
        sequences_per_s=speed.sequences_per_s,
        noise=speed.noise,
        seq_len=run.seq_len,
        global_batch=speed.global_batch,
        micro_batch=speed.micro_batch,
        padding_share=speed.padding_share,
        target_mfu=run.target_mfu,
        token_budget=run.token_budget,
        time_to_train_s=time_to_train_s,
        days_to_train=time_to_train_s / _SECONDS_PER_DAY if time_to_train_s else None,
        claimed_mfu=run.claimed_mfu,
        totals=run.totals,
        world=run.world,
        recorded=run.recorded,
        serving=run.serving,
    )
