"""The waterfall as a report shows it: one row for each cause, and the evidence behind each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import ARITHMETIC
from flopsight.core.quantities import duration, percent
from flopsight.reports import waterfall_parts
from flopsight.reports.charts import Bar, BarChart, Colour
from flopsight.reports.document import (
    Block,
    Links,
    Paragraph,
    Placement,
    Priority,
    Section,
    Table,
    TextOnly,
)
from flopsight.reports.results.breakdown import Breakdown, WaterfallPart
from flopsight.reports.results.training import RunTotals
from flopsight.reports.waterfall_parts import (
    COPIES,
    FAMILY_OF,
    MODEL,
    PART_LABELS,
    SYNC,
    UNEXPLAINED,
    UNREACHABLE,
)
from flopsight.reports.wording import profile, ranks, training
from flopsight.reports.wording.part_meanings import PART_MEANINGS

_MIN_SHARE = 0.0005
_MAX_BRIEF_ROWS = 10
_MAX_OPERATORS = 8
_TEXT_BAR_WIDTH = 20
# What to call the other fixes that have several parts.
_FIX_LABELS: dict[str | None, str] = {
    Code.IDLE_GAP: "idle: long gaps",
    Code.COSTLY_KERNELS: "kernels that may do arithmetic",
    Code.DECODE_BANDWIDTH: "decode's matmuls and attention",
}


class _Cause(NamedTuple):
    """A row of the waterfall. A fix's parts are one row, so that its size reads the same here."""

    label: str
    parts: tuple[WaterfallPart, ...]
    fix_code: str | None = None

    @property
    def share(self) -> float:
        return sum(part.share for part in self.parts)

    @property
    def names(self) -> list[str]:
        return [part.name for part in self.parts]

    @property
    def is_measured(self) -> bool:
        return all(part.measured for part in self.parts)

    @property
    def is_always_shown(self) -> bool:
        return self.fix_code is not None or self.names in ([MODEL], [UNEXPLAINED])

    @property
    def anchor(self) -> str:
        return f"part-{self.parts[0].name}"


def section(breakdown: Breakdown, totals: RunTotals | None, *, verbose: bool) -> Section:
    """The waterfall, from 100% down. Without a FLOP count it divides the time, not the peak."""
    causes = [c for c in _causes(breakdown) if c.share >= _MIN_SHARE or c.is_always_shown]
    reaches_mfu = any(part.name == MODEL for part in breakdown.waterfall)
    title = "Where the peak went" if reaches_mfu else "Where the time went"
    note = f"Each bar is a share of {breakdown.window_name}, {duration(breakdown.window_s or 0)}."
    heading = title.lower()
    if not all(cause.is_measured for cause in causes):
        note += " A hatched bar is modelled, and a solid one measured."
        heading += " (~ modelled)"
    rows = _table_rows(causes if verbose else _largest(causes), with_parts=verbose)
    header = [heading, "time", "share", f"of {breakdown.window_name}"]
    return Section(
        title,
        [TextOnly(Table(header, rows, ends_with_bar=True))],
        f"{note} Open a bar to see what is behind it.",
        BarChart(title, _bars(causes), maximum=1),
        Placement.TOP,
        {cause.anchor: list(_evidence(cause, breakdown, totals)) for cause in causes},
        Priority.MAIN_EVIDENCE,
        "the waterfall",
    )


def anchors_of_fixes(breakdown: Breakdown) -> dict[str, str]:
    return {cause.fix_code: cause.anchor for cause in _causes(breakdown) if cause.fix_code}


def _causes(breakdown: Breakdown) -> list[_Cause]:
    fix_of = {name: fix.code for fix in breakdown.fixes for name in fix.parts}
    grouped: dict[tuple[str | None, str | None], list[WaterfallPart]] = {}
    for part in breakdown.waterfall:
        if part.name == MODEL and breakdown.window:
            # Its time is worked out from the FLOPs, but its share is the MFU that was measured.
            part = replace(part, measured=True)
        code = fix_of.get(part.name)
        grouped.setdefault(
            (code, None if code else waterfall_parts.cause_of(part.name)), []
        ).append(part)

    causes = []
    for (code, _), parts in grouped.items():
        first = parts[0].name
        label = PART_LABELS[first]
        if len(parts) > 1:
            label = FAMILY_OF.get(first) or _FIX_LABELS.get(code, label)
        elif first == MODEL:
            label += " (sustained MFU)" if breakdown.window == "wall" else " (MFU)"
        causes.append(_Cause(label, tuple(parts), code))
    return causes


