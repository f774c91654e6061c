"""A text input of any size as blocks of whole lines, with terminal colours removed."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from itertools import chain, islice
from pathlib import Path

from flopsight.core.errors import DamagedArchive
from flopsight.core.file_opening import STDIN, decode_text, display_name, open_bytes, pieces_of
from flopsight.core.files import TERMINAL_CODE
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.sources.binary_noise import without_noise

BLOCK = 2**20
# A read that meets damage returns nothing, so a block is read in small pieces.
_PIECE = 2**16
_BEYOND_ASCII = bytes(range(128, 256))


class TextInput:
    """A file or a pipe whose first block can be looked at before all of it is read.

    A pipe can be read only once, so what is read early is kept. A file is opened when needed.
    `findings` is complete once the blocks have been read.
    """

    def __init__(self, path: Path) -> None:
        self.name = display_name(path)
        self.findings: list[Finding] = []
        self._path = path
        self.is_pipe = path == STDIN or not path.is_file()
        if self.is_pipe:
            self._unread = _read_blocks(path, self.findings)
            self._kept = [next(self._unread, "")]

    def first_block(self) -> str:
        if self.is_pipe:
            return self._kept[0]
        return next(_read_blocks(self._path, findings=[]), "")

    def first_blocks(self, count: int) -> Iterator[str]:
        """Up to so many blocks, which `blocks` will give again."""
        if not self.is_pipe:
            return islice(_read_blocks(self._path, findings=[]), count)
        self._kept += islice(self._unread, max(0, count - len(self._kept)))
        return iter(self._kept[:count])

    def blocks(self) -> Iterator[str]:
        if self.is_pipe:
            return chain(self._kept, self._unread)
        return _read_blocks(self._path, self.findings)

    def ascii_blocks(self) -> Iterator[str]:
        """The blocks without the characters outside ASCII, which are then fastest to search."""
        if self.is_pipe:
            return map(as_ascii, self.blocks())
        return _read_blocks(self._path, self.findings, _decode_as_ascii)

    def head(self, line_count: int = BLOCK) -> "TextInput":
        """The first block, or its first lines, as an input from which to judge the whole."""
        head = copy(self)
        head._kept = ["".join(self.first_block().splitlines(keepends=True)[:line_count])]
        head._unread = iter(())
        head.is_pipe = True
        return head

    def is_longer_than(self, size: float) -> bool:
        """Whether the input unpacks to over `size` bytes. So much of a pipe is kept in memory."""
        if self.is_pipe:
            size -= sum(map(len, self._kept))
            while size >= 0 and (block := next(self._unread, "")):
                self._kept.append(block)
                size -= len(block)
            return size < 0
        with suppress(DamagedArchive), open_bytes(self._path) as file:
            if file.seekable():
                return self._path.stat().st_size > size
            for piece in pieces_of(file):
                size -= len(piece)
                if size < 0:
                    return True
        return False


def as_ascii(text: str) -> str:
    """A no-break space becomes a space, and other characters outside ASCII are dropped."""
    return text.replace("\xa0", " ").encode("ascii", "ignore").decode()


def _decode_as_ascii(data: bytes) -> str:
    if b"\xa0" in data:
        return as_ascii(decode_text(data))
    return (data if data.isascii() else data.translate(None, _BEYOND_ASCII)).decode()


def _read_blocks(
    path: Path, findings: list[Finding], decode: Callable[[bytes], str] = decode_text
) -> Iterator[str]:
    for data in without_noise(_end_at_lines(_read_bytes(path, findings)), display_name(path)):
        if len(data) > _PIECE and data.isspace():
            continue
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if block := _without_codes(data, decode):
            yield block


def _without_codes(data: bytes, decode: Callable[[bytes], str]) -> str:
    """Looking for one character is many times faster than replacing, so that comes first."""
    if b"\x1b" in data:
        # Every frame of a nested progress bar ends with this code, and a regex is slow on so many.
        data = data.replace(b"\x1b[A", b"")
    text = decode(data)
    if "\ufeff" in text:
        # Files that were joined with `cat` keep their byte-order marks.
        text = text.replace("\ufeff", "")
    return TERMINAL_CODE.sub("", text) if "\x1b" in text else text


def _end_at_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Moves each chunk's unfinished line to the next. A line longer than a block is cut."""
    unfinished = b""
    for chunk in chunks:
        # A carriage return at the very end may be the first half of a line end.
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1
        if len(chunk) < BLOCK:
            end = 0  # This is the last chunk, and its last line may have no line end.
        elif not end:
            # After a comma, the cut is not inside a character.
            end = chunk.rfind(b",") + 1 or len(chunk)
        if end:
            yield unfinished + chunk[:end]
            unfinished = b""
        unfinished += chunk[end:]
    yield unfinished


def _read_bytes(path: Path, findings: list[Finding]) -> Iterator[bytes]:
    """About a block at a time. A damaged archive ends where the damage is, with a finding."""
    pieces: list[bytes] = []
    size = 0
    has_content = False
    try:
        with open_bytes(path) as file:
            while piece := file.read1(_PIECE):
                has_content = True
                pieces.append(piece)
                size += len(piece)
                if size >= BLOCK:
                    yield b"".join(pieces)
                    pieces = []
                    size = 0
    except DamagedArchive as damage:
        if not has_content:
            raise damage.refusal() from None
        findings.append(
            Code.LOG_DAMAGED.warning(
                message=f"{damage} The report covers what comes before that.",
                action="Copy the log again.",
            )
        )
    yield b"".join(pieces)
