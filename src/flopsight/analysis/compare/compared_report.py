"""What a comparison needs of a report, which may have been saved by any release."""

from typing import Annotated, Any

import msgspec

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.reports.result import SCHEMA
from flopsight.reports.results.breakdown import WaterfallPart
from flopsight.reports.results.noise import Noise

Size = Annotated[float, msgspec.Meta(ge=0, le=1e40)]
_TRACED_TIMES: dict[str | None, str] = {"steps": "profiled steps", "range": "a part of a trace"}


class TimedEntry(msgspec.Struct, kw_only=True):
    """An operator or a kernel of a profile."""

    name: str
    calls: Size
    seconds: Size
    shapes: tuple[tuple[int, ...], ...] = ()


class ComparedReport(msgspec.Struct, kw_only=True):
    """One side of a comparison. Each field is the JSON key of that name in a report."""

    mfu: Size | None
    convention: str | None
    hfu: Size | None = None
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
    data_wait_s: Size | None = None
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
    waterfall: list[WaterfallPart] = []
    window: str | None = None
    traces: list[str] = []
    profiled_steps: Size | None = None
    operators: list[TimedEntry] = []
    kernels: list[TimedEntry] | None = None

    @property
    def timing(self) -> str:
        """What `mfu` is taken over."""
        if any(finding.code == Code.WHOLE_RUN for finding in self.findings):
            return "the whole run"
        if self.attempts is not None:
            return "steady steps"
        if self.traces:
            return _TRACED_TIMES.get(self.window, "a whole trace")
        return "a given time"

    @property
    def step_flops(self) -> float | None:
        """A device's FLOPs in a step, if no model is known. They alone then tell two jobs apart."""
        rate = self.model_flops_per_s_per_device
        return rate * self.step_time_s if rate and self.step_time_s and not self.params else None

    @property
    def rate_dtype(self) -> str | None:
        """The dtype as far as the peak goes: fp16 and bf16 run at one rate."""
        return "bf16" if self.dtype == "fp16" else self.dtype

    def convention_factor(self, convention: str) -> float:
        """The factor from the FLOPs by the report's own convention to those by another."""
        return self.mfu_by_convention[convention] / self.mfu if self.mfu else 1.0

    def conventions(self) -> list[str]:
        if self.mfu:
            return list(self.mfu_by_convention)
        return [self.convention] if self.convention else []


def read_compared_report(data: Any, source: str) -> ComparedReport:
    """A report's JSON as a side. `source` names it in errors."""
    if isinstance(data, dict) and isinstance(data.get("schema"), int) and data["schema"] > SCHEMA:
        raise InputError(f"{source} is from a newer flopsight. Upgrade this one to read it.")
    try:
        return msgspec.convert(data, ComparedReport)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{source} is not a report from `report`, `run` or `calc`: {error}. Save one with "
            "--json."
        ) from None
