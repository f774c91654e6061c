"""`Run`: what every source is turned into, and what `analyze` turns into a report."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from flopsight.core.dtypes import BITS
from flopsight.core.finding import Finding
from flopsight.core.layout import JobSetup
from flopsight.core.ledger import Ledger
from flopsight.core.measures import PADDED, SEQUENCES, TOKENS, Counts
from flopsight.core.peak import Peak, utilization
from flopsight.counting.flop_totals import FlopTotals, shown_conventions

# `calc` needs none of these, and imports are most of its time.
if TYPE_CHECKING:
    from flopsight.analysis.attached_evidence import AttachedEvidence
    from flopsight.analysis.roofline_verdict import RooflinePosition
    from flopsight.reports.results.benchmark import Benchmark
    from flopsight.reports.results.breakdown import Straggler
    from flopsight.reports.results.noise import Noise
    from flopsight.reports.results.serving import ServingFigures
    from flopsight.reports.results.training import RecordDetails, RunTotals, World


class Hardware(NamedTuple):
    """The job's devices. A device may be known without its peak."""

    num_devices: int | None
    peak: Peak | None = None
    device: str | None = None
    device_name: str | None = None
    dtype: str | None = None

    @classmethod
    def with_peak(cls, peak: Peak | None, num_devices: int | None) -> Hardware:
        if peak is None:
            return cls(num_devices=num_devices)
        return cls(
            num_devices=num_devices,
            peak=peak,
            device=peak.device,
            device_name=peak.device_name,
            dtype=peak.dtype,
        )

    @property
    def peak_flops_per_s(self) -> float | None:
        return self.peak.flops_per_s if self.peak else None

    @property
    def peak_16bit_flops_per_s(self) -> float | None:
        """The device's 16-bit peak, if the job runs some matmuls in fewer bits."""
        if self.peak is None or min(BITS[dtype] for dtype in self.peak.dtype.split("+")) >= 16:
            return None
        return self.peak.by_dtype.get("bf16") or self.peak.by_dtype.get("fp16")


@dataclass(frozen=True, kw_only=True, eq=False)
class Speed:
    """How fast the steps go, and how large they are. Each field is the report's of that name."""

    step_time_s: float | None = None
    tokens_per_step: float | None = None
    tokens_per_s: float | None = None
    tokens_per_s_per_device: float | None = None
    sequences_per_s: float | None = None
    seq_len: float | None = None
    global_batch: float | None = None
    micro_batch: float | None = None
    padding_share: float | None = None
    noise: Noise | None = None

    @classmethod
    def of(cls, counts: Counts, seconds: float, steps: float | None, num_devices: int) -> Speed:
        """The speed at which all devices together did `counts`."""
        tokens, sequences = counts.get(TOKENS), counts.get(SEQUENCES)
        positions = counts.get(PADDED + TOKENS)
        return cls(
            step_time_s=_ratio(seconds, steps),
            tokens_per_step=_ratio(tokens, steps),
            tokens_per_s=_ratio(tokens, seconds),
            tokens_per_s_per_device=_ratio(tokens, seconds * num_devices),
            sequences_per_s=_ratio(sequences, seconds),
            seq_len=_ratio(tokens, sequences),
            global_batch=_ratio(sequences, steps),
            padding_share=1 - tokens / positions if tokens is not None and positions else None,
        )


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


@dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """A job, whatever the evidence for it.

    The headline figures are of its steady window, in which `flops` were done in `device_s`: the
    window's length multiplied by the devices. `model` describes what was counted.
    """

    model: Ledger
    flops: FlopTotals = field(default_factory=FlopTotals)
    device_s: float | None = None
    hardware: Hardware
    speed: Speed = field(default_factory=Speed)
    speed_source: Literal["typed", "log", "record", "profile", "server"] = "typed"
    assumptions: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()

    # What the planner needs beyond the above. `devices_file` is the user's own catalogue.
    setup: JobSetup = field(default_factory=JobSetup)
    has_generation: bool = False
    devices_file: str | os.PathLike[str] | None = None

    # What the user asked. With a target, the speed is solved for, and was not measured.
    target_mfu: float | None = None
    token_budget: int | None = None
    claimed_mfu: float | None = None

    # What the figure is set against. `calc` and servers have no `evidence`, and so no waterfall.
    benchmarks: tuple[Benchmark, ...] = ()
    roofline: RooflinePosition | None = None
    evidence: AttachedEvidence | None = None
    stragglers: tuple[Straggler, ...] = ()
    # How many steps of the profiled size would do all of the run's work.
    equivalent_steps: float = 0

    # The report's sections that only some sources can fill.
    totals: RunTotals | None = None
    world: World | None = None
    recorded: RecordDetails | None = None
    serving: ServingFigures | None = None

    def share_of_peak(self, flops: float | None) -> float | None:
        """The share of the peak that `flops` are in the steady window, even if uncertain."""
        return utilization(flops, self.device_s, self.hardware.peak_flops_per_s)

    def mfu_against(self, peak_flops_per_s: float | None) -> float | None:
        """The MFU against any peak. None if the work is so uncertain that only a range is given."""
        if self.flops.is_too_uncertain:
            return None
        return utilization(self.flops.model_flops, self.device_s, peak_flops_per_s)

    @property
    def mfu(self) -> float | None:
        return self.mfu_against(self.hardware.peak_flops_per_s)

    @property
    def hfu(self) -> float | None:
        return None if self.mfu is None else self.share_of_peak(self.flops.hardware_flops)

    @property
    def mfu_range(self) -> tuple[float, float | None] | None:
        """The least and the most that the MFU can be, if the work is an estimate."""
        estimate = self.share_of_peak(self.flops.model_flops)
        if estimate is None or self.flops.bounds is None:
            return None
        low, high = self.flops.bounds
        return low * estimate, None if high is None else high * estimate

    @property
    def mfu_by_convention(self) -> dict[str, float]:
        if self.mfu is None:
            return {}
        names = shown_conventions(self.flops.by_convention, self.flops.convention)
        return {name: self.share_of_peak(self.flops.by_convention[name]) or 0.0 for name in names}

    @property
    def model_flops_per_s_per_device(self) -> float | None:
        if self.flops.model_flops is None or self.flops.is_range_alone or not self.device_s:
            return None
        return self.flops.model_flops / self.device_s

    @property
    def seq_len(self) -> float | None:
        """A step of decode makes one token for each sequence, which says nothing of its length."""
        return None if self.model.phase == "decode" else self.speed.seq_len
