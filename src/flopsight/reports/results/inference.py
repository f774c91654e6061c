"""What `roofline` and `fp8` return. Field names are the JSON keys."""

from dataclasses import dataclass

from flopsight.core.literals import Bound, PeakBasis, Phase
from flopsight.reports.result import Result


@dataclass(frozen=True, kw_only=True)
class PassLimits:
    """The roofline's limits for one pass, at one batch size and context length.

    FLOPs and bytes are of one device, and tokens are of all devices. `context` is a sequence's
    length at the end of the pass. `bytes` are moved, and `memory_bytes` are stored.
    """

    batch: int
    context: int | None
    flops: float
    bytes: float
    weight_bytes: float
    cache_bytes: float
    intensity: float
    bound: Bound
    step_time_s: float
    mfu_ceiling: float
    tokens_per_s_ceiling: float
    memory_bytes: float
    fits: bool | None


@dataclass(frozen=True, kw_only=True)
class Roofline(PassLimits, Result):
    """The ceiling of a workload on a device, with a `sweep` of other batch sizes and lengths.

    The `measured_` ceilings use a benchmark's rates.
    """

    model: str | None
    params: int | None
    phase: Phase
    convention: str
    device: str | None
    device_name: str | None
    num_devices: int
    dtype: str
    weight_bits: float
    cache_bits: float
    peak_flops_per_s: float
    peak_basis: PeakBasis
    bandwidth_bytes_per_s: float
    bandwidth_basis: str
    ridge_flops_per_byte: float
    compute_bound_batch: int | None
    held_weight_bytes: float
    capacity_bytes: float | None
    max_batch: int | None
    measured_mfu_ceiling: float | None
    measured_tokens_per_s_ceiling: float | None
    sweep: tuple[PassLimits, ...]
    assumptions: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Fp8Answer:
    """The answer to one of `fp8`'s questions: yes, no, marginal or unknown, with its evidence."""

    answer: str
    evidence: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class LayerError:
    """The relative error that FP8 causes in one layer's output, given the same input."""

    name: str
    error: float


@dataclass(frozen=True, kw_only=True)
class Fp8Accuracy:
    """A model's perplexity with and without FP8, on the user's text.

    `coverage` is the share of the layers' weights that ran in FP8. `perplexity_change` is relative,
    and `interval` is its 95% confidence interval.
    """

    tokens: int
    dtype: str
    recipe: str
    emulated: bool
    coverage: float
    perplexity: float
    fp8_perplexity: float
    perplexity_change: float
    interval: tuple[float, float]
    top_token_agreement: float
    worst_layers: tuple[LayerError, ...]


@dataclass(frozen=True, kw_only=True)
class MemoryFit:
    """The fewest devices that hold the weights in one dtype, and their total spare memory."""

    dtype: str
    weight_bytes: float
    devices: int | None
    room_bytes: float | None
    cache_tokens: int | None


@dataclass(frozen=True, kw_only=True)
class Fp8Report(Result):
    """Whether FP8 is ready and worthwhile for a model on a device.

    If FP8 gives `speedup`, MFU against the FP8 peak is `mfu_ratio` of MFU against the 16-bit peak.
    """

    model: str | None
    device: str | None
    device_name: str
    hardware: Fp8Answer
    software: Fp8Answer
    accuracy: Fp8Answer
    memory: Fp8Answer
    evaluation: Fp8Accuracy | None
    fits: tuple[MemoryFit, ...]
    speedup: float
    peak_ratio: float
    mfu_ratio: float
