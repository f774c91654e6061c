"""Many traces' summaries as one profile. They wait on disk, so memory does not grow with ranks."""

import pickle
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from itertools import chain
from math import inf
from pathlib import Path
from typing import Any, TypeVar

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import SEND_RECV
from flopsight.core.quantities import plural
from flopsight.core.rank_names import named
from flopsight.reports import waterfall_parts
from flopsight.reports.results.breakdown import Collective, RankTimes
from flopsight.sources.profiler import waits
from flopsight.sources.profiler.pricing import add_spent
from flopsight.sources.profiler.profile import Call, Profile, Spent
from flopsight.sources.profiler.summary import Summary

Key = TypeVar("Key")

_TENSOR = re.compile(r"(mesh_)?tp|tensor_model_parallel_group", re.IGNORECASE)
_MOST_OPERATORS = 4000
_MOST_ALIKE = 3


def merge(summaries: Iterable[Summary], pp: int | None = None) -> Profile | None:
    transfers, places, pipelined = waits.Transfers(), [], (pp or 1) > 1
    stubs: dict[tuple[int, str, int], tuple[float, tuple[Finding, ...]]] = {}
    whole_s = inf
    with tempfile.TemporaryFile() as spool:
        for summary in summaries:
            places.append((summary.times.rank, summary.source, spool.tell()))
            pickle.dump(summary, spool)
            if summary.cut:
                stubs[places[-1]] = summary.times.window_s, summary.findings
            else:
                whole_s = min(whole_s, summary.times.window_s)
            transfers.add(summary)
            pipelined |= pp is None and _pipelined(summary)

        # What is left of a trace that is cut off early would pass for a very fast rank.
        left_out = {place: own for place, (s, own) in stubs.items() if s < whole_s / 2 < inf}

        def again() -> Iterator[Summary]:
            for *_, place in sorted(set(places).difference(left_out)):
                spool.seek(place)
                yield pickle.load(spool)

        job = None
        for summary in again():
            job = job or _Job(summary)
            job.add(summary, transfers.waits(summary, pipelined))
    for finding in chain.from_iterable(left_out.values()) if job else ():
        assert job
        told = replace(
            finding, message=f"{finding.message} It is left out, since so little is left."
        )
        job.findings[finding.code].append(told if finding.code == Code.TRACE_DAMAGED else finding)
    return job.profile(pipelined, pp) if job else None


def _pipelined(summary: Summary) -> bool:
    sends = [calls for calls in summary.exchanges if calls.kind == SEND_RECV]
    declared = summary.micro_batches or _degree(summary.groups, waits.PIPELINE.search) > 1
    return bool(sends and declared) or any(waits.PIPELINE.search(c.purpose) for c in sends)


def _degree(groups: Mapping[str, int], matches: Any) -> int:
    return max((size for purpose, size in groups.items() if matches(purpose)), default=1)


def _add(totals: dict[Key, float], more: Mapping[Key, float]) -> None:
    for key, value in more.items():
        totals[key] = totals.get(key, 0) + value


