"""The section of a report on hardware counters.

Its "ladder" lists ever stricter measures of use, from GPU utilisation down to MFU. The drop from
one rung to the next shows where the time goes. OFU is the MFU that the counters alone suggest:
tensor activity, scaled by the clock.
"""

from collections.abc import Iterator, Sequence

from flopsight.core.quantities import figures, percent, plural, shorten_middle, shorten_name
from flopsight.reports.charts import Bar, BarChart
from flopsight.reports.document import (
    Cell,
    Facts,
    LongName,
    Priority,
    Row,
    Section,
    Table,
    first_and_more,
    or_dash,
)
from flopsight.reports.report import Report
from flopsight.reports.results.counters import CounterReadings, GpuReadings, HardwareCounters
from flopsight.reports.wording.method import hfu_differs
from flopsight.reports.wording.terms import OFU

_TITLE = "Hardware counters"
_MAX_GPUS = 8
_MIN_NOTABLE_SHARE = 0.005
_MIN_HEADLINE_IDLE_SHARE = 0.1
# What it means if a rung is below, or above, the one before it.
_DROP_CAUSES = {
    "GPU utilisation": "no kernel runs: data, the host, or an idle GPU",
    "SM activity": "kernels leave SMs empty: small, or waiting for others",
    "tensor activity": "SMs work, and not on matmuls: memory-bound kernels",
    "OFU": "the clock is below the one that the peak is rated at",
    "HFU": "padding, half-empty tiles, and the counters' own error",
    "MFU": "recomputed and repeated work",
}
_RISE_CAUSES = {"OFU": "the clock is above the one that the peak is rated at"}


def headline(hardware: HardwareCounters) -> str | None:
    """The headline of a report that has counters but no MFU."""
    if hardware.ofu is not None:
        line = f"OFU {percent(hardware.ofu)} ({OFU}, by the hardware's counters)"
        means = hardware.counters
        if means and means.busy_ofu and means.idle_share >= _MIN_HEADLINE_IDLE_SHARE:
            line += f", and {percent(means.busy_ofu)} while the GPUs are busy"
        return line
    if readings := hardware.counters:
        if readings.ofu is not None:
            return f"Several jobs, with a mean OFU of {percent(readings.ofu)} ({OFU})"
        shares = {"tensor activity": readings.tensor_active, "GPU utilisation": readings.gpu_util}
        known = [f"{name} {percent(share)}" for name, share in shares.items() if share is not None]
        return ", ".join([f"No OFU ({OFU})", *known])
    return "Watts against MFU" if hardware.power_fits else None


def sections(report: Report, hardware: HardwareCounters) -> Iterator[Section]:
    # Beside a job's own evidence, the counters are a check.
    priority = Priority.MAIN_EVIDENCE if report.mfu is None else Priority.LATER_FIX
    readings = hardware.counters
    if readings is None:
        yield Section(
            "Power", [Facts(list(_power(hardware)))], priority=priority, if_left_out="power"
        )
        return

    rungs = {
        "GPU utilisation": readings.gpu_util,
        "SM activity": readings.sm_active,
        "tensor activity": readings.tensor_active,
        "OFU": readings.ofu,
        "HFU": report.hfu,
        "MFU": report.mfu,
    }
    causes = dict(_DROP_CAUSES)
    if any(gpu.slower_by for gpu in hardware.gpus):
        causes["tensor activity"] += ", or a wait for the slow GPU"
    if report.hfu is not None and not hfu_differs(report):
        del rungs["HFU"]
        causes["MFU"] = causes["HFU"]
    bars = [
        Bar(name, share, percent(share), "good" if name in ("OFU", "HFU", "MFU") else "plain")
        for name, share in rungs.items()
        if share is not None
    ]
    note = "From any kernel running, down to arithmetic that the model needed."
    chart = BarChart("The counters' ladder", bars, maximum=1)
    ladder = [_ladder_table(rungs, causes, readings.idle_share)] if bars else []
    yield Section(_TITLE, ladder, note, chart, priority=priority, if_left_out="the counters")
    if len(hardware.gpus) > 1:
        table = _gpu_table(hardware.gpus)
        yield Section(_TITLE, [table], priority=Priority.ARITHMETIC, if_left_out="each GPU")
    rows = [*_counter_facts(hardware, readings, report.claimed_mfu), *_power(hardware)]
    yield Section(_TITLE, [Facts(rows)], priority=max(priority, Priority.BASIS))


