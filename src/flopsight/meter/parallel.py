"""The whole model's ledger, from the part of it that one rank holds."""

import math
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.ledger import RECOMPUTE, Ledger, Rate
from flopsight.core.measures import ELEMENTS, SEQUENCES, Span
from flopsight.core.run import Basis, RankLog, check_layout
from flopsight.core.workload import Workload
from flopsight.meter import parts
from flopsight.meter.batches import Batch
from flopsight.meter.options import Options
from flopsight.pytorch.source import Source

_KINDS = ("tp", "pp", "cp", "ep")
_CHECKED_TOKENS = 4096
_SHORT = 64
_SCALED = Finding(
    code="shard-scaled",
    severity="warning",
    message="Each rank holds a slice of the model as plain weights, so the count is one slice's "
    "times their number. A layer that every rank holds whole is counted once for each.",
    action="Give --model, or give the meter the model's config, for an exact count.",
)


class Share:
    """This rank's place in the job. `stage` is its pipeline stage, and None without a pipeline."""

    def __init__(self, module: Any, options: Options, log: RankLog) -> None:
        self.degrees = dict.fromkeys(_KINDS, 1)
        self.stage: int | None = None
        self.findings: list[Finding] = []
        self._split: set[str] = set()
        self.flat = False
        given = {kind: n for kind in _KINDS if (n := getattr(options, kind))}
        if log.world_size > 1 and "torch" in sys.modules:
            from flopsight.pytorch.layout import find

            found = find(module)
            self.degrees |= found.degrees
            self.stage, self._split, self.flat = found.stage, found.split, found.flat
            self.findings += [_unknown(found.unknown)] * bool(found.unknown and not given)
        self.degrees |= given
        try:
            check_layout(log.world_size, *(self.degrees[kind] for kind in _KINDS[:3]))
        except InputError as error:
            self.degrees = dict.fromkeys(_KINDS, 1)
            self.findings.append(_unread(error))
        pp = self.degrees["pp"]
        if pp == 1:
            self.stage = None
        elif self.stage is None:
            self.stage = log.rank * pp // log.world_size

    def whole(
        self,
        basis: Basis,
        source: Source,
        read: Batch | None,
        recompute: str,
        count: Callable[[], Ledger],
    ) -> Ledger:
        """`count` gives the ledger of the module as held. `basis` learns what is left to join."""
        tp, module = self.degrees["tp"], source.module
        if module is None:
            return count()
        by_hand = (tp > 1 or self.degrees["ep"] > 1) and not self._split
        if source.model and (self.flat or by_hand):
            return _from_config(source, recompute)
        if self.flat:
            raise InputError("its weights are flattened into shards, which hides their shapes.")
        try:
            ledger = count()
        except InputError:
            if self.stage is None or source.model is None:
                raise
            return _from_config(source, recompute)
        if self.stage is not None and ledger.origin != "config":
            basis.stage = self.stage
            ledger = _by_sequence(ledger, read) if self.stage and read else ledger
        if tp > 1 and not by_hand:
            with suppress(InputError):
                basis.repeated = self._repeated(source, ledger)
        return self.unsliced(ledger)

    def unsliced(self, ledger: Ledger) -> Ledger:
        """Weights that were sliced by hand have kept nothing of their whole shape."""
        tp = self.degrees["tp"]
        return _scaled(ledger, tp) if tp > 1 and not self._split else ledger

    def _repeated(self, source: Source, ledger: Ledger) -> tuple[Rate, ...]:
        """Every rank of a tensor-parallel group computes the layers that are not split."""
        from flopsight.pytorch.tracer.doubts import general

        if ledger.origin != "traced":
            ledger = source.traced(Workload(spans={Span(_SHORT): 1}))
        split = [general(name) + "." for name in self._split]
        rates = []
        for term in ledger.terms:
            owner = term.component.partition(" (")[0].removesuffix("core").removesuffix("scan")
            owner = owner.rstrip(".") + "." * bool(owner)
            wanted = term.stage != RECOMPUTE or ledger.recompute != "none"
            if wanted and not any(name.startswith(owner) for name in split):
                rates.append(replace(term.rate, flops=term.rate.flops * (self.degrees["tp"] - 1)))
        return tuple(rates)


def _from_config(source: Source, recompute: str) -> Ledger:
    ledger = source.ledger(Workload(recompute=recompute), partial=True)
    if source.module is None or all(w.requires_grad for w in source.module.parameters()):
        return ledger
    return replace(ledger, gaps=(*ledger.gaps, "what frozen weights and adapters change"))


def _by_sequence(ledger: Ledger, read: Batch) -> Ledger:
    """A later stage's input has other elements than the first one's, and the same samples."""
    size = math.prod(read.shape)
    return ledger.with_rates(
        lambda rate: (
            Rate(SEQUENCES, rate.flops * size, rate.per) if rate.measure == ELEMENTS else rate
        )
    )


def _scaled(ledger: Ledger, slices: int) -> Ledger:
    sizes: dict[str, Any] = {
        name: n * slices
        for name in ("params", "active_params", "trainable_params")
        if (n := getattr(ledger, name))
    }
    ledger = ledger.with_rates(lambda rate: replace(rate, flops=rate.flops * slices))
    return replace(ledger, findings=(*ledger.findings, _SCALED), **sizes)


def batch_id(named: parts.Parts) -> int | None:
    main = parts.main_input(named)
    if not parts.is_tensor(main) or hasattr(main, "_local_tensor") or main.requires_grad:
        return None
    return zlib.crc32(str(main.flatten()[:_CHECKED_TOKENS].tolist()).encode())


def _unknown(dimensions: set[str]) -> Finding:
    return Finding(
        code="layout-unknown",
        severity="warning",
        message=f"The device mesh has the dimension {', '.join(sorted(dimensions))}, whose kind "
        "is not known. Its ranks are counted as having data of their own.",
        action="If they share their batches, give --tp, --pp or --cp, or the same to the meter.",
    )


def _unread(error: InputError) -> Finding:
    return Finding(
        code="layout-unread",
        severity="warning",
        message=f"Every rank is counted as having data of its own: {error}",
        action="Correct --tp, --pp and --cp. `flopsight report` takes the first two.",
    )
