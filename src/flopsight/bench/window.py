"""Timing by the wall clock: a short probe, and one continuous window after the rate has settled."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from time import perf_counter
from typing import Any

from flopsight.analysis import noise
from flopsight.reports.results.benchmark import Held

Run = Callable[[], object]
Gather = Callable[[Any], list[Any]]

_PIECES = 40
_STRETCH, _LEVEL = 3, 0.02
_LONGEST_SETTLING_S = 30


def timed(run: Run, wait: Run, calls: int, meanwhile: Run = tuple) -> float:
    """Calls follow each other with no wait between. `meanwhile` runs while a GPU works them off."""
    start = perf_counter()
    for _ in range(calls):
        run()
    meanwhile()
    wait()
    return perf_counter() - start


def probe(run: Run, wait: Run, least_s: float) -> float:
    """The seconds of one call, from enough of them to fill `least_s`."""
    calls = 1
    while (time_s := timed(run, wait, calls)) < least_s / 2:
        calls = int(calls * min(100, least_s / time_s)) + 1
    return time_s / calls


def _rate(pieces: Sequence[tuple[float, float]]) -> float:
    return sum(work for work, _ in pieces) / sum(time_s for _, time_s in pieces)


def hold(
    run: Run,
    wait: Run,
    work: float,
    duration_s: float,
    *,
    readings: Callable[[], dict[str, float]] = dict,
    gather: Gather = lambda own: [own],
    settle: bool = True,
) -> tuple[Held, float]:
    """The window, and the rate of its best piece. One call does `work`.

    Ranks begin together, and each keeps its device loaded for as long as the window lasts.
    """
    readings()
    calls = max(1, round(duration_s / _PIECES / probe(run, wait, duration_s / _PIECES / 4)))
    pieces: list[tuple[float, float]] = []
    longest_s, settled = min(duration_s, _LONGEST_SETTLING_S), not settle
    while not settled:
        pieces.append((work * calls, timed(run, wait, calls)))
        spent_s = sum(time_s for _, time_s in pieces)
        level = len(pieces) >= 2 * _STRETCH and spent_s >= longest_s / 4
        level = level and (
            abs(_rate(pieces[-_STRETCH:]) / _rate(pieces[-2 * _STRETCH : -_STRETCH]) - 1) < _LEVEL
        )
        states = gather((level, spent_s >= longest_s))
        settled = all(each for each, _ in states)
        if any(late for _, late in states):
            break
    gather(None)

    read: dict[str, list[float]] = defaultdict(list)

    def take() -> None:
        for name, value in readings().items():
            read[name].append(value)

    pieces = []
    start = last = perf_counter()
    while last - start < duration_s or len(pieces) < 3:
        timed(run, wait, calls, take)
        now = perf_counter()
        pieces.append((work * calls, now - last))
        last = now
    rate, third, scatter = _rate(pieces), len(pieces) // 3, noise.of(pieces)
    means: dict[str, Any] = {name: fmean(values) for name, values in read.items()}
    held = Held(
        rate=rate,
        seconds=last - start,
        iterations=calls * len(pieces),
        interval=noise.around(rate, scatter),
        noise=scatter,
        drift=_rate(pieces[-third:]) / _rate(pieces[:third]) - 1,
        settled=settled if settle else None,
        **means,
    )
    return held, max(_rate([piece]) for piece in pieces)
