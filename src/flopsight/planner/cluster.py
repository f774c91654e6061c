"""The time of a collective, by its message's size and by where its ranks lie.

A ring over n ranks moves (n − 1)/n of the whole tensor for an all-gather or a reduce-scatter, and
twice that for an all-reduce (NVIDIA/nccl-tests, doc/PERFORMANCE.md).
"""

from typing import NamedTuple

from flopsight.core.layout import JobSetup
from flopsight.hardware.device import Device
from flopsight.hardware.links import USUAL_DEVICES_PER_NODE, link_bytes_per_s
from flopsight.planner.constants import Constants

# The least that a collective takes (ai-dynamo/aiconfigurator@095f58a51, its NCCL tables).
LAUNCH_S = 7e-6
# Cards with no links of their own share PCIe 4, whose 31 GB/s carry each byte up and down again.
_PCIE_BYTES_PER_S = 31e9 / 2
# Where the catalogue has no network: 200 Gb/s for each device with links, or 100 Gb/s for a node.
_NIC_BYTES_PER_S = 25e9
_PLAIN_NETWORK_BYTES_PER_S = 12.5e9
# The chips of a TPU slice are all joined by their own links.
_LINKED_TPU_CHIPS = 8192


class Cluster(NamedTuple):
    """Nodes of devices. Links join `linked_devices`, and the network joins the rest.

    The network's rate is one node's, in one direction.
    """

    device: Device
    devices_per_node: int
    linked_devices: int
    network_bytes_per_s: float

    def rated_link_bytes_per_s(self, group_size: int) -> float:
        return link_bytes_per_s(self.device, group_size) or _PCIE_BYTES_PER_S


class Group(NamedTuple):
    """The ranks of one collective, and the bus bandwidth and the latency of a ring over them.

    `linked_size` of them share links, and each has `nic_bytes_per_s` to reach the others.
    """

    size: int
    linked_size: int
    latency_s: float
    link_bytes_per_s: float
    nic_bytes_per_s: float

    @property
    def crosses_nodes(self) -> bool:
        return self.linked_size < self.size

    def gather_s(self, whole_bytes: float) -> float:
        """An all-gather or a reduce-scatter. A ring uses the NICs of all its ranks in a node."""
        if self.size == 1:
            return 0.0
        bytes_per_s = self.link_bytes_per_s
        if self.linked_size < self.size:
            bytes_per_s = min(bytes_per_s, self.linked_size * self.nic_bytes_per_s)
        return self.latency_s + whole_bytes * (self.size - 1) / self.size / bytes_per_s

    def all_to_all_s(self, own_bytes: float, copies: int) -> float:
        """Each rank sends an equal part of its bytes to every other.

        The bytes are several `copies` of each token. As in DeepEP, the copies that are bound for
        one node cross the network once, and its links pass them on.
        """
        if self.size == 1:
            return 0.0
        near_s = own_bytes * (1 - 1 / self.linked_size) / self.link_bytes_per_s
        nodes = self.size / self.linked_size
        far_nodes = (nodes - 1) * (1 - (1 - 1 / nodes) ** copies)
        far_s = own_bytes / copies * far_nodes / self.nic_bytes_per_s
        return self.latency_s + max(near_s, far_s)

    def send_s(self, own_bytes: float) -> float:
        """Each rank sends to the next, and the slowest of them sets the pace."""
        if self.size == 1:
            return 0.0
        bytes_per_s = self.nic_bytes_per_s if self.crosses_nodes else self.link_bytes_per_s
        return LAUNCH_S + own_bytes / bytes_per_s


def describe_cluster(device: Device, setup: JobSetup) -> Cluster:
    """The catalogue's node for the device, with whatever `setup` says in its place."""
    usual_per_node = device.node_devices or USUAL_DEVICES_PER_NODE
    per_node = setup.devices_per_node or usual_per_node
    linked = per_node
    if device.id.startswith("tpu"):
        linked = _LINKED_TPU_CHIPS
    if (device.linked_devices or 0) > usual_per_node:
        linked = max(per_node, device.linked_devices or 0)

    if device.network_bytes_per_s:
        usual_network = device.network_bytes_per_s * per_node / usual_per_node
    elif link_bytes_per_s(device, per_node):
        usual_network = _NIC_BYTES_PER_S * per_node
    else:
        usual_network = _PLAIN_NETWORK_BYTES_PER_S
    return Cluster(
        device=device,
        devices_per_node=per_node,
        linked_devices=linked,
        network_bytes_per_s=setup.network_bytes_per_s or usual_network,
    )


def place_group(cluster: Cluster, constants: Constants, size: int, stride: int) -> Group:
    """A group whose ranks are `stride` apart. Ranks go in Megatron's order: TP, CP, DP and PP."""
    linked_size = min(size, max(1, cluster.linked_devices // stride))
    # A rank with no other of the group in its node is held back by the network alone.
    link_ranks = linked_size if linked_size > 1 else cluster.linked_devices
    link = constants.link_share * cluster.rated_link_bytes_per_s(link_ranks)
    network = constants.network_share * cluster.network_bytes_per_s
    hop_s = constants.network_hop_s if linked_size < size else constants.link_hop_s
    latency_s = LAUNCH_S + (size - 1) * hop_s
    return Group(size, linked_size, latency_s, link, network / cluster.devices_per_node)
