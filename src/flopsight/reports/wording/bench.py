"""The document of `bench`: what a device sustains in matmuls, memory or whole models."""

from collections.abc import Iterator, Sequence
from statistics import median

from flopsight.core.quantities import duration, figures, percent, plural, short, si, speed
from flopsight.reports.charts import Axis, Bar, BarChart, ChartSeries, LineChart, percent_axis
from flopsight.reports.document import (
    Block,
    Document,
    Facts,
    FirstScreen,
    Paragraph,
    Row,
    Section,
    Table,
    or_dash,
)
from flopsight.reports.results.benchmark import (
    Benchmark,
    MatmulRate,
    RankSpread,
    Saturation,
    SustainedRate,
)
from flopsight.reports.wording.findings import findings_section, top_findings
from flopsight.reports.wording.terms import MFU

_MAX_SHAPES = 12
_PROBES_NOTE = (
    "Those figures are sustained over the whole window, and are the ones to quote. The batch was "
    "chosen by brief probes, which may read higher on a cool device, or lower on a busy one."
)
_STOP_REASONS = {
    "saturated": "saturated",
    "memory": "memory ran out",
    "time": "steps grew too long",
    "max-batch": "at --max-batch",
}


def document(benchmark: Benchmark) -> Document:
    headline = _headline(benchmark)
    setup = dict(_setup(benchmark))
    first_screen = FirstScreen(
        title=f"{benchmark.device_name} under load",
        figures=list(_main_figures(benchmark)),
        basis=" · ".join(setup[name] for name in ("window", "peak", "software") if name in setup),
        verdict=f"{headline}.",
        findings=top_findings(benchmark.findings),
        findings_title="Bear in mind",
    )
    sections = [
        _memory_chart(benchmark),
        _matmul_chart(benchmark.matmuls),
        _saturation_chart(benchmark.workloads),
        _rank_chart(benchmark.spreads),
        Section("The figures", [Facts(list(setup.items())), *_measurements(benchmark)]),
        findings_section(benchmark.findings, first_screen),
    ]
    return Document(headline, first_screen, sections)


def _headline(benchmark: Benchmark) -> str:
    dtype = benchmark.dtype
    if benchmark.mfu_ceiling:
        return f"At best {percent(benchmark.mfu_ceiling)} MFU in {dtype}: {benchmark.model}"
    if benchmark.bandwidth_bytes_per_s:
        headline = f"Memory moves {_gb_per_s(benchmark.bandwidth_bytes_per_s)}"
        if ridge := benchmark.ridge_flops_per_byte:
            headline += f"; the ridge is at {figures(ridge)} FLOPs a byte in {dtype}"
        return headline
    sustained, burst = benchmark.sustained_flops_per_s, benchmark.burst_flops_per_s
    if sustained and burst:
        return f"{dtype} sustains {speed(sustained)}, and bursts to {speed(burst)}"
    if mfus := [workload.mfu for workload in benchmark.workloads if workload.mfu]:
        low, high = percent(min(mfus)), percent(max(mfus))
        span = low if low == high else f"{low} to {high}"
        return f"MFU {span} ({MFU}) in {dtype}, sustained at the best batch"
    if any(workload.batch for workload in benchmark.workloads):
        return f"Throughput in {dtype}, at the best batch"
    for matmul in benchmark.matmuls:
        if matmul.dtype == dtype:
            return f"{dtype} is {matmul.status}: {matmul.reason}"
    return "Nothing was measured"


def _main_figures(benchmark: Benchmark) -> Iterator[Row]:
    if benchmark.mfu_ceiling:
        yield f"{MFU} (MFU) at best", percent(benchmark.mfu_ceiling)
    if benchmark.bandwidth_bytes_per_s:
        yield "memory bandwidth", si(benchmark.bandwidth_bytes_per_s, "B/s")
    if benchmark.sustained_flops_per_s and benchmark.burst_flops_per_s:
        yield f"sustained in {benchmark.dtype}", speed(benchmark.sustained_flops_per_s)
        yield "burst", speed(benchmark.burst_flops_per_s)
    label = f"{MFU} (MFU)"
    for workload in benchmark.workloads:
        if workload.mfu:
            yield f"{label}, {workload.name}", percent(workload.mfu)
            label = "MFU"


