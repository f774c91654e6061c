"""Where the peak went. Field names are the JSON keys; times are means over the ranks."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Part:
    """`share` is of the window, and so of the peak. What is not `measured` is modelled."""

    name: str
    seconds: float
    share: float
    measured: bool


@dataclass(frozen=True, kw_only=True)
class Fix:
    """Without `seconds`, the waterfall's MFU would be higher by `mfu_gain`."""

    code: str
    seconds: float
    mfu_gain: float | None


@dataclass(frozen=True, kw_only=True)
class RankTimes:
    """Each is the length of a union of intervals. `wait_s` is the exposed wait for other ranks."""

    rank: int
    window_s: float
    idle_s: float
    compute_s: float
    comm_s: float
    exposed_comm_s: float
    wait_s: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Collective:
    """`exposed_s` is not hidden behind compute, and holds `wait_s`."""

    name: str
    calls: float
    seconds: float
    exposed_s: float
    wait_s: float


@dataclass(frozen=True, kw_only=True)
class Operator:
    """`intensity` is FLOPs for each byte. `roofline_share` is of what its `bound` allows."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str | None
    kernel: str
    calls: float
    seconds: float
    flops_per_s: float | None
    bytes_per_s: float | None
    intensity: float | None
    bound: str | None
    roofline_share: float | None


@dataclass(frozen=True, kw_only=True)
class Bubble:
    """A pipeline's idle share of a step, beside what a plain schedule of equal stages has."""

    share: float
    stages: int | None
    micro_batches: int | None
    theory_share: float | None


@dataclass(frozen=True, kw_only=True)
class Ceiling:
    """What no kernel could pass. `basis` is user, clock, measured, telemetry or catalogue."""

    flops_per_s: float
    basis: str
    clock_hz: float | None = None
    rated_clock_hz: float | None = None


@dataclass(frozen=True, kw_only=True)
class Straggler:
    """A rank that delays each step by `delay_s`, which is `share` of it."""

    rank: int
    delay_s: float
    share: float
    mfu_cost: float | None


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    """The waterfall's parts are disjoint and sum to `window_s`. The second half needs traces."""

    waterfall: tuple[Part, ...] = ()
    window: str | None = None
    window_s: float | None = None
    fixes: tuple[Fix, ...] = ()
    ceiling: Ceiling | None = None
    stragglers: tuple[Straggler, ...] = ()

    traces: tuple[str, ...] = ()
    ranks: tuple[RankTimes, ...] = ()
    profiled_steps: float | None = None
    trace_flops: int | None = None
    flops_coverage: float | None = None
    operators: tuple[Operator, ...] = ()
    collectives: tuple[Collective, ...] = ()
    bubble: Bubble | None = None
