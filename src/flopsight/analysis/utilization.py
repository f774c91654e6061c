"""From work, time and a peak to a report."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from flopsight.analysis import verdict
from flopsight.core.dtypes import BITS
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import DEFAULT_ORDER, RECOMPUTE, Ledger, Rate, rate_of, total
from flopsight.core.measures import PADDED, SEQUENCES, TOKENS, Counts, divide
from flopsight.core.peak import Peak
from flopsight.core.quantities import short, si
from flopsight.reports.result import Report, Verdict

NO_SEQ_LEN = Code.NO_SEQ_LEN.warning(
    message="The sequence length is not known, so attention cannot be counted and the figure is "
    "by 6nd.",
    action="Give --seq-len, or seq_len= to the meter, for the exact count.",
)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """`counts` were done in `time_s` by all devices together, in `steps` steps if that is known."""

    ledger: Ledger
    counts: Counts
    time_s: float
    num_devices: int
    peak: Peak | None
    steps: float | None = None
    micro_batch: float | None = None
    repeated: tuple[Rate, ...] = ()


def flops_by_convention(ledger: Ledger, counts: Counts) -> dict[str, int | float]:
    """Every convention that `counts` suffice for."""
    found = ((name, ledger.flops(name, counts)) for name in ledger.conventions())
    return {name: flops for name, flops in found if flops is not None}


def choose(ledger: Ledger, counts: Counts, asked: str | None) -> str | None:
    """The convention that was asked for, or else the best informed that can be counted."""
    possible = flops_by_convention(ledger, counts)
    if asked is None:
        return next((name for name in DEFAULT_ORDER if name in possible), None)
    if asked in possible:
        return asked
    if asked in ledger.conventions():
        need = "needs the sequence length. Give --seq-len"
    elif ledger.origin in ("config", "shapes", "log", "traced"):
        need = f"has no rule for this model and phase. Choose from {', '.join(shown(possible))}"
    elif asked == "palm":
        need = "needs the model's shape. Give --model, or --params, --layers, --heads, --head-dim"
    else:
        need = f"needs to know the model. Give --model{' or --params' * (asked == '6nd')}"
    raise InputError(f"the {asked} convention {need}.")


def shown(by_convention: dict[str, int | float], chosen: str | None = None) -> list[str]:
    """A framework's older rules appear only when asked for."""
    return [name for name in by_convention if "@" not in name or name == chosen]


def caveats(ledger: Ledger, convention: str | None, asked: str | None) -> list[Finding]:
    """What a reader must know about the count."""
    findings = list(ledger.findings)
    if asked is None and convention == "6nd" and "palm" in ledger.conventions():
        findings.append(NO_SEQ_LEN)
    if ledger.gaps and convention != "given":
        findings.append(
            Code.COUNT_HAS_GAPS.warning(
                message=f"The count is partial. It leaves out: {'; '.join(ledger.gaps[:5])}"
                f"{'; and more' * (len(ledger.gaps) > 5)}.",
                action="If that work is a large share, count it yourself and use flops= or "
                "--tflops.",
            )
        )
    return findings


def blended(peak: Peak, ledger: Ledger, counts: Counts) -> Peak:
    """Under mixed precision, the rate at which the work would go with each part at its own peak."""
    flops: dict[str, float] = {}
    for term in ledger.terms:
        if term.stage != RECOMPUTE:
            dtype = term.dtype or peak.dtype
            flops[dtype] = flops.get(dtype, 0) + (total([term.rate], counts) or 0)
    if set(flops) <= {peak.dtype} or peak.basis in ("user", "blended"):
        return peak
    if lacking := set(flops).difference(peak.by_dtype):
        raise InputError(
            f"{peak.device_name} has no peak for {min(lacking)}. Correct --component-dtype."
        )
    return replace(blend(peak, flops), basis="blended")


def blend(peak: Peak, flops: Mapping[str, float]) -> Peak:
    """`flops` are by dtype, and the device has a peak for each."""
    least_time = sum(work / peak.by_dtype[dtype] for dtype, work in flops.items())
    return replace(
        peak,
        dtype="+".join(sorted(flops, key=lambda dtype: -flops[dtype])),
        flops_per_s=sum(flops.values()) / least_time,
        basis="blended" if len(flops) > 1 else peak.basis,
        sustained_flops_per_s=None,
    )


