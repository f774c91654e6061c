"""Which of a log's starts are one run, and where that run's wall time went."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median
from typing import NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.sources.logs.log import (
    BETWEEN,
    STEPS,
    JobStart,
    LineSums,
    LoggedSettings,
    TrainingLog,
)

# How much the pace may differ between a job and its retry, and between two of its ranks.
_RETRY_PACE_TOLERANCE, _RANK_PACE_TOLERANCE = 0.1, 0.005
_RANKS_BEGIN_WITHIN_S = 60
# A job that begins from its first step again after this long is another run.
_LONGEST_RETRY_S = 3600
# Steps that end so much longer than they began may have a larger batch.
_LEAST_BATCH_GROWTH = 1.4
_SAME_PACE_TOLERANCE = 0.1
# A job that raises its batch keeps the final one for more of its steps than this.
_LEAST_FINAL_SHARE = 0.15
_STRETCHES_AT_AN_END = 3
_MOST_TIME_BETWEEN_STEPS = 1.5


@dataclass(frozen=True)
class LoggedRun:
    """One run of a log: a job's first start, and its restarts."""

    log: TrainingLog
    starts: tuple[JobStart, ...]

    @cached_property
    def settings(self) -> LoggedSettings:
        settings, devices = self.starts[-1].settings, self.median("devices")
        return settings.with_fallback(LoggedSettings(devices=round(devices) if devices else None))

    @cached_property
    def steady(self) -> LineSums:
        return sum((start.steady_total for start in self.starts), LineSums())

    def with_plain_steps(self) -> "LoggedRun":
        """The run with no sign that a step is more than one pass over its text."""
        settings = replace(
            self.settings, objective=None, is_multimodal=None, counts_labels_only=None
        )
        if doubtful := settings.doubtful_signs:
            settings = replace(settings, doubtful_signs=replace(doubtful, objective=None))
        return LoggedRun(self.log, (*self.starts[:-1], replace(self.starts[-1], settings=settings)))

    def median(self, name: str) -> float | None:
        """The median of one of the figures that `steady.py` lists."""
        values = [value for start in self.starts for value in start.medians.get(name, ())]
        return median(values) if values else None


def choose_run(log: TrainingLog, number: int | None) -> tuple[LoggedRun, list[Finding]]:
    """The run of that number, from 1, or the latest."""
    runs = _group_into_runs(log.starts)
    if number and number > len(runs):
        raise InputError(
            f"--run is {number}, but {log.source} holds only {len(runs)}. Give a lower number."
        )
    findings = []
    if not number and len(runs) > 1:
        findings.append(
            Code.LATEST_RUN.warning(
                message=f"{log.source} holds {len(runs)} runs that differ in their settings, their "
                "speed or their time. This is the latest.",
                action=f"For another, give --run. The first is 1, and this is {len(runs)}.",
            )
        )
    starts = runs[number - 1] if number else runs[-1]
    return LoggedRun(log, tuple(starts)), findings


def at_final_batch(run: LoggedRun) -> tuple[LoggedRun, list[Finding]]:
    """The run's last steps alone, if its batch may have grown and the log does not show it.

    The batch that a user gives is the final one. It is right for those steps even if the job only
    slowed down.
    """
    stretches = [stretch for start in run.starts for stretch in start.batches]
    # A printed FLOP rate would show a change of the batch by itself.
    is_unsized = run.log.batch_may_grow and run.log.unit == STEPS and not run.median("tflops")
    if not is_unsized or len(stretches) < 2 * _STRETCHES_AT_AN_END:
        return run, []
    paces = [seconds / steps for steps, seconds in stretches]
    first_s, last_s = median(paces[:_STRETCHES_AT_AN_END]), median(paces[-_STRETCHES_AT_AN_END:])
    if last_s < _LEAST_BATCH_GROWTH * first_s:
        return run, []
    begin = len(paces)
    while paces[begin - 1] > (1 - _SAME_PACE_TOLERANCE) * last_s or begin == len(paces):
        begin -= 1
    # The first of those stretches may begin before the batch last grew.
    final = stretches[begin + 1 :] or stretches[begin:]
    steps, seconds = map(sum, zip(*final, strict=True))
    growth = f"The steps get {last_s / first_s:.1f} times as long"
    if steps < _LEAST_FINAL_SHARE * run.steady.steps:
        message = f"{growth} near the end. That is treated as a slowdown at a constant batch size."
        action = "If the batch grew, split the log, and report each batch size separately."
        return run, [Code.BATCH_GROWS.warning(message, action)]
    start = JobStart(settings=run.settings, batches=final)
    start.steady[BETWEEN] = LineSums(lines=len(final), steps=steps, amount=steps, seconds=seconds)
    finding = Code.BATCH_GROWS.warning(
        message=f"{growth} as the run goes on, so the batch size may have grown. The figure covers "
        f"only the last {steps:,.0f} steps.",
        action="Give the final batch size. If the batch never changed, the job has slowed down.",
    )
    return LoggedRun(replace(run.log, numbered=False, clocked=False), (start,)), [finding]


