"""The work of one interval, gathered cheaply and turned into measures when it closes."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from flopsight.core import measures
from flopsight.core.measures import CAUSAL, ELEMENTS, FLOPS, FULL, PADDED, SEQUENCES, TOKENS, Span
from flopsight.core.work import Audit, Work
from flopsight.meter import clock
from flopsight.meter.batches import Batch
from flopsight.meter.parts import is_tensor

if TYPE_CHECKING:
    from flopsight.pytorch.lengths import Transfer

# Always stored, so that a record can be scored later for a model that the meter did not know.
_USUAL = (TOKENS, SEQUENCES, CAUSAL, FULL, PADDED + TOKENS, PADDED + FULL)
_MOST_HELD_BATCHES = 64
_MOST_HELD_ELEMENTS = 2**20


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How batches become measures. Under context parallelism a rank sees 1/`cp` of a sequence.

    A `priced` run is counted by the FLOPs that its steps give. `usual_len` is the first batch's.
    """

    measures: frozenset[str] = frozenset()
    seq_len: int | None = None
    has_decoder: bool = False
    patch: tuple[int, int] | None = None
    cp: int = 1
    priced: bool = False
    usual_len: int = 0


class Tally:
    """`tokens` came with no batch. There is one of `calls` for each micro-batch."""

    def __init__(self) -> None:
        self.tokens = 0
        self.flops: int | float = 0
        self.calls = 0
        self._sequences: Counter[tuple[int, int, int]] = Counter()
        self._rows: Counter[tuple[int, int]] = Counter()
        self._samples: Counter[tuple[int, ...]] = Counter()
        self._stated: Counter[int] = Counter()
        self._held: list[tuple[Batch | None, Any]] = []
        self._held_elements = 0
        self._in_flight: list[tuple[list[tuple[Batch | None, Any]], Transfer]] = []

    def add(self, batch: Batch | None, tokens: Any, flops: int | float | None) -> None:
        self.calls += 1
        self.flops += flops or 0
        if batch is None and tokens is None:
            return
        self._held.append((batch, tokens))
        if batch and type(batch.lengths) is not list and is_tensor(batch.lengths):
            self._held_elements += batch.lengths.numel()
        if len(self._held) >= _MOST_HELD_BATCHES or self._held_elements >= _MOST_HELD_ELEMENTS:
            self.send()
            self.arrived(wait=False)

    @staticmethod
    def _parts(batch: Batch | None, tokens: Any) -> tuple[Any, Any, Any]:
        return (batch.lengths, batch.targets, tokens) if batch else (None, None, tokens)

    def send(self) -> None:
        """Take in what is held, or if some of it is on a device, start to copy that."""
        items, self._held, self._held_elements = self._held, [], 0
        if remote := [part for item in items for part in self._parts(*item) if is_tensor(part)]:
            from flopsight.pytorch.lengths import Transfer

            self._in_flight.append((items, Transfer(remote)))
        else:
            for item in items:
                self._fold(*item)

    def arrived(self, wait: bool) -> bool:
        """Take in the copies that have ended. Returns whether that is all of them."""
        while self._in_flight:
            items, transfer = self._in_flight[0]
            if not transfer.has_arrived(wait):
                return False
            copies = iter(transfer.tensors())
            for batch, tokens in items:
                lengths, targets, tokens = (
                    next(copies) if is_tensor(part) else part for part in self._parts(batch, tokens)
                )
                self._fold(batch and batch._replace(lengths=lengths, targets=targets), tokens)
            del self._in_flight[0]
        return True

    def _fold(self, batch: Batch | None, tokens: Any) -> None:
        if tokens is not None:
            if batch and batch.width:
                self._stated[batch.width] += int(tokens)
                return
            self.tokens += int(tokens)
        if batch is None:
            return
        if batch.width is None:
            self._samples[batch.shape] += batch.rows
            return
        width, paired = batch.width, bool(batch.target_width)
        self._rows[width, batch.target_width] += batch.rows
        if batch.lengths is None and batch.targets is None:
            self._sequences[width, batch.target_width, width] += batch.rows
            return
        lengths = _listed(batch.lengths, paired) if batch.lengths is not None else None
        lengths = [width] * batch.rows if lengths is None else lengths
        targets = [batch.target_width] * len(lengths)
        if batch.targets is not None:
            targets = _listed(batch.targets, paired)
        self._sequences.update(
            (length, target, width)
            for length, target in zip(lengths, targets, strict=True)
            if length
        )

    def counts(self, recipe: Recipe) -> dict[str, int | float]:
        """A measure is left out unless it is known for all of the work."""
        wanted = {*_USUAL, *recipe.measures}

        def shards(width: int) -> int:
            return 1 if width == recipe.seq_len else recipe.cp

        spans: Counter[Span] = Counter()
        rows: Counter[Span] = Counter()
        for (length, target, width), n in self._sequences.items():
            spans[Span(length * shards(width), 0, target)] += n
        for (width, target), n in self._rows.items():
            rows[Span(width * shards(width), 0, target)] += n

        parts: list[measures.Counts] = []
        if self._samples and recipe.patch:
            for shape, n in self._samples.items():
                patches = (shape[-2] // recipe.patch[0]) * (shape[-1] // recipe.patch[1])
                spans[Span(patches + 1)] += n
                rows[Span(patches + 1)] += n
        elif self._samples:
            elements = sum(math.prod(shape) * n for shape, n in self._samples.items())
            stated = {TOKENS: self.tokens} if self.tokens else {}
            parts.append({SEQUENCES: self._samples.total(), ELEMENTS: elements, **stated})
        if rows:
            parts.append(measures.tally(wanted, spans, rows))
        loose = [(n * shards(width), width * shards(width)) for width, n in self._stated.items()]
        if self.tokens and not self._samples:
            loose.append((self.tokens * recipe.cp, recipe.seq_len or recipe.usual_len * recipe.cp))
        for tokens, length in loose:
            span = Span(length, 0, length * recipe.has_decoder) if length else None
            parts.append(measures.uniform(wanted, tokens, span))

        shared = set(parts[0]).intersection(*parts) if parts else set()
        counts = {name: sum(part[name] for part in parts) for name in sorted(shared)}
        return counts | ({FLOPS: self.flops} if recipe.priced and self.calls else {})


@dataclass(kw_only=True)
class WorkTally:
    """The FLOPs of one interval by component, which are whole once no step is unpriced.

    `timed` are the calls of frozen models and of generation: the component, the start and the end.
    """

    unpriced_steps: int = 0
    observed_steps: int = 0
    audited_flops: float = 0
    audit_error_flops: float = 0
    timed: list[tuple[str, float, float]] = field(default_factory=list)
    _work: dict[str, Work] = field(default_factory=dict)

    def of(self, component: str) -> Work:
        if component not in self._work:
            self._work[component] = Work()
        return self._work[component]

    def work(self) -> dict[str, Work]:
        """Every mark in `timed` must have been reached."""
        for component, start, end in self.timed:
            self.of(component).seconds += clock.between(start, end)
        return {
            component: Work(
                flops={group: round(flops) for group, flops in work.flops.items()},
                masked_flops=round(work.masked_flops),
                recompute_flops=round(work.recompute_flops),
                repeated_flops=round(work.repeated_flops),
                optimizer_flops=round(work.optimizer_flops),
                margin_flops=round(work.margin_flops),
                calls_with_gaps=work.calls_with_gaps,
                seconds=round(work.seconds, 9),
            )
            for component, work in self._work.items()
        }

    def audit(self) -> Audit | None:
        if not self.observed_steps:
            return None
        return Audit(
            steps=self.observed_steps,
            flops=round(self.audited_flops),
            error_flops=round(self.audit_error_flops),
        )


def _listed(lengths: Any, by_row: bool) -> list[int]:
    if is_tensor(lengths):
        from flopsight.pytorch.lengths import on_host

        return on_host(lengths, by_row)
    return list(lengths)
