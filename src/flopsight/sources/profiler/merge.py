"""Merging the summaries of a job's traces into one profile."""

import pickle
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from itertools import count
from math import inf
from pathlib import Path
from typing import NamedTuple

from flopsight.core.counters import GpuUsage
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import SEND_RECV
from flopsight.core.quantities import plural
from flopsight.core.rank_names import name_ranks
from flopsight.reports import waterfall_parts
from flopsight.reports.results.breakdown import CollectiveTotals, IdleGap, RankTimes
from flopsight.sources.profiler import waits
from flopsight.sources.profiler.bus_bandwidth import MessageSums
from flopsight.sources.profiler.collective_names import TENSOR_PARALLEL
from flopsight.sources.profiler.gaps import MOST_GAPS
from flopsight.sources.profiler.profile import Profile, Trait
from flopsight.sources.profiler.served_requests import ServedStep
from flopsight.sources.profiler.summary import TraceSummary
from flopsight.sources.profiler.work_totals import WorkTotals, add_to, mean_of

_MOST_FINDINGS_OF_A_CODE = 3
_MOST_RANKS = 2**20
# Ranks with no collective between them run the same kernels, as often to within this share.
_SAME_WORK_TOLERANCE = 0.1


class _SpoolEntry(NamedTuple):
    """Where a summary is in the temporary file. Entries sort by rank."""

    rank: int
    source: str
    offset: int
    has_rank: bool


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
            entries.append(
                _SpoolEntry(summary.times.rank, summary.source, spool.tell(), summary.has_rank)
            )
            pickle.dump(summary, spool)
            transfers.add(summary)
            if not summary.cut:
                shortest_whole_s = min(shortest_whole_s, summary.times.window_s)
            if pp is None and _shows_pipeline(summary):
                pipelined = True

        job = None
        left_out: list[Finding] = []
        offset_of_rank: dict[int, int] = {}
        for entry in sorted(_with_ranks(entries)):
            spool.seek(entry.offset)
            summary = _as_rank(pickle.load(spool), entry.rank)
            # What is left of a trace that is cut off early would pass for a very fast rank.
            if summary.cut and summary.times.window_s < shortest_whole_s / 2 < inf:
                left_out += map(_note_left_out, summary.findings)
            else:
                job = job or _JobTotals(summary, len(entries))
                job.add(summary, transfers, pipelined)
                offset_of_rank.setdefault(entry.rank, entry.offset)
        if job is None:
            return None
        job.findings += left_out
        profile = job.profile(pipelined, pp)
        shown_rank = (profile.stragglers or profile.ranks)[0].rank
        spool.seek(offset_of_rank[shown_rank])
        timeline = pickle.load(spool).step_timeline
    return replace(profile, step_timeline=timeline and timeline._replace(rank=shown_rank))


def _with_ranks(entries: list[_SpoolEntry]) -> list[_SpoolEntry]:
    """Devices whose files give no rank take the free ones, in the order of the files' names."""
    ranked = [entry for entry in entries if entry.has_rank]
    unranked = sorted(set(entries) - set(ranked), key=lambda entry: (entry.source, entry.rank))
    taken = {entry.rank for entry in ranked}
    free = (rank for rank in count() if rank not in taken)
    return ranked + [entry._replace(rank=next(free)) for entry in unranked]


def _as_rank(summary: TraceSummary, rank: int) -> TraceSummary:
    gaps = [replace(gap, rank=rank) for gap in summary.idle_gaps]
    return replace(summary, times=replace(summary.times, rank=rank), idle_gaps=gaps)


def _note_left_out(finding: Finding) -> Finding:
    if finding.code != Code.TRACE_DAMAGED:
        return finding
    return replace(
        finding, message=f"{finding.message} That trace is left out, since so little of it remains."
    )


def _shows_pipeline(summary: TraceSummary) -> bool:
    sends = [calls for calls in summary.collectives if calls.kind == SEND_RECV]
    declared = summary.micro_batches or _degree(summary, waits.PIPELINE.search) > 1
    return bool(sends and declared) or any(waits.PIPELINE.search(c.purpose) for c in sends)


def _may_be_other_run(first: TraceSummary, other: TraceSummary) -> bool:
    """Whether nothing shows that two files are of one job: neither a rank nor a collective."""
    if other.has_rank or other.source == first.source:
        return False
    kinds = {calls.kind for calls in first.collectives}
    return kinds.isdisjoint(calls.kind for calls in other.collectives)


def _work_differs(first: TraceSummary, other: TraceSummary) -> bool:
    difference = abs(first.kernel_count - other.kernel_count)
    has_other_count = difference > _SAME_WORK_TOLERANCE * first.kernel_count
    return has_other_count or first.backward != other.backward


