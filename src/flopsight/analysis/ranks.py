"""One attempt's ranks as one job."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, variance

from flopsight.analysis import warmup
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import joined
from flopsight.core.measures import FLOPS, PADDED, TOKENS, Counts, divide
from flopsight.core.record import Basis, Component, Interval, RankLog, merged
from flopsight.core.work import ComponentWork, scaled_work, summed_work

_MOST_SAMPLES = 64


@dataclass(frozen=True, kw_only=True)
class Rank:
    """A rank's intervals summed, so that a thousand ranks fit in memory.

    `busy_variance` is that of the mean time in a steady step that it did not wait for other ranks.
    """

    number: int
    basis: Basis
    whole: Interval
    steady: Interval
    ended: bool
    busy_variance: float


@dataclass(kw_only=True)
class Attempt:
    """`lead` is the first rank that saw the batches, and its clock stands for the job's."""

    lead: RankLog
    basis: Basis
    ranks: list[Rank] = field(default_factory=list)
    components: list[Component] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def num_devices(self) -> int:
        return self.lead.world_size * self.basis.devices

    @property
    def wall_s(self) -> float:
        return self.lead.end_s or max((w.end_s for w in self.lead.intervals), default=0.0)

    @property
    def own(self) -> Rank:
        return next(rank for rank in self.ranks if rank.number == self.lead.rank)

    @property
    def missing(self) -> list[int]:
        return sorted({*range(self.lead.world_size)} - {rank.number for rank in self.ranks})

    def total_counts(self) -> Counts:
        """A record with no end stops at any step, so it is taken as far as the lead's goes."""
        own = self.own
        return self._job_counts(
            [
                rank.whole.counts
                if rank.ended and own.ended
                else _counts_of_steps(own.whole.steps, rank.whole)
                for rank in self.ranks
            ]
        )

    def steady_counts(self, steps: int) -> Counts:
        """The work of `steps` steady steps. Ranks cut their intervals at different ones."""
        return self._job_counts(
            [_counts_of_steps(steps, r.steady) if r.steady.steps else {} for r in self.ranks]
        )

    def total_work(self) -> ComponentWork:
        own = self.own
        return self._job_work(
            [
                (rank.whole, rank.whole.steps if rank.ended and own.ended else own.whole.steps)
                for rank in self.ranks
            ]
        )

    def steady_work(self, steps: int) -> ComponentWork:
        return self._job_work([(rank.steady, steps) for rank in self.ranks])

    def _job_work(self, parts: Sequence[tuple[Interval, int]]) -> ComponentWork:
        """Each rank's own work, for so many steps. The mean of its stage stands in for a missing
        rank. If a later stage sees no padding, the first one's share of real tokens is taken."""
        by_stage: dict[int | None, list[ComponentWork]] = {}
        for rank, (interval, steps) in zip(self.ranks, parts, strict=True):
            if work := interval.work:
                if interval.steps not in (0, steps):
                    work = scaled_work(work, steps, interval.steps)
                if rank.basis.stage and _real_share(interval) == 1 and self._real_share() < 1:
                    work = scaled_work(work, self._real_share())
                by_stage.setdefault(rank.basis.stage, []).append(work)
        return summed_work(
            scaled_work(summed_work(own), self._ranks_in(stage), len(own))
            for stage, own in by_stage.items()
        )

    def _ranks_in(self, stage: int | None) -> int:
        """Ranks that describe the whole model name no stage. They are all that are in no other."""
        ranks_per_stage = self.lead.world_size // self.basis.pp
        if stage is not None:
            return ranks_per_stage
        named_stages = {rank.basis.stage for rank in self.ranks} - {None}
        return self.lead.world_size - ranks_per_stage * len(named_stages)

    def _real_share(self) -> float:
        return _real_share(self.own.whole)

    def _job_counts(self, counts: Sequence[Counts]) -> Counts:
        """The mean of the ranks that counted, times the number of distinct batches.

        That takes shared tokens once, whether every pipeline stage counted them or only the first,
        and stands in for ranks that left no record. The earliest stage has the last word, since a
        later one may not see the padding. `flops` are each rank's own.
        """
        world, basis = self.lead.world_size, self.basis
        by_stage: dict[int, list[Counts]] = {}
        for rank, own in zip(self.ranks, counts, strict=True):
            if own:
                by_stage.setdefault(rank.basis.stage or 0, []).append(own)
        whole: dict[str, int | float] = {}
        for stage in sorted(by_stage, reverse=True):
            # tp × cp × pp ranks see the same batch.
            ranks_counted = len(by_stage[stage]) * basis.tp * basis.cp * basis.pp
            whole |= {
                name: divide(n * world, ranks_counted)
                for name, n in summed(by_stage[stage]).items()
            }
        if FLOPS in whole:
            priced = [own[FLOPS] for own in counts if FLOPS in own]
            whole[FLOPS] = divide(sum(priced) * world, len(priced))
        return whole


