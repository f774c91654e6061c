"""What one job's counters show to be wrong. Only samples in which a GPU was busy are judged."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median_high
from typing import NamedTuple

from flopsight.analysis.counters.readings import DeviceLookup, ofu
from flopsight.core.counters import (
    CLOCK,
    DRAM,
    POWER,
    SM,
    STUCK,
    TENSOR,
    THROTTLED,
    UTIL,
    GpuUsage,
    mean_reading,
)
from flopsight.core.finding import Finding, Severity
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import percent, points, speed

# Two figures disagree if they differ by both of these. The counters' mean error on real jobs is 6
# points.
_MISMATCH_FACTOR = 1.3
_MISMATCH_POINTS = 0.05
_FULL_RECOMPUTE = 4 / 3
# Shares of the time.
_ALWAYS_BUSY = 0.9
_MOSTLY_ACTIVE = 0.5
_BARELY_ACTIVE = 0.1
_OFTEN_STUCK = 0.25
_OFTEN_THROTTLED = 0.1
_LEAST_TENSOR_SHARE_OF_SM = 0.25
# Shares of the rated clock and power. A busy GPU sits at its power cap by design, so only a clock
# well under the rated one is a fault.
_LOWERED_CLOCK = 0.98
_FAULTY_CLOCK = 0.9
_CAPPED_POWER = 0.93
# Shares of what a GPU's peers do.
_SLOW_CLOCK = 0.93
_LESS_WORK = 0.75
_FEWEST_PEERS = 3
_MOST_NAMED = 4
_THROTTLE_CAUSES = {
    "thermal": "heat",
    "power_brake": "the power supply's brake",
    "hardware_slowdown": "its hardware slowdown",
}


class SlowGpu(NamedTuple):
    """A GPU that is slower than its peers, the `share` by which it is, and the evidence.

    If its peers do not wait for it, `missing_work` is the share of the job's work that it fails to
    do.
    """

    use: GpuUsage
    share: float
    why: str
    missing_work: float | None


def is_far_above(high: float, low: float) -> bool:
    return high > _MISMATCH_FACTOR * low and high - low >= _MISMATCH_POINTS - 1e-9


def _busy_mean(use: GpuUsage, name: str) -> float:
    return mean_reading([use], name, busy=True) or 0


def mismatch_findings(figures: Mapping[str, float], busy_ofu: float) -> Iterator[Finding]:
    """A warning if any MFU, each by its name, is more than the tensor cores can have done."""
    too_high = [
        f"{name} is {percent(figure)}"
        for name, figure in figures.items()
        if is_far_above(figure, busy_ofu)
    ]
    if too_high:
        listed = " and the ".join(too_high)
        yield Code.COUNTER_MISMATCH.warning(
            message=f"The {listed}, but the counters give an OFU of "
            f"{percent(busy_ofu)} while the GPUs are busy. The tensor cores cannot have done that "
            "much, so the formula probably counts work that the model does not do, as for experts, "
            "latent projections or state-space layers. Or FP8 work is divided by the 16-bit peak.",
            action="Count the model with `flopsight flops`, and check that the counters are from "
            "this job's GPUs.",
        )


def uncounted_work_findings(
    mfu: float, hfu: float | None, real_token_share: float, busy_ofu: float
) -> Iterator[Finding]:
    """Counters see recompute and padding too, so a higher OFU is judged with room for both."""
    if is_far_above(busy_ofu, max(hfu or 0, mfu * _FULL_RECOMPUTE) / real_token_share):
        yield Code.COUNTERS_HIGHER.info(
            message=f"The counters give an OFU of {percent(busy_ofu)} while the GPUs are busy, "
            f"which recompute cannot explain from an MFU of {percent(mfu)}. The GPUs do work that "
            "is not counted: padding, small matmuls that fill their tiles badly, or a second "
            "model.",
            action="Look for that work in a profile, which `flopsight run --profile 3` records.",
        )


def activity_findings(uses: Sequence[GpuUsage], may_decode: bool = True) -> Iterator[Finding]:
    """Warnings for GPUs that are busy while their tensor cores do little."""
    util, sms, tensor, dram = (
        mean_reading(uses, name, busy=True) for name in (UTIL, SM, TENSOR, DRAM)
    )
    if tensor is None:
        return
    sms = sms or 0
    is_memory_bound = sms >= _MOSTLY_ACTIVE and tensor < _LEAST_TENSOR_SHARE_OF_SM * sms
    stuck = mean_reading(uses, STUCK, busy=True) or 0
    if is_memory_bound:
        # That explains the time in which the SMs are active. Only the rest can be a wait.
        stuck = min(stuck, 1 - sms)
    if util and util >= _ALWAYS_BUSY and tensor < _BARELY_ACTIVE and not is_memory_bound:
        yield Code.BUSY_NOT_COMPUTING.warning(
            message=f"GPU utilisation is {percent(util)}, but the tensor cores are active only "
            f"{percent(tensor)} of the time. GPU utilisation counts any kernel, even one that "
            "waits for a collective on a few SMs.",
            action="Look for a hung or waiting collective, tiny kernels, or matmuls in fp32.",
        )
    elif stuck >= _OFTEN_STUCK:
        yield Code.BUSY_NOT_COMPUTING.warning(
            message=f"For {percent(stuck)} of the GPUs' busy time, kernels run nonstop while the "
            "tensor cores are idle, as when a job hangs.",
            action="Look for a hung or waiting collective, and set a timeout on it.",
        )
    if is_memory_bound:
        memory = f", with memory active {percent(dram)}" if dram else ""
        usual = ", as is normal for decode" if may_decode else ""
        yield Code.MEMORY_BOUND.warning(
            message=f"The SMs are active {percent(sms)} of the time and the tensor cores "
            f"{percent(tensor)}{memory}. The kernels mostly move memory{usual}.",
            action="For training, fuse kernels with torch.compile, and use 16 bits and a larger "
            "micro-batch.",
        )


def _gpu_names(uses: Sequence[GpuUsage]) -> str:
    names = ", ".join(use.gpu.name for use in uses[:_MOST_NAMED])
    return f"{names} and {len(uses) - _MOST_NAMED:,} more" if len(uses) > _MOST_NAMED else names


def _throttle_cause(use: GpuUsage, lookup: DeviceLookup) -> tuple[str, Severity] | None:
    """What holds a GPU's clock down, if anything does, and how grave that is."""
    for reason, cause in _THROTTLE_CAUSES.items():
        if _busy_mean(use, THROTTLED + reason) > _OFTEN_THROTTLED:
            return cause, "warning"
    clock_hz, rated_hz = _busy_mean(use, CLOCK), lookup.rated(use.gpu.model)
    util = _busy_mean(use, UTIL)
    if not (clock_hz and rated_hz and (util or _busy_mean(use, TENSOR)) > _BARELY_ACTIVE):
        return None
    is_faulty = clock_hz < _FAULTY_CLOCK * rated_hz
    reports_cap = _busy_mean(use, THROTTLED + "power_cap") > _OFTEN_THROTTLED
    if reports_cap and clock_hz < _LOWERED_CLOCK * rated_hz:
        return "its power cap", "warning" if is_faulty else "info"
    if not is_faulty or (util or 1) <= _MOSTLY_ACTIVE:
        return None
    device = lookup.named(use.gpu.model)
    if device and device.power_w and _busy_mean(use, POWER) > _CAPPED_POWER * device.power_w:
        return "its power cap, judging by its power draw", "warning"
    return "heat, a power limit or a fixed clock setting", "warning"