def _degree(summary: TraceSummary, matches: Callable[[str], object]) -> int:
    """The size of the largest process group whose description matches."""
    return max((size for name, size in summary.group_sizes.items() if matches(name)), default=1)


class _JobTotals:
    """Running sums over the traces of one job, which are added in the order of their ranks."""

    def __init__(self, first: TraceSummary, trace_count: int) -> None:
        self.first = first
        self.least_world_size = 2 if first.has_peers else 1
        # By rank.
        self.sources: dict[int, list[str]] = defaultdict(list)
        self.times: dict[int, dict[str, float]] = defaultdict(dict)
        self.seconds: dict[int, dict[str, float]] = defaultdict(dict)
        self.step_waits: dict[int, list[float]] = defaultdict(list)
        # Over all ranks.
        self.collectives: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.messages = MessageSums(usual_group_size=first.world_size or trace_count)
        self.work = WorkTotals()
        self.sums: dict[str, float] = {}
        self.served: dict[ServedStep | None, float] = {}
        self.idle_gaps: list[IdleGap] = []
        self.traits: set[Trait] = set()
        self.has_shapes = False
        self.synchronisers = Counter[str]()
        self.findings: list[Finding] = []
        self.gpu_uses: list[GpuUsage] = []
        self.windows: set[str] = set()
        self.backward: set[bool | None] = set()
        self.micro_batches = 0
        self.lacks_steps = False
        self.may_mix_runs = False

    def add(self, summary: TraceSummary, transfers: waits.TransferTimes, pipelined: bool) -> None:
        self._check_same_job(summary)
        self.sources[summary.times.rank].append(summary.source)
        self._add_times(summary, transfers.waits(summary, pipelined))
        for calls in summary.collectives:
            self.messages.add(calls, transfers.transfer_ns(summary, calls, pipelined))
            self.least_world_size = max(self.least_world_size, int(calls.group_sizes.max()))
        self._add_idle_time(summary)
        self.work.add(summary.work, summary.times.rank)
        if summary.times.rank == self.first.times.rank:
            add_to(self.served, summary.work.served)
        add_to(self.sums, {"steps": summary.steps or 0, "kernels": summary.kernel_count})
        self.traits |= summary.traits
        self.has_shapes |= summary.has_shapes
        self.windows.add(summary.window)
        self.backward.add(summary.backward)
        self.lacks_steps |= summary.steps is None
        self.micro_batches = max(self.micro_batches, summary.micro_batches or 0)
        self.findings += summary.findings
        if summary.gpu_usage:
            self.gpu_uses.append(summary.gpu_usage)

    def _add_times(self, summary: TraceSummary, rank_waits: waits.RankWaits) -> None:
        times = asdict(replace(summary.times, wait_s=sum(rank_waits.peers.values())))
        rank = times.pop("rank")
        add_to(self.times[rank], times)
        add_to(self.seconds[rank], summary.seconds)
        # A wait moves out of its collective's part of the waterfall, into a part of its own.
        for part, by_kind in (
            (waterfall_parts.WAIT, rank_waits.peers),
            (waterfall_parts.BUBBLE, rank_waits.bubble),
        ):
            for kind, wait_s in by_kind.items():
                add_to(self.seconds[rank], {part: wait_s, waterfall_parts.COMM[kind]: -wait_s})
                self.collectives[kind]["wait_s"] += wait_s
        for calls in summary.collectives:
            totals = self.collectives[calls.kind]
            totals["calls"] += len(calls.durations)
            totals["seconds"] += float(calls.durations.sum() / 1e9)
            totals["exposed_s"] += float(calls.exposed.length.sum() / 1e9)
        self.step_waits[rank] += rank_waits.by_step

    def _add_idle_time(self, summary: TraceSummary) -> None:
        idle = summary.idle
        add_to(self.sums, {"long_gaps_s": idle.long_gaps_s, "unseen_s": idle.unseen_s})
        self.synchronisers += idle.synchronisers
        gaps = sorted([*self.idle_gaps, *summary.idle_gaps], key=lambda gap: -gap.seconds)
        self.idle_gaps = gaps[:MOST_GAPS]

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
        elif _may_be_other_run(first, summary) and _work_differs(first, summary):
            reason = "they run different kernels, and have no collective in common"
        else:
            self.may_mix_runs |= _may_be_other_run(first, summary)
            return
        raise InputError(
            f"{other} and {summary.source} are not traces of one job: {reason}. Report one "
            "at a time."
        )

    def profile(self, pipelined: bool, pp: int | None) -> Profile:
        first = self.first
        ranks = sorted(self.times)
        all_seconds: dict[str, float] = {}
        for rank_seconds in self.seconds.values():
            add_to(all_seconds, rank_seconds)
        seconds, means = mean_of(all_seconds, len(ranks)), mean_of(self.sums, len(ranks))
        window_s = sum(times["window_s"] for times in self.times.values()) / len(ranks)
        stragglers = waits.stragglers(self.step_waits, window_s)
        slow_part = None
        if stragglers:
            slowest = self.seconds[stragglers[0].rank]
            slow_part = max(slowest, key=lambda part: slowest[part] - seconds[part])
        world_size = max(first.world_size or 0, len(ranks))
        least_world_size = max(self.least_world_size, ranks[-1] + 1)
        lacks_ranks = first.world_size is None and first.on_device and least_world_size > len(ranks)
        missing = sorted(set(range(min(first.world_size or 0, _MOST_RANKS))).difference(ranks))
        stages = pp or _degree(first, waits.PIPELINE.search)
        if stages == 1 and list(self.collectives) == [SEND_RECV]:
            stages = world_size
        collectives = [
            self.messages.attach_to(_collective_totals(kind, mean_of(sums, len(ranks))), len(ranks))
            for kind, sums in self.collectives.items()
        ]
        return Profile(
            traces=tuple(dict.fromkeys(source for rank in ranks for source in self.sources[rank])),
            ranks=tuple(RankTimes(rank=rank, **self.times[rank]) for rank in ranks),
            world_size=world_size,
            least_world_size=least_world_size if lacks_ranks else None,
            missing_ranks=tuple(missing),
            card=first.card,
            gpu_uses=tuple(self.gpu_uses),
            on_device=first.on_device,
            cut=first.cut,
            blind=first.blind,
            backward=None if self.backward == {None} else any(self.backward),
            traits=frozenset(self.traits),
            window="all" if "all" in self.windows else first.window,
            window_s=window_s,
            steps=None if self.lacks_steps else means["steps"],
            step_basis=first.step_basis,
            step_s=first.step_s,
            served=self.served,
            kernel_count=means["kernels"],
            seconds=seconds,
            long_gaps_s=means["long_gaps_s"],
            idle_gaps=tuple(self.idle_gaps),
            has_shapes=self.has_shapes,
            how_to_record_shapes=first.how_to_record_shapes,
            unseen_s=means["unseen_s"],
            **self.work.profile_fields(len(ranks)),
            collectives=tuple(sorted(collectives, key=lambda c: -c.exposed_s)),
            synchroniser=next((name for name, _ in self.synchronisers.most_common(1)), None),
            stragglers=stragglers,
            slow_part=slow_part,
            tp=_degree(first, TENSOR_PARALLEL.fullmatch),
            stages=stages if pipelined and stages > 1 else None,
            micro_batches=self.micro_batches or None,
            findings=(*_first_few(self.findings), *self._rank_findings(missing, world_size)),
        )

    def _rank_findings(self, missing: list[int], world_size: int) -> Iterator[Finding]:
        if missing:
            yield Code.RANKS_UNTRACED.info(
                message=f"{name_ranks(missing)} of {world_size} left no trace here, so the mean of "
                "the other ranks is used instead. Waiting for a missing rank counts as transfer "
                "time.",
                action="To find a slow rank, or for a pipeline, give the traces of all ranks.",
            )
        if self.may_mix_runs:
            yield Code.TRACES_POOLED.warning(
                message="These files are assumed to be the ranks of one job, though they have no "
                "rank in their names and no collective in common.",
                action="If they are separate runs, report one, or give two to `flopsight compare`.",
            )
        if pooled := [rank for rank, sources in self.sources.items() if len(sources) > 1]:
            yield Code.TRACES_POOLED.warning(
                message=f"{name_ranks(pooled)}: there are several traces, and they are added up as "
                "periods of one job.",
                action="If they are from different jobs, give one file. If they are from different "
                "ranks, put rank0, rank1 and so on in their names.",
            )


def _collective_totals(kind: str, means: dict[str, float]) -> CollectiveTotals:
    return CollectiveTotals(
        name=kind,
        calls=means["calls"],
        seconds=means["seconds"],
        exposed_s=means["exposed_s"],
        wait_s=means["wait_s"],
    )


def _first_few(findings: list[Finding]) -> Iterator[Finding]:
    """The first few distinct findings of each code. The last says how many more there are."""
    by_code: dict[str, list[Finding]] = defaultdict(list)
    for finding in dict.fromkeys(findings):
        by_code[finding.code].append(finding)
    for alike in by_code.values():
        shown = alike[:_MOST_FINDINGS_OF_A_CODE]
        if more := len(alike) - len(shown):
            note = f" The same applies to {plural(more, 'more trace')}."
            shown[-1] = replace(shown[-1], message=shown[-1].message + note)
        yield from shown
