"""Which keys of each row an attention mask lets any query see. The others are padding."""

from typing import NamedTuple

import torch

from flopsight.meter.live.calls import ForwardMatmul, KeyCounts
from flopsight.meter.live.observation import masks


class RealKeys(NamedTuple):
    """What one mask shows, on the host. It has `lengths` and `gaps` for each of its matrices.

    Gaps are hidden keys between real ones, and a length includes them. A mask `is_full` if every
    query sees all the real keys or none. `real_pairs` are those of the queries that are real keys
    too, and `widest` is the most keys of one query.

    A mask that `keeps_diagonal` lets padding attend to itself, so that no softmax is over nothing.
    The last real key of a causal row may then look like padding.
    """

    lengths: list[int]
    gaps: list[int]
    is_full: bool
    keeps_diagonal: bool
    real_pairs: int
    widest: int
    after_dropout: bool

    @classmethod
    def of(cls, attention: ForwardMatmul) -> "RealKeys | None":
        """None for attention with no mask."""
        counts = attention.allowed and attention.allowed.key_counts
        if attention.allowed is None or counts is None:
            return None
        is_full, keeps_diagonal, real_pairs, widest, *of_matrices = counts.values
        matrices, after_dropout = len(of_matrices) // 2, attention.allowed.after_dropout
        # Dropout makes gaps of its own.
        gaps = [0] * matrices if after_dropout else of_matrices[matrices:]
        return cls(
            of_matrices[:matrices],
            gaps,
            bool(is_full),
            bool(keeps_diagonal),
            real_pairs,
            widest,
            after_dropout,
        )

    def without_gaps(self) -> "RealKeys":
        """As if the real keys of each row were next to one another."""
        lengths = [length - gaps for length, gaps in zip(self.lengths, self.gaps, strict=True)]
        return self._replace(lengths=lengths, gaps=[0] * len(lengths))

    def lengths_of_rows(self, rows: int) -> tuple[int, ...]:
        """A mask may serve all the rows, or have a matrix for each head of each row."""
        lengths, heads = self.lengths, len(self.lengths) // rows
        if not heads:
            return tuple(lengths[row * len(lengths) // rows] for row in range(rows))
        by_row = [lengths[row * heads : (row + 1) * heads] for row in range(rows)]
        has_heads_first = lengths == lengths[:rows] * heads
        if has_heads_first and any(len(set(each)) > 1 for each in by_row):
            return tuple(lengths[:rows])
        return tuple(map(max, by_row))


def count_keys(scores: torch.Tensor, queries: int, keys: int, is_probability: bool) -> KeyCounts:
    """From a mask, masked scores or probabilities. The host does not wait for a device."""
    by_head = masks.by_row_and_head(scores[..., :keys], rows=0).expand(-1, -1, -1, keys)
    keys_of_each_query, queries_of_each_key = [], []
    for allowed in masks.allowed_in_parts(by_head, is_probability):
        keys_of_each_query.append(allowed.sum(-1))
        queries_of_each_key.append(allowed.sum(1))
    counts = torch.cat(keys_of_each_query, dim=1).expand(-1, queries)
    times_seen = torch.stack(queries_of_each_key).sum(0)

    # In a plain causal mask too, the last key has only one query.
    keeps_diagonal = (times_seen > 0).all() & ((times_seen == 1).sum(1) > 1).any()
    is_square_mask = by_head.shape[2] == keys > 1 and not is_probability
    keeps_diagonal &= is_square_mask
    is_real = times_seen > keeps_diagonal.long()
    if queries == keys:
        counts = counts * (is_real | ~keeps_diagonal)

    real_so_far = is_real.cumsum(1)
    real_keys = real_so_far[:, -1:]
    is_gap = ~is_real & (real_so_far > 0) & (real_so_far < real_keys)
    is_full = ((counts == real_keys) | (counts == 0)).all()
    flags = torch.stack([is_full, keeps_diagonal]).long()
    real_pairs = (counts * is_real if queries == keys else counts).sum()
    totals, gaps = torch.stack([real_pairs, counts.max()]), is_gap.sum(1)
    return KeyCounts(torch.cat([flags, totals, real_keys[:, 0] + gaps, gaps]))
