"""The verdict on a training run: against the MFU that the planner expects of it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from flopsight.analysis.planned_run import PlannedRun, find_device
from flopsight.analysis.run import Run
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import percent, speed
from flopsight.planner import interval
from flopsight.planner.chip import describe_chip
from flopsight.planner.search import LayoutSearch
from flopsight.planner.step_time import StepTimer
from flopsight.reports.report import Report, Verdict, VerdictStatus

if TYPE_CHECKING:
    from flopsight.sources.profiler.profile import Profile

# These judge by other people's runs, whatever the layout. Beside a prediction they only inform.
_PUBLISHED_CODES = (Code.ABOVE_BAND, Code.BELOW_BAND, Code.ABOVE_PEERS, Code.BELOW_PEERS)
_LEAST_WORTHWHILE_SPEEDUP = 1.2
_LEAST_NAMED_SHARE = 0.05
# Well-tuned training reaches over the first share of the rate of large matmuls.
_NEAR_MATMUL_RATE, _FAR_BELOW_MATMUL_RATE = 0.45, 0.2
_JUDGEMENTS = {
    "near-ceiling": "is in the expected range",
    "under-ceiling": "leaves room to gain",
    "below-ceiling": "leaves most of the device unused",
}


def attach_expectation(report: Report, run: Run, planned: PlannedRun) -> Report:
    """The report with `expected_mfu`, and with the verdict by that."""
    peak = report.peak_flops_per_s
    assert peak
    trial = planned.trial
    parts = StepTimer(planned.job).parts(trial.layout)
    width = interval.half_width(planned.job, parts, is_shape_assumed=planned.is_shape_assumed)
    fastest_s, slowest_s = interval.step_range_s(trial.step_s, width)
    report = replace(
        report,
        expected_mfu=(planned.mfu_at(slowest_s, peak), planned.mfu_at(fastest_s, peak)),
        expected_layout=trial.layout.to_dict(),
        expected_basis=_basis(planned),
    )
    if report.verdict.status == "above-peak":
        return report

    verdict = _verdict(report, planned)
    findings = [
        replace(finding, severity="info") if finding.code in _PUBLISHED_CODES else finding
        for finding in report.findings
    ]
    is_doubted = any(finding.code == Code.IMPLAUSIBLY_LOW for finding in findings)
    if not is_doubted:
        findings += _findings(verdict, run, planned, peak)
    return replace(report, verdict=verdict, findings=by_severity(findings))


def _basis(planned: PlannedRun) -> str:
    job = planned.job
    basis = f"{planned.trial.layout.describe()}, in {job.framework.name}"
    if planned.assumptions:
        basis += f"; assumed: {', '.join(planned.assumptions)}"
    return basis


def _verdict(report: Report, planned: PlannedRun) -> Verdict:
    assert report.expected_mfu
    low, high = report.expected_mfu
    least, most = report.mfu_bounds
    whose = "its layout" if planned.is_layout_known else "the best layout"
    expected = f"the {percent(low)} to {percent(high)} that {whose} should reach"

    status: VerdictStatus
    if most is not None and most < low:
        side, status = "below", "below-expected"
    elif least > high:
        side, status = "above", "above-expected"
    elif least >= low:
        side, status = "within" if most and most <= high else "at or above", "within-expected"
    else:
        side, status = "too wide a range to compare with", "not-judged"
    return Verdict(
        status=status,
        message=f"{_figure(report)} is {side} {expected}.",
        convention=report.convention,
        band=(low, high),
    )


def _figure(report: Report) -> str:
    """The headline's MFU, at the start of a sentence."""
    if report.mfu is not None:
        return percent(report.mfu)
    least, most = report.mfu_bounds
    return f"At least {percent(least)}" if most is None else f"{percent(least)} to {percent(most)}"


def _findings(verdict: Verdict, run: Run, planned: PlannedRun, peak: float) -> list[Finding]:
    findings = []
    if verdict.status == "below-expected":
        findings.append(_below_expected(run, planned))
    elif verdict.status == "above-expected":
        findings.append(
            Code.ABOVE_EXPECTED.info(
                message="Only one run in ten should be this fast. A timer that misses a part of "
                "the step, or too high a token count, looks the same.",
                action="Check that the step time includes the data loader and the optimizer, and "
                "that padding is not counted as tokens.",
            )
        )
    if planned.is_layout_known and not planned.is_shape_assumed:
        findings += _faster_layout(planned, peak)
    return findings


