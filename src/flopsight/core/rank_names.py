"""Naming a list of ranks in a message."""

from collections.abc import Sequence

_MOST_NAMED = 8


def name_ranks(ranks: Sequence[int]) -> str:
    """`Rank 3`, or `Ranks 1, 4-7`."""
    ranges: list[list[int]] = []
    for rank in sorted(ranks):
        if ranges and ranges[-1][-1] == rank - 1:
            ranges[-1] = [ranges[-1][0], rank]
        else:
            ranges.append([rank])
    listed = ", ".join("-".join(map(str, ends)) for ends in ranges[:_MOST_NAMED])
    if len(ranges) > _MOST_NAMED:
        listed += " and more"
    return f"Ranks {listed}" if len(ranks) > 1 else f"Rank {listed}"
