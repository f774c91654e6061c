"""Limits that a CI job sets. If the figure cannot be had, that is an error and not a pass."""

from flopsight.core.errors import InputError
from flopsight.core.finding_codes import REASONS_FOR_NO_MFU, Code
from flopsight.core.quantities import percent
from flopsight.reports.report import Report
from flopsight.reports.results.comparison import ComparisonResult
from flopsight.reports.results.gate import Gate

_ROUNDING = 1e-9
_LEAST_SUSTAINED_LOSS = 0.02
_REASONS_NOT_TO_JUDGE = REASONS_FOR_NO_MFU | {
    Code.ABOVE_PEAK,
    Code.KERNELS_ABOVE_PEAK,
    Code.COUNT_MISMATCH,
}


def min_mfu_gate(report: Report, least: float) -> Gate:
    """The gate of --min-mfu."""
    if report.mfu is None or any(finding.severity == "error" for finding in report.findings):
        cause = next((f for f in report.findings if f.code in _REASONS_NOT_TO_JUDGE), None)
        why = (
            f"{cause.message} {cause.action}"
            if cause
            else ("Run the report without --min-mfu to see why.")
        )
        raise InputError(f"--min-mfu has no valid MFU to judge. {why}")
    passed = report.mfu >= least - _ROUNDING
    mfu, limit = percent(report.mfu), percent(least)
    if mfu == limit and not passed:
        mfu, limit = f"{report.mfu:.3%}", f"{least:.3%}"
    message = f"MFU {mfu} is {'at least' if passed else 'below'} {limit}."
    return Gate(passed=passed, limit=least, value=report.mfu, message=message)


def max_regression_gate(compared: ComparisonResult, most: float) -> Gate:
    """The gate of --max-regression. It fails on a loss that is over the limit, and is not noise."""
    if compared.change is None:
        differ = [check.name for check in compared.checks if check.status == "differs"]
        cause = (
            f"they differ in {', '.join(differ)}" if differ else ("too little is known about them")
        )
        raise InputError(
            f"--max-regression has no figure that is comparable between the two runs: {cause}. "
            "Compare without that option to see why."
        )
    ratio = 1 + compared.change
    loss = 1 - (1 / ratio if compared.metric == "step_time_s" else ratio)
    is_over = loss > most + _ROUNDING
    if is_over and compared.outcome == "unknown":
        raise InputError(
            f"--max-regression cannot judge a loss of {percent(loss)}, since the runs are too "
            "short or too uneven to tell it from noise. Compare longer runs."
        )
    failed = is_over and compared.outcome == "worse"
    side = "over" if is_over else "within"
    message = f"The loss of {percent(loss)} is {side} the limit of {percent(most)}"
    if loss <= _ROUNDING:
        message = f"No speed was lost, and the limit is {percent(most)}"
    elif is_over and not failed:
        message += ", but may be noise. Longer runs would settle it"
    sustained_loss = next((-c.change for c in compared.changes if c.name == "sustained_mfu"), 0)
    if not is_over and sustained_loss > max(most, _LEAST_SUSTAINED_LOSS):
        lost = percent(sustained_loss)
        message += (
            f". That covers steady steps only: with pauses included, sustained MFU fell by {lost}"
        )
    return Gate(passed=not failed, limit=most, value=loss, message=f"{message}.")
