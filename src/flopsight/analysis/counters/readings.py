"""The means of some GPUs' counters, and their OFU.

OFU is the counters' estimate of the share of the peak in use: tensor activity × clock ÷ the clock
that the peak is rated at.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from flopsight.core import counters
from flopsight.core.counters import CLOCK, TENSOR, TENSOR_HZ, THROTTLED, GpuUsage, mean_reading
from flopsight.hardware.catalogue import find_printed_name
from flopsight.hardware.device import Device
from flopsight.reports.results.counters import CounterReadings


@dataclass(frozen=True, kw_only=True)
class DeviceLookup:
    """Finds the catalogue's device, and its rated clock, for a model name in the counters.

    `usual` is the device to assume if the name is missing or unknown. The clocks are the user's.
    """

    catalogue: tuple[Device, ...]
    usual: Device | None = None
    rated_clock_hz: float | None = None
    clock_hz: float | None = None
    _known: dict[str, Device | None] = field(default_factory=dict)

    def named(self, model: str) -> Device | None:
        if model not in self._known:
            self._known[model] = find_printed_name(model, self.catalogue) or self.usual
        return self._known[model]

    def device_id(self, model: str) -> str | None:
        device = self.named(model)
        return device.id if device else None

    def rated(self, model: str) -> float | None:
        if self.rated_clock_hz:
            return self.rated_clock_hz
        device = self.named(model)
        return (device.rated_clock_hz or device.boost_clock_hz) if device else None


def ofu(uses: Sequence[GpuUsage], lookup: DeviceLookup, *, busy: bool = False) -> float | None:
    """The mean OFU over time and cards. If `busy`, only over the samples in which a GPU worked."""
    total = total_s = 0.0
    for use in uses:
        sums = use.busy_sums if busy else use.sums
        tensor_cycles, seconds = sums.get(TENSOR_HZ, (0, 0))
        if not seconds and lookup.clock_hz and TENSOR in sums:
            active_s, seconds = sums[TENSOR]
            tensor_cycles = active_s * lookup.clock_hz
        if rated_hz := lookup.rated(use.gpu.model):
            total += tensor_cycles / rated_hz * use.gpu.share
            total_s += seconds * use.gpu.share
    return total / total_s if total_s else None


def summarize_counters(uses: Sequence[GpuUsage], lookup: DeviceLookup) -> CounterReadings:
    """The mean of each counter, over time and cards."""
    rated = {lookup.rated(use.gpu.model) for use in uses}
    reasons = {
        name: mean_reading(uses, THROTTLED + name, busy=True) for name in counters.REASON_BITS
    }
    seconds = sum(use.seconds * use.gpu.share for use in uses)
    return CounterReadings(
        gpu_util=mean_reading(uses, counters.UTIL),
        sm_active=mean_reading(uses, counters.SM),
        tensor_active=mean_reading(uses, TENSOR),
        dram_active=mean_reading(uses, counters.DRAM),
        sm_clock_hz=mean_reading(uses, CLOCK),
        held_clock_hz=mean_reading(uses, CLOCK, busy=True),
        rated_clock_hz=rated.pop() if len(rated) == 1 else None,
        power_w=mean_reading(uses, counters.POWER),
        ofu=ofu(uses, lookup),
        busy_ofu=ofu(uses, lookup, busy=True),
        idle_share=sum(use.idle_s * use.gpu.share for use in uses) / (seconds or 1),
        throttled={name: share for name, share in reasons.items() if share},
    )
