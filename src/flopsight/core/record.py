"""A metered run as raw work and time, so that it can be scored again.

These types are the lines of a record, and their fields are the stored format: add a field with a
default, and never rename or remove one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter, itemgetter, mul
from typing import Any

from msgspec import Struct, structs

from flopsight.core.counters import THROTTLED
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.footprint import Storage
from flopsight.core.ledger import Ledger, Rate
from flopsight.core.peak import Memory, Peak
from flopsight.core.work import Audit, Role, Work, component_key, summed_work, total_audit

# Of a server that gives no hint of its own.
USUAL_CONTEXT = 1024


class _Line(Struct, tag_field="kind", tag=str.lower, kw_only=True, omit_defaults=True, gc=False):
    pass


class Basis(_Line, kw_only=True):
    """What one rank's intervals are scored with.

    `dtype` is what the matmuls ran in, and `devices` are those that the rank drives. A `stage`
    marks a ledger that covers one pipeline stage alone. `repeated` is work that tensor-parallel
    ranks all do, beyond the first. `batch_id` is a checksum of the rank's first batch. If
    the trained model was `observed`, its FLOPs are in each interval's work, not in the ledger.
    Unless the `dtype_is_given` by the user, the peak follows the dtypes of that work.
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
    batch_id: int | None = None
    observed: bool = False
    dtype_is_given: bool = False

    def changed(self, **changes: Any) -> "Basis":
        return structs.replace(self, **changes)


class Component(_Line, kw_only=True):
    """One model in one role. A later line with the same name and role replaces this one."""

    name: str
    role: Role
    ledger: Ledger

    @property
    def key(self) -> str:
        return component_key(self.role, self.name)


class Interval(_Line, tag="window", kw_only=True):
    """Consecutive steps, up to `end_s` after the attempt began.

    `step_s` is their time back to back, and holds `data_s`, the wait for data, and `blocked_s`,
    the wait for other ranks. `phases` is time outside any step. `counts` are measures. `device`
    holds the means of the device's own readings, and the share of time `throttled.` for a reason.
    `work` is by component. On a device, the meter's overhead is inside `observed` steps' time.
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
    device: dict[str, float] | None = None
    work: dict[str, Work] = {}
    audit: Audit | None = None
    observed: bool = False

    @property
    def training_s(self) -> float:
        """The steps' time without frozen models and generation, which may come in bursts."""
        return max(0.0, self.step_s - sum([part.seconds for part in self.work.values()]))


class Serving(_Line, kw_only=True):
    """What `Served` lines are scored with. `engine` is vllm, sglang, llamacpp or generate.

    `devices` are those of all engines, and `context` and `weight_dtype` are the user's own.
    `assumptions` say what the server does not expose. A `lumpy` one counts tokens only as requests
    end.
    """

    engine: str
    server: str | None = None
    served_name: str | None = None
    prefill: Ledger | None = None
    decode: Ledger | None = None
    storage: Storage | None = None
    peak: Peak | None = None
    memory: Memory | None = None
    engines: int = 1
    devices: int = 1
    tp: int = 1
    context: int | None = None
    weight_dtype: str | None = None
    lumpy: bool = False
    assumptions: tuple[str, ...] = ()

    def changed(self, **changes: Any) -> "Serving":
        return structs.replace(self, **changes)


class Served(_Line, kw_only=True):
    """`seconds` of inference, up to `end_s`. Totals are of all engines, and unknown is None.

    `prompt_tokens` were computed, for so many `prompts`, and `cached_tokens` were not. `running` is
    the mean of the sequences in work, which a `loaded` stretch had at both ends. `context` is their
    mean length, unless `guessed`. A meter knows its `sequences`: each is prompt tokens, cached
    ones, decoded ones, an encoder's, and how often it came.
    """

    end_s: float
    seconds: float
    prompt_tokens: float = 0
    cached_tokens: float = 0
    prompts: float | None = None
    decoded_tokens: float = 0
    passes: float | None = None
    running: float = 0
    busy_engines: int | None = None
    waiting: float | None = None
    loaded: bool = False
    context: float | None = None
    guessed: bool = False
    prefill_s: float | None = None
    prefill_passes: int = 0
    sequences: tuple[tuple[int, int, int, int, int], ...] = ()


class Note(_Line, kw_only=True):
    finding: Finding


class End(_Line, kw_only=True):
    """The meter was closed. A record without one is still being written, or was cut short."""

    end_s: float


Line = Basis | Component | Interval | Serving | Served | Note | End


