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

    Its measures have the `prefix`. That is None if the arguments do not give its lengths. If
    each row is that of a `text` joined with an image, the measures are the text's.
    """

    prefix: str | None
    width: int
    lengths: tuple[int, ...]
    is_scaled: bool = False
    # The width of the argument that gives its lengths, or 0. It differs if the rows are scaled.
    source_width: int = 0
    text: "PaddedSequence | None" = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lengths), self.width

    @property
    def positions(self) -> int:
        return len(self.lengths) * self.width

    @property
    def image_positions(self) -> int:
        """Those of each row that are the image's."""
        return self.lengths[0] - self.text.lengths[0] if self.text else 0

    @cached_property
    def tokens(self) -> CallTokens:
        return call_tokens(Batch(*self.shape, lengths=self.lengths), None)


class Attention(NamedTuple):
    """The `queries` and the `keys` are one sequence, unless it is cross-attention."""

    masked: MaskedKeys
    queries: PaddedSequence
    keys: PaddedSequence

    @property
    def sequences(self) -> list[PaddedSequence]:
        """The queries', the keys', and that of any text which is joined into them."""
        return [side for side in (self.queries, self.keys, self.keys.text) if side]
