"""What the devices reported of themselves during a record's steady steps."""

from collections.abc import Sequence

from flopsight.analysis.counters.cross_check import METER
from flopsight.analysis.records.ranks import JobAttempt, RankSummary
from flopsight.analysis.records.warmup import work_size
from flopsight.core.counters import (
    CLOCK,
    POWER,
    SM,
    TENSOR,
    TENSOR_HZ,
    THROTTLED,
    Counters,
    Gpu,
    GpuUsage,
)
from flopsight.core.record import Interval, merge_intervals
from flopsight.reports.results.training import Telemetry


def mean_telemetry(ranks: Sequence[RankSummary]) -> Telemetry | None:
    means = merge_intervals([rank.steady for rank in ranks]).device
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


def recorded_counters(
    attempt: JobAttempt, steady: Sequence[Interval], mfu: float | None
) -> Counters | None:
    """The meter's readings, in the form of a dump of hardware counters.

    `steady` are the lead's intervals, each of which is a point for the fit of power against MFU.
    """
    uses = tuple(_gpu_use(rank) for rank in attempt.ranks if rank.steady.device)
    if not uses:
        return None
    whole = merge_intervals(steady)
    unit_at_peak_s = (mfu or 0) * whole.step_s / (work_size(whole) or 1)
    mfu_and_watts = [
        (unit_at_peak_s * work_size(interval) / interval.step_s, interval.device[POWER])
        for interval in steady
        if interval.device and POWER in interval.device and interval.step_s
    ]
    # A pipeline's stages are labelled apart, as no peers of each other. They are still one job.
    measured = {"": mfu_and_watts}
    return Counters(sources=(METER,), tool=METER, uses=uses, measured=measured, chosen=True)


def _gpu_use(rank: RankSummary) -> GpuUsage:
    means = dict(rank.steady.device or {})
    if TENSOR in means and CLOCK in means:
        means.setdefault(TENSOR_HZ, means[TENSOR] * means[CLOCK])
    seconds = rank.steady.step_s
    sums = {name: (value * seconds, seconds) for name, value in means.items()}
    name = f"rank {rank.number}"
    device = rank.basis.peak.device if rank.basis.peak else None
    return GpuUsage(
        gpu=Gpu(name, name, device or ""),
        job=() if rank.basis.own_stage is None else (f"stage {rank.basis.own_stage}",),
        seconds=seconds,
        sums=sums,
        busy_sums=sums,
    )
