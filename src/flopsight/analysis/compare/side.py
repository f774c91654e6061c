"""What a comparison needs of a report, which may have been saved by any release."""

from typing import Annotated, Any

import msgspec

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.reports.report import Noise
from flopsight.reports.result import SCHEMA
from flopsight.reports.results.breakdown import Part

Size = Annotated[float, msgspec.Meta(ge=0, le=1e40)]


class Side(msgspec.Struct, kw_only=True):
    mfu: Size | None
    convention: str | None
    findings: list[Finding] = []
    mfu_by_convention: dict[str, Size] = {}
    mfu_vs_16bit_peak: Size | None = None
    model: str | None = None
    phase: str = "train"
    params: Size | None = None
    active_params: Size | None = None
    trainable_params: Size | None = None
    model_flops_per_token: Size | None = None
    model_flops_per_s_per_device: Size | None = None
    device: str | None = None
    device_name: str | None = None
    num_devices: int | None = None
    dtype: str | None = None
    peak_flops_per_s: Size | None = None
    peak_basis: str | None = None
    step_time_s: Size | None = None
    tokens_per_step: Size | None = None
    tokens_per_s: Size | None = None
    tokens_per_s_per_device: Size | None = None
    sequences_per_s: Size | None = None
    global_batch: Size | None = None
    seq_len: Size | None = None
    micro_batch: Size | None = None
    padding_share: Size | None = None
    sustained_mfu: Size | None = None
    attempts: int | None = None
    record: str | None = None
    noise: Noise | None = None
    waterfall: list[Part] = []
    window: str | None = None
    traces: list[str] = []

    @property
    def timing(self) -> str:
        """What `mfu` is taken over."""
        if any(finding.code == Code.WHOLE_RUN for finding in self.findings):
            return "the whole run"
        if self.attempts is not None:
            return "steady steps"
        if self.traces:
            return "profiled steps" if self.window == "steps" else "a whole trace"
        return "a given time"

    @property
    def step_flops(self) -> float | None:
        """One device's. Where no model is known, it alone tells that two jobs differ."""
        rate = self.model_flops_per_s_per_device
        return rate * self.step_time_s if rate and self.step_time_s and not self.params else None

    def scale(self, convention: str) -> float:
        """From the report's own convention to another."""
        return self.mfu_by_convention[convention] / self.mfu if self.mfu else 1.0

    def conventions(self) -> list[str]:
        return [*self.mfu_by_convention] if self.mfu else [*filter(None, [self.convention])]


def side_of(data: Any, source: str) -> Side:
    if isinstance(data, dict) and isinstance(data.get("schema"), int) and data["schema"] > SCHEMA:
        raise InputError(f"{source} is from a newer flopsight. Upgrade this one to read it.")
    try:
        return msgspec.convert(data, Side)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{source} is no report of `report`, `run` or `calc`: {error}. Save one with --json."
        ) from None
