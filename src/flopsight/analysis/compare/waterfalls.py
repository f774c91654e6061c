"""Which parts of two reports' waterfalls changed, and how much time that cost or saved."""

from flopsight.analysis.compare.checks import CommonBasis
from flopsight.analysis.compare.compared_report import ComparedReport
from flopsight.core.kernel_classes import ATTENTION, MATMUL
from flopsight.reports import waterfall_parts
from flopsight.reports.results.comparison import WaterfallChange
from flopsight.reports.waterfall_parts import (
    BELOW_PEAK,
    MODEL,
    UNEXPLAINED,
    UNREACHABLE,
    cause_of,
    is_in_a_step,
)

_LEAST_CHANGE = 0.001
# With no profile, a step's other modelled parts are the planner's prediction, and no evidence.
_MODELLED_FROM_EVIDENCE = (
    MODEL,
    UNREACHABLE,
    waterfall_parts.PADDING,
    waterfall_parts.WAIT,
    waterfall_parts.OPTIMIZER,
)

Shares = dict[str, float]


def waterfall_changes(
    a: ComparedReport, b: ComparedReport, basis: CommonBasis, time_ratio: float | None
) -> list[WaterfallChange]:
    """The parts that changed, the most first, and the model's arithmetic last.

    The same work takes `time_ratio` times as long in `b`. Only a side with traces can see inside a
    step, so both must have them, or neither.
    """
    if not (a.waterfall and b.waterfall) or bool(a.traces) != bool(b.traces):
        return []
    steps_only = a.window != b.window
    both_have_mfu = all(any(part.name == MODEL for part in side.waterfall) for side in (a, b))
    before = _shares(a, basis.mfu_factor(a), steps_only, both_have_mfu)
    after = _shares(b, basis.mfu_factor(b), steps_only, both_have_mfu)
    if UNREACHABLE not in before or UNREACHABLE not in after:
        # A ceiling that is known for one side alone is no change.
        _merge_into(before, _remainder_part(a), UNREACHABLE)
        _merge_into(after, _remainder_part(b), UNREACHABLE)
    both_time_data = a.data_wait_s is not None and b.data_wait_s is not None
    before_step = _shares_of_a_step(a, before, both_time_data)
    after_step = _shares_of_a_step(b, after, both_time_data)

    modelled = {part.name for side in (a, b) for part in side.waterfall if not part.measured}
    changes = []
    for name in waterfall_parts.PART_LABELS:
        old, new = before.get(name, 0.0), after.get(name, 0.0)
        slowdown = None
        if time_ratio and is_in_a_step(name):
            slowdown = time_ratio * after_step.get(name, 0) - before_step.get(name, 0)
        if old or new:
            changes.append(
                WaterfallChange(
                    name=name,
                    before=old,
                    after=new,
                    change=new - old,
                    before_step_s=_seconds_in_a_step(a, before_step, name),
                    after_step_s=_seconds_in_a_step(b, after_step, name),
                    before_s=old * _window_s(a, steps_only),
                    after_s=new * _window_s(b, steps_only),
                    slowdown=slowdown,
                    # The time of the model's arithmetic follows from an MFU that was measured.
                    measured=name == MODEL or name not in modelled,
                )
            )
    changes = _of_causes_that_moved(changes)
    return sorted(changes, key=lambda each: (each.name == MODEL, -abs(each.change)))


def _of_causes_that_moved(changes: list[WaterfallChange]) -> list[WaterfallChange]:
    """A family's parts stay together, so that they add up to its size in each report."""
    moved = {
        cause_of(each.name)
        for each in changes
        if max(abs(each.change), abs(each.slowdown or 0)) >= _LEAST_CHANGE
    }
    return [each for each in changes if cause_of(each.name) in moved]


def _shares(
    side: ComparedReport, mfu_factor: float, steps_only: bool, both_have_mfu: bool
) -> Shares:
    """A side's waterfall on the common basis, as shares that add up to one."""
    shares = {p.name: p.share for p in side.waterfall if not steps_only or is_in_a_step(p.name)}
    for name in _predicted_parts(side):
        _merge_into(shares, UNEXPLAINED, name)
    if not both_have_mfu:
        # What is known of the arithmetic on one side alone is left out.
        for name in (MODEL, UNREACHABLE, *BELOW_PEAK.values(), ATTENTION):
            _merge_into(shares, MATMUL if side.traces else UNEXPLAINED, name)
    elif added := shares[MODEL] * (mfu_factor - 1):
        shares[MODEL] += added
        shares[_remainder_part(side)] = shares.get(_remainder_part(side), 0) - added
    total = sum(shares.values()) or 1
    return {name: share / total for name, share in shares.items()}


def _predicted_parts(side: ComparedReport) -> list[str]:
    if side.traces:
        return []
    known = {*_MODELLED_FROM_EVIDENCE, UNEXPLAINED}
    if (side.hfu or 0) > (side.mfu or 0):
        known.add(waterfall_parts.RECOMPUTE)
    modelled = (part.name for part in side.waterfall if not part.measured)
    return [name for name in modelled if is_in_a_step(name) and name not in known]


def _remainder_part(side: ComparedReport) -> str:
    """The part that holds the kernels' time beyond the model's arithmetic."""
    return BELOW_PEAK[MATMUL] if side.traces else UNEXPLAINED


def _merge_into(shares: Shares, target: str, source: str) -> None:
    shares[target] = shares.get(target, 0) + shares.pop(source, 0)


def _shares_of_a_step(side: ComparedReport, shares: Shares, both_time_data: bool) -> Shares:
    """How a steady step divides.

    In the waterfall, the wait for data during warm-up is warm-up's. So a steady step's wait is a
    larger share than the waterfall shows, and is taken from `data_wait_s` if both sides have it.
    """
    inside = {name: share for name, share in shares.items() if is_in_a_step(name)}
    measured: Shares = {}
    if both_time_data and side.data_wait_s and side.step_time_s and inside.pop("data", None):
        measured["data"] = min(1.0, side.data_wait_s / side.step_time_s)
    scale = (1 - sum(measured.values())) / (sum(inside.values()) or 1)
    return measured | {name: share * scale for name, share in inside.items()}


def _seconds_in_a_step(side: ComparedReport, step_shares: Shares, part: str) -> float | None:
    if not (side.step_time_s and is_in_a_step(part)):
        return None
    return side.step_time_s * step_shares.get(part, 0)


def _window_s(side: ComparedReport, steps_only: bool) -> float:
    return sum(p.seconds for p in side.waterfall if not steps_only or is_in_a_step(p.name))
