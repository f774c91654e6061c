"""The attention of an observed call, each with the rows of keys that it ran over."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from flopsight.meter.live.calls import ForwardMatmul, Observation
from flopsight.meter.live.models import is_within
from flopsight.meter.live.padding.memory import Site
from flopsight.meter.live.padding.real_keys import RealKeys

# The projections of queries, keys and values, and their adapters, come just before attention.
_PROJECTIONS_SEARCHED = 12
# A causal mask allows about half of the pairs, and dropout takes a tenth more.
_LEAST_SHARE_IF_FULL = 0.7


@dataclass(kw_only=True, eq=False)
class MaskedKeys:
    """One attention: a fused kernel, or two `matmuls`. `place` is its index in the forward pass.

    `lengths` are the real keys of each row. With `has_queries_apart`, its submodule has made the
    queries from one tensor, and the keys and values from another.
    """

    site: Site
    place: int
    lengths: tuple[int, ...]
    mask: RealKeys | None
    has_queries_apart: bool
    matmuls: list[ForwardMatmul] = field(default_factory=list)

    @property
    def path(self) -> str:
        return self.matmuls[0].path

    @property
    def rows(self) -> int:
        return len(self.lengths)

    @property
    def width(self) -> int:
        return self.matmuls[0].keys

    @property
    def queries(self) -> int:
        return self.matmuls[0].queries

    @property
    def leeway(self) -> int:
        """How far `lengths` may be off, since only one query sees a causal row's last key."""
        return 1 if self.mask and (self.mask.after_dropout or self.mask.keeps_diagonal) else 0

    @property
    def is_full(self) -> bool:
        """Whether each real query sees all the real keys."""
        mask = self.mask
        if self.matmuls[0].matmul.is_causal:
            return False
        if mask is None:
            return True
        if not mask.after_dropout:
            return mask.is_full
        is_square = self.queries == self.width
        pairs = sum(n * (n if is_square else self.queries) for n in mask.lengths)
        return mask.real_pairs >= _LEAST_SHARE_IF_FULL * pairs

    @cached_property
    def visible_key_counts(self) -> tuple[int, ...]:
        """How many keys of each row any query sees. Unlike `lengths`, they leave out its gaps."""
        return self.mask.without_gaps().lengths_of_rows(self.rows) if self.mask else self.lengths

    @property
    def can_show_padding(self) -> bool:
        """Not so for a mask with gaps, or a causal one over a prefix or a cache."""
        if self.mask and (any(self.mask.gaps) or not any(self.lengths)):
            return False
        return self.queries == self.width or self.is_full

    @property
    def has_padding(self) -> bool:
        return self.can_show_padding and min(self.lengths) < self.width - self.leeway


def masked_attention(observation: Observation) -> list[MaskedKeys]:
    """In the order in which it ran. Packed rows and flex attention's masks are left out."""
    found: list[MaskedKeys] = []
    runs: Counter[str] = Counter()
    for place, forward in enumerate(observation.forward):
        has_block_mask = forward.allowed and not forward.allowed.key_counts
        if (
            not (forward.keys and forward.matmul.flops)
            or forward.matmul.is_packed
            or has_block_mask
        ):
            continue
        is_second_matmul = (
            found and forward.allowed and forward.allowed is found[-1].matmuls[0].allowed
        )
        if not is_second_matmul:
            mask = RealKeys.of(forward)
            projections = observation.forward[max(0, place - _PROJECTIONS_SEARCHED) : place]
            rows = _rows(forward, mask, projections)
            lengths = mask.lengths_of_rows(rows) if mask else (forward.keys,) * rows
            site = Site(forward.path, None, runs[forward.path])
            runs[forward.path] += 1
            found.append(
                MaskedKeys(
                    site=site,
                    place=place,
                    lengths=lengths,
                    mask=mask,
                    has_queries_apart=_has_queries_apart(forward, projections),
                )
            )
        found[-1].matmuls.append(forward)
    return found


def _rows(attention: ForwardMatmul, mask: RealKeys | None, projections: list[ForwardMatmul]) -> int:
    """A kernel has a matrix for each head of each row. Its mask or its projections tell which."""
    matrices = attention.matmul.batch
    if mask and 1 < len(mask.lengths) < matrices:
        return len(mask.lengths)
    sizes = [
        each.matmul.batch * each.matmul.rows for each in reversed(projections) if not each.keys
    ]
    # The heads of one row see the same keys.
    fewest_rows = len(set(mask.without_gaps().lengths)) if mask and not mask.after_dropout else 1
    for length in (attention.keys, attention.queries):
        for size in sizes:
            rows, rest = divmod(size, length)
            if rows >= fewest_rows and not rest and matrices % rows == 0:
                return rows
    return len(mask.lengths) if mask else 1


def _has_queries_apart(attention: ForwardMatmul, projections: list[ForwardMatmul]) -> bool:
    """The queries' projection comes first. Keys and values have one each, or share one."""
    own = [
        each for each in projections[-3:] if attention.path and is_within(each.path, attention.path)
    ]
    ids = [each.input_id for each in own]
    return None not in ids and len(set(ids[1:])) == 1 and ids[0] != ids[1]
