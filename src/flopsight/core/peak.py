"""The denominator of every utilisation figure."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from flopsight.core.finding import Finding


@dataclass(frozen=True, kw_only=True)
class Peak:
    """The dense rate of one device.

    `basis` is datasheet, measured or user. `by_dtype` holds the device's datasheet rates, for
    mixed precision and for the 16-bit figure that stands beside a lower one.
    """

    device: str | None
    device_name: str | None
    dtype: str
    flops_per_s: float
    basis: str
    source: str
    sustained_flops_per_s: float | None = None
    by_dtype: Mapping[str, float] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Memory:
    """One device's. `basis` is that of the bandwidth: datasheet, measured or user."""

    bytes_per_s: float
    basis: str
    size_bytes: float | None = None
