"""Opening an input, whether it is a plain file, a compressed one or standard input.

Another compression is a row of `_COMPRESSIONS`. Another encoding belongs in `as_text`.
"""

import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from flopsight.core.errors import InputError

STDIN = Path("-")


class _Compression(NamedTuple):
    """A format of archive. `damage` is what its reader raises where the data is bad."""

    name: str
    magic: bytes
    open: Callable[[Any], Any]
    damage: tuple[type[Exception], ...]


_COMPRESSIONS = (
    _Compression("gzip", b"\x1f\x8b", gzip.open, (EOFError, zlib.error, gzip.BadGzipFile)),
)


class DamagedArchive(Exception):
    """An archive that cannot be read to its end. The caller may use what came before."""


def display_name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def cannot_read(path: Path, error: OSError) -> InputError:
    return InputError(f"cannot read {path}: {error.strerror}. Check the path.")


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """The input's bytes, decompressed if they begin as an archive does.

    A failure to open or to read raises `InputError`. Standard input is left open.
    """
    try:
        with ExitStack() as stack:
            file: Any = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
            if not hasattr(file, "peek"):
                file = io.BufferedReader(file)
            compression = _compression_of(file.peek(1))
            if compression is None:
                yield file
                return
            try:
                yield compression.open(file)
            except compression.damage:
                raise DamagedArchive(
                    f"{display_name(path)} is a {compression.name} that is cut off or damaged."
                ) from None
    except OSError as error:
        raise cannot_read(path, error) from None


def _compression_of(head: bytes) -> _Compression | None:
    for compression in _COMPRESSIONS:
        # A pipe may have delivered only a part of the magic number so far.
        if head and compression.magic.startswith(head[: len(compression.magic)]):
            return compression
    return None


@contextmanager
def as_text(file: Any, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
    """A binary file as text, with no byte-order mark and with `\\n` for every kind of line end."""
    text = io.TextIOWrapper(file, "utf-8-sig", errors)
    try:
        yield text
    finally:
        text.detach()
