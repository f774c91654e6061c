"""The means of some GPUs' counters, with OFU: tensor activity × clock ÷ the peak's rated clock."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from flopsight.core import counters
from flopsight.core.counters import CLOCK, TENSOR, TENSOR_HZ, THROTTLED, Use, mean
from flopsight.hardware.catalogue import printed
from flopsight.hardware.device import Device
from flopsight.reports.results.counters import Readings


@dataclass(frozen=True, kw_only=True)
class Parts:
    """`usual` is the part of a GPU that does not name its own. The clocks are the user's."""

    catalogue: tuple[Device, ...]
    usual: Device | None = None
    rated_clock_hz: float | None = None
    clock_hz: float | None = None
    _known: dict[str, Device | None] = field(default_factory=dict)

    def named(self, model: str) -> Device | None:
        if model not in self._known:
            self._known[model] = printed(model, self.catalogue) or self.usual
        return self._known[model]

    def rated(self, model: str) -> float | None:
        device = self.named(model)
        own = device.rated_clock_hz or device.boost_clock_hz if device else None
        return self.rated_clock_hz or own


def ofu(uses: Sequence[Use], parts: Parts, *, busy: bool = False) -> float | None:
    total = seconds = 0.0
    for use in uses:
        sums = use.busy_sums if busy else use.sums
        own, own_s = sums.get(TENSOR_HZ, (0, 0))
        if not own_s and parts.clock_hz and TENSOR in sums:
            own, own_s = sums[TENSOR][0] * parts.clock_hz, sums[TENSOR][1]
        if rated := parts.rated(use.gpu.model):
            total, seconds = total + own / rated * use.gpu.share, seconds + own_s * use.gpu.share
    return total / seconds if seconds else None


def readings(uses: Sequence[Use], parts: Parts) -> Readings:
    rated = {parts.rated(use.gpu.model) for use in uses}
    reasons = {name: mean(uses, THROTTLED + name, busy=True) for name in counters.REASON_BITS}
    seconds = sum(use.seconds * use.gpu.share for use in uses)
    return Readings(
        gpu_util=mean(uses, counters.UTIL),
        sm_active=mean(uses, counters.SM),
        tensor_active=mean(uses, TENSOR),
        dram_active=mean(uses, counters.DRAM),
        sm_clock_hz=mean(uses, CLOCK),
        held_clock_hz=mean(uses, CLOCK, busy=True),
        rated_clock_hz=rated.pop() if len(rated) == 1 else None,
        power_w=mean(uses, counters.POWER),
        ofu=ofu(uses, parts),
        busy_ofu=ofu(uses, parts, busy=True),
        idle_share=sum(use.idle_s * use.gpu.share for use in uses) / (seconds or 1),
        throttled={name: share for name, share in reasons.items() if share},
    )
