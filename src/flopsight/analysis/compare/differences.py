"""What follows from each way in which two compared reports differ."""

from collections.abc import Iterator, Sequence

from flopsight.analysis.compare.checks import DIFFERS, RESCORED, CommonBasis
from flopsight.analysis.compare.compared_report import ComparedReport
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import speed
from flopsight.hardware.device import Device
from flopsight.reports.results.comparison import BasisCheck

# It is worth saying that a peak outgrew the bandwidth if it grew this many times as much.
_LEAST_IMBALANCE = 1.2
_CODE_OF_CHECK = {
    "counting": Code.COUNTING_DIFFERS,
    "window": Code.WINDOW_DIFFERS,
    "peak": Code.PEAK_DIFFERS,
    "precision": Code.PRECISION_DIFFERS,
    "device": Code.DEVICE_DIFFERS,
    "model": Code.MODEL_DIFFERS,
    "batch": Code.BATCH_DIFFERS,
}
# The checks whose consequence and action are always the same.
_ADVICE = {
    "window": (
        "A profiler slows the steps, and a whole run has warm-up and pauses in it. So a part of "
        "the change may come from how each was timed.",
        "Measure both the same way.",
    ),
    "model": (
        "A token is not the same work in both, and larger matmuls reach a higher MFU.",
        "Read the change as one between models, and not between versions of one job.",
    ),
    "batch": (
        "A step is not the same work in both, and a larger one raises MFU by itself.",
        "To judge a change of code, keep the model and the batch.",
    ),
}


def difference_findings(
    a: ComparedReport, b: ComparedReport, basis: CommonBasis, devices: Sequence[Device]
) -> Iterator[Finding]:
    for check in basis.checks:
        if advice := _consequence_and_action(check, a, b, basis, devices):
            consequence, action = advice
            before, after = check.before or "?", check.after or "?"
            yield _CODE_OF_CHECK[check.name].finding(
                severity="warning" if check.status == DIFFERS else "info",
                message=f"Before: {before}. After: {after}. {consequence}",
                action=action,
            )


def _consequence_and_action(
    check: BasisCheck,
    a: ComparedReport,
    b: ComparedReport,
    basis: CommonBasis,
    devices: Sequence[Device],
) -> tuple[str, str] | None:
    if check.status == RESCORED:
        how = f"on {speed(basis.peak or 0)}" if check.name == "peak" else f"by {basis.convention}"
        return f"Both are scored {how} here.", "Quote these figures."
    if check.status != DIFFERS:
        return None
    if check.name == "counting":
        cause = "No convention counts both, so MFU is not compared."
        if basis.convention:
            cause = "One counts real tokens, and the other cannot see its padding."
        return cause, "Measure both the same way, and give --model for each."
    if check.name == "precision":
        has_higher_peak = (b.peak_flops_per_s or 0) > (a.peak_flops_per_s or 0)
        peak, effect = ("higher", "lowers") if has_higher_peak else ("lower", "raises")
        consequence = f"The peak is {peak} in {b.dtype}, which {effect} MFU at equal speed."
        if not (a.peak_flops_per_s and b.peak_flops_per_s) or a.device != b.device:
            return "Each precision has its own peak.", "Judge by tokens per second."
        return (
            f"{consequence} So the higher MFU can be the slower job.",
            "Judge by tokens per second.",
        )
    if check.name == "device" and basis.peak is None and a.device != b.device:
        return (
            "Each has its own peak, so the higher MFU can be the slower job."
            + _bandwidth_note(a, b, devices),
            "Judge by speed, and by what the devices cost.",
        )
    if check.name == "device":
        return (
            "MFU is for one device, so it shows how the job scales.",
            "Look at both the MFU and the speed.",
        )
    return _ADVICE.get(check.name)


def _bandwidth_note(a: ComparedReport, b: ComparedReport, devices: Sequence[Device]) -> str:
    """Why the same code reads lower on a device whose peak outgrew its memory bandwidth."""
    by_id = {device.id: device for device in devices}
    if a.device not in by_id or b.device not in by_id:
        return ""
    old, new = sorted((by_id[a.device], by_id[b.device]), key=_peak_16bit)
    if not (_peak_16bit(old) and old.bandwidth_bytes_per_s and new.bandwidth_bytes_per_s):
        return ""
    peak_growth = _peak_16bit(new) / _peak_16bit(old)
    bandwidth_growth = new.bandwidth_bytes_per_s / old.bandwidth_bytes_per_s
    if peak_growth < _LEAST_IMBALANCE * bandwidth_growth:
        return ""
    return (
        f" From {old.id} to {new.id} the peak grew {peak_growth:.1f}x and memory bandwidth only "
        f"{bandwidth_growth:.1f}x. So memory-bound kernels take a larger share of a step, and the "
        f"same code reads a lower MFU on {new.id}."
    )


def _peak_16bit(device: Device) -> float:
    return device.peak_flops_per_s.get("bf16") or device.peak_flops_per_s.get("fp16") or 0