class _Job:
    def __init__(self, first: Summary) -> None:
        self.first = first
        self.sources: dict[int, list[str]] = defaultdict(list)
        self.times: dict[int, dict[str, float]] = defaultdict(dict)
        self.seconds: dict[int, dict[str, float]] = defaultdict(dict)
        self.batches: dict[int, Counter[int]] = defaultdict(Counter)
        self.by_step: dict[int, list[float]] = defaultdict(list)
        self.collectives: dict[str, dict[str, float]] = defaultdict(dict)
        self.operators: dict[Call, Spent] = {}
        self.flops: dict[tuple[str, str | None], float] = {}
        self.sums: dict[str, float] = {}
        self.uncounted: dict[str, float] = {}
        self.synchronisers = Counter[str]()
        self.findings: dict[str, list[Finding]] = defaultdict(list)
        self.windows: set[str] = set()
        self.backward: set[bool | None] = set()
        self.micro_batches, self.stepless = 0, False

    def add(self, summary: Summary, waited: waits.Waits) -> None:
        self._check(summary)
        times = asdict(replace(summary.times, wait_s=sum(waited.peers.values())))
        rank = times.pop("rank")
        self.sources[rank].append(summary.source)
        _add(self.times[rank], times)
        seconds = self.seconds[rank]
        _add(seconds, summary.seconds)
        for part, moved in (
            (waterfall_parts.WAIT, waited.peers),
            (waterfall_parts.BUBBLE, waited.bubble),
        ):
            for kind, time_s in moved.items():
                _add(seconds, {part: time_s, waterfall_parts.COMM[kind]: -time_s})
                _add(self.collectives[kind], {"wait_s": time_s})
        for calls in summary.exchanges:
            sums = len(calls.durations), calls.durations.sum() / 1e9, calls.lengths.sum() / 1e9
            named_sums = zip(("calls", "seconds", "exposed_s"), map(float, sums), strict=True)
            _add(self.collectives[calls.kind], dict(named_sums))
        self.by_step[rank] += waited.by_step

        totals = summary.totals
        _add(self.flops, totals.flops)
        _add(self.uncounted, summary.uncounted)
        _add(self.sums, {"unmasked": totals.unmasked, "recomputed": totals.recomputed})
        _add(self.sums, {"counted_s": summary.counted_s, "countable_s": summary.countable_s})
        _add(self.sums, {"steps": summary.steps or 0, "kernels": summary.kernels})
        for call, spent in summary.operators.items():
            add_spent(self.operators, call, spent)
        if len(self.operators) > _MOST_OPERATORS:
            costliest = sorted(self.operators.items(), key=lambda item: -item[1].seconds)
            self.operators = dict(costliest[: _MOST_OPERATORS // 2])
        self.batches[rank] += summary.batches
        self.synchronisers += summary.synchronisers
        self.windows.add(summary.window)
        self.backward.add(summary.backward)
        self.stepless |= summary.steps is None
        self.micro_batches = max(self.micro_batches, summary.micro_batches or 0)
        for finding in summary.findings:
            self.findings[finding.code].append(finding)

    def _check(self, summary: Summary) -> None:
        first, earlier = self.first, self.sources.get(summary.times.rank)
        cards, sizes = (first.card, summary.card), (first.world_size, summary.world_size)
        other, reason = first.source, None
        if first.on_device != summary.on_device:
            reason = "only one has kernels"
        elif cards[0] and cards[1] and cards[0][1:3] != cards[1][1:3]:
            reason = "their devices differ"
        elif None not in sizes and sizes[0] != sizes[1]:
            reason = f"they have {sizes[0]} and {sizes[1]} ranks"
        elif earlier and Path(earlier[0]).parent != Path(summary.source).parent:
            other, reason = earlier[0], f"both are rank {summary.times.rank}"
        if reason:
            raise InputError(
                f"{other} and {summary.source} are not traces of one job: {reason}. Report one "
                "at a time."
            )

    def profile(self, pipelined: bool, pp: int | None) -> Profile:
        first, ranks = self.first, sorted(self.times)

        def mean(totals: Mapping[Key, float]) -> dict[Key, float]:
            return {key: max(0.0, total) / len(ranks) for key, total in totals.items()}

        seconds: dict[str, float] = {}
        for own in self.seconds.values():
            _add(seconds, own)
        seconds, sums = mean(seconds), mean(self.sums)
        window_s = sum(times["window_s"] for times in self.times.values()) / len(ranks)
        slow = waits.stragglers(self.by_step, window_s)
        extra = {
            part: time_s - seconds[part]
            for part, time_s in (self.seconds[slow[0].rank] if slow else {}).items()
        }
        world_size = max(first.world_size or 0, len(ranks))
        missing = sorted(set(range(min(first.world_size or 0, 2**20))).difference(ranks))
        stages = pp or _degree(first.groups, waits.PIPELINE.search)
        if stages == 1 and list(self.collectives) == [SEND_RECV]:
            stages = world_size
        collectives = (
            Collective(name=kind, **{"wait_s": 0.0, **mean(totals)})
            for kind, totals in self.collectives.items()
        )
        return Profile(
            traces=tuple(source for rank in ranks for source in self.sources[rank]),
            ranks=tuple(RankTimes(rank=rank, **self.times[rank]) for rank in ranks),
            world_size=world_size,
            missing_ranks=tuple(missing),
            card=first.card,
            on_device=first.on_device,
            cut=first.cut,
            blind=first.blind,
            backward=True in self.backward if self.backward != {None} else None,
            window="all" if "all" in self.windows else "steps",
            window_s=window_s,
            steps=None if self.stepless else sums["steps"],
            step_s=first.step_s,
            kernels=sums["kernels"],
            seconds=seconds,
            uncounted=mean(self.uncounted),
            coverage=sums["counted_s"] / sums["countable_s"] if sums["countable_s"] else None,
            flops=mean(self.flops),
            unmasked_flops=sums["unmasked"],
            recomputed_flops=sums["recomputed"],
            batches=max(self.batches.values(), key=Counter.total),
            operators={
                call: Spent(calls / len(ranks), time_s / len(ranks), kernel)
                for call, (calls, time_s, kernel) in self.operators.items()
            },
            collectives=tuple(sorted(collectives, key=lambda each: -each.exposed_s)),
            synchroniser=next((name for name, _ in self.synchronisers.most_common(1)), None),
            stragglers=slow,
            slow_part=max(extra, key=extra.__getitem__, default=None),
            tp=_degree(first.groups, _TENSOR.fullmatch),
            stages=stages if pipelined and stages > 1 else None,
            micro_batches=self.micro_batches or None,
            findings=tuple(self._findings(missing, world_size)),
        )

    def _findings(self, missing: list[int], world_size: int) -> Iterator[Finding]:
        for alike in self.findings.values():
            *shown, last = (distinct := list(dict.fromkeys(alike)))[:_MOST_ALIKE]
            yield from shown
            more = len(distinct) - _MOST_ALIKE
            also = f" The like holds for {plural(more, 'more trace')}." * (more > 0)
            yield replace(last, message=last.message + also)
        if missing:
            yield Code.RANKS_UNTRACED.info(
                message=f"{named(missing)} of {world_size} left no trace here, and the mean of the "
                "others stands in. A wait for a rank that is not here counts as transfer.",
                action="To find a slow rank, or for a pipeline, give the traces of all ranks.",
            )
        if pooled := [rank for rank, sources in self.sources.items() if len(sources) > 1]:
            yield Code.TRACES_POOLED.warning(
                message=f"{named(pooled)}: there are several traces, and they are added up as "
                "stretches of one job.",
                action="If they are of unlike jobs, give one file. If they are of unlike ranks, "
                "put rank0, rank1 and so on in their names.",
            )
