"""Adds to a report its waterfall, its costliest operators and its ranked fixes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from flopsight.analysis.attached_evidence import AttachedEvidence
from flopsight.analysis.breakdown.fixes import rank_fixes
from flopsight.analysis.breakdown.fp32_matmuls import fp32_findings
from flopsight.analysis.breakdown.idle_losses import edge_gap_findings
from flopsight.analysis.breakdown.losses import DeviceRates, TracedJob
from flopsight.analysis.breakdown.modelled import explain_by_prediction
from flopsight.analysis.breakdown.profile_tables import module_totals, operator_totals, phase_totals
from flopsight.analysis.breakdown.run_waterfall import run_waterfall
from flopsight.analysis.breakdown.waterfall import Waterfall
from flopsight.analysis.clock_ceiling import find_ceiling
from flopsight.analysis.planned_run import PlannedRun
from flopsight.analysis.run import Run
from flopsight.analysis.runs.profile_decode import is_decode
from flopsight.core.finding import HOW_TO_PROFILE, Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import ARITHMETIC, ATTENTION, MATMUL
from flopsight.core.literals import WaterfallWindow
from flopsight.core.quantities import duration, speed
from flopsight.hardware.device import Device
from flopsight.hardware.links import link_bytes_per_s
from flopsight.reports import waterfall_parts
from flopsight.reports.report import Report
from flopsight.reports.results.breakdown import Breakdown, Bubble, Straggler
from flopsight.sources.profiler.profile import Profile

# An operator contradicts a ceiling if it takes this share of the time, and is this much faster.
_LEAST_OPERATOR_SHARE = 0.01
_CEILING_MARGIN = 1.05
_LEAST_UNSEEN_SHARE = 0.05
_TOO_FAST = Code.KERNELS_ABOVE_PEAK.error(
    message="The counted work does not fit in its kernels' time even at the peak, so the count or "
    "the peak is wrong. The waterfall shows only time.",
    action="Check --device and --dtype; with --model, check --tokens, --phase and --steps too.",
)


def attach_waterfall(
    report: Report, run: Run, evidence: AttachedEvidence, planned: PlannedRun | None
) -> Report:
    """The report with a waterfall: of the wall time if known, else of the steps or the trace."""
    profile, limits = evidence.profile, evidence.limits
    window: WaterfallWindow
    if run.totals:
        waterfall = run_waterfall(run, run.totals, profile, is_predicted=planned is not None)
        mfu, window = run.totals.sustained_mfu, "wall"
        if run.totals.wall_time_s is None:
            mfu, window = run.mfu, "steps"
    elif profile:
        waterfall = Waterfall(profile.seconds, _window_name(profile))
        mfu, window = run.mfu, profile.window
    else:
        return replace(report, breakdown=Breakdown())
    if not waterfall.window_s:
        return replace(report, breakdown=Breakdown(stragglers=run.stragglers))

    readings = report.hardware_counters.counters if report.hardware_counters else None
    if any(finding.code == Code.COUNTERS_OTHER_DEVICE for finding in report.findings):
        readings = None
    ceiling = find_ceiling(report, limits, readings.held_clock_hz if readings else None)
    findings = list(report.findings)
    if mfu and report.peak_flops_per_s:
        reachable_share = ceiling.flops_per_s / report.peak_flops_per_s if ceiling else 1
        fits = _take_out_arithmetic(
            waterfall, mfu, reachable_share, profile, report.origin == "trace"
        )
        if profile and not fits:
            findings.append(_TOO_FAST)
    unseen_s = waterfall.seconds[waterfall_parts.UNEXPLAINED]
    if mfu and report.peak_flops_per_s and planned and not profile:
        attention_share = report.flops_share_by_group.get("attention_core", 0)
        explain_by_prediction(waterfall, planned, report.peak_flops_per_s, attention_share)
    if profile and ceiling and ceiling.basis in ("user", "clock"):
        findings += _over_the_ceiling(profile, ceiling.flops_per_s)

    if profile:
        roles = [
            role for role, part in waterfall_parts.OF_ROLE.items() if waterfall.present([part])
        ]
        profile = profile.with_role_parts(roles)
    bubble = _bubble(profile) if profile else None
    slow_ranks = run.stragglers or _profiled_stragglers(profile, run.mfu)
    device = limits.device(report.device)
    traced = _traced_job(waterfall, profile, report, device)
    fixes, findings = rank_fixes(
        waterfall,
        traced,
        slow_ranks,
        bubble,
        findings,
        recorded_findings=run.findings,
        # A prediction may only have guessed at it.
        is_recompute_known=bool(profile or not planned or planned.setup.recompute),
        steady_mfu=run.mfu if window == "wall" else None,
    )
    breakdown = Breakdown(
        waterfall=waterfall.parts(),
        window=window,
        window_s=waterfall.window_s,
        window_name=waterfall.window_name,
        fixes=fixes,
        profile_advice=_profile_advice(run, unseen_s, waterfall, planned, profile),
        ceiling=ceiling,
        stragglers=slow_ranks,
        bubble=bubble,
    )
    report = replace(report, breakdown=breakdown, findings=by_severity(findings))
    return _attach_profile(report, breakdown, profile, device, traced) if profile else report


def _window_name(profile: Profile) -> str:
    if profile.window == "steps":
        return "the profiled step" if profile.steps == 1 else "the profiled steps"
    return "the time range" if profile.window == "range" else "the trace"


def _profile_advice(
    run: Run,
    unseen_s: float,
    waterfall: Waterfall,
    planned: PlannedRun | None,
    profile: Profile | None,
) -> str | None:
    """`unseen_s` is the time inside the steps that nothing has measured the cause of."""
    if unseen_s < _LEAST_UNSEEN_SHARE * waterfall.steps_s or (run.mfu or 0) > 1:
        return None
    if profile:
        return _longer_profile_advice(run, profile)
    advice = "Only a profile can explain the unexplained time."
    if planned and run.mfu:
        advice = "The losses inside a step are predicted. Only a profile can show the real ones."
    return f"{advice} {HOW_TO_PROFILE}"


def _longer_profile_advice(run: Run, profile: Profile) -> str | None:
    """If the profiled steps were faster than the steady ones, they cannot explain all of those."""
    steady_s = run.speed.step_time_s
    if not (run.totals and steady_s and profile.steps) or profile.blind:
        return None
    profiled_s = profile.window_s / profile.steps
    if profiled_s > (1 - _LEAST_UNSEEN_SHARE) * steady_s:
        return None
    return (
        f"A profiled step took {duration(profiled_s)}, and a steady one {duration(steady_s)}. The "
        "difference is unexplained. To catch the slower steps, profile more of them."
    )


def _take_out_arithmetic(
    waterfall: Waterfall,
    mfu: float,
    reachable_share: float,
    profile: Profile | None,
    is_counted_by_trace: bool,
) -> bool:
    """Give the model's arithmetic its part of the time. If it does not fit, nothing moves."""
    before = waterfall.seconds.copy()
    if not is_counted_by_trace:
        waterfall.modelled |= {waterfall_parts.MODEL, *waterfall_parts.BELOW_PEAK.values()}
    elif profile:
        for group in ARITHMETIC:
            waterfall.move(profile.uncounted[group], waterfall_parts.UNEXPLAINED, [group])
    at_peak_s = {
        group: mfu * waterfall.window_s * share for group, share in _group_shares(profile).items()
    }
    fits = waterfall.split_arithmetic(at_peak_s, reachable_share)
    if not fits:
        waterfall.seconds = before
    return fits


