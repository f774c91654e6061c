"""A record's or a log's MFU over time, and its pauses, in a bounded number of entries."""

from collections.abc import Iterator, Sequence
from math import ceil, isfinite
from typing import Any, NamedTuple, TypeVar

from flopsight.analysis.records.ranks import JobAttempt
from flopsight.analysis.records.warmup import work_size
from flopsight.reports.results.training import Pause, TimelinePoint
from flopsight.sources.logs.runs import LoggedRun

_T = TypeVar("_T")

MOST_CHART_POINTS = 400
_MOST_PAUSES = 100
_LEAST_PAUSE_SHARE = 5e-5
_START_UP = "start-up"


class RunTimeline(NamedTuple):
    points: tuple[TimelinePoint, ...]
    pauses: tuple[Pause, ...]


class _Segment(NamedTuple):
    """Some consecutive steps. `mfu_seconds` is their MFU times their `seconds`, and so adds up."""

    step: int | None
    end_s: float | None
    mfu_seconds: float
    seconds: float


def chunks(items: Sequence[_T], size: int) -> Iterator[Sequence[_T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _downsample(segments: Sequence[_Segment], pauses: Sequence[Pause]) -> RunTimeline:
    """Neighbouring segments are merged, and of neighbouring pauses the longest is kept."""
    points = (
        TimelinePoint(
            step=group[-1].step,
            end_s=group[-1].end_s,
            mfu=sum(each.mfu_seconds for each in group) / sum(each.seconds for each in group),
        )
        for group in chunks(segments, len(segments) // MOST_CHART_POINTS + 1)
    )
    pause_groups = chunks(pauses, max(1, ceil(len(pauses) / _MOST_PAUSES)))
    longest = (max(group, key=lambda pause: pause.seconds) for group in pause_groups)
    return RunTimeline(tuple(points), tuple(longest))


def record_timeline(attempts: Sequence[JobAttempt], mfu: float | None) -> RunTimeline:
    """The timeline by the lead's clock. An interval's MFU is the steady one, scaled by its pace."""
    with_steady_steps = [attempt for attempt in attempts if attempt.lead.steady.steps]
    steady = (with_steady_steps or attempts)[-1].lead.steady
    steady_work = work_size(steady)
    steady_rate = (steady_work or steady.steps) / (steady.step_s or 1)
    least_pause_s = _LEAST_PAUSE_SHARE * sum(attempt.wall_s for attempt in attempts)
    segments, pauses = [], []
    step = 0
    ended_s = 0.0
    for attempt in attempts:
        began_s = max(ended_s, attempt.lead_log.started - attempts[0].lead_log.started)
        if gap_s := began_s - ended_s:
            pauses.append(Pause(name="restart", step=step, end_s=began_s, seconds=gap_s))
        for interval in attempt.lead_log.intervals:
            step += interval.steps
            end_s = round(began_s + interval.end_s, 3)
            if mfu and steady_rate and interval.steps and interval.step_s:
                work = work_size(interval) if steady_work else interval.steps
                segments.append(_Segment(step, end_s, mfu * work / steady_rate, interval.step_s))
            for name, seconds in interval.phases.items():
                if seconds > least_pause_s:
                    pause_end_s = began_s + seconds if name == _START_UP else end_s
                    pauses.append(Pause(name=name, step=step, end_s=pause_end_s, seconds=seconds))
        ended_s = began_s + attempt.wall_s
    return _downsample(segments, pauses)


def log_timeline(logged: LoggedRun, mfu: float | None, scale: float | None) -> RunTimeline:
    """The timeline by the log's timestamps. `scale` is the true seconds in one of the log's."""
    first, steady = logged.starts[0], logged.steady
    first_line_s = first.first_s * (scale or 0)
    origin = first.began - max(first.lead_s, first_line_s) if first.began else None

    def position(step: float, timestamp: float) -> dict[str, Any]:
        end_s = round(timestamp - origin, 3) if origin and isfinite(timestamp) else None
        return {"step": round(step) if logged.log.numbered else None, "end_s": end_s}

    segments, pauses = [], []
    if origin and (start_up_s := first.lead_s - first_line_s) > 0:
        pauses.append(Pause(name=_START_UP, seconds=start_up_s, **position(0, origin + start_up_s)))
    for previous, start in zip((None, *logged.starts), logged.starts, strict=False):
        if previous and previous.ended and start.began:
            gap_s = max(0.0, start.began - previous.ended - start.first_s * (scale or 0))
            pauses.append(
                Pause(name="restart", seconds=gap_s, **position(start.first_step, start.began))
            )
        if mfu:
            for step, timestamp, amount, seconds in start.series:
                mfu_seconds = mfu * amount * steady.seconds / steady.amount
                segments.append(
                    _Segment(**position(step, timestamp), mfu_seconds=mfu_seconds, seconds=seconds)
                )
        for name, step, timestamp, length, is_by_timestamps in start.pauses:
            if unit_s := 1 if is_by_timestamps else scale:
                pauses.append(
                    Pause(name=name, seconds=length * unit_s, **position(step, timestamp))
                )
    return _downsample(segments, pauses)
