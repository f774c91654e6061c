"""A file, a gzip or standard input as blocks of whole lines, with no colour."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code

STDIN = Path("-")
BLOCK = 2**20
_PIECE = 2**13
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")


class Text:
    """A pipe can be read only once, so its first block is kept. A file is opened when needed."""

    def __init__(self, path: Path) -> None:
        self.name, self._path = _shown(path), path
        self.findings: list[Finding] = []
        self._piped = None if path != STDIN and path.is_file() else self._filled(self.findings)
        self._first = next(self._piped, "") if self._piped else ""

    def _filled(self, findings: list[Finding]) -> Iterator[str]:
        return filter(None, _blocks(self._path, findings))

    @property
    def first(self) -> str:
        return self._first if self._piped else next(self._filled([]), "")

    def blocks(self) -> Iterator[str]:
        return chain([self._first], self._piped) if self._piped else self._filled(self.findings)


def _shown(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def _blocks(path: Path, findings: list[Finding]) -> Iterator[str]:
    """A line that is longer than a block is cut. A damaged archive ends where the damage is."""
    rest = ""
    for text in _decoded(path, findings):
        cut = text.rfind("\n") + 1 or len(text) * (len(text) >= BLOCK)
        whole, rest = (rest + text[:cut], text[cut:]) if cut else ("", rest + text)
        yield _COLOUR.sub("", whole)
    yield _COLOUR.sub("", rest)


def _decoded(path: Path, findings: list[Finding]) -> Iterator[str]:
    pieces: list[str] = []
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
            raw = raw if hasattr(raw, "peek") else io.BufferedReader(raw)
            if raw.peek(1)[:1] == b"\x1f":
                raw = gzip.GzipFile(fileobj=raw)
            file = io.TextIOWrapper(raw, "utf-8-sig", "replace")
            stack.callback(file.detach)
            while piece := file.read(_PIECE):
                pieces.append(piece)
                if len(pieces) * _PIECE >= BLOCK:
                    yield "".join(pieces)
                    pieces = []
    except (EOFError, zlib.error, gzip.BadGzipFile):
        findings.append(
            Code.LOG_DAMAGED.warning(
                message=f"{_shown(path)} is a gzip that is cut off or damaged. The report is of "
                "what comes before that.",
                action="Copy the log again.",
            )
        )
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    yield "".join(pieces)
