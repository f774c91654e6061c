"""A device's peak, and the one function that turns work and time into a share of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from flopsight.core.finding import Finding
from flopsight.core.literals import PeakBasis

# An A100's 16-bit peak. Many frameworks divide by it on a device that they do not know.
A100_PEAK = 312e12

# What a CPU's peak is measured with. Each library has matmuls of its own speed.
CpuLibrary = Literal["torch", "jax", "numpy"]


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
    basis: PeakBasis
    source: str
    sustained_flops_per_s: float | None = None
    by_dtype: Mapping[str, float] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True, kw_only=True)
class DeviceMemory:
    """One device's memory bandwidth and size. The bandwidth's `basis` is as for a peak."""

    bytes_per_s: float
    basis: PeakBasis
    size_bytes: float | None = None


def utilization(
    flops: float | None, device_s: float | None, peak_flops_per_s: float | None
) -> float | None:
    """The share of the peak that `flops` are, or None if an input is unknown.

    `device_s` is the time multiplied by the devices that did the work. Steady, sustained, live and
    per-phase MFU, and HFU, are this function over different work and time.
    """
    if flops is None or not device_s or not peak_flops_per_s:
        return None
    return flops / (device_s * peak_flops_per_s)


def blend_peaks(
    peak: Peak, flops_by_dtype: Mapping[str, float], rate_by_dtype: Mapping[str, float]
) -> Peak:
    """The peak under mixed precision: the rate of the work with each dtype at its own peak."""
    least_s = sum(flops / rate_by_dtype[dtype] for dtype, flops in flops_by_dtype.items())
    return replace(
        peak,
        dtype="+".join(sorted(flops_by_dtype, key=lambda dtype: -flops_by_dtype[dtype])),
        flops_per_s=sum(flops_by_dtype.values()) / least_s,
        basis="blended" if len(flops_by_dtype) > 1 else peak.basis,
        sustained_flops_per_s=None,
    )
