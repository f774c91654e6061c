"""The section of a report that describes inference. Field names are the JSON keys."""

from dataclasses import dataclass

from flopsight.reports.report import Verdict


@dataclass(frozen=True, kw_only=True)
class PhaseFigures:
    """Prefill or decode. A server mixes the two, so its rates are over their common time, and
    neither has a `seconds`, a ceiling or a verdict of its own."""

    tokens: float
    tokens_per_s: float | None
    seconds: float | None = None
    mfu: float | None = None
    mbu: float | None = None
    mfu_ceiling: float | None = None
    ceiling_share: float | None = None
    bound: str | None = None
    verdict: Verdict | None = None


@dataclass(frozen=True, kw_only=True)
class ServingPoint:
    """One stretch of a server's time, or of a meter's calls."""

    end_s: float
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    running: float
    waiting: float | None
    mfu: float | None
    mbu: float | None
    mfu_ceiling: float | None


@dataclass(frozen=True, kw_only=True)
class ServingFigures:
    """A server, or metered calls of `generate`.

    The report's `mfu` and `mbu` are over the time under load, `sustained_` over all that was seen,
    and `peak_` of the best stretch. `batch` is the mean of one engine's decode passes.
    """

    server: str | None
    engine: str
    engines: int
    tp: int
    record: str | None
    prefill: PhaseFigures
    decode: PhaseFigures
    cached_tokens: float
    batch: float | None
    context: float | None
    sustained_mfu: float | None
    sustained_mbu: float | None
    sustained_prefill_tokens_per_s: float | None
    sustained_decode_tokens_per_s: float | None
    peak_mfu: float | None
    peak_mbu: float | None
    peak_prefill_tokens_per_s: float | None
    peak_decode_tokens_per_s: float | None
    total_tokens: float
    total_model_flops: float | None
    wall_time_s: float
    steady_time_s: float
    unseen_s: float
    timeline: tuple[ServingPoint, ...]
