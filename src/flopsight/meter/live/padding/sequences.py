"""A padded sequence of an observed call, and attention with a sequence on each side."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from flopsight.meter.batches import Batch
from flopsight.meter.live.padding.masked_keys import MaskedKeys
from flopsight.meter.live.tokens import CallTokens, call_tokens

# The batch's own measures have no prefix.
BATCH = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class PaddedSequence:
    """Rows of `width` positions, of which `lengths` are real.

    Its measures have the `prefix`. That is None if the arguments do not give its lengths.
    """

    prefix: str | None
    width: int
    lengths: tuple[int, ...]
    is_scaled: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lengths), self.width

    @property
    def positions(self) -> int:
        return len(self.lengths) * self.width

    @cached_property
    def tokens(self) -> CallTokens:
        return call_tokens(Batch(*self.shape, lengths=self.lengths), None)


class Attention(NamedTuple):
    """The `queries` and the `keys` are one sequence, unless it is cross-attention."""

    masked: MaskedKeys
    queries: PaddedSequence
    keys: PaddedSequence
