"""What changed between two reports, by how much, and whether that is more than noise."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from flopsight.analysis import noise
from flopsight.analysis.compare.checks import DIFFERS, SAME, CommonBasis, common_basis
from flopsight.analysis.compare.compared_report import ComparedReport
from flopsight.analysis.compare.differences import difference_findings
from flopsight.analysis.compare.profiles import profile_changes
from flopsight.analysis.compare.waterfalls import waterfall_changes
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.hardware.device import Device
from flopsight.reports.results.comparison import ComparisonResult, MetricChange
from flopsight.reports.results.noise import Noise

_MFU = "mfu"
_SUSTAINED_MFU = "sustained_mfu"
_MFU_OF_16_BITS = "mfu_vs_16bit_peak"
_FLOP_RATE = "model_flops_per_s_per_device"
_STEP_TIME = "step_time_s"
_TOKEN_RATE = "tokens_per_s"
_DEVICE_TOKEN_RATE = "tokens_per_s_per_device"
_SEQUENCE_RATE = "sequences_per_s"

_LEAST_CHANGE = 1e-6
_LENGTH_TOLERANCE = 0.05
# An interval whose ends differ by more than this factor says nothing.
_WIDEST_INTERVAL = 2
# Findings of a side that put its figure in doubt.
_DOUBTS = (
    Code.ABOVE_PEAK,
    Code.IMPLAUSIBLY_LOW,
    Code.COUNT_HAS_GAPS,
    Code.COUNTER_MISMATCH,
    Code.DTYPE_ASSUMED,
    Code.GRAPHS_MATCHED,
    Code.FEW_STEPS,
    Code.PROFILE_SLOWER,
    Code.BATCH_GROWS,
    Code.LOG_INCOMPLETE,
    Code.LOG_OVERRIDDEN,
    Code.REPORTED_UNEXPLAINED,
    Code.CLOCK_MISMATCH,
    Code.LATEST_RUN,
    "steps-differ",  # Records of version 1 may hold it.
    Code.JOB_CHANGED,
    Code.STALL,
    Code.LINES_LEFT_OUT,
)
_NO_INTERVAL = Code.NO_INTERVAL.warning(
    message="A side has too few measurements to show its noise, so the change has no interval.",
    action="Compare records or logs with ten steady steps or lines, or traces of several steps.",
)


def compare(
    a: ComparedReport,
    b: ComparedReport,
    names: tuple[str, str],
    convention: str | None,
    devices: Sequence[Device],
) -> ComparisonResult:
    """The change from `a` to `b`, led by the figure that best means the same for both."""
    basis = common_basis(a, b, convention)
    before, after = _figures(a, basis), _figures(b, basis)
    metrics = [name for name in _fair_metrics(a, b, basis) if name in before and name in after]
    judged = {*metrics}
    if _MFU in metrics:
        judged.add(_SUSTAINED_MFU)
    if a.device == b.device:
        judged.add(_MFU_OF_16_BITS)
    changes = []
    for name in dict.fromkeys([*metrics, *before]):
        if name in after:
            # The noise is that of steady steps, and says nothing of pauses.
            noises = (None, None) if name == _SUSTAINED_MFU else (a.noise, b.noise)
            change = change_of(name, before[name], after[name], *noises)
            changes.append(replace(change, judged=name in judged))
    lead = changes[0] if metrics else None

    findings = list(difference_findings(a, b, basis, devices))
    if lead and not lead.interval:
        findings.append(_NO_INTERVAL)
    findings += (each for each in findings_of_sides(a.findings, b.findings) if each.code in _DOUBTS)
    is_alike = all(basis.status(name) != DIFFERS for name in ("counting", "window", "model"))
    return ComparisonResult(
        findings=by_severity(findings),
        before=names[0],
        after=names[1],
        comparable=bool(is_alike and basis.peak and _MFU in before and _MFU in after),
        convention=basis.convention,
        checks=basis.checks,
        metric=lead.name if lead else None,
        change=lead.change if lead else None,
        interval=lead.interval if lead else None,
        outcome=outcome(lead),
        changes=tuple(changes),
        waterfall=tuple(waterfall_changes(a, b, basis, _time_ratio(lead))),
        **profile_changes(a, b)._asdict(),
    )


def _time_ratio(lead: MetricChange | None) -> float | None:
    """The time of the same work after, over that before."""
    if lead is None:
        return None
    return lead.after / lead.before if lead.name == _STEP_TIME else lead.before / lead.after


def change_of(
    name: str, before: float, after: float, before_noise: Noise | None, after_noise: Noise | None
) -> MetricChange:
    """The relative change in one figure, with its 95% interval if both noises are known."""
    ratios = noise.interval(after / before, before_noise, after_noise)
    interval = (ratios[0] - 1, ratios[1] - 1) if ratios else None
    return MetricChange(
        name=name, before=before, after=after, change=after / before - 1, interval=interval
    )


def outcome(change: MetricChange | None) -> Literal["better", "worse", "noise", "unknown"]:
    if change is None:
        return "unknown"
    low, high = change.interval or (change.change, change.change)
    if low <= _LEAST_CHANGE and high >= -_LEAST_CHANGE:
        return "unknown" if 1 + high > _WIDEST_INTERVAL * (1 + low) else "noise"
    higher_is_better = change.name != _STEP_TIME
    return "better" if (change.change > 0) == higher_is_better else "worse"


def _figures(side: ComparedReport, basis: CommonBasis) -> dict[str, float]:
    """The figures that a side has, on the common basis, by their JSON keys."""
    device_token_rate = side.tokens_per_s_per_device
    if not device_token_rate and side.tokens_per_s and side.num_devices:
        device_token_rate = side.tokens_per_s / side.num_devices
    figures = {
        _TOKEN_RATE: side.tokens_per_s,
        _STEP_TIME: side.step_time_s,
        _DEVICE_TOKEN_RATE: device_token_rate,
        _SEQUENCE_RATE: None if side.tokens_per_s else side.sequences_per_s,
    }
    if basis.convention:
        flops_factor = side.convention_factor(basis.convention)
        figures[_FLOP_RATE] = (side.model_flops_per_s_per_device or 0) * flops_factor
        figures[_MFU] = (side.mfu or 0) * basis.mfu_factor(side)
        if basis.status("precision") == DIFFERS and side.dtype != "fp32":
            figures[_MFU_OF_16_BITS] = (side.mfu_vs_16bit_peak or side.mfu or 0) * flops_factor
        figures[_SUSTAINED_MFU] = (side.sustained_mfu or 0) * basis.mfu_factor(side)
    return {name: value for name, value in figures.items() if value}


def _fair_metrics(a: ComparedReport, b: ComparedReport, basis: CommonBasis) -> list[str]:
    """The figures that mean the same on both sides, the most telling first."""
    lengths_differ = a.seq_len and b.seq_len and abs(a.seq_len / b.seq_len - 1) > _LENGTH_TOLERANCE
    if basis.status("model") == DIFFERS or lengths_differ:
        speeds = []
    elif basis.status("batch") == SAME:
        speeds = [_TOKEN_RATE, _STEP_TIME, _DEVICE_TOKEN_RATE, _SEQUENCE_RATE]
    elif basis.status("batch") == DIFFERS:
        speeds = [_TOKEN_RATE, _DEVICE_TOKEN_RATE, _SEQUENCE_RATE]
    else:
        speeds = [_TOKEN_RATE, _DEVICE_TOKEN_RATE, _SEQUENCE_RATE, _STEP_TIME]

    is_scaled = a.num_devices != b.num_devices
    if basis.peak:
        return [_MFU, _FLOP_RATE, *speeds] if is_scaled else [_MFU, *speeds, _FLOP_RATE]
    if speeds and is_scaled and a.device == b.device and basis.status("precision") != DIFFERS:
        # More of the same devices are judged as MFU would judge them.
        return [_DEVICE_TOKEN_RATE, *speeds, _FLOP_RATE]
    return [*speeds, _FLOP_RATE]


def findings_of_sides(before: Sequence[Finding], after: Sequence[Finding]) -> Iterator[Finding]:
    """The findings, each message labelled with its side. Two with the same advice become one."""
    unpaired = list(after)
    for first in before:
        second = next((each for each in unpaired if each.action == first.action), None)
        if second is None or second.code != first.code:
            yield replace(first, message=f"Before: {first.message}")
            continue
        unpaired.remove(second)
        if second.message == first.message:
            yield replace(first, message=f"Both: {first.message}")
        else:
            graver = by_severity([first, second])[0]
            yield replace(graver, message=f"Before: {first.message} After: {second.message}")
    for second in unpaired:
        yield replace(second, message=f"After: {second.message}")
