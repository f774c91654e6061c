"""What changed between two reports, by how much, and whether that is more than noise."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from flopsight.analysis import noise
from flopsight.analysis.compare import checks
from flopsight.analysis.compare.checks import DIFFERS, SAME, Basis
from flopsight.analysis.compare.side import Side
from flopsight.core.finding import by_severity
from flopsight.core.finding_codes import Code
from flopsight.hardware.device import Device
from flopsight.reports import waterfall_parts
from flopsight.reports.results.comparison import Change, Compared, Move

MFU, RATE, STEP_TIME = "mfu", "model_flops_per_s_per_device", "step_time_s"
TOKENS, DEVICE_TOKENS, SEQUENCES = "tokens_per_s", "tokens_per_s_per_device", "sequences_per_s"
_LEAST_CHANGE = 1e-6
_LEAST_MOVE = 0.001
_SAME_LENGTH = 0.05
# Findings of a side that put its figure in doubt.
_DOUBTS = (
    Code.ABOVE_PEAK,
    Code.IMPLAUSIBLY_LOW,
    Code.COUNT_HAS_GAPS,
    Code.COUNTER_MISMATCH,
    Code.FEW_STEPS,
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
# An interval whose ends are this far apart says nothing.
_UNCLEAR = 2
_NO_INTERVAL = Code.NO_INTERVAL.warning(
    message="One side is a single measurement, so the change cannot be told from noise.",
    action="Compare records or logs with ten steady steps or lines, or traces of several steps.",
)


def compare(
    a: Side, b: Side, names: tuple[str, str], convention: str | None, devices: Sequence[Device]
) -> Compared:
    basis = checks.basis(a, b, convention)
    before, after = (_figures(side, basis) for side in (a, b))
    leads = [name for name in _leads(a, b, basis) if before.get(name) and after.get(name)]
    changes = []
    for name in dict.fromkeys([*leads, *before]):
        if (old := before.get(name)) and (new := after.get(name)):
            reach = noise.interval(new / old, a.noise, b.noise) if name != "sustained_mfu" else None
            changes.append(
                Change(
                    name=name,
                    before=old,
                    after=new,
                    change=new / old - 1,
                    interval=reach and (reach[0] - 1, reach[1] - 1),
                )
            )
    lead = changes[0] if leads else None
    findings = list(checks.findings(a, b, basis, devices))
    findings += [_NO_INTERVAL] * bool(lead and not lead.interval)
    for word, side in (("Before", a), ("After", b)):
        findings += (
            replace(f, message=f"{word}: {f.message}") for f in side.findings if f.code in _DOUBTS
        )
    same = all(basis.status(name) != DIFFERS for name in ("counting", "window", "model"))
    return Compared(
        findings=by_severity(findings),
        before=names[0],
        after=names[1],
        comparable=bool(same and basis.peak and before.get(MFU) and after.get(MFU)),
        convention=basis.convention,
        checks=basis.checks,
        metric=lead.name if lead else None,
        change=lead.change if lead else None,
        interval=lead.interval if lead else None,
        outcome=outcome(lead),
        changes=tuple(changes),
        waterfall=tuple(_moves(a, b, basis)),
    )


def _factor(side: Side, basis: Basis) -> float:
    """From a side's own MFU to that on the common basis."""
    peak = side.peak_flops_per_s / basis.peak if basis.peak and side.peak_flops_per_s else 1
    return (side.scale(basis.convention) if basis.convention else 1) * peak


def _figures(side: Side, basis: Basis) -> dict[str, float | None]:
    rate, devices = side.tokens_per_s, side.num_devices
    found = {
        TOKENS: rate,
        STEP_TIME: side.step_time_s,
        DEVICE_TOKENS: side.tokens_per_s_per_device or (rate and devices and rate / devices),
    }
    found |= {} if rate else {SEQUENCES: side.sequences_per_s}
    if basis.convention:
        scale, factor = side.scale(basis.convention), _factor(side, basis)
        found[RATE] = (side.model_flops_per_s_per_device or 0) * scale
        found[MFU] = (side.mfu or 0) * factor
        if basis.status("precision") == DIFFERS and side.dtype != "fp32":
            found["mfu_vs_16bit_peak"] = (side.mfu_vs_16bit_peak or side.mfu or 0) * scale
        found["sustained_mfu"] = (side.sustained_mfu or 0) * factor
    return found


