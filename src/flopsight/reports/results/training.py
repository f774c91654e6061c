"""The sections of a report that describe a training run. Field names are the JSON keys."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TimelinePoint:
    """The MFU of a stretch of steps that ends at `step`, without its pauses.

    `end_s` is the time since the run's start.
    """

    step: int | None
    end_s: float | None
    mfu: float


@dataclass(frozen=True, kw_only=True)
class Pause:
    """An interruption of training, such as a checkpoint, shortly before `step` and `end_s`."""

    name: str
    step: int | None
    end_s: float | None
    seconds: float


@dataclass(frozen=True, kw_only=True)
class RankStep:
    """One rank's mean steady step: its own work, its wait for data, and its wait for others."""

    rank: int
    work_s: float
    data_s: float
    wait_s: float


@dataclass(frozen=True, kw_only=True)
class LostTime:
    """Wall time that one cause took from training. It lowered `sustained_mfu` by `mfu_cost`."""

    name: str
    seconds: float
    share: float
    mfu_cost: float | None


@dataclass(frozen=True, kw_only=True)
class Telemetry:
    """The devices' readings, averaged over steady steps and ranks.

    `throttled` gives the share of the time for each reason.
    """

    sm_clock_hz: float | None
    power_w: float | None
    sm_active: float | None
    tensor_active: float | None
    throttled: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class ComponentShare:
    """The work and time of one model in one role (trained, frozen or generation), in all steps.

    `seconds` leave out what the first steps lost to warm-up.
    """

    name: str
    role: str
    model_flops: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class CountCheck:
    """A check of the FLOP count against observed `steps`. `error` is a share of their FLOPs."""

    steps: int
    error: float


@dataclass(frozen=True, kw_only=True)
class LoggedFigures:
    """The speed that a job's own log reports, with the convention and the peak that explain it."""

    log: str | None = None
    framework: str | None = None
    reported_mfu: float | None = None
    reported_flops_per_s_per_device: float | None = None
    reported_convention: str | None = None
    reported_peak_flops_per_s: float | None = None
    # Of a step of RL: the share of its time that generates, and the MFU of its update alone.
    generation_share: float | None = None
    update_mfu: float | None = None


@dataclass(frozen=True, kw_only=True)
class RunTotals:
    """The totals of the whole run on all devices, with warm-up and without evaluation."""

    sustained_mfu: float | None
    total_steps: int | None
    total_tokens: int | None
    total_model_flops: int | None
    wall_time_s: float | None
    steady_steps: int | None
    steady_time_s: float | None
    attempts: int
    lost_time: tuple[LostTime, ...]
    timeline: tuple[TimelinePoint, ...]
    pauses: tuple[Pause, ...]


@dataclass(frozen=True, kw_only=True)
class World:
    """The number of ranks in the job, and the ranks that left no record or trace."""

    world_size: int
    missing_ranks: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class RecordDetails:
    """The section of a report that only a meter's record can supply.

    `data_wait_s` is the part of a steady step's time in which it waits for its batch.
    """

    record: str | None
    data_wait_s: float | None
    slowdown_step: int | None
    layout: Mapping[str, int]
    telemetry: Telemetry | None
    profiles: tuple[str, ...]
    rank_steps: tuple[RankStep, ...]
    components: tuple[ComponentShare, ...]
    count_check: CountCheck | None
