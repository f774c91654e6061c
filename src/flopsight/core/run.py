"""A metered run as raw work and time, so that it can be scored again.

These types are the lines of a record, and their fields are the stored format: add a field with a
default, and never rename or remove one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from msgspec import Struct, structs

from flopsight.core.finding import Finding
from flopsight.core.ledger import Ledger, Rate
from flopsight.core.peak import Peak


class _Line(Struct, tag_field="kind", tag=str.lower, kw_only=True, omit_defaults=True, gc=False):
    pass


class Basis(_Line, kw_only=True):
    """What one rank's windows are scored with.

    `dtype` is what the matmuls ran in, and `devices` are those that the rank drives. A `stage`
    marks a ledger that covers one pipeline stage alone. `repeated` is work that tensor-parallel
    ranks all do, beyond the first.
    """

    ledger: Ledger | None = None
    peak: Peak | None = None
    dtype: str | None = None
    devices: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    stage: int | None = None
    repeated: tuple[Rate, ...] = ()

    def changed(self, **changes: Any) -> "Basis":
        return structs.replace(self, **changes)


class Window(_Line, kw_only=True):
    """Consecutive steps, up to `end_s` after the attempt began.

    `step_s` is their time back to back, and holds `data_s`, the wait for data, and `blocked_s`,
    the wait for other ranks. `phases` is time outside any step. `counts` are measures.
    """

    end_s: float
    steps: int = 0
    step_s: float = 0.0
    data_s: float = 0.0
    blocked_s: float = 0.0
    micro_batches: int = 0
    counts: dict[str, int | float] = {}
    phases: dict[str, float] = {}
    profiled: bool = False


class Note(_Line, kw_only=True):
    finding: Finding


class End(_Line, kw_only=True):
    """The meter was closed. A record without one is still being written, or was cut short."""

    end_s: float


Line = Basis | Window | Note | End


@dataclass(kw_only=True)
class RankLog:
    """What one process recorded. `started` is in seconds since the Unix epoch."""

    rank: int = 0
    world_size: int = 1
    started: float
    basis: Basis = field(default_factory=Basis)
    windows: list[Window] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    end_s: float | None = None

    def add(self, line: Line) -> None:
        if isinstance(line, Window):
            self.windows.append(line)
        elif isinstance(line, Basis):
            self.basis = line
        elif isinstance(line, Note):
            self.findings.append(line.finding)
        else:
            self.end_s = line.end_s


@dataclass(frozen=True, kw_only=True)
class Run:
    """Each attempt is one start of the job. Calling it reads its ranks, one at a time."""

    source: str | None
    attempts: Sequence[Callable[[], Iterator[RankLog]]]
    findings: tuple[Finding, ...] = ()

    def with_log(self, own: RankLog) -> "Run":
        """The run with a process's log from its memory, which is fresher than its file."""

        def read(attempt: Callable[[], Iterator[RankLog]]) -> Iterator[RankLog]:
            for log in attempt():
                yield own if (log.rank, log.started) == (own.rank, own.started) else log

        return replace(self, attempts=[partial(read, attempt) for attempt in self.attempts])


def merged(windows: Sequence[Window]) -> Window:
    """Windows as one. A measure survives only if every window with work has it."""
    counted = [window.counts for window in windows if window.counts]
    shared = set(counted[0]).intersection(*counted) if counted else set()
    phases: dict[str, float] = {}
    for window in windows:
        if window.phases:
            for name, seconds in window.phases.items():
                phases[name] = phases.get(name, 0.0) + seconds
    return Window(
        end_s=windows[-1].end_s if windows else 0.0,
        steps=sum([window.steps for window in windows]),
        step_s=sum([window.step_s for window in windows]),
        data_s=sum([window.data_s for window in windows]),
        blocked_s=sum([window.blocked_s for window in windows]),
        micro_batches=sum([window.micro_batches for window in windows]),
        counts={name: sum([counts[name] for counts in counted]) for name in sorted(shared)},
        phases=phases,
        profiled=any(window.profiled for window in windows),
    )
