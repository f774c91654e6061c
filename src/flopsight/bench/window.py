"""Timing by the wall clock: a short probe, and one continuous window after the rate has settled."""

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from time import perf_counter
from typing import Any

from flopsight.analysis import noise
from flopsight.reports.results.benchmark import SustainedRate

# A call to be timed, or the wait for a device to finish what has been queued on it.
Operation = Callable[[], object]
Gather = Callable[[Any], list[Any]]

_SLICES_IN_A_WINDOW = 40
# The rate has settled when its last three slices are within 2% of the three before.
_SETTLING_SLICES, _SETTLING_TOLERANCE = 3, 0.02
_LONGEST_SETTLING_S = 30


def time_calls(
    run: Operation, wait: Operation, calls: int, meanwhile: Operation | None = None
) -> float:
    """The seconds that back-to-back calls take. `meanwhile` runs while a GPU works them off."""
    start = perf_counter()
    for _ in range(calls):
        run()
    if meanwhile:
        meanwhile()
    wait()
    return perf_counter() - start


def probe(run: Operation, wait: Operation, least_s: float) -> float:
    """The seconds of one call, from enough of them to fill `least_s`."""
    calls = 1
    while (time_s := time_calls(run, wait, calls)) < least_s / 2:
        calls = int(calls * min(100, least_s / time_s)) + 1
    return time_s / calls


def sustain(
    run: Operation,
    wait: Operation,
    work: float,
    duration_s: float,
    *,
    readings: Callable[[], dict[str, float]] = dict,
    gather: Gather = lambda value: [value],
    settle: bool = True,
) -> tuple[SustainedRate, float]:
    """The sustained rate over one window, and the rate of its best slice. One call does `work`.

    Ranks begin together, and each keeps its device loaded for as long as the window lasts.
    """
    readings()
    slice_s = duration_s / _SLICES_IN_A_WINDOW
    calls = max(1, round(slice_s / probe(run, wait, slice_s / 4)))
    settled = None
    if settle:
        settled = _settle(run, wait, calls, min(duration_s, _LONGEST_SETTLING_S), gather)
    gather(None)

    samples: dict[str, list[float]] = defaultdict(list)

    def take_readings() -> None:
        for name, value in readings().items():
            samples[name].append(value)

    times: list[float] = []
    start = last = perf_counter()
    while last - start < duration_s or len(times) < 3:
        time_calls(run, wait, calls, take_readings)
        now = perf_counter()
        times.append(now - last)
        last = now
    slice_work = work * calls
    rate = slice_work / fmean(times)
    scatter = noise.of([(slice_work, time_s) for time_s in times])
    third = len(times) // 3
    means: dict[str, Any] = {name: fmean(values) for name, values in samples.items()}
    sustained = SustainedRate(
        rate=rate,
        seconds=last - start,
        iterations=calls * len(times),
        interval=noise.speed_interval(rate, scatter),
        noise=scatter,
        drift=sum(times[:third]) / sum(times[-third:]) - 1,
        settled=settled,
        **means,
    )
    return sustained, slice_work / min(times)


def _settle(run: Operation, wait: Operation, calls: int, limit_s: float, gather: Gather) -> bool:
    """Run until every rank's rate has stopped moving. Returns False if time ran out first."""
    times: list[float] = []
    while True:
        times.append(time_calls(run, wait, calls))
        is_level = False
        if len(times) >= 2 * _SETTLING_SLICES and sum(times) >= limit_s / 4:
            earlier_s = sum(times[-2 * _SETTLING_SLICES : -_SETTLING_SLICES])
            is_level = abs(earlier_s / sum(times[-_SETTLING_SLICES:]) - 1) < _SETTLING_TOLERANCE
        level_by_rank, late_by_rank = zip(*gather((is_level, sum(times) >= limit_s)), strict=True)
        if all(level_by_rank) or any(late_by_rank):
            return all(level_by_rank)
