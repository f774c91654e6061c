"""`Report`: the result of `calc`, `report`, `run`, `watch` and `Meter`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from flopsight.core.literals import Bound, Origin, PeakBasis, Phase, Recompute
from flopsight.core.quantities import percent, percent_range
from flopsight.reports.result import NOT_IN_JSON, Result

if TYPE_CHECKING:
    from flopsight.reports.results.breakdown import Breakdown
    from flopsight.reports.results.counters import HardwareCounters
    from flopsight.reports.results.gate import Gate
    from flopsight.reports.results.noise import Noise
    from flopsight.reports.results.serving import ServingFigures
    from flopsight.reports.results.training import LoggedFigures, RecordDetails, RunTotals, World

# `under-ceiling` has room to gain. `below-ceiling` is far below, and comes with a warning.
VerdictStatus = Literal[
    "within-expected",
    "above-expected",
    "below-expected",
    "within-band",
    "above-band",
    "below-band",
    "within-peers",
    "above-peers",
    "below-peers",
    "near-ceiling",
    "under-ceiling",
    "below-ceiling",
    "above-ceiling",
    "above-peak",
    "not-judged",
]
SECTIONS = ("breakdown", "hardware_counters", "logged", "totals", "world", "recorded", "serving")
# False for our own mypy run alone, so that code here must write `report.totals.x`, which it checks.
HAS_FLAT_KEYS = True


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """A judgement of whether an MFU is good, with the range of MFU (`band`) that it is judged by.

    `status` is within, above or below, with -expected, -band or -peers; near, under, below or
    above, with -ceiling; above-peak; or not-judged.

    `finding_code` names the finding that begins with the same message and goes on to its cause, so
    that a report can say each thing once.
    """

    status: VerdictStatus
    message: str
    convention: str | None = None
    band: tuple[float, float] | None = None
    finding_code: str | None = field(default=None, metadata=NOT_IN_JSON)


NO_MFU = Verdict(status="not-judged", message="There is no MFU to judge.")


@dataclass(frozen=True, kw_only=True)
class Peer:
    """A published run like this one. Its `mfu` is by the report's own convention and peak."""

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
class Report(Result):
    """An MFU with its basis, and a section for each kind of evidence that there was.

    Rates are of all devices, unless the name says otherwise. Where the work is not known exactly,
    `mfu_range` bounds the MFU, and its upper end may be unknown.

    The JSON is flat: a section's fields are keys of the report, and attributes of it too. So
    `report.sustained_mfu` is `report.totals.sustained_mfu`, or for a server that of `serving`.
    Without its section there is neither the key nor the attribute.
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
    bound: Bound | None = None
    bandwidth_bytes_per_s: float | None = None
    assumptions: tuple[str, ...] = ()
    verdict: Verdict
    # The planner's 80% range, the layout that it is of, and that in words with what was assumed.
    expected_mfu: tuple[float, float] | None = None
    expected_layout: Mapping[str, int | str | None] | None = None
    expected_basis: str | None = None
    band_verdict: Verdict | None = None
    peers: tuple[Peer, ...] = ()
    peer_verdict: Verdict | None = None
    gate: "Gate | None" = None

    model: str | None = None
    origin: Origin
    phase: Phase
    params: int | None = None
    active_params: int | None = None
    trainable_params: int | None = None
    recompute: Recompute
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
    peak_basis: PeakBasis | None = None
    peak_source: str | None = None
    sustained_peak_flops_per_s: float | None = None
    sustained_peak_basis: str | None = None

    step_time_s: float | None = None
    tokens_per_step: float | None = None
    tokens_per_s: float | None = None
    tokens_per_s_per_device: float | None = None
    sequences_per_s: float | None = None
    noise: "Noise | None" = None
    seq_len: float | None = None
    global_batch: float | None = None
    micro_batch: float | None = None
    padding_share: float | None = None

    target_mfu: float | None = None
    token_budget: int | None = None
    time_to_train_s: float | None = None
    days_to_train: float | None = None
    claimed_mfu: float | None = None

    breakdown: "Breakdown | None" = None
    hardware_counters: "HardwareCounters | None" = None
    logged: "LoggedFigures | None" = None
    totals: "RunTotals | None" = None
    world: "World | None" = None
    recorded: "RecordDetails | None" = None
    serving: "ServingFigures | None" = None

    @property
    def mfu_bounds(self) -> tuple[float, float | None]:
        """The least and the most that the headline's MFU may be."""
        return (self.mfu_range or (0, None)) if self.mfu is None else (self.mfu, self.mfu)

    @property
    def mfu_text(self) -> str:
        """The headline's MFU or its range in words, and empty if there is neither."""
        if self.mfu is not None:
            return percent(self.mfu)
        return percent_range(self.mfu_range) if self.mfu_range else ""

    @property
    def ofu(self) -> float | None:
        """The utilization that the hardware counters show, if there are any."""
        return self.hardware_counters.ofu if self.hardware_counters else None

    def to_dict(self) -> dict[str, Any]:
        data = super().to_dict()
        findings = data.pop("findings")
        for section in SECTIONS:
            data.update(data.pop(section) or {})
        return {**data, "findings": findings}

    if HAS_FLAT_KEYS:

        def __getattr__(self, key: str) -> Any:
            for name in SECTIONS:
                section = vars(self).get(name)
                if section is not None and key in vars(section):
                    return getattr(section, key)
            raise AttributeError(f"this report has no {key!r}")
