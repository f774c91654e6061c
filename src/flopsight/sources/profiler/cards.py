"""The catalogue entry for the card that a trace describes."""

from contextlib import suppress

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.hardware import peaks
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
_SAME_MEMORY = 0.05


def identify(card: Card, devices: tuple[Device, ...]) -> tuple[Device, list[Finding]]:
    """By its name, or else by its build, if all parts that are built so have the same peaks."""
    with suppress(InputError):
        return peaks.identify(LocalDevice(name=card.name, sm_count=card.sm_count), devices)
    gib = card.memory_bytes / 2**30
    like = [
        device
        for device in devices
        if device.id.startswith(_FAMILIES.get(card.capability, ()))
        and device.sm_count == card.sm_count
        and abs((device.memory_bytes or 0) / 1e9 - gib) < _SAME_MEMORY * gib
    ]
    name = f"'{card.name[:100]}'" if card.name else "with no name"
    build = f"{card.sm_count} SMs, {gib:.0f} GiB, capability {'.'.join(map(str, card.capability))}"
    ids = " or ".join(device.id for device in like)
    if not like or any(device.peak_flops_per_s != like[0].peak_flops_per_s for device in like):
        guess = f" It may be {ids}, whose peaks differ." if like else ""
        raise InputError(f"The device {name} ({build}) is not in the catalogue.{guess}")
    return like[0], [
        Code.DEVICE_INFERRED.info(
            message=f"The device {name} is known by its build alone ({build}), which is that of "
            f"{ids}{', with the same peaks' * (len(like) > 1)}.",
            action="If it is another part, give --device.",
        )
    ]
