"""Merging the summaries of a job's traces into one profile."""

import pickle
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from math import inf
from pathlib import Path
from typing import NamedTuple, TypeVar

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import SEND_RECV
from flopsight.core.quantities import plural
from flopsight.core.rank_names import name_ranks
from flopsight.reports import waterfall_parts
from flopsight.reports.results.breakdown import CollectiveTotals, RankTimes
from flopsight.sources.profiler import waits
from flopsight.sources.profiler.kernel_costs import add_spent
from flopsight.sources.profiler.profile import OperatorTime, Profile, ProfiledOperator
from flopsight.sources.profiler.summary import TraceSummary

Key = TypeVar("Key")

_TENSOR_PARALLEL = re.compile(r"(mesh_)?tp|tensor_model_parallel_group", re.IGNORECASE)
_MOST_OPERATORS = 4000
_MOST_FINDINGS_OF_A_CODE = 3
_MOST_RANKS = 2**20


class _SpoolEntry(NamedTuple):
    """Where a summary is in the temporary file. Entries sort by rank."""

    rank: int
    source: str
    offset: int


def merge(summaries: Iterable[TraceSummary], pp: int | None = None) -> Profile | None:
    """The profile of a job with `pp` pipeline stages, or None if there is no summary.

    A rank's waits are known only once every rank has been seen, so there are two passes. Between
    them the summaries are on disk, so that memory does not grow with the ranks.
    """
    transfers = waits.TransferTimes()
    pipelined = (pp or 1) > 1
    shortest_whole_s = inf
    entries = []
    with tempfile.TemporaryFile() as spool:
        for summary in summaries:
            entries.append(_SpoolEntry(summary.times.rank, summary.source, spool.tell()))
            pickle.dump(summary, spool)
            transfers.add(summary)
            if not summary.cut:
                shortest_whole_s = min(shortest_whole_s, summary.times.window_s)
            if pp is None and _shows_pipeline(summary):
                pipelined = True

        job = None
        left_out: list[Finding] = []
        for entry in sorted(entries):
            spool.seek(entry.offset)
            summary = pickle.load(spool)
            # What is left of a trace that is cut off early would pass for a very fast rank.
            if summary.cut and summary.times.window_s < shortest_whole_s / 2 < inf:
                left_out += map(_note_left_out, summary.findings)
            else:
                job = job or _JobTotals(summary)
                job.add(summary, transfers.waits(summary, pipelined))
    if job is None:
        return None
    job.findings += left_out
    return job.profile(pipelined, pp)


def _note_left_out(finding: Finding) -> Finding:
    if finding.code != Code.TRACE_DAMAGED:
        return finding
    return replace(finding, message=f"{finding.message} It is left out, since so little is left.")


def _shows_pipeline(summary: TraceSummary) -> bool:
    sends = [calls for calls in summary.collectives if calls.kind == SEND_RECV]
    declared = summary.micro_batches or _degree(summary, waits.PIPELINE.search) > 1
    return bool(sends and declared) or any(waits.PIPELINE.search(c.purpose) for c in sends)


def _degree(summary: TraceSummary, matches: Callable[[str], object]) -> int:
    """The size of the largest process group whose description matches."""
    return max((size for name, size in summary.group_sizes.items() if matches(name)), default=1)


def _add(totals: dict[Key, float], more: Mapping[Key, float]) -> None:
    for key, value in more.items():
        totals[key] = totals.get(key, 0) + value


