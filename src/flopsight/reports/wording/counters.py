"""Hardware counters as rows of plain words."""

from collections.abc import Iterator

from flopsight.core.quantities import clipped, figures, percent, plural
from flopsight.reports.results.evidence import EvidenceReport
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


def headline(report: EvidenceReport) -> str | None:
    """Of counters that come with no MFU."""
    if report.ofu is not None:
        return f"OFU {percent(report.ofu)}, by the hardware's counters"
    if own := report.counters:
        rungs = {"tensor activity": own.tensor_active, "GPU utilisation": own.gpu_util}
        known = (
            f"   {name} {percent(share)}" for name, share in rungs.items() if share is not None
        )
        return "No OFU" + "".join(known)
    return "Watts against MFU" if report.power_fits else None


def rungs(report: EvidenceReport) -> dict[str, float | None]:
    assert report.counters
    own = report.counters
    shares = own.gpu_util, own.sm_active, own.tensor_active, report.ofu, report.hfu, report.mfu
    return dict(zip(_DROPS, shares, strict=True))


def ladder(report: EvidenceReport) -> Table:
    assert report.counters
    own = report.counters
    rows: list[list[str]] = []
    above, skipped = 1.0, False
    for (name, meaning), share in zip(_DROPS.items(), rungs(report).values(), strict=True):
        if share is None:
            skipped = True
            continue
        drop = above - share
        if abs(drop) < _LEAST_DROP:
            meaning = ""
        elif drop < 0:
            meaning = _RISES.get(name, "higher than the rung above, which is no cause of it")
        elif not rows and own.idle_share >= drop:
            meaning = "the GPUs are idle"
        elif skipped:
            meaning += "; or a rung that is not known"
        rows.append([name, percent(share), f"{round(-drop * 100, 1) + 0.0:+.1f}", meaning])
        above, skipped = share, False
    return ["from 100% down", "share", "points", "the drop means"], rows


def facts(report: EvidenceReport) -> Iterator[tuple[str, str]]:
    more = f" and {len(report.counter_sources) - 1} more" * (len(report.counter_sources) > 1)
    if own := report.counters:
        kinds = " and ".join(sorted({gpu.device for gpu in report.gpus if gpu.device}))
        gpus = plural(len(report.gpus), "GPU") + f" ({kinds})" * bool(kinds)
        yield "counters", f"{gpus}, from {report.counter_sources[0]}{more}"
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
    if report.claimed_mfu and report.counters and report.counters.busy_ofu:
        busy = percent(report.counters.busy_ofu)
        yield "claimed", f"MFU {percent(report.claimed_mfu)}, against an OFU of {busy} when busy"
    if report.power_w:
        energy = report.energy_per_token_j
        yield (
            "power",
            f"{report.power_w:,.0f} W for each GPU"
            + (f", {figures(energy)} J a token" if energy else ""),
        )
    for fit in report.power_fits:
        line = (
            f"{fit.intercept_w:.1f} W {fit.slope_w:+.3f} W for each point of {fit.against.upper()}"
        )
        error = f"mean error {percent(fit.mean_error)}, R² {fit.r_squared:.3f}"
        about = clipped(fit.device, 60) if fit.device else "an unnamed device"
        yield "power fit", f"{about} alone: {line}; {error}, from {plural(fit.points, 'point')}"
    if report.mfu_from_power is not None:
        yield "by that fit", f"MFU is roughly {report.mfu_from_power:.0%}"


def gpus(report: EvidenceReport) -> Table:
    chosen = list(report.gpus)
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
