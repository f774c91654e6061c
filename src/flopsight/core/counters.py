"""What devices said of themselves, as sums over time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flopsight.core.finding import Finding

# Shares are fractions, and `tensor_hz` is tensor activity times the clock, sample by sample.
UTIL, ENGINE, SM, TENSOR, DRAM = "gpu_util", "engine", "sm_active", "tensor_active", "dram_active"
CLOCK, POWER, TENSOR_HZ, REASONS = "sm_clock_hz", "power_w", "tensor_hz", "reasons"
THROTTLED = "throttled."
OWN_METRIC = "flopsight_mfu"
# Whether, in a sample, kernels always ran and the tensor cores stood still.
STUCK = "stuck"
# The bits of NVML's and DCGM's reasons for a lower clock.
REASON_BITS = {"power_cap": 0x4, "hardware_slowdown": 0x8, "thermal": 0x60, "power_brake": 0x80}


class Gpu(NamedTuple):
    """A card, or a partition that is `share` of one. `card` tells cards apart."""

    card: str
    name: str
    model: str = ""
    instance: str = ""
    share: float = 1.0


@dataclass(kw_only=True)
class Use:
    """One GPU's time in one job. Each sum is of a reading times its seconds, with those seconds.

    Of the `span_s` from its first sample to its last, samples cover `held_s`, and `seconds` are its
    share of that, if jobs share the GPU. In a file, every sample weighs one second.
    """

    gpu: Gpu
    job: tuple[str, ...] = ()
    seconds: float = 0.0
    idle_s: float = 0.0
    held_s: float = 0.0
    span_s: float = 0.0
    sums: dict[str, tuple[float, float]] = field(default_factory=dict)
    busy_sums: dict[str, tuple[float, float]] = field(default_factory=dict)


def mean(uses: Iterable[Use], name: str, *, busy: bool = False) -> float | None:
    """Over time and cards, so a partition weighs its share."""
    total = seconds = 0.0
    for use in uses:
        own, own_s = (use.busy_sums if busy else use.sums).get(name, (0, 0))
        total, seconds = total + own * use.gpu.share, seconds + own_s * use.gpu.share
    return total / seconds if seconds else None


Points = Sequence[tuple[float, float]]


@dataclass(frozen=True, kw_only=True)
class Counters:
    """`tool` wrote them. `watts` are pairs of `tensor_hz` and power, and `measured` pairs of MFU
    and power, each by the device's name. If the user has `chosen` the uses, they are one job's."""

    sources: tuple[str, ...]
    tool: str
    uses: tuple[Use, ...] = ()
    watts: Mapping[str, Points] = field(default_factory=dict)
    measured: Mapping[str, Points] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    chosen: bool = False


@dataclass(frozen=True, kw_only=True)
class Survey:
    """A cluster's counters. A use's `job` is its group, its Slurm job or pod, and its cluster.

    `exported` is the mean MFU that each job gave. The server gave nothing for
    `failed_s` of the range, and `errors` are what it said.
    """

    uses: tuple[Use, ...]
    exported: Mapping[tuple[str, ...], float]
    labels: tuple[str, ...]
    failed_s: float
    errors: tuple[str, ...]
