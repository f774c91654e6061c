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
from flopsight.core.device_bytes import StorageBits
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.ledger import Ledger, Rate
from flopsight.core.literals import Role
from flopsight.core.peak import DeviceMemory, Peak
from flopsight.core.work import (
    CountAudit,
    WorkTotals,
    component_key,
    sum_work_by_component,
    total_audit,
)

# The context length that is assumed for a server that gives no hint of its own.
USUAL_CONTEXT = 1024


class _Line(Struct, tag_field="kind", kw_only=True, omit_defaults=True, gc=False):
    """One line of a record. Its class's `tag` is stored as its `kind`."""


class TrainingBasis(_Line, tag="basis", kw_only=True):
    """The model, peak and parallel layout that one rank's intervals are scored with.

    dtype: what the matmuls ran in. Unless `dtype_is_given`, the peak follows the observed work's.
    devices: how many the rank drives.
    stage: the pipeline stage, if the ledger covers that one alone.
    pipeline_rank: the rank's pipeline stage, whatever the ledger covers.
    repeated: work that all tensor-parallel ranks do, beyond the first rank's.
    batch_id: a checksum of the rank's first batch.
    observed: whether the trained model's FLOPs are in each interval's work, not in the ledger.
    framework, zero: the planner's name for what trains the model, and the ZeRO stage, if seen.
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
    pipeline_rank: int | None = None
    repeated: tuple[Rate, ...] = ()
    batch_id: int | None = None
    observed: bool = False
    dtype_is_given: bool = False
    framework: str | None = None
    zero: int | None = None

    @property
    def own_stage(self) -> int | None:
        """The rank's pipeline stage. A record of version 1 gives it only as `stage`."""
        return self.stage if self.pipeline_rank is None else self.pipeline_rank

    def changed(self, **changes: Any) -> "TrainingBasis":
        return structs.replace(self, **changes)


class Component(_Line, tag="component", kw_only=True):
    """One model in one role. A later line with the same name and role replaces this one."""

    name: str
    role: Role
    ledger: Ledger

    @property
    def key(self) -> str:
        return component_key(self.role, self.name)


class Interval(_Line, tag="window", kw_only=True):
    """Consecutive steps, up to `end_s` after the attempt began.

    step_s: their time back to back, which includes the next two.
    data_s, blocked_s: the waits for data and for other ranks.
    counts: the totals of measures.
    phases: the seconds outside any step, by phase.
    device: the means of the device's readings, and the share of time `throttled.` for each reason.
    work: the FLOPs of each component.
    observed: whether the steps were observed. On a device, the meter's overhead is in their time.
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
    work: dict[str, WorkTotals] = {}
    audit: CountAudit | None = None
    observed: bool = False

    @property
    def training_s(self) -> float:
        """The steps' time without frozen models and generation, which may come in bursts."""
        return max(0.0, self.step_s - sum([part.seconds for part in self.work.values()]))


class PhaseLedgers(Struct, kw_only=True, frozen=True):
    """The ledgers of a model in one state, such as one choice of its adapters."""

    prefill: Ledger
    decode: Ledger


class ServingBasis(_Line, tag="serving", kw_only=True):
    """The model, peak and server that intervals of inference are scored with.

    engine: vllm, sglang, llamacpp or generate.
    devices: the total over all engines. Each engine has `tp` of them, or a multiple of that.
    ep: the devices that hold one copy of the experts, if several engines share one.
    pools_experts: whether all the engines share one copy of any experts, as vLLM's do.
    dp_attention: whether the engines are SGLang's attention ranks. They share the MLPs and the head
        as they do the experts, and the server has shown `tp`.
    context, weight_dtype: as the user gave them.
    lumpy: whether the server counts tokens only as requests end.
    assumptions: what the server does not expose.
    later_states: the ledgers of the model's states from number 1. `prefill` and `decode` are of 0.
    """

    engine: str
    server: str | None = None
    served_name: str | None = None
    prefill: Ledger | None = None
    decode: Ledger | None = None
    storage: StorageBits | None = None
    peak: Peak | None = None
    memory: DeviceMemory | None = None
    engines: int = 1
    devices: int = 1
    tp: int = 1
    context: int | None = None
    weight_dtype: str | None = None
    lumpy: bool = False
    assumptions: tuple[str, ...] = ()
    later_states: tuple[PhaseLedgers, ...] = ()
    ep: int | None = None
    pools_experts: bool = False
    dp_attention: bool = False

    def changed(self, **changes: Any) -> "ServingBasis":
        return structs.replace(self, **changes)


