"""A list of ranks as a message gives it."""

from collections.abc import Sequence

_MOST_NAMED = 8


def named(ranks: Sequence[int]) -> str:
    """`Rank 3`, or `Ranks 1, 4-7`."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1][1:] = [rank]
        else:
            runs.append([rank])
    listed = ", ".join("-".join(map(str, run)) for run in runs[:_MOST_NAMED])
    return f"Rank{'s' * (len(ranks) > 1)} {listed}{' and more' * (len(runs) > _MOST_NAMED)}"
