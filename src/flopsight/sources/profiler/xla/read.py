"""An XPlane file as one `Trace` for each of its devices."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from flopsight.core.arrays import Flags, Ints
from flopsight.core.errors import DamagedArchive, InputError
from flopsight.core.file_opening import open_bytes
from flopsight.sources.profiler.profile import Card
from flopsight.sources.profiler.trace import (
    LEAST_WORK_SHARE,
    CompiledCalls,
    CompiledOperation,
    EventArgs,
    EventTable,
    Tag,
    Trace,
)
from flopsight.sources.profiler.xla.event_columns import Events
from flopsight.sources.profiler.xla.events import HostEvents, device_events, host_events
from flopsight.sources.profiler.xla.planes import Plane, read_planes
from flopsight.sources.profiler.xla.programs import Programs
from flopsight.sources.profiler.xla.steps import step_marks, step_rows

# No protocol buffer is larger.
MAX_BYTES = 2**31
_LONGEST_NS = 2**50
_DEVICE = re.compile(r"/device:(GPU|TPU):(\d{1,6})( \(.*\))?")
_COPY_KERNEL = re.compile(r"Mem(cpy|set)|__amd_rocclr_")
_HOW_TO_RECORD = "Record it with jax.profiler.trace, which stores each program's HLO"


def read_traces(path: Path) -> Iterator[Trace]:
    try:
        with _without_garbage_collection():
            traces = _FileReader(_read_bytes(path), str(path)).traces()
    except DecodeError as error:
        cause = str(error).partition(" with type")[0].replace("Error parsing message", "")
        raise InputError(
            f"{path} is a damaged XPlane file: {cause or 'a part of it is not a valid message'}. "
            "Copy it again, as a binary file."
        ) from None
    if not traces:
        raise InputError(
            f"{path} has no device operations. Profile some steps, and wait for their results "
            "before the profiler stops."
        )
    # A device that a job has only touched is not one of its own.
    flops = list(map(_flops, traces))
    for trace, own_flops in zip(traces, flops, strict=True):
        if own_flops >= LEAST_WORK_SHARE * max(flops):
            yield trace


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Reading makes millions of objects and no cycles, and looking for those takes a third more."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _read_bytes(path: Path) -> bytearray:
    too_large = InputError(
        f"{path} is over 2 GiB, the most that an XPlane file can hold. Profile fewer steps."
    )
    if path.stat().st_size > MAX_BYTES:
        raise too_large
    data = bytearray()
    try:
        with open_bytes(path) as file:
            while piece := file.read(2**24):
                data += piece
                if len(data) > MAX_BYTES:
                    raise too_large
    except DamagedArchive as damage:
        raise damage.refusal() from None
    if not data:
        raise InputError(f"{path} is empty. Copy or record the profile again.")
    return data


def _flops(trace: Trace) -> float:
    calls = trace.compiled
    assert calls
    flops = np.array([each.cost.unmasked_flops for each in calls.operations], float)
    return float(flops[calls.operation].sum())


class _FileReader:
    def __init__(self, data: bytearray, source: str) -> None:
        self._source = source
        self._planes = read_planes(data)
        self._programs = Programs(self._planes)

    def traces(self) -> list[Trace]:
        empty = Plane(memoryview(b""))
        host = host_events(next((each for each in self._planes if each.name == "/host:CPU"), empty))
        devices: dict[int, tuple[Events, Card | None]] = {}
        for plane in self._planes:
            if match := _DEVICE.fullmatch(plane.name):
                events = device_events(plane)
                if len(events.start):
                    devices[int(match[2])] = events, _card(plane.stats)
        self._planes = []
        if not devices:
            operations = host.operations
            device = np.array([work.device for work in operations.works], int)[operations.work]
            devices = {
                number: (operations.rows(device == number), None) for number in set(device.tolist())
            }
        everything = [host.launches, *(events for events, _ in devices.values())]
        origin = min((int(each.start.min()) for each in everything if len(each.start)), default=0)
        if any(int(each.end.max(initial=origin)) - origin > _LONGEST_NS for each in everything):
            raise DecodeError("its events are weeks apart")
        return [self._trace(rank, *devices.pop(rank), host, origin) for rank in sorted(devices)]

    def _trace(
        self, rank: int, events: Events, card: Card | None, host: HostEvents, origin: int
    ) -> Trace:
        works = events.works
        is_container = np.array([self._programs.is_container(work) for work in works])
        rows = np.flatnonzero(~is_container[events.work])
        events = events.rows(rows[np.argsort(events.start[rows], kind="stable")])
        is_copy = np.array([bool(_COPY_KERNEL.match(work.name)) for work in works])[events.work]
        numbers: dict[tuple[str, str], int] = {}
        operations: list[CompiledOperation] = []
        for work in works:
            if work.operation and (work.program, work.operation) not in numbers:
                numbers[work.program, work.operation] = len(operations)
                operations.append(self._programs.describe(work))
        of_work = np.array([numbers.get((w.program, w.operation), -1) for w in works], np.int32)
        operation = np.where(is_copy, -1, of_work[events.work])
        call, is_first_kernel = _calls(events, operation)

        launches = host.launches.linked_to(events)
        names = [*(work.name for work in works), *(work.name for work in launches.works), "step"]
        kernels = _table(events, origin, 0)
        runtime_calls = _table(launches, origin, len(works))
        runs_once = self._programs.runs_once_a_step(events)[events.work]
        starts, end = step_rows(operation, runs_once, is_first_kernel, host.steps)
        return Trace(
            source=self._source,
            device_events=replace(
                kernels, tag=np.where(is_copy, Tag.COPY, Tag.NONE).astype(np.int8)
            ),
            runtime_calls=runtime_calls,
            operators=EventTable.empty(),
            marks=step_marks(kernels, runtime_calls, starts, end, name=len(names) - 1),
            names=names,
            args=[EventArgs()],
            rank=rank,
            has_rank=False,
            card=card,
            compiled=CompiledCalls(
                operations, operation[is_first_kernel], call, on_cpu=card is None
            ),
            how_to_record_shapes=_HOW_TO_RECORD,
        )


def _calls(events: Events, operation: Ints) -> tuple[Ints, Flags]:
    """Each event's call of an operation, and whether it is that call's first kernel.

    A call may launch several kernels in a row. It ends where its first kernel comes again.
    """
    rows = np.flatnonzero(operation >= 0)
    rows = rows[np.argsort(events.lane[rows], kind="stable")]
    work = events.work[rows]
    begins_run = np.diff(operation[rows], prepend=-1) != 0
    begins_run |= np.diff(events.lane[rows], prepend=-1) != 0
    begins_call = work == work[begins_run][np.cumsum(begins_run) - 1]
    is_first_kernel = np.zeros(len(operation), bool)
    is_first_kernel[rows[begins_call]] = True
    number_in_time = (np.cumsum(is_first_kernel) - 1).astype(np.int32)
    call = np.full(len(operation), -1, np.int32)
    call[rows] = number_in_time[rows[begins_call]][np.cumsum(begins_call) - 1]
    return call, is_first_kernel


def _table(events: Events, origin: int, first_name: int) -> EventTable:
    nothing = np.zeros(len(events.start), np.int8)
    name = events.work + first_name
    return EventTable(
        events.start - origin, events.end - origin, name, events.lane, events.link, nothing, nothing
    )


def _card(stats: dict[str, Any]) -> Card:
    def number(name: str) -> int:
        return stats[name] if isinstance(stats.get(name), int) else 0

    return Card(
        name=str(stats.get("gpu_device_name") or stats.get("device_type_string") or ""),
        sm_count=number("core_count") or None,
        capability=(number("compute_cap_major"), number("compute_cap_minor")),
        memory_bytes=number("memory_size"),
    )
