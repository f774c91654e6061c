"""What one job's counters show to be wrong. Only samples in which a GPU was busy are judged."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median_high
from typing import NamedTuple

from flopsight.analysis.counters.readings import Parts, ofu
from flopsight.core.counters import (
    CLOCK,
    DRAM,
    POWER,
    SM,
    STUCK,
    TENSOR,
    THROTTLED,
    UTIL,
    Use,
    mean,
)
from flopsight.core.finding import Finding, Severity
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import percent, points, speed

# The counters' mean error on real jobs is 6 points.
MISMATCH_FACTOR, MISMATCH_POINTS = 1.3, 0.05
_FULL_RECOMPUTE = 4 / 3
_ALWAYS_BUSY, _LITTLE_TENSOR = 0.9, 0.1
_OFTEN_STUCK = 0.25
_MANY_SMS, _TENSOR_OF_SM = 0.5, 0.25
_THROTTLED_SHARE = 0.1
# A busy GPU sits at its power cap by design. Only a clock well under the rated one is a fault.
_CAPPED, _HELD_DOWN, _AT_THE_CAP = 0.98, 0.9, 0.93
_SLOW_CLOCK, _LESS_WORK, _FEWEST_PEERS = 0.93, 0.75, 3
_MOST_NAMED = 4
_CAUSES = {
    "thermal": "heat",
    "power_brake": "the power supply's brake",
    "hardware_slowdown": "its hardware slowdown",
}


class Slow(NamedTuple):
    use: Use
    share: float
    why: str


def disagrees(figure: float, witness: float) -> bool:
    return figure > MISMATCH_FACTOR * witness and figure - witness >= MISMATCH_POINTS - 1e-9


def mismatch(what: str, figure: float, busy_ofu: float) -> Iterator[Finding]:
    if disagrees(figure, busy_ofu):
        yield Code.COUNTER_MISMATCH.warning(
            message=f"{what} is {percent(figure)}, and the counters give an OFU of "
            f"{percent(busy_ofu)} while the GPUs are busy. The tensor cores cannot have done that "
            "much, so the formula probably charges work that the model does not do, as for "
            "experts, latent projections or state-space layers. Or FP8 work is set against the "
            "16-bit peak.",
            action="Count the model with `flopsight flops`, and check that the counters are of "
            "this job's GPUs.",
        )


def uncounted(mfu: float, hfu: float | None, real: float, busy_ofu: float) -> Iterator[Finding]:
    """Counters see recompute and padding too, so a higher OFU is judged with room for both."""
    if disagrees(busy_ofu, max(hfu or 0, mfu * _FULL_RECOMPUTE) / real):
        yield Code.COUNTERS_HIGHER.info(
            message=f"The counters give an OFU of {percent(busy_ofu)} while the GPUs are busy, "
            f"which recompute cannot explain from an MFU of {percent(mfu)}. The GPUs do work that "
            "is not counted: padding, small matmuls that fill their tiles badly, or a second "
            "model.",
            action="Profile a few steps with `flopsight run --profile 3`.",
        )


def of_activity(uses: Sequence[Use]) -> Iterator[Finding]:
    util, sms, tensor, dram = (mean(uses, name, busy=True) for name in (UTIL, SM, TENSOR, DRAM))
    if tensor is None:
        return
    if util and util >= _ALWAYS_BUSY and tensor < _LITTLE_TENSOR:
        cause = "That figure counts any kernel, even one that waits for a collective on a few SMs."
        yield Code.BUSY_NOT_COMPUTING.warning(
            message=f"GPU utilisation is {percent(util)}, and the tensor cores work "
            f"{percent(tensor)} of the time. {cause}",
            action="Look for a hung or waiting collective, tiny kernels, or matmuls in fp32.",
        )
    elif (stuck := mean(uses, STUCK, busy=True) or 0) >= _OFTEN_STUCK:
        yield Code.BUSY_NOT_COMPUTING.warning(
            message=f"For {percent(stuck)} of their busy time, kernels always run and the tensor "
            "cores stand still, as when a job hangs.",
            action="Look for a hung or waiting collective, and set a timeout on it.",
        )
    if sms and sms >= _MANY_SMS and tensor < _TENSOR_OF_SM * sms:
        memory = f", with memory active {percent(dram)}" if dram else ""
        yield Code.MEMORY_BOUND.warning(
            message=f"The SMs are active {percent(sms)} of the time and the tensor cores "
            f"{percent(tensor)}{memory}. The kernels mostly move memory, as is normal for decode.",
            action="For training, fuse kernels with torch.compile, and use 16 bits and a larger "
            "micro-batch.",
        )


def _named(uses: Sequence[Use]) -> str:
    more = len(uses) - _MOST_NAMED
    return ", ".join(use.gpu.name for use in uses[:_MOST_NAMED]) + f" and {more:,} more" * (
        more > 0
    )


def _held_by(use: Use, parts: Parts) -> tuple[str, Severity] | None:
    def share(reason: str) -> float:
        return mean([use], THROTTLED + reason, busy=True) or 0

    if cause := next((c for why, c in _CAUSES.items() if share(why) > _THROTTLED_SHARE), None):
        return cause, "warning"
    clock, rated = mean([use], CLOCK, busy=True), parts.rated(use.gpu.model)
    worked = (mean([use], UTIL, busy=True) or mean([use], TENSOR, busy=True) or 0) > _LITTLE_TENSOR
    if not (clock and rated and worked):
        return None
    severity: Severity = "warning" if clock < _HELD_DOWN * rated else "info"
    if share("power_cap") > _THROTTLED_SHARE and clock < _CAPPED * rated:
        return "its power cap", severity
    device = parts.named(use.gpu.model)
    capped = device and (mean([use], POWER, busy=True) or 0) > _AT_THE_CAP * (device.power_w or 1e9)
    if severity == "warning" and (mean([use], UTIL, busy=True) or 1) > _MANY_SMS:
        return (
            "its power cap, to judge by its watts"
            if capped
            else "heat, a power limit or a set clock",
            severity,
        )
    return None


def throttling(uses: Sequence[Use], parts: Parts, peak: float | None = None) -> Iterator[Finding]:
    """`peak` is the job's, if its precision is known."""
    held: dict[tuple[str, Severity], list[Use]] = defaultdict(list)
    for use in uses:
        if cause := _held_by(use, parts):
            held[cause].append(use)
    for (why, severity), alike in held.items():
        model = alike[0].gpu.model
        clock, rated, device = mean(alike, CLOCK, busy=True), parts.rated(model), parts.named(model)
        ceiling = ""
        if clock and rated:
            share = min(1, clock / rated)
            rates = device.peak_flops_per_s if device else {}
            rate = peak or rates.get("bf16") or rates.get("fp16")
            ceiling = (
                f" At {clock / 1e6:,.0f} MHz of the rated {rated / 1e6:,.0f}, the ceiling is "
                f"{percent(share)} of the peak" + (f": {speed(share * rate)}." if rate else ".")
            )
        yield Code.THROTTLED.finding(
            severity=severity,
            message=f"{_named(alike)}: the clock is held down by {why}.{ceiling}",
            action="Check that machine's cooling and its power limit. `nvidia-smi -q -d "
            "PERFORMANCE` shows the reasons.",
        )


