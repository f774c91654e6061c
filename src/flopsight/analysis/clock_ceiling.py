"""The rate that no kernel could pass, for a device that runs below its rated clock."""

from dataclasses import dataclass

from flopsight.analysis.counters.readings import DeviceLookup
from flopsight.core.errors import InputError
from flopsight.core.quantities import speed
from flopsight.hardware.catalogue import catalogue
from flopsight.hardware.device import Device
from flopsight.reports.report import Report
from flopsight.reports.results.breakdown import Ceiling


@dataclass(frozen=True, kw_only=True)
class DeviceLimits:
    """What the user said of the device, and the devices that are known."""

    sustained_flops_per_s: float | None = None
    clock_hz: float | None = None
    rated_clock_hz: float | None = None
    devices: tuple[Device, ...] | None = None

    def device_lookup(self, usual: str | None) -> DeviceLookup:
        """A lookup in which a GPU of no known model is the device called `usual`."""
        return DeviceLookup(
            catalogue=self.devices or catalogue(),
            usual=self.device(usual),
            rated_clock_hz=self.rated_clock_hz,
            clock_hz=self.clock_hz,
        )

    def device(self, name: str | None) -> Device | None:
        if not name or name == "cpu":
            return None
        return next((device for device in self.devices or catalogue() if device.id == name), None)


def find_ceiling(
    report: Report, limits: DeviceLimits, seen_clock_hz: float | None
) -> Ceiling | None:
    """The ceiling by what the user gave or measured, else by the job's clock or the catalogue."""
    peak = report.peak_flops_per_s
    if peak is None:
        return None
    if given := limits.sustained_flops_per_s:
        if given > peak:
            raise InputError(
                f"--sustained-tflops is over the peak of {speed(peak)}. Correct that option or "
                "--dtype."
            )
        return Ceiling(flops_per_s=given, basis="user")
    rated_hz = limits.rated_clock_hz
    if not rated_hz and (device := limits.device(report.device)):
        # Only the tensor cores are rated below the boost clock.
        tensor_core_hz = None if report.dtype == "fp32" else device.rated_clock_hz
        rated_hz = tensor_core_hz or device.boost_clock_hz
    sustained = report.sustained_peak_flops_per_s
    if sustained and report.sustained_peak_basis == "measured" and not limits.clock_hz:
        return Ceiling(flops_per_s=min(sustained, peak), basis="measured")
    clock_hz = limits.clock_hz or seen_clock_hz
    if limits.clock_hz and not rated_hz:
        raise InputError(
            "--clock-mhz needs the clock that the peak is rated at, and the catalogue has none "
            "for this device. Give --rated-clock-mhz."
        )
    if clock_hz and rated_hz:
        return Ceiling(
            flops_per_s=peak * min(1, clock_hz / rated_hz),
            basis="clock" if limits.clock_hz else "telemetry",
            clock_hz=clock_hz,
            rated_clock_hz=rated_hz,
        )
    if sustained and sustained < peak:
        return Ceiling(flops_per_s=sustained, basis="catalogue")
    return None
