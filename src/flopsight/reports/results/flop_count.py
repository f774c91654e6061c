"""What `flops` returns. Field names are the JSON keys."""

from collections.abc import Mapping
from dataclasses import dataclass

from flopsight.core.literals import Origin, Phase, Recompute
from flopsight.core.media import Media
from flopsight.reports.result import Result


@dataclass(frozen=True, kw_only=True)
class FlopEntry:
    """The FLOPs of one pass of one component, over the whole batch."""

    component: str
    group: str
    pass_: str
    dtype: str | None
    flops: int
    flops_per_token: int | float


@dataclass(frozen=True, kw_only=True)
class VerificationLine:
    """One line of `--verify`: a component's FLOPs by the config reader and by the tracer."""

    component: str
    reader: int
    tracer: int


@dataclass(frozen=True, kw_only=True)
class FlopCount(Result):
    """The itemised FLOPs of one batch.

    `entries` follow the `exact` convention, or `unmasked` if that was asked for.
    """

    model: str | None
    origin: Origin
    phase: Phase
    params: int | None
    active_params: int | None
    trainable_params: int | None
    convention: str
    seq_len: int | None
    context: int | None
    sequences: int
    tokens: int
    padded_tokens: int
    model_flops: int
    model_flops_per_token: int | float
    recompute: Recompute
    hardware_flops_per_token: int | float | None
    flops_per_token_by_convention: Mapping[str, int | float]
    entries: tuple[FlopEntry, ...]
    gaps: tuple[str, ...]
    media: Media | None = None
    verification: tuple[VerificationLine, ...] | None = None
    verified: bool | None = None
