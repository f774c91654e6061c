"""Which of a log's starts are one run, and where that run's wall time went."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.sources.logs.log import Facts, Log, Start, Sums

_SAME_PACE, _ONE_JOB = 0.1, 0.005
_SAME_MOMENT_S = 60
# A job that begins from its first step again after this long is another run.
_LONGEST_RETRY_S = 3600


@dataclass(frozen=True)
class LoggedRun:
    log: Log
    starts: tuple[Start, ...]

    @property
    def facts(self) -> Facts:
        return self.starts[-1].facts

    @property
    def steady(self) -> Sums:
        return sum((start.usual for start in self.starts), Sums())

    def median(self, name: str) -> float | None:
        found = [value for start in self.starts for value in start.medians.get(name, ())]
        return median(found) if found else None


def choose(log: Log, number: int | None) -> tuple[LoggedRun, list[Finding]]:
    """The run of that number, from 1, or the latest."""
    runs = _runs(log.starts)
    if number and number > len(runs):
        raise InputError(
            f"--run is {number}, and {log.source} holds {len(runs)}. Give a lower one."
        )
    findings = [
        Code.LATEST_RUN.warning(
            message=f"{log.source} holds {len(runs)} runs that differ in their settings, their "
            "speed or their time. This is the latest.",
            action=f"For another, give --run. The first is 1, and this is {len(runs)}.",
        )
    ]
    return LoggedRun(log, tuple(runs[(number or 0) - 1])), findings * (not number and len(runs) > 1)


def _runs(starts: Sequence[Start]) -> list[list[Start]]:
    if all(start.began is not None for start in starts):
        starts = sorted(starts, key=lambda start: start.began or 0)
    runs = [[starts[0]]]
    for start in starts[1:]:
        last = runs[-1][-1]
        gap_s = _gap_s(last, start)
        moved_s = abs(start.began - last.began) if start.began and last.began else _SAME_MOMENT_S
        pace = start.usual.seconds / start.usual.amount * last.usual.amount / last.usual.seconds
        same_pace = abs(pace - 1) < _SAME_PACE
        pairs = zip(start.facts.job, last.facts.job, strict=True)
        if not all(a == b or None in (a, b) for a, b in pairs):
            runs.append([start])
        elif moved_s < _SAME_MOMENT_S and gap_s <= 0 and abs(pace - 1) < _ONE_JOB:
            # Another rank's copy of the same steps.
            runs[-1][-1] = max(last, start, key=lambda each: each.last_step)
        elif gap_s >= 0 and (
            start.first_step > runs[-1][0].first_step or (same_pace and gap_s < _LONGEST_RETRY_S)
        ):
            runs[-1].append(start)
        else:
            runs.append([start])
    return runs


def _gap_s(earlier: Start, later: Start) -> float:
    return later.began - earlier.ended if later.began and earlier.ended else 0.0


class Totals(NamedTuple):
    """`steps` and `amount` leave out what a restart did again. `lost` is the rest of `wall_s`."""

    steps: float
    amount: float
    useful_s: float
    wall_s: float
    lost: dict[str, float]


def totals(run: LoggedRun, scale: float) -> Totals:
    """`scale` is the true seconds in one of the log's."""
    steady = run.steady
    pace_s = steady.seconds * scale / steady.amount
    lost: dict[str, float] = defaultdict(float)
    whole, wall_s = Sums(), 0.0
    for last, start in zip((None, *run.starts), run.starts, strict=False):
        for kinds, usual in ((start.steady, True), (start.left_out, False)):
            for kind, sums in kinds.items():
                spent_s = sums.wall_s + sums.unclocked * scale
                lost[kind] += spent_s - (sums.seconds * scale if usual else sums.amount * pace_s)
                whole, wall_s = whole + sums, wall_s + spent_s
        before_s = max(0.0, (_gap_s(last, start) if last else start.lead_s) - start.first_s * scale)
        lost["restart" if last else "start-up"] += before_s
        wall_s += before_s
        if last and (again := last.last_step - max(start.steps_before, last.steps_before)) > 0:
            steps = again * run.log.numbered
            amount = again * steady.amount / steady.steps if run.log.numbered else again
            lost["restart"] += amount * pace_s
            whole += Sums(steps=-steps, amount=-amount)
    lost = {kind: seconds for kind, seconds in lost.items() if seconds > 1e-9 * wall_s}
    return Totals(whole.steps, whole.amount, min(wall_s, whole.amount * pace_s), wall_s, lost)
