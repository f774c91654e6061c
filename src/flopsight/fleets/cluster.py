"""A cluster's counters over a range of time, fetched a piece at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import msgspec
import numpy as np

from flopsight.core.counters import DRAM, OWN_METRIC, Survey
from flopsight.core.errors import InputError
from flopsight.fleets.prometheus import Matrix, Server, Unavailable, quoted
from flopsight.sources.counters import metrics
from flopsight.sources.counters.jobs import family, job_of
from flopsight.sources.counters.tally import Series, Tally

# A piece is sized to hold this many samples.
_SAMPLES = 2_000_000
_FIRST_MS, _SHORTEST_MS, _LONGEST_MS = 600_000, 60_000, 6 * 3600_000
_GROWTH = 8
_MOST_FAILED = 3
_PERCENT = 1.5
_MOST_CACHED = 200_000


@dataclass(frozen=True, kw_only=True)
class Question:
    """`match` has the labels that the GPUs must have."""

    start_ms: int
    end_ms: int
    by: str
    mfu_metric: str
    match: Mapping[str, str] = field(default_factory=dict)

    def selectors(self) -> tuple[str, str]:
        names = "|".join(names for name, names, _ in metrics.PATTERNS if name != DRAM)
        wanted = [f"__name__=~{quoted(names)}", f"clock_type=~{quoted(metrics.CLOCK_TYPES)}"]
        wanted += (f"{name}={quoted(value)}" for name, value in self.match.items())
        return f"{{{','.join(wanted)}}}", f"{{__name__={quoted(self.mfu_metric)}}}"


class _Pieces:
    """From the latest to the earliest, so that what is given up on is the oldest."""

    def __init__(self, server: Server, question: Question) -> None:
        self.failed_s, self.errors = 0.0, dict[str, None]()
        self._server, self._question = server, question
        self._end, self._length, self._longest = question.end_ms, _FIRST_MS, _LONGEST_MS
        self._answered, self._failures = False, 0

    def next(self) -> tuple[int, Matrix, Matrix] | None:
        server, first = self._server, self._question.start_ms
        while self._end > first:
            start = max(first, self._end - self._length)
            try:
                gpus, jobs = (
                    server.samples(s, start, self._end) for s in self._question.selectors()
                )
            except Unavailable as error:
                if error.too_large and self._end - start > _SHORTEST_MS:
                    self._length = self._longest = max(_SHORTEST_MS, (self._end - start) // 4)
                    continue
                self._skip(start, error)
                continue
            room = _SAMPLES / (len(gpus.values) + len(jobs.values) + 1)
            self._length = min(
                self._longest, max(_SHORTEST_MS, int((self._end - start) * min(_GROWTH, room)))
            )
            self._end, self._answered, self._failures = start, True, 0
            self.errors |= dict.fromkeys([*gpus.warnings, *jobs.warnings])
            return start, gpus, jobs
        return None

    def _skip(self, start: int, error: Unavailable) -> None:
        self._failures += 1
        self.errors[str(error)] = None
        if not self._answered and (self._failures > 1 or not str(error).startswith("HTTP")):
            self._end = start = self._question.start_ms
        if not self._answered and start == self._question.start_ms:
            raise InputError(
                f"{self._server.shown} gives no answer ({error}). Check the address, and the "
                "server."
            )
        start = self._question.start_ms if self._failures >= _MOST_FAILED else start
        self.failed_s += (self._end - start) / 1000
        self._end = start

    def __iter__(self) -> Iterator[tuple[int, Matrix, Matrix]]:
        """The next piece is fetched while this one is summed."""
        ahead = ThreadPoolExecutor(1)
        try:
            coming = ahead.submit(self.next)
            while piece := coming.result():
                coming = ahead.submit(self.next)
                yield piece
        finally:
            self._end = self._question.start_ms
            ahead.shutdown(wait=False)


def survey(server: Server, question: Question, progress: Callable[[float], None]) -> Survey:
    tally, pieces = Tally(timed=True), _Pieces(server, question)
    known: dict[bytes, Series | None] = {}
    exported: dict[tuple[str, ...], list[float]] = defaultdict(lambda: [0.0, 0.0])
    names: set[str] = set()
    exporters: set[str] = set()
    for start, gpus, jobs in pieces:
        renamed = (each for each in gpus.labels if each not in known and b'"exported_pod"' in each)
        if new := {family(_labels(each)) for each in renamed} - exporters:
            exporters, known = exporters | new, {}
        if len(known) > _MOST_CACHED:
            known = {}
        for text in gpus.labels:
            if text not in known:
                names.update(labels := _labels(text))
                found = metrics.reading(labels.get("__name__", ""), labels)
                job = job_of(labels, question.by, exporters)
                known[text] = found and Series(*found, metrics.gpu_of(labels), job)
        series = [known[text] for text in gpus.labels]
        used = np.array([each is not None for each in series], bool)
        kept = slice(None) if used.all() else np.repeat(used, gpus.sizes)
        tally.add(
            list(filter(None, series)), gpus.sizes[used], gpus.times_ms[kept], gpus.values[kept]
        )
        for text, values in zip(
            jobs.labels, np.split(jobs.values, np.cumsum(jobs.sizes)), strict=False
        ):
            labels = _labels(text)
            if any(labels.get(name, value) != value for name, value in question.match.items()):
                continue
            sums = exported[job_of(labels, question.by)]
            # A job that has no figure yet exports none, or 0, or -1.
            sums[0] += float(values[values > 0].sum())
            sums[1] += int((values > 0).sum())
        progress((question.end_ms - start) / (question.end_ms - question.start_ms))
    return Survey(
        uses=tally.uses(),
        exported={
            job: _share(total / n, question.mfu_metric) for job, (total, n) in exported.items() if n
        },
        labels=tuple(sorted(names - {"__name__"})),
        failed_s=pieces.failed_s,
        errors=tuple(pieces.errors),
    )


def _share(mean: float, metric: str) -> float:
    """No MFU is over 1.5, so a job that exports that does so in percent."""
    in_percent = re.search("percent|pct", metric) or (mean > _PERCENT and metric != OWN_METRIC)
    return mean / 100 if in_percent else mean


def _labels(text: bytes) -> dict[str, str]:
    try:
        return msgspec.json.decode(text, type=dict[str, str])
    except msgspec.DecodeError:
        return {}
