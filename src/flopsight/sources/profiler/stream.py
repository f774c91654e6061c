"""A trace's events in blocks, so that a file of any size is read in a few megabytes.

A block is cut between two events and decoded as an array. One that fails is taken event by event.
"""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from flopsight.core.errors import InputError

Event = TypeVar("Event")

MAX_BYTES = 32 * 2**30
_BLOCK = 2**20
_MOST_IN_ONE_PIECE = 32 * 2**20
_MOST_JOINED = 8
_MOST_LOST = 5000

_EVENTS = re.compile(rb'"traceEvents"\s*:\s*\[')
_BARE_ARRAY = re.compile(rb'\[(?=\s*\{[^{}]*"ph"\s*:)')
_BETWEEN = re.compile(rb'(?<=\})\s*,\s*(?=\{\s*")')
_LAST = re.compile(rb'\}\s*,?\s*\]\s*(?=,\s*"|\}\s*$|$)')
_NAME = re.compile(r'("name":\s*")(.*?)(",\s*"(?:pid|cat|ph|ts)")', re.DOTALL)
_BACKSLASH = re.compile(r'\\["\\]|\\')
_FAULTS = (msgspec.DecodeError, UnicodeError, RecursionError)


def _blocks(path: Path) -> Iterator[bytes]:
    """A damaged archive ends where the damage is."""
    try:
        with path.open("rb") as file:
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            source = gzip.GzipFile(fileobj=file) if packed else file
            parts: list[bytes] = []
            size = 0
            with suppress(EOFError, zlib.error, gzip.BadGzipFile):
                while part := source.read1(_BLOCK):
                    parts.append(part)
                    if (size := size + len(part)) >= _BLOCK:
                        yield b"".join(parts)
                        parts, size = [], 0
            yield b"".join(parts)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def _opening(blocks: Iterator[bytes]) -> tuple[bytes, bytes] | None:
    """What comes before the events, and the first of them."""
    text = b""
    for block in blocks:
        text = (text + block).removeprefix(b"\xef\xbb\xbf").lstrip()
        if match := _BARE_ARRAY.match(text) or (text[:1] == b"{" and _EVENTS.search(text)):
            return text[: match.start()], text[match.end() :]
        if text[:1] != b"{" or len(text) > _MOST_IN_ONE_PIECE:
            break
    return None


def is_trace(path: Path) -> bool:
    return _opening(_blocks(path)) is not None


def _mended(raw: bytes) -> Any:
    """The profiler has been known to write stray bytes, line ends, quotes and backslashes."""
    text = raw.decode(errors="replace")
    text = _BACKSLASH.sub(lambda match: match[0] if len(match[0]) == 2 else r"\\", text)
    quoted = _NAME.sub(lambda m: m[1] + json.dumps(m[2])[1:-1] + m[3], text, count=1)
    for attempt in (text, quoted):
        with suppress(ValueError, RecursionError):
            return json.loads(attempt, strict=False)
    return None


class Stream(Generic[Event]):
    """Once it has been read, `header` has the file's other keys, and the rest say what was lost."""

    def __init__(self, path: Path, kind: type[Event]) -> None:
        self.header: dict[str, Any] = {}
        self.events = self.mended = self.lost = self.size = 0
        self.cut = False
        self._path = path
        self._decode = msgspec.json.Decoder(list[kind], strict=False).decode  # type: ignore[valid-type]

    def __iter__(self) -> Iterator[list[Event]]:
        blocks = _blocks(self._path)
        if (opening := _opening(blocks)) is None:
            raise InputError(
                f"{self._path} is not a profiler trace. Give what export_chrome_trace wrote."
            )
        self._check_size(self._path.stat().st_size)
        head, text = opening
        self.size = len(text)
        if head and not self._note(head + b'"":0}'):
            self.lost += 1
        # The last block waits, since what follows the events must not be taken for them.
        later = b""
        for block in blocks:
            self.size += len(block)
            self._check_size(self.size)
            if len(block) >= _BLOCK:
                events, text = self._whole_events(text)
                yield events
                text, later = text + later, b""
            later += block
        yield self._last_events(text + later, bare=not head)

    def _check_size(self, size: int) -> None:
        if size > MAX_BYTES:
            raise InputError(f"{self._path} is over the limit of 32 GiB. Profile fewer steps.")

    def _note(self, text: bytes) -> bool:
        found = _mended(text)
        self.header |= found if isinstance(found, dict) else {}
        return found is not None

    def _whole_events(self, text: bytes) -> tuple[list[Event], bytes]:
        cuts = [*_BETWEEN.finditer(text, max(0, len(text) - 4096))] or [*_BETWEEN.finditer(text)]
        if not cuts:
            if len(text) > _MOST_IN_ONE_PIECE:
                raise InputError(f"{self._path} has an event of over 32 MiB, so it is no trace.")
            return [], text
        events, left = self._read(text[: cuts[-1].start()], final=False)
        return events, b",".join([*left, text[cuts[-1].end() :]])

    def _last_events(self, text: bytes, bare: bool) -> list[Event]:
        for end in islice(_LAST.finditer(text), _MOST_LOST):
            rest = text[end.end() :]
            if (not rest.strip()) if bare else self._note(b'{"":0' + rest):
                return self._read(text[: end.start() + 1], final=True)[0]
        self.cut = not text.lstrip().startswith(b"]")
        return self._read(text[: text.rfind(b"}") + 1], final=True)[0]

    def _read(self, text: bytes, final: bool) -> tuple[list[Event], list[bytes]]:
        """The events, and the last pieces if the cut may have fallen inside one."""
        left: list[bytes] = []
        try:
            events = self._decode(b"".join((b"[", text, b"]")))
        except _FAULTS:
            events, left = self._salvage(_BETWEEN.split(text), final)
        self.events += len(events)
        return events, left

    def _salvage(self, pieces: list[bytes], final: bool) -> tuple[list[Event], list[bytes]]:
        events: list[Event] = []
        at = 0
        while at < len(pieces):
            for count in range(1, _MOST_JOINED + 1):
                with suppress(*_FAULTS):
                    events += self._decode(b"[%b]" % b",".join(pieces[at : at + count]))
                    break
            else:
                count = 1
                try:
                    events += self._decode(json.dumps([_mended(pieces[at])]))
                    self.mended += 1
                except _FAULTS:
                    if not final and len(pieces) - at < _MOST_JOINED:
                        return events, pieces[at:]
                    self.lost += 1
                    if self.lost > max(_MOST_LOST, self.events + len(events)):
                        raise InputError(
                            f"most of {self._path} cannot be read. Export the trace again."
                        ) from None
            at += count
        return events, []