def _below_expected(run: Run, planned: PlannedRun) -> Finding:
    from flopsight.planner.causes import likely_causes
    from flopsight.planner.unchecked import untimed_parts

    causes = []
    if (run.speed.padding_share or 0) > _LEAST_NAMED_SHARE:
        causes.append(f"padding, which is {percent(run.speed.padding_share or 0)} of the batch")
    for lost in run.totals.lost_time if run.totals else ():
        if lost.name == "data" and lost.share > _LEAST_NAMED_SHARE:
            causes.append("the wait for data")
    if run.stragglers:
        causes.append(f"rank {run.stragglers[0].rank}, which is slow")
    action = "To record a profile, start the job with `flopsight run --profile 3 -- COMMAND`."
    if run.evidence and run.evidence.profile:
        action = "Start with the waterfall's largest loss."
    elif run.totals:
        action = "Check those causes, or profile the job."
    if planned.is_layout_known:
        causes += likely_causes(planned.job, planned.trial)
    else:
        causes.append("a slower layout than the best")
        action = f"Give --tp, --pp and --micro-batch to judge the job by its own layout. {action}"
    if len(causes) < 2 and planned.job.num_devices == 1:
        causes.append("the data loader, or a device that is throttled or shared")
    elif len(causes) < 2:
        causes.append("the data loader, a slow network or a slow rank")
    message = "Nine in ten such runs should be faster."
    if untimed := untimed_parts(planned.job, planned.trial.layout):
        message = f"The prediction is less sure here: no measured run has tested {untimed[0]}."
    message += f" Likely causes: {'; '.join(causes)}."
    return Code.BELOW_EXPECTED.warning(message, action)


def _faster_layout(planned: PlannedRun, peak: float) -> list[Finding]:
    best = LayoutSearch(planned.job, planned.setup.without_layout()).fastest()
    # A run that does not fit by our count has a way to save memory that the search lacks.
    if best is None or planned.trial.fits == "no":
        return []
    speedup = planned.trial.step_s / best.step_s
    if speedup < _LEAST_WORTHWHILE_SPEEDUP:
        return []
    finding = Code.FASTER_LAYOUT.info(
        message=f"With {best.layout.describe()}, the same devices should be {speedup:.1f} times "
        "as fast as is predicted for this layout, at an MFU of about "
        f"{planned.mfu_at(best.step_s, peak):.0%}.",
        action="Give the same input to `flopsight plan`, which ranks each change by its gain.",
    )
    return [finding]


def attach_matmul_verdict(report: Report, run: Run) -> Report:
    """A run that nothing else can judge, set against the rate of large matmuls.

    Decode is bound by memory, so that rate says nothing of it.
    """
    peak = report.peak_flops_per_s
    if report.verdict.status != "not-judged" or run.roofline or not peak:
        return report
    profile = run.evidence.profile if run.evidence else None
    if report.phase == "decode" or (profile and _is_decode(profile, report)):
        message = "Decode is bound by memory bandwidth, so its MFU says little."
        return replace(report, verdict=Verdict(status="not-judged", message=message))
    least, most = report.mfu_bounds
    if not least or report.serving:
        return report

    rate, basis = _matmul_rate(report, run, peak)
    band = _NEAR_MATMUL_RATE * rate / peak, rate / peak
    status = _status_by_share(least * peak / rate)
    figure, judgement = _figure(report), _JUDGEMENTS[status]
    if status != _status_by_share((most or 1) * peak / rate):
        status, judgement = "not-judged", "is too wide a range to judge"
    message = f"{figure} {judgement}. A good run reaches {band[0]:.0%} or more{basis}."
    verdict = Verdict(status=status, message=message, convention=report.convention, band=band)
    return replace(report, verdict=verdict)


def _is_decode(profile: "Profile", report: Report) -> bool:
    from flopsight.analysis.runs.profile_decode import is_decode

    return is_decode(profile, report.phase)


def _matmul_rate(report: Report, run: Run, peak: float) -> tuple[float, str]:
    """The best rate that the device is known to hold, and the end of a sentence that says so."""
    if rate := report.sustained_peak_flops_per_s:
        return rate, f" here, where large matmuls sustain {speed(rate)}"
    if report.peak_basis == "measured":
        return peak, " of the peak, which is the measured matmul rate"
    device = find_device(run)
    dtype = (report.dtype or "").partition("+")[0]
    if device and dtype in device.peak_flops_per_s:
        rate = describe_chip(device, dtype, "te").flops_per_s
        if report.peak_basis == "blended":
            rate *= peak / device.peak_flops_per_s[dtype]
        if rate < peak:
            return rate, f" here, where large matmuls should sustain {speed(rate)}"
    return peak, " of the peak"


def _status_by_share(share_of_matmul_rate: float) -> VerdictStatus:
    if share_of_matmul_rate >= _NEAR_MATMUL_RATE:
        return "near-ceiling"
    return "under-ceiling" if share_of_matmul_rate >= _FAR_BELOW_MATMUL_RATE else "below-ceiling"
