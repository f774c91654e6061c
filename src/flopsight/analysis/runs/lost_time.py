"""The time that a run lost outside its steps, and what each kind cost in MFU."""

from collections.abc import Mapping

from flopsight.reports.results.training import LostTime


def lost_time(
    seconds: Mapping[str, float], wall_s: float, sustained: float | None
) -> tuple[LostTime, ...]:
    """Each kind of lost time, the longest first.

    Its cost is the MFU that it would have earned at the pace of steps that never wait.
    """
    useful_s = wall_s - sum(seconds.values())
    return tuple(
        LostTime(
            name=name,
            seconds=time_s,
            share=time_s / wall_s,
            mfu_cost=sustained * time_s / useful_s if sustained and useful_s > 0 else None,
        )
        for name, time_s in sorted(seconds.items(), key=lambda item: -item[1])
        if time_s > 0 and wall_s
    )
