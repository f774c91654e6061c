"""Changes in the pace of steady steps: a slowdown that lasts, and stalls that pass."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from flopsight.analysis.records.warmup import work_size
from flopsight.core.counters import CLOCK
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import duration, percent, plural, points
from flopsight.core.record import Interval, merge_intervals

# The profiler alone seldom slows a step by this factor.
_UNLIKE_PROFILE = 1.5
_LEAST_SLOWDOWN_FACTOR = 1.10
_LEAST_SLOWDOWN_S = 1e-3
# Each side of a slowdown needs this much, and this share of its intervals at that side's pace.
_FEWEST_INTERVALS = 3
_FEWEST_STEPS = 5
_CONSISTENT_SHARE = 0.85
_LEAST_STALL_SHARE = 0.05


class NumberedInterval(NamedTuple):
    """An interval, and the number of its first step in the whole run, from 1."""

    first_step: int
    interval: Interval


class Slowdown(NamedTuple):
    """A lasting change of pace: from `step` on, the same work takes `factor` times as long."""

    step: int
    factor: float
    before: Interval
    after: Interval


def number_intervals(
    chosen: Sequence[Interval], intervals: Sequence[Interval], steps_before: int
) -> list[NumberedInterval]:
    """The `chosen` ones of an attempt's `intervals`, each with the number of its first step."""
    ids = set(map(id, chosen))
    first_steps = accumulate((interval.steps for interval in intervals), initial=steps_before + 1)
    pairs = zip(first_steps, intervals, strict=False)
    return [NumberedInterval(step, interval) for step, interval in pairs if id(interval) in ids]


def find_slowdown(steady: Sequence[NumberedInterval]) -> Slowdown | None:
    """The point from which steps take longer, both for each step and for each unit of work."""
    intervals = [interval for _, interval in steady]
    if len(intervals) < 2 * _FEWEST_INTERVALS:
        return None
    paces = step_times = [interval.training_s / interval.steps for interval in intervals]
    if all(map(work_size, intervals)):
        paces = [interval.step_s / work_size(interval) for interval in intervals]

    cut = _cut_by_ranking(paces)
    fast, slow = median(paces[:cut]), median(paces[cut:])
    before_s, after_s = median(step_times[:cut]), median(step_times[cut:])
    if after_s <= max(_LEAST_SLOWDOWN_FACTOR * before_s, before_s + _LEAST_SLOWDOWN_S):
        return None
    if not slow > _LEAST_SLOWDOWN_FACTOR * fast > 0:
        return None

    # With the two paces known, the cut moves to where the fewest intervals are on the wrong side.
    middle = (fast + slow) / 2
    misplaced = list(accumulate((1 if pace > middle else -1 for pace in paces), initial=0))
    cut = min(range(1, len(paces)), key=misplaced.__getitem__)
    before, after = merge_intervals(intervals[:cut]), merge_intervals(intervals[cut:])
    earlier, later = paces[:cut], paces[cut:]
    if (
        min(before.steps, after.steps) < _FEWEST_STEPS
        or min(len(earlier), len(later)) < _FEWEST_INTERVALS
        or sum(pace < middle for pace in earlier) < _CONSISTENT_SHARE * len(earlier)
        or sum(pace > middle for pace in later) < _CONSISTENT_SHARE * len(later)
    ):
        return None

    def slow_share(pace: float) -> float:
        return min(1, max(0, (pace - fast) / (slow - fast)))

    # The change fell inside one of the two intervals at the cut. Its time says how far inside.
    fast_steps_after = (1 - slow_share(later[0])) * intervals[cut].steps
    slow_steps_before = slow_share(earlier[-1]) * intervals[cut - 1].steps
    step = steady[cut].first_step + round(fast_steps_after - slow_steps_before)
    return Slowdown(step, slow / fast, before, after)


