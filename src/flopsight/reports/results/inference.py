"""What `roofline` and `fp8` return. Field names are the JSON keys."""

from dataclasses import dataclass

from flopsight.reports.result import Result


@dataclass(frozen=True, kw_only=True)
class Point:
    """One pass over a batch. FLOPs and bytes are one device's, and tokens those of all.

    `context` is a sequence's length at the end of the pass. `memory_bytes` is what is held.
    """

    batch: int
    context: int | None
    flops: float
    bytes: float
    weight_bytes: float
    cache_bytes: float
    intensity: float
    bound: str
    step_time_s: float
    mfu_ceiling: float
    tokens_per_s_ceiling: float
    memory_bytes: float
    fits: bool | None


@dataclass(frozen=True, kw_only=True)
class Roofline(Point, Result):
    """The `measured_` ceilings are at a benchmark's rates."""

    model: str | None
    params: int | None
    phase: str
    convention: str
    device: str | None
    device_name: str | None
    num_devices: int
    dtype: str
    weight_bits: float
    cache_bits: float
    peak_flops_per_s: float
    peak_basis: str
    bandwidth_bytes_per_s: float
    bandwidth_basis: str
    ridge_flops_per_byte: float
    compute_bound_batch: int | None
    held_weight_bytes: float
    capacity_bytes: float | None
    max_batch: int | None
    measured_mfu_ceiling: float | None
    measured_tokens_per_s_ceiling: float | None
    sweep: tuple[Point, ...]
    assumptions: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Answer:
    """`answer` is yes, no, marginal or unknown."""

    answer: str
    evidence: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class LayerError:
    """How far FP8 moves a layer's output, relative to its size, given the same input."""

    name: str
    error: float


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """`coverage` is the share of the layers' weights that ran in FP8. `interval` holds the
    relative `perplexity_change` with 95% confidence."""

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
class Fit:
    """The fewest devices that hold the weights, and the room that they have left in all."""

    dtype: str
    weight_bytes: float
    devices: int | None
    room_bytes: float | None
    cache_tokens: int | None


@dataclass(frozen=True, kw_only=True)
class Fp8Report(Result):
    """At `speedup`, MFU against the FP8 peak is `mfu_ratio` of what it was against 16 bits."""

    model: str | None
    device: str | None
    device_name: str
    hardware: Answer
    software: Answer
    accuracy: Answer
    memory: Answer
    evaluation: Accuracy | None
    fits: tuple[Fit, ...]
    speedup: float
    peak_ratio: float
    mfu_ratio: float