def _largest(causes: Sequence[_Cause]) -> list[_Cause]:
    """The same time in few rows: the smallest losses become one."""
    optional = sorted((c for c in causes if not c.is_always_shown), key=lambda c: c.share)
    small = optional[: max(0, len(causes) - _MAX_BRIEF_ROWS + 1)]
    if len(small) < 2 or len(causes) <= _MAX_BRIEF_ROWS:
        return list(causes)
    kept = [cause for cause in causes if cause not in small]
    rest = _Cause(f"{len(small)} smaller losses", tuple(p for cause in small for p in cause.parts))
    place = next((n for n, c in enumerate(kept) if c.names in ([UNEXPLAINED], [MODEL])), len(kept))
    return [*kept[:place], rest, *kept[place:]]


def _table_rows(causes: Sequence[_Cause], *, with_parts: bool) -> list[list[str]]:
    def figures(cause: _Cause) -> list[str]:
        seconds = sum(part.seconds for part in cause.parts)
        return [duration(seconds), ("" if cause.is_measured else "~") + percent(cause.share)]

    rows = []
    remaining = 1.0
    for cause in causes:
        start = round(max(0, remaining - cause.share) * _TEXT_BAR_WIDTH)
        end = round(remaining * _TEXT_BAR_WIDTH)
        bar = (" " * start + "█" * (end - start)).ljust(_TEXT_BAR_WIDTH)
        rows.append([cause.label, *figures(cause), f"|{bar}|"])
        remaining -= cause.share
        for part in cause.parts if with_parts and len(cause.parts) > 1 else ():
            label = PART_LABELS[part.name].removeprefix("memory-bound: ")
            rows.append([f"- {label}", *figures(_Cause(label, (part,))), ""])
    return rows


def _bars(causes: Sequence[_Cause]) -> list[Bar]:
    bars = []
    remaining = 1.0
    for cause in causes:
        remaining -= cause.share
        bars.append(
            Bar(
                cause.label,
                cause.share,
                percent(cause.share),
                _colour(cause),
                start=max(0, remaining),
                hatched=not cause.is_measured,
                anchor=cause.anchor,
            )
        )
    return bars


def _colour(cause: _Cause) -> Colour:
    if cause.names == [MODEL]:
        return "good"
    is_no_fault = set(cause.names) <= {UNEXPLAINED, UNREACHABLE, *ARITHMETIC}
    return "plain" if is_no_fault else "loss"


def _evidence(
    cause: _Cause, breakdown: Breakdown, totals: RunTotals | None
) -> Iterator[Block | Links]:
    """What a bar means, and the parts, kernels, collectives, modules or ranks that are in it."""
    names = cause.names
    yield Paragraph(" ".join(dict.fromkeys(PART_MEANINGS[name] for name in names)))
    if len(names) > 1:
        rows = [[PART_LABELS[p.name], duration(p.seconds), percent(p.share)] for p in cause.parts]
        yield Table(["part", "time", f"share of {breakdown.window_name}"], rows)
    if names == [MODEL]:
        operators = [each for each in breakdown.operators if each.flops_per_s]
    else:
        operators = [each for each in breakdown.operators if each.part in names]
    if operators:
        yield profile.operator_table(operators[:_MAX_OPERATORS], with_parts=False)
    # A copy that a matmul makes is in no operator of this part.
    if copies := [each for each in breakdown.kernels if each.kind == COPIES and COPIES in names]:
        yield profile.kernel_table(copies[:_MAX_OPERATORS])
    if SYNC in names and breakdown.synchroniser:
        yield Paragraph(f"The host waited longest in {breakdown.synchroniser}.")
    # A record's wait for data is the idle time that its profile shows in the loader.
    gap_parts = [waterfall_parts.DATA] if names == ["data"] else names
    if gaps := [gap for gap in breakdown.idle_gaps if gap.in_window and gap.part in gap_parts]:
        yield profile.gap_table(gaps, len(breakdown.ranks) > 1)
    if pauses := [pause for pause in totals.pauses if pause.name in names] if totals else []:
        longest = max(pauses, key=lambda pause: pause.seconds)
        place = "" if longest.step is None else f", near step {longest.step:,}"
        yield Paragraph(f"The longest of these pauses takes {duration(longest.seconds)}{place}.")
    yield Links(_sections_behind(names[0], has_operators=bool(operators)))


def _sections_behind(part: str, *, has_operators: bool) -> list[str]:
    if part in waterfall_parts.OF_ROLE.values():
        return [training.COMPONENTS, profile.MODULES, profile.TIMELINE]
    if has_operators:
        return [profile.MODULES, profile.TIMELINE]
    if part in waterfall_parts.COMM.values():
        return [profile.COLLECTIVES, profile.TIMELINE]
    if part in (waterfall_parts.WAIT, waterfall_parts.BUBBLE):
        return [ranks.TITLE, profile.COLLECTIVES]
    if part in waterfall_parts.IDLE:
        return [profile.TIMELINE]
    return [training.OVER_TIME] if part in waterfall_parts.OUTSIDE else []
