"""The itemised cost of a model, as rates that apply to any batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from flopsight.core.finding import Finding
from flopsight.core.footprint import Footprint
from flopsight.core.measures import FLOPS, Counts

FORWARD = "forward"
INPUT_GRAD = "input_grad"
WEIGHT_GRAD = "weight_grad"
RECOMPUTE = "recompute"
PASSES = (FORWARD, INPUT_GRAD, WEIGHT_GRAD, RECOMPUTE)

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
    The `footprint`, which gives bytes, is there where inference asks for it.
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
    footprint: Footprint | None = None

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


def priced(ledger: Ledger | None) -> Ledger:
    """With the convention `given`, for steps that state their own FLOPs."""
    ledger = ledger or Ledger(origin="given")
    return replace(ledger, formulas={"given": (Rate(FLOPS, 1),), **ledger.formulas})


def joined(parts: Sequence[Ledger]) -> Ledger:
    """The parts of one model as the whole, by the conventions that they all have."""

    def added(name: str) -> int | None:
        sizes = [getattr(part, name) for part in parts]
        return None if None in sizes else sum(sizes)

    itemised = all("exact" in part.conventions() for part in parts)
    return replace(
        parts[0],
        origin=parts[0].origin if itemised else "params",
        params=added("params"),
        active_params=added("active_params"),
        trainable_params=added("trainable_params"),
        recompute=next((part.recompute for part in parts if part.recompute != "none"), "none"),
        terms=tuple(term for part in parts for term in part.terms if itemised),
        formulas={
            name: tuple(rate for part in parts for rate in part.formulas[name])
            for name in parts[0].formulas
            if all(name in part.formulas for part in parts)
        },
        gaps=tuple(dict.fromkeys(gap for part in parts for gap in part.gaps)),
        findings=tuple(dict.fromkeys(finding for part in parts for finding in part.findings)),
    )


def rate_of(term: Term, convention: str) -> Rate:
    return term.unmasked if convention == "unmasked" and term.unmasked else term.rate
