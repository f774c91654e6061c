"""Series of samples, joined by GPU and moment, and summed for each job's use of each GPU.

Only real samples count. Each stands for the time since the last one, up to the scrape interval.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flopsight.core import counters
from flopsight.core.arrays import Flags, Floats, Ints
from flopsight.core.counters import (
    CLOCK,
    DRAM,
    ENGINE,
    POWER,
    REASONS,
    SM,
    STUCK,
    TENSOR,
    TENSOR_HZ,
    THROTTLED,
    UTIL,
    Gpu,
    Use,
)

_SHARES = (UTIL, ENGINE, TENSOR, SM, DRAM)
_OF_THE_CARD = (CLOCK, POWER, REASONS)
_FIELDS = (*_SHARES, *_OF_THE_CARD)
# DCGM's blanks begin at 0x7ffffff0. MIG instances have been seen to report 1.3 for 1.
_MOST = {**dict.fromkeys(_SHARES, 2.0), CLOCK: 1e10, POWER: 1e4, REASONS: 2**20}
_BUSY = {UTIL: 0.05, ENGINE: 0.05, SM: 0.05, TENSOR: 0.01}
_USUAL_MS, _LONGEST_MS = 30_000, 600_000
_STUCK_UTIL, _STUCK_TENSOR = 0.9, 0.02
_JITTER = 1.5
_MOST_POINTS = 20_000


class Series(NamedTuple):
    field: str
    scale: float
    gpu: Gpu
    job: tuple[str, ...]


class Tally:
    """Unless `timed`, every sample weighs the same. `clipped` counts shares that were over 1."""

    def __init__(self, *, timed: bool) -> None:
        self.clipped = 0
        self.watts: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._timed = timed
        self._gpus: dict[tuple[str, str], int] = {}
        self._best: list[Gpu] = []
        self._jobs: dict[tuple[str, ...], int] = {(): 0}
        self._pairs: dict[tuple[int, int], int] = {}
        self._totals: dict[tuple[str, ...], Floats] = {}
        self._first, self._last = np.zeros(0), np.zeros(0)

    def _number(self, gpu: Gpu) -> int:
        number = self._gpus.setdefault((gpu.card, gpu.instance), len(self._best))
        if number == len(self._best):
            self._best.append(gpu)
        elif gpu.model and not self._best[number].model:
            self._best[number] = gpu
        return number

    def add(self, series: Sequence[Series], sizes: Ints, times_ms: Ints, values: Floats) -> None:
        """Each series has its `sizes` of the samples, in the order of their times."""
        if not len(values):
            return
        gpu = np.array([self._number(each.gpu) for each in series])
        card = np.array([self._number(s.gpu._replace(instance="", share=1.0)) for s in series])
        job = np.array([self._jobs.setdefault(each.job, len(self._jobs)) for each in series])
        kind = np.array([_FIELDS.index(each.field) for each in series])
        owner = np.repeat(np.arange(len(series), dtype=np.int32), sizes)
        origin = int(times_ms.min())
        times = times_ms - origin
        interval = self._intervals(gpu, owner, times)
        room = int(times.max()) + 2 * int(interval.max()) + 1
        values = values * np.array([each.scale for each in series])[owner]
        sound = (values >= 0) & (values <= np.array([_MOST[name] for name in _FIELDS])[kind][owner])

        base = _leading(gpu, card, job, kind, np.bincount(owner[sound], minlength=len(series)))
        rows = np.flatnonzero(base[owner] & sound)
        key, jobs, share = _moments(gpu[owner[rows]] * room + times[rows], job[owner[rows]])
        if not len(key):
            return
        own, at = np.divmod(key, room)
        held = _seconds(key, interval[own]) if self._timed else np.ones(len(key))
        card_of = np.zeros(len(self._best), np.int64)
        card_of[gpu] = card
        readings = {}
        for index in np.unique(kind).tolist():
            name, rows = _FIELDS[index], np.flatnonzero((kind == index)[owner] & sound)
            holder, wanted = (
                (card, card_of[own] * room + at) if name in _OF_THE_CARD else (gpu, key)
            )
            keys = holder[owner[rows]] * room + times[rows]
            readings[name] = _nearest(keys, values[rows], wanted, interval[own] // 2)
        self._sum(own, jobs, (at + origin) / 1000, held, share, self._derived(readings))

    def _intervals(self, gpu: Ints, owner: Ints, times: Ints) -> Ints:
        """Each GPU's scrape interval: the least gap of its slowest series."""
        gaps = np.diff(times, prepend=0)
        starts = np.flatnonzero(np.diff(owner, prepend=-1))
        gaps[starts] = gaps[gaps <= 0] = _LONGEST_MS + 1
        least = np.minimum.reduceat(gaps, starts)
        known = least <= _LONGEST_MS
        found = np.zeros(len(self._best), np.int64)
        np.maximum.at(found, gpu[owner[starts]][known], least[known])
        return np.where(
            found > 0, found, int(np.median(least[known])) if known.any() else _USUAL_MS
        )

    def _derived(self, readings: dict[str, Floats]) -> dict[str, Floats]:
        for name in readings.keys() & _SHARES:
            self.clipped += int((readings[name] > 1.005).sum())
            readings[name] = np.minimum(readings[name], 1)
        if (engine := readings.pop(ENGINE, None)) is not None:
            readings[UTIL] = np.where(np.isnan(own := readings.get(UTIL, engine)), engine, own)
        if TENSOR in readings and UTIL in readings:
            stuck = (readings[UTIL] >= _STUCK_UTIL) & (readings[TENSOR] < _STUCK_TENSOR)
            readings[STUCK] = np.where(np.isnan(readings[UTIL] + readings[TENSOR]), np.nan, stuck)
        if TENSOR in readings and CLOCK in readings:
            readings[TENSOR_HZ] = readings[TENSOR] * readings[CLOCK]
        if (reasons := readings.pop(REASONS, None)) is not None:
            bits = np.nan_to_num(reasons).astype(np.int64)
            for name, bit in counters.REASON_BITS.items():
                readings[THROTTLED + name] = np.where(np.isnan(reasons), np.nan, bits & bit > 0)
        return readings

    def _sum(
        self,
        gpu: Ints,
        job: Ints,
        at_s: Floats,
        held: Floats,
        share: Floats,
        readings: dict[str, Floats],
    ) -> None:
        pairs, pair = np.unique(gpu * len(self._jobs) + job, return_inverse=True)
        numbers = (divmod(each, len(self._jobs)) for each in pairs.tolist())
        pair = np.array([self._pairs.setdefault(each, len(self._pairs)) for each in numbers])[pair]
        size, weight = len(self._pairs), held * share

        def add(name: tuple[str, ...], amounts: Floats) -> None:
            old = self._totals.get(name, np.zeros(0))
            self._totals[name] = np.pad(old, (0, size - len(old))) + np.bincount(
                pair, amounts, size
            )

        busy: Flags = np.zeros(len(gpu), bool)
        told = busy.copy()
        for name in readings.keys() & _BUSY:
            busy |= readings[name] >= _BUSY[name]
            told |= ~np.isnan(readings[name])
        busy |= ~told
        add(("seconds",), weight)
        add(("held",), held)
        add(("idle",), weight * ~busy)
        for name, values in readings.items():
            seconds = weight * ~np.isnan(values)
            amounts = np.nan_to_num(values) * weight
            for when, chosen in (("all", 1), ("busy", busy)):
                add((when, name, "sum"), amounts * chosen)
                add((when, name, "seconds"), seconds * chosen)
        starts = np.flatnonzero(np.diff(pair, prepend=-1))
        self._first = np.pad(self._first, (0, size - len(self._first)), constant_values=np.inf)
        self._last = np.pad(self._last, (0, size - len(self._last)), constant_values=-np.inf)
        np.minimum.at(self._first, pair[starts], (at_s - held)[starts])
        np.maximum.at(self._last, pair[starts], np.maximum.reduceat(at_s, starts))
        if not self._timed and TENSOR_HZ in readings and POWER in readings:
            both = np.flatnonzero(busy & np.isfinite(readings[TENSOR_HZ] + readings[POWER]))
            for row in both[:: len(both) // _MOST_POINTS + 1].tolist():
                if not (own := self._best[gpu[row]]).instance:
                    self.watts[own.model].append((readings[TENSOR_HZ][row], readings[POWER][row]))

    def uses(self) -> tuple[Use, ...]:
        jobs = list(self._jobs)
        size = len(self._pairs)
        totals = {k: np.pad(v, (0, size - len(v))).tolist() for k, v in self._totals.items()}

        def sums(when: str, at: int) -> dict[str, tuple[float, float]]:
            names = (key[1] for key in totals if key[::2] == (when, "sum"))
            pairs = {n: (totals[when, n, "sum"][at], totals[when, n, "seconds"][at]) for n in names}
            return {name: pair for name, pair in pairs.items() if pair[1]}

        return tuple(
            Use(
                gpu=self._best[gpu],
                job=jobs[job],
                seconds=totals["seconds",][at],
                idle_s=totals["idle",][at],
                held_s=totals["held",][at],
                span_s=float(self._last[at] - self._first[at]),
                sums=sums("all", at),
                busy_sums=sums("busy", at),
            )
            for (gpu, job), at in self._pairs.items()
        )


def _leading(gpu: Ints, card: Ints, job: Ints, kind: Ints, sizes: Ints) -> Flags:
    """The series whose moments are a GPU's: of the reading that names jobs and has most samples.

    A card that is partitioned is no GPU itself.
    """
    score = np.zeros((int(gpu.max()) + 1, len(_FIELDS)))
    np.add.at(score, (gpu, kind), sizes)
    named = np.zeros_like(score)
    named[gpu[job > 0], kind[job > 0]] = 2**40
    best = np.argmax(score + named * (score > 0), axis=1)
    return (kind == best[gpu]) & ~np.isin(gpu, card[card != gpu])  # type: ignore[no-any-return]


def _moments(key: Ints, job: Ints) -> tuple[Ints, Ints, Floats]:
    """Each job once at each moment, with its share of the GPU. "No job" yields to any job."""
    if (np.diff(key) > 0).all():
        return key, job, np.ones(len(key))
    order = np.lexsort((-job, key))
    key, job = key[order], job[order]
    new = np.diff(key, prepend=-1) > 0
    kept = new | ((np.diff(job, prepend=-1) != 0) & (job > 0))
    moment = np.cumsum(new[kept]) - 1
    return key[kept], job[kept], 1 / np.bincount(moment)[moment]


def _seconds(key: Ints, interval: Ints) -> Floats:
    """Two scrapers of one GPU share its time, and a missed scrape is time that is not covered."""
    new = np.diff(key, prepend=-1) > 0
    gaps = np.diff(key[new], prepend=-(2**60))[np.cumsum(new) - 1]
    return np.where(gaps > _JITTER * interval, interval, gaps) / 1000


def _nearest(keys: Ints, values: Floats, wanted: Ints, within: Ints) -> Floats:
    """The mean of the values at the nearest moment, or NaN if there is none near."""
    if not len(keys):
        return np.full(len(wanted), np.nan)
    if np.array_equal(keys, wanted):
        return values
    if not (np.diff(keys) > 0).all():
        order = np.argsort(keys, kind="stable")
        keys, values = keys[order], values[order]
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        keys, values = (
            keys[starts],
            np.add.reduceat(values, starts) / np.diff(starts, append=len(keys)),
        )
    after = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    before = np.maximum(after - 1, 0)
    near = np.where(abs(keys[after] - wanted) <= abs(keys[before] - wanted), after, before)
    return np.where(abs(keys[near] - wanted) <= within, values[near], np.nan)
