"""Hardware counters as rows of plain words."""

from collections.abc import Iterator, Sequence

from flopsight.core.quantities import clipped, figures, percent, plural
from flopsight.reports.report import Report
from flopsight.reports.results.counters import GpuReadings, HardwareCounters, Readings
from flopsight.reports.wording.breakdown import Table

_MOST_GPUS = 8
_LEAST_DROP = 0.005
# What lies between each rung and the one above it.
_DROPS = {
    "GPU utilisation": "no kernel runs: data, the host, or an idle GPU",
    "SM activity": "kernels leave SMs empty: small, or waiting for others",
    "tensor activity": "SMs work, and not on matmuls: memory-bound kernels",
    "OFU": "the clock is below the one that the peak is rated at",
    "HFU": "padding, half-empty tiles, and the counters' own error",
    "MFU": "recomputed and repeated work",
}
_RISES = {"OFU": "the clock is above the one that the peak is rated at"}


def headline(section: HardwareCounters) -> str | None:
    """Of counters that come with no MFU."""
    if section.ofu is not None:
        return f"OFU {percent(section.ofu)}, by the hardware's counters"
    if own := section.counters:
        rungs = {"tensor activity": own.tensor_active, "GPU utilisation": own.gpu_util}
        known = (
            f"   {name} {percent(share)}" for name, share in rungs.items() if share is not None
        )
        return "No OFU" + "".join(known)
    return "Watts against MFU" if section.power_fits else None


def rungs(report: Report, readings: Readings) -> dict[str, float | None]:
    shares = (
        readings.gpu_util,
        readings.sm_active,
        readings.tensor_active,
        readings.ofu,
        report.hfu,
        report.mfu,
    )
    return dict(zip(_DROPS, shares, strict=True))


def ladder(report: Report, readings: Readings) -> Table:
    rows: list[list[str]] = []
    above, skipped = 1.0, False
    for (name, meaning), share in zip(
        _DROPS.items(), rungs(report, readings).values(), strict=True
    ):
        if share is None:
            skipped = True
            continue
        drop = above - share
        if abs(drop) < _LEAST_DROP:
            meaning = ""
        elif drop < 0:
            meaning = _RISES.get(name, "higher than the rung above, which is no cause of it")
        elif not rows and readings.idle_share >= drop:
            meaning = "the GPUs are idle"
        elif skipped:
            meaning += "; or a rung that is not known"
        rows.append([name, percent(share), f"{round(-drop * 100, 1) + 0.0:+.1f}", meaning])
        above, skipped = share, False
    return ["from 100% down", "share", "points", "the drop means"], rows


def facts(section: HardwareCounters, claimed_mfu: float | None) -> Iterator[tuple[str, str]]:
    more = f" and {len(section.counter_sources) - 1} more" * (len(section.counter_sources) > 1)
    if own := section.counters:
        kinds = " and ".join(sorted({gpu.device for gpu in section.gpus if gpu.device}))
        gpus = plural(len(section.gpus), "GPU") + f" ({kinds})" * bool(kinds)
        yield "counters", f"{gpus}, from {section.counter_sources[0]}{more}"
        if clock := own.held_clock_hz or own.sm_clock_hz:
            rated = (
                f"; the peak is rated at {own.rated_clock_hz / 1e6:,.0f}"
                if own.rated_clock_hz
                else ""
            )
            busy = " when busy" * bool(own.held_clock_hz and own.idle_share)
            yield "clock", f"{clock / 1e6:,.0f} MHz{busy}{rated}"
        if own.idle_share >= _LEAST_DROP:
            busy = f"; in the rest OFU is {percent(own.busy_ofu)}" if own.busy_ofu else ""
            yield "idle", f"{percent(own.idle_share)} of the samples{busy}"
        if own.throttled:
            held = (f"{why.replace('_', ' ')} {percent(s)}" for why, s in own.throttled.items())
            yield "throttled", ", ".join(held)
    if claimed_mfu and section.counters and section.counters.busy_ofu:
        busy = percent(section.counters.busy_ofu)
        yield "claimed", f"MFU {percent(claimed_mfu)}, against an OFU of {busy} when busy"
    if section.power_w:
        energy = section.energy_per_token_j
        yield (
            "power",
            f"{section.power_w:,.0f} W for each GPU"
            + (f", {figures(energy)} J a token" if energy else ""),
        )
    for fit in section.power_fits:
        line = (
            f"{fit.intercept_w:.1f} W {fit.slope_w:+.3f} W for each point of {fit.against.upper()}"
        )
        error = f"mean error {percent(fit.mean_error)}, R² {fit.r_squared:.3f}"
        about = clipped(fit.device, 60) if fit.device else "an unnamed device"
        yield "power fit", f"{about} alone: {line}; {error}, from {plural(fit.points, 'point')}"
    if section.mfu_from_power is not None:
        yield "by that fit", f"MFU is roughly {section.mfu_from_power:.0%}"


def gpus(readings: Sequence[GpuReadings]) -> Table:
    chosen = list(readings)
    if len(chosen) > _MOST_GPUS:
        chosen.sort(key=lambda gpu: (-(gpu.slower_by or 0), gpu.ofu or gpu.gpu_util or 0))
    rows = []
    for gpu in chosen[:_MOST_GPUS]:
        shares = (gpu.gpu_util, gpu.sm_active, gpu.tensor_active, gpu.ofu)
        amounts = (gpu.sm_clock_hz and gpu.sm_clock_hz / 1e6, gpu.power_w)
        rows.append(
            [clipped(gpu.name, 44)]
            + [percent(share) if share is not None else "-" for share in shares]
            + [f"{amount:,.0f}" if amount is not None else "-" for amount in amounts]
        )
    first = "GPU" if len(chosen) <= _MOST_GPUS else "the slowest GPUs"
    return [first, "utilisation", "SMs", "tensor", "OFU", "MHz", "W"], rows
