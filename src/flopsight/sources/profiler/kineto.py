"""Reading a Kineto (torch.profiler) trace, in any format since 2021."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import percent, plural, si
from flopsight.sources.profiler.kineto_events import EVENT_TYPES, TableBuilder
from flopsight.sources.profiler.names import MODULE_PREFIX, RANK_IN_FILE_NAME, name_matches
from flopsight.sources.profiler.profile import Card
from flopsight.sources.profiler.stream import EventStream
from flopsight.sources.profiler.trace import LEAST_WORK_SHARE, EventTable, Tag, Trace

# Unreadable text that is longer than this is taken for a hole in the file.
_LEAST_HOLE_BYTES = 2000


class _DeviceProperties(Struct, rename="camel"):
    id: int | None = None
    name: str = ""
    num_sms: int | None = None
    compute_major: int = 0
    compute_minor: int = 0
    total_global_mem: int = 0


class _ProcessGroup(Struct):
    pg_desc: str = ""
    pg_size: int = 0


class _DistributedInfo(Struct):
    rank: int | None = None
    world_size: int | None = None
    pg_config: list[_ProcessGroup] = []


def _header_field(header: dict[str, Any], name: str, kind: Any, default: Any) -> Any:
    try:
        return msgspec.convert(header.get(name), kind, strict=False)
    except msgspec.ValidationError:
        return default


def read_traces(path: Path) -> Iterator[Trace]:
    """Read one process's trace, as one timeline for each device on which it ran kernels."""
    stream: EventStream[Any] = EventStream(path, EVENT_TYPES)
    builder = TableBuilder()
    try:
        for events in stream:
            builder.add(events)
    except (OverflowError, struct.error):
        raise InputError(f"{path} has an id of over 64 bits, so it is not a trace.") from None
    operators, runtime_calls, device, frames = builder.tables()
    if not (len(operators) or len(device)):
        cut_note = ", and its end is missing" if stream.cut else ""
        raise InputError(
            f"{path} has no PyTorch operator and no kernel{cut_note}. Give a trace in which "
            "torch.profiler was active for a step. For a JAX profile, give the .xplane.pb file."
        )
    findings = _damage_findings(stream, builder.dropped, path)
    unread_device: tuple[str, ...] = ()
    if len(operators) and (device.tag == Tag.COPY).all():
        unread_device = builder.unread_device_categories()
    if unread_device:
        # Copies alone would show a device that is all but idle.
        device = device[:0]
    job = _header_field(stream.header, "distributedInfo", _DistributedInfo, _DistributedInfo())
    rank = _rank_in_name(path) if job.rank is None else job.rank
    device_ids = list(builder.devices)
    lanes = _busy_lanes(device)
    if len(lanes) > 1 and (rank or (job.world_size or 1) > 1):
        # A rank of a larger job has one device of its own.
        findings.append(_several_devices(path, device_ids[lanes[0]]))
        lanes = lanes[:1]
    names = list(builder.names)
    is_module = name_matches(names, lambda name: name.startswith(MODULE_PREFIX))[frames.name]
    trace = Trace(
        source=str(path),
        operators=operators,
        runtime_calls=runtime_calls,
        device_events=device,
        marks=_step_marks(operators, names),
        modules=frames[is_module],
        frames=frames,
        names=names,
        args=builder.args(),
        rank=rank,
        world_size=job.world_size if len(lanes) <= 1 else len(lanes),
        card=_card(stream.header, None),
        group_sizes={group.pg_desc: group.pg_size for group in job.pg_config},
        unread_device=unread_device,
        cut=stream.cut,
        how_to_record_shapes="Profile whole steps with record_shapes=True",
        findings=tuple(findings),
    )
    if not lanes:
        yield trace
    by_id = sorted(lanes, key=lambda lane: str(device_ids[lane]).zfill(20))
    for place, lane in enumerate(by_id):
        own = device if len(device_ids) == 1 else device[device.lane == lane]
        card = _card(stream.header, device_ids[lane])
        yield replace(trace, device_events=own, rank=rank + place, card=card)


def _busy_lanes(device: EventTable) -> list[int]:
    """The devices with more than stray kernels, the busiest first, or else the busiest copier."""
    is_kernel = device.tag != Tag.COPY
    work = device[is_kernel] if is_kernel.any() else device
    time_ns = np.bincount(work.lane, work.duration + 1)
    busy_count = np.count_nonzero(time_ns > LEAST_WORK_SHARE * time_ns.max(initial=0))
    lanes: list[int] = np.argsort(-time_ns, kind="stable")[:busy_count].tolist()
    return lanes if is_kernel.any() else lanes[:1]


def _step_marks(operators: EventTable, names: list[str]) -> EventTable:
    is_step = name_matches(names, lambda name: name.lstrip().startswith("ProfilerStep#"))
    return operators[is_step[operators.name]].tagged(Tag.STEP)


def _rank_in_name(path: Path) -> int:
    match = RANK_IN_FILE_NAME.search(path.name)
    return int(match[1]) if match else 0


def _card(header: dict[str, Any], device_id: object) -> Card | None:
    """The header's GPU with this id, or else its first."""
    gpus = _header_field(header, "deviceProperties", list[_DeviceProperties], [])
    if not gpus:
        return None
    gpu = next((gpu for gpu in gpus if gpu.id == device_id), gpus[0])
    capability = gpu.compute_major, gpu.compute_minor
    return Card(gpu.name, gpu.num_sms, capability, gpu.total_global_mem, len(gpus))


def _several_devices(path: Path, number: object) -> Finding:
    return Code.SEVERAL_DEVICES.warning(
        message=f"{path.name} has kernels on several devices. The busiest, {number}, is reported.",
        action="Run one process for each device to see them all.",
    )


def _damage_findings(stream: EventStream[Any], dropped: int, path: Path) -> list[Finding]:
    lost = stream.lost + dropped
    notes = []
    if stream.cut:
        notes.append(
            f"it is cut off after {si(stream.size, 'B')} and {plural(stream.events, 'event')}, and "
            "all that followed is lost, so the report covers only what is left"
        )
    if stream.lost_size > _LEAST_HOLE_BYTES * max(1, stream.lost):
        lost = dropped
        share = percent(stream.lost_size / stream.size)
        notes.append(
            f"{si(stream.lost_size, 'B')} ({share}) could not be read, and the time of any kernels "
            "there shows as idle"
        )
    # The event that a cut went through is no further loss.
    if lost > int(stream.cut):
        share = percent(lost / (stream.events + stream.lost))
        notes.append(f"{plural(lost, 'event')} ({share}) could not be read, and their time is lost")
    if stream.mended:
        notes.append(f"{plural(stream.mended, 'event')} with bad characters could be repaired")
    if not notes:
        return []
    is_whole = not (stream.lost or dropped or stream.cut)
    if is_whole:
        notes.append("none is lost")
    return [
        Code.TRACE_DAMAGED.finding(
            severity="info" if is_whole else "warning",
            message=f"{path.name} is damaged: {'; '.join(notes)}.",
            action="If the job was killed or the copy broke off, export or copy the trace again.",
        )
    ]
