"""The links between a node's devices, as the catalogue gives them."""

from flopsight.hardware.device import Device

USUAL_DEVICES_PER_NODE = 8
# The catalogue's link for these is an optional bridge between two cards.
_BRIDGED_WORDS = {"pcie", "nvl", "rtx", "a30", "a40"}
# These have one link to each of seven peers and no switch, so a smaller group can use only some.
_MESHED_PREFIXES = ("mi3", "gaudi")


def link_bytes_per_s(device: Device | None, group_size: int) -> float | None:
    """What a device's own links carry, in one direction, to a group in its node.

    None if it has only PCIe. Datasheets add up both directions.
    """
    if device is None or not device.link_bytes_per_s:
        return None
    if _BRIDGED_WORDS.intersection(device.id.split("-")):
        return None
    share = 1.0
    if device.id.startswith(_MESHED_PREFIXES):
        share = min(1.0, max(1, group_size - 1) / 7)
    return device.link_bytes_per_s / 2 * share
