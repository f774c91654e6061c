"""The itemised cost of a model, as rates that apply to any batch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from flopsight.core.finding import Finding
from flopsight.core.measures import Counts

FORWARD = "forward"
INPUT_GRAD = "input_grad"
WEIGHT_GRAD = "weight_grad"
RECOMPUTE = "recompute"
PASSES = (FORWARD, INPUT_GRAD, WEIGHT_GRAD, RECOMPUTE)

# The finding of a count that is exact for the traced size alone.
ONE_SIZE = "counted-at-one-size"

# Conventions from the best informed to the least. `given` is the caller's own count.
DEFAULT_ORDER = ("given", "exact", "palm", "6nd")
SHOWN = ("given", "exact", "unmasked", "6nd", "palm")


@dataclass(frozen=True)
class Rate:
    """`flops` for every `per` units of a measure."""

    measure: str
    flops: int
    per: int = 1


def total(rates: Iterable[Rate], counts: Counts) -> int | float | None:
    """The FLOPs of `counts`, or None if they lack a measure that a rate needs."""
    flops: int | float = 0
    for rate in rates:
        if rate.measure not in counts:
            return None
        work = rate.flops * counts[rate.measure]
        flops += work // rate.per if isinstance(work, int) else work / rate.per
    return flops


@dataclass(frozen=True, kw_only=True)
class Term:
    """One pass of one component. `unmasked` is its rate with every pair, where that differs."""

    component: str
    group: str
    stage: str
    rate: Rate
    unmasked: Rate | None = None
    dtype: str | None = None


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """A model's FLOPs under one kind of workload.

    `terms` itemise `exact`, `unmasked` and recompute; `formulas` hold the other conventions.
    `origin` is config, shapes, traced, params or given. `gaps` name what is not in the count.
    """

    name: str | None = None
    origin: str
    phase: str = "train"
    params: int | None = None
    active_params: int | None = None
    trainable_params: int | None = None
    recompute: str = "none"
    terms: tuple[Term, ...] = ()
    formulas: Mapping[str, tuple[Rate, ...]] = field(default_factory=dict)
    gaps: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()

    def conventions(self) -> list[str]:
        itemised = self.terms or self.origin == "traced"
        return [*(("exact", "unmasked") if itemised else ()), *self.formulas]

    def rates(self, convention: str) -> list[Rate]:
        if convention in self.formulas:
            return list(self.formulas[convention])
        return [rate_of(term, convention) for term in self.terms if term.stage != RECOMPUTE]

    def flops(self, convention: str, counts: Counts) -> int | float | None:
        """Model FLOPs, or None where the convention needs more than is known."""
        return total(self.rates(convention), counts) if convention in self.conventions() else None

    def recompute_flops(self, convention: str, counts: Counts) -> int | float | None:
        """The work done a second time, counted as `convention` counts the first."""
        if self.recompute == "none":
            return 0
        itemised = convention if convention in ("exact", "unmasked") else "unmasked"
        again = total((rate_of(t, itemised) for t in self.terms if t.stage == RECOMPUTE), counts)
        if self.terms and convention == itemised:
            return again
        own = self.flops(convention, counts)
        if own is None:
            return None
        if self.terms and again is not None and self.recompute != "selective":
            return own * again / (self.flops(itemised, counts) or 1)
        # A rule of thumb takes the forward pass as a third of the whole. Selective recompute
        # repeats attention alone, which `6nd` does not count.
        if self.recompute == "full":
            return own / 3
        attention = [rate for rate in self.rates(convention) if "pairs." in rate.measure]
        if attention:
            return (total(attention, counts) or 0) / 3
        return again if self.terms else None

    def without_recompute(self) -> "Ledger":
        terms = tuple(term for term in self.terms if term.stage != RECOMPUTE)
        return replace(self, recompute="none", terms=terms)

    def measures(self) -> set[str]:
        """Every measure that some convention needs."""
        rates = (rate for name in self.conventions() for rate in self.rates(name))
        return {rate.measure for rate in rates}

    @property
    def sparse(self) -> bool:
        """Whether a token visits only some of the weights."""
        return bool(self.active_params and self.active_params < (self.params or float("inf")))


def rate_of(term: Term, convention: str) -> Rate:
    return term.unmasked if convention == "unmasked" and term.unmasked else term.rate
