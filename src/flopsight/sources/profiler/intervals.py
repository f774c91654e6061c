"""Arithmetic on many intervals at once. An interval holds its start, and not its end."""

import numpy as np

from flopsight.core.arrays import Flags, Ints


def holder(start: Ints, end: Ints, points: Ints) -> Ints:
    """For each point, the earliest interval that holds it, or -1. In a nest, the outermost."""
    if not len(start):
        return np.full(len(points), -1)
    order = np.lexsort((-end, start))
    place = np.searchsorted(np.maximum.accumulate(end[order]), points, "right")
    found = order[np.minimum(place, len(order) - 1)]
    return np.where((start[found] <= points) & (points < end[found]), found, -1)


def innermost(start: Ints, end: Ints, points: Ints) -> Ints:
    """For each point, the latest interval of a nest that holds it, or -1."""
    order = np.lexsort((-end, start))
    # Index -1 stands for an interval that holds everything.
    ends = np.append(end[order], np.iinfo(np.int64).max)
    parent = np.append(np.arange(len(order)) - 1, -1)
    rows = np.arange(len(order))
    while len(rows := rows[ends[parent[rows]] < ends[rows]]):
        parent[rows] = parent[parent[rows]]
    found, rows = np.searchsorted(start[order], points, "right") - 1, np.arange(len(points))
    while len(rows := rows[ends[found[rows]] <= points[rows]]):
        found[rows] = parent[found[rows]]
    return np.append(order, -1)[found]


def gaps(start: Ints, end: Ints, low: int, high: int) -> tuple[Ints, Ints]:
    """What the intervals leave of a window."""
    order = np.argsort(start)
    begins = np.clip(np.append(low, np.maximum.accumulate(end[order])), low, high)
    ends = np.clip(np.append(start[order], high), low, high)
    return begins[begins < ends], ends[begins < ends]


class Grid:
    """A window cut at every given moment, so that a set of intervals is a choice of its cells."""

    def __init__(self, low: int, high: int, *moments: Ints) -> None:
        edges = np.sort(np.clip(np.concatenate([[low, high], *moments]), low, high))
        lengths = np.diff(edges)
        self.starts, self.lengths = edges[:-1][lengths > 0], lengths[lengths > 0]

    def owner(self, start: Ints, end: Ints, chosen: Flags) -> Ints:
        """For each cell, the earliest of the chosen intervals that covers it, or -1."""
        rows = np.flatnonzero(chosen)
        return np.append(rows, -1)[holder(start[rows], end[rows], self.starts)]

    def covered(self, start: Ints, end: Ints) -> Flags:
        return holder(start, end, self.starts) >= 0

    def seconds(self, cells: Flags) -> float:
        return int(self.lengths[cells].sum()) / 1e9
