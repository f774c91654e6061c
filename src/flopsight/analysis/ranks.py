"""One attempt's ranks as one job."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from flopsight.analysis import timeline
from flopsight.core.finding import Finding
from flopsight.core.measures import FLOPS, Counts, divide
from flopsight.core.run import Basis, RankLog, Window, merged


@dataclass(frozen=True)
class Rank:
    """A rank's windows summed, so that a thousand ranks fit in memory."""

    number: int
    whole: Window
    steady: Window


@dataclass(kw_only=True)
class Attempt:
    """`lead` is the first rank that saw the batches, and its clock stands for the job's."""

    lead: RankLog
    basis: Basis
    ranks: list[Rank] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def num_devices(self) -> int:
        return self.lead.world_size * self.basis.devices

    @property
    def wall_s(self) -> float:
        return self.lead.end_s or max((w.end_s for w in self.lead.windows), default=0.0)

    def total_counts(self) -> Counts:
        return self._global([rank.whole.counts for rank in self.ranks])

    def steady_counts(self, steps: int) -> Counts:
        """The work of `steps` steady steps. Ranks cut their windows at different ones."""
        windows = [rank.steady for rank in self.ranks if rank.steady.steps]
        return self._global(
            [{name: divide(n * steps, w.steps) for name, n in w.counts.items()} for w in windows]
        )

    def _global(self, counts: Sequence[Counts]) -> Counts:
        """The mean of the ranks that counted, times the number of distinct batches.

        That takes shared tokens once, whether every pipeline stage counted them or only the first,
        and stands in for ranks that left no record. `flops` are each rank's own.
        """
        whole = merged([Window(end_s=0, counts=dict(c)) for c in counts]).counts
        counted, world = sum(map(bool, counts)), self.lead.world_size
        sharing = self.basis.tp * self.basis.cp * self.basis.pp
        return {
            name: divide(n * world, counted * (1 if name == FLOPS else sharing))
            for name, n in whole.items()
        }


def gather(logs: Iterable[RankLog]) -> Attempt | None:
    attempt: Attempt | None = None
    ranks: list[Rank] = []
    findings: dict[Finding, None] = {}
    for log in logs:
        warm_up, steady, other = timeline.split(log.windows)
        body = merged(steady)
        rank = Rank(log.rank, merged([*warm_up, body, *other]), body)
        if attempt is None or (rank.whole.counts and not any(r.whole.counts for r in ranks)):
            attempt = Attempt(lead=log, basis=log.basis)
        ranks.append(rank)
        findings |= dict.fromkeys(log.findings)
    if attempt is not None:
        attempt.ranks, attempt.findings = ranks, list(findings)
    return attempt