@dataclass(kw_only=True)
class RankLog:
    """What one process recorded. `started` is in seconds since the Unix epoch.

    The ranks of one attempt have the same `attempt_id`.
    """

    rank: int = 0
    world_size: int = 1
    started: float
    attempt_id: str | None = None
    basis: Basis = field(default_factory=Basis)
    intervals: list[Interval] = field(default_factory=list)
    components: dict[str, Component] = field(default_factory=dict)
    serving: Serving | None = None
    served: list[Served] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    end_s: float | None = None

    def add(self, line: Line) -> None:
        if isinstance(line, Interval):
            self.intervals.append(line)
        elif isinstance(line, Basis):
            self.basis = line
        elif isinstance(line, Component):
            self.components[line.key] = line
        elif isinstance(line, Served):
            self.served.append(line)
        elif isinstance(line, Serving):
            self.serving = line
        elif isinstance(line, Note):
            self.findings.append(line.finding)
        else:
            self.end_s = line.end_s


@dataclass(frozen=True, kw_only=True)
class Record:
    """Each attempt is one start of the job. Calling it reads its ranks, one at a time."""

    source: str | None
    attempts: Sequence[Callable[[], Iterator[RankLog]]]
    findings: tuple[Finding, ...] = ()
    profiles: tuple[str, ...] = ()

    def stages(self) -> int | None:
        """The degree of pipeline parallelism, if the meter knew of any."""
        first = next(self.attempts[-1](), None)
        return first.basis.pp if first and first.basis.pp > 1 else None

    def inference(self) -> RankLog | None:
        """The latest attempt's first rank, if it served or generated and never trained."""
        first = next(self.attempts[-1](), None) if self.attempts else None
        trained = first and any(interval.steps for interval in first.intervals)
        return first if first and (first.serving or first.served) and not trained else None

    def with_log(self, own: RankLog) -> "Record":
        """The run with a process's log from its memory, which is fresher than its file."""

        def read(attempt: Callable[[], Iterator[RankLog]]) -> Iterator[RankLog]:
            for log in attempt():
                yield own if (log.rank, log.started) == (own.rank, own.started) else log

        return replace(self, attempts=[partial(read, attempt) for attempt in self.attempts])


def check_layout(world_size: int, tp: int, pp: int, cp: int) -> None:
    if world_size % (tp * pp * cp):
        raise InputError(
            f"tp {tp} × pp {pp} × cp {cp} does not divide the job's ranks, which are {world_size}. "
            "For one process that drives several devices, give their number alone."
        )


def merged(intervals: Sequence[Interval]) -> Interval:
    """Intervals as one. A measure survives only if every interval with work has it."""
    counted = [interval.counts for interval in intervals if interval.counts]
    sums = {}
    for name in sorted(counted[0]) if counted else ():
        with suppress(KeyError):
            sums[name] = sum(map(itemgetter(name), counted))
    phases: dict[str, float] = {}
    for interval in intervals:
        if interval.phases:
            for name, seconds in interval.phases.items():
                phases[name] = phases.get(name, 0.0) + seconds
    return Interval(
        end_s=intervals[-1].end_s if intervals else 0.0,
        steps=sum([interval.steps for interval in intervals]),
        step_s=sum([interval.step_s for interval in intervals]),
        data_s=sum([interval.data_s for interval in intervals]),
        blocked_s=sum([interval.blocked_s for interval in intervals]),
        micro_batches=sum([interval.micro_batches for interval in intervals]),
        counts=sums,
        phases=phases,
        profiled=any(map(attrgetter("profiled"), intervals)),
        work=summed_work([interval.work for interval in intervals if interval.work]),
        audit=total_audit([interval.audit for interval in intervals]),
        device=_mean_readings(
            [interval for interval in intervals if interval.device and interval.step_s]
        ),
    )


def _mean_readings(intervals: Sequence[Interval]) -> dict[str, float] | None:
    """Means over time. A reason for throttling that is absent had a share of none."""
    readings: list[Any] = [interval.device for interval in intervals]
    times = [interval.step_s for interval in intervals]
    means = {}
    for name in sorted(set().union(*readings)):
        values = [reading.get(name) for reading in readings]
        weights = times
        if None in values:
            known = [value is not None or name.startswith(THROTTLED) for value in values]
            weights, values = list(map(mul, times, known)), [value or 0 for value in values]
        means[name] = sum(map(mul, values, weights)) / (sum(weights) or 1)
    return means or None