def score(evidence: Evidence, asked: str | None = None) -> Report:
    ledger, counts, time_s = evidence.ledger, evidence.counts, evidence.time_s
    peak = evidence.peak and blended(evidence.peak, ledger, counts)
    convention = choose(ledger, counts, asked)
    by_convention = flops_by_convention(ledger, counts)
    flops = by_convention[convention] if convention else None
    again = ledger.recompute_flops(convention, counts) if convention else None
    device_s = time_s * evidence.num_devices

    def share(work: float | None, flops_per_s: float | None) -> float | None:
        capacity = device_s * (flops_per_s or 0)
        return work / capacity if work is not None and capacity else None

    rate = peak.flops_per_s if peak else None
    hardware = None
    if flops is not None and again is not None:
        hardware = flops + again + (total(evidence.repeated, counts) or 0)
    shares = {name: share(by_convention[name], rate) for name in shown(by_convention, convention)}
    tokens, sequences = counts.get(TOKENS), counts.get(SEQUENCES)
    slots, steps = counts.get(PADDED + TOKENS), evidence.steps
    report = Report(
        mfu=share(flops, rate),
        hfu=share(hardware, rate),
        convention=convention,
        mfu_by_convention={name: value for name, value in shares.items() if value is not None},
        mfu_vs_sustained_peak=share(flops, peak.sustained_flops_per_s if peak else None),
        mfu_vs_16bit_peak=share(flops, _16_bit_rate(peak) if peak else None),
        verdict=Verdict(status="not-judged", message=""),
        model=ledger.name,
        origin=ledger.origin,
        phase=ledger.phase,
        params=ledger.params,
        active_params=ledger.active_params,
        trainable_params=ledger.trainable_params,
        recompute=ledger.recompute,
        gaps=ledger.gaps,
        formula=_formula(ledger, counts, convention) if convention and tokens else None,
        model_flops_per_token=per_token(flops, tokens) if flops is not None and tokens else None,
        flops_share_by_group=_by_group(ledger, counts),
        model_flops_per_s_per_device=share(flops, 1),
        device=peak.device if peak else None,
        device_name=peak.device_name if peak else None,
        num_devices=evidence.num_devices,
        dtype=peak.dtype if peak else None,
        peak_flops_per_s=rate,
        peak_basis=peak.basis if peak else None,
        peak_source=peak.source if peak else None,
        sustained_peak_flops_per_s=peak.sustained_flops_per_s if peak else None,
        sustained_peak_basis="catalogue" if peak and peak.sustained_flops_per_s else None,
        step_time_s=time_s / steps if steps and time_s else None,
        tokens_per_step=tokens / steps if tokens and steps else None,
        tokens_per_s=tokens / time_s if tokens and time_s else None,
        tokens_per_s_per_device=tokens / device_s if tokens and device_s else None,
        sequences_per_s=sequences / time_s if sequences and time_s else None,
        seq_len=tokens / sequences if tokens and sequences and ledger.phase != "decode" else None,
        global_batch=sequences / steps if sequences and steps else None,
        micro_batch=evidence.micro_batch,
        padding_share=1 - tokens / slots if tokens is not None and slots else None,
    )
    judged, findings = verdict.judge(report, peak)
    findings += [*caveats(ledger, convention, asked), *(peak.findings if peak else ())]
    if flops is not None and again is None:
        findings.append(
            Code.NO_HFU.info(
                message="Selective recompute repeats attention, whose size is not known here.",
                action="For HFU, give --model, or --layers, --heads, --head-dim and --seq-len.",
            )
        )
    return replace(report, verdict=judged, findings=by_severity(findings))


def _by_group(ledger: Ledger, counts: Counts) -> dict[str, float]:
    """By `exact`, the largest first."""
    groups: dict[str, float] = {}
    for term in (each for each in ledger.terms if each.stage != RECOMPUTE):
        if (flops := total([term.rate], counts)) is None:
            return {}
        groups[term.group] = groups.get(term.group, 0) + flops
    ranked = sorted(groups.items(), key=lambda item: -item[1])
    return {group: flops / sum(groups.values()) for group, flops in ranked if flops}


def per_token(flops: int | float, tokens: int | float) -> int | float:
    """Whole where it is whole but for the rounding of a fractional number of tokens."""
    quotient = divide(flops, tokens) if isinstance(tokens, int) else flops / tokens
    return round(quotient) if abs(quotient - round(quotient)) < quotient * 1e-14 else quotient


def _16_bit_rate(peak: Peak) -> float | None:
    below = min(BITS[dtype] for dtype in peak.dtype.split("+")) < 16
    return (peak.by_dtype.get("bf16") or peak.by_dtype.get("fp16")) if below else None


def _formula(ledger: Ledger, counts: Counts, convention: str) -> str | None:
    """How the FLOPs of a token are made up."""
    if convention == "given":
        return None
    rates = ledger.rates(convention)
    if convention in ("exact", "unmasked"):
        cores = [t for t in ledger.terms if t.group == "attention_core" and t.stage != RECOMPUTE]
        pairs = [rate_of(term, convention) for term in cores]
    else:
        pairs = [rate for rate in rates if not rate.measure.endswith(TOKENS)]
    attention = (total(pairs, counts) or 0) / counts[TOKENS]
    weights = (total(rates, counts) or 0) / counts[TOKENS] - attention
    text = f"{si(weights, 'FLOP')} for weights"
    if convention in ("6nd", "palm") and ledger.active_params:
        kind = "active parameters" if ledger.sparse else "parameters"
        text = f"{round(weights / ledger.active_params)} × {short(ledger.active_params)} {kind}"
    return f"{text} + {si(attention, 'FLOP')} for attention" if attention else text
