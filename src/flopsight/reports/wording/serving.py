"""The section of a report on an inference server or on `generate`, and the lines of `watch`."""

from collections.abc import Callable, Iterator, Sequence

from flopsight.core.quantities import duration, percent, plural, short
from flopsight.reports.charts import ChartSeries, LineChart, percent_axis, time_axis
from flopsight.reports.document import Facts, Placement, Priority, Row, Section, Table, or_dash
from flopsight.reports.report import Report
from flopsight.reports.results.serving import ServingFigures, ServingPoint
from flopsight.reports.wording.terms import MFU

_ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "llamacpp": "llama.cpp", "generate": "generate()"}
_POLL_COLUMNS = "time", "prefill/s", "decode/s", "running", "waiting", "MFU", "MBU", "ceiling"
_POLLS_PER_HEADER = 25


def headline_without_mfu(serving: ServingFigures) -> str:
    prefill = short(serving.prefill.tokens_per_s or 0)
    decode = short(serving.decode.tokens_per_s or 0)
    return f"No MFU ({MFU}): prefill {prefill} tokens/s, decode {decode} tokens/s"


def section(report: Report, serving: ServingFigures) -> Section:
    table = _phase_table(serving) if serving.engine == "generate" else _rate_table(report, serving)
    chart = None
    if report.mfu is not None and len(serving.timeline) >= 3:
        chart = _timeline_chart(serving.timeline)
    blocks = (table, Facts(list(_server_facts(serving))))
    section = Section("Serving", blocks, chart=chart, placement=Placement.TOP)
    return section._replace(priority=Priority.MAIN_EVIDENCE, if_left_out="the server's figures")


def _amounts(*values: float | None) -> list[str]:
    return [or_dash(value, short) for value in values]


def _percents(*shares: float | None) -> list[str]:
    return [or_dash(share, percent) for share in shares]


def _server_facts(serving: ServingFigures) -> Iterator[Row]:
    server = _ENGINES.get(serving.engine, serving.engine)
    if serving.server:
        server += f" at {serving.server}"
    if serving.engines > 1:
        server += f", {serving.engines} engines"
    if serving.ep:
        server += f", sharing weights over {serving.ep} devices"
    yield "served by", server
    if serving.batch and serving.context:
        yield "decode", f"batch {serving.batch:.1f}, at {serving.context:,.0f} tokens of context"
    if serving.accept_length:
        yield "speculation", f"{serving.accept_length:.2f} tokens for each sequence in a pass"
    tokens = plural(round(serving.total_tokens), "token")
    if serving.cached_tokens:
        tokens += f", and {short(serving.cached_tokens)} more from the cache"
    yield "computed", tokens
    time = f"{duration(serving.wall_time_s)}, {duration(serving.steady_time_s)} steady"
    if serving.unseen_s:
        time += f"; {duration(serving.unseen_s)} more were not seen"
    yield "time", time
    if serving.record:
        yield "record", serving.record


def _phase_table(serving: ServingFigures) -> Table:
    """Prefill and decode apart, which only metered calls of `generate` can tell."""
    rows = []
    for name, phase in (("prefill", serving.prefill), ("decode", serving.decode)):
        shares = _percents(phase.mfu, phase.mbu, phase.mfu_ceiling, phase.ceiling_share)
        amounts = _amounts(phase.tokens, phase.tokens_per_s)
        rows.append([name, *amounts, *shares, phase.bound or "-"])
    return Table(["", "tokens", "tokens/s", "MFU", "MBU", "ceiling", "reached", "bound"], rows)


def _rate_table(report: Report, serving: ServingFigures) -> Table:
    under_load = _amounts(serving.prefill.tokens_per_s, serving.decode.tokens_per_s)
    sustained = _amounts(
        serving.sustained_prefill_tokens_per_s, serving.sustained_decode_tokens_per_s
    )
    peak = _amounts(serving.peak_prefill_tokens_per_s, serving.peak_decode_tokens_per_s)
    rows = [
        ["under load", *under_load, *_percents(report.mfu, report.mbu)],
        ["sustained", *sustained, *_percents(serving.sustained_mfu, serving.sustained_mbu)],
        ["peak", *peak, *_percents(serving.peak_mfu, serving.peak_mbu)],
    ]
    return Table(["", "prefill tokens/s", "decode tokens/s", "MFU", "MBU"], rows)


def _timeline_chart(timeline: Sequence[ServingPoint]) -> LineChart:
    x_axis, unit_s = time_axis(timeline[-1].end_s)
    x = [point.end_s / unit_s for point in timeline]
    series = [
        ChartSeries("MFU", x, [point.mfu for point in timeline]),
        ChartSeries("MBU", x, [point.mbu for point in timeline]),
        ChartSeries("MFU ceiling", x, [point.mfu_ceiling for point in timeline]),
    ]
    return LineChart("MFU and MBU over time", series, x_axis, percent_axis())


def poll_printer(print_line: Callable[[str], None]) -> Callable[[ServingPoint | None], None]:
    """A callback for `watch` that prints a line for each poll, and now and then a header."""
    polls = 0

    def print_cells(cells: Sequence[str]) -> None:
        print_line("".join(cell.rjust(10) for cell in cells)[2:])

    def on_poll(point: ServingPoint | None) -> None:
        nonlocal polls
        if polls % _POLLS_PER_HEADER == 0:
            print_cells(_POLL_COLUMNS)
        polls += 1
        if point is None:
            print_line("  the server does not answer")
            return
        rates = _amounts(point.prefill_tokens_per_s, point.decode_tokens_per_s)
        requests = _amounts(point.running, point.waiting)
        shares = _percents(point.mfu, point.mbu, point.mfu_ceiling)
        print_cells([f"{point.end_s:,.1f} s", *rates, *requests, *shares])

    return on_poll
