"""The FLOPs of a stretch of work, under each convention that can count it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import (
    CONVENTIONS_BEST_FIRST,
    LOG_ONLY_CONVENTIONS,
    RECOMPUTE,
    Ledger,
    Rate,
    apply_rates,
    rate_of,
)
from flopsight.core.measures import TOKENS, Counts, divide
from flopsight.core.peak import Peak, blend_peaks
from flopsight.core.quantities import short, si

# The least and the most that some work can be, as multiples of its count. None is no limit.
Bounds = tuple[float, float | None]

# `mfu` is given if the work is known this well.
MOST_UNCERTAINTY = 0.05
_MOST_NAMED_GAPS = 5
_NO_SEQ_LEN = Code.NO_SEQ_LEN.warning(
    message="The sequence length is not known, so attention cannot be counted and the figure uses "
    "the `6nd` convention (weights only).",
    action="Give --seq-len, or seq_len= to the meter, for the exact count.",
)
_NO_HFU = Code.NO_HFU.info(
    message="Selective recompute repeats attention, whose size is not known here.",
    action="For HFU, give --model, or --layers, --heads, --head-dim and --seq-len.",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class FlopTotals:
    """The work of all devices in some window. With the defaults, nothing is known of it.

    `counts` are the window's tokens and other measures. `hardware_flops` adds recomputed and
    repeated work to the model FLOPs, and `optimizer_flops` is the optimizer's part of that.
    It has `bounds` if the count is an estimate. If it `is_range_alone`, the count is only the
    middle of those bounds, and is not reported.
    """

    counts: Counts = field(default_factory=dict)
    by_convention: Mapping[str, int | float] = field(default_factory=dict)
    convention: str | None = None
    hardware_flops: float | None = None
    optimizer_flops: float = 0
    share_by_group: Mapping[str, float] = field(default_factory=dict)
    formula: str | None = None
    bounds: Bounds | None = None
    is_range_alone: bool = False
    findings: tuple[Finding, ...] = ()

    @property
    def model_flops(self) -> int | float | None:
        return self.by_convention[self.convention] if self.convention else None

    @property
    def model_flops_per_token(self) -> int | float | None:
        if self.model_flops is None or self.is_range_alone or not self.counts.get(TOKENS):
            return None
        return per_token(self.model_flops, self.counts[TOKENS])

    @property
    def is_too_uncertain(self) -> bool:
        """Whether a range must take the place of the MFU."""
        if self.bounds is None:
            return False
        return self.is_range_alone or is_too_wide(self.bounds)


def is_too_wide(bounds: Bounds) -> bool:
    """Whether the true work may be too far from the count for that to give the MFU."""
    low, high = bounds
    return high is None or max(high - 1, 1 - low) > MOST_UNCERTAINTY


def count_flops(
    ledger: Ledger, counts: Counts, asked: str | None, repeated: Sequence[Rate] = ()
) -> FlopTotals:
    """Price `counts` with `ledger`. `repeated` is work that ranks repeat, which is in HFU alone."""
    by_convention = flops_by_convention(ledger, counts)
    convention = choose_among(by_convention, ledger, asked)
    findings = count_findings(ledger, convention, asked)
    hardware_flops = formula = None
    if convention:
        formula = _formula(ledger, counts, convention)
        recomputed = ledger.recompute_flops(convention, counts)
        if recomputed is not None:
            hardware_flops = (
                by_convention[convention] + recomputed + (apply_rates(repeated, counts) or 0)
            )
        elif ledger.recompute != "unknown":
            findings.append(_NO_HFU)
    return FlopTotals(
        counts=counts,
        by_convention=by_convention,
        convention=convention,
        hardware_flops=hardware_flops,
        share_by_group=_share_by_group(ledger, counts),
        formula=formula,
        findings=tuple(findings),
    )


def flops_by_convention(ledger: Ledger, counts: Counts) -> dict[str, int | float]:
    """The model FLOPs under every convention that `counts` suffice for."""
    by_convention = {name: ledger.flops(name, counts) for name in ledger.conventions()}
    return {name: flops for name, flops in by_convention.items() if flops is not None}


def choose_convention(ledger: Ledger, counts: Counts, asked: str | None) -> str | None:
    """The convention that was asked for, or else the best informed that can be counted."""
    return choose_among(flops_by_convention(ledger, counts), ledger, asked)


def choose_among(possible: Collection[str], ledger: Ledger, asked: str | None) -> str | None:
    """As `choose_convention`, for work that is counted already. `ledger` explains a refusal."""
    if asked is None:
        return next((name for name in CONVENTIONS_BEST_FIRST if name in possible), None)
    if asked in possible:
        return asked
    if asked in ledger.conventions():
        need = "needs the sequence length. Give --seq-len"
    elif ledger.origin in ("config", "shapes", "log", "traced"):
        choices = ", ".join(shown_conventions(possible))
        need = f"has no formula for this model and phase. Choose from {choices}"
    elif asked == "palm":
        need = "needs the model's shape. Give --model, or --params, --layers, --heads, --head-dim"
    elif asked == "6nd":
        need = "needs to know the model. Give --model or --params"
    else:
        need = "needs to know the model. Give --model"
    raise InputError(f"the {asked} convention {need}.")


def shown_conventions(names: Collection[str], chosen: str | None = None) -> list[str]:
    """A framework's older rules, named as in `megatron@2021-04-09`, appear only when chosen.

    So do the rules that serve only to explain a log's own figure.
    """
    hidden = [name for name in names if "@" in name or name in LOG_ONLY_CONVENTIONS]
    return [name for name in names if name not in hidden or name == chosen]


def count_findings(ledger: Ledger, convention: str | None, asked: str | None) -> list[Finding]:
    """What a reader must know about the count."""
    findings = list(ledger.findings)
    if asked is None and convention == "6nd" and "palm" in ledger.conventions():
        findings.append(_NO_SEQ_LEN)
    if ledger.gaps and convention != "given":
        named = "; ".join(ledger.gaps[:_MOST_NAMED_GAPS])
        if len(ledger.gaps) > _MOST_NAMED_GAPS:
            named += "; and more"
        findings.append(
            Code.COUNT_HAS_GAPS.warning(
                message=f"The count is partial. It leaves out: {named}.",
                action="If that work is a large share, count it yourself and use flops= or "
                "--tflops.",
            )
        )
    return findings


def peak_for_ledger(peak: Peak, ledger: Ledger, counts: Counts) -> Peak:
    """The peak, blended if the ledger gives some components a dtype of their own."""
    flops_by_dtype: dict[str, float] = {}
    for term in ledger.terms:
        if term.stage != RECOMPUTE:
            dtype = term.dtype or peak.dtype
            flops = apply_rates([term.rate], counts) or 0
            flops_by_dtype[dtype] = flops_by_dtype.get(dtype, 0) + flops
    if set(flops_by_dtype) <= {peak.dtype} or peak.basis in ("user", "blended"):
        return peak
    if lacking := set(flops_by_dtype).difference(peak.by_dtype):
        raise InputError(
            f"{peak.device_name} has no peak for {min(lacking)}. Correct --component-dtype."
        )
    return replace(blend_peaks(peak, flops_by_dtype, peak.by_dtype), basis="blended")


def per_token(flops: int | float, tokens: int | float) -> int | float:
    """FLOPs for each token, as an integer if only rounding keeps the quotient from being one."""
    quotient = divide(flops, tokens) if isinstance(tokens, int) else flops / tokens
    return round(quotient) if abs(quotient - round(quotient)) < quotient * 1e-14 else quotient


def _share_by_group(ledger: Ledger, counts: Counts) -> dict[str, float]:
    """Each group's share of the exact count, the largest first."""
    groups: dict[str, float] = {}
    for term in ledger.terms:
        if term.stage == RECOMPUTE:
            continue
        flops = apply_rates([term.rate], counts)
        if flops is None:
            return {}
        groups[term.group] = groups.get(term.group, 0) + flops
    ranked = sorted(groups.items(), key=lambda item: -item[1])
    return {group: flops / sum(groups.values()) for group, flops in ranked if flops}


def _formula(ledger: Ledger, counts: Counts, convention: str) -> str | None:
    """How the FLOPs of a token are made up, in words."""
    if convention == "given" or not counts.get(TOKENS):
        return None
    rates = ledger.rates(convention)
    if convention in ("exact", "unmasked"):
        attention_rates = [
            rate_of(term, convention)
            for term in ledger.terms
            if term.group == "attention_core" and term.stage != RECOMPUTE
        ]
    else:
        attention_rates = [rate for rate in rates if not rate.measure.endswith(TOKENS)]
    attention = (apply_rates(attention_rates, counts) or 0) / counts[TOKENS]
    weights = (apply_rates(rates, counts) or 0) / counts[TOKENS] - attention
    text = f"{si(weights, 'FLOP')} for weights"
    if convention in ("6nd", "palm") and ledger.active_params:
        kind = "active parameters" if ledger.sparse else "parameters"
        text = f"{round(weights / ledger.active_params)} × {short(ledger.active_params)} {kind}"
    return f"{text} + {si(attention, 'FLOP')} for attention" if attention else text
