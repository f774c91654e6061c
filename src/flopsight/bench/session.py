"""What every part of one benchmark shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from flopsight.bench import window
from flopsight.bench.device import BenchRig
from flopsight.bench.rank_group import RankGroup
from flopsight.reports.results.benchmark import RankSpread, SustainedRate


@dataclass(kw_only=True)
class BenchSession:
    """The device, ranks and settings of a benchmark.

    `tell` shows a status line. `spreads` collects how much the ranks differ in each figure.
    """

    rig: BenchRig
    group: RankGroup
    duration_s: float
    quick: bool
    tell: Callable[[str], None]
    spreads: list[RankSpread] = field(default_factory=list)

    def hold(
        self, name: str, run: window.Operation, work: float, *, settle: bool = True
    ) -> tuple[SustainedRate, float]:
        """`window.sustain` on all ranks. The slowest one's result is a synchronous job's pace."""
        result = window.sustain(
            run,
            self.rig.wait,
            work,
            self.duration_s,
            readings=self.rig.readings,
            gather=self.group.gather,
            settle=settle,
        )
        results = self.group.gather(result)
        if len(results) == 1:
            return result
        self.spreads.append(spread(name, [sustained.rate for sustained, _ in results]))
        return results[self.spreads[-1].slowest]

    def objection(self, reason: str | None) -> str | None:
        """The first reason that any rank has to skip a measurement, so that all skip it."""
        reasons = {rank: text for rank, text in enumerate(self.group.gather(reason)) if text}
        if not reasons:
            return None
        rank = min(reasons)
        if len(reasons) == self.group.size:
            return reasons[rank]
        return f"on rank {rank}, {reasons[rank]}"

    def matmul_room(self) -> int:
        """The most elements for a matmul on any rank: half the memory, at four bytes each."""
        return min(self.group.gather(self.rig.free_bytes())) // 8


def spread(name: str, values: Sequence[float]) -> RankSpread:
    least = min(values)
    return RankSpread(
        name=name,
        values=tuple(values),
        spread=max(values) / least - 1,
        slowest=values.index(least),
        cost=1 - least / fmean(values),
    )