def _cut_by_ranking(paces: Sequence[float]) -> int:
    """The cut at which later paces most outrank earlier ones. No outlier can move it."""
    count = len(paces)
    place_of = {pace: place for place, pace in enumerate(sorted(paces))}
    place_sums = list(accumulate(place_of[pace] for pace in paces))
    return max(
        range(_FEWEST_INTERVALS, count - _FEWEST_INTERVALS + 1),
        key=lambda k: (place_sums[-1] * k / count - place_sums[k - 1]) / (k * (count - k)) ** 0.5,
    )


def slowdown_finding(
    slowdown: Slowdown, steady: Sequence[NumberedInterval], mfu: float | None
) -> Finding:
    cost = ""
    if mfu:
        total_s = sum(interval.step_s for _, interval in steady)
        lost_s = slowdown.after.step_s * (1 - 1 / slowdown.factor)
        cost = f", which costs {points(mfu * lost_s / (total_s - lost_s))}"
    cause, action = _cause_and_action(slowdown.before, slowdown.after)
    return Code.SLOWDOWN.warning(
        message=f"From step {slowdown.step:,} on, steps take {percent(slowdown.factor - 1)} longer "
        f"for the same work{cost}. {cause}",
        action=action,
    )


def _cause_and_action(before: Interval, after: Interval) -> tuple[str, str]:
    added_s = after.step_s / after.steps - before.step_s / before.steps
    if after.data_s / after.steps - before.data_s / before.steps > added_s / 2:
        return "The wait for data has grown.", (
            "Look at the data loader, and the disk that it reads."
        )
    if after.blocked_s / after.steps - before.blocked_s / before.steps > added_s / 2:
        return "The wait for other ranks has grown.", "Look for a slow rank, or a slow link."
    before_hz, after_hz = ((side.device or {}).get(CLOCK, 0) for side in (before, after))
    if 0 < after_hz < 0.95 * before_hz:
        drop = f"from {before_hz / 1e6:,.0f} to {after_hz / 1e6:,.0f} MHz"
        return f"The device's clock fell {drop}.", "Check its cooling and its power limit."
    return (
        "Heat, another job on the machine, or a change of schedule can do that.",
        "Check the job's log and the machine's system log around that step.",
    )


def excess_s(interval: Interval, steady: Interval) -> float:
    """How much longer `interval` took than its work would at the steady pace and wait."""
    if work_size(steady) and work_size(interval):
        share = work_size(interval) / work_size(steady)
    else:
        share = interval.steps / steady.steps
    expected_s = share * (steady.step_s - steady.data_s) + usual_data_s(interval, steady)
    return max(0.0, interval.step_s - expected_s)


def usual_data_s(interval: Interval, steady: Interval) -> float:
    """As much of the interval's wait for data as steady steps have too."""
    return min(interval.data_s, steady.data_s * interval.steps / steady.steps)


def stall_findings(stalls: Sequence[NumberedInterval], steady: Interval) -> Iterator[Finding]:
    lost_s = sum(excess_s(stall.interval, steady) for stall in stalls)
    if lost_s <= _LEAST_STALL_SHARE * steady.step_s:
        return
    first, longest = max(stalls, key=lambda stall: excess_s(stall.interval, steady))
    last = first + longest.steps - 1
    where = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
    yield Code.STALL.warning(
        message=f"The job was paused for {duration(lost_s)} in {plural(len(stalls), 'stall')}. The "
        f"longest is in {where}.",
        action="Look at the job's log at that step. With a Meter of your own, put checkpoints and "
        "evaluations in meter.phase.",
    )


def slow_profile_findings(
    profiled_s: float, profiled_steps: float | None, steady_step_s: float | None
) -> Iterator[Finding]:
    """A note if the profiled steps are no fair sample of the steady ones."""
    if not (profiled_steps and steady_step_s):
        return
    slowdown = profiled_s / profiled_steps / steady_step_s
    if slowdown > _UNLIKE_PROFILE:
        yield Code.PROFILE_SLOWER.info(
            f"A profiled step took {slowdown:.1f} times as long as a steady one. The waterfall "
            "scales its parts down to fit, and the operators' times are as they were profiled.",
            "If the machine was busy with other work, profile again.",
        )