def _real_share(interval: Interval) -> float:
    positions = interval.counts.get(PADDED + TOKENS)
    return (interval.counts.get(TOKENS) or positions) / positions if positions else 1.0


def summed(counts: Iterable[Counts]) -> Counts:
    return merged([Interval(end_s=0, counts=dict(each)) for each in counts]).counts


def _counts_of_steps(steps: int, interval: Interval) -> Counts:
    if interval.steps in (0, steps):
        return interval.counts
    return {name: divide(n * steps, interval.steps) for name, n in interval.counts.items()}


def gather(logs: Iterable[RankLog]) -> Attempt | None:
    lead: RankLog | None = None
    ranks: list[Rank] = []
    findings: dict[Finding, None] = {}
    components: dict[object, Component] = {}
    counted = False
    for log in logs:
        warm_up, steady, stalls, other, observed = warmup.split(log.intervals)
        body = merged(steady)
        whole = merged([*warm_up, body, *stalls, *other, *observed])
        if lead is None or (whole.counts and not counted):
            lead, counted = log, bool(whole.counts)
        ranks.append(
            Rank(
                number=log.rank,
                basis=log.basis,
                whole=whole,
                steady=body,
                ended=log.end_s is not None,
                busy_variance=_busy_variance(steady) if log.world_size > 1 else 0.0,
            )
        )
        findings |= dict.fromkeys(log.findings)
        components |= {
            (each.key, each.ledger.origin, each.ledger.gaps): each
            for each in log.components.values()
        }
    if lead is None:
        return None
    basis = _with_mean_peak(_whole_model(lead.basis, ranks), ranks)
    return Attempt(
        lead=lead,
        basis=basis,
        ranks=ranks,
        components=list(components.values()),
        findings=list(findings),
    )


def _busy_variance(steady: Sequence[Interval]) -> float:
    sample = steady[:: len(steady) // _MOST_SAMPLES + 1]
    busy = [(interval.step_s - interval.blocked_s) / interval.steps for interval in sample]
    return variance(busy) / len(busy) if len(busy) > 2 else float("inf")


def _whole_model(lead: Basis, ranks: Sequence[Rank]) -> Basis:
    """The ledgers of the pipeline's stages as one, unless some rank has the whole model's."""
    stages = {rank.basis.stage: rank.basis for rank in reversed(ranks) if rank.basis.ledger}
    if whole := stages.pop(None, None):
        return _with_observed_stages(lead if lead.stage is None and lead.ledger else whole, stages)
    if not stages:
        return lead
    parts = [stages[stage] for stage in sorted(stages, key=lambda stage: stage or 0)]
    ledger = joined([part.ledger for part in parts if part.ledger])
    lost = [f"pipeline stage {n}, which has no count" for n in range(lead.pp) if n not in stages]
    return lead.changed(
        ledger=replace(ledger, gaps=(*ledger.gaps, *lost)),
        repeated=tuple(rate for part in parts for rate in part.repeated),
        stage=None,
    )


def _with_observed_stages(whole: Basis, stages: Mapping[int | None, Basis]) -> Basis:
    """A stage that trains all its weights counts the whole model by its config. It cannot know
    that another stage has frozen some, and in that case every stage's observed work is counted."""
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


def _with_mean_peak(basis: Basis, ranks: Sequence[Rank]) -> Basis:
    peaks = [rank.basis.peak for rank in ranks if rank.basis.peak]
    names = sorted({peak.device_name or "" for peak in peaks})
    if basis.peak is None or len(names) < 2:
        return basis
    mixed = Code.MIXED_DEVICES.info(
        message=f"The ranks run on unlike devices: {', '.join(names)}. The peak is their mean.",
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