def _profiled_stragglers(profile: Profile | None, mfu: float | None) -> tuple[Straggler, ...]:
    if profile is None:
        return ()
    return tuple(
        replace(each, mfu_cost=mfu and mfu * each.share / (1 - each.share))
        for each in profile.stragglers
        if each.share < 1
    )


def _over_the_ceiling(profile: Profile, ceiling_flops_per_s: float) -> Iterator[Finding]:
    rates = (
        work.flops_per_s or 0
        for work in profile.operators.values()
        if work.seconds > _LEAST_OPERATOR_SHARE * profile.window_s
    )
    if (fastest := max(rates, default=0)) > _CEILING_MARGIN * ceiling_flops_per_s:
        yield Code.CEILING_EXCEEDED.warning(
            message=f"Kernels here run at {speed(fastest)}, over the ceiling of "
            f"{speed(ceiling_flops_per_s)} that was given. So the real ceiling is higher than the "
            "waterfall shows.",
            action="Correct --sustained-tflops or --clock-mhz.",
        )


def _group_shares(profile: Profile | None) -> Mapping[str, float]:
    """Each group's share of the model's work, or of the kernels' time if the work is not known."""
    if profile is None:
        return {waterfall_parts.UNEXPLAINED: 1}
    sizes = {group: profile.seconds[group] for group in ARITHMETIC}
    if profile.counted:
        attention = sum(flops for key, flops in profile.flops.items() if key[0] == ATTENTION)
        sizes = {MATMUL: profile.counted - attention, ATTENTION: attention}
    whole = sum(sizes.values())
    return {group: size / whole for group, size in sizes.items()} if whole else {MATMUL: 1}


def _bubble(profile: Profile) -> Bubble | None:
    """The pipeline's bubble, measured and in theory.

    With p stages and m micro-batches a step takes m + p − 1 turns, and each stage works in m.
    """
    if not (time_s := profile.seconds.get(waterfall_parts.BUBBLE)):
        return None
    p, m = profile.stages, profile.micro_batches
    return Bubble(
        share=time_s / profile.window_s,
        stages=p,
        micro_batches=m,
        theory_share=(p - 1) / (m + p - 1) if p and m else None,
    )


def _traced_job(
    waterfall: Waterfall, profile: Profile | None, report: Report, device: Device | None
) -> TracedJob | None:
    if profile is None or profile.blind or waterfall.steps_s <= 0:
        return None
    return TracedJob(
        waterfall,
        profile,
        DeviceRates.of(report, device),
        is_decode=is_decode(profile, report.phase),
        mbu=report.mbu,
    )


def _attach_profile(
    report: Report,
    breakdown: Breakdown,
    profile: Profile,
    device: Device | None,
    traced: TracedJob | None,
) -> Report:
    """The ranks, operators, modules, gaps and collectives that are behind the waterfall."""
    breakdown = replace(
        breakdown,
        traces=profile.traces,
        ranks=profile.ranks,
        profiled_steps=profile.steps,
        trace_flops=round(profile.total_flops) if profile.coverage else None,
        flops_coverage=profile.coverage,
        operators=tuple(operator_totals(report, profile, device, traced)),
        kernels=profile.kernels,
        modules=tuple(module_totals(profile, report.peak_flops_per_s)),
        step_phases=tuple(phase_totals(profile, report.peak_flops_per_s)),
        idle_gaps=profile.idle_gaps,
        collectives=profile.collectives,
        synchroniser=profile.synchroniser,
        step_timeline=profile.step_timeline,
        link_bytes_per_s=link_bytes_per_s(device, profile.world_size),
    )
    findings = [*profile.findings, *edge_gap_findings(profile), *fp32_findings(profile, device)]
    bandwidth = report.bandwidth_bytes_per_s or (device.bandwidth_bytes_per_s if device else None)
    return replace(
        report,
        breakdown=breakdown,
        bandwidth_bytes_per_s=bandwidth,
        findings=by_severity([*report.findings, *findings]),
    )
