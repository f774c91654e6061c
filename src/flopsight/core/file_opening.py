"""Opening an input, however it was saved: compressed, archived, as a workbook or as UTF-16.

Readers get the same bytes from all of these. The form is known by the first bytes, never by the
name. The library that reads a form is imported only when the form is met.
"""

import codecs
import io
import json
import re
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from flopsight.core.errors import DamagedArchive, InputError

STDIN = Path("-")
# The folders into which archives are unpacked now, each with its archive's name.
UNPACKED_FOLDERS: dict[Path, str] = {}
# For patterns of file names: the suffix that a compressor adds.
COMPRESSED_SUFFIX = r"(?:\.(?:gz|zstd?|bz2|xz|zip))?"
# Text has no control codes but those from the bell to the carriage return, and the escape.
BINARY_BYTES = bytes([*range(7), *range(14, 27), *range(28, 32)])

# How the binary inputs begin: an Nsight Systems report, and its export.
NSYS_REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"
SQLITE_MAGIC = b"SQLite format 3\0"

HEAD_BYTES = 512
_PIECE_BYTES = 2**16
_MOST_LAYERS = 4
# The pattern that each form's first bytes match. pzstd begins with a frame that is skipped.
_PACKED_FORMS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "tar": rb"(?s).{257}ustar(\x0000|  \x00)",
}
ARCHIVE_FORMS = ("zip", "tar")
# The end of a line of ASCII with no zeros between its characters, which UTF-16 would have.
_END_OF_UTF8_LINE = rb"\n(?!\0)(?<=[\t-\r\x1b -~]{16})"


def display_name(path: Path) -> str:
    """The name that the user knows. A file from an archive is `logs.zip/train.log`."""
    if path == STDIN:
        return "standard input"
    for folder, archive in UNPACKED_FOLDERS.copy().items():
        if path.is_relative_to(folder):
            return str(archive / path.relative_to(folder))
    return str(path)


def cannot_read(path: Path, error: OSError) -> InputError:
    is_url = re.match(r"[a-zA-Z][a-zA-Z0-9+]+:/", str(path))
    remedy = "A URL is not fetched, so download the file first." if is_url else "Check the path."
    return InputError(f"cannot read {display_name(path)}: {error.strerror}. {remedy}")


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """The input's content for `decode_text`, unpacked and with no byte-order mark.

    UTF-16 comes as UTF-8, a workbook as CSV, and an archive as its one file. A failure to open or
    to read raises `InputError`, and damage `DamagedArchive`. Standard input is left open.
    """
    with open_unpacked(path, keep_archive=False) as (head, file):
        if head.startswith(codecs.BOM_UTF8):
            file.read(len(codecs.BOM_UTF8))
        elif encoding := _wide_encoding(head):
            file = stream_of(_as_utf8(pieces_of(file), encoding))
        yield file


@contextmanager
def open_unpacked(path: Path, *, keep_archive: bool) -> Iterator[tuple[bytes, io.BufferedReader]]:
    """The input's first bytes and all of it, decompressed. `keep_archive` stops at a zip or tar."""
    name = display_name(path)
    try:
        with ExitStack() as stack:
            file: Any = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
            for _ in range(_MOST_LAYERS + 1):
                head, file = _peek(file)
                form = packed_form(head)
                if form is None or (keep_archive and form in ARCHIVE_FORMS):
                    yield head, file
                    return
                file = stream_of(stack.enter_context(closing(_unpack(file, form, name))))
    except OSError as error:
        raise cannot_read(path, error) from None
    raise InputError(f"{name} has more than {_MOST_LAYERS} layers of compression. Unpack it first.")


def read_head(path: Path, size: int) -> bytes:
    """The start of a file's content, to tell its kind by. Its reader reports any damage."""
    try:
        with open_bytes(path) as file:
            return file.read(size)
    except DamagedArchive:
        return b""


def packed_form(head: bytes) -> str | None:
    """The compression or the archive that begins with these bytes."""
    if head.isascii() and not _has_binary_bytes(head):
        return None  # Most inputs end here, before any pattern is compiled.
    return next((form for form, magic in _PACKED_FORMS.items() if re.match(magic, head)), None)


def is_binary(head: bytes) -> bool:
    """Whether these first bytes are no text in any encoding that is read."""
    return _has_binary_bytes(head) and not _wide_encoding(head)


def decode_text(data: bytes) -> str:
    """UTF-8, or cp1252 if no character beyond ASCII is valid UTF-8. Bad bytes become U+FFFD."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        has_utf8 = not data.decode(errors="ignore").isascii()
        return data.decode("utf-8" if has_utf8 else "cp1252", "replace")


def pieces_of(file: Any) -> Iterator[bytes]:
    """A file's bytes as they come. A longer read that met damage would return nothing."""
    while piece := file.read1(_PIECE_BYTES):
        yield piece


def stream_of(pieces: Iterable[bytes]) -> io.BufferedReader:
    """A file that is read from an iterator."""
    return io.BufferedReader(_PieceReader(pieces), _PIECE_BYTES)


class _PieceReader(io.RawIOBase):
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._unread))
        buffer[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size


def _peek(file: io.BufferedReader) -> tuple[bytes, io.BufferedReader]:
    """The first bytes, and a file that still has them. A pipe's own `peek` may give just one."""
    head = file.read(HEAD_BYTES)
    if not file.seekable():
        return head, stream_of(chain([head], pieces_of(file)))
    file.seek(-len(head), io.SEEK_CUR)
    return head, file


def _unpack(file: io.BufferedReader, form: str, name: str) -> Generator[bytes, None, None]:
    if form in ARCHIVE_FORMS:
        from flopsight.core.archives import only_file

        return only_file(file, form, name)
    from flopsight.core.compression import decompress

    return decompress(file, form, name)


def _as_utf8(pieces: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """Converts UTF-16 or UTF-32, up to where another program has appended UTF-8 to it."""
    decode = codecs.getincrementaldecoder(encoding)("replace").decode
    held = b""
    for piece in chain(pieces, [b""]):
        data = held + piece
        line_end = re.search(_END_OF_UTF8_LINE, data)
        # At the end of a piece, the line end's zero may be yet to come.
        if line_end and (line_end.end() < len(data) or not piece):
            start = data.rfind(b"\0", 0, line_end.start()) + 1
            yield decode(data[:start]).encode() + data[start:]
            yield from pieces
            return
        # What follows the last zero may turn out to be UTF-8.
        end = max(data.rfind(b"\0") + 1, len(data) - _PIECE_BYTES)
        yield decode(data[:end]).encode()
        held = data[end:]
    yield decode(held, True).encode()


def _has_binary_bytes(data: bytes) -> bool:
    return len(data) - len(data.translate(None, BINARY_BYTES)) > 2


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, by a byte-order mark or else by the zeros beside ASCII characters."""
    encoding = json.detect_encoding(head)
    if encoding.startswith("utf-8"):
        return None
    if not encoding.endswith(("-le", "-be")):
        return encoding
    text = head.decode(encoding, "replace")
    in_ascii = text.encode("ascii", "ignore")
    return encoding if len(in_ascii) > len(text) / 2 and not _has_binary_bytes(in_ascii) else None
