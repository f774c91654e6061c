"""The least that the link under a collective should carry. A trace does not show the topology."""

from typing import NamedTuple

from flopsight.hardware.device import Device
from flopsight.hardware.links import USUAL_DEVICES_PER_NODE, link_bytes_per_s
from flopsight.reports.results.breakdown import MessageTotals
from flopsight.sources.profiler.collective_names import TENSOR_PARALLEL
from flopsight.sources.profiler.profile import Profile

# The slowest that are usual.
_NETWORK_BYTES_PER_S = 12.5e9
_PCIE_BYTES_PER_S = 16e9


class Link(NamedTuple):
    """A link's rate in one direction."""

    bytes_per_s: float
    description: str


def cards_in_node(profile: Profile) -> int:
    """A launcher may show each process only its own card."""
    seen = profile.card.cards_in_node if profile.card else None
    return seen if seen and seen > 1 else USUAL_DEVICES_PER_NODE


def is_tensor_parallel(message: MessageTotals) -> bool:
    return bool(TENSOR_PARALLEL.fullmatch(message.group or ""))


def link_under(message: MessageTotals, profile: Profile, device: Device | None) -> Link:
    """On several nodes, any group but that of tensor parallelism may be spread over them."""
    ranks = message.group_size
    if not is_tensor_parallel(message):
        ranks = max(ranks, profile.world_size, profile.least_world_size or 0)
    if ranks > cards_in_node(profile):
        return Link(_NETWORK_BYTES_PER_S, "even a 100 Gb/s network")
    if bytes_per_s := link_bytes_per_s(device, message.group_size):
        return Link(bytes_per_s, "the fabric in one node")
    return Link(_PCIE_BYTES_PER_S, "even PCIe 3")
