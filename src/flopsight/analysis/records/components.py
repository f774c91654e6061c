"""The work that a meter observed, as a ledger to score, and as the report's components."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from flopsight.analysis.records import pace
from flopsight.analysis.records.ranks import JobAttempt
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import (
    FORWARD,
    RECOMPUTE,
    Ledger,
    Rate,
    Term,
    apply_rates,
    with_given_convention,
)
from flopsight.core.literals import Recompute
from flopsight.core.measures import Counts
from flopsight.core.quantities import percent
from flopsight.core.record import Component, TrainingBasis, merge_intervals
from flopsight.core.work import (
    CountAudit,
    WorkByComponent,
    WorkTotals,
    name_of,
    role_of,
    total_work,
)
from flopsight.counting.flop_totals import MOST_UNCERTAINTY
from flopsight.reports.results.training import ComponentShare, CountCheck

_LEAST_STATED_UNCERTAINTY = 1e-4


@dataclass(frozen=True, kw_only=True)
class WorkLedger:
    """A ledger and counts that price all of some work. `repeated` is in HFU alone.

    The true model FLOPs lie within `margin_flops` of the count, and with gaps may be any higher.
    """

    ledger: Ledger
    counts: Counts
    repeated: tuple[Rate, ...] = ()
    margin_flops: float = 0
    has_gaps: bool = False

    def bounds(self, flops: float) -> tuple[float, float | None] | None:
        """The least and the most that the work can be, in units of `flops`. None if sure."""
        margin = self.margin_flops / flops if flops else 0
        if not self.has_gaps and margin < _LEAST_STATED_UNCERTAINTY:
            return None
        return max(0.0, 1 - margin), None if self.has_gaps else 1 + margin


def counted_work(
    basis: TrainingBasis,
    counts: Counts,
    work: WorkByComponent,
    components: Sequence[Component] = (),
) -> WorkLedger:
    """One ledger for all of a record's work.

    The trained model is counted by its observed work or by its ledger, as the basis says. Frozen
    models, generation and the optimizer are always counted as they were observed.
    """
    ledger = with_given_convention(basis.ledger)
    if not basis.observed:
        components = [component for component in components if component.role != "trained"]
    parts = [part for key, part in work.items() if basis.observed or role_of(key) != "trained"]
    optimizer_flops = sum(part.optimizer_flops for part in work.values())
    if not basis.observed and not ((parts or optimizer_flops) and ledger.terms):
        return WorkLedger(ledger=ledger, counts=counts, repeated=basis.repeated)

    observed = total_work(parts)
    terms, amounts = _as_terms(observed)
    amounts["observed.repeated"] = observed.repeated_flops + optimizer_flops
    component_gaps = (gap for component in components for gap in component.ledger.gaps)
    ledger = replace(ledger, gaps=tuple(dict.fromkeys((*ledger.gaps, *component_gaps))))
    if not basis.observed:
        ledger = replace(ledger, terms=(*ledger.terms, *terms))
    elif observed.model_flops:
        ledger = replace(ledger, terms=tuple(terms), recompute=_recompute_kind(observed))
        if any(each.role == "trained" and each.ledger.origin != "config" for each in components):
            ledger = replace(ledger, origin="traced")
    else:
        # No work was seen, so there is no MFU. A rule of thumb must not stand in for it.
        ledger = replace(ledger, origin="given", terms=(), formulas={})
    return WorkLedger(
        ledger=ledger,
        counts={**counts, **amounts},
        repeated=(*basis.repeated, Rate("observed.repeated", 1)),
        margin_flops=observed.margin_flops,
        has_gaps=observed.calls_with_gaps > 0,
    )


def _as_terms(work: WorkTotals) -> tuple[list[Term], dict[str, int | float]]:
    """Observed FLOPs as ledger terms and their counts: each is a measure, at one FLOP a unit."""
    terms, amounts = [], {}
    for group, flops in work.flops.items():
        rate = Rate(f"observed.{group}", 1)
        amounts[rate.measure] = flops
        unmasked = None
        if group == "attention_core":
            unmasked = Rate("observed.unmasked_attention", 1)
            amounts[unmasked.measure] = flops + work.masked_flops
        terms.append(
            Term(component=group, group=group, stage=FORWARD, rate=rate, unmasked=unmasked)
        )
    if work.recompute_flops:
        amounts["observed.recompute"] = work.recompute_flops
        rate = Rate("observed.recompute", 1)
        terms.append(Term(component="recompute", group="other", stage=RECOMPUTE, rate=rate))
    return terms, amounts


def _recompute_kind(work: WorkTotals) -> Recompute:
    if not work.recompute_flops:
        return "none"
    # Attention's forward pass is a third of its whole.
    attention_flops = work.flops.get("attention_core", 0) / 3
    return "selective" if work.recompute_flops <= 1.01 * attention_flops else "full"


def seconds_without_warm_up(attempt: JobAttempt) -> tuple[dict[str, float], float]:
    """The lead's time in each timed component, and in its steps less their waits for data.

    The first steps count at the steady pace. What they took beyond it is the waterfall's warm-up.
    """
    whole, kinds = attempt.lead.whole, attempt.lead_intervals
    warm_up, steady = merge_intervals(kinds.warm_up), merge_intervals(kinds.steady)
    seconds = {key: part.seconds for key, part in whole.work.items()}
    steps_s = whole.step_s - whole.data_s
    if not steady.steps:
        return seconds, steps_s
    for key, early in warm_up.work.items():
        usual = steady.work.get(key)
        if usual and usual.model_flops:
            at_steady_pace_s = early.model_flops * usual.seconds / usual.model_flops
            seconds[key] -= max(0.0, early.seconds - at_steady_pace_s)
    return seconds, steps_s - pace.excess_s(warm_up, steady)


def component_shares(
    basis: TrainingBasis,
    counts: Counts,
    work: WorkByComponent,
    seconds: Mapping[str, float],
    steps_s: float,
) -> tuple[ComponentShare, ...]:
    """Each component's FLOPs and time, the trained models first.

    `seconds` are those of the frozen models and of generation. The trained models have the rest.
    """
    flops = {key: part.model_flops for key, part in work.items()}
    if not basis.observed and basis.ledger:
        flops = {key: amount for key, amount in flops.items() if role_of(key) != "trained"}
        exact = apply_rates(basis.ledger.rates("exact"), counts) if basis.ledger.terms else None
        if exact:
            flops = {f"trained:{basis.ledger.name or 'model'}": exact, **flops}
    trained_flops = sum(amount for key, amount in flops.items() if role_of(key) == "trained")
    trained_s = max(0.0, steps_s - sum(seconds.values()))
    shares = []
    for key, amount in sorted(flops.items(), key=lambda item: -item[1]):
        time_s = seconds.get(key, 0.0)
        if role_of(key) == "trained":
            time_s = trained_s * (amount / trained_flops if trained_flops else 1)
        shares.append(
            ComponentShare(
                name=name_of(key), role=role_of(key), model_flops=round(amount), seconds=time_s
            )
        )
    return tuple(sorted(shares, key=lambda share: share.role != "trained"))


def count_check(audit: CountAudit | None) -> CountCheck | None:
    if audit is None:
        return None
    return CountCheck(steps=audit.steps, error=audit.error_flops / (audit.flops or 1))


def estimate_finding(margin: float, check: CountCheck | None, basis: TrainingBasis) -> Finding:
    """The finding for work that is only known to within `margin`, a fraction."""
    is_withheld = margin > MOST_UNCERTAINTY
    if basis.framework == "jax":
        return Code.COUNT_ESTIMATED.finding(
            severity="warning" if is_withheld else "info",
            message=f"The work is known to within {percent(margin)}, since an attention mask or a "
            "branch depends on the batch's values.",
            action="If the mask is causal and the sequences have no padding, the range's upper end "
            "is right.",
        )
    observed = f" from {check.steps:,} observed steps" if check else ""
    return Code.COUNT_ESTIMATED.finding(
        severity="warning" if is_withheld else "info",
        message=f"The work is estimated{observed}, to within {percent(margin)}. Either it varies "
        "in a way that the calls' inputs do not predict, as with random depth, or some calls "
        "differed from all those that were observed.",
        action="A longer run narrows the range. With a Meter, flops= gives an exact count.",
    )
