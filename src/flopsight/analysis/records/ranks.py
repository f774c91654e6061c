"""The ranks of one attempt, combined into one job.

An attempt is one start of a job. A job that was restarted has several, with a log for each rank.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from flopsight.analysis.records.warmup import IntervalKinds, classify_intervals
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import join_ledgers
from flopsight.core.measures import FLOPS, PADDED, TOKENS, Counts, divide
from flopsight.core.record import Component, Interval, RankLog, TrainingBasis, merge_intervals
from flopsight.core.work import WorkByComponent, scale_work, sum_work_by_component

_MOST_VARIANCE_SAMPLES = 64


@dataclass(frozen=True, kw_only=True)
class RankSummary:
    """The sums of one rank's intervals, so that a thousand ranks fit in memory.

    A rank is busy when it is not waiting for other ranks. `busy_variance` is the variance of its
    mean busy time in a steady step.
    """

    number: int
    basis: TrainingBasis
    whole: Interval
    steady: Interval
    ended: bool
    busy_variance: float


@dataclass(kw_only=True)
class JobAttempt:
    """One start of a job, over all its ranks.

    The `lead` is the first rank that saw the batches. Its clock stands for the job's, and only its
    log is kept whole.
    """

    lead: RankSummary
    lead_log: RankLog
    basis: TrainingBasis
    ranks: list[RankSummary]
    components: list[Component]
    findings: list[Finding]

    @cached_property
    def lead_intervals(self) -> IntervalKinds:
        """The lead's intervals, sorted into warm-up, steady steps, stalls and the rest."""
        return classify_intervals(self.lead_log.intervals)

    @property
    def world_size(self) -> int:
        return self.lead_log.world_size

    @property
    def num_devices(self) -> int:
        return self.world_size * self.basis.devices

    @property
    def wall_s(self) -> float:
        log = self.lead_log
        return log.end_s or max((interval.end_s for interval in log.intervals), default=0.0)

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.world_size)) - {rank.number for rank in self.ranks})

    def total_counts(self) -> Counts:
        return self._job_counts(
            [_counts_of_steps(rank.whole, self._total_steps(rank)) for rank in self.ranks]
        )

    def total_work(self) -> WorkByComponent:
        return self._job_work([(rank.whole, self._total_steps(rank)) for rank in self.ranks])

    def steady_interval(self) -> Interval:
        """The lead's steady steps, with the work that all ranks do in as many steps.

        The other ranks' work is scaled, since each rank cuts its intervals at different steps.
        """
        steady = self.lead.steady
        counts: Counts = {}
        work: WorkByComponent = {}
        if steps := steady.steps:
            counts = self._job_counts(
                [_counts_of_steps(r.steady, steps) if r.steady.steps else {} for r in self.ranks]
            )
            work = self._job_work([(rank.steady, steps) for rank in self.ranks])
        return Interval(
            end_s=steady.end_s,
            steps=steps,
            step_s=steady.step_s,
            data_s=steady.data_s,
            counts=dict(counts),
            work=dict(work),
        )

    def _total_steps(self, rank: RankSummary) -> int:
        """A log with no end stops at any step, so it is taken to go as far as the lead's."""
        return rank.whole.steps if rank.ended and self.lead.ended else self.lead.whole.steps

    def _job_work(self, intervals_and_steps: Sequence[tuple[Interval, int]]) -> WorkByComponent:
        """The work of all ranks, given each one's interval and the steps to scale it to.

        The mean of its pipeline stage stands in for a missing rank. If a later stage sees no
        padding, it takes the first stage's share of real tokens.
        """
        lead_real_share = _real_token_share(self.lead.whole)
        by_stage: dict[int | None, list[WorkByComponent]] = defaultdict(list)
        for rank, (interval, steps) in zip(self.ranks, intervals_and_steps, strict=True):
            work: WorkByComponent = interval.work
            if not work:
                continue
            if interval.steps not in (0, steps):
                work = scale_work(work, steps, interval.steps)
            if rank.basis.stage and _real_token_share(interval) == 1 and lead_real_share < 1:
                work = scale_work(work, lead_real_share)
            by_stage[rank.basis.stage].append(work)
        return sum_work_by_component(
            scale_work(sum_work_by_component(works), self._ranks_in_stage(stage), len(works))
            for stage, works in by_stage.items()
        )

    def _ranks_in_stage(self, stage: int | None) -> int:
        """Ranks that describe the whole model name no stage. They are all that are in no other."""
        ranks_per_stage = self.world_size // self.basis.pp
        if stage is not None:
            return ranks_per_stage
        named_stages = {rank.basis.stage for rank in self.ranks} - {None}
        return self.world_size - ranks_per_stage * len(named_stages)

    def _job_counts(self, counts_by_rank: Sequence[Counts]) -> Counts:
        """The mean of the ranks that counted, times the number of distinct batches.

        That takes shared tokens once, whether every pipeline stage counted them or only the first,
        and stands in for ranks that left no record. The earliest stage has the last word, since a
        later one may not see the padding. `flops` are each rank's own, and are never shared.
        """
        by_stage: dict[int, list[Counts]] = defaultdict(list)
        for rank, counts in zip(self.ranks, counts_by_rank, strict=True):
            if counts:
                by_stage[rank.basis.stage or 0].append(counts)
        ranks_per_batch = self.basis.tp * self.basis.cp * self.basis.pp
        job: dict[str, int | float] = {}
        for stage in sorted(by_stage, reverse=True):
            for name, amount in sum_counts(by_stage[stage]).items():
                job[name] = divide(amount * self.world_size, len(by_stage[stage]) * ranks_per_batch)
        if FLOPS in job:
            flops = [counts[FLOPS] for counts in counts_by_rank if FLOPS in counts]
            job[FLOPS] = divide(sum(flops) * self.world_size, len(flops))
        return job


