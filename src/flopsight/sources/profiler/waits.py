"""Waiting, told apart from transfer. No two ranks' clocks are compared.

A collective ends for all ranks together. So the last to arrive shows how long the transfer takes,
and what any other rank spends beyond that, it spends first, waiting.
"""

import re
from collections import defaultdict
from statistics import median_high, median_low
from typing import NamedTuple

import numpy as np

from flopsight.core.arrays import Ints
from flopsight.core.kernel_classes import SEND_RECV
from flopsight.reports.results.breakdown import Straggler
from flopsight.sources.profiler.summary import Exchanges, Summary

PIPELINE = re.compile(r"(?:^|[^a-z])(pp|pipe(line)?)(?:$|[^a-z])", re.IGNORECASE)
_LEAST_SHARE = 0.10


class Waits(NamedTuple):
    """Exposed seconds by the kind of collective. `by_step` is empty if no other rank took part."""

    peers: dict[str, float]
    bubble: dict[str, float]
    by_step: list[float]


class Transfers:
    """The shortest time of each call, over the ranks that have been added."""

    def __init__(self) -> None:
        self._least: dict[object, tuple[Ints, int]] = {}

    def add(self, summary: Summary) -> None:
        for calls in summary.exchanges:
            key = _key(summary, calls)
            least, ranks = self._least.get(key, (calls.durations, 0))
            self._least[key] = np.minimum(least, calls.durations), ranks + 1

    def waits(self, summary: Summary, pipelined: bool) -> Waits:
        waits = Waits(defaultdict(float), defaultdict(float), [])
        by_step: dict[int, float] = defaultdict(float)
        between_stages = {c.group for c in summary.exchanges if c.kind == SEND_RECV and c.group}
        for calls in summary.exchanges:
            least, ranks = self._least[_key(summary, calls)]
            bubble = pipelined and (calls.kind == SEND_RECV or calls.group in between_stages)
            if bubble and calls.kind == SEND_RECV:
                # Stages do not call in step. Their messages are alike, and some find a peer ready.
                least = np.full_like(least, calls.durations.min())
            waited = (calls.durations - least)[calls.call] - calls.offsets
            exposed = np.clip(waited, 0, calls.lengths) / 1e9
            (waits.bubble if bubble else waits.peers)[calls.kind] += float(exposed.sum())
            if ranks > 1 and not bubble:
                sums = np.bincount(calls.steps[calls.call], exposed, calls.steps.max() + 1)
                for step, seconds in enumerate(sums.tolist()):
                    by_step[step] += seconds
        waits.by_step.extend(by_step.values())
        return waits


def _key(summary: Summary, calls: Exchanges) -> object:
    return summary.first_step, calls.group, calls.kind, len(calls.durations)


def stragglers(by_step: dict[int, list[float]], window_s: float) -> tuple[Straggler, ...]:
    """The ranks that wait much less than most do, the slowest first.

    The usual step decides: in the first, ranks also wait for each other's profilers to start.
    """
    usual = {rank: median_low(waits) for rank, waits in by_step.items() if waits}
    if len(usual) < 2:
        return ()
    most, step_s = median_high(usual.values()), window_s / max(map(len, by_step.values()))
    return tuple(
        Straggler(rank=rank, delay_s=most - wait, share=(most - wait) / step_s, mfu_cost=None)
        for rank, wait in sorted(usual.items(), key=lambda item: item[1])
        if most - wait >= _LEAST_SHARE * step_s
    )
