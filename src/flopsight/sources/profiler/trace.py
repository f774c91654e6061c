"""One process's profiler trace, as columns. Times are nanoseconds from its first event."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from flopsight.core.arrays import Ints
from flopsight.core.finding import Finding
from flopsight.sources.profiler.profile import Card

# An operator's `tag`: it ran with gradients enabled, or it is a node of a backward pass.
WITH_GRAD, BACKWARD = 1, 2
# A device event's `tag`.
KERNEL, COPY = 0, 1


@dataclass(frozen=True)
class Events:
    """`name` and `detail` index the trace's lists. `lane` is a host thread, or a device.

    `link` is the correlation that a device event shares with the call that launched it.
    """

    start: Ints
    end: Ints
    name: Ints
    lane: Ints
    link: Ints
    detail: Ints
    tag: Ints

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: Any) -> "Events":
        return Events(*(getattr(self, column.name)[rows] for column in fields(self)))


class Detail(NamedTuple):
    """An event's arguments. The first three are JSON, which is decoded for few of them."""

    dims: bytes = b""
    types: bytes = b""
    values: bytes = b""
    collective: str = ""
    group: str = ""
    purpose: str = ""
    group_size: int = 0


@dataclass(frozen=True, kw_only=True)
class Trace:
    """`calls` are those to the device's runtime. A trace that is `cut` has lost its end.

    `groups` has the size of each process group, by its description.
    """

    source: str
    operators: Events
    calls: Events
    device: Events
    names: list[str]
    details: list[Detail]
    rank: int = 0
    world_size: int | None = None
    card: Card | None = None
    groups: dict[str, int]
    cut: bool = False
    findings: tuple[Finding, ...] = ()
