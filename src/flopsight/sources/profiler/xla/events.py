"""The events of an XPlane file that matter: each device's work, and the host's launches."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flopsight.sources.profiler.intervals import take
from flopsight.sources.profiler.xla.event_columns import EventColumns, Events
from flopsight.sources.profiler.xla.messages import parse
from flopsight.sources.profiler.xla.planes import Plane

# The lines that hold work. The others repeat it, or span several operations.
_WORK_LINE = re.compile(r"XLA Ops$|Stream #")
# The stats by which events of one name differ.
_OPERATION_STATS = ("hlo_op", "program_id", "hlo_module", "device_ordinal")
# On a CPU, an operation that a pool of threads finishes has another event for its end.
_END_PREFIX = b"end: "
# What an event of the host is.
_OTHER, _LAUNCH, _OPERATION, _END, _STEP = range(5)


class HostEvents(NamedTuple):
    """`steps` is how many of them the job marked. A CPU's `operations` run on the host."""

    launches: Events
    operations: Events
    steps: int


def device_events(plane: Plane) -> Events:
    """Each links to its launch, if it has one."""
    # A TPU's events have all that is needed in their metadata.
    is_tpu = "hlo_category" in plane.stat_names.values() and "TPU" in plane.name
    columns = (
        EventColumns(plane, "")
        if is_tpu
        else EventColumns(plane, "correlation_id", _OPERATION_STATS)
    )
    lines = [line for line in plane.lines() if _WORK_LINE.match(line.name)]
    # Old profiles of GPUs have a line of operations too, which is made from the streams.
    streams = [line for line in lines if line.name != "XLA Ops"]
    for lane, line in enumerate(streams or lines):
        for piece in line.pieces():
            columns.add_piece(piece, parse("Line", piece).events, line, lane)
    return columns.finish()


def host_events(plane: Plane) -> HostEvents:
    launches, operations = (
        EventColumns(plane, "correlation_id"),
        EventColumns(plane, "_p", _OPERATION_STATS),
    )
    ends = EventColumns(plane, "_c")
    steps = Counter[int]()
    roles: dict[int, int] = {}
    for lane, line in enumerate(plane.lines()):
        for piece in line.pieces():
            events = parse("Line", piece).events
            ids = _metadata_ids(piece, events)
            for metadata_id in set(ids) - roles.keys():
                roles[metadata_id] = _role(plane, events[ids.index(metadata_id)])
            role_of_row = np.array(list(map(roles.__getitem__, ids)), np.int8)
            steps.update(ids[row] for row in np.flatnonzero(role_of_row == _STEP))
            for role, columns in ((_LAUNCH, launches), (_OPERATION, operations), (_END, ends)):
                rows = np.flatnonzero(role_of_row == role).tolist()
                if len(rows) == len(events):
                    columns.add_piece(piece, events, line, lane)
                elif rows:
                    columns.add(map(events.__getitem__, rows), line, lane)
    finished = _with_ends(operations.finish(), ends.finish().by_link())
    return HostEvents(launches.finish().by_link(), finished, max(steps.values(), default=0))


def _metadata_ids(piece: memoryview, events: Sequence[Any]) -> list[int]:
    """An id of 0 is not written, and is then missing from the column."""
    ids: list[int] = parse("LineOfColumns", piece).events.metadata_id[:]
    return ids if len(ids) == len(events) else [event.metadata_id for event in events]


def _role(plane: Plane, event: Any) -> int:
    """What the events of a name are, by the first of them."""
    metadata = plane.metadata.get(event.metadata_id)
    if metadata is None:
        return _OTHER
    stats = plane.read_stats((*metadata.stats, *event.stats))
    if "correlation_id" in stats:
        return _LAUNCH
    if "hlo_op" in stats and "device_ordinal" in stats:
        return _OPERATION
    if metadata.name.startswith(_END_PREFIX):
        return _END
    return _STEP if "step_num" in stats else _OTHER


def _with_ends(operations: Events, ends: Events) -> Events:
    end = np.maximum(operations.end, take(ends.end, ends.row_of(operations.link), 0))
    return operations._replace(end=end, link=np.full(len(end), -1))
