"""What one rank's slice of a batch holds of the whole sequences, under context parallelism.

Every measure is a sum over a sequence's tokens. So the tokens from position a up to position b are
worth the measure of a sequence of length b, less that of one of length a. Summed over the ranks,
that gives each sequence once, however the row was cut.
"""

from collections import Counter
from collections.abc import Sequence

from flopsight.core.measures import Span
from flopsight.meter.batches import PADDING


def spans_of_positions(positions: Sequence[int]) -> Counter[Span]:
    """Sequences to add, and with a negative count to take away. Padding is at `PADDING`."""
    import numpy as np

    places = np.asarray(positions)
    follows = np.append(False, places[1:] == places[:-1] + 1)
    is_real = places != PADDING
    starts = places[is_real & ~follows]
    is_last = ~np.append(follows[1:], False)
    spans = Counter(Span(end + 1) for end in places[is_real & is_last].tolist())
    spans.subtract(Span(start) for start in starts.tolist() if start)
    return spans


def share_of_sequences(positions: Sequence[int], slice_size: int) -> dict[Span, float]:
    """A slice of `slice_size` tokens may be given the positions of the whole row."""
    spans = spans_of_positions(positions)
    if len(positions) == slice_size:
        return dict(spans)
    return {span: count * slice_size / len(positions) for span, count in spans.items()}
