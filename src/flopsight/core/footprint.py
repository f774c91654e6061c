"""What a model keeps in memory, in elements, and the bytes that a pass over it moves.

Activations are left out: at any batch at which they would matter, arithmetic is the bound.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from flopsight.core.measures import Span, measure_of

_ANY = 2**20


@dataclass(frozen=True, kw_only=True)
class Weights:
    """A token visits `visited` of them. Tensor parallelism cuts them into at most `shards`.

    Only a `matrix` is stored in fewer bits.
    """

    group: str
    elements: int
    visited: float = 1.0
    shards: int = _ANY
    matrix: bool = True


@dataclass(frozen=True, kw_only=True)
class Cache:
    """`elements` for each key that the mask `measure` lets a query see."""

    measure: str
    elements: int
    shards: int = _ANY


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """`state` is a sequence's recurrent state. `assumptions` say what was not known."""

    weights: tuple[Weights, ...]
    caches: tuple[Cache, ...] = ()
    state: int = 0
    heads: int | None = None
    assumptions: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Storage:
    """Bits for each element. `by_group` has those of matrices that differ from `matrix_bits`."""

    matrix_bits: float = 16
    other_bits: float = 16
    cache_bits: float = 16
    by_group: Mapping[str, float] = field(default_factory=dict)

    def bits(self, weights: Weights) -> float:
        own = self.by_group.get(weights.group, self.matrix_bits)
        return own if weights.matrix else self.other_bits


@dataclass(frozen=True)
class Bytes:
    """One device's, of a model that `tp` devices share."""

    footprint: Footprint
    storage: Storage
    tp: int = 1

    def _of(self, weights: Weights) -> float:
        return weights.elements * self.storage.bits(weights) / 8 / min(self.tp, weights.shards)

    def weights_held(self) -> float:
        return sum(map(self._of, self.footprint.weights))

    def mean_bits(self) -> float:
        weights = self.footprint.weights
        bits = sum(each.elements * self.storage.bits(each) for each in weights)
        return bits / (sum(each.elements for each in weights) or 1)

    def weights_read(self, tokens: float) -> float:
        """An expert is read if any token of the pass picks it, and each picks at random."""
        return sum(self._of(w) * (1 - (1 - w.visited) ** tokens) for w in self.footprint.weights)

    def _state(self) -> float:
        return self.footprint.state * max(16, self.storage.other_bits) / 8 / self.tp

    def _keys(self, span: Span) -> float:
        each = (
            measure_of(cache.measure, span) * cache.elements / min(self.tp, cache.shards)
            for cache in self.footprint.caches
        )
        return sum(each) * self.storage.cache_bits / 8

    def cache_held(self, span: Span) -> float:
        """Of one sequence at its end. A chunk's cache is as large as a window's."""
        length = span.past + span.new
        widths = (
            c.measure.rpartition(".")[2] for c in self.footprint.caches if "chunk" in c.measure
        )
        ends = {length, *(min(length, int(width)) for width in widths)}
        return max(self._keys(Span(1, end - 1, span.other)) for end in ends) + self._state()

    def cache_moved(self, span: Span, decode: bool) -> float:
        """Decode reads the cache, and reads and writes the state, for every token."""
        return self._keys(span) + 2 * span.new * self._state() if decode else self.cache_held(span)
