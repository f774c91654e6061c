"""What `fleet` returns. Field names are the JSON keys."""

from dataclasses import dataclass

from flopsight.reports.result import Result


@dataclass(frozen=True, kw_only=True)
class FleetJob:
    """The totals of one job, or of another group of GPUs. `codes` are those of its findings."""

    name: str
    devices: int
    device: str | None
    gpu_hours: float
    lost_gpu_hours: float
    idle_gpu_hours: float
    ofu: float | None
    mfu: float | None
    gpu_util: float | None
    power_w: float | None
    coverage: float
    cost: float | None
    lost_cost: float | None
    stragglers: tuple[str, ...]
    codes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Fleet(Result):
    """A cluster's jobs over a range of time, worst first, with their totals.

    `start` and `end` are Unix times.
    """

    prometheus: str
    start: float
    end: float
    by: str
    partial: bool
    coverage: float
    devices: int
    ofu: float | None
    target_mfu: float
    gpu_hours: float
    lost_gpu_hours: float
    unallocated_gpu_hours: float
    price: float | None
    cost: float | None
    lost_cost: float | None
    jobs: tuple[FleetJob, ...]
