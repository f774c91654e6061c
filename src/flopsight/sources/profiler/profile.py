"""What the traces of one job show, before a peak or a model is known."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from flopsight.core.counters import GpuUsage
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import ARITHMETIC
from flopsight.core.literals import ProfileWindow, Role
from flopsight.reports.results.breakdown import (
    CollectiveTotals,
    IdleGap,
    KernelTotals,
    RankTimes,
    StepTimeline,
    Straggler,
)
from flopsight.reports.waterfall_parts import LAUNCH, OF_ROLE, UNEXPLAINED
from flopsight.sources.profiler.served_requests import ServedStep

WINDOWS: tuple[ProfileWindow, ...] = ("steps", "all")
MOST_OPERATORS = 5000
LONGEST_NAME = 2000
# A trace's own count is used if it has this share of the arithmetic kernels' time, and the true
# work can differ from it by no more than this.
LEAST_COVERAGE = 0.9
_MOST_ERROR = 0.05
# An operator's rate says something of the job if it takes this share of the counted time.
_LEAST_OPERATOR_SHARE = 0.01
NO_KERNELS = Code.NO_KERNELS.warning(
    message="The trace is from a machine with a GPU, but has no kernel. If the job ran on the GPU, "
    "the trace times only the launches, not the work, so it gives no MFU.",
    action="Profile with ProfilerActivity.CUDA, and check that CUPTI loads. Kernels come last in "
    "a file, so one that is cut off may have lost them.",
)


class WindowRequest(NamedTuple):
    """The part of a trace that the user wants. A time range without an end runs to the trace's."""

    name: ProfileWindow = "steps"
    time_range_s: tuple[float, float | None] | None = None
    step_name: str | None = None


class StepBasis(NamedTuple):
    """How a window's steps were counted, which decides what the user's own count may change."""

    is_marked: bool = False
    is_guessed: bool = False  # By the device's period, or by ranges that only look like steps.
    periods: float | None = None  # How often the device's kernels repeat in the window.
    share_of_steps: float = 1.0  # The window's share of the trace's arithmetic kernels.
    usual_step_s: float | None = None  # For a window that is not made of whole steps.


class Card(NamedTuple):
    """A GPU, as the header of a trace describes it."""

    name: str
    sm_count: int | None
    capability: tuple[int, int]
    memory_bytes: int
    cards_in_node: int | None = None  # Those that the process could see.


class Trait(Enum):
    """Something that a job has or does, which decides what advice fits it."""

    COMPILED = auto()
    XLA = auto()
    GRAPHS = auto()
    BUCKETED_GRADIENTS = auto()
    SHARDED_WEIGHTS = auto()
    FUSED_OPTIMIZER = auto()
    FUSED_LOSS = auto()
    MATH_ATTENTION = auto()
    EXPERTS = auto()
    EMBEDDING_TABLES = auto()
    BACKWARD_KERNELS = auto()


class ProfiledOperator(NamedTuple):
    """An operator with its shapes, or a kernel that has none.

    A plain or batched `matmul` has its batch, m, k and n. `part` is its part of the waterfall.
    It has a `role` if the meter marked it as a frozen model's or as generation's.
    """

    name: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str | None
    matmul: tuple[int, int, int, int] | None
    part: str
    role: Role | None = None


class OperatorWork(NamedTuple):
    """The totals of an operator's calls, and the name of its longest kernel.

    `flops` are 0 if they are not known, and may be off by `flops_spread`.
    """

    calls: float
    seconds: float
    flops: float
    flops_spread: float
    bytes: float
    kernel: str

    def plus(self, other: "OperatorWork | None") -> "OperatorWork":
        if other is None:
            return self
        return OperatorWork(
            calls=self.calls + other.calls,
            seconds=self.seconds + other.seconds,
            flops=self.flops + other.flops,
            flops_spread=self.flops_spread + other.flops_spread,
            bytes=self.bytes + other.bytes,
            kernel=other.kernel,
        )

    def divided_by(self, ranks: int) -> "OperatorWork":
        return OperatorWork._make([*(total / ranks for total in self[:-1]), self.kernel])

    @property
    def flops_per_s(self) -> float | None:
        """The rate, if the work is known well enough to give one."""
        is_known = self.flops and self.flops_spread <= _MOST_ERROR * self.flops
        return self.flops / self.seconds if is_known else None


class ModuleName(NamedTuple):
    """A module, such as `DecoderLayer_3` of the `kind` DecoderLayer, and where it is called."""

    name: str
    kind: str
    parent: str | None
    depth: int


