"""However a packed row is cut among context-parallel ranks, each document is counted once."""

import random
from collections import Counter

import pytest

from flopsight.core.measures import CAUSAL, TOKENS, Span
from flopsight.meter import batches
from flopsight.meter.batches import PADDING
from flopsight.meter.distributed.slices import spans_of_positions
from flopsight.meter.tally import BatchTally, CountingRecipe


def causal_pairs(lengths):
    return sum(length * (length + 1) // 2 for length in lengths)


@pytest.mark.parametrize("seed", range(40))
def test_the_slices_add_up_to_the_documents(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 30) for _ in range(rng.randint(1, 6))]
    row = [place for length in lengths for place in range(length)] + [PADDING] * rng.randrange(9)
    # Chunks go to any rank, as under the load balancing of ring attention.
    slices = [[] for _ in range(rng.randint(1, 4))]
    while row:
        size = rng.randint(1, 20)
        rng.choice(slices).extend(row[:size])
        del row[:size]

    spans = Counter()
    for positions in filter(None, slices):
        spans.update(spans_of_positions(positions))
    assert {span: n for span, n in spans.items() if n} == Counter(map(Span, lengths))


@pytest.mark.parametrize("positions_are_sliced", [True, False])
def test_a_packed_row_on_four_ranks(positions_are_sliced):
    """Each rank counts as if all were like it, so the job's count is the mean of the ranks'."""
    lengths = [256] * 15 + [100, 156]
    row = [place for length in lengths for place in range(length)]
    totals = Counter()
    for start in range(0, 4096, 1024):
        positions = row[start : start + 1024] if positions_are_sliced else row
        batch = batches.read({"input_ids": [[1] * 1024], "position_ids": [positions]}, False)
        tally = BatchTally()
        tally.add(batch, None, None)
        tally.send()
        totals.update(tally.counts(CountingRecipe(cp=4)))
    assert (totals[TOKENS] / 4, totals[CAUSAL] / 4) == (4096, causal_pairs(lengths))
