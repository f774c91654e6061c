"""The events of one plane of an XPlane file, gathered into columns."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flopsight.core.arrays import Ints
from flopsight.sources.profiler.intervals import take
from flopsight.sources.profiler.xla.messages import parse, text
from flopsight.sources.profiler.xla.planes import Line, Plane

_HLO_TEXT = re.compile(r"%?(\S+) = ")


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
        return self.rows(np.flatnonzero(np.bincount(rows[rows >= 0])))


class _Positions(NamedTuple):
    """Where among an event's stats its link is, or -1, and those that tell its work apart."""

    link: int
    work: list[int]


class _EventNumbers(NamedTuple):
    """Some events of one line, with the times that the file has."""

    offset_ps: Ints
    duration_ps: Ints
    work: Ints
    link: Ints


def _integers(stats: list[bytes]) -> Ints:
    """Each stat's value without its sign, or all -1 if they are not integers of one type."""
    values = parse("StatValues", b"".join(stats))
    for column, dtype in ((values.unsigned, np.uint64), (values.signed, np.int64)):
        if len(column) == len(stats):
            return np.array(column, dtype).view(np.int64) & (2**63 - 1)
    return np.full(len(stats), -1)


class EventColumns:
    """Gathers events of one plane. Their `link_stat` joins them to others.

    Events of one name are the same work, unless they differ in their `work_stats`.
    """

    def __init__(self, plane: Plane, link_stat: str, work_stats: Sequence[str] = ()) -> None:
        self.plane = plane
        ids = {name: number for number, name in plane.stat_names.items()}
        if "program_id" in ids:
            work_stats = [name for name in work_stats if name != "hlo_module"]
        self._link_id = ids.get(link_stat)
        self._work_ids = [ids[name] for name in work_stats if name in ids]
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
        key: tuple[object, ...]
        for event in events:
            event_id = event.metadata_id
            key, link_at = (event_id,), -1
            if reads_stats:
                stats = event.stats
                kind = event_id, len(stats)
                link_at, work_at = positions.get(kind) or self._find_positions(kind, stats)
                if link_at >= 0:
                    links.append(stats[link_at])
                for position in work_at:
                    key += (stats[position],)
            if (number := numbers.get(key)) is None:
                number = self._number_of(key, event)
            values += event.offset_ps, event.duration_ps, number, link_at
        offset_ps, duration_ps, work, link = np.array(values, np.int64).reshape(-1, 4).T
        link[link >= 0] = _integers(links)
        self._keep(_EventNumbers(offset_ps, duration_ps, work, link), line, lane)

    def add_piece(self, piece: memoryview, events: Sequence[Any], line: Line, lane: int) -> None:
        """A piece of a line, with all of its `events`."""
        if numbers := self._read_as_columns(piece, events):
            self._keep(numbers, line, lane)
        else:
            self.add(events, line, lane)

    def _read_as_columns(self, piece: memoryview, events: Sequence[Any]) -> _EventNumbers | None:
        """None unless all the events have the same fields, without which no column lines up."""
        columns, count = parse("LineOfColumns", piece).events, len(events)
        fields = columns.metadata_id, columns.offset_ps, columns.duration_ps
        stats = self._stat_columns(piece, columns.stats, count)
        if stats is None or any(len(field) != count for field in fields):
            return None
        links = stats.pop(self._link_id, None)
        keys = list(zip(columns.metadata_id[:], *stats.values(), strict=True))
        work = list(map(self._numbers.get, keys))
        for row in (row for row, number in enumerate(work) if number is None):
            work[row] = self._number_of(keys[row], events[row])
        return _EventNumbers(
            offset_ps=np.array(columns.offset_ps, np.int64),
            duration_ps=np.array(columns.duration_ps, np.int64),
            work=np.array(work, np.int64),
            link=_integers(links) if links else np.full(count, -1),
        )

    def _stat_columns(
        self, piece: memoryview, stats: Sequence[bytes], count: int
    ) -> dict[int | None, list[bytes]] | None:
        """By its id, each wanted stat of `count` events. None if only some events have one."""
        wanted = [each for each in (self._link_id, *self._work_ids) if each is not None]
        if not wanted:
            return {}
        ids = np.array(parse("LineOfStatIds", piece).events.stats.metadata_id, np.int64)
        columns: dict[int | None, list[bytes]] = {}
        for stat_id in wanted:
            positions = np.flatnonzero(ids == stat_id).tolist()
            if len(ids) != len(stats) or len(positions) not in (0, count):
                return None
            if positions:
                columns[stat_id] = list(map(stats.__getitem__, positions))
        return columns

    def _number_of(self, key: object, event: Any) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._works)
            self._works.append(self._work_of(event))
        return self._numbers[key]

    def _keep(self, numbers: _EventNumbers, line: Line, lane: int) -> None:
        offset_ps, duration_ps, work, link = numbers
        start = line.start_ns + (offset_ps + 500) // 1000
        end = line.start_ns + (offset_ps + duration_ps.clip(0) + 500) // 1000
        self._batches.append(np.column_stack((start, end, work, np.full(len(end), lane), link)))

    def _find_positions(self, kind: tuple[int, int], stats: Any) -> _Positions:
        ids = [parse("Stat", stat).metadata_id for stat in stats]
        link = ids.index(self._link_id) if self._link_id in ids else -1
        work = [ids.index(each) for each in self._work_ids if each in ids]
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
