"""A trace's events in blocks, so that a file of any size is read in a few megabytes.

A block is cut between two events and decoded as one JSON array. If that fails, it is decoded event
by event, and the events that are not valid JSON are repaired or counted as lost.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from flopsight.core.errors import DamagedArchive, InputError
from flopsight.core.file_opening import open_bytes

Event = TypeVar("Event")

MAX_BYTES = 32 * 2**30
# The events of this much text stay in the processor's cache, which saves a third of the time.
_BLOCK = 2**16
# The last 1 MiB is held back, since it may have the keys that follow the events.
_WAITING_BLOCKS = 16
# A boundary is first looked for this far from the end of the text.
_USUAL_EVENT_BYTES = 1500
_MAX_EVENT_BYTES = 32 * 2**20
# A search goes this far back into text that was searched before, for a match that was cut in two.
_OVERLAP = 4096
# What looks like the boundary of two events may lie inside one, and split it into pieces.
_MAX_PIECES_OF_AN_EVENT = 8
_MAX_LOST_EVENTS = 5000
_MAX_ENDS_TRIED = 5000

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BARE_ARRAY = re.compile(rb'\[(?=\s*\{[^{}]*"ph"\s*:)')
_EVENT_BOUNDARY = re.compile(rb'\}\s*,\s*(?=\{\s*")')
_END_OF_EVENTS = re.compile(rb'\}\s*(?:,\s*)?\]\s*(?=,\s*"|\}\s*$|$)')
_NAME = re.compile(r'"name":\s*"(.*?)",\s*"(?:pid|cat|ph|ts)"', re.DOTALL)
_BACKSLASH = re.compile(r'\\["\\]|\\')
# What msgspec says of text that was cut inside an event, or past the end of the events. Such text
# is tried again with what follows, up to a size at which it is taken for damage.
_MAX_RETRIED_BYTES = 16 * 2**20
_CUT_BADLY = re.compile("truncated|trailing characters")
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)


def _read_blocks(path: Path) -> Iterator[bytes]:
    """A damaged archive ends where the damage is."""
    parts: list[bytes] = []
    size = 0
    with suppress(DamagedArchive), open_bytes(path) as file:
        while part := file.read1(_BLOCK):
            parts.append(part)
            size += len(part)
            if size >= _BLOCK:
                yield b"".join(parts)
                parts = []
                size = 0
    yield b"".join(parts)


def _split_at_events(blocks: Iterator[bytes]) -> tuple[bytes, bytes] | None:
    """Reads up to the array of events. Returns the text before it, and what was read of it."""
    text = bytearray()
    for block in blocks:
        searched = max(0, len(text) - _OVERLAP)
        text += block if text else block.lstrip()
        is_object = text.startswith(b"{")
        match = _EVENTS_KEY.search(text, searched) if is_object else _BARE_ARRAY.match(text)
        if match:
            return bytes(text[: match.start()]), bytes(text[match.end() :])
        if not is_object or len(text) > _MAX_EVENT_BYTES:
            break
    return None


def is_trace(path: Path) -> bool:
    return _split_at_events(_read_blocks(path)) is not None


def _parse_leniently(raw: bytes) -> Any:
    """A JSON value, or None. The profiler can write stray bytes, quotes and backslashes."""
    text = raw.decode(errors="replace")
    text = _BACKSLASH.sub(lambda match: match[0] if len(match[0]) == 2 else r"\\", text)
    attempts = [text]
    if name := _NAME.match(text, text.find('"name":')):
        attempts.append(text[: name.start(1)] + json.dumps(name[1])[1:-1] + text[name.end(1) :])
    for attempt in attempts:
        with suppress(ValueError, RecursionError):
            # This also allows line ends inside a string.
            return json.loads(attempt, strict=False)
    return None


class EventStream(Generic[Event]):
    """An iterator over a trace's events, a list at a time, each decoded as a `kind`.

    Once it has been read, `header` has the file's other keys. `events`, `mended` and `lost` count
    events, `size` and `lost_size` are in bytes, and `cut` says that the file's end is missing.
    """

    def __init__(self, path: Path, kind: type[Event]) -> None:
        self.header: dict[str, Any] = {}
        self.events = self.mended = self.lost = self.size = self.lost_size = 0
        self.cut = False
        self._path = path
        self._searched = 0
        self._decode = msgspec.json.Decoder(list[kind], strict=False).decode  # type: ignore[valid-type]

    def __iter__(self) -> Iterator[list[Event]]:
        blocks = _read_blocks(self._path)
        opening = _split_at_events(blocks)
        if opening is None:
            raise InputError(
                f"{self._path} is not a profiler trace. Give what export_chrome_trace wrote."
            )
        self._check_size(self._path.stat().st_size)
        head, text = opening
        self.size = len(text)
        # A dummy key completes the object that the head begins.
        if head and not self._add_to_header(head + b'"":0}'):
            self.lost += 1
        waiting = [text]
        text = b""
        for block in blocks:
            self.size += len(block)
            self._check_size(self.size)
            waiting.append(block)
            ready = waiting[:-_WAITING_BLOCKS]
            # Text that is left over is tried again once it grows by an eighth, in linear time.
            if len(ready) * _BLOCK > len(text) // 8:
                del waiting[:-_WAITING_BLOCKS]
                events, text = self._decode_whole_events(b"".join([text, *ready]))
                yield events
        yield self._decode_last_events(b"".join([text, *waiting]), is_bare_array=not head)

    def _check_size(self, size: int) -> None:
        if size > MAX_BYTES:
            raise InputError(f"{self._path} is over the limit of 32 GiB. Profile fewer steps.")

    def _add_to_header(self, text: bytes) -> bool:
        """Returns whether the text is JSON."""
        keys = _parse_leniently(text)
        if isinstance(keys, dict):
            self.header |= keys
        return keys is not None

    def _decode_whole_events(self, text: bytes) -> tuple[list[Event], bytes]:
        """The events up to the last boundary, and the text that is left."""
        near_the_end = _EVENT_BOUNDARY.finditer(text, max(0, len(text) - _USUAL_EVENT_BYTES))
        boundaries = list(near_the_end) or list(_EVENT_BOUNDARY.finditer(text, self._searched))
        self._searched = 0 if boundaries else max(0, len(text) - _OVERLAP)
        last_event_start = boundaries[-1].end() if boundaries else 0
        if len(text) - last_event_start > _MAX_EVENT_BYTES:
            raise InputError(f"{self._path} has an event of over 32 MiB, so it is not a trace.")
        if not boundaries:
            return [], text
        events, unread = self._decode_events(text[: boundaries[-1].start() + 1], is_final=False)
        return events, b",".join([*unread, text[last_event_start:]])

    def _decode_last_events(self, text: bytes, is_bare_array: bool) -> list[Event]:
        """The array ends where the rest of the file is valid. If it never is, the file is cut."""
        for match in islice(_END_OF_EVENTS.finditer(text), _MAX_ENDS_TRIED):
            tail = text[match.end() :]
            is_end = not tail.strip() if is_bare_array else self._add_to_header(b'{"":0' + tail)
            if is_end:
                return self._decode_events(text[: match.start() + 1], is_final=True)[0]
        self.cut = not text.lstrip().startswith(b"]")
        return self._decode_events(text[: text.rfind(b"}") + 1], is_final=True)[0]

    def _decode_events(self, text: bytes, is_final: bool) -> tuple[list[Event], list[bytes]]:
        """The events, and the last pieces if the cut may have fallen inside an event."""
        unread: list[bytes] = []
        try:
            events = self._decode(b"".join((b"[", text, b"]")))
        except _DECODE_ERRORS as error:
            if not is_final and len(text) < _MAX_RETRIED_BYTES and _CUT_BADLY.search(str(error)):
                return [], [text]
            *pieces, last = _EVENT_BOUNDARY.split(text)
            events, unread = self._salvage([*(piece + b"}" for piece in pieces), last], is_final)
        self.events += len(events)
        return events, unread

    def _salvage(self, pieces: list[bytes], is_final: bool) -> tuple[list[Event], list[bytes]]:
        events: list[Event] = []
        index = 0
        while index < len(pieces):
            decoded, used = self._decode_first(pieces[index : index + _MAX_PIECES_OF_AN_EVENT])
            if decoded is not None:
                events += decoded
            elif not is_final and len(pieces) - index < _MAX_PIECES_OF_AN_EVENT:
                return events, pieces[index:]
            else:
                self.lost += 1
                self.lost_size += len(pieces[index])
                if self.lost > max(_MAX_LOST_EVENTS, self.events + len(events)):
                    raise InputError(
                        f"most of {self._path} cannot be read. Export the trace again."
                    )
            index += used
        return events, []

    def _decode_first(self, pieces: list[bytes]) -> tuple[list[Event] | None, int]:
        """The event that the pieces begin with, if it can be read, and how many it takes up."""
        for count in range(1, len(pieces) + 1):
            with suppress(*_DECODE_ERRORS):
                return self._decode(b"[%b]" % b",".join(pieces[:count])), count
        try:
            events = self._decode(json.dumps([_parse_leniently(pieces[0])]))
        except _DECODE_ERRORS:
            return None, 1
        self.mended += 1
        return events, 1
