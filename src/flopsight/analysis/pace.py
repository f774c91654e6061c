"""Changes in the pace of steady steps: a slowdown that lasts, and stalls that pass."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from flopsight.analysis import warmup
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import duration, percent, plural, points
from flopsight.core.record import Interval, merged

_SLOWER = 1.10
_FEWEST_WINDOWS = 3
_FEWEST_STEPS = 5
_CONSISTENT = 0.85
_LEAST_SLOWDOWN_S = 1e-3
_STALL_SHARE = 0.05


class Stretch(NamedTuple):
    """A steady interval, and the number of its first step in the whole run, from 1."""

    first: int
    interval: Interval


class Slowdown(NamedTuple):
    """Steps from `step` on take `factor` times as long for their work."""

    step: int
    factor: float
    before: Interval
    after: Interval


def numbered(
    chosen: Sequence[Interval], intervals: Sequence[Interval], steps_before: int
) -> list[Stretch]:
    """The `chosen` ones of an attempt's `intervals`, each with the number of its first step."""
    ids = set(map(id, chosen))
    firsts = accumulate((interval.steps for interval in intervals), initial=steps_before + 1)
    pairs = zip(firsts, intervals, strict=False)
    return [Stretch(first, interval) for first, interval in pairs if id(interval) in ids]


def _paces(stretches: Sequence[Stretch]) -> tuple[list[float], list[float]]:
    """Each interval's time for a unit of work, and for a step. A slow interval is slow by both."""
    intervals = [stretch.interval for stretch in stretches]
    by_step = [interval.training_s / interval.steps for interval in intervals]
    if not all(map(warmup.size, intervals)):
        return by_step, by_step
    return [interval.step_s / warmup.size(interval) for interval in intervals], by_step


def slowdown(stretches: Sequence[Stretch]) -> Slowdown | None:
    """The split at which later intervals most outrank earlier ones. No outlier can move it."""
    paces, by_step = _paces(stretches)
    n = len(paces)
    if n < 2 * _FEWEST_WINDOWS:
        return None
    order = {pace: place for place, pace in enumerate(sorted(paces))}
    ranks = list(accumulate(order[pace] for pace in paces))
    cut = max(
        range(_FEWEST_WINDOWS, n - _FEWEST_WINDOWS + 1),
        key=lambda k: (ranks[-1] * k / n - ranks[k - 1]) / (k * (n - k)) ** 0.5,
    )
    fast, slow = median(paces[:cut]), median(paces[cut:])
    step_before, step_after = median(by_step[:cut]), median(by_step[cut:])
    longer = step_after > max(_SLOWER * step_before, step_before + _LEAST_SLOWDOWN_S)
    if not (longer and slow > _SLOWER * fast > 0):
        return None
    middle = (fast + slow) / 2
    misplaced = list(accumulate((1 if pace > middle else -1 for pace in paces), initial=0))
    cut = min(range(1, n), key=misplaced.__getitem__)
    before, after = (
        merged([s.interval for s in part]) for part in (stretches[:cut], stretches[cut:])
    )
    if (
        min(before.steps, after.steps) < _FEWEST_STEPS
        or min(cut, n - cut) < _FEWEST_WINDOWS
        or sum(pace < middle for pace in paces[:cut]) < _CONSISTENT * cut
        or sum(pace > middle for pace in paces[cut:]) < _CONSISTENT * (n - cut)
    ):
        return None
    # The change fell inside one of the two intervals at the cut. Its time says how far inside.
    early, late = (min(1, max(0, (paces[k] - fast) / (slow - fast))) for k in (cut - 1, cut))
    shift = (1 - late) * stretches[cut].interval.steps - early * stretches[cut - 1].interval.steps
    return Slowdown(stretches[cut].first + round(shift), slow / fast, before, after)


def findings(
    stretches: Sequence[Stretch], change: Slowdown | None, mfu: float | None
) -> Iterator[Finding]:
    if change is None:
        return
    cost = ""
    if mfu:
        total_s = sum(stretch.interval.step_s for stretch in stretches)
        lost_s = change.after.step_s * (1 - 1 / change.factor)
        cost = f", which costs {points(mfu * lost_s / (total_s - lost_s))}"
    cause, action = _cause(change)
    yield Code.SLOWDOWN.warning(
        message=f"From step {change.step:,} on, steps take {percent(change.factor - 1)} longer "
        f"for the same work{cost}. {cause}",
        action=action,
    )


def excess_s(interval: Interval, steady: Interval) -> float:
    """How much longer `interval` took than its work would at the steady pace, with no wait."""
    if warmup.size(steady) and warmup.size(interval):
        share = warmup.size(interval) / warmup.size(steady)
    else:
        share = interval.steps / steady.steps
    return max(0.0, interval.step_s - share * (steady.step_s - steady.data_s))


def stall_findings(stalls: Sequence[Stretch], steady: Interval) -> Iterator[Finding]:
    lost_s = sum(excess_s(stall.interval, steady) for stall in stalls)
    if lost_s <= _STALL_SHARE * steady.step_s:
        return
    first, longest = max(stalls, key=lambda stall: excess_s(stall.interval, steady))
    last = first + longest.steps - 1
    where = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
    yield Code.STALL.warning(
        message=f"The job stood still for {duration(lost_s)} in {plural(len(stalls), 'stall')}. "
        f"The longest is in {where}.",
        action="If that is a checkpoint or an evaluation, put it in meter.phase. Otherwise "
        "look at the job's log at that step.",
    )


def _cause(change: Slowdown) -> tuple[str, str]:
    before, after = change.before, change.after
    added_s = after.step_s / after.steps - before.step_s / before.steps
    if after.data_s / after.steps - before.data_s / before.steps > added_s / 2:
        return "The wait for data has grown.", "Look at the loader, and the disk that it reads."
    if after.blocked_s / after.steps - before.blocked_s / before.steps > added_s / 2:
        return "The wait for other ranks has grown.", "Look for a slow rank, or a slow link."
    clocks = [(interval.device or {}).get("sm_clock_hz", 0) for interval in (before, after)]
    if 0 < clocks[1] < 0.95 * clocks[0]:
        fall = f"from {clocks[0] / 1e6:,.0f} to {clocks[1] / 1e6:,.0f} MHz"
        return f"The device's clock fell {fall}.", "Check its cooling and its power limit."
    return (
        "Heat, another job on the machine, or a change of schedule can do that.",
        "Compare the job's log and the machine's at that step.",
    )