def _setup(benchmark: Benchmark) -> Iterator[Row]:
    device = benchmark.device_name
    if benchmark.device:
        device += f" ({benchmark.device})"
    if benchmark.num_devices > 1:
        device += f"; the slowest of {benchmark.num_devices:,}"
    yield "device", device
    from_datasheet = benchmark.peak_basis == "datasheet"
    if benchmark.peak_flops_per_s and (from_datasheet or benchmark.shapes or benchmark.workloads):
        source = "from the datasheet" if from_datasheet else "the best burst here"
        yield "peak", f"{speed(benchmark.peak_flops_per_s)} in {benchmark.dtype}, {source}"
    yield "window", f"{duration(benchmark.duration_s)} of wall time for each figure, after warm-up"
    if benchmark.buffer_bytes and benchmark.cache_bytes:
        ratio = benchmark.buffer_bytes / benchmark.cache_bytes
        yield "buffers", f"{si(benchmark.buffer_bytes, 'B')} each, {ratio:.0f} times the cache"
    if benchmark.workloads:
        rule = f"saturated if two doublings gain under {percent(benchmark.workloads[0].noise_band)}"
        yield "suite", f"version {benchmark.suite_version}; {rule}"
    versions = [f"{name} {version}" for name, version in benchmark.software.items()]
    yield "software", ", ".join(versions)
    if benchmark.saved:
        yield "saved", benchmark.saved


def _measurements(benchmark: Benchmark) -> Iterator[Block]:
    matmuls = benchmark.matmuls
    if benchmark.kernels:
        yield _memory_table(benchmark)
    if measured := [matmul for matmul in matmuls if matmul.window]:
        yield _matmul_table(measured)
    failed = [matmul for matmul in matmuls if not matmul.window]
    yield Facts([(matmul.dtype, f"{matmul.status}: {matmul.reason}") for matmul in failed])
    if benchmark.shapes:
        yield from _model_shapes(benchmark)
    if benchmark.workloads:
        yield from _workload_tables(benchmark.workloads)
    if benchmark.spreads:
        yield _spread_table(benchmark)
    yield _telemetry(benchmark)


def _gb_per_s(bytes_per_s: float) -> str:
    return f"{figures(bytes_per_s / 1e9)} GB/s"


def _shape(sizes: Sequence[int]) -> str:
    return "×".join(map(str, sizes))


def _margin(window: SustainedRate | None) -> str:
    """How far the 95% interval reaches above the rate."""
    if not (window and window.interval and window.rate):
        return "-"
    margin = window.interval[1] / window.rate - 1
    return f"±{margin:.1%}" if margin < 1 else "wide"


def _drift(window: SustainedRate | None) -> str:
    return "-" if window is None or window.drift is None else f"{window.drift:+.1%}"


def _memory_table(benchmark: Benchmark) -> Table:
    header = ["kernel", "bandwidth", "95%", "drift"]
    if benchmark.peak_bytes_per_s:
        header.append("of datasheet")
    rows = []
    for rate in benchmark.kernels:
        row = [rate.kernel, _gb_per_s(rate.bytes_per_s), _margin(rate.window), _drift(rate.window)]
        if benchmark.peak_bytes_per_s:
            row.append(percent(rate.bytes_per_s / benchmark.peak_bytes_per_s))
        rows.append(row)
    return Table(header, rows)


def _matmul_table(matmuls: Sequence[MatmulRate]) -> Table:
    has_peaks = any(matmul.peak_flops_per_s for matmul in matmuls)
    is_fast = any((matmul.burst_flops_per_s or 0) >= 1e13 for matmul in matmuls)
    unit, unit_name = (1e12, "TFLOP/s") if has_peaks or is_fast else (1e9, "GFLOP/s")

    def cell(flops_per_s: float | None) -> str:
        return or_dash(flops_per_s, lambda rate: figures(rate / unit))

    header = [unit_name, "m×n×k", "burst", "sustained", "95%", "drift"]
    if has_peaks:
        header += ["published", "peak"]
    rows = []
    for matmul in matmuls:
        row = [matmul.dtype, _shape(matmul.shape)]
        row += [cell(matmul.burst_flops_per_s), cell(matmul.sustained_flops_per_s)]
        row += [_margin(matmul.window), _drift(matmul.window)]
        if has_peaks:
            row += [cell(matmul.published_flops_per_s), cell(matmul.peak_flops_per_s)]
        rows.append(row)
    return Table(header, rows, text_columns=2)


def _model_shapes(benchmark: Benchmark) -> Iterator[Block]:
    """The rates of a model's costliest matmuls, with a footnote."""
    costliest = benchmark.shapes[:_MAX_SHAPES]
    rows = []
    for matmul in costliest:
        component = matmul.components[0].partition(".")[2] or matmul.components[0]
        mark = "" if matmul.shape == matmul.timed_shape else "*"
        of_peak = matmul.flops_per_s / (benchmark.peak_flops_per_s or 1)
        labels = [component, matmul.pass_.replace("_", " "), _shape(matmul.shape) + mark]
        rows.append([*labels, percent(matmul.share), percent(of_peak)])
    header = ["the model's costliest", "pass", "m×n×k", "of FLOPs", "of peak"]
    yield Table(header, rows, text_columns=3)

    untimed_share = max(0, 1 - sum(matmul.share for matmul in benchmark.shapes))
    footnote = (
        f"{plural(len(benchmark.shapes), 'shape')} timed. The other {percent(untimed_share)} of "
        "the FLOPs, such as attention's, are taken at the sustained rate."
    )
    if any(matmul.shape != matmul.timed_shape for matmul in costliest):
        footnote += " * was timed smaller, with the same alignment."
    yield Paragraph(footnote, "dim")


