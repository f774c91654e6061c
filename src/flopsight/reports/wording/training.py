"""The sections of a report on a whole training run: totals, components, and MFU over time."""

from collections.abc import Iterator, Sequence

from flopsight.core.quantities import duration, percent, plural, si
from flopsight.reports.charts import (
    Axis,
    Bar,
    BarChart,
    ChartSeries,
    LineChart,
    percent_axis,
    time_axis,
)
from flopsight.reports.document import (
    Placement,
    Priority,
    Row,
    Section,
    Table,
    first_and_more,
)
from flopsight.reports.report import Report
from flopsight.reports.results.training import ComponentShare, RecordDetails, RunTotals
from flopsight.reports.wording.arithmetic import facts_section

COMPONENTS = "The components of a step"
OVER_TIME = "MFU over time"
_MAX_PAUSE_KINDS = 6
# A pause is shaded in the chart if it is longer than this share of the run.
_MIN_SHADED_SHARE = 0.003


def sections(report: Report, totals: RunTotals) -> Iterator[Section]:
    yield facts_section(_totals(totals), Priority.BASIS)
    if report.recorded:
        yield facts_section(_record_details(report, report.recorded), Priority.ARITHMETIC)
        if report.recorded.record:
            yield facts_section([("record", report.recorded.record)], Priority.BASIS)
    if report.logged and report.logged.log:
        log = f"{report.logged.log} ({report.logged.framework})"
        yield facts_section([("log", log)], Priority.NOTE)
    note = "The line is the steps' own pace. A marker ends each pause, and a long one is shaded."
    yield Section(OVER_TIME, note=note if totals.pauses else "", chart=_mfu_over_time(totals))


def _totals(totals: RunTotals) -> Iterator[Row]:
    amounts = []
    if totals.total_steps is not None:
        amounts.append(plural(totals.total_steps, "step"))
    if totals.total_tokens:
        amounts.append(plural(totals.total_tokens, "token"))
    if totals.total_model_flops:
        amounts.append(si(totals.total_model_flops, "FLOP"))
    if amounts:
        time = (
            "" if totals.wall_time_s is None else f" in {duration(totals.wall_time_s)} of wall time"
        )
        starts = f", over {totals.attempts} starts" if totals.attempts > 1 else ""
        yield "whole run", ", ".join(amounts) + time + starts


def _record_details(report: Report, recorded: RecordDetails) -> Iterator[Row]:
    if check := recorded.count_check:
        outcome = f"{plural(check.steps, 'step')} observed"
        if check.error:
            outcome += f", whose calls were predicted to within {percent(check.error)} on average"
        yield "count check", outcome
    if report.world and report.world.world_size > 1:
        degrees = recorded.layout
        split = " × ".join(f"{name} {n}" for name, n in degrees.items() if name != "ep" and n > 1)
        experts = f", experts over {degrees['ep']}" if degrees["ep"] > 1 else ""
        yield "ranks", f"{report.world.world_size:,}: {split}{experts}"
    if recorded.profiles:
        yield "profile", first_and_more(recorded.profiles)


def components_section(components: Sequence[ComponentShare]) -> Section:
    if len(components) < 2:
        return Section()
    total_flops = sum(component.model_flops for component in components) or 1
    total_s = sum(component.seconds for component in components) or 1
    rows = [
        [
            component.name,
            component.role,
            si(component.model_flops, "FLOP"),
            percent(component.model_flops / total_flops),
            duration(component.seconds),
            percent(component.seconds / total_s),
        ]
        for component in components
    ]
    table = Table(["component", "role", "work", "of total", "time", "of total"], rows, 2)
    bars = [
        Bar(f"{each.name} ({each.role})", each.seconds, percent(each.seconds / total_s))
        for each in components
    ]
    return Section(
        COMPONENTS,
        [table],
        "Each model that a step runs, by its share of the time that all of them take.",
        BarChart(COMPONENTS, bars, maximum=total_s),
        Placement.TOP,
        priority=Priority.BASIS,
        if_left_out="the components",
    )


def _mfu_over_time(totals: RunTotals) -> LineChart | None:
    """MFU by time, or by step if there are no timestamps, with markers for each kind of pause."""
    timeline = totals.timeline
    if len(timeline) < 3:
        return None
    pause_kinds = list(dict.fromkeys(pause.name for pause in totals.pauses))[:_MAX_PAUSE_KINDS]
    pauses = [pause for kind in pause_kinds for pause in totals.pauses if pause.name == kind]

    shaded = []
    if all(point.end_s is not None for point in timeline):
        x_axis, unit_s = time_axis(timeline[-1].end_s or 0)
        x = [(point.end_s or 0) / unit_s for point in timeline]
        markers = [(pause, pause.end_s / unit_s) for pause in pauses if pause.end_s is not None]
        for pause, end in markers:
            if pause.seconds / unit_s > _MIN_SHADED_SHARE * x[-1]:
                shaded.append((end - pause.seconds / unit_s, end))
    else:
        x_axis = Axis("stretch" if timeline[0].step is None else "step")
        x = [point.step or index for index, point in enumerate(timeline)]
        markers = [(pause, pause.step) for pause in pauses if pause.step is not None]

    top = 1.12 * max(point.mfu for point in timeline)
    series = [ChartSeries("MFU", x, [point.mfu for point in timeline])]
    for row, kind in enumerate(pause_kinds, start=1):
        ends = [end for pause, end in markers if pause.name == kind]
        texts = [f"{kind}: {duration(pause.seconds)}" for pause, _ in markers if pause.name == kind]
        series.append(ChartSeries(kind, ends, [top * 0.04 * row] * len(ends), "markers", texts))
    description = f"MFU over time, with {plural(len(totals.pauses), 'pause')}"
    x_axis = x_axis._replace(from_zero=True)
    return LineChart(description, series, x_axis, percent_axis("MFU", top), shaded)
