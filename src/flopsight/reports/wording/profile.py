"""The sections that come from traces: a timeline, operators, modules, gaps, collectives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from flopsight.core import kernel_classes
from flopsight.core.kernel_symbols import short_kernel_name
from flopsight.core.quantities import duration, figures, percent, shapes, shorten_name, si, speed
from flopsight.reports.charts import TimelineBar, TimelineChart
from flopsight.reports.document import (
    Cell,
    HtmlOnly,
    LongName,
    Placement,
    Priority,
    Section,
    Table,
    TextOnly,
    or_dash,
)
from flopsight.reports.results.breakdown import (
    Breakdown,
    CollectiveTotals,
    IdleGap,
    KernelTotals,
    ModuleTotals,
    OperatorTotals,
    PhaseTotals,
    StepTimeline,
)
from flopsight.reports.waterfall_parts import COPIES, PART_LABELS

TIMELINE = "Timeline"
MODULES = "Modules"
COLLECTIVES = "Collectives"
_MAX_OPERATORS_IN_BRIEF, _MAX_OPERATORS_IN_TEXT, _MAX_OPERATORS_IN_HTML = 5, 8, 15
_MAX_MODULE_KINDS = 7
_MAX_GAPS = 3
_MAX_MESSAGE_SIZES = 2
# A gap, a size of message or a table of modules is shown if it takes this share of the trace.
_LEAST_ROW_SHARE = 0.02
# The lane of each class of kernels on the timeline.
_LANES = {
    kernel_classes.MATMUL: "matmul",
    **dict.fromkeys(kernel_classes.MEMORY_BOUND, "memory-bound"),
    kernel_classes.ATTENTION: "attention",
    **dict.fromkeys(kernel_classes.COLLECTIVES, "collectives"),
    COPIES: "copies",
}


def sections(breakdown: Breakdown, verbose: bool) -> Iterator[Section]:
    """Their times are those of the traced steps, as means over the ranks."""

    def section(title: str, table: Table) -> Section:
        return Section(title, [table], priority=Priority.TABLE, if_left_out=title.lower())

    if breakdown.step_timeline:
        yield _timeline_section(breakdown.step_timeline, len(breakdown.ranks) > 1)
    if operators := breakdown.operators:
        most = _MAX_OPERATORS_IN_TEXT if verbose else _MAX_OPERATORS_IN_BRIEF
        blocks: list[TextOnly | HtmlOnly] = [
            TextOnly(operator_table(operators[:most], with_parts=False)),
            HtmlOnly(operator_table(operators[:_MAX_OPERATORS_IN_HTML], with_parts=True)),
        ]
        note = "Times are of the traced steps. Open a name to read its kernel's whole name."
        yield Section("Operators", blocks, note, priority=Priority.TABLE, if_left_out="operators")
    least_s = _LEAST_ROW_SHARE * max((rank.window_s for rank in breakdown.ranks), default=0)
    has_several_ranks = len(breakdown.ranks) > 1
    if any(module.seconds >= least_s for module in breakdown.modules):
        yield section(MODULES, _module_table(breakdown.modules))
    if len(breakdown.step_phases) > 1:
        yield section("Phases", _phase_table(breakdown.step_phases))
    if gaps := [gap for gap in breakdown.idle_gaps if gap.in_window and gap.seconds >= least_s]:
        yield section("Idle gaps", gap_table(gaps, has_several_ranks))
    if collectives := breakdown.collectives:
        yield section(COLLECTIVES, _collective_table(collectives, has_several_ranks, least_s))


def _timeline_section(timeline: StepTimeline, has_several_ranks: bool) -> Section:
    unit_s, unit = (1, "s") if timeline.seconds >= 10 else (1e-3, "ms")
    lanes: dict[str, list[TimelineBar]] = {lane: [] for lane in (*_LANES.values(), "other")}
    for block in timeline.blocks:
        name = short_kernel_name(block.name, 70)
        if block.kernels > 1:
            name += f" and {block.kernels - 1:,} more"
        hover_text = f"{duration(block.seconds)}: {name}"
        bar = TimelineBar(block.start_s / unit_s, block.seconds / unit_s, hover_text, block.name)
        lanes[_LANES.get(block.kind, "other")].append(bar)
    note = "One step" if timeline.is_one_step else f"{duration(timeline.seconds)} of the trace"
    if has_several_ranks:
        note += (
            f" of rank {timeline.rank}" if timeline.is_one_step else f", on rank {timeline.rank}"
        )
    note += ". Where every lane is empty, nothing runs."
    used_lanes = {lane: bars for lane, bars in lanes.items() if bars}
    chart = TimelineChart("The kernels over time", used_lanes, unit, timeline.seconds / unit_s)
    return Section(TIMELINE, note=note, chart=chart, placement=Placement.TOP)


def operator_table(operators: Sequence[OperatorTotals], *, with_parts: bool) -> Table:
    rows: list[list[Cell]] = []
    for operator in operators:
        rate = "-"
        if operator.flops_per_s:
            rate = speed(operator.flops_per_s)
        elif operator.bytes_per_s:
            rate = si(operator.bytes_per_s, "B/s")
        of_roofline = "-"
        if operator.roofline_share:
            of_roofline = f"{operator.roofline_share:.0%} {operator.bound or ''}".strip()
        part = [PART_LABELS[operator.part]] if with_parts else []
        amounts = [figures(operator.calls), duration(operator.seconds), rate, of_roofline]
        rows.append([_operator_name(operator), *part, *amounts])
    names = (
        ["costliest operators", "part of the waterfall"] if with_parts else ["costliest operators"]
    )
    return Table([*names, "calls", "time", "rate", "of roofline"], rows, text_columns=len(names))


def _operator_name(operator: OperatorTotals) -> LongName:
    name = operator.name.removeprefix("aten::").removeprefix("_scaled_dot_product_")
    whole = " ".join([operator.name, *("×".join(map(str, shape)) for shape in operator.shapes)])
    if operator.name == operator.kernel:
        name = short_kernel_name(name, 40)
    else:
        whole += f", in kernel {operator.kernel}"
    short = f"{shorten_name(name, 28 if operator.shapes else 50)} {shapes(operator.shapes)}"
    return LongName(short.strip(), whole)


def _module_table(modules: Sequence[ModuleTotals]) -> Table:
    """One row for each class of module. One that is inside its own class is counted there."""
    kinds_down_to: dict[str | None, frozenset[str]] = {}
    by_kind: dict[str, list[ModuleTotals]] = defaultdict(list)
    for module in modules:
        kinds_above = kinds_down_to.get(module.parent, frozenset())
        kinds_down_to[module.name] = kinds_above | {module.kind}
        if module.kind not in kinds_above:
            by_kind[module.kind].append(module)
    costliest = sorted(by_kind.values(), key=lambda alike: -sum(each.seconds for each in alike))
    rows: list[list[Cell]] = []
    for alike in costliest[:_MAX_MODULE_KINDS]:
        seconds = sum(each.seconds for each in alike)
        flops = mfu = "-"
        if all(each.flops is not None for each in alike):
            flops = si(sum(each.flops or 0 for each in alike), "FLOP")
        if all(each.mfu is not None for each in alike):
            mfu = percent(sum((each.mfu or 0) * each.seconds for each in alike) / seconds)
        name = LongName(shorten_name(alike[0].kind, 36), alike[0].kind)
        rows.append([name, f"{len(alike):,}", duration(seconds), flops, mfu])
    return Table(
        ["costliest modules", "number", "kernel time", "executed work", "of the peak"], rows
    )


def _phase_table(phases: Sequence[PhaseTotals]) -> Table:
    rows = []
    for phase in phases:
        flops = si(phase.flops, "FLOP") if phase.flops else "-"
        mfu = percent(phase.mfu) if phase.mfu else "-"
        rows.append([phase.name, duration(phase.seconds), flops, mfu])
    return Table(["phases", "kernel time", "executed work", "of the peak"], rows)


def kernel_table(kernels: Sequence[KernelTotals]) -> Table:
    rows: list[list[Cell]] = []
    for kernel in kernels:
        name = LongName(short_kernel_name(kernel.name, 56), kernel.name)
        rows.append([name, figures(kernel.calls), duration(kernel.seconds)])
    return Table(["kernels", "calls", "time"], rows)


def gap_table(gaps: Sequence[IdleGap], has_several_ranks: bool) -> Table:
    rows: list[list[Cell]] = []
    for gap in gaps[:_MAX_GAPS]:
        rank = f"rank {gap.rank}: " if has_several_ranks else ""
        host = rank + (gap.host or "not recorded")
        stack = rank + " > ".join(gap.stack) if gap.stack else host
        rows.append(
            [LongName(shorten_name(host, 56), stack), duration(gap.start_s), duration(gap.seconds)]
        )
    return Table(["longest gaps, by what the host was in", "at", "time"], rows)


def _collective_table(
    collectives: Sequence[CollectiveTotals], has_several_ranks: bool, least_s: float
) -> Table:
    """A wait shows only against other ranks' traces."""

    def bandwidth(bytes_per_s: float) -> str:
        return si(bytes_per_s, "B/s")

    rows = []
    for each in collectives:
        waiting = duration(each.wait_s) if has_several_ranks else "-"
        times = [duration(each.seconds), duration(each.exposed_s), waiting]
        rows.append(
            [each.name, figures(each.calls), *times, or_dash(each.bus_bytes_per_s, bandwidth)]
        )
        costliest = sorted(each.messages, key=lambda size: -size.seconds)[:_MAX_MESSAGE_SIZES]
        for size in costliest:
            if size.seconds >= least_s:
                times = [duration(size.seconds), duration(size.exposed_s), "-"]
                label = f"transfers of {si(size.bytes, 'B')}"
                rows.append([label, figures(size.calls), *times, bandwidth(size.bus_bytes_per_s)])
    return Table(["collectives", "calls", "time", "exposed", "of that, waiting", "bus rate"], rows)
