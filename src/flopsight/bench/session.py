"""What every part of one benchmark shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from flopsight.bench import window
from flopsight.bench.device import Rig
from flopsight.bench.rank_group import Group
from flopsight.reports.results.benchmark import Held, Spread


@dataclass(kw_only=True)
class Session:
    """`tell` is given what is being measured. `spreads` grow as figures are compared by rank."""

    rig: Rig
    group: Group
    duration_s: float
    quick: bool
    tell: Callable[[str], None]
    spreads: list[Spread] = field(default_factory=list)

    def hold(
        self, name: str, run: window.Run, work: float, *, settle: bool = True
    ) -> tuple[Held, float]:
        """The window of the slowest rank, which is the pace of a synchronous job."""
        own = window.hold(
            run,
            self.rig.wait,
            work,
            self.duration_s,
            readings=self.rig.readings,
            gather=self.group.gather,
            settle=settle,
        )
        everyones = self.group.gather(own)
        if len(everyones) == 1:
            return own
        self.spreads.append(spread(name, [held.rate for held, _ in everyones]))
        return everyones[self.spreads[-1].slowest]

    def objection(self, own: str | None) -> str | None:
        """The first that any rank has, so that all leave out the same things."""
        found = [(rank, said) for rank, said in enumerate(self.group.gather(own)) if said]
        if found and len(found) < self.group.size:
            return f"on rank {found[0][0]}, {found[0][1]}"
        return found[0][1] if found else None


def spread(name: str, values: Sequence[float]) -> Spread:
    least = min(values)
    return Spread(
        name=name,
        values=tuple(values),
        spread=max(values) / least - 1,
        slowest=values.index(least),
        cost=1 - least / fmean(values),
    )
