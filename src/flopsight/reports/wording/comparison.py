"""A comparison as rows of plain words."""

from collections.abc import Callable

from flopsight.core.quantities import duration, percent, short, si, speed
from flopsight.reports import waterfall_parts
from flopsight.reports.results.comparison import Compared
from flopsight.reports.wording.breakdown import Table

_MOST_MOVES = 10
_APART = 0.05
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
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


def _figure(name: str) -> tuple[str, Callable[[float], str]]:
    key, _, subject = name.partition(".")
    label, shown = _FIGURES[key]
    return f"{subject} {label}".strip(), shown


def _signed(change: float) -> str:
    change = round(change, 9) + 0.0
    return f"{change:+.{1 if abs(change) >= 0.01 else 2}%}"


def _interval(interval: tuple[float, float] | None) -> str:
    return " to ".join(map(_signed, interval)) if interval else "-"


def headline(compared: Compared) -> str:
    if compared.metric is None:
        return "These two cannot be compared: the findings say why"
    lead = compared.changes[0]
    name, shown = _figure(lead.name)
    name += f" by {compared.convention}" * (lead.name == "mfu")
    reach = f" (95%: {_interval(lead.interval)})" if lead.interval else ""
    change = f"{shown(lead.before)} to {shown(lead.after)}, {_signed(lead.change)}{reach}"
    for each in compared.changes:
        if (
            each.name == "sustained_mfu"
            and compared.comparable
            and abs(each.change - lead.change) > _APART
        ):
            change += f"; sustained MFU {_signed(each.change)}"
    return f"{_OUTCOMES[compared.outcome]}: {name} went from {change}"


def changes(compared: Compared) -> Table:
    rows = []
    for each in compared.changes:
        name, shown = _figure(each.name)
        figures = shown(each.before), shown(each.after), _signed(each.change)
        rows.append([name, *figures, _interval(each.interval)])
    return ["", "before", "after", "change", "95% interval"], rows


def checks(compared: Compared) -> Table:
    rows = [[c.name, c.status, c.before or "-", c.after or "-"] for c in compared.checks]
    return ["basis", "", "before", "after"], rows


def moves(compared: Compared) -> Table:
    rows = []
    *losses, last = compared.waterfall
    for move in (*losses[: _MOST_MOVES - 1], last):
        points = (f"{share * 100:.1f}" for share in (move.before, move.after))
        times = (
            duration(s) if s is not None else "-" for s in (move.before_step_s, move.after_step_s)
        )
        rows.append(
            [
                waterfall_parts.WORDS[move.name],
                *points,
                f"{move.change * 100:+.1f}",
                " to ".join(times),
            ]
        )
    return ["waterfall, in points", "before", "after", "moved", "for each step"], rows