def without_doubtful_steps(run: LoggedRun, scale: float | None) -> LoggedRun:
    """The run with no totals, if its rows are too far apart for a tracker's step to be training's.

    `scale` is the true seconds in one of the log's.
    """
    steps_s = run.steady.seconds * (scale or 0)
    if run.log.step_may_count_calls and 0 < _MOST_TIME_BETWEEN_STEPS * steps_s < run.steady.wall_s:
        return replace(run, log=replace(run.log, numbered=False, clocked=False))
    return run


def _group_into_runs(starts: Sequence[JobStart]) -> list[list[JobStart]]:
    if all(start.began is not None for start in starts):
        starts = sorted(starts, key=lambda start: start.began or 0)
    runs = [[starts[0]]]
    for start in starts[1:]:
        run = runs[-1]
        is_same_job = start.settings.could_be_same_job(run[-1].settings)
        if is_same_job and _is_another_rank(run[-1], start):
            run[-1] = max(run[-1], start, key=lambda copy: copy.last_step)
        elif is_same_job and _is_restart(run, start):
            run.append(start)
        else:
            runs.append([start])
    return runs


def _is_another_rank(earlier: JobStart, later: JobStart) -> bool:
    """Whether `later` is another rank's copy of the same steps."""
    if not (earlier.began and later.began):
        return False
    return (
        abs(later.began - earlier.began) < _RANKS_BEGIN_WITHIN_S
        and _gap_s(earlier, later) <= 0
        and _pace_difference(earlier, later) < _RANK_PACE_TOLERANCE
    )


def _is_restart(run: Sequence[JobStart], start: JobStart) -> bool:
    """Whether `start` resumes the run from a checkpoint, or soon tries it again from the start."""
    gap_s = _gap_s(run[-1], start)
    is_resume = start.first_step > run[0].first_step
    is_retry = gap_s < _LONGEST_RETRY_S and _pace_difference(run[-1], start) < _RETRY_PACE_TOLERANCE
    return gap_s >= 0 and (is_resume or is_retry)


def _pace_difference(earlier: JobStart, later: JobStart) -> float:
    old, new = earlier.steady_total, later.steady_total
    return abs(new.seconds / new.amount * old.amount / old.seconds - 1)


def _gap_s(earlier: JobStart, later: JobStart) -> float:
    return later.began - earlier.ended if later.began and earlier.ended else 0.0


class LoggedTotals(NamedTuple):
    """A run's work and time. `steps` and `amount` leave out what a restart did again.

    `useful_s` is what that work takes at the steady pace. `lost` is the rest of `wall_s`, by cause.
    """

    steps: float
    amount: float
    useful_s: float
    wall_s: float
    lost: dict[str, float]


def totals(run: LoggedRun, scale: float) -> LoggedTotals:
    """The totals of a run, where `scale` is the true seconds in one of the log's."""
    steady = run.steady
    unit_s = steady.seconds * scale / steady.amount
    done = LineSums()
    wall_s = 0.0
    lost: dict[str, float] = defaultdict(float)
    previous = None
    for start in run.starts:
        lines = [(kind, sums, sums.seconds * scale) for kind, sums in start.steady.items()]
        lines += [(kind, sums, sums.amount * unit_s) for kind, sums in start.left_out.items()]
        for kind, sums, useful_s in lines:
            spent_s = sums.wall_s + sums.unclocked * scale
            lost[kind] += spent_s - useful_s
            wall_s += spent_s
            done += sums

        to_first_line_s = _gap_s(previous, start) if previous else start.lead_s
        start_up_s = max(0.0, to_first_line_s - start.first_s * scale)
        lost["restart" if previous else "start-up"] += start_up_s
        wall_s += start_up_s
        if previous:
            steps, amount = _repeated_work(run, previous, start)
            lost["restart"] += amount * unit_s
            done += LineSums(steps=-steps, amount=-amount)
        previous = start
    lost = {kind: seconds for kind, seconds in lost.items() if seconds > 1e-9 * wall_s}
    return LoggedTotals(done.steps, done.amount, min(wall_s, done.amount * unit_s), wall_s, lost)


def _repeated_work(run: LoggedRun, previous: JobStart, restart: JobStart) -> tuple[float, float]:
    """The steps and the amount that a restart does again."""
    overlap = max(0, previous.last_step - max(restart.steps_before, previous.steps_before))
    if not run.log.numbered:
        # Such a log's lines are ordered by their running total of work.
        return 0, overlap
    return overlap, overlap * run.steady.amount / run.steady.steps
