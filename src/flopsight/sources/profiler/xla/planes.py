"""The planes of an XPlane file, each of which is a device or the host.

A parsed message takes many times its bytes. So the outer levels are only cut apart here, and a
line's events are parsed a piece at a time.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.message import DecodeError

from flopsight.sources.profiler.xla.messages import parse, text

_PLANES = 1
_NAME, _LINES, _EVENT_METADATA, _STAT_NAMES, _STATS = 2, 3, 4, 5, 6
_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
# An event is field 4 of its line, with a length.
_EVENT_TAG = 4 << 3 | _DELIMITED
_PIECE_BYTES = 2**20


class Plane:
    """`metadata` describes its events by their `metadata_id`, and `stat_names` its stats."""

    def __init__(self, data: memoryview) -> None:
        self.name = ""
        self.metadata: dict[int, Any] = {}
        self.stat_names: dict[int, str] = {}
        self._lines: list[memoryview] = []
        own_stats = []
        for number, value in _fields(data):
            if number == _NAME:
                self.name = text(bytes(value))
            elif number == _LINES:
                self._lines.append(value)
            elif number == _EVENT_METADATA:
                entry = parse("MetadataEntry", value)
                self.metadata[entry.key] = entry.value
            elif number == _STAT_NAMES:
                entry = parse("StatNameEntry", value)
                self.stat_names[entry.key] = text(entry.value.name)
            elif number == _STATS:
                own_stats.append(bytes(value))
        self.stats = self.read_stats(own_stats)

    def read_stats(self, encoded: Iterable[bytes]) -> dict[str, Any]:
        stats = (parse("Stat", each) for each in encoded)
        return {self.stat_names.get(stat.metadata_id, ""): self._value(stat) for stat in stats}

    def _value(self, stat: Any) -> Any:
        if stat.reference:
            return self.stat_names.get(stat.reference, "")
        return text(stat.text) or stat.data or stat.real or stat.unsigned or stat.signed

    def lines(self) -> Iterator["Line"]:
        return map(Line, self._lines)


class Line:
    """A stream, a thread or a kind of a device's events. Their offsets are from `start_ns`."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        # A line's name and time are written before its events.
        first = parse("Line", next(_pieces(data, 256), b""))
        self.name, self.start_ns = text(first.name), int(first.timestamp_ns)

    def pieces(self) -> Iterator[memoryview]:
        """Messages that are each a line with some thousands of its events."""
        return _pieces(self._data, _PIECE_BYTES)


def read_planes(data: bytes | bytearray) -> list[Plane]:
    """Raises protobuf's `DecodeError`."""
    return [Plane(value) for number, value in _fields(memoryview(data)) if number == _PLANES]


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and the bytes of each field that has a length."""
    position = 0
    while position < len(data):
        tag, start, position = _field_at(data, position)
        if tag & 7 == _DELIMITED:
            yield tag >> 3, data[start:position]


def _pieces(data: memoryview, piece_bytes: int) -> Iterator[memoryview]:
    """A message in pieces of whole fields, each of which is a message too."""
    start = position = 0
    while start < len(data):
        limit = min(start + piece_bytes, len(data))
        while position < limit:
            # Nearly every field is an event of under 128 bytes.
            if data[position] == _EVENT_TAG and position + 1 < limit and data[position + 1] < 128:
                position += 2 + data[position + 1]
            else:
                position = _field_at(data, position)[2]
        yield data[start:position]
        start = position


def _field_at(data: memoryview, position: int) -> tuple[int, int, int]:
    """A field's tag, and where its value starts and ends."""
    tag, start = _varint(data, position)
    wire_type = tag & 7
    if wire_type == _DELIMITED:
        length, start = _varint(data, start)
        end = start + length
    elif wire_type == _VARINT:
        end = _varint(data, start)[1]
    elif wire_type in (_FIXED_64, _FIXED_32):
        end = start + (8 if wire_type == _FIXED_64 else 4)
    else:
        raise DecodeError("it has a field of no known type")
    if tag < 8:
        raise DecodeError("it has a field with no number")
    if end > len(data):
        raise DecodeError("it ends in the middle of a field, as a file that is cut off does")
    return tag, start, end


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """A number of 7 bits to a byte, and the position after it."""
    number = 0
    for index, byte in enumerate(data[position : position + 10]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, position + index + 1
    raise DecodeError("it ends in the middle of a number, as a file that is cut off does")
