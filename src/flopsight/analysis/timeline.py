"""A record's or a log's MFU over time, and its pauses, in a bounded number of entries."""

from collections.abc import Iterator, Sequence
from math import isfinite
from typing import Any, NamedTuple

from flopsight.analysis import warmup
from flopsight.analysis.ranks import Attempt
from flopsight.reports.results.training import Pause, RankStep, TimelinePoint
from flopsight.sources.logs.runs import LoggedRun

_MOST_PACES, _MOST_PAUSES = 400, 100
_START = "start-up"
_LEAST_PAUSE = 5e-5


class Timeline(NamedTuple):
    points: tuple[TimelinePoint, ...]
    pauses: tuple[Pause, ...]


class Piece(NamedTuple):
    """`earned` is its MFU times its `seconds`."""

    step: int | None
    end_s: float | None
    earned: float
    seconds: float


def _bounded(pieces: Sequence[Piece], pauses: Sequence[Pause]) -> Timeline:
    size = len(pieces) // _MOST_PACES + 1
    groups = (pieces[at : at + size] for at in range(0, len(pieces), size))
    paces = (
        TimelinePoint(
            step=group[-1].step,
            end_s=group[-1].end_s,
            mfu=sum(each.earned for each in group) / sum(each.seconds for each in group),
        )
        for group in groups
    )
    each = max(1, -(-len(pauses) // _MOST_PAUSES))
    runs = (pauses[at : at + each] for at in range(0, len(pauses), each))
    longest = (max(run, key=lambda pause: pause.seconds) for run in runs)
    return Timeline(tuple(paces), tuple(longest))


def of_record(attempts: Sequence[Attempt], mfu: float | None) -> Timeline:
    """By the lead's clock. An interval's MFU is the steady one, scaled by its pace."""
    steady, pieces, pauses = attempts[-1].own.steady, [], list[Pause]()
    steady = next((a.own.steady for a in reversed(attempts) if a.own.steady.steps), steady)
    rate = (warmup.size(steady) or steady.steps) / (steady.step_s or 1)
    step, ended_s = 0, 0.0
    least_s = _LEAST_PAUSE * sum(attempt.wall_s for attempt in attempts)
    for attempt in attempts:
        began_s = max(ended_s, attempt.lead.started - attempts[0].lead.started)
        if began_s > ended_s:
            pauses.append(
                Pause(name="restart", step=step, end_s=began_s, seconds=began_s - ended_s)
            )
        for interval in attempt.lead.intervals:
            step, end_s = step + interval.steps, round(began_s + interval.end_s, 3)
            if mfu and rate and interval.steps and interval.step_s:
                work = warmup.size(interval) if warmup.size(steady) else interval.steps
                pieces.append(Piece(step, end_s, mfu * work / rate, interval.step_s))
            pauses += (
                Pause(
                    name=name,
                    step=step,
                    end_s=began_s + seconds if name == _START else end_s,
                    seconds=seconds,
                )
                for name, seconds in interval.phases.items()
                if seconds > least_s
            )
        ended_s = began_s + attempt.wall_s
    return _bounded(pieces, pauses)


def of_log(run: LoggedRun, mfu: float | None, scale: float | None) -> Timeline:
    """`scale` is the true seconds in one of the log's."""
    first, steady = run.starts[0], run.steady
    origin = first.began - max(first.lead_s, first.first_s * (scale or 0)) if first.began else None

    def place(step: float, at: float) -> dict[str, Any]:
        end_s = round(at - origin, 3) if origin and isfinite(at) else None
        return {"step": round(step) if run.log.numbered else None, "end_s": end_s}

    pieces, pauses, last = [], [], None
    if origin and (lead_s := first.lead_s - first.first_s * (scale or 0)) > 0:
        pauses.append(Pause(name=_START, seconds=lead_s, **place(0, origin + lead_s)))
    for start in run.starts:
        if last and last.ended and start.began:
            gap_s = max(0.0, start.began - last.ended - start.first_s * (scale or 0))
            pauses.append(
                Pause(name="restart", seconds=gap_s, **place(start.first_step, start.began))
            )
        for step, at, amount, seconds in start.series if mfu else ():
            earned = (mfu or 0) * amount * steady.seconds / steady.amount
            pieces.append(Piece(**place(step, at), earned=earned, seconds=seconds))
        for name, step, at, extra, by_clock in start.pauses:
            if by_clock or scale:
                pauses.append(
                    Pause(name=name, seconds=extra * (by_clock or scale or 1), **place(step, at))
                )
        last = start
    return _bounded(pieces, pauses)


def rank_steps(attempt: Attempt) -> Iterator[RankStep]:
    for rank in attempt.ranks if len(attempt.ranks) > 1 else ():
        if steps := (own := rank.steady).steps:
            yield RankStep(
                rank=rank.number,
                work_s=max(0.0, own.step_s - own.blocked_s - own.data_s) / steps,
                data_s=own.data_s / steps,
                wait_s=own.blocked_s / steps,
            )
