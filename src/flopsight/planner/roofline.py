"""The roofline: a pass takes at least its FLOPs at the peak, or its bytes at the bandwidth."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace

from flopsight.core.device_bytes import DeviceBytes, StorageBits
from flopsight.core.ledger import Ledger
from flopsight.core.measures import TOKENS, Span, sum_measures
from flopsight.core.peak import DeviceMemory
from flopsight.counting.flop_totals import choose_convention
from flopsight.reports.results.inference import PassLimits

MOST_BATCH = 2**20
# A training step reads the weights twice and writes their gradients.
_WEIGHT_PASSES_IN_TRAINING = 3
# For each parameter, AdamW reads the gradient, and reads and writes an fp32 weight and two moments.
_OPTIMIZER_BYTES_MOVED = 28
# Those three are also held in memory, with the gradient.
_OPTIMIZER_BYTES_HELD = 14


@dataclass(frozen=True, kw_only=True)
class RooflineModel:
    """The roofline of one copy of a model on `tp` devices. Communication is taken to be free."""

    ledger: Ledger
    storage: StorageBits
    tp: int
    flops_per_s: float
    memory: DeviceMemory
    convention: str | None = None

    @property
    def bytes(self) -> DeviceBytes:
        assert self.ledger.footprint
        return DeviceBytes(self.ledger.footprint, self.storage, self.tp)

    @property
    def _trained_params(self) -> float:
        """On one device."""
        if self.ledger.phase != "train":
            return 0.0
        return (self.ledger.trainable_params or self.ledger.params or 0) / self.tp

    def held_weights(self) -> float:
        """The bytes of weights and optimizer state on one device."""
        return self.bytes.weights_held() + _OPTIMIZER_BYTES_HELD * self._trained_params

    def point(self, spans: Mapping[Span, int], times: float = 1) -> PassLimits:
        """Where a batch lies on the roofline, if it holds `spans` so many `times`."""
        ledger, model_bytes = self.ledger, self.bytes
        counts = sum_measures({TOKENS, *ledger.measures()}, spans, spans)
        convention = choose_convention(ledger, counts, self.convention)
        flops = (ledger.flops(convention or "", counts) or 0) * times / self.tp
        tokens = counts[TOKENS] * times

        weight_bytes = model_bytes.weights_read(tokens)
        cache_bytes: float = 0
        held_bytes = self.held_weights()
        if ledger.phase == "train":
            weight_bytes *= _WEIGHT_PASSES_IN_TRAINING
            weight_bytes += _OPTIMIZER_BYTES_MOVED * self._trained_params
        else:
            is_decode = ledger.phase == "decode"
            moved = sum(n * model_bytes.cache_moved(span, is_decode) for span, n in spans.items())
            cache_bytes = times * moved
            held_bytes += times * sum(n * model_bytes.cache_held(span) for span, n in spans.items())
        moved_bytes = weight_bytes + cache_bytes

        compute_s = flops / self.flops_per_s
        memory_s = moved_bytes / self.memory.bytes_per_s
        least_s = max(compute_s, memory_s)
        capacity = self.memory.size_bytes
        return PassLimits(
            batch=round(sum(spans.values()) * times),
            context=max(span.new + span.past for span in spans),
            flops=flops,
            bytes=moved_bytes,
            weight_bytes=weight_bytes,
            cache_bytes=cache_bytes,
            intensity=flops / moved_bytes,
            bound="compute" if compute_s >= memory_s else "memory",
            step_time_s=least_s,
            mfu_ceiling=compute_s / least_s,
            tokens_per_s_ceiling=tokens / least_s,
            memory_bytes=held_bytes,
            fits=None if capacity is None else held_bytes <= capacity,
        )

    def compute_bound_batch(self, span: Span) -> int | None:
        """The least batch that is compute-bound, or None if the cache grows as fast as the work."""
        batches = range(1, MOST_BATCH)
        at = bisect_left(batches, True, key=lambda n: self.point({span: n}).bound == "compute")
        return batches[at] if at < len(batches) else None

    def max_batch(self, span: Span) -> int | None:
        """The most such sequences whose cache fits in memory beside the weights."""
        sequence_bytes = self.bytes.cache_held(span)
        capacity = self.memory.size_bytes
        if capacity is None or not sequence_bytes or self.ledger.phase == "train":
            return None
        return max(0, int((capacity - self.held_weights()) // sequence_bytes))

    def at(self, flops_per_s: float | None, bytes_per_s: float | None) -> "RooflineModel":
        """The same model at other rates, such as measured ones. None keeps a rate."""
        memory = replace(self.memory, bytes_per_s=bytes_per_s or self.memory.bytes_per_s)
        return replace(self, flops_per_s=flops_per_s or self.flops_per_s, memory=memory)