def _leads(a: Side, b: Side, basis: Basis) -> list[str]:
    """The figures that mean the same on both sides, the most telling first."""
    lengths = a.seq_len and b.seq_len and abs(a.seq_len / b.seq_len - 1) > _SAME_LENGTH
    same_work = basis.status("model") != DIFFERS and not lengths
    batch, scaled = basis.status("batch"), a.num_devices != b.num_devices
    steps = [STEP_TIME] * (same_work and batch != DIFFERS)
    rates = [TOKENS, *steps * (batch == SAME), DEVICE_TOKENS, SEQUENCES, *steps] * same_work
    if basis.peak:
        return [MFU, RATE, *rates] if scaled else [MFU, *rates, RATE]
    # More of the same devices are judged as MFU would judge them.
    alike = a.device == b.device and basis.status("precision") != DIFFERS
    return [*[DEVICE_TOKENS] * (scaled and alike and same_work), *rates, RATE]


def outcome(lead: Change | None) -> str:
    if lead is None:
        return "unknown"
    low, high = lead.interval or (lead.change, lead.change)
    if low <= _LEAST_CHANGE and high >= -_LEAST_CHANGE:
        return "unknown" if 1 + high > _UNCLEAR * (1 + low) else "noise"
    return "better" if (lead.change > 0) != (lead.name == STEP_TIME) else "worse"


def _moves(a: Side, b: Side, basis: Basis) -> Iterator[Move]:
    """Only a side with traces can see inside a step, so both must have them, or neither."""
    priced = [any(part.name == waterfall_parts.MODEL for part in side.waterfall) for side in (a, b)]
    if not (a.waterfall and b.waterfall) or bool(a.traces) != bool(b.traces):
        return
    inside = a.window != b.window
    shares = [_shares(side, _factor(side, basis), inside, all(priced)) for side in (a, b)]
    if not all(waterfall_parts.UNREACHABLE in each for each in shares):
        # A ceiling that is known for one side alone is no change.
        for side, each in zip((a, b), shares, strict=True):
            rest = (
                waterfall_parts.BELOW_PEAK["matmul"] if side.traces else waterfall_parts.UNEXPLAINED
            )
            each[rest] = each.get(rest, 0) + each.pop(waterfall_parts.UNREACHABLE, 0)
    moves = []
    for name in waterfall_parts.WORDS:
        old, new = (each.get(name, 0.0) for each in shares)
        if abs(new - old) >= _LEAST_MOVE:
            old_s, new_s = (_step_s(s, each, name) for s, each in zip((a, b), shares, strict=True))
            moves.append(
                Move(
                    name=name,
                    before=old,
                    after=new,
                    change=new - old,
                    before_step_s=old_s,
                    after_step_s=new_s,
                )
            )
    yield from sorted(
        moves, key=lambda move: (move.name == waterfall_parts.MODEL, -abs(move.change))
    )


def _outside(name: str) -> bool:
    return name in waterfall_parts.OUTSIDE and name != "data"


def _shares(side: Side, factor: float, inside: bool, priced: bool) -> dict[str, float]:
    shares = {
        part.name: part.share for part in side.waterfall if not (inside and _outside(part.name))
    }
    rest = waterfall_parts.BELOW_PEAK["matmul"] if side.traces else waterfall_parts.UNEXPLAINED
    if not priced:
        # What is known of the arithmetic on one side alone is left out.
        for name in (
            waterfall_parts.MODEL,
            waterfall_parts.UNREACHABLE,
            *waterfall_parts.BELOW_PEAK.values(),
            "attention",
        ):
            target = "matmul" if side.traces else rest
            shares[target] = shares.get(target, 0) + shares.pop(name, 0)
    elif moved := shares[waterfall_parts.MODEL] * (factor - 1):
        shares[waterfall_parts.MODEL] += moved
        shares[rest] = shares.get(rest, 0) - moved
    whole = sum(shares.values()) or 1
    return {name: share / whole for name, share in shares.items()}


def _step_s(side: Side, shares: dict[str, float], name: str) -> float | None:
    steps = sum(share for each, share in shares.items() if not _outside(each))
    return side.step_time_s * shares.get(name, 0) / steps if side.step_time_s and steps else None
