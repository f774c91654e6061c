"""The sizes of collectives, from the payloads of NCCL's NVTX ranges.

The fields are those of NCCL's src/include/nvtx_payload_schemas.h. A call gives its communicator and
its bytes, and only the call that creates a communicator gives the number of its ranks. An export
has them as JSON with `--include-json true`, and as C structs with `--include-blobs true`.
"""

import re
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from flopsight.sources.profiler.host import LAUNCH
from flopsight.sources.profiler.intervals import take
from flopsight.sources.profiler.names import name_matches
from flopsight.sources.profiler.nsys import database
from flopsight.sources.profiler.nsys.database import Export, decode
from flopsight.sources.profiler.nsys.event_store import THREAD_BITS, Numbering
from flopsight.sources.profiler.nsys.nvtx_ranges import CLOSED_RANGES, range_text
from flopsight.sources.profiler.trace import EventArgs, EventTable

_COMMUNICATOR, _RANKS, _BYTES = "NCCL communicator ID", "No. of ranks", "Message size [bytes]"
_FIELD_BYTES = {_COMMUNICATOR: 8, _RANKS: 4, _BYTES: 8}
# A blob begins with its domain, its schema, the payload's size and the payload's offset.
_BLOB_HEADER = struct.Struct("<4Q")
# For these, NCCL records the bytes of one rank's part.
_SIZED_BY_PART = ("allgather", "reducescatter", "alltoall", "gather", "scatter")
_POINT_TO_POINT = {"send", "recv"}
_MOST_BYTES = 2**48
_MOST_RANKS = 2**20


class _Payload(msgspec.Struct):
    communicator: int = msgspec.field(default=0, name=_COMMUNICATOR)
    ranks: int = msgspec.field(default=0, name=_RANKS)
    size: int = msgspec.field(default=0, name=_BYTES)


class NcclCall(NamedTuple):
    """A call such as ncclAllReduce, whose `collective` is "allreduce". `group_size` may be 0."""

    thread: int
    start: int
    collective: str
    communicator: int
    size: int
    group_size: int = 0


def read_calls(export: Export) -> dict[int, list[NcclCall]]:
    """Each process's calls that have a size."""
    group_sizes: dict[int, int] = {}
    calls = []
    for thread, start, name, payload in _payloads(export):
        if payload.communicator and 0 < payload.ranks < _MOST_RANKS:
            group_sizes[payload.communicator] = payload.ranks
        if 0 < payload.size < _MOST_BYTES:
            collective = name.removeprefix("nccl").lower()
            calls.append(NcclCall(thread, start, collective, payload.communicator, payload.size))
    by_process = defaultdict(list)
    for call in calls:
        sized = call._replace(group_size=group_sizes.get(call.communicator, 0))
        by_process[call.thread >> THREAD_BITS].append(sized)
    return by_process


def _payloads(export: Export) -> Iterator[tuple[int, int, str, _Payload]]:
    """The thread, start, name and payload of NCCL's ranges. A damaged payload is passed over."""
    if not export.has(database.RANGES, "globalTid"):
        return
    text, join = range_text(export)
    as_json, as_blob = (export.optional(database.RANGES, c) for c in ("jsonText", "binaryData"))
    offsets = _field_offsets(export)
    rows = export.rows(
        f"SELECT globalTid, start, {text}, {as_json}, {as_blob} FROM {database.RANGES} {join} "
        f"WHERE coalesce({as_json}, {as_blob}) IS NOT NULL AND {CLOSED_RANGES} "
        f"AND {text} GLOB 'nccl*' AND typeof(globalTid) = 'integer' AND typeof(start) = 'integer'"
    )
    for thread, start, name, json_text, blob in rows:
        try:
            if json_text:
                payload = msgspec.json.decode(json_text, type=_Payload)
            else:
                payload = _decode_blob(blob, offsets)
        except (msgspec.DecodeError, struct.error, TypeError, UnicodeError, RecursionError):
            continue
        yield thread, start, decode(name), payload