class _JobTotals:
    """Running sums over the traces of one job, which are added in the order of their ranks."""

    def __init__(self, first: TraceSummary) -> None:
        self.first = first
        # By rank.
        self.sources: dict[int, list[str]] = defaultdict(list)
        self.times: dict[int, dict[str, float]] = defaultdict(dict)
        self.seconds: dict[int, dict[str, float]] = defaultdict(dict)
        self.batches: dict[int, Counter[int]] = defaultdict(Counter)
        self.step_waits: dict[int, list[float]] = defaultdict(list)
        # Over all ranks.
        self.collectives: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.operators: dict[ProfiledOperator, OperatorTime] = {}
        self.flops: dict[tuple[str, str | None], float] = {}
        self.sums: dict[str, float] = {}
        self.uncounted: dict[str, float] = {}
        self.synchronisers = Counter[str]()
        self.findings: list[Finding] = []
        self.windows: set[str] = set()
        self.backward: set[bool | None] = set()
        self.micro_batches = 0
        self.lacks_steps = False

    def add(self, summary: TraceSummary, rank_waits: waits.RankWaits) -> None:
        self._check_same_job(summary)
        self.sources[summary.times.rank].append(summary.source)
        self._add_times(summary, rank_waits)
        self._add_work(summary)
        self.synchronisers += summary.synchronisers
        self.windows.add(summary.window)
        self.backward.add(summary.backward)
        self.lacks_steps |= summary.steps is None
        self.micro_batches = max(self.micro_batches, summary.micro_batches or 0)
        self.findings += summary.findings

    def _add_times(self, summary: TraceSummary, rank_waits: waits.RankWaits) -> None:
        times = asdict(replace(summary.times, wait_s=sum(rank_waits.peers.values())))
        rank = times.pop("rank")
        _add(self.times[rank], times)
        _add(self.seconds[rank], summary.seconds)
        # A wait moves out of its collective's part of the waterfall, into a part of its own.
        for part, by_kind in (
            (waterfall_parts.WAIT, rank_waits.peers),
            (waterfall_parts.BUBBLE, rank_waits.bubble),
        ):
            for kind, wait_s in by_kind.items():
                _add(self.seconds[rank], {part: wait_s, waterfall_parts.COMM[kind]: -wait_s})
                self.collectives[kind]["wait_s"] += wait_s
        for calls in summary.collectives:
            totals = self.collectives[calls.kind]
            totals["calls"] += len(calls.durations)
            totals["seconds"] += float(calls.durations.sum() / 1e9)
            totals["exposed_s"] += float(calls.exposed.length.sum() / 1e9)
        self.step_waits[rank] += rank_waits.by_step

    def _add_work(self, summary: TraceSummary) -> None:
        totals = summary.totals
        _add(self.flops, totals.flops)
        _add(self.uncounted, summary.uncounted)
        _add(self.sums, {"unmasked": totals.unmasked, "recomputed": totals.recomputed})
        _add(self.sums, {"counted_s": summary.counted_s, "countable_s": summary.countable_s})
        _add(self.sums, {"steps": summary.steps or 0, "kernels": summary.kernels})
        self.batches[summary.times.rank] += summary.batches
        for call, spent in summary.operators.items():
            add_spent(self.operators, call, spent)
        if len(self.operators) > _MOST_OPERATORS:
            costliest = sorted(self.operators.items(), key=lambda item: -item[1].seconds)
            self.operators = dict(costliest[: _MOST_OPERATORS // 2])

    def _check_same_job(self, summary: TraceSummary) -> None:
        first = self.first
        other = first.source
        same_rank = self.sources.get(summary.times.rank)
        sizes = first.world_size, summary.world_size
        builds = {(card.sm_count, card.capability) for card in (first.card, summary.card) if card}
        if first.on_device != summary.on_device:
            reason = "only one has kernels"
        elif len(builds) > 1:
            reason = "their devices differ"
        elif None not in sizes and sizes[0] != sizes[1]:
            reason = f"they have {sizes[0]} and {sizes[1]} ranks"
        elif same_rank and Path(same_rank[0]).parent != Path(summary.source).parent:
            other = same_rank[0]
            reason = f"both are rank {summary.times.rank}"
        else:
            return
        raise InputError(
            f"{other} and {summary.source} are not traces of one job: {reason}. Report one "
            "at a time."
        )

    def profile(self, pipelined: bool, pp: int | None) -> Profile:
        first = self.first
        ranks = sorted(self.times)

        def mean(totals: Mapping[Key, float]) -> dict[Key, float]:
            return {key: max(0.0, total) / len(ranks) for key, total in totals.items()}

        all_seconds: dict[str, float] = {}
        for rank_seconds in self.seconds.values():
            _add(all_seconds, rank_seconds)
        seconds, means = mean(all_seconds), mean(self.sums)
        window_s = sum(times["window_s"] for times in self.times.values()) / len(ranks)
        stragglers = waits.stragglers(self.step_waits, window_s)
        slow_part = None
        if stragglers:
            slowest = self.seconds[stragglers[0].rank]
            slow_part = max(slowest, key=lambda part: slowest[part] - seconds[part])
        world_size = max(first.world_size or 0, len(ranks))
        missing = sorted(set(range(min(first.world_size or 0, _MOST_RANKS))).difference(ranks))
        stages = pp or _degree(first, waits.PIPELINE.search)
        if stages == 1 and list(self.collectives) == [SEND_RECV]:
            stages = world_size
        collectives = [
            CollectiveTotals(name=kind, **mean(t)) for kind, t in self.collectives.items()
        ]
        return Profile(
            traces=tuple(source for rank in ranks for source in self.sources[rank]),
            ranks=tuple(RankTimes(rank=rank, **self.times[rank]) for rank in ranks),
            world_size=world_size,
            missing_ranks=tuple(missing),
            card=first.card,
            on_device=first.on_device,
            cut=first.cut,
            blind=first.blind,
            backward=None if self.backward == {None} else any(self.backward),
            window="all" if "all" in self.windows else "steps",
            window_s=window_s,
            steps=None if self.lacks_steps else means["steps"],
            step_s=first.step_s,
            kernels=means["kernels"],
            seconds=seconds,
            uncounted=mean(self.uncounted),
            coverage=means["counted_s"] / means["countable_s"] if means["countable_s"] else None,
            flops=mean(self.flops),
            unmasked_flops=means["unmasked"],
            recomputed_flops=means["recomputed"],
            batches=max(self.batches.values(), key=Counter.total),
            operators={
                call: OperatorTime(calls / len(ranks), time_s / len(ranks), kernel)
                for call, (calls, time_s, kernel) in self.operators.items()
            },
            collectives=tuple(sorted(collectives, key=lambda c: -c.exposed_s)),
            synchroniser=next((name for name, _ in self.synchronisers.most_common(1)), None),
            stragglers=stragglers,
            slow_part=slow_part,
            tp=_degree(first, _TENSOR_PARALLEL.fullmatch),
            stages=stages if pipelined and stages > 1 else None,
            micro_batches=self.micro_batches or None,
            findings=(*_first_few(self.findings), *self._rank_findings(missing, world_size)),
        )

    def _rank_findings(self, missing: list[int], world_size: int) -> Iterator[Finding]:
        if missing:
            yield Code.RANKS_UNTRACED.info(
                message=f"{name_ranks(missing)} of {world_size} left no trace here, and the mean "
                "of the others stands in. A wait for a rank that is not here counts as transfer.",
                action="To find a slow rank, or for a pipeline, give the traces of all ranks.",
            )
        if pooled := [rank for rank, sources in self.sources.items() if len(sources) > 1]:
            yield Code.TRACES_POOLED.warning(
                message=f"{name_ranks(pooled)}: there are several traces, and they are added up as "
                "stretches of one job.",
                action="If they are of unlike jobs, give one file. If they are of unlike ranks, "
                "put rank0, rank1 and so on in their names.",
            )


def _first_few(findings: list[Finding]) -> Iterator[Finding]:
    """The first few distinct findings of each code. The last says how many more there are."""
    by_code: dict[str, list[Finding]] = defaultdict(list)
    for finding in dict.fromkeys(findings):
        by_code[finding.code].append(finding)
    for alike in by_code.values():
        shown = alike[:_MOST_FINDINGS_OF_A_CODE]
        if more := len(alike) - len(shown):
            note = f" The like holds for {plural(more, 'more trace')}."
            shown[-1] = replace(shown[-1], message=shown[-1].message + note)
        yield from shown