class ModuleWork(NamedTuple):
    """The kernels of a module or a phase. Those of `uncounted_s` may do work beyond `flops`."""

    calls: float
    seconds: float
    flops: float
    flops_spread: float
    uncounted_s: float


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The merged traces of one job. Times and work are means over the ranks."""

    traces: tuple[str, ...]
    ranks: tuple[RankTimes, ...]
    world_size: int
    # The fewest ranks that the job can have, if no trace gives their number and some are missing.
    least_world_size: int | None
    missing_ranks: tuple[int, ...]
    card: Card | None
    gpu_uses: tuple[GpuUsage, ...] = ()  # The counters that the profiler sampled in the window.
    on_device: bool
    cut: bool
    blind: bool  # The job ran on a device, but no kernel of its trace could be read.
    backward: bool | None  # Whether a backward pass ran. None if the trace does not show.
    traits: frozenset[Trait]
    window: ProfileWindow
    window_s: float
    steps: float | None
    step_basis: StepBasis
    step_s: tuple[float, ...]  # The times of the first rank's steps.
    # How often the first rank ran each step of a server. None stands for steps of unknown size.
    served: Mapping[ServedStep | None, float]
    kernel_count: float

    seconds: Mapping[str, float]  # By part of the waterfall. They sum to `window_s`.
    long_gaps_s: float  # The part of the host's lateness that lies in long gaps.
    idle_gaps: tuple[IdleGap, ...]
    step_timeline: StepTimeline | None = None  # Of the slowest rank, or else of the first.

    has_shapes: bool
    how_to_record_shapes: str
    counted_s: float  # The time of the kernels whose FLOPs are known.
    # By class, the time of those that may do arithmetic, and whose FLOPs are not.
    uncounted: Mapping[str, float]
    uncounted_replays_s: float  # The part of that which graphs replay.
    unseen_s: float  # Long gaps in which the device may have run kernels that the profiler missed.
    coverage: float | None
    flops: Mapping[tuple[str, str | None], float]  # By group and dtype, without recompute.
    flops_spread: float  # How far off their sum may be, where arguments only bound the work.
    unmasked_flops: float
    recomputed_flops: float
    arithmetic_bytes: float  # What the counted kernels read and write.
    seconds_by_dtype: Mapping[str | None, float]  # Of all the matmul and attention kernels.
    batches: Counter[int]  # How many sequences of each length a rank embedded.

    operators: Mapping[ProfiledOperator, OperatorWork]
    kernels: tuple[KernelTotals, ...]
    modules: Mapping[ModuleName, ModuleWork]
    phases: Mapping[str, ModuleWork]
    collectives: tuple[CollectiveTotals, ...]
    synchroniser: str | None  # The operator in which the host waited longest for the device.
    stragglers: tuple[Straggler, ...]
    slow_part: str | None  # Where the worst straggler's extra time goes.
    tp: int
    stages: int | None
    micro_batches: int | None
    findings: tuple[Finding, ...]

    def without_kernel_times(self) -> "Profile":
        """A copy with only the step time, for a trace whose kernels could not be read."""
        return replace(
            self,
            blind=True,
            ranks=(),
            seconds={**dict.fromkeys(self.seconds, 0.0), UNEXPLAINED: self.window_s},
            idle_gaps=(),
            step_timeline=None,
            uncounted={},
            coverage=None,
            operators={},
            kernels=(),
            modules={},
            phases={},
            collectives=(),
            stragglers=(),
        )

    def with_role_parts(self, roles: Collection[Role]) -> "Profile":
        """A copy for a waterfall in which these `roles` have parts of their own.

        Their idle gaps are in those parts. The operators of any other role join the unmarked ones.
        """
        gaps = []
        for gap in self.idle_gaps:
            if gap.role and gap.role in roles and gap.part == LAUNCH:
                gap = replace(gap, part=OF_ROLE[gap.role])
            gaps.append(gap)
        operators: dict[ProfiledOperator, OperatorWork] = {}
        for operator, work in self.operators.items():
            if operator.role and operator.role not in roles:
                operator = operator._replace(role=None)
            operators[operator] = work.plus(operators.get(operator))
        costliest = sorted(operators.items(), key=lambda item: -item[1].seconds)
        return replace(self, operators=dict(costliest), idle_gaps=tuple(gaps))

    def bounded_by_peak(self, peak_flops_per_s: Callable[[str | None], float]) -> "Profile":
        """A copy in which no bounded call does more than its time allows at its dtype's peak."""
        operators, flops = dict(self.operators), dict(self.flops)
        spread = self.flops_spread
        for operator, work in self.operators.items():
            most = work.flops + work.flops_spread
            excess = most - work.seconds * peak_flops_per_s(operator.dtype)
            key = operator.part, operator.dtype
            if 0 < excess <= 2 * work.flops_spread and key in flops:
                # The middle and the spread each lose half of what the upper end loses.
                cut = excess / 2
                operators[operator] = work._replace(
                    flops=work.flops - cut, flops_spread=work.flops_spread - cut
                )
                cut = min(cut, spread)
                flops[key] -= cut
                spread -= cut
        return replace(self, operators=operators, flops=flops, flops_spread=spread)

    @property
    def total_flops(self) -> float:
        """One rank's model FLOPs, as far as they could be counted."""
        return sum(self.flops.values())

    @property
    def counted(self) -> float | None:
        """The trace's own count of one rank's model FLOPs, if it can be trusted."""
        if self.blind or (self.coverage or 0) < LEAST_COVERAGE or not self.total_flops:
            return None
        error = self.flops_spread + self.likely_uncounted_flops
        return self.total_flops if error <= _MOST_ERROR * self.total_flops else None

    @property
    def likely_uncounted_flops(self) -> float:
        """The most that a few uncounted kernels are likely to add to the count.

        Matmuls and attention are taken to run as fast as the best counted operator, and kernels of
        no known class as fast as the mean one.
        """
        mean_rate = self.total_flops / self.counted_s if self.counted_s else 0
        rates = (
            work.flops / work.seconds
            for work in self.operators.values()
            if work.seconds >= _LEAST_OPERATOR_SHARE * self.counted_s
        )
        best_rate = max(mean_rate, max(rates, default=0))
        return self.unseen_s * mean_rate + sum(
            time_s * (best_rate if kernel_class in ARITHMETIC else mean_rate)
            for kernel_class, time_s in self.uncounted.items()
        )

    @property
    def marks_show_decode(self) -> bool:
        """Whether a server's marks say that its steps only extend requests."""
        return bool(self.served) and all(s and not s.prompts.requests for s in self.served)
