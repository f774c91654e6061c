"""A text input of any size as blocks of whole lines, with terminal colours removed."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from flopsight.core.file_opening import STDIN, DamagedArchive, as_text, display_name, open_bytes
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code

BLOCK = 2**20
# A read that meets damage returns nothing, so a block is read in small pieces.
_PIECE = 2**13
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")


class TextInput:
    """A file or a pipe whose first block can be looked at before all of it is read.

    A pipe can be read only once, so its first block is kept. A file is opened when needed.
    `findings` is complete once the blocks have been read.
    """

    def __init__(self, path: Path) -> None:
        self.name = display_name(path)
        self.findings: list[Finding] = []
        self._path = path
        self._pipe: Iterator[str] | None = None
        if path == STDIN or not path.is_file():
            self._pipe = _read_blocks(path, self.findings)
            self._first_of_pipe = next(self._pipe, "")

    def first_block(self) -> str:
        if self._pipe:
            return self._first_of_pipe
        return next(_read_blocks(self._path, findings=[]), "")

    def blocks(self) -> Iterator[str]:
        if self._pipe:
            return chain([self._first_of_pipe], self._pipe)
        return _read_blocks(self._path, self.findings)


def _read_blocks(path: Path, findings: list[Finding]) -> Iterator[str]:
    blocks = _end_at_lines(_read_text(path, findings))
    return filter(None, (_COLOUR.sub("", block) for block in blocks))


def _end_at_lines(texts: Iterator[str]) -> Iterator[str]:
    """Moves each text's unfinished line to the next. A line longer than a block is cut."""
    unfinished = ""
    for text in texts:
        end = text.rfind("\n") + 1
        if not end and len(text) >= BLOCK:
            end = len(text)
        if end:
            yield unfinished + text[:end]
            unfinished = ""
        unfinished += text[end:]
    yield unfinished


def _read_text(path: Path, findings: list[Finding]) -> Iterator[str]:
    """About a block at a time. A damaged archive ends where the damage is, with a finding."""
    pieces: list[str] = []
    try:
        with open_bytes(path) as file, as_text(file, errors="replace") as text:
            while piece := text.read(_PIECE):
                pieces.append(piece)
                if len(pieces) * _PIECE >= BLOCK:
                    yield "".join(pieces)
                    pieces = []
    except DamagedArchive as damage:
        findings.append(
            Code.LOG_DAMAGED.warning(
                message=f"{damage} The report is of what comes before that.",
                action="Copy the log again.",
            )
        )
    yield "".join(pieces)
