"""What commands and functions return. Field names are the JSON keys."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from flopsight.core.finding import Finding

SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class Result:
    """Prints as the command's text; `to_dict` is what `--json` prints."""

    findings: tuple[Finding, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        data = _plain(asdict(self))
        findings = data.pop("findings")
        return {"schema": SCHEMA, **data, "findings": findings}

    def to_html(self) -> str:
        """The page that `--html` writes."""
        from flopsight.reports.html import html

        return html(self)

    def to_markdown(self) -> str:
        from flopsight.reports.markdown import markdown

        return markdown(self)

    def __str__(self) -> str:
        from flopsight.reports.text import plain_text

        return plain_text(self)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        # `pass` is the word that users know, and no legal field name.
        return {"pass" if key == "pass_" else key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """`status` is within, above or below, with -band or -peers; near, under, below or above,
    with -ceiling; above-peak; or not-judged."""

    status: str
    message: str
    convention: str | None = None
    band: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Peer:
    """A published run. `mfu` is by the report's own convention and peak."""

    id: str
    model: str
    device: str
    num_devices: int
    dtype: str
    seq_len: int
    tokens_per_s: float
    mfu: float
    unverified: str | None
    source: str


@dataclass(frozen=True, kw_only=True)
class Noise:
    """The standard error of the speed, as a share of it, from so many stretches of the run."""

    relative_error: float
    stretches: int


@dataclass(frozen=True, kw_only=True)
class Gate:
    passed: bool
    limit: float
    value: float
    message: str


@dataclass(frozen=True, kw_only=True)
class Report(Result):
    """Utilisation with its basis. Rates are global unless the name says otherwise.

    Where the work is not known exactly, `mfu_range` bounds the MFU. Its upper end may be unknown.
    """

    mfu: float | None
    mfu_range: tuple[float, float | None] | None = None
    hfu: float | None
    convention: str | None
    mfu_by_convention: Mapping[str, float] = field(default_factory=dict)
    mfu_vs_sustained_peak: float | None = None
    mfu_vs_16bit_peak: float | None = None
    mbu: float | None = None
    mfu_ceiling: float | None = None
    ceiling_share: float | None = None
    tokens_per_s_ceiling: float | None = None
    bound: str | None = None
    bandwidth_bytes_per_s: float | None = None
    assumptions: tuple[str, ...] = ()
    verdict: Verdict
    peers: tuple[Peer, ...] = ()
    peer_verdict: Verdict | None = None
    gate: Gate | None = None

    model: str | None = None
    origin: str
    phase: str
    params: int | None = None
    active_params: int | None = None
    trainable_params: int | None = None
    recompute: str
    gaps: tuple[str, ...] = ()
    formula: str | None = None
    model_flops_per_token: int | float | None = None
    flops_share_by_group: Mapping[str, float] = field(default_factory=dict)
    model_flops_per_s_per_device: float | None = None

    device: str | None = None
    device_name: str | None = None
    num_devices: int | None
    dtype: str | None = None
    peak_flops_per_s: float | None = None
    peak_basis: str | None = None
    peak_source: str | None = None
    sustained_peak_flops_per_s: float | None = None
    sustained_peak_basis: str | None = None

    step_time_s: float | None = None
    tokens_per_step: float | None = None
    tokens_per_s: float | None = None
    tokens_per_s_per_device: float | None = None
    sequences_per_s: float | None = None
    noise: Noise | None = None
    seq_len: float | None = None
    global_batch: float | None = None
    micro_batch: float | None = None
    padding_share: float | None = None

    target_mfu: float | None = None
    token_budget: int | None = None
    time_to_train_s: float | None = None
    days_to_train: float | None = None
    claimed_mfu: float | None = None
