"""What `plan` returns. Field names are the JSON keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from flopsight.core.layout import Fit, RecomputePolicy, Schedule
from flopsight.reports.result import NOT_IN_JSON, Result
from flopsight.reports.results.breakdown import WaterfallPart


@dataclass(frozen=True, kw_only=True)
class TriedLayout:
    """A parallel layout with its predicted step. `memory_bytes` is the fullest device's peak.

    That is what torch calls allocated. `description` is the layout in words.
    """

    dp: int
    tp: int
    pp: int
    vpp: int
    cp: int
    ep: int
    zero: int
    micro_batch: int
    recompute: RecomputePolicy
    sequence_parallel: bool
    schedule: Schedule | None
    step_time_s: float
    mfu: float
    memory_bytes: int
    fits: Fit
    description: str = field(metadata=NOT_IN_JSON)


@dataclass(frozen=True, kw_only=True)
class MemoryParts:
    """What makes up `memory_bytes`, on the pipeline `stage` (from 0) that is the fullest.

    `reserved_bytes` adds what torch's allocator holds unused, and `used_bytes` is what `nvidia-smi`
    would show.
    """

    stage: int
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    logits_bytes: int
    buffers_bytes: int
    reserved_bytes: int
    used_bytes: int


@dataclass(frozen=True, kw_only=True)
class PlannedLayout(TriedLayout):
    """A layout in full. 80% of measured steps lie in the range. `reason` says why it cannot fit."""

    step_time_range_s: tuple[float, float]
    mfu_range: tuple[float, float]
    tokens_per_s: float
    memory: MemoryParts
    reason: str | None
    waterfall: tuple[WaterfallPart, ...]


@dataclass(frozen=True, kw_only=True)
class Change:
    """One change to a measured run. `speedup` is of the step, and 1 is no gain.

    `name` is the option that it changes, and `value` is what that becomes. `speedup_range` also
    holds the gain if the run's error has another cause than the likeliest.
    """

    name: str
    value: int | str | bool
    description: str
    speedup: float
    speedup_range: tuple[float, float]
    step_time_s: float
    mfu: float
    memory_bytes: int
    fits: Fit


@dataclass(frozen=True, kw_only=True)
class ScalingPoint:
    """The best layout for the same batch on `num_devices`. `speedup` is over half as many."""

    num_devices: int
    step_time_s: float
    mfu: float
    speedup: float | None
    description: str


@dataclass(frozen=True, kw_only=True)
class Plan(Result):
    """The best `layouts` for a job, and the faster ones that were `rejected` for their memory.

    `current` is the layout of the run that the plan was `calibrated_on`, which took `slowdown`
    times its uncalibrated prediction. Doubling the devices stops paying beyond
    `most_useful_devices`. `flags` set the best layout, by framework. `unchecked` lists what in the
    prediction no published run has tested.
    """

    model: str | None
    params: int | None
    convention: str
    device: str
    device_name: str
    num_devices: int
    devices_per_node: int
    network_bytes_per_s: float
    capacity_bytes: float | None
    dtype: str
    peak_flops_per_s: float
    seq_len: int
    global_batch: int
    framework: str
    attention: str

    layouts: tuple[PlannedLayout, ...]
    rejected: tuple[PlannedLayout, ...]
    flags: Mapping[str, str]
    calibrated_on: str | None
    slowdown: float | None
    current: PlannedLayout | None
    changes: tuple[Change, ...]
    scaling: tuple[ScalingPoint, ...]
    most_useful_devices: int | None
    assumptions: tuple[str, ...]
    unchecked: tuple[str, ...]
    tried: tuple[TriedLayout, ...]
