"""The events of an XPlane file as columns: each device's work, and the host's launches."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flopsight.core.arrays import Ints
from flopsight.sources.profiler.intervals import take
from flopsight.sources.profiler.xla.messages import parse, text
from flopsight.sources.profiler.xla.planes import Line, Plane

# The lines that hold work. The others repeat it, or span several operations.
_WORK_LINE = re.compile(r"XLA Ops$|Stream #")
_HLO_TEXT = re.compile(r"%?(\S+) = ")
# The stats by which events of one name differ.
_OPERATION_STATS = ("hlo_op", "program_id", "hlo_module", "device_ordinal")
# On a CPU, an operation that a pool of threads finishes has another event for its end.
_END_PREFIX = b"end: "


class Work(NamedTuple):
    """What an event is: a kernel's `name`, and the `operation` of a program that it is of.

    A TPU gives each operation a `category`. A CPU's events name their `device`.
    """

    name: str
    program: str = ""
    operation: str = ""
    category: str = ""
    device: int = 0


class Events(NamedTuple):
    """Times are nanoseconds. `work` is an index into `works`. `link` joins two events, or is -1."""

    start: Ints
    end: Ints
    work: Ints
    lane: Ints
    link: Ints
    works: list[Work]

    def rows(self, chosen: Any) -> "Events":
        start, end, work, lane, link = (column[chosen] for column in self[:5])
        return Events(start, end, work, lane, link, self.works)

    def by_link(self) -> "Events":
        return self.rows(np.argsort(self.link, kind="stable"))

    def row_of(self, links: Ints) -> Ints:
        """The row that has each link, or -1. The events must be in the order of `by_link`."""
        rows = np.searchsorted(self.link, links)
        return np.where((take(self.link, rows) == links) & (links >= 0), rows, -1)

    def linked_to(self, others: "Events") -> "Events":
        rows = self.row_of(others.link)
        return self.rows(np.unique(rows[rows >= 0]))


class HostEvents(NamedTuple):
    """`steps` is how many of them the job marked. A CPU's `operations` run on the host."""

    launches: Events
    operations: Events
    steps: int


class _Positions(NamedTuple):
    """Where among an event's stats its link is, or -1, and those that tell its work apart."""

    link: int
    work: list[int]


def _integers(stats: list[bytes]) -> Ints:
    """Each stat's value without its sign, or all -1 if they are not integers of one type."""
    values = parse("StatValues", b"".join(stats))
    for column, dtype in ((values.unsigned, np.uint64), (values.signed, np.int64)):
        if len(column) == len(stats):
            return np.fromiter(column, dtype, len(stats)).view(np.int64) & (2**63 - 1)
    return np.full(len(stats), -1)


