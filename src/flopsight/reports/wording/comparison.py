"""The document of `compare`: what changed, where it came from, and whether the basis is equal."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from flopsight.core.finding import HOW_TO_PROFILE
from flopsight.core.kernel_symbols import short_kernel_name
from flopsight.core.quantities import (
    duration,
    figures,
    percent,
    shapes,
    short,
    si,
    speed,
)
from flopsight.reports import waterfall_parts
from flopsight.reports.charts import Bar, BarChart, Colour
from flopsight.reports.document import (
    Block,
    Cell,
    Document,
    Facts,
    FirstScreen,
    LongName,
    Paragraph,
    Placement,
    Priority,
    Section,
    Table,
    TextOnly,
)
from flopsight.reports.results.comparison import (
    ComparisonResult,
    MetricChange,
    TimeChange,
    WaterfallChange,
)
from flopsight.reports.wording.findings import (
    gate_sentence,
    prioritised_findings_sections,
    top_findings,
)
from flopsight.reports.wording.terms import MFU, count_name

_MAX_MOVES = 8
_LEAST_SLOWDOWN = 0.002
_MAX_TIME_CHANGES = 6
# An operator or a kernel gets a row if it moved by this share of all their time.
_LEAST_TIME_CHANGE = 0.005
# The headline adds sustained MFU if its change differs from the main one by more than this.
_NOTABLE_DIFFERENCE = 0.05
_METRICS: dict[str, tuple[str, Callable[[float], str]]] = {
    "mfu": ("MFU", percent),
    "tokens_per_s": ("tokens/s", short),
    "step_time_s": ("step time", duration),
    "tokens_per_s_per_device": ("tokens/s per device", short),
    "sequences_per_s": ("sequences/s", short),
    "model_flops_per_s_per_device": ("FLOP/s per device", speed),
    "mfu_vs_16bit_peak": ("MFU of the 16-bit peak", percent),
    "sustained_mfu": ("sustained MFU", percent),
    "sustained_flops_per_s": ("sustained", speed),
    "burst_flops_per_s": ("burst", speed),
    "bandwidth_bytes_per_s": ("bandwidth", lambda rate: si(rate, "B/s")),
    "samples_per_s": ("samples/s", short),
    "mfu_ceiling": ("MFU at best", percent),
}
_OUTCOMES = {
    "better": "Better",
    "worse": "Worse",
    "noise": "No change beyond noise",
    "unknown": "Too noisy to tell",
}
_OUTCOME_COLOURS: dict[str, Colour] = {"better": "good", "worse": "loss"}
_PROFILE_ADVICE = f"Only profiles of both can explain what is not measured. {HOW_TO_PROFILE}"
_HATCHING_NOTE = "A hatched bar is a change for the worse."


class _ChangeRow(NamedTuple):
    """One metric's change, formatted for display."""

    label: str
    before: str
    after: str
    change: str
    interval: str


class _MovedCause(NamedTuple):
    """A cause's time in a step before, and what it adds to that step's time for the same work."""

    label: str
    needs_profile: bool
    before_step_s: float | None
    slowdown: float
    is_measured: bool


def document(compared: ComparisonResult, verbose: bool) -> Document:
    headline = _headline(compared)
    opening = [TextOnly(Facts([("before", compared.before), ("after", compared.after)]))]
    if compared.gate:
        opening.insert(0, TextOnly(Paragraph(gate_sentence(compared.gate), "bold")))
    sections = [Section(blocks=opening)]
    if compared.changes:
        sections.append(_changes_section(compared))
    sections += [
        _causes_section(compared).at_priority(Priority.MAIN_EVIDENCE, "the causes"),
        *_profile_sections(compared),
        _outside_section(compared).at_priority(Priority.NOTE, "the time outside the steps"),
        _checks_section(compared).at_priority(Priority.ARITHMETIC, "the basis"),
    ]
    first_screen = _first_screen(compared, headline)
    sections += prioritised_findings_sections(compared.findings, first_screen)
    return Document(headline, first_screen, sections, is_brief=not verbose)


def _signed(change: float) -> str:
    # Rounding and adding 0.0 keep a float's error from showing as -0.00%.
    change = round(change, 9) + 0.0
    return f"{change:+.1%}" if abs(change) >= 0.01 else f"{change:+.2%}"