def _field_offsets(export: Export) -> dict[tuple[int, int], dict[str, int]]:
    """Where each field is in a payload, by the payload's domain and schema."""
    offsets: dict[tuple[int, int], dict[str, int]] = defaultdict(dict)
    if export.has(database.PAYLOAD_FIELDS, "domainId", "schemaId", "name", "offset"):
        query = f'SELECT domainId, schemaId, name, "offset" FROM {database.PAYLOAD_FIELDS}'
        for domain, schema, name, offset in export.rows(query):
            if decode(name) in _FIELD_BYTES:
                offsets[domain, schema][decode(name)] = offset or 0
    return offsets


def _decode_blob(blob: bytes, offsets: dict[tuple[int, int], dict[str, int]]) -> _Payload:
    domain, schema, size, _ = _BLOB_HEADER.unpack_from(blob)
    payload = blob[_BLOB_HEADER.size :][:size]
    values = {
        name: int.from_bytes(payload[offset : offset + _FIELD_BYTES[name]], "little")
        for name, offset in offsets[domain, schema].items()
    }
    return msgspec.convert(values, _Payload)


class CollectiveLaunches:
    """What one process's launches carry for NCCL, by their correlation ids.

    NCCL launches a kernel within the call, or for a group of calls within ncclGroupEnd. Either way
    it is the thread's next launch.
    """

    def __init__(
        self,
        nccl_calls: list[NcclCall],
        runtime_calls: EventTable,
        names: list[str],
        threads: Numbering[int],
        origin_ns: int,
    ) -> None:
        self._names = names
        self._calls_of_launch: dict[int, list[NcclCall]] = defaultdict(list)
        by_thread = defaultdict(list)
        for call in nccl_calls:
            by_thread[call.thread].append(call)
        for thread, calls in by_thread.items():
            is_launch = name_matches(names, re.compile(LAUNCH).match)[runtime_calls.name]
            rows = np.flatnonzero(is_launch & (runtime_calls.lane == threads.number(thread)))
            rows = rows[np.argsort(runtime_calls.start[rows], kind="stable")]
            starts = np.array([call.start for call in calls]) - origin_ns
            following = np.searchsorted(runtime_calls.start[rows], starts)
            correlations = take(runtime_calls.correlation[rows], following)
            for call, correlation in zip(calls, correlations.tolist(), strict=True):
                if correlation >= 0:
                    self._calls_of_launch[correlation].append(call)

    def describe(self, events: EventTable, args: Numbering[EventArgs]) -> EventTable:
        """A device's events, in which NCCL's kernels have their arguments."""
        if not self._calls_of_launch:
            return events
        is_nccl = name_matches(self._names, lambda name: name.startswith("nccl"))[events.name]
        rows = np.flatnonzero(is_nccl)
        # The kernels of a graph share one launch, and their calls were made when it was captured.
        ids, first, counts = np.unique(
            events.correlation[rows], return_index=True, return_counts=True
        )
        numbers = np.zeros(len(events), np.int32)
        numbers[rows[first[counts == 1]]] = [
            args.number(_arguments(self._calls_of_launch.get(launch, [])))
            for launch in ids[counts == 1].tolist()
        ]
        return replace(events, args=numbers)


def _arguments(calls: list[NcclCall]) -> EventArgs:
    """The arguments of a kernel that does these calls. A mixed group's are left unknown."""
    sizes = Counter[str]()
    for call in calls:
        sizes[call.collective] += call.size
    is_one_kind = len(sizes) == 1 or sizes.keys() == _POINT_TO_POINT
    if not is_one_kind or len({call.communicator for call in calls}) > 1:
        return EventArgs()
    first = calls[0]
    parts = first.group_size if first.collective in _SIZED_BY_PART else 1
    return EventArgs(
        collective=first.collective if len(sizes) == 1 else "sendrecv",
        group=f"{first.communicator:x}" if first.communicator else "",
        group_size=first.group_size,
        message_bytes=max(sizes.values()) * parts,
    )
