"""The rate that no kernel could pass, for a device that is held below its rated clock."""

from dataclasses import dataclass

from flopsight.analysis.counters.readings import Parts
from flopsight.core.errors import InputError
from flopsight.core.quantities import speed
from flopsight.hardware.catalogue import catalogue
from flopsight.hardware.device import Device
from flopsight.reports.report import Report
from flopsight.reports.results.breakdown import Ceiling


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What the user said of the device, and the devices that are known."""

    sustained_flops_per_s: float | None = None
    clock_hz: float | None = None
    rated_clock_hz: float | None = None
    devices: tuple[Device, ...] | None = None

    def parts(self, usual: str | None) -> Parts:
        return Parts(
            catalogue=self.devices or catalogue(),
            usual=self.device(usual),
            rated_clock_hz=self.rated_clock_hz,
            clock_hz=self.clock_hz,
        )

    def device(self, name: str | None) -> Device | None:
        known = (self.devices or catalogue()) if name and name != "cpu" else ()
        return next((device for device in known if device.id == name), None)


def ceiling(report: Report, limits: Limits, seen_clock_hz: float | None) -> Ceiling | None:
    """What the user gave or measured comes first, then the job's clock, then the catalogue."""
    peak = report.peak_flops_per_s
    if peak is None:
        return None
    if given := limits.sustained_flops_per_s:
        if given > peak:
            raise InputError(
                f"--sustained-tflops is over the peak of {speed(peak)}. Correct it, or --dtype."
            )
        return Ceiling(flops_per_s=given, basis="user")
    rated = limits.rated_clock_hz
    if not rated and (device := limits.device(report.device)):
        # Only the tensor cores are rated below the boost clock.
        rated = (report.dtype != "fp32" and device.rated_clock_hz) or device.boost_clock_hz
    held = report.sustained_peak_flops_per_s
    if held and report.sustained_peak_basis == "measured" and not limits.clock_hz:
        return Ceiling(flops_per_s=min(held, peak), basis="measured")
    clock = limits.clock_hz or seen_clock_hz
    if limits.clock_hz and not rated:
        raise InputError(
            "--clock-mhz needs the clock that the peak is rated at, and the catalogue has none "
            "for this device. Give --rated-clock-mhz."
        )
    if clock and rated:
        return Ceiling(
            flops_per_s=peak * min(1, clock / rated),
            basis="clock" if limits.clock_hz else "telemetry",
            clock_hz=clock,
            rated_clock_hz=rated,
        )
    return Ceiling(flops_per_s=held, basis="catalogue") if held and held < peak else None
