"""The work that a meter observed, as a ledger to score, and as the report's components."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from flopsight.analysis.flop_totals import MOST_UNCERTAINTY
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import FORWARD, RECOMPUTE, Ledger, Rate, Term, priced, total
from flopsight.core.measures import Counts
from flopsight.core.quantities import percent
from flopsight.core.record import Basis, Component
from flopsight.core.work import Audit, ComponentWork, Work, name_of, role_of, total_work
from flopsight.reports.results.training import ComponentShare, CountCheck

_LEAST_STATED_UNCERTAINTY = 1e-4


@dataclass(frozen=True, kw_only=True)
class CountedWork:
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
    basis: Basis, counts: Counts, work: ComponentWork, components: Sequence[Component] = ()
) -> CountedWork:
    """The trained model is priced by its observed work or by its ledger, as the basis says."""
    ledger = priced(basis.ledger)
    used = [part for key, part in work.items() if basis.observed or role_of(key) != "trained"]
    optimizer_flops = sum(part.optimizer_flops for part in work.values())
    if not basis.observed and not ((used or optimizer_flops) and ledger.terms):
        return CountedWork(ledger=ledger, counts=counts, repeated=basis.repeated)

    observed = total_work(used)
    terms, amounts = _as_terms(observed)
    amounts["observed.repeated"] = observed.repeated_flops + optimizer_flops
    counted = [each for each in components if basis.observed or each.role != "trained"]
    gaps = dict.fromkeys((*ledger.gaps, *(gap for each in counted for gap in each.ledger.gaps)))
    if not basis.observed:
        ledger = replace(ledger, terms=(*ledger.terms, *terms), gaps=tuple(gaps))
    elif observed.model_flops:
        by_config = all(
            each.ledger.origin == "config" for each in counted if each.role == "trained"
        )
        ledger = replace(
            ledger,
            origin=ledger.origin if by_config else "traced",
            terms=tuple(terms),
            recompute=_recompute(observed),
            gaps=tuple(gaps),
        )
    else:
        # A count of nothing is no count, and a rule of thumb is no stand-in for it.
        ledger = replace(ledger, origin="given", terms=(), formulas={}, gaps=tuple(gaps))
    return CountedWork(
        ledger=ledger,
        counts={**counts, **amounts},
        repeated=(*basis.repeated, Rate("observed.repeated", 1)),
        margin_flops=observed.margin_flops,
        has_gaps=observed.calls_with_gaps > 0,
    )


def _as_terms(work: Work) -> tuple[list[Term], dict[str, int | float]]:
    """Each amount becomes a measure of its own, at one FLOP a unit."""
    terms, amounts = [], {}
    for group, flops in work.flops.items():
        measure, unmasked = f"observed.{group}", None
        amounts[measure] = flops
        if group == "attention_core":
            unmasked = Rate("observed.unmasked_attention", 1)
            amounts[unmasked.measure] = flops + work.masked_flops
        rate = Rate(measure, 1)
        terms.append(
            Term(component=group, group=group, stage=FORWARD, rate=rate, unmasked=unmasked)
        )
    if work.recompute_flops:
        amounts["observed.recompute"] = work.recompute_flops
        rate = Rate("observed.recompute", 1)
        terms.append(Term(component="recompute", group="other", stage=RECOMPUTE, rate=rate))
    return terms, amounts


def _recompute(work: Work) -> str:
    if not work.recompute_flops:
        return "none"
    # Attention's forward pass is a third of its whole.
    attention_flops = work.flops.get("attention_core", 0) / 3
    return "selective" if work.recompute_flops <= 1.01 * attention_flops else "full"


def component_shares(
    basis: Basis, counts: Counts, work: ComponentWork, seconds: Mapping[str, float], steps_s: float
) -> tuple[ComponentShare, ...]:
    """`seconds` are those of the frozen models and of generation. The trained have the rest."""
    flops = {key: part.model_flops for key, part in work.items()}
    if not basis.observed and basis.ledger:
        flops = {key: amount for key, amount in flops.items() if role_of(key) != "trained"}
        own = total(basis.ledger.rates("exact"), counts) if basis.ledger.terms else None
        if own:
            flops = {f"trained:{basis.ledger.name or 'model'}": own, **flops}
    trained_flops = sum(amount for key, amount in flops.items() if role_of(key) == "trained")
    trained_s = max(0.0, steps_s - sum(seconds.values()))
    shares = []
    for key, amount in sorted(flops.items(), key=lambda item: -item[1]):
        own_s = seconds.get(key, 0.0)
        if role_of(key) == "trained":
            own_s = trained_s * (amount / trained_flops if trained_flops else 1)
        shares.append(
            ComponentShare(
                name=name_of(key), role=role_of(key), model_flops=round(amount), seconds=own_s
            )
        )
    return tuple(sorted(shares, key=lambda share: share.role != "trained"))


def count_check(audit: Audit | None) -> CountCheck | None:
    if audit is None:
        return None
    return CountCheck(steps=audit.steps, error=audit.error_flops / (audit.flops or 1))


def estimate_finding(margin: float, check: CountCheck | None) -> Finding:
    is_withheld = margin > MOST_UNCERTAINTY
    observed = f" from {check.steps:,} observed steps" if check else ""
    return Code.COUNT_ESTIMATED.finding(
        severity="warning" if is_withheld else "info",
        message=f"The work is estimated{observed}, to within {percent(margin)}. Either it varies "
        "in a way that the calls' inputs do not predict, as with random depth, or some calls were "
        "unlike any that was observed.",
        action="A longer run narrows the range. For an exact count, give flops= to Meter.step.",
    )