def _ladder_table(
    rungs: dict[str, float | None], causes: dict[str, str], idle_share: float
) -> Table:
    rows: list[list[str]] = []
    previous_share = 1.0
    follows_unknown_rung = False
    for name, share in rungs.items():
        if share is None:
            follows_unknown_rung = True
            continue
        drop = previous_share - share
        if abs(drop) < _MIN_NOTABLE_SHARE:
            cause = ""
        elif drop < 0:
            cause = _RISE_CAUSES.get(name, "higher than the row above")
        elif not rows and idle_share >= drop:
            cause = "the GPUs are idle"
        elif follows_unknown_rung:
            cause = f"{causes[name]}; or a measure that is missing"
        else:
            cause = causes[name]
        # Adding 0.0 turns -0.0 into 0.0.
        rows.append([name, percent(share), f"{round(-drop * 100, 1) + 0.0:+.1f}", cause])
        previous_share = share
        follows_unknown_rung = False
    return Table(["from 100% down", "mean", "points", "the drop means"], rows, text_columns=4)


def _counter_facts(
    hardware: HardwareCounters, readings: CounterReadings, claimed_mfu: float | None
) -> Iterator[Row]:
    gpus = plural(len(hardware.gpus), "GPU") if hardware.gpus else "an unknown number of GPUs"
    if devices := sorted({gpu.device for gpu in hardware.gpus if gpu.device}):
        gpus += f" ({' and '.join(devices)})"
    yield "counters", f"{gpus}, from {first_and_more(hardware.counter_sources)}"

    if clock_hz := readings.held_clock_hz or readings.sm_clock_hz:
        clock = f"{clock_hz / 1e6:,.0f} MHz"
        if readings.held_clock_hz and readings.idle_share:
            clock += " when busy"
        if readings.rated_clock_hz:
            clock += f"; the peak is rated at {readings.rated_clock_hz / 1e6:,.0f}"
        yield "clock", clock
    if readings.idle_share >= _MIN_NOTABLE_SHARE:
        rest = f"; in the rest OFU is {percent(readings.busy_ofu)}" if readings.busy_ofu else ""
        yield "idle", f"{percent(readings.idle_share)} of the samples{rest}"
    if throttled := readings.throttled.items():
        reasons = [f"{reason.replace('_', ' ')} in {percent(share)}" for reason, share in throttled]
        yield "throttled", f"{', '.join(reasons)} of all the GPUs' samples"
    if claimed_mfu and readings.busy_ofu:
        busy_ofu = percent(readings.busy_ofu)
        yield "claimed", f"MFU {percent(claimed_mfu)}, against an OFU of {busy_ofu} when busy"


def _power(hardware: HardwareCounters) -> Iterator[Row]:
    if hardware.power_w:
        power = f"{hardware.power_w:,.0f} W for each GPU"
        if hardware.energy_per_token_j:
            power += f", {figures(hardware.energy_per_token_j)} J a token"
        yield "power", power
    for fit in hardware.power_fits:
        device = shorten_name(fit.device, 60) if fit.device else "an unnamed device"
        slope = f"{fit.slope_w:+.3f} W for each point of {fit.against.upper()}"
        error = f"mean error {percent(fit.mean_error)}, R² {fit.r_squared:.3f}"
        quality = f"{error}, from {plural(fit.points, 'point')}"
        yield "power fit", f"{device} alone: {fit.intercept_w:.1f} W {slope}; {quality}"
    if hardware.mfu_from_power is not None:
        yield "by that fit", f"MFU is roughly {hardware.mfu_from_power:.0%}"


def _gpu_table(gpus: Sequence[GpuReadings]) -> Table:
    title = "GPU"
    if len(gpus) > _MAX_GPUS:
        title = "the slowest GPUs"
        gpus = sorted(gpus, key=lambda gpu: (-(gpu.slower_by or 0), gpu.ofu or gpu.gpu_util or 0))
    rows: list[list[Cell]] = []
    for gpu in gpus[:_MAX_GPUS]:
        shares = gpu.gpu_util, gpu.sm_active, gpu.tensor_active, gpu.ofu
        clock = or_dash(gpu.sm_clock_hz, lambda hz: f"{hz / 1e6:,.0f}")
        power = or_dash(gpu.power_w, lambda watts: f"{watts:,.0f}")
        percents = [or_dash(share, percent) for share in shares]
        rows.append([LongName(shorten_middle(gpu.name, 44), gpu.name), *percents, clock, power])
    return Table([title, "utilisation", "SMs", "tensor", "OFU", "MHz", "W"], rows)