class ServingInterval(_Line, tag="served", kw_only=True):
    """An interval of inference, up to `end_s`. Totals are of all engines, and unknown is None.

    prompt_tokens, cached_tokens: the tokens of the `prompts` that were computed, and that were not.
    accepted_drafts: those of the `decoded_tokens` that speculative decoding guessed, and which so
        took no pass of their own. `rejected_drafts` went through the model too, to no use.
    running: the mean number of sequences in progress.
    loaded: whether sequences were in progress at both ends of the interval.
    context: their mean length, which may be `guessed`.
    sequences: known only to a meter, as (prompt, cached, decoded, encoder tokens, how often).
    state: the number of the state that the model was in, which chooses its ledgers.
    rows_per_source: how many sequences, such as beams, shared each row of an encoder's output.
    gaps: work of these calls that their tokens do not price.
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
    state: int = 0
    rows_per_source: int = 1
    gaps: tuple[str, ...] = ()
    accepted_drafts: float = 0
    rejected_drafts: float = 0


class FindingLine(_Line, tag="note", kw_only=True):
    """A finding that the meter made while the job ran."""

    finding: Finding


class EndLine(_Line, tag="end", kw_only=True):
    """The meter was closed. A record without one is still being written, or was cut short."""

    end_s: float


RecordLine = (
    TrainingBasis | Component | Interval | ServingBasis | ServingInterval | FindingLine | EndLine
)


@dataclass(kw_only=True)
class RankLog:
    """What one process recorded. `started` is in seconds since the Unix epoch.

    The ranks of one attempt have the same `attempt_id`.
    """

    rank: int = 0
    world_size: int = 1
    started: float
    attempt_id: str | None = None
    basis: TrainingBasis = field(default_factory=TrainingBasis)
    intervals: list[Interval] = field(default_factory=list)
    components: dict[str, Component] = field(default_factory=dict)
    serving: ServingBasis | None = None
    served: list[ServingInterval] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    end_s: float | None = None

    def add(self, line: RecordLine) -> None:
        if isinstance(line, Interval):
            self.intervals.append(line)
        elif isinstance(line, TrainingBasis):
            self.basis = line
        elif isinstance(line, Component):
            self.components[line.key] = line
        elif isinstance(line, ServingInterval):
            self.served.append(line)
        elif isinstance(line, ServingBasis):
            self.serving = line
        elif isinstance(line, FindingLine):
            self.findings.append(line.finding)
        else:
            self.end_s = line.end_s


@dataclass(frozen=True, kw_only=True)
class Record:
    """Everything that the meters of one job recorded.

    Each attempt is one start of the job. Calling it reads its ranks, one at a time.
    """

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
        if first is None or any(interval.steps for interval in first.intervals):
            return None
        return first if first.serving or first.served else None

    def with_log(self, live: RankLog) -> "Record":
        """The record with one rank's log taken from memory, which is fresher than its file."""

        def read(attempt: Callable[[], Iterator[RankLog]]) -> Iterator[RankLog]:
            for log in attempt():
                yield live if (log.rank, log.started) == (live.rank, live.started) else log

        return replace(self, attempts=[partial(read, attempt) for attempt in self.attempts])


def check_layout(world_size: int, tp: int, pp: int, cp: int) -> None:
    if world_size % (tp * pp * cp):
        raise InputError(
            f"tp {tp} × pp {pp} × cp {cp} does not divide the job's number of ranks, {world_size}. "
            "For one process that drives several devices, give only the number of devices."
        )


def merge_intervals(intervals: Sequence[Interval]) -> Interval:
    """One interval that sums the given ones."""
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
        counts=_shared_counts([interval.counts for interval in intervals if interval.counts]),
        phases=phases,
        profiled=any(map(attrgetter("profiled"), intervals)),
        work=sum_work_by_component([interval.work for interval in intervals if interval.work]),
        audit=total_audit([interval.audit for interval in intervals if interval.audit]),
        device=_mean_readings(
            [interval for interval in intervals if interval.device and interval.step_s]
        ),
    )


def _shared_counts(counts: Sequence[dict[str, int | float]]) -> dict[str, int | float]:
    """The totals of the measures that all of `counts` have."""
    if not counts:
        return {}
    totals = {}
    for name in sorted(counts[0]):
        with suppress(KeyError):
            totals[name] = sum(map(itemgetter(name), counts))
    return totals


def _mean_readings(intervals: Sequence[Interval]) -> dict[str, float] | None:
    """Each reading's mean over the time that has it. An absent throttling share counts as zero."""
    readings: list[Any] = [interval.device for interval in intervals]
    times = [interval.step_s for interval in intervals]
    total_s = sum(times)
    means = {}
    for name in sorted(set().union(*readings)):
        try:
            weighted, covered_s = sum(map(mul, map(itemgetter(name), readings), times)), total_s
        except KeyError:
            present = [(r[name], s) for r, s in zip(readings, times, strict=True) if name in r]
            weighted = sum(value * seconds for value, seconds in present)
            covered_s = total_s if name.startswith(THROTTLED) else sum(s for _, s in present)
        means[name] = weighted / (covered_s or 1)
    return means or None
