"""What `report` returns, for each kind of evidence. Field names are the JSON keys."""

from collections.abc import Mapping
from dataclasses import dataclass

from flopsight.reports.result import Report
from flopsight.reports.results.breakdown import Breakdown
from flopsight.reports.results.counters import Witness
from flopsight.reports.results.timeline import Pace, Pause, RankStep


@dataclass(frozen=True, kw_only=True)
class LostTime:
    """Wall time that bought no arithmetic. `mfu_cost` is what it took off `sustained_mfu`."""

    name: str
    seconds: float
    share: float
    mfu_cost: float | None


@dataclass(frozen=True, kw_only=True)
class Straggler:
    """A rank that delays each step by `delay_s`, which is `share` of it."""

    rank: int
    delay_s: float
    share: float
    mfu_cost: float | None


@dataclass(frozen=True, kw_only=True)
class Telemetry:
    """Means over steady steps and ranks. `throttled` is the share of time, for each reason."""

    sm_clock_hz: float | None
    power_w: float | None
    sm_active: float | None
    tensor_active: float | None
    throttled: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class ComponentShare:
    """One model in one role (trained, frozen or generation), with its part of all the steps."""

    name: str
    role: str
    model_flops: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class CountCheck:
    """How many `steps` were observed, and by what share of their FLOPs the count missed them."""

    steps: int
    error: float


@dataclass(frozen=True, kw_only=True)
class EvidenceReport(Witness, Breakdown, Report):
    """What `report` returns, of any evidence."""


@dataclass(frozen=True, kw_only=True)
class CounterReport(EvidenceReport):
    """The report of hardware counters alone."""


@dataclass(frozen=True, kw_only=True)
class TraceReport(EvidenceReport):
    """The report of profiler traces alone."""

    world_size: int
    missing_ranks: tuple[int, ...]
    stragglers: tuple[Straggler, ...]


@dataclass(frozen=True, kw_only=True)
class Reported:
    """What a job's log says of its own speed, and the rule and the peak that give that."""

    log: str | None = None
    framework: str | None = None
    reported_mfu: float | None = None
    reported_flops_per_s_per_device: float | None = None
    reported_convention: str | None = None
    reported_peak_flops_per_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class DayReport(Reported, EvidenceReport):
    """A run with its totals, which are global, with warm-up and without evaluation."""

    sustained_mfu: float | None
    total_steps: int | None
    total_tokens: int | None
    total_model_flops: int | None
    wall_time_s: float | None
    steady_steps: int | None
    steady_time_s: float | None
    attempts: int
    lost_time: tuple[LostTime, ...]
    stragglers: tuple[Straggler, ...]
    timeline: tuple[Pace, ...] = ()
    pauses: tuple[Pause, ...] = ()


@dataclass(frozen=True, kw_only=True)
class LogReport(DayReport):
    """The report of a training log."""


@dataclass(frozen=True, kw_only=True)
class RunReport(DayReport):
    """The report of a metered run."""

    record: str | None
    total_steps: int
    wall_time_s: float
    steady_steps: int
    steady_time_s: float
    slowdown_step: int | None
    world_size: int
    layout: Mapping[str, int]
    missing_ranks: tuple[int, ...]
    telemetry: Telemetry | None
    profiles: tuple[str, ...]
    rank_steps: tuple[RankStep, ...] = ()
    components: tuple[ComponentShare, ...] = ()
    count_check: CountCheck | None = None
