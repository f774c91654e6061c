"""What the devices reported of themselves during a record's steady steps."""

from collections.abc import Sequence

from flopsight.analysis import warmup
from flopsight.analysis.counters.cross_check import METER
from flopsight.analysis.ranks import Attempt, Rank
from flopsight.core.counters import (
    CLOCK,
    POWER,
    SM,
    TENSOR,
    TENSOR_HZ,
    THROTTLED,
    Counters,
    Gpu,
    Use,
)
from flopsight.core.record import Interval, merged
from flopsight.reports.results.training import Telemetry


def summary(ranks: Sequence[Rank]) -> Telemetry | None:
    means = merged([rank.steady for rank in ranks]).device
    if not means:
        return None
    return Telemetry(
        sm_clock_hz=means.get(CLOCK),
        power_w=means.get(POWER),
        sm_active=means.get(SM),
        tensor_active=means.get(TENSOR),
        throttled={
            name.removeprefix(THROTTLED): share
            for name, share in means.items()
            if name.startswith(THROTTLED)
        },
    )


def counters(attempt: Attempt, steady: Sequence[Interval], mfu: float | None) -> Counters | None:
    """`steady` are the lead's intervals, each of which is a point for the fit of power."""
    uses = tuple(_use(rank) for rank in attempt.ranks if rank.steady.device)
    whole = merged(steady)
    each = (mfu or 0) * whole.step_s / (warmup.size(whole) or 1)
    points = [
        (each * warmup.size(interval) / interval.step_s, interval.device[POWER])
        for interval in steady
        if interval.device and POWER in interval.device and interval.step_s
    ]
    return (
        Counters(sources=(METER,), tool=METER, uses=uses, measured={"": points}) if uses else None
    )


def _use(rank: Rank) -> Use:
    means, seconds, peak = dict(rank.steady.device or {}), rank.steady.step_s, rank.basis.peak
    if TENSOR in means and CLOCK in means:
        means.setdefault(TENSOR_HZ, means[TENSOR] * means[CLOCK])
    sums = {name: (value * seconds, seconds) for name, value in means.items()}
    name, stage = f"rank {rank.number}", rank.basis.stage
    return Use(
        gpu=Gpu(name, name, (peak and peak.device) or ""),
        job=() if stage is None else (f"stage {stage}",),
        seconds=seconds,
        sums=sums,
        busy_sums=sums,
    )