def throttling_findings(
    uses: Sequence[GpuUsage],
    lookup: DeviceLookup,
    stragglers: Sequence[SlowGpu],
    peak: float | None = None,
) -> Iterator[Finding]:
    """A finding for each cause of a lowered clock. `peak` is the job's, if its dtype is known.

    If that cause slows the worst of the `stragglers`, it has no size here: their finding has it.
    """
    by_cause: dict[tuple[str, Severity], list[GpuUsage]] = defaultdict(list)
    for use in uses:
        if cause := _throttle_cause(use, lookup):
            by_cause[cause].append(use)
    for (why, severity), throttled in by_cause.items():
        message = f"{_gpu_names(throttled)}: the clock is throttled by {why}."
        model = throttled[0].gpu.model
        clock_hz, rated_hz = mean_reading(throttled, CLOCK, busy=True), lookup.rated(model)
        has_straggler = bool(stragglers) and stragglers[0].use in throttled
        if clock_hz and rated_hz and not has_straggler:
            mean = "a mean of " if len(throttled) > 1 else ""
            share = min(1, clock_hz / rated_hz)
            message += (
                f" At {mean}{clock_hz / 1e6:,.0f} MHz of the rated {rated_hz / 1e6:,.0f}, the "
                f"ceiling is {percent(share)} of the peak"
            )
            device = lookup.named(model)
            peaks = device.peak_flops_per_s if device else {}
            rate = peak or peaks.get("bf16") or peaks.get("fp16")
            message += f": {speed(share * rate)}." if rate else "."
        yield Code.THROTTLED.finding(
            severity=severity,
            message=message,
            action="Check that machine's cooling and its power limit. `nvidia-smi -q -d "
            "PERFORMANCE` shows the reasons.",
        )


