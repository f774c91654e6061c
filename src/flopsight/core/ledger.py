"""The itemised cost of a model, as rates that apply to any batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from flopsight.core.finding import Finding
from flopsight.core.footprint import Footprint
from flopsight.core.literals import Origin, Phase, Recompute, Stage
from flopsight.core.measures import FLOPS, Counts
from flopsight.core.shape import TransformerShape

FORWARD: Stage = "forward"
INPUT_GRAD: Stage = "input_grad"
WEIGHT_GRAD: Stage = "weight_grad"
RECOMPUTE: Stage = "recompute"
PASSES = (FORWARD, INPUT_GRAD, WEIGHT_GRAD, RECOMPUTE)

# Conventions from the best informed to the least. `given` is the caller's own count.
CONVENTIONS_BEST_FIRST = ("given", "exact", "palm", "6nd")
# The conventions that a report lists first. All others are frameworks' own rules.
MAIN_CONVENTIONS = ("given", "exact", "unmasked", "6nd", "palm")
# Frameworks' rules that a report does not list, unless they are chosen or explain a log.
LOG_ONLY_CONVENTIONS = ("gpt-neox", "gpt-neox-2023", "llm.c", "megatron-deepspeed", "nanochat")


@dataclass(frozen=True)
class Rate:
    """A cost of `flops` for every `per` units of a measure."""

    measure: str
    flops: int
    per: int = 1


def apply_rates(rates: Iterable[Rate], counts: Counts) -> int | float | None:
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
    """The cost of one pass, the `stage`, of one component.

    `unmasked` is its rate if attention scores every pair, where that differs.
    """

    component: str
    group: str
    stage: Stage
    rate: Rate
    unmasked: Rate | None = None
    dtype: str | None = None


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """A model's FLOPs under one kind of workload.

    `terms` itemise `exact`, `unmasked` and recompute; `formulas` hold the other conventions.
    `origin` is config, shapes, traced, params or given. `gaps` name what is not in the count.
    The `footprint`, which gives bytes, is set only for inference. The `shape` is that of a
    transformer in training whose layers are known.
    """

    name: str | None = None
    origin: Origin
    phase: Phase = "train"
    params: int | None = None
    active_params: int | None = None
    trainable_params: int | None = None
    recompute: Recompute = "none"
    terms: tuple[Term, ...] = ()
    formulas: Mapping[str, tuple[Rate, ...]] = field(default_factory=dict)
    gaps: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    footprint: Footprint | None = None
    shape: TransformerShape | None = None

    def conventions(self) -> list[str]:
        if self.terms or self.origin == "traced":
            return ["exact", "unmasked", *self.formulas]
        return list(self.formulas)

    def rates(self, convention: str) -> list[Rate]:
        if convention in self.formulas:
            return list(self.formulas[convention])
        return [rate_of(term, convention) for term in self.terms if term.stage != RECOMPUTE]

    def flops(self, convention: str, counts: Counts) -> int | float | None:
        """Model FLOPs, or None where the convention needs more than is known."""
        if convention not in self.conventions():
            return None
        return apply_rates(self.rates(convention), counts)

    def recompute_flops(self, convention: str, counts: Counts) -> int | float | None:
        """The work done a second time, counted as `convention` counts the first."""
        if self.recompute == "none":
            return 0
        if self.recompute == "unknown":
            return None
        itemised = "exact" if convention == "exact" else "unmasked"
        rates = (rate_of(term, itemised) for term in self.terms if term.stage == RECOMPUTE)
        itemised_flops = apply_rates(rates, counts) if self.terms else None
        if self.terms and convention == itemised:
            return itemised_flops
        model_flops = self.flops(convention, counts)
        if model_flops is None:
            return None
        if itemised_flops is not None and self.recompute != "selective":
            # The same share of this convention's count as it is of the itemised one.
            return model_flops * itemised_flops / (self.flops(itemised, counts) or 1)
        # A rule of thumb takes the forward pass as a third of the whole. Selective recompute
        # repeats attention alone, which `6nd` does not count.
        if self.recompute == "full":
            return model_flops / 3
        attention = [rate for rate in self.rates(convention) if "pairs." in rate.measure]
        if attention:
            return (apply_rates(attention, counts) or 0) / 3
        return itemised_flops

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


def with_given_convention(ledger: Ledger | None) -> Ledger:
    """The ledger with the convention `given` added, for steps that state their own FLOPs."""
    ledger = ledger or Ledger(origin="given")
    return replace(ledger, formulas={"given": (Rate(FLOPS, 1),), **ledger.formulas})


def join_ledgers(parts: Sequence[Ledger]) -> Ledger:
    """One ledger from those of a model's parts, with the conventions that they all have."""

    def sum_if_known(sizes: Sequence[int | None]) -> int | None:
        return None if None in sizes else sum(filter(None, sizes))

    is_itemised = all("exact" in part.conventions() for part in parts)
    return replace(
        parts[0],
        origin=parts[0].origin if is_itemised else "params",
        params=sum_if_known([part.params for part in parts]),
        active_params=sum_if_known([part.active_params for part in parts]),
        trainable_params=sum_if_known([part.trainable_params for part in parts]),
        recompute=next((part.recompute for part in parts if part.recompute != "none"), "none"),
        terms=tuple(term for part in parts for term in part.terms) if is_itemised else (),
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