def _change_row(change: MetricChange) -> _ChangeRow:
    # A benchmark's metrics name their subject after a dot, as in `burst_flops_per_s.bf16`.
    metric, _, subject = change.name.partition(".")
    label, format_value = _METRICS[metric]
    return _ChangeRow(
        label=f"{subject} {label}".strip(),
        before=format_value(change.before),
        after=format_value(change.after),
        change=_signed(change.change),
        interval=" to ".join(map(_signed, change.interval)) if change.interval else "-",
    )


def _headline(compared: ComparisonResult) -> str:
    if compared.metric is None:
        return "These two cannot be compared: the findings say why"
    main = compared.changes[0]
    row = _change_row(main)
    label = f"MFU ({MFU}, {count_name(compared.convention)})" if main.name == "mfu" else row.label
    outcome = _OUTCOMES[compared.outcome]
    if compared.outcome in _OUTCOME_COLOURS and not main.interval:
        outcome += ", unless it is noise"
    headline = f"{outcome}: {label} went from {row.before} to {row.after}, {row.change}"
    if main.interval:
        headline += f" (95%: {row.interval})"
    for other in compared.changes:
        differs = abs(other.change - main.change) > _NOTABLE_DIFFERENCE
        if other.name == "sustained_mfu" and compared.comparable and differs:
            headline += f"; sustained MFU {_signed(other.change)}"
    return headline


def _first_screen(compared: ComparisonResult, headline: str) -> FirstScreen:
    shown = []
    if compared.metric:
        main = _change_row(compared.changes[0])
        label = f"{MFU} (MFU)" if compared.changes[0].name == "mfu" else main.label
        shown = [(label, main.change), ("before", main.before), ("after", main.after)]
    verdict = f"{headline}."
    if compared.gate:
        verdict += f" {gate_sentence(compared.gate)}"
    return FirstScreen(
        title="Before and after",
        figures=shown,
        basis=f"{compared.before} → {compared.after}",
        verdict=verdict,
        findings=top_findings(compared.findings),
        findings_title="Bear in mind",
        colour=_OUTCOME_COLOURS.get(compared.outcome, "plain") if compared.interval else "plain",
    )


def _change_bar(label: str, change: float, *, is_better: bool) -> Bar:
    colour: Colour = "good" if is_better else "loss"
    return Bar(label, change, _signed(change), colour, hatched=not is_better)


def _changes_section(compared: ComparisonResult) -> Section:
    """A figure that does not mean the same on both sides is listed, and is not judged."""
    rows, bars = [], []
    seen = set()
    for change in compared.changes:
        # On one device, the rate of each device is the job's.
        values = change.name.removesuffix("_per_device"), change.before, change.after
        if values in seen:
            continue
        seen.add(values)
        row = _change_row(change)
        if not change.judged:
            rows.append(row._replace(interval="not comparable"))
            continue
        rows.append(row)
        is_better = change.change <= 0 if change.name == "step_time_s" else change.change >= 0
        bar = _change_bar(row.label, change.change, is_better=is_better)
        if change.interval and change.interval[0] <= 0 <= change.interval[1]:
            bar = bar._replace(colour="plain", hatched=False)
        bars.append(bar._replace(interval=change.interval))
    note = _HATCHING_NOTE
    if compared.interval:
        note += " A whisker is the 95% interval, and a grey bar is within it of no change."
    table = Table(["", "before", "after", "change", "95% interval"], rows)
    return Section("What changed", [table], note, BarChart("The change in each figure", bars))


def _checks_section(compared: ComparisonResult) -> Section:
    rows = []
    for check in compared.checks:
        is_repeated = check.status == "same" and check.before == check.after
        after = "" if is_repeated else check.after or "-"
        rows.append([check.name, check.status, check.before or "-", after])
    table = Table(["basis", "", "before", "after"], rows, text_columns=4)
    return Section("Can the two be compared?", [table], placement=Placement.BOTTOM)


