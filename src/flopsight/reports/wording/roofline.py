"""The document of `roofline`, and the section that puts a report's run on its roofline."""

from collections.abc import Iterator

from flopsight.core.quantities import duration, figures, percent, shapes, short, si, speed
from flopsight.reports.charts import (
    Axis,
    ChartSeries,
    LineChart,
    RooflineChart,
    RooflinePoint,
    percent_axis,
)
from flopsight.reports.document import Document, Facts, FirstScreen, Paragraph, Row, Section, Table
from flopsight.reports.report import Report
from flopsight.reports.results.inference import PassLimits, Roofline
from flopsight.reports.wording.arithmetic import arithmetic_section
from flopsight.reports.wording.findings import findings_section, top_findings
from flopsight.reports.wording.terms import MFU, count_name


def document(roofline: Roofline) -> Document:
    at_most = (
        "It does not fit in memory. If it did, at most" if roofline.fits is False else "At most"
    )
    headline = (
        f"{at_most} {percent(roofline.mfu_ceiling)} MFU ({MFU}), or "
        f"{short(roofline.tokens_per_s_ceiling)} tokens/s: {roofline.bound}-bound"
    )
    if roofline.context:
        headline += f" at {roofline.context:,} tokens of context"
    facts = Facts([*_workload_facts(roofline), *_limit_facts(roofline)])
    assumptions = Facts([("assumed", assumption) for assumption in roofline.assumptions])
    first_screen = _first_screen(roofline)
    sections = [
        arithmetic_section(facts, assumptions),
        Section("Roofline", chart=_roofline_chart(roofline)),
        _sweep_section(roofline),
        findings_section(roofline.findings, first_screen),
    ]
    return Document(headline, first_screen, sections)


def _first_screen(roofline: Roofline) -> FirstScreen:
    bandwidth = si(roofline.bandwidth_bytes_per_s, "B/s")
    basis = [
        _workload(roofline),
        f"{roofline.num_devices} × {roofline.device_name or 'device'}",
        f"{speed(roofline.peak_flops_per_s)} in {roofline.dtype} and {bandwidth}",
        count_name(roofline.convention),
    ]
    verdict = "It does not fit. " if roofline.fits is False else ""
    at_length = f"At {roofline.context:,} tokens of context" if roofline.context else "Here"
    if roofline.bound == "compute":
        verdict += (
            f"{at_length} it is compute-bound, from batch {roofline.compute_bound_batch or 1:,} on."
        )
    elif roofline.compute_bound_batch:
        verdict += (
            f"{at_length} it is memory-bound, up to batch {roofline.compute_bound_batch - 1:,}."
        )
    else:
        verdict += (
            f"{at_length} it is memory-bound at any batch, since the cache grows with the batch."
        )
        if any(point.bound == "compute" for point in roofline.sweep):
            verdict += " With a shorter context, a large batch is compute-bound."
    return FirstScreen(
        title=f"The ceiling of {roofline.model or 'a model'}",
        figures=[
            (f"{MFU} (MFU) at most", percent(roofline.mfu_ceiling)),
            ("tokens/s at most", short(roofline.tokens_per_s_ceiling)),
            ("held on each device", si(roofline.memory_bytes, "B")),
        ],
        basis=" · ".join(basis),
        verdict=verdict,
        findings=top_findings(roofline.findings),
    )


def _workload(roofline: Roofline) -> str:
    length = f" × {roofline.context:,} tokens" if roofline.context else ""
    return f"{roofline.phase}, batch {roofline.batch:,}{length}"


def _weights_and_cache(weight_bytes: float, cache_bytes: float) -> str:
    return f"{si(weight_bytes, 'B')} of weights + {si(cache_bytes, 'B')} of cache"


def _workload_facts(roofline: Roofline) -> Iterator[Row]:
    size = f"{short(roofline.params)} parameters" if roofline.params else None
    bits = f"weights in {roofline.weight_bits:.3g} bits, cache in {roofline.cache_bits:g}"
    yield "model", f"{', '.join(filter(None, (roofline.model, size)))}; {bits}"

    workload = _workload(roofline)
    if roofline.num_devices > 1:
        workload += f", over {roofline.num_devices} devices"
    yield "workload", workload

    rates = f"{speed(roofline.peak_flops_per_s)} in {roofline.dtype} ({roofline.peak_basis})"
    rates += f", {si(roofline.bandwidth_bytes_per_s, 'B/s')} ({roofline.bandwidth_basis})"
    yield "device", ": ".join(filter(None, (roofline.device_name, rates)))

    compute_time = duration(roofline.flops / roofline.peak_flops_per_s)
    work = f"{si(roofline.flops, 'FLOP')} a pass ({count_name(roofline.convention)})"
    yield "work", f"{work}: {compute_time}"
    moved = _weights_and_cache(roofline.weight_bytes, roofline.cache_bytes)
    yield "bytes", f"{moved}: {duration(roofline.bytes / roofline.bandwidth_bytes_per_s)}"
    ridge = figures(roofline.ridge_flops_per_byte)
    yield "intensity", f"{figures(roofline.intensity)} FLOPs a byte; the ridge is at {ridge}"


