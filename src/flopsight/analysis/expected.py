"""The verdict on a training run: against the MFU that the planner expects of it."""

from dataclasses import replace

from flopsight.analysis.planned_run import PlannedRun
from flopsight.analysis.run import Run
from flopsight.core.finding import HOW_TO_PROFILE, Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import percent
from flopsight.planner import interval
from flopsight.planner.search import LayoutSearch
from flopsight.planner.step_time import StepTimer
from flopsight.reports.report import Report, Verdict, VerdictStatus

# These judge by other people's runs, whatever the layout. Beside a prediction they only inform.
_PUBLISHED_CODES = (Code.ABOVE_BAND, Code.BELOW_BAND, Code.ABOVE_PEERS, Code.BELOW_PEERS)
_LEAST_WORTHWHILE_SPEEDUP = 1.2
_LEAST_NAMED_SHARE = 0.05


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
    if not report.mfu_text:
        return report.verdict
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
        message=f"{report.mfu_text.capitalize()} is {side} {expected}.",
        convention=report.convention,
        band=(low, high),
    )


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
    action = HOW_TO_PROFILE
    if run.evidence and run.evidence.profile:
        action = "Start with the waterfall's largest loss."
    elif run.totals:
        action = "Rule those out in turn. For each, time a few steps with it taken away."
    if planned.is_layout_known:
        causes += likely_causes(planned.job, planned.trial)
    else:
        causes.append("a slower layout than the best")
        action = f"Give --tp, --pp and --micro-batch to judge the job by its own layout. {action}"
    if len(causes) < 2 and planned.job.num_devices == 1:
        causes.append("the data loader, or a device that is throttled or shared")
    elif len(causes) < 2:
        causes.append("the data loader, a slow network or a slow rank")
    likely = f"Likely causes: {'; '.join(causes)}."
    message = f"Nine in ten such runs should be faster. {likely}"
    if untimed := untimed_parts(planned.job, planned.trial.layout):
        message = (
            f"{likely} The prediction is less sure here: no measured run has tested {untimed[0]}."
        )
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
