"""What hardware counters add to a report. Field names are the JSON keys."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Readings:
    """Means over all samples. `busy_ofu` and `held_clock_hz` leave out the idle ones."""

    gpu_util: float | None
    sm_active: float | None
    tensor_active: float | None
    dram_active: float | None
    sm_clock_hz: float | None
    held_clock_hz: float | None
    rated_clock_hz: float | None
    power_w: float | None
    ofu: float | None
    busy_ofu: float | None
    idle_share: float
    throttled: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class GpuReadings(Readings):
    """`slower_by` is the share of its peers' speed that a straggler lacks."""

    name: str
    device: str | None
    slower_by: float | None


@dataclass(frozen=True, kw_only=True)
class PowerFit:
    """Watts = `intercept_w` + `slope_w` × the points of MFU or OFU, as `against` says.

    `mean_error` is the mean of the absolute errors, each as a share of its watts.
    """

    device: str | None
    against: str
    intercept_w: float
    slope_w: float
    r_squared: float
    mean_error: float
    points: int


@dataclass(frozen=True, kw_only=True)
class HardwareCounters:
    """`power_w` is one device's. `mfu_from_power` comes only from a fit of the same device."""

    ofu: float | None = None
    counter_sources: tuple[str, ...] = ()
    counters: Readings | None = None
    gpus: tuple[GpuReadings, ...] = ()
    power_w: float | None = None
    energy_per_token_j: float | None = None
    power_fits: tuple[PowerFit, ...] = ()
    mfu_from_power: float | None = None
