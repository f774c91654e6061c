"""An entry of the catalogue, and a device of this machine. Field names are JSON keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from flopsight.core.literals import PeakBasis


@dataclass(frozen=True, kw_only=True)
class Device:
    """What software sees as one device. Rates are dense, in FLOP/s, by dtype.

    A dtype in `unpublished` runs on the device, at a rate that no source gives. `unverified`
    names the facts that no source confirmed.

    A link's rate is of both directions together, and it joins `linked_devices`. The usual node has
    `node_devices`, and its network carries `network_bytes_per_s` in one direction.
    """

    id: str
    name: str
    aliases: tuple[str, ...] = ()
    driver_names: tuple[str, ...] = ()
    peak_flops_per_s: Mapping[str, float]
    burst_flops_per_s: Mapping[str, float] = field(default_factory=dict)
    sustained_flops_per_s: Mapping[str, float] = field(default_factory=dict)
    unpublished: tuple[str, ...] = ()
    sm_count: int | None = None
    boost_clock_hz: float | None = None
    rated_clock_hz: float | None = None
    memory_bytes: float | None = None
    bandwidth_bytes_per_s: float | None = None
    link_bytes_per_s: float | None = None
    node_devices: int | None = None
    linked_devices: int | None = None
    network_bytes_per_s: float | None = None
    power_w: float | None = None
    basis: PeakBasis = "datasheet"
    source: str
    note: str | None = None
    unverified: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class LocalDevice:
    """A device of this machine, with its catalogue id if it has one."""

    name: str
    sm_count: int | None = None
    id: str | None = None
