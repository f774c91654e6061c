"""What `devices` returns. Field names are the JSON keys."""

from dataclasses import dataclass

from flopsight.hardware.device import Device, LocalDevice
from flopsight.reports.result import Result


@dataclass(frozen=True, kw_only=True)
class Devices(Result):
    """Entries of the device catalogue, and the `local` devices of this machine."""

    devices: tuple[Device, ...]
    local: tuple[LocalDevice, ...] = ()
