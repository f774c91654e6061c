"""Whether two reports stand on one basis, and if not, what differs and what follows from it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flopsight.analysis.compare.side import Side
from flopsight.core.dtypes import BITS
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import percent, plural, short, si, speed
from flopsight.hardware.device import Device
from flopsight.reports.results.comparison import Check

SAME, RESCORED, DIFFERS, UNKNOWN = "same", "rescored", "differs", "unknown"
_PREFERRED = ("exact", "palm", "6nd", "unmasked")
_CLOSE, _LIKE_BATCH = 0.01, 0.05
_OUTGREW = 1.2


class Basis(NamedTuple):
    """`peak` is the one that both are scored on, if they are of one device and precision."""

    convention: str | None
    peak: float | None
    checks: tuple[Check, ...]

    def status(self, name: str) -> str:
        return next(check.status for check in self.checks if check.name == name)


def _status(*pairs: tuple[object, object], close: float = _CLOSE) -> str:
    def same(a: object, b: object) -> bool:
        if isinstance(a, int | float) and isinstance(b, int | float) and b:
            return abs(a / b - 1) <= close
        return a == b

    known = [(a, b) for a, b in pairs if a is not None and b is not None]
    return UNKNOWN if not known else SAME if all(same(a, b) for a, b in known) else DIFFERS


def basis(a: Side, b: Side, asked: str | None) -> Basis:
    common = [name for name in a.conventions() if name in b.conventions()]
    if asked and asked not in common:
        listed = f"They share {', '.join(common)}" if common else "They share none"
        raise InputError(f"the two cannot both be counted by {asked}. {listed}.")
    own = [a.convention] * (a.convention == b.convention)
    convention = asked or next((n for n in (*own, *_PREFERRED, *common) if n in common), None)
    counting = _status((a.convention, b.convention))
    if convention and counting == DIFFERS:
        counting = RESCORED
    # Only a meter sees which positions are padding.
    if (
        bool(a.record) != bool(b.record)
        and max(a.padding_share or 0, b.padding_share or 0) > _CLOSE
    ):
        counting = DIFFERS

    chip = _status((a.device, b.device), (a.device_name, b.device_name))
    if chip == UNKNOWN:
        chip = _status((a.peak_flops_per_s, b.peak_flops_per_s))
    device = DIFFERS if _status((a.num_devices, b.num_devices), close=0) == DIFFERS else chip
    precision = _status((_bits(a), _bits(b)))
    peak, rate = _status((a.peak_flops_per_s, b.peak_flops_per_s), close=1e-6), None
    if DIFFERS not in (chip, precision) and peak != UNKNOWN:
        rate = (b if b.peak_basis == "datasheet" != a.peak_basis else a).peak_flops_per_s
        peak = RESCORED if peak == DIFFERS else peak
    sizes: tuple[str, ...] = ("params", "active_params", "trainable_params")
    model = _status(*((getattr(a, name), getattr(b, name)) for name in sizes))
    model = (
        DIFFERS if {a.phase, b.phase} - {"unknown"} not in ({a.phase}, {b.phase}, set()) else model
    )
    sizes = ("tokens_per_step", "global_batch", "seq_len", "micro_batch", "step_flops")
    batch = _status(*((getattr(a, name), getattr(b, name)) for name in sizes), close=_LIKE_BATCH)
    found = {
        "counting": (counting, _counting),
        "window": (_status((a.timing, b.timing)), lambda side: side.timing),
        "peak": (peak, lambda side: side.peak_flops_per_s and speed(side.peak_flops_per_s)),
        "precision": (precision, lambda side: side.dtype),
        "device": (device, _device),
        "model": (model, _model),
        "batch": (batch, _batch),
    }
    checks = (
        Check(name=name, status=status, before=words(a) or None, after=words(b) or None)
        for name, (status, words) in found.items()
    )
    return Basis(convention, rate, tuple(checks))


def _bits(side: Side) -> object:
    """fp16 and bf16 run at one rate."""
    return {"fp16": "bf16"}.get(side.dtype or "", side.dtype)


def _counting(side: Side) -> str:
    padding = f", less {percent(side.padding_share)} padding" if side.padding_share else ""
    return f"{side.convention}{padding}" if side.convention else ""


def _device(side: Side) -> str:
    name = side.device_name if side.device in (None, "cpu") else side.device
    count = side.num_devices and plural(side.num_devices, "device")
    return f"{side.num_devices} × {name}" if name and count else name or count or ""


def _model(side: Side) -> str:
    said = [side.model, side.params and f"{short(side.params)} parameters"]
    said += [side.phase] * (side.phase not in ("train", "unknown"))
    frozen = side.trainable_params and side.trainable_params < (side.params or 0)
    said += [f"{short(side.trainable_params or 0)} trainable"] * bool(frozen)
    return ", ".join(map(str, filter(None, said)))


def _batch(side: Side) -> str:
    if not side.tokens_per_step and (side.global_batch or side.step_flops):
        return (
            plural(side.global_batch, "sequence")
            if side.global_batch
            else si(side.step_flops or 0, "FLOP")
        )
    sizes = {"tokens": side.tokens_per_step, "long": side.seq_len, "a pass": side.micro_batch}
    return ", ".join(f"{short(n)} {name}" for name, n in sizes.items() if n)


_CODE_OF_CHECK = {
    "counting": Code.COUNTING_DIFFERS,
    "window": Code.WINDOW_DIFFERS,
    "peak": Code.PEAK_DIFFERS,
    "precision": Code.PRECISION_DIFFERS,
    "device": Code.DEVICE_DIFFERS,
    "model": Code.MODEL_DIFFERS,
    "batch": Code.BATCH_DIFFERS,
}


def findings(a: Side, b: Side, found: Basis, devices: Sequence[Device]) -> Iterator[Finding]:
    checks = {check.name: check for check in found.checks}

    def said(name: str, message: str, action: str) -> Finding:
        check = checks[name]
        return _CODE_OF_CHECK[name].finding(
            severity="warning" if check.status == DIFFERS else "info",
            message=f"From {check.before or '?'} to {check.after or '?'}. {message}",
            action=action,
        )

    status = {name: check.status for name, check in checks.items()}
    if status["counting"] == RESCORED:
        yield said(
            "counting", f"Both are scored by {found.convention} here.", "Quote these figures."
        )
    elif status["counting"] == DIFFERS:
        cause = "One counts real tokens, and the other cannot see its padding."
        yield said(
            "counting",
            cause if found.convention else "No convention counts both, so MFU is not compared.",
            "Measure both in one way, and give --model for each.",
        )
    if status["window"] == DIFFERS:
        yield said(
            "window",
            "A profiler slows the steps, and a whole run has warm-up and pauses in it. So a part "
            "of the change may be the way of timing.",
            "Measure both in one way.",
        )
    if status["peak"] == RESCORED:
        yield said(
            "peak", f"Both are scored on {speed(found.peak or 0)} here.", "Quote these figures."
        )
    if status["precision"] == DIFFERS:
        narrow, wide = sorted((a, b), key=lambda s: BITS.get((s.dtype or "").partition("+")[0], 16))
        yield said(
            "precision",
            f"Each has its own peak, so a switch from {narrow.dtype} to {wide.dtype} raises MFU at "
            "equal speed, and the higher MFU can be the slower job.",
            "Judge by tokens per second.",
        )
    if status["device"] == DIFFERS and found.peak is None and a.device != b.device:
        yield said(
            "device",
            "Each has its own peak, so the higher MFU can be the slower job."
            + _balance(a, b, devices),
            "Judge by tokens per second, and by what the devices cost.",
        )
    elif status["device"] == DIFFERS:
        yield said(
            "device",
            "MFU is for one device, so it shows how the job scales.",
            "See both MFU and tokens per second.",
        )
    if status["model"] == DIFFERS:
        yield said(
            "model",
            "A token is not the same work in both, and larger matmuls reach a higher MFU.",
            "Read the change as one between models, and not between versions of one job.",
        )
    if status["batch"] == DIFFERS:
        yield said(
            "batch",
            "A step is not the same work in both, and a larger one raises MFU by itself.",
            "To judge a change of code, keep the model and the batch.",
        )


def _balance(a: Side, b: Side, devices: Sequence[Device]) -> str:
    """Why the same code reads lower on a part whose peak outgrew its memory."""
    known = {device.id: device for device in devices}
    pair = [known[side.device] for side in (a, b) if side.device in known]
    rates = [
        (d.peak_flops_per_s.get("bf16") or d.peak_flops_per_s.get("fp16") or 0, d) for d in pair
    ]
    if len(rates) < 2 or not all(rate and d.bandwidth_bytes_per_s for rate, d in rates):
        return ""
    (low, old), (high, new) = sorted(rates, key=lambda each: each[0])
    peak = high / low
    bandwidth = (new.bandwidth_bytes_per_s or 1) / (old.bandwidth_bytes_per_s or 1)
    if peak < _OUTGREW * bandwidth:
        return ""
    return (
        f" From {old.id} to {new.id} the peak grew {peak:.1f}x and memory bandwidth only "
        f"{bandwidth:.1f}x. So memory-bound kernels take a larger share of a step, and the same "
        f"code reads a lower MFU on {new.id}."
    )
