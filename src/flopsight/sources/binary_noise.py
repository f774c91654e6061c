"""Binary data in what should be text: a stretch of it is skipped, and a binary file is refused.

A crash can leave zeros or a buffer's contents in a log, and truncating a log that is still being
written leaves zeros at its start.
"""

import re
from collections.abc import Iterator
from itertools import chain

from flopsight.core.errors import InputError
from flopsight.core.file_opening import BINARY_BYTES, HEAD_BYTES, is_binary

MAX_NOISE_MIB = 32

# Translating with this gives 1 for each byte that no text holds, and 0 for the others.
_BINARY_MASK = bytes(byte in BINARY_BYTES for byte in range(256))
# A tenth of random bytes are binary, so a run as long as this is seldom there by chance.
_RUN_OF_TEXT = bytes(64)
_LINE_OF_TEXT = re.compile(rb"[\t\x1b -~]{32}[\r\n]")
_TABLE_REMEDY = "Export its table as CSV."
# Binary files that are given by mistake: the pattern of the first bytes, the kind, and the remedy.
_KNOWN_FORMATS = (
    (rb"PAR1", "a Parquet file", _TABLE_REMEDY),
    (rb"SQLite format 3", "an SQLite database in a pipe", "Save it as a file, and give its path."),
    (rb"NVIDIA Tegra", "an Nsight Systems report in a pipe", "Give the path of its file."),
    (rb"\xd0\xcf\x11\xe0", "an .xls or an encrypted workbook", "Save it as .xlsx or CSV."),
    (rb"(?s).{12,40}brain\.Event:", "a TensorBoard event file", "Download its scalars as CSV."),
    (rb":W&B", "a Weights & Biases run file", "Export the run's table as CSV."),
    (rb"7z\xbc\xaf|Rar!|\x04\x22\x4d\x18", "a 7z, RAR or LZ4 archive", "Unpack it first."),
    (rb"\x7fELF|\xcf\xfa\xed\xfe", "a compiled program", "Give what it printed."),
)


class NotText(InputError):
    """The input is a binary file."""


def without_noise(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """The text of the blocks. An input that begins as binary must soon turn into text."""
    first = next(blocks, b"")
    head = first[:HEAD_BYTES]
    if not is_binary(head):
        yield from map(_text_of, chain([first], blocks))
        return
    for magic, kind, remedy in _KNOWN_FORMATS:
        if re.match(magic, head):
            raise NotText(f"{name} is {kind}, which flopsight does not read. {remedy}")
    refusal = NotText(f"{name} is binary, not text. Give a log, a table, a record or a trace.")
    noise_bytes = 0
    has_text = False
    for block in chain([first], blocks):
        text = _text_of(block)
        noise_bytes += len(block) - len(text)
        if noise_bytes > MAX_NOISE_MIB * 2**20:
            raise refusal
        has_text = has_text or bool(_LINE_OF_TEXT.search(text))
        if has_text:
            yield text
    if not has_text:
        raise refusal


def _text_of(block: bytes) -> bytes:
    """The block's runs of text, less each line that noise cuts short."""
    if b"\0" not in block:
        return block
    # This also recovers what PowerShell's >> has appended to a UTF-8 file, as UTF-16.
    block = block.translate(None, b"\0")
    mask = block.translate(_BINARY_MASK)
    runs = []
    start = 0
    while start >= 0:
        end = mask.find(1, start)
        if end < 0:
            runs.append(block[start:])
            break
        runs.append(block[start : max(start, block.rfind(b"\n", start, end) + 1)])
        start = mask.find(_RUN_OF_TEXT, end)
    return b"".join(runs)
