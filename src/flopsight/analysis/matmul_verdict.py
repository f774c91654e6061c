"""The verdict on a run that nothing else can judge: against the rate of large matmuls."""

from dataclasses import replace

from flopsight.analysis.planned_run import find_device
from flopsight.analysis.run import Run
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import percent, speed
from flopsight.planner.chip import describe_chip
from flopsight.reports import waterfall_parts
from flopsight.reports.report import Report, Verdict, VerdictStatus

# Well-tuned training reaches over the first share of the rate of large matmuls.
_NEAR_MATMUL_RATE, _FAR_BELOW_MATMUL_RATE = 0.45, 0.2
_JUDGEMENTS = {
    "near-ceiling": "is in the expected range",
    "under-ceiling": "leaves room to gain",
    "below-ceiling": "leaves most of the device unused",
}
# An H100's large matmuls sustain 786 of its 989 TFLOP/s. An OFU is a share of the latter.
_MATMUL_SHARE_OF_PEAK = 0.8
# The parts of a profile in which the device runs nothing, and those in which it runs no matmul.
_WAITING = {*waterfall_parts.IDLE, waterfall_parts.BUBBLE, waterfall_parts.WAIT}
_WITHOUT_ARITHMETIC = {
    *_WAITING,
    *waterfall_parts.COMM.values(),
    *waterfall_parts.MEMORY.values(),
    waterfall_parts.COPIES,
}
_MOST_WAITING_IN_DECODE = 0.5


def attach_matmul_verdict(report: Report, run: Run) -> Report:
    """Judge a run's MFU by the rate of large matmuls, unless it is decode, which memory bounds."""
    peak = report.peak_flops_per_s
    if report.verdict.status != "not-judged" or run.roofline or not peak:
        return report
    if not (report.mfu or report.mfu_range):
        return report
    if _is_decode(report, run):
        message = "Decode is bound by memory bandwidth, so its MFU says little."
        return replace(report, verdict=Verdict(status="not-judged", message=message))
    least, most = report.mfu_bounds
    if not least or report.serving:
        return report

    rate, basis = _matmul_rate(report, run, peak)
    band = _NEAR_MATMUL_RATE * rate / peak, rate / peak
    status = _status_by_share(least * peak / rate)
    figure, judgement = report.mfu_text.capitalize(), _JUDGEMENTS[status]
    if status != _status_by_share((most or 1) * peak / rate):
        status, judgement = "not-judged", "is too wide a range to judge"
    message = f"{figure} {judgement}. A good run reaches {band[0]:.0%} or more{basis}."
    verdict = Verdict(status=status, message=message, convention=report.convention, band=band)
    return replace(report, verdict=verdict)


def attach_verdict_by_bounds(report: Report, run: Run) -> Report:
    """Where the work is not known, a profile's times or the counters still bound the MFU."""
    if report.verdict.status != "not-judged" or report.verdict.finding_code or report.serving:
        return report
    profile = run.evidence.profile if run.evidence else None
    has_mfu = bool(report.mfu or report.mfu_range)
    verdict = None
    if profile and not (profile.blind or run.totals):
        if _is_decode(report, run):
            verdict = _verdict_by_waiting(report)
        elif not has_mfu:
            verdict = _verdict_by_kernel_time(report)
    elif report.ofu is not None and not has_mfu and _can_judge_by_ofu(report):
        verdict = _verdict_by_ofu(report)
    return replace(report, verdict=verdict or report.verdict)


def _share_of(parts: set[str], report: Report) -> float:
    assert report.breakdown
    return sum(part.share for part in report.breakdown.waterfall if part.name in parts)


def _verdict_by_waiting(report: Report) -> Verdict | None:
    assert report.breakdown
    waiting = _share_of(_WAITING, report)
    if waiting <= _MOST_WAITING_IN_DECODE:
        return None
    message = f"The device is at work for only {percent(1 - waiting)} of "
    return Verdict(status="below-ceiling", message=f"{message}{report.breakdown.window_name}.")


def _verdict_by_kernel_time(report: Report) -> Verdict | None:
    """No kernel is faster than a large matmul, so their time bounds the share of that rate."""
    assert report.breakdown
    if not report.breakdown.waterfall:
        return None
    share = max(0, 1 - _share_of(_WITHOUT_ARITHMETIC, report))
    status = _status_by_share(share)
    time = f"{percent(share)} of {report.breakdown.window_name}"
    if status == "near-ceiling":
        message = f"Up to {time} is arithmetic, so the MFU may be good."
        return Verdict(status="not-judged", message=message)
    message = f"At most {time} is arithmetic, so the MFU is under that."
    if status == "under-ceiling":
        message += " It may be far under."
    return Verdict(status=status, message=message)


def _can_judge_by_ofu(report: Report) -> bool:
    """The counters miss fp32, which needs no tensor cores."""
    is_other_device = any(each.code == Code.COUNTERS_OTHER_DEVICE for each in report.findings)
    may_train = report.phase not in ("prefill", "decode")
    return may_train and not is_other_device and "fp32" not in (report.dtype or "")


def _verdict_by_ofu(report: Report) -> Verdict | None:
    """Idle time is a matter of its own, so the GPUs are judged while they are busy."""
    readings = report.hardware_counters.counters if report.hardware_counters else None
    if not (readings and readings.busy_ofu):
        return None
    status = _status_by_share(readings.busy_ofu / _MATMUL_SHARE_OF_PEAK)
    good = _NEAR_MATMUL_RATE * _MATMUL_SHARE_OF_PEAK
    message = (
        f"For training, the busy GPUs' OFU {_JUDGEMENTS[status]}. A good run reaches {good:.0%} "
        "or more, without its recompute and padding. Decode is always far lower."
    )
    return Verdict(status=status, message=message)


def _is_decode(report: Report, run: Run) -> bool:
    profile = run.evidence.profile if run.evidence else None
    if report.phase == "decode" or profile is None:
        return report.phase == "decode"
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
