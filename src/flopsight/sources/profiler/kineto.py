"""A Kineto trace, from the 2021 format to today's, as columns."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct, field

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import percent, plural, si
from flopsight.sources.profiler.profile import Card
from flopsight.sources.profiler.stream import Stream
from flopsight.sources.profiler.trace import (
    BACKWARD,
    COPY,
    KERNEL,
    WITH_GRAD,
    Detail,
    Events,
    Trace,
)

_OPERATORS, _CALLS, _DEVICE = range(3)
_CATEGORIES = {
    **dict.fromkeys(("cpu_op", "user_annotation", "operator"), (_OPERATORS, 0)),
    **dict.fromkeys(("runtime", "cuda_runtime", "cuda_driver", "xpu_runtime"), (_CALLS, 0)),
    "kernel": (_DEVICE, KERNEL),
    **dict.fromkeys(("memcpy", "memset", "gpu_memcpy", "gpu_memset"), (_DEVICE, COPY)),
}
# Only these operators' scalar arguments matter, and those of others differ in every call.
_WITH_VALUES = re.compile("conv|att(entio)?n")
_LONGEST_US = 86_400e6
_RANK_IN_NAME = re.compile(r"rank[-_]?(\d{1,7})", re.IGNORECASE)


class _Args(Struct, gc=False):
    correlation: int = -1
    dims: Raw = field(default=Raw(), name="Input Dims")
    old_dims: Raw = field(default=Raw(), name="Input dims")
    types: Raw = field(default=Raw(), name="Input type")
    values: Raw = field(default=Raw(), name="Concrete Inputs")
    sequence: int = field(default=-1, name="Sequence number")
    forward_thread: int = field(default=0, name="Fwd thread id")
    collective: str = field(default="", name="Collective name")
    group: str | int = field(default="", name="Process Group Name")
    purpose: str = field(default="", name="Process Group Description")
    group_size: int = field(default=0, name="Group size")


_NO_ARGS = _Args()


class _Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: _Args | None = None


def _numbered() -> dict[Any, int]:
    return defaultdict(count().__next__)


def _column(values: Iterable[Any], kind: type = np.int32) -> Any:
    return np.fromiter(values, kind)


class _Builder:
    def __init__(self) -> None:
        self.names, self.details, self.threads, self.devices = (_numbered() for _ in range(4))
        self.details[()]
        self.blocks: list[list[list[Any]]] = [[], [], []]
        self._valued: dict[str, bool] = {}

    def add(self, events: list[_Event]) -> None:
        by_category: dict[str, list[_Event]] = defaultdict(list)
        for event in events:
            if event.ph == "X":
                by_category[event.cat].append(event)
        for category, found in by_category.items():
            if place := _CATEGORIES.get(category.lower()):
                self.blocks[place[0]].append(self._columns(found, *place))

    def _columns(self, events: list[_Event], table: int, tag: int) -> list[Any]:
        args = [event.args or _NO_ARGS for event in events]
        names = list(map(attrgetter("name"), events))
        on_device = table == _DEVICE
        lanes = map(attrgetter("pid") if on_device else attrgetter("pid", "tid"), events)
        links = details = np.zeros(len(events), np.int32)
        tags = np.full(len(events), tag, np.int8)
        if table == _OPERATORS:
            details = _column(map(self._detail, args, names))
            tags[_column(map(attrgetter("sequence"), args), np.int64) >= 0] = WITH_GRAD
            tags[_column(map(attrgetter("forward_thread"), args), bool)] = BACKWARD
        else:
            links = _column(map(attrgetter("correlation"), args), np.int64)
        if on_device:
            details = _column(self._detail(each, "") if each.collective else 0 for each in args)
        return [
            _column(map(attrgetter("ts"), events), float),
            _column(map(attrgetter("dur"), events), float),
            _column(map(self.names.__getitem__, names)),
            _column(map((self.devices if on_device else self.threads).__getitem__, lanes)),
            links,
            details,
            tags,
        ]

    def _detail(self, args: _Args, name: str) -> int:
        if args.collective:
            about = args.collective, str(args.group), args.purpose, args.group_size
            return self.details[(b"", b"", b"", *about)]
        if (valued := self._valued.get(name)) is None:
            valued = self._valued[name] = bool(_WITH_VALUES.search(name))
        dims = bytes(args.dims) or bytes(args.old_dims)
        return self.details[dims, bytes(args.types), bytes(args.values) if valued else b""]

    def tables(self) -> tuple[list[Events], int]:
        """With the number of events whose times are impossible."""
        starts = [block[0][::64] for table in self.blocks for block in table]
        origin = np.floor(np.nanmedian(np.concatenate(starts))) if starts else 0
        tables, dropped = [], 0
        for blocks in self.blocks:
            parts = [list(part) for part in zip(*blocks, strict=True)] or [[np.zeros(0, int)]] * 7
            blocks.clear()
            ts, dur, *rest = (np.concatenate(parts.pop(0)) for _ in range(7))
            sane = (abs(ts - origin) < _LONGEST_US) & (dur >= 0) & (dur < _LONGEST_US)
            if not sane.all():
                dropped += int((~sane).sum())
                ts, dur, *rest = (column[sane] for column in (ts, dur, *rest))
            start = np.rint((ts - origin) * 1000).astype(np.int64)
            tables.append(Events(start, start + np.rint(dur * 1000).astype(np.int64), *rest))
        first = min((table.start.min() for table in tables if len(table)), default=0)
        for table in tables:
            for times in (table.start, table.end):
                times -= first
        return tables, dropped


class _Properties(Struct, rename="camel"):
    id: int | None = None
    name: str = ""
    num_sms: int | None = None
    compute_major: int = 0
    compute_minor: int = 0
    total_global_mem: int = 0


class _Group(Struct):
    pg_desc: str = ""
    pg_size: int = 0


class _Distributed(Struct):
    rank: int | None = None
    world_size: int | None = None
    pg_config: list[_Group] = []


def _field(header: dict[str, Any], name: str, kind: Any, empty: Any) -> Any:
    try:
        return msgspec.convert(header.get(name), kind, strict=False)
    except msgspec.ValidationError:
        return empty


def read_trace(path: Path) -> Trace:
    stream, builder = Stream(path, _Event), _Builder()
    try:
        for events in stream:
            builder.add(events)
    except OverflowError:
        raise InputError(f"{path} has an id of over 64 bits, so it is no trace.") from None
    (operators, calls, device), dropped = builder.tables()
    if not (len(operators) or len(device)):
        raise InputError(
            f"{path} has no PyTorch operator and no kernel"
            + (", and its end is missing" if stream.cut else "")
            + ". Give a trace in which torch.profiler was active for a step."
        )
    findings = _damage(stream, dropped, path)
    number = None
    if len(device):
        lane = int(np.bincount(device.lane, device.end - device.start + 1).argmax())
        number = list(builder.devices)[lane]
        own = device.lane == lane
        if (device.tag[~own] == KERNEL).any():
            findings.append(_several_devices(path, number))
        device = device if own.all() else device[own]
    cards = _field(stream.header, "deviceProperties", list[_Properties], [])
    card = next((card for card in cards if card.id == number), cards[0] if cards else None)
    job = _field(stream.header, "distributedInfo", _Distributed, _Distributed())
    named = _RANK_IN_NAME.search(path.name)
    return Trace(
        source=str(path),
        operators=operators,
        calls=calls,
        device=device,
        names=list(builder.names),
        details=[Detail(*key) for key in builder.details],
        rank=job.rank if job.rank is not None else int(named[1]) if named else 0,
        world_size=job.world_size,
        card=card
        and Card(
            card.name, card.num_sms, (card.compute_major, card.compute_minor), card.total_global_mem
        ),
        groups={group.pg_desc: group.pg_size for group in job.pg_config},
        cut=stream.cut,
        findings=tuple(findings),
    )


def _several_devices(path: Path, number: object) -> Finding:
    return Code.SEVERAL_DEVICES.warning(
        message=f"{path.name} has kernels on several devices. The busiest, {number}, is reported.",
        action="Run one process for each device to see them all.",
    )


def _damage(stream: Stream[_Event], dropped: int, path: Path) -> list[Finding]:
    lost = stream.lost + dropped
    said = []
    if stream.cut:
        said.append(
            f"it is cut off after {si(stream.size, 'B')} and {plural(stream.events, 'event')}, "
            "and all that followed is lost, so the window is what is left"
        )
    if lost > stream.cut:
        share = percent(lost / (stream.events + stream.lost))
        said.append(f"{plural(lost, 'event')} ({share}) could not be read, and their time is lost")
    if stream.mended:
        said.append(f"{plural(stream.mended, 'event')} with bad characters could be mended")
    if not said:
        return []
    if not (lost or stream.cut):
        said.append("none is lost")
    return [
        Code.TRACE_DAMAGED.finding(
            severity="warning" if lost or stream.cut else "info",
            message=f"{path.name} is damaged: {'; '.join(said)}.",
            action="If the job was killed or the copy broke off, export or copy the trace again.",
        )
    ]