def _moved_causes(compared: ComparisonResult) -> list[_MovedCause]:
    """The rows of a report's waterfall that are in a step, the one that moved most first."""
    families: dict[str, list[WaterfallChange]] = {}
    for move in compared.waterfall:
        if move.slowdown is not None:
            families.setdefault(waterfall_parts.cause_of(move.name), []).append(move)
    causes = []
    for family, moves in families.items():
        label = family if len(moves) > 1 else waterfall_parts.PART_LABELS[moves[0].name]
        needs_profile = family == waterfall_parts.UNEXPLAINED and not compared.operators
        times_s = [move.before_step_s for move in moves if move.before_step_s is not None]
        cause = _MovedCause(
            label="not measured" if needs_profile else label,
            needs_profile=needs_profile,
            before_step_s=sum(times_s) if times_s else None,
            slowdown=sum(move.slowdown or 0 for move in moves),
            is_measured=all(move.measured for move in moves),
        )
        if abs(cause.slowdown) >= _LEAST_SLOWDOWN:
            causes.append(cause)
    return sorted(causes, key=lambda cause: -abs(cause.slowdown))


def _causes_section(compared: ComparisonResult) -> Section:
    """The parts of a step, by the time that each adds to the same work."""
    causes = _moved_causes(compared)[:_MAX_MOVES]
    if not causes:
        return Section()
    step_s = next((each.before for each in compared.changes if each.name == "step_time_s"), None)
    rows, bars = [], []
    for cause in causes:
        times = ["-", "-"]
        if step_s and cause.before_step_s is not None:
            after_s = max(0, round(cause.before_step_s + cause.slowdown * step_s, 9))
            times = [duration(cause.before_step_s), duration(after_s)]
        mark = "" if cause.is_measured else "~"
        rows.append([cause.label, *times, mark + _signed(cause.slowdown)])
        bars.append(_change_bar(cause.label, cause.slowdown, is_better=cause.slowdown <= 0))
    heading = "time for the same work"
    if not all(cause.is_measured for cause in causes):
        heading += " (~ modelled)"
    blocks: list[Block] = [Table([heading, "before", "after", "step time"], rows)]
    if causes[0].needs_profile:
        blocks.append(Paragraph(_PROFILE_ADVICE))
    note = (
        "What each part of a step adds to the time of the same work, as a share of that time "
        f"before. {_HATCHING_NOTE}"
    )
    return Section("Where it came from", blocks, note, BarChart("What moved", bars))


def _outside_section(compared: ComparisonResult) -> Section:
    rows = [
        [waterfall_parts.PART_LABELS[move.name], duration(move.before_s), duration(move.after_s)]
        for move in compared.waterfall
        if not waterfall_parts.is_in_a_step(move.name)
    ]
    if not rows:
        return Section()
    table = Table(["outside the steps, in the whole run", "before", "after"], rows)
    return Section(
        "Outside the steps", [table], "This time is not part of the steady change above."
    )


def _profile_sections(compared: ComparisonResult) -> Iterator[Section]:
    title = "Operators and kernels that moved"
    unit = "in a profiled step" if compared.per_step else "in each trace"
    operators = _time_table(f"operators, {unit}", compared.operators)
    if operators.rows:
        yield Section(title, [operators], priority=Priority.BASIS, if_left_out="operators")
    # With no operators in the traces, each kernel stands for its own.
    if {each.name for each in compared.operators} - {each.name for each in compared.kernels}:
        kernels = _time_table(f"kernels, {unit}", compared.kernels)
        if kernels.rows:
            yield Section(title, [kernels], priority=Priority.TABLE, if_left_out="kernels")


def _time_table(title: str, changes: Sequence[TimeChange]) -> Table:
    least_s = _LEAST_TIME_CHANGE * sum(change.before_s for change in changes)
    rows: list[list[Cell]] = []
    for change in changes[:_MAX_TIME_CHANGES]:
        if abs(change.change_s) > least_s:
            name = short_kernel_name(change.name.removeprefix("aten::"), 32)
            calls = f"{figures(change.before_calls)} to {figures(change.after_calls)}"
            times = [
                duration(time_s) if time_s else "-" for time_s in (change.before_s, change.after_s)
            ]
            moved = ("+" if change.change_s > 0 else "-") + duration(abs(change.change_s))
            label = LongName(
                *(f"{each} {shapes(change.shapes)}".strip() for each in (name, change.name))
            )
            rows.append([label, calls, *times, moved])
    return Table([title, "calls", "before", "after", "moved"], rows)
