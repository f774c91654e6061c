"""Limits that a CI job sets. A figure that cannot be had is an error, and no pass."""

from flopsight.core.errors import InputError
from flopsight.core.finding_codes import REASONS_FOR_NO_MFU, Code
from flopsight.core.quantities import percent
from flopsight.reports.report import Report
from flopsight.reports.result import Gate
from flopsight.reports.results.comparison import Compared

_ROUNDING = 1e-9
_TELLING = 0.02
_REASONS_NOT_TO_JUDGE = REASONS_FOR_NO_MFU | {Code.ABOVE_PEAK, Code.COUNT_MISMATCH}


def least_mfu(report: Report, least: float) -> Gate:
    if report.mfu is None or report.verdict.status == "above-peak":
        causes = [f for f in report.findings if f.code in _REASONS_NOT_TO_JUDGE]
        cause = (
            f"{causes[0].message} {causes[0].action}" if causes else "Report without it to see why."
        )
        raise InputError(f"--min-mfu has no sound MFU to judge. {cause}")
    passed = report.mfu >= least - _ROUNDING
    said = f"MFU {percent(report.mfu)} is {'at least' if passed else 'below'} {percent(least)}."
    return Gate(passed=passed, limit=least, value=report.mfu, message=said)


def most_regression(compared: Compared, most: float) -> Gate:
    """It fails on a loss of speed that is over the limit, and is not noise."""
    if compared.change is None:
        differ = [check.name for check in compared.checks if check.status == "differs"]
        cause = f"they differ in {', '.join(differ)}" if differ else "too little is known of them"
        raise InputError(
            f"--max-regression has no figure that means the same for both: {cause}. Compare "
            "without it to see why."
        )
    speed = 1 / (1 + compared.change) if compared.metric == "step_time_s" else 1 + compared.change
    loss = 1 - speed
    over, sure = loss > most + _ROUNDING, compared.outcome == "worse"
    side = "over" if over else "within"
    said = f"The loss of {percent(loss)} is {side} the limit of {percent(most)}"
    if over and compared.outcome == "unknown":
        raise InputError(
            f"--max-regression cannot judge a loss of {percent(loss)}, since the runs are too "
            "short or too uneven to tell it from noise. Compare longer ones."
        )
    if loss <= _ROUNDING:
        said = f"Nothing is lost, and the limit is {percent(most)}"
    elif over and not sure:
        said += ", but may be noise. Longer runs would settle it"
    for each in compared.changes:
        if each.name == "sustained_mfu" and not over and -each.change > max(most, _TELLING):
            lost = percent(-each.change)
            said += f". That is in steady steps: with pauses, sustained MFU lost {lost}"
    return Gate(passed=not (over and sure), limit=most, value=loss, message=f"{said}.")
