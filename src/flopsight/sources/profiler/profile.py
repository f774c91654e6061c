"""What the traces of one job show, before a peak or a model is known."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.reports.results.breakdown import Collective, RankTimes, Straggler

WINDOWS = ("steps", "all")
# With less of the arithmetic kernels' time explained by shapes, the trace's count is no count.
LEAST_COVERAGE = 0.9
NO_KERNELS = Code.NO_KERNELS.warning(
    message="The trace is from a machine with a GPU, and has no kernel. If the job ran on the GPU, "
    "these are the times of launching its work, not of doing it, and they give no MFU.",
    action="Profile with ProfilerActivity.CUDA, and check that CUPTI loads. Kernels come last in "
    "a file, so one that is cut off may have lost them.",
)


class Card(NamedTuple):
    name: str
    sm_count: int | None
    capability: tuple[int, int]
    memory_bytes: int


class Call(NamedTuple):
    """An operator with its shapes, or a kernel that has none. `flops` and `bytes` are of one."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str | None
    flops: int
    bytes: int
    part: str


class Spent(NamedTuple):
    calls: float
    seconds: float
    kernel: str


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Times and work are means over the ranks.

    `seconds` are disjoint and sum to `window_s`. Of its matmul and attention, `uncounted` is the
    time whose FLOPs are not known. `flops` is by group and dtype, and has no recompute. `batches`
    counts the sequences of each length that a rank embedded. `slow_part` is where the worst
    straggler's extra time goes. `backward` is None if the trace has no operators. `step_s`
    are the times of the first rank's steps. A trace is `blind` if its job ran on a GPU, and it has
    no kernel.
    """

    traces: tuple[str, ...]
    ranks: tuple[RankTimes, ...]
    world_size: int
    missing_ranks: tuple[int, ...]
    card: Card | None
    on_device: bool
    cut: bool
    blind: bool
    backward: bool | None
    window: str
    window_s: float
    steps: float | None
    step_s: tuple[float, ...]
    kernels: float

    seconds: Mapping[str, float]
    uncounted: Mapping[str, float]
    coverage: float | None
    flops: Mapping[tuple[str, str | None], float]
    unmasked_flops: float
    recomputed_flops: float
    batches: Counter[int]

    operators: Mapping[Call, Spent]
    collectives: tuple[Collective, ...]
    synchroniser: str | None
    stragglers: tuple[Straggler, ...]
    slow_part: str | None
    tp: int
    stages: int | None
    micro_batches: int | None
    findings: tuple[Finding, ...]

    @property
    def counted(self) -> float | None:
        """The trace's own count of one rank's model FLOPs, if it can be trusted."""
        enough = (self.coverage or 0) >= LEAST_COVERAGE and not self.blind
        return (sum(self.flops.values()) or None) if enough else None