def find_slow_gpus(uses: Sequence[GpuUsage], lookup: DeviceLookup) -> list[SlowGpu]:
    """The GPUs that are slower than the others of their job and model.

    Those that the others wait for come first, and among like ones the slowest.

    One that runs in step with the others does as much work as they do, so its clock gives it away.
    One that does not run in step does less work.
    """
    groups: dict[tuple[object, ...], list[GpuUsage]] = defaultdict(list)
    for use in uses:
        if use.idle_s < use.seconds / 2 and not use.gpu.instance:
            groups[use.job, use.gpu.model].append(use)
    slow = []
    for peers in groups.values():
        clocks_hz = [_busy_mean(use, CLOCK) for use in peers]
        works = [
            ofu([use], lookup, busy=True) or mean_reading([use], TENSOR, busy=True) for use in peers
        ]
        usual_hz = median_high(clocks_hz)
        usual_work = median_high([work or 0 for work in works])
        can_compare_work = len(peers) >= _FEWEST_PEERS and usual_work > _BARELY_ACTIVE
        for use, clock_hz, work in zip(peers, clocks_hz, works, strict=True):
            less_work = 1 - work / usual_work if work is not None and usual_work else 0
            if 0 < clock_hz < _SLOW_CLOCK * usual_hz:
                share = 1 - clock_hz / usual_hz
                why = f"{clock_hz / 1e6:,.0f} MHz against their {usual_hz / 1e6:,.0f}"
            elif can_compare_work and work is not None and work / _LESS_WORK < usual_work:
                share = less_work
                why = f"tensor activity of {percent(work)} against their {percent(usual_work)}"
            else:
                continue
            is_waited_for = usual_work <= _BARELY_ACTIVE or less_work < share / 2
            slow.append(SlowGpu(use, share, why, None if is_waited_for else less_work / len(peers)))
    return sorted(slow, key=lambda gpu: (gpu.missing_work is not None, -gpu.share))


def straggler_findings(
    slow: Sequence[SlowGpu],
    *,
    mfu: float | None = None,
    busy_ofu: float | None = None,
    gpu_hours: float | None = None,
) -> Iterator[Finding]:
    """A warning for the worst GPU, with its cost in GPU-hours, or else in MFU or OFU."""
    if not slow:
        return
    worst, *others = slow
    if worst.missing_work is None:
        lost = worst.share
        cost = f"A job whose GPUs wait for each other loses up to {percent(lost)} of its time"
    else:
        lost = sum(each.missing_work or 0 for each in slow if each.use.job == worst.use.job)
        cost = f"The others do not wait, so the job loses {percent(lost)} of its work"
    figure = mfu or busy_ofu
    if gpu_hours:
        cost += f", or {gpu_hours * lost:,.1f} GPU-hours"
    elif figure and worst.share < 0.5 and lost < 1 - figure:
        cost += f", or {points(figure * lost / (1 - lost), 'MFU' if mfu else 'OFU')}"
    message = f"{worst.use.gpu.name} is slower than its peers, with {worst.why}. {cost}."
    if others:
        message += f" Slow too: {_gpu_names([other.use for other in others])}."
    action = f"Move the job off {'those GPUs' if others else 'that GPU'}, until the cause is fixed."
    yield Code.STRAGGLER.warning(message, action)
