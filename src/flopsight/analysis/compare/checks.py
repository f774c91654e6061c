"""Whether two reports were counted, timed and run alike, and the basis on which both are scored."""

from collections.abc import Callable
from typing import NamedTuple

from flopsight.analysis.compare.compared_report import ComparedReport
from flopsight.core.errors import InputError
from flopsight.core.quantities import percent, plural, short, si, speed
from flopsight.reports.results.comparison import BasisCheck, CheckStatus

SAME: CheckStatus = "same"
RESCORED: CheckStatus = "rescored"
DIFFERS: CheckStatus = "differs"
UNKNOWN: CheckStatus = "unknown"

_PREFERRED_CONVENTIONS = ("exact", "palm", "6nd", "unmasked")
_TOLERANCE = 0.01
_BATCH_TOLERANCE = 0.05


class CommonBasis(NamedTuple):
    """The convention and the peak that both sides are scored on, and how the sides differ.

    There is a common peak only if they are of one device and precision.
    """

    convention: str | None
    peak: float | None
    checks: tuple[BasisCheck, ...]

    def status(self, name: str) -> CheckStatus:
        return next(check.status for check in self.checks if check.name == name)

    def mfu_factor(self, side: ComparedReport) -> float:
        """The factor from a side's own MFU to its MFU on this basis."""
        factor = side.convention_factor(self.convention) if self.convention else 1
        if self.peak and side.peak_flops_per_s:
            factor *= side.peak_flops_per_s / self.peak
        return factor


def common_basis(a: ComparedReport, b: ComparedReport, asked: str | None) -> CommonBasis:
    """`asked` is the convention that the user chose."""

    def check(
        name: str, status: CheckStatus, describe: Callable[[ComparedReport], str | None]
    ) -> BasisCheck:
        before, after = describe(a) or None, describe(b) or None
        return BasisCheck(name=name, status=status, before=before, after=after)

    convention = _common_convention(a, b, asked)
    peaks = a.peak_flops_per_s, b.peak_flops_per_s
    chip = _status((a.device, b.device), (a.device_name, b.device_name))
    if chip == UNKNOWN:
        chip = _status(peaks)
    device = DIFFERS if _status((a.num_devices, b.num_devices), tolerance=0) == DIFFERS else chip
    precision = _status((a.rate_dtype, b.rate_dtype))

    peak = _status(peaks, tolerance=1e-6)
    common_peak = None
    if DIFFERS not in (chip, precision) and peak != UNKNOWN:
        only_b_is_datasheet = b.peak_basis == "datasheet" and a.peak_basis != "datasheet"
        common_peak = b.peak_flops_per_s if only_b_is_datasheet else a.peak_flops_per_s
        if peak == DIFFERS:
            peak = RESCORED

    model = _status(
        (a.params, b.params),
        (a.active_params, b.active_params),
        (a.trainable_params, b.trainable_params),
    )
    if a.phase != b.phase and "unknown" not in (a.phase, b.phase):
        model = DIFFERS
    batch = _status(
        (a.tokens_per_step, b.tokens_per_step),
        (a.global_batch, b.global_batch),
        (a.seq_len, b.seq_len),
        (a.micro_batch, b.micro_batch),
        (a.step_flops, b.step_flops),
        tolerance=_BATCH_TOLERANCE,
    )
    checks = (
        check("counting", _counting_status(a, b, convention), _describe_counting),
        check("window", _status((a.timing, b.timing)), lambda side: side.timing),
        check("peak", peak, _describe_peak),
        check("precision", precision, lambda side: side.dtype),
        check("device", device, _describe_device),
        check("model", model, _describe_model),
        check("batch", batch, _describe_batch),
    )
    return CommonBasis(convention, common_peak, checks)


def _status(*pairs: tuple[object, object], tolerance: float = _TOLERANCE) -> CheckStatus:
    """Whether the sides agree in the values that both have. A pair holds one value of each."""

    def agree(before: object, after: object) -> bool:
        if isinstance(before, int | float) and isinstance(after, int | float) and after:
            return abs(before / after - 1) <= tolerance
        return before == after

    agreements = [agree(*pair) for pair in pairs if None not in pair]
    if not agreements:
        return UNKNOWN
    return SAME if all(agreements) else DIFFERS


def _common_convention(a: ComparedReport, b: ComparedReport, asked: str | None) -> str | None:
    common = [name for name in a.conventions() if name in b.conventions()]
    if asked and asked not in common:
        listed = f"They share {', '.join(common)}" if common else "They share none"
        raise InputError(f"the two cannot both be counted by {asked}. {listed}.")
    if asked:
        return asked
    if a.convention == b.convention and a.convention in common:
        return a.convention
    return next((name for name in (*_PREFERRED_CONVENTIONS, *common) if name in common), None)


def _counting_status(
    a: ComparedReport, b: ComparedReport, common_convention: str | None
) -> CheckStatus:
    # Only a meter sees which positions are padding.
    is_padded = max(a.padding_share or 0, b.padding_share or 0) > _TOLERANCE
    if is_padded and bool(a.record) != bool(b.record):
        return DIFFERS
    status = _status((a.convention, b.convention))
    return RESCORED if common_convention and status == DIFFERS else status


def _describe_counting(side: ComparedReport) -> str | None:
    if side.convention and side.padding_share:
        return f"{side.convention}, less {percent(side.padding_share)} padding"
    return side.convention


def _describe_peak(side: ComparedReport) -> str | None:
    return speed(side.peak_flops_per_s) if side.peak_flops_per_s else None


def _describe_device(side: ComparedReport) -> str | None:
    name = side.device_name if side.device in (None, "cpu") else side.device
    if not side.num_devices:
        return name
    return f"{side.num_devices} × {name}" if name else plural(side.num_devices, "device")


def _describe_model(side: ComparedReport) -> str:
    phrases = [side.model or "no model given"]
    if side.params:
        phrases.append(f"{short(side.params)} parameters")
    if side.phase not in ("train", "unknown"):
        phrases.append(side.phase)
    if side.trainable_params and side.trainable_params < (side.params or 0):
        phrases.append(f"{short(side.trainable_params)} trainable")
    return ", ".join(filter(None, phrases))


def _describe_batch(side: ComparedReport) -> str:
    if not side.tokens_per_step and side.global_batch:
        return plural(side.global_batch, "sequence")
    if not side.tokens_per_step and side.step_flops:
        return si(side.step_flops, "FLOP")
    sizes = {
        "{} tokens": side.tokens_per_step,
        "length {}": side.seq_len,
        "micro-batch {}": side.micro_batch,
    }
    return ", ".join(phrase.format(short(size)) for phrase, size in sizes.items() if size)