def slow_ones(uses: Sequence[Use], parts: Parts) -> list[Slow]:
    """In step with the others, a slow GPU does as much work as they do, so its clock gives it
    away. One that is not in step does less."""
    alike: dict[tuple[object, ...], list[Use]] = defaultdict(list)
    for use in uses:
        if use.idle_s < use.seconds / 2 and not use.gpu.instance:
            alike[use.job, use.gpu.model].append(use)
    found = []
    for peers in alike.values():
        clocks = [mean([use], CLOCK, busy=True) or 0 for use in peers]
        work = [ofu([use], parts, busy=True) or mean([use], TENSOR, busy=True) for use in peers]
        usual_clock, usual = median_high(clocks), median_high([each or 0 for each in work])
        for use, clock, own in zip(peers, clocks, work, strict=True):
            if 0 < clock < _SLOW_CLOCK * usual_clock:
                why = f"{clock / 1e6:,.0f} MHz against their {usual_clock / 1e6:,.0f}"
                found.append(Slow(use, 1 - clock / usual_clock, why))
            elif (
                own is not None
                and len(peers) >= _FEWEST_PEERS
                and _LITTLE_TENSOR < usual > own / _LESS_WORK
            ):
                why = f"tensor work of {percent(own)} against their {percent(usual)}"
                found.append(Slow(use, 1 - own / usual, why))
    return sorted(found, key=lambda each: -each.share)


def straggling(
    slow: Sequence[Slow], figure: float | None, hours: float | None
) -> Iterator[Finding]:
    """`figure` is the job's MFU or OFU, and `hours` its GPU-hours."""
    for worst in slow[:1]:
        cost = f"up to {percent(worst.share)} of its time"
        if hours:
            cost += f", or {hours * worst.share:,.1f} GPU-hours"
        elif figure and worst.share < min(0.5, 1 - figure):
            cost += f", or {points(figure * worst.share / (1 - worst.share))}"
        others = f" Slow too: {_named([each.use for each in slow[1:]])}." * (len(slow) > 1)
        yield Code.STRAGGLER.warning(
            message=f"{worst.use.gpu.name} is slower than its peers, with {worst.why}. A job whose "
            f"GPUs wait for each other loses {cost}.{others}",
            action="Check that GPU's cooling, power and links, or move the job off it.",
        )
