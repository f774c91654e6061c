"""The catalogue entry for the card that a trace describes."""

from contextlib import suppress

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.hardware import catalogue, peaks
from flopsight.hardware.device import Device, LocalDevice
from flopsight.sources.profiler.profile import Card

# The starts of the ids that have each compute capability. AMD's gfx90a reads as 9.0.
_FAMILIES = {
    (7, 0): ("v100",),
    (7, 5): ("t4",),
    (8, 0): ("a100", "a800", "a30"),
    (9, 0): ("h100", "h800", "h20", "gh200", "mi210", "mi250"),
    (9, 4): ("mi300", "mi325"),
    (9, 5): ("mi35",),
    (10, 0): ("b200", "gb200"),
}
_MEMORY_TOLERANCE = 0.05


def identify(card: Card, devices: tuple[Device, ...]) -> tuple[Device, list[Finding]]:
    """Find a card by its name, or else by its SM count, memory and compute capability.

    The second way needs all the devices that match to have the same peaks.
    """
    with suppress(InputError):
        return peaks.identify(LocalDevice(name=card.name, sm_count=card.sm_count), devices)
    gib = card.memory_bytes / 2**30
    matches = [
        device
        for device in devices
        if device.id.startswith(_FAMILIES.get(card.capability, ()))
        and device.sm_count == card.sm_count
        and abs((device.memory_bytes or 0) / 1e9 - gib) < _MEMORY_TOLERANCE * gib
    ]
    name = f"'{card.name[:100]}'" if card.name else "with no name"
    capability = ".".join(map(str, card.capability))
    build = f"{card.sm_count or '?'} SMs, {gib:.0f} GiB, capability {capability}"
    ids = " or ".join(device.id for device in matches)
    if not catalogue.have_same_peaks(matches):
        guess = f" It may be {ids}, whose peaks differ." if matches else ""
        raise InputError(f"The device {name} ({build}) is not in the catalogue.{guess}")
    same_peaks = ", with the same peaks" if len(matches) > 1 else ""
    return matches[0], [
        Code.DEVICE_INFERRED.info(
            message=f"The device {name} was identified only by its specifications ({build}), which "
            f"match {ids}{same_peaks}.",
            action="If it is a different device, give --device.",
        )
    ]
