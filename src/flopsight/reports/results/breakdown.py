"""The section of a report on where the time went.

Field names are the JSON keys. Times are means over the ranks.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from flopsight.core.literals import Bound, Role, WaterfallWindow
from flopsight.reports.result import NOT_IN_JSON


@dataclass(frozen=True, kw_only=True)
class WaterfallPart:
    """One part of the waterfall, named by a code of `waterfall_parts`.

    `share` is of the window, and therefore of the peak. A part that is not `measured` is modelled.
    """

    name: str
    seconds: float
    share: float
    measured: bool


@dataclass(frozen=True, kw_only=True)
class Fix:
    """A loss worth fixing, named by its finding's code.

    Its size is its `share` of the window, which is the sum of its `parts` of the waterfall. No part
    belongs to two fixes. It could save `seconds`, or 0 if that is not known, and the waterfall's
    MFU would then be higher by `mfu_gain`. If that is the sustained MFU, and the fix is inside the
    steps, the headline's would be higher by `steady_mfu_gain`.
    """

    code: str
    parts: tuple[str, ...]
    share: float
    seconds: float
    mfu_gain: float | None
    steady_mfu_gain: float | None


@dataclass(frozen=True, kw_only=True)
class RankTimes:
    """How one rank spent a trace. Each time is the length of a union of intervals.

    `wait_s` is the part of the exposed communication that is spent waiting for other ranks.
    """

    rank: int
    window_s: float
    idle_s: float
    compute_s: float
    comm_s: float
    exposed_comm_s: float
    wait_s: float = 0.0


@dataclass(frozen=True, kw_only=True)
class IdleGap:
    """A stretch with no kernel, which begins `start_s` into its rank's trace.

    `host` is the call that filled it, and `stack` runs from that call inwards. A gap that is not
    `in_window` was cut off the window's edge. `part` is its part of the waterfall. It has a
    `role` if it is in a call that the meter marked as a frozen model's or as generation.
    """

    rank: int
    start_s: float
    seconds: float
    part: str
    in_window: bool
    host: str | None
    stack: tuple[str, ...]
    role: Role | None = None


@dataclass(frozen=True, kw_only=True)
class MessageTotals:
    """The calls of a collective with messages of about one size, whose mean is `bytes`.

    `group` is the process group's description. `seconds` leave out what is known to be a wait for
    other ranks.
    """

    bytes: float
    group: str | None
    group_size: int
    calls: float
    seconds: float
    exposed_s: float
    bus_bytes_per_s: float


@dataclass(frozen=True, kw_only=True)
class CollectiveTotals:
    """The totals of one kind of collective, such as all-reduce.

    `exposed_s` is the time that is not hidden behind compute, and it includes `wait_s`.
    `bus_bytes_per_s` is the bus bandwidth of nccl-tests, over the calls whose size is known.
    """

    name: str
    calls: float
    seconds: float
    exposed_s: float
    wait_s: float
    bus_bytes_per_s: float | None = None
    messages: tuple[MessageTotals, ...] = ()


@dataclass(frozen=True, kw_only=True)
class OperatorTotals:
    """The totals of one operator at one set of input shapes in a trace.

    `intensity` is FLOPs per byte. `roofline_share` is its rate over the rate that its `bound`
    (compute or memory) allows. `part` is the part of the waterfall that has the time it loses.
    """

    name: str
    part: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str | None
    kernel: str
    calls: float
    seconds: float
    flops_per_s: float | None
    bytes_per_s: float | None
    intensity: float | None
    bound: Bound | None
    roofline_share: float | None


@dataclass(frozen=True, kw_only=True)
class KernelTotals:
    """The totals of one kernel, or of one kind of copy. `kind` is its class."""

    name: str
    kind: str
    calls: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class ModuleTotals:
    """The kernels of one module and of those inside it, in the forward and the backward pass.

    `kind` is its class. `mfu` is over the `seconds` of those kernels, so idle time is not in it.
    It and `flops` are None if too much of the work is not known.
    """

    name: str
    kind: str
    parent: str | None
    depth: int
    calls: float
    seconds: float
    flops: int | None
    mfu: float | None


@dataclass(frozen=True, kw_only=True)
class PhaseTotals:
    """The kernels of the forward pass, the backward pass, the optimizer, or the `other` work."""

    name: str
    seconds: float
    flops: int | None
    mfu: float | None


@dataclass(frozen=True, kw_only=True)
class Bubble:
    """A pipeline's idle share of a step, with the share in theory for a plain, even schedule."""

    share: float
    stages: int | None
    micro_batches: int | None
    theory_share: float | None


@dataclass(frozen=True, kw_only=True)
class Ceiling:
    """The rate that no kernel can exceed on this device, which may be under the peak.

    `basis` is user, clock, measured, telemetry or catalogue.
    """

    flops_per_s: float
    basis: str
    clock_hz: float | None = None
    rated_clock_hz: float | None = None


@dataclass(frozen=True, kw_only=True)
class Straggler:
    """A slow rank, which delays each step by `delay_s`. `share` is that delay over the step."""

    rank: int
    delay_s: float
    share: float
    mfu_cost: float | None


class TimelineBlock(NamedTuple):
    """A kernel on a step's timeline, or several `kernels` that are too short to draw apart.

    Those have the `name` and the `kind` of the longest. Times are from the step's start.
    """

    name: str
    kind: str
    start_s: float
    seconds: float
    kernels: int


class StepTimeline(NamedTuple):
    """What one rank's device ran in one step, or in the start of a window that has no steps."""

    rank: int
    is_one_step: bool
    seconds: float
    blocks: tuple[TimelineBlock, ...]


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    """The waterfall from the peak down to the MFU, with its evidence.

    The waterfall's parts are disjoint and sum to `window_s`, which `window_name` puts in words.
    `profile_advice` says which time only a profile could explain, and how to record one. The fields
    from `traces` on need profiler traces.
    """

    waterfall: tuple[WaterfallPart, ...] = ()
    window: WaterfallWindow | None = None
    window_s: float | None = None
    window_name: str = field(default="", metadata=NOT_IN_JSON)
    fixes: tuple[Fix, ...] = ()
    profile_advice: str | None = None
    ceiling: Ceiling | None = None
    stragglers: tuple[Straggler, ...] = ()

    traces: tuple[str, ...] = ()
    ranks: tuple[RankTimes, ...] = ()
    profiled_steps: float | None = None
    trace_flops: int | None = None
    flops_coverage: float | None = None
    operators: tuple[OperatorTotals, ...] = ()
    kernels: tuple[KernelTotals, ...] = ()
    modules: tuple[ModuleTotals, ...] = ()
    step_phases: tuple[PhaseTotals, ...] = ()
    idle_gaps: tuple[IdleGap, ...] = ()
    collectives: tuple[CollectiveTotals, ...] = ()
    link_bytes_per_s: float | None = None  # What a device's links in a node carry in one direction.
    bubble: Bubble | None = None
    # The operator in which the host waited longest for the device.
    synchroniser: str | None = field(default=None, metadata=NOT_IN_JSON)
    step_timeline: StepTimeline | None = field(default=None, metadata=NOT_IN_JSON)
