"""The peak against which a trace is scored: its device's, in the dtypes that its matmuls ran in."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from flopsight.api.hardware_options import HardwareOptions
from flopsight.bench.peak import resolve_peak
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.peak import Peak, blend_peaks
from flopsight.hardware.catalogue import catalogue, find_printed_name
from flopsight.hardware.device import Device
from flopsight.sources.profiler import cards
from flopsight.sources.profiler.profile import LEAST_COVERAGE, Profile, Trait

# A precision with less of the work than this, such as a rotary table's, does not move the peak.
_LEAST_DTYPE_SHARE = 0.01
# The dtypes are known if kernels that show theirs have this share of the arithmetic's time.
_LEAST_SHOWN_SHARE = 0.5


class TracePeak(NamedTuple):
    """A peak, if the device is known. Its dtype `is_assumed` if the trace does not show it."""

    peak: Peak | None
    findings: list[Finding]
    is_assumed: bool = False


class _DtypeMix(NamedTuple):
    """The weight of each dtype, the largest first. Weights are FLOPs, or else seconds."""

    weights: dict[str | None, float]
    is_by_time: bool = False
    is_assumed: bool = False


def trace_peak(profile: Profile, hardware: HardwareOptions) -> TracePeak:
    """Under mixed precision, each dtype's work has its own peak."""
    mix = _DtypeMix({hardware.dtype: 1}) if hardware.dtype else _dtype_mix(profile)
    device = hardware.device
    known = catalogue(hardware.devices_file)
    try:
        device, findings = _traced_device(profile, hardware, known)
        if Trait.XLA in profile.traits and device == "cpu" and hardware.peak_tflops is None:
            return TracePeak(_xla_cpu_peak(profile, hardware.dtype), findings)
        peaks = [hardware._replace(device=device, dtype=dtype).peak() for dtype in mix.weights]
    except InputError as error:
        if hardware.names_device or (hardware.dtype and device):
            raise
        no_peak = Code.NO_PEAK.warning(
            message=f"{error} With no peak there is no MFU.",
            action="Give --device or --peak-tflops.",
        )
        return TracePeak(None, [no_peak])
    if hardware.peak_tflops is not None:
        return TracePeak(peaks[0], findings)
    if len(peaks) == 1:
        return TracePeak(peaks[0], findings, mix.is_assumed)
    # Where only times are known, every dtype is taken to reach the same share of its own peak.
    work = {
        peak.dtype: weight * peak.flops_per_s if mix.is_by_time else weight
        for peak, weight in zip(peaks, mix.weights.values(), strict=True)
    }
    rates = {peak.dtype: peak.flops_per_s for peak in peaks}
    return TracePeak(blend_peaks(peaks[0], work, rates), findings, mix.is_assumed)


def bounded_by_device(profile: Profile, hardware: HardwareOptions) -> Profile:
    """Where shapes only bound a call's work, its time bounds it too."""
    peak = trace_peak(profile, hardware).peak if profile.flops_spread else None
    if peak is None:
        return profile
    rates = {} if peak.basis == "user" else peak.by_dtype
    return profile.bounded_by_peak(lambda dtype: rates.get(dtype or "", peak.flops_per_s))


def _dtype_mix(profile: Profile) -> _DtypeMix:
    """By the counted FLOPs if they are nearly all, and else by the kernels' time.

    Kernels that show no dtype are taken to be like those that do, unless those are a small part,
    as the fp32 router of a 16-bit model is.
    """
    is_by_time = (profile.coverage or 0) < LEAST_COVERAGE or not profile.total_flops
    weights: Counter[str | None] = Counter()
    if is_by_time:
        weights.update(profile.seconds_by_dtype)
    else:
        for (_, dtype), flops in profile.flops.items():
            weights[dtype] += round(flops)
    total = weights.total()
    hidden = weights.pop(None, 0)
    if not total or hidden > (1 - _LEAST_SHOWN_SHARE) * total:
        return _DtypeMix({None: 1}, is_assumed=True)
    least = _LEAST_DTYPE_SHARE * total
    return _DtypeMix({dtype: n for dtype, n in weights.most_common() if n > least}, is_by_time)


def _xla_cpu_peak(profile: Profile, dtype: object) -> Peak:
    """One host's virtual devices share its cores."""
    peak = resolve_peak("cpu", dtype, library="jax")
    sharing = len(profile.ranks) / len(set(profile.traces))
    return replace(peak, flops_per_s=peak.flops_per_s / sharing)


def _traced_device(
    profile: Profile, hardware: HardwareOptions, known: tuple[Device, ...]
) -> tuple[str | None, list[Finding]]:
    """The user's device, or else the trace's. With --peak-tflops, neither need be known."""
    if profile.card is None:
        if not hardware.names_device:
            what = (
                "its device"
                if profile.on_device
                else ("its CPU; `--device cpu` uses this machine's")
            )
            raise InputError(f"The trace does not name {what}.")
        return hardware.device, []
    if hardware.device is not None:
        return hardware.device, _device_mismatch(profile.card.name, hardware.device, known)
    try:
        entry, findings = cards.identify(profile.card, known)
    except InputError:
        if hardware.peak_tflops is None:
            raise
        return None, []
    return entry.id, findings


def _device_mismatch(traced_name: str, given_name: str, known: tuple[Device, ...]) -> list[Finding]:
    traced, given = find_printed_name(traced_name, known), find_printed_name(given_name, known)
    if not (traced and given) or traced.peak_flops_per_s == given.peak_flops_per_s:
        return []
    return [
        Code.DEVICE_OVERRIDDEN.warning(
            message=f"--device is {given.id}, but the trace is from {traced.id}.",
            action="Leave out --device to use the trace's own.",
        )
    ]
