"""A pass's least time: its arithmetic at the peak, or its bytes at the bandwidth."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace

from flopsight.analysis.flop_totals import choose_convention
from flopsight.core.footprint import Bytes, Storage
from flopsight.core.ledger import Ledger
from flopsight.core.measures import TOKENS, Counts, Span, tally
from flopsight.core.peak import Memory
from flopsight.reports.results.inference import Point

MOST_BATCH = 2**20
# A step reads the weights twice and writes their gradients. AdamW then reads the gradient, and
# reads and writes an fp32 weight and two moments. With the gradient, those are held too.
_TRAINING_PASSES, _OPTIMIZER_MOVED, _OPTIMIZER_HELD = 3, 28, 14


@dataclass(frozen=True, kw_only=True)
class Roof:
    """One copy of a model, on `tp` devices. What they tell each other is taken to be free."""

    ledger: Ledger
    storage: Storage
    tp: int
    flops_per_s: float
    memory: Memory
    convention: str | None = None

    @property
    def bytes(self) -> Bytes:
        assert self.ledger.footprint
        return Bytes(self.ledger.footprint, self.storage, self.tp)

    @property
    def _trained(self) -> float:
        ledger = self.ledger
        return (ledger.trainable_params or ledger.params or 0) / self.tp * (ledger.phase == "train")

    def held_weights(self) -> float:
        return self.bytes.weights_held() + _OPTIMIZER_HELD * self._trained

    def counts(self, spans: Mapping[Span, int]) -> Counts:
        return tally({TOKENS, *self.ledger.measures()}, spans, spans)

    def point(self, spans: Mapping[Span, int], times: float = 1) -> Point:
        """Of a batch that holds `spans` so many `times`."""
        ledger, own, counts = self.ledger, self.bytes, self.counts(spans)
        convention = choose_convention(ledger, counts, self.convention)
        flops = (ledger.flops(convention or "", counts) or 0) * times / self.tp
        tokens, train = counts[TOKENS] * times, ledger.phase == "train"
        weights = own.weights_read(tokens) * (_TRAINING_PASSES if train else 1)
        weights += _OPTIMIZER_MOVED * self._trained
        kept = {} if train else spans
        cache = times * sum(
            n * own.cache_moved(s, ledger.phase == "decode") for s, n in kept.items()
        )
        held = self.held_weights() + times * sum(n * own.cache_held(s) for s, n in kept.items())
        compute_s, memory_s = flops / self.flops_per_s, (weights + cache) / self.memory.bytes_per_s
        least_s, size = max(compute_s, memory_s), self.memory.size_bytes
        return Point(
            batch=round(sum(spans.values()) * times),
            context=max(span.new + span.past for span in spans),
            flops=flops,
            bytes=weights + cache,
            weight_bytes=weights,
            cache_bytes=cache,
            intensity=flops / (weights + cache),
            bound="compute" if compute_s >= memory_s else "memory",
            step_time_s=least_s,
            mfu_ceiling=compute_s / least_s,
            tokens_per_s_ceiling=tokens / least_s,
            memory_bytes=held,
            fits=None if size is None else held <= size,
        )

    def compute_bound_batch(self, span: Span) -> int | None:
        """None if the cache grows as fast as the work does."""
        batches = range(1, MOST_BATCH)
        at = bisect_left(batches, True, key=lambda n: self.point({span: n}).bound == "compute")
        return batches[at] if at < len(batches) else None

    def max_batch(self, span: Span) -> int | None:
        each, size = self.bytes.cache_held(span), self.memory.size_bytes
        if size is None or not each or self.ledger.phase == "train":
            return None
        return max(0, int((size - self.held_weights()) // each))

    def at(self, flops_per_s: float | None, bytes_per_s: float | None) -> "Roof":
        memory = replace(self.memory, bytes_per_s=bytes_per_s or self.memory.bytes_per_s)
        return replace(self, flops_per_s=flops_per_s or self.flops_per_s, memory=memory)
