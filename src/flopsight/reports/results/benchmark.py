"""What `bench` returns and saves. Field names are the JSON keys and the stored format: add a field
with a default, and never rename or remove one."""

from dataclasses import dataclass, field
from typing import NamedTuple

from flopsight.reports.report import Noise
from flopsight.reports.result import Result

FORMAT, VERSION = "flopsight-bench", 1
KINDS = ("matmul", "memory", "model")
DTYPES = ("fp32", "tf32", "fp16", "bf16", "fp8", "int8")


class Shape(NamedTuple):
    """An m × k matrix times a k × n one. In `layout`, t marks an operand that is stored turned."""

    m: int
    n: int
    k: int
    layout: str = "nt"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def elements(self) -> int:
        return (self.m + self.n) * self.k + self.m * self.n


@dataclass(frozen=True, kw_only=True)
class Held:
    """`rate` is the work that was completed in one continuous window, over its `seconds`.

    `interval` holds it with 95% confidence. `drift` is the last third's rate over the first's,
    less 1. `settled` says whether the rate had stopped moving first, where that was waited for.
    """

    rate: float
    seconds: float
    iterations: int
    interval: tuple[float, float] | None = None
    noise: Noise | None = None
    drift: float | None = None
    settled: bool | None = None
    sm_clock_hz: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None


@dataclass(frozen=True, kw_only=True)
class MatmulRate:
    """`status` is measured, unsupported or wrong, and only the first has rates. `shape` is m, n, k.

    `error` is the product's, relative to one in fp64.
    """

    dtype: str
    status: str
    reason: str | None = None
    burst_flops_per_s: float | None = None
    sustained_flops_per_s: float | None = None
    peak_flops_per_s: float | None = None
    published_flops_per_s: float | None = None
    shape: tuple[int, ...] = ()
    shapes_tried: int = 0
    error: float | None = None
    window: Held | None = None


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """One product of a model, which is `share` of its FLOPs. A huge one is timed smaller.

    Its `misaligned` size, if padded to `padded`, made it `padded_speedup` times as fast.
    """

    components: tuple[str, ...]
    pass_: str
    shape: tuple[int, ...]
    timed_shape: tuple[int, ...]
    share: float
    flops_per_s: float
    misaligned: int | None = None
    padded: int | None = None
    padded_speedup: float | None = None


@dataclass(frozen=True, kw_only=True)
class MemoryRate:
    kernel: str
    bytes_per_s: float
    window: Held


@dataclass(frozen=True, kw_only=True)
class BatchRate:
    batch: int
    samples_per_s: float
    mfu: float | None = None


@dataclass(frozen=True, kw_only=True)
class Saturation:
    """A model's throughput at its best batch, which `window` measured after the `curve`.

    `stopped` is saturated, memory, time or max-batch. If no batch fits, there are no rates.
    """

    name: str
    phase: str
    dtype: str
    seq_len: int | None
    params: int | None
    flops_per_sample: float | None
    noise_band: float
    stopped: str
    curve: tuple[BatchRate, ...] = ()
    batch: int | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    mfu: float | None = None
    window: Held | None = None


@dataclass(frozen=True, kw_only=True)
class Spread:
    """One figure on every rank. `cost` is the share of their mean that waiting for one loses."""

    name: str
    values: tuple[float, ...]
    spread: float
    slowest: int
    cost: float


@dataclass(frozen=True, kw_only=True)
class Benchmark(Result):
    """Every rate is one device's, and of several, the slowest's. `ranks` say where each one is.

    The rates at the top are those of `dtype`. A benchmark that was interrupted is not `complete`.
    """

    format: str = FORMAT
    version: int = VERSION
    kind: str
    complete: bool = False
    saved: str | None = None
    started: float
    duration_s: float
    device: str | None
    device_name: str
    num_devices: int = 1
    ranks: tuple[str, ...] = ()
    software: dict[str, str] = field(default_factory=dict)
    dtype: str
    peak_flops_per_s: float | None = None
    peak_basis: str | None = None

    burst_flops_per_s: float | None = None
    sustained_flops_per_s: float | None = None
    matmuls: tuple[MatmulRate, ...] = ()
    model: str | None = None
    mfu_ceiling: float | None = None
    shapes: tuple[ModelShape, ...] = ()

    bandwidth_bytes_per_s: float | None = None
    peak_bytes_per_s: float | None = None
    ridge_flops_per_byte: float | None = None
    buffer_bytes: int | None = None
    cache_bytes: int | None = None
    kernels: tuple[MemoryRate, ...] = ()

    suite_version: int | None = None
    workloads: tuple[Saturation, ...] = ()

    spreads: tuple[Spread, ...] = ()