class _Columns:
    """Gathers events of one plane. Their `link_stat` joins them to others.

    Events of one name are the same work, unless they differ in their `work_stats`.
    """

    def __init__(self, plane: Plane, link_stat: str, work_stats: Sequence[str] = ()) -> None:
        self.plane = plane
        ids = {name: number for number, name in plane.stat_names.items()}
        if "program_id" in ids:
            work_stats = [name for name in work_stats if name != "hlo_module"]
        self._link_id = ids.get(link_stat)
        self._work_ids = {ids[name] for name in work_stats if name in ids}
        self._works: list[Work] = []
        self._numbers: dict[object, int] = {}
        # Parsing a stat is slow, and events with one name and as many stats have them in one order.
        self._positions: dict[tuple[int, int], _Positions] = {}
        self._batches: list[Ints] = []

    def add(self, events: Iterable[Any], line: Line, lane: int) -> None:
        numbers, positions = self._numbers, self._positions
        reads_stats = self._link_id is not None or bool(self._work_ids)
        values: list[int] = []
        links: list[bytes] = []
        for event in events:
            key, link_at = event.metadata_id, -1
            if reads_stats:
                stats = event.stats
                kind = key, len(stats)
                link_at, work_at = positions.get(kind) or self._find_positions(kind, stats)
                if link_at >= 0:
                    links.append(stats[link_at])
                for position in work_at:
                    key = key, stats[position]
            if (number := numbers.get(key)) is None:
                number = numbers[key] = len(self._works)
                self._works.append(self._work_of(event))
            values += event.offset_ps, event.duration_ps, number, link_at
        offset_ps, duration_ps, work, link = np.array(values, np.int64).reshape(-1, 4).T
        link[link >= 0] = _integers(links)
        start = line.start_ns + (offset_ps + 500) // 1000
        end = line.start_ns + (offset_ps + duration_ps.clip(0) + 500) // 1000
        self._batches.append(np.column_stack((start, end, work, np.full(len(end), lane), link)))

    def _find_positions(self, kind: tuple[int, int], stats: Any) -> _Positions:
        ids = [parse("Stat", stat).metadata_id for stat in stats]
        link = ids.index(self._link_id) if self._link_id in ids else -1
        work = [position for position, each in enumerate(ids) if each in self._work_ids]
        return self._positions.setdefault(kind, _Positions(link, work))

    def finish(self) -> Events:
        batches, self._batches = self._batches or [np.zeros((0, 5), np.int64)], []
        start, end, work, lane, link = (
            np.concatenate([batch[:, column] for batch in batches], dtype=dtype)
            for column, dtype in enumerate((np.int64, np.int64, np.int32, np.int32, np.int64))
        )
        return Events(start, end, work, lane, link, self._works)

    def _work_of(self, event: Any) -> Work:
        metadata = self.plane.metadata.get(event.metadata_id)
        if metadata is None:
            return Work("an event with no name")
        stats = self.plane.read_stats((*metadata.stats, *event.stats))
        name, operation = text(metadata.name), stats.get("hlo_op", "")
        if "hlo_category" in stats:
            # A TPU names an event by the whole text of its operation.
            match = _HLO_TEXT.match(name)
            name = operation = match[1] if match else text(metadata.display_name) or name
        number, device = stats.get("program_id"), stats.get("device_ordinal")
        return Work(
            name=name,
            program=str(number % 2**64)
            if isinstance(number, int)
            else str(stats.get("hlo_module", "")),
            operation=str(operation),
            category=str(stats.get("hlo_category", "")),
            device=device if isinstance(device, int) else 0,
        )


def device_events(plane: Plane) -> Events:
    """Each links to its launch, if it has one."""
    # A TPU's events have all that is needed in their metadata.
    is_tpu = "hlo_category" in plane.stat_names.values() and "TPU" in plane.name
    columns = _Columns(plane, "") if is_tpu else _Columns(plane, "correlation_id", _OPERATION_STATS)
    lines = [line for line in plane.lines() if _WORK_LINE.match(line.name)]
    # Old profiles of GPUs have a line of operations too, which is made from the streams.
    streams = [line for line in lines if line.name != "XLA Ops"]
    for lane, line in enumerate(streams or lines):
        for batch in line.batches():
            columns.add(batch, line, lane)
    return columns.finish()


def host_events(plane: Plane) -> HostEvents:
    launches, operations = (
        _Columns(plane, "correlation_id"),
        _Columns(plane, "_p", _OPERATION_STATS),
    )
    ends = _Columns(plane, "_c")
    steps = Counter[int]()
    roles: dict[int, str] = {}
    for lane, line in enumerate(plane.lines()):
        for batch in line.batches():
            by_role = defaultdict(list)
            for event in batch:
                if (kind := event.metadata_id) not in roles:
                    roles[kind] = _role(plane, event)
                if role := roles[kind]:
                    by_role[role].append(event)
            steps.update(event.metadata_id for event in by_role["step"])
            for role, columns in (("launch", launches), ("operation", operations), ("end", ends)):
                if by_role[role]:
                    columns.add(by_role[role], line, lane)
    finished = _with_ends(operations.finish(), ends.finish().by_link())
    return HostEvents(launches.finish().by_link(), finished, max(steps.values(), default=0))


def _role(plane: Plane, event: Any) -> str:
    """What the events of a name are, by the first of them."""
    metadata = plane.metadata.get(event.metadata_id)
    if metadata is None:
        return ""
    stats = plane.read_stats((*metadata.stats, *event.stats))
    if "correlation_id" in stats:
        return "launch"
    if "hlo_op" in stats and "device_ordinal" in stats:
        return "operation"
    if metadata.name.startswith(_END_PREFIX):
        return "end"
    return "step" if "step_num" in stats else ""


def _with_ends(operations: Events, ends: Events) -> Events:
    end = np.maximum(operations.end, take(ends.end, ends.row_of(operations.link), 0))
    return operations._replace(end=end, link=np.full(len(end), -1))