def _real_token_share(interval: Interval) -> float:
    positions = interval.counts.get(PADDED + TOKENS)
    return (interval.counts.get(TOKENS) or positions) / positions if positions else 1.0


def sum_counts(all_counts: Iterable[Counts]) -> Counts:
    return merge_intervals([Interval(end_s=0, counts=dict(counts)) for counts in all_counts]).counts


def _counts_of_steps(interval: Interval, steps: int) -> Counts:
    if interval.steps in (0, steps):
        return interval.counts
    return {name: divide(n * steps, interval.steps) for name, n in interval.counts.items()}


def combine_ranks(logs: Iterable[RankLog]) -> JobAttempt | None:
    """The attempt that these logs are of, or None if there are none. They are read one by one."""
    lead_log: RankLog | None = None
    lead_saw_batches = False
    ranks: list[RankSummary] = []
    findings: dict[Finding, None] = {}
    components: dict[object, Component] = {}
    for log in logs:
        rank = _summarize(log)
        ranks.append(rank)
        if lead_log is None or (rank.whole.counts and not lead_saw_batches):
            lead_log = log
            lead_saw_batches = bool(rank.whole.counts)
        findings |= dict.fromkeys(log.findings)
        for component in log.components.values():
            components[component.key, component.ledger.origin, component.ledger.gaps] = component
        del log  # Freed before the next is read, its memory is reused while still in the cache.
    if lead_log is None:
        return None
    return JobAttempt(
        lead=next(rank for rank in ranks if rank.number == lead_log.rank),
        lead_log=lead_log,
        basis=_with_mean_peak(_whole_model_basis(lead_log.basis, ranks), ranks),
        ranks=ranks,
        components=list(components.values()),
        findings=list(findings),
    )


def _summarize(log: RankLog) -> RankSummary:
    kinds = classify_intervals(log.intervals)
    steady = merge_intervals(kinds.steady)
    return RankSummary(
        number=log.rank,
        basis=log.basis,
        whole=merge_intervals(
            [*kinds.warm_up, steady, *kinds.stalls, *kinds.other, *kinds.observed]
        ),
        steady=steady,
        ended=log.end_s is not None,
        busy_variance=_busy_variance(kinds.steady) if log.world_size > 1 else 0.0,
    )


def _busy_variance(steady: Sequence[Interval]) -> float:
    sample = steady[:: len(steady) // _MOST_VARIANCE_SAMPLES + 1]
    busy_s = [(interval.step_s - interval.blocked_s) / interval.steps for interval in sample]
    return float(np.var(busy_s, ddof=1)) / len(busy_s) if len(busy_s) > 2 else float("inf")


def _whole_model_basis(lead: TrainingBasis, ranks: Sequence[RankSummary]) -> TrainingBasis:
    """The ledgers of the pipeline's stages as one, unless some rank has the whole model's."""
    stages = {rank.basis.stage: rank.basis for rank in reversed(ranks) if rank.basis.ledger}
    if whole := stages.pop(None, None):
        return _with_observed_stages(lead if lead.stage is None and lead.ledger else whole, stages)
    if not stages:
        return lead
    parts = [stages[stage] for stage in sorted(stages, key=lambda stage: stage or 0)]
    ledger = join_ledgers([part.ledger for part in parts if part.ledger])
    gaps = [
        f"pipeline stage {n}, whose FLOPs are not known" for n in range(lead.pp) if n not in stages
    ]
    return lead.changed(
        ledger=replace(ledger, gaps=(*ledger.gaps, *gaps)),
        repeated=tuple(rate for part in parts for rate in part.repeated),
        stage=None,
    )


def _with_observed_stages(
    whole: TrainingBasis, stages: Mapping[int | None, TrainingBasis]
) -> TrainingBasis:
    """The whole model's basis, switched to observed work if any stage is counted that way.

    A stage that trains all its weights counts the whole model by its config. It cannot know that
    another stage has frozen some.
    """
    observed = next((basis for basis in stages.values() if basis.observed), None)
    if whole.observed or not (observed and observed.ledger and whole.ledger):
        return whole
    ledger = replace(
        observed.ledger,
        params=whole.ledger.params,
        active_params=whole.ledger.active_params,
        trainable_params=None,
        formulas={},
    )
    return whole.changed(ledger=ledger, observed=True)


def _with_mean_peak(basis: TrainingBasis, ranks: Sequence[RankSummary]) -> TrainingBasis:
    """The basis with the mean of the ranks' peaks, if they run on unlike devices."""
    peaks = [rank.basis.peak for rank in ranks if rank.basis.peak]
    names = sorted({peak.device_name or "" for peak in peaks})
    if basis.peak is None or len(names) < 2:
        return basis
    mixed = Code.MIXED_DEVICES.info(
        message=f"The ranks run on different devices: {', '.join(names)}. The peak is their mean.",
        action="Unless the work is split to match, the slowest device sets the pace.",
    )
    peak = replace(
        basis.peak,
        device=None,
        device_name=" and ".join(names),
        flops_per_s=fmean(peak.flops_per_s for peak in peaks),
        sustained_flops_per_s=None,
        by_dtype={
            dtype: fmean(peak.by_dtype[dtype] for peak in peaks)
            for dtype in basis.peak.by_dtype
            if all(dtype in peak.by_dtype for peak in peaks)
        },
        findings=(*basis.peak.findings, mixed),
    )
    return basis.changed(peak=peak)
