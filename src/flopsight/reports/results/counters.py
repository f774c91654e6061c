"""What hardware counters add to a report. Field names are the JSON keys."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CounterReadings:
    """Hardware counters averaged over all samples.

    `busy_ofu` and `held_clock_hz` leave out the idle samples.
    """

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
class GpuReadings(CounterReadings):
    """The readings of one GPU. A straggler is `slower_by` that share of the other GPUs' speed."""

    name: str
    device: str | None
    slower_by: float | None


@dataclass(frozen=True, kw_only=True)
class PowerFit:
    """A straight-line fit of one device's power to its MFU or OFU, whichever `against` names.

    Watts = `intercept_w` + `slope_w` × percentage points. `mean_error` is the mean absolute error,
    with each error as a share of its watts.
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
    """The section of a report that comes from GPU counters, for all GPUs together and for each.

    `power_w` is of one device. `mfu_from_power` comes only from a fit of the same device.
    """

    ofu: float | None = None
    counter_sources: tuple[str, ...] = ()
    counters: CounterReadings | None = None
    gpus: tuple[GpuReadings, ...] = ()
    power_w: float | None = None
    energy_per_token_j: float | None = None
    power_fits: tuple[PowerFit, ...] = ()
    mfu_from_power: float | None = None