def _limit_facts(roofline: Roofline) -> Iterator[Row]:
    if not roofline.compute_bound_batch:
        yield "bound", "by memory for every batch, at this length"
    elif roofline.compute_bound_batch > 1:
        yield "bound", f"by compute from batch {roofline.compute_bound_batch:,} on, at this length"

    weight_bytes = roofline.held_weight_bytes
    memory = _weights_and_cache(weight_bytes, roofline.memory_bytes - weight_bytes)
    if roofline.capacity_bytes:
        memory += f" {'fit' if roofline.fits else 'do not fit'}"
        memory += f" in {si(roofline.capacity_bytes, 'B')}"
    if roofline.max_batch:
        memory += f"; up to batch {roofline.max_batch:,}"
    yield "memory", memory

    if roofline.measured_mfu_ceiling and roofline.measured_tokens_per_s_ceiling:
        mfu = percent(roofline.measured_mfu_ceiling)
        rate = short(roofline.measured_tokens_per_s_ceiling)
        yield "measured", f"at the benchmark's rates, {mfu}, or {rate} tokens/s"


def _roofline_chart(roofline: Roofline) -> RooflineChart:
    def chart_point(point: PassLimits) -> RooflinePoint:
        flops_per_s = point.mfu_ceiling * roofline.peak_flops_per_s
        return RooflinePoint(point.intensity, flops_per_s, f"batch {point.batch:,}")

    other_batches = [
        chart_point(point)
        for point in roofline.sweep
        if point.context == roofline.context and point.batch != roofline.batch
    ]
    groups = {f"batch {roofline.batch:,}": [chart_point(roofline)], "other batches": other_batches}
    return RooflineChart(roofline.peak_flops_per_s, roofline.bandwidth_bytes_per_s, groups)


def _sweep_section(roofline: Roofline) -> Section:
    """The MFU ceiling at each batch size and context length."""
    contexts = list(dict.fromkeys(point.context for point in roofline.sweep))
    batches = list(dict.fromkeys(point.batch for point in roofline.sweep))
    cells = {(point.batch, point.context): _sweep_cell(point) for point in roofline.sweep}
    header = ["batch", *(f"at {context:,}" if context else "ceiling" for context in contexts)]
    rows = [[f"{batch:,}", *(cells[batch, context] for context in contexts)] for batch in batches]
    key = Paragraph(
        "The MFU ceiling by batch and length. Values in brackets do not fit in memory.", "dim"
    )

    series = []
    for context in contexts:
        points = [point for point in roofline.sweep if point.context == context]
        name = f"{context:,} tokens" if context else "ceiling"
        x = [point.batch for point in points]
        y = [point.mfu_ceiling for point in points]
        too_large = [point.fits is False for point in points]
        series.append(ChartSeries(name, x, y, "lines+markers", hollow=too_large))
    chart = LineChart(
        "The MFU ceiling by batch", series, Axis("batch", log=True), percent_axis("MFU ceiling")
    )
    note = "An open marker does not fit in memory."
    return Section("By batch and length", [Table(header, rows), key], note, chart)


def _sweep_cell(point: PassLimits) -> str:
    return f"({percent(point.mfu_ceiling)})" if point.fits is False else percent(point.mfu_ceiling)


def report_section(report: Report) -> Section:
    """A chart of the run, or of its phases, and of its costliest operators."""
    peak, bandwidth = report.peak_flops_per_s, report.bandwidth_bytes_per_s
    if not (peak and bandwidth):
        return Section()
    utilizations = {"this run": (report.mfu, report.mbu)}
    if report.serving and report.serving.engine == "generate":
        prefill, decode = report.serving.prefill, report.serving.decode
        utilizations = {"prefill": (prefill.mfu, prefill.mbu), "decode": (decode.mfu, decode.mbu)}

    groups: dict[str, list[RooflinePoint]] = {}
    for name, (mfu, mbu) in utilizations.items():
        if mfu and mbu:
            intensity = mfu * peak / mbu / bandwidth
            groups[name] = [RooflinePoint(intensity, mfu * peak, f"{name}: {percent(mfu)}")]
    operators = report.breakdown.operators if report.breakdown else ()
    for operator in operators:
        if operator.intensity and operator.flops_per_s:
            label = f"{operator.name} {shapes(operator.shapes)}"
            point = RooflinePoint(operator.intensity, operator.flops_per_s, label)
            groups.setdefault("costliest operators", []).append(point)
    if not groups:
        return Section()

    # Without an MBU the run has no intensity, so it is a horizontal line and not a point.
    mean_flops_per_s = None if report.mbu else report.model_flops_per_s_per_device
    chart = RooflineChart(peak, bandwidth, groups, mean_flops_per_s)
    note = "Under the slope, memory is the bound. Under the flat part, arithmetic is."
    return Section("Roofline", note=note, chart=chart)
