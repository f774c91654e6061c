"""The timeline of one device and its process, which every reader of profiles produces.

Times are nanoseconds from the start of the profile, and are never negative.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from flopsight.core.arrays import Ints
from flopsight.core.finding import Finding
from flopsight.sources.profiler.gpu_samples import GpuSamples
from flopsight.sources.profiler.operators.calls import OperatorCost
from flopsight.sources.profiler.profile import Card

# A process that does less than this share of its work on a device has only touched it.
LEAST_WORK_SHARE = 0.01


class Tag(IntEnum):
    """What is special about an event."""

    NONE = 0
    WITH_GRAD = 1  # An operator that ran with gradients enabled.
    BACKWARD = 2  # An operator that is a node of a backward pass, or the mark of such a pass.
    COPY = 3  # A device event that is a memcpy or a memset, and no kernel.
    GRAPH = 4  # A device event that is a whole graph, whose kernels were not recorded.
    STEP = 5  # The mark of a step.
    FORWARD = 6  # The mark of a forward pass.
    OPTIMIZER = 7  # The mark of an optimizer's step.


@dataclass(frozen=True)
class EventTable:
    """Events of one kind, with an array for each field. Only times need 64 bits.

    A device event shares its `correlation` with the runtime call that launched it. An operator
    has autograd's sequence number there, which a backward node shares with its forward operator.
    It is -1 where there is none.
    """

    start: Ints
    end: Ints
    name: Ints  # An index into `Trace.names`.
    lane: Ints  # A host thread, numbered from 0. A device event's is the reader's own affair.
    correlation: Ints
    args: Ints  # An index into `Trace.args`, whose first entry is empty.
    tag: Ints

    @classmethod
    def empty(cls) -> "EventTable":
        return cls(*(np.zeros(0, np.int64) for _ in fields(cls)))

    @classmethod
    def joined(cls, tables: Sequence["EventTable"]) -> "EventTable":
        names = [column.name for column in fields(cls)]
        return cls(*(np.concatenate([getattr(table, name) for table in tables]) for name in names))

    def tagged(self, tag: Tag) -> "EventTable":
        return replace(self, tag=np.full(len(self), tag, np.int8))

    @property
    def duration(self) -> Ints:
        return self.end - self.start

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: Any) -> "EventTable":
        return EventTable(*(getattr(self, column.name)[rows] for column in fields(self)))


class EventArgs(NamedTuple):
    """An event's arguments. The first three are JSON lists, since few events need them decoded.

    They hold each argument's shape, its C++ type and its scalar value. The next five are of a
    collective, whose `message_bytes` are the larger of its input and its output. On AMD, a launch
    names its `kernel`.
    """

    dims: bytes = b""
    types: bytes = b""
    values: bytes = b""
    collective: str = ""
    group: str = ""
    purpose: str = ""
    group_size: int = 0
    message_bytes: int = 0
    kernel: str = ""


class CompiledOperation(NamedTuple):
    """An operation of a compiled program. `kind` is its kernels' class, if the program shows it."""

    name: str
    kind: str
    cost: OperatorCost
    is_recompute: bool = False
    is_backward: bool = False


class CompiledCalls(NamedTuple):
    """What a compiler says of a device's events, where no operator on the host launches them.

    `operation` has each call's index into `operations`, and `call` has each event's call, or -1.
    """

    operations: list[CompiledOperation]
    operation: Ints
    call: Ints
    on_cpu: bool


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One device's kernels and copies, with what its process did on the host meanwhile.

    An operator, a frame or a module holds what its own thread launches inside it. A mark holds what
    any thread launches, since the backward pass runs on a thread of its own.
    """

    source: str
    device_events: EventTable
    runtime_calls: EventTable
    operators: EventTable  # With PyTorch's names, and with every range that the job named.
    marks: EventTable  # Steps and their phases, told apart by their tags.
    are_steps_guessed: bool = False  # The steps' marks are ranges that only look like steps.
    modules: EventTable = field(default_factory=EventTable.empty)
    frames: EventTable = field(default_factory=EventTable.empty)  # Python's calls.
    compiled: CompiledCalls | None = None  # Its device events are in order of start.
    names: list[str]
    args: list[EventArgs]
    rank: int = 0
    has_rank: bool = True  # If not, `rank` is only the device's place in its file.
    world_size: int | None = None
    card: Card | None = None
    gpu_samples: GpuSamples | None = None
    group_sizes: dict[str, int] = field(default_factory=dict)  # By each process group's purpose.
    unread_device: tuple[str, ...] = ()  # The categories of an accelerator that is not read.
    cut: bool = False  # The file has lost its end.
    how_to_record_shapes: str  # A sentence of advice for this profiler, with no full stop.
    findings: tuple[Finding, ...] = ()