def _workload_tables(workloads: Sequence[Saturation]) -> Iterator[Block]:
    """Every workload at its best batch, and then each one's throughput by batch."""
    rows = [
        [
            workload.name,
            or_dash(workload.batch, short),
            or_dash(workload.samples_per_s, short),
            _margin(workload.window),
            or_dash(workload.tokens_per_s, short),
            or_dash(workload.mfu, percent),
        ]
        for workload in workloads
    ]
    yield Table(["workload", "batch", "samples/s", "95%", "tokens/s", "MFU"], rows)
    yield Paragraph(_PROBES_NOTE, "dim")
    for workload in workloads:
        rows = [
            [f"batch {point.batch:,}", short(point.samples_per_s), or_dash(point.mfu, percent)]
            for point in workload.curve
        ]
        if rows:
            stop_reason = _STOP_REASONS.get(workload.stopped, workload.stopped)
            yield Table(
                [f"{workload.name}: {stop_reason}", "probe's samples/s", "probe's MFU"], rows
            )


def _spread_table(benchmark: Benchmark) -> Table:
    rows = []
    for spread in benchmark.spreads:
        slowest = f"{spread.slowest}: {benchmark.ranks[spread.slowest]}"
        of_median = min(spread.values) / median(spread.values)
        rows.append([spread.name, slowest, *map(percent, (of_median, spread.spread, spread.cost))])
    header = ["all devices", "slowest rank", "of median", "spread", "a job loses"]
    return Table(header, rows, text_columns=2)


def _telemetry(benchmark: Benchmark) -> Facts:
    """The clock, power and temperature during each measurement."""
    windows = [(matmul.dtype, matmul.window) for matmul in benchmark.matmuls]
    windows += [(workload.name, workload.window) for workload in benchmark.workloads]
    rows = []
    for name, window in windows:
        if window is None:
            continue
        clock_mhz = (window.sm_clock_hz or 0) / 1e6
        by_unit = {"MHz": clock_mhz, "W": window.power_w, "°C": window.temperature_c}
        if readings := [f"{value:,.0f} {unit}" for unit, value in by_unit.items() if value]:
            rows.append((name, ", ".join(readings)))
    return Facts(rows)


def _memory_chart(benchmark: Benchmark) -> Section:
    bars = []
    for rate in benchmark.kernels:
        text = si(rate.bytes_per_s, "B/s")
        bars.append(Bar(rate.kernel, rate.bytes_per_s, text, interval=rate.window.interval))
    return Section("Memory", chart=BarChart("Bandwidth", bars))


def _matmul_chart(matmuls: Sequence[MatmulRate]) -> Section:
    bars = []
    for matmul in matmuls:
        window = matmul.window
        if not (window and matmul.burst_flops_per_s):
            continue
        label = f"{matmul.dtype}, sustained"
        bars.append(Bar(label, window.rate, speed(window.rate), interval=window.interval))
        references = {"burst": matmul.burst_flops_per_s, "datasheet": matmul.peak_flops_per_s}
        for name, rate in references.items():
            if rate:
                bars.append(
                    Bar(f"{matmul.dtype}, {name}", rate, speed(rate), "plain", hatched=True)
                )
    chart = BarChart("Matmul rates", bars)
    return Section("Matmuls", note="A whisker is the 95% interval.", chart=chart)


def _saturation_chart(workloads: Sequence[Saturation]) -> Section:
    workloads = [workload for workload in workloads if workload.curve]
    if not workloads:
        return Section()
    all_have_mfu = all(workload.mfu for workload in workloads)
    series = []
    for workload in workloads:
        x = [point.batch for point in workload.curve]
        y = [point.mfu if all_have_mfu else point.samples_per_s for point in workload.curve]
        series.append(ChartSeries(workload.name, x, y, "lines+markers"))
    batches = sorted({batch for curve in series for batch in curve.x})
    note = "Each point is a brief probe, so it may differ from the sustained figure above."
    x_axis = Axis("batch", log=True, ticks=batches)
    y_axis = percent_axis("MFU") if all_have_mfu else Axis("samples/s", from_zero=True)
    return Section(
        "Saturation", note=note, chart=LineChart("Throughput by batch", series, x_axis, y_axis)
    )


def _rank_chart(spreads: Sequence[RankSpread]) -> Section:
    if not spreads:
        return Section()
    series = []
    for spread in spreads:
        fastest = max(spread.values)
        shares = [value / fastest for value in spread.values]
        series.append(ChartSeries(spread.name, range(len(shares)), shares, "markers"))
    x_axis, y_axis = Axis("rank", "integer"), Axis("of the fastest", "percent")
    chart = LineChart("Each rank's rate", series, x_axis, y_axis)
    return Section("Ranks side by side", chart=chart)
