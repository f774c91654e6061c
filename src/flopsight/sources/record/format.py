"""A record file: JSON Lines, a header and then the lines of `core.record`."""

import io
from pathlib import Path

import msgspec

from flopsight.core.errors import DamagedArchive, InputError
from flopsight.core.file_opening import display_name, open_bytes, pieces_of, read_head, stream_of
from flopsight.core.finding_codes import Code
from flopsight.core.record import EndLine, Interval, RankLog, RecordLine, TrainingBasis
from flopsight.core.version import __version__

FORMAT = "flopsight-record"
VERSION = 2
MAX_BYTES = 2**30
MAX_RANKS = 2**20
_MAX_HEADER_BYTES = 4096
# Larger pieces cost more in fresh pages of memory than they save in calls.
_PIECE_BYTES = 2**16
_MOST_DAMAGED_LINES = 10_000
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)


class _FormatStamp(msgspec.Struct):
    """The part of the header that every version keeps."""

    format: str
    version: int


class _RecordHeader(_FormatStamp):
    started: float
    rank: int = 0
    world_size: int = 1
    written_by: str = ""
    attempt_id: str | None = None


class ProvisionalEnd(EndLine, tag="end", kw_only=True):
    """The end so far, written by a process that may be killed without notice, such as Ray's.

    It reads as any end, unless more steps follow it.
    """

    provisional: bool


_PROVISIONAL = b'"provisional":true'
_line_decoder = msgspec.json.Decoder(RecordLine)


def header(log: RankLog) -> bytes:
    return encode(
        _RecordHeader(
            FORMAT, VERSION, log.started, log.rank, log.world_size, __version__, log.attempt_id
        )
    )


def encode(line: RecordLine | _RecordHeader) -> bytes:
    return msgspec.json.encode(line) + b"\n"


def is_record(path: Path) -> bool:
    first_line = read_head(path, _MAX_HEADER_BYTES).partition(b"\n")[0]
    return f'"{FORMAT}"'.encode() in first_line


def read_rank(path: Path) -> RankLog | None:
    """What a file holds so far, or None if its header is not yet complete."""
    try:
        with open_bytes(path) as opened:
            # JSON holds no bare carriage return, and blank lines are skipped.
            file = stream_of(piece.replace(b"\r", b"\n") for piece in pieces_of(opened))
            first = file.readline(_MAX_HEADER_BYTES)
            is_unfinished = not first.endswith(b"\n") and len(first) < _MAX_HEADER_BYTES
            if is_unfinished and b'{"format":"'.startswith(first[:11]):
                return None
            log = _read_header(first, path)
            body = _read_body(file, path)
    except DamagedArchive as damage:
        raise damage.refusal() from None

    try:
        lines, damaged = _line_decoder.decode_lines(body), 0
    except _DECODE_ERRORS:
        lines, damaged = _salvage(body)
    if damaged > _MOST_DAMAGED_LINES:
        raise InputError(
            f"over {_MOST_DAMAGED_LINES:,} lines of {display_name(path)} cannot be read. Copy the "
            "record again from where it was written."
        )
    for line in lines:
        if type(line) is Interval and log.end_s is None:
            log.intervals.append(line)  # Nearly every line, so it is spared the call.
            continue
        log.add(line)
        if log.end_s is not None and _has_steps(line):
            log.end_s = None  # Any end before it was provisional.
    if damaged:
        log.findings.append(
            Code.RECORD_DAMAGED.warning(
                message=f"{damaged} of the {damaged + len(lines)} lines of {path.name} cannot be "
                "read, so the totals miss their steps.",
                action="Copy the record again from where it was written.",
            )
        )
    return log


def _read_body(file: io.BufferedReader, path: Path) -> bytes:
    body = io.BytesIO()
    is_too_large = path.stat().st_size > MAX_BYTES
    while not is_too_large and body.write(file.read1(_PIECE_BYTES)):
        is_too_large = body.tell() > MAX_BYTES
    if is_too_large:
        raise InputError(
            f"{display_name(path)} is over the limit of 1 GiB. Check that it is a record."
        )
    return body.getvalue()


class RecordTail:
    """Follows a record as it is written. `log` has its header and basis, but no intervals."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log: RankLog | None = None
        self._offset = 0

    def read(self) -> list[RecordLine]:
        """The complete lines since the last call."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            body = file.read()
        body = body[: body.rfind(b"\n") + 1]
        self._offset += len(body)
        if body and self.log is None:
            first, _, body = body.partition(b"\n")
            self.log = _read_header(first, self.path)
        lines, _ = _salvage(body)
        for line in lines:
            if self.log and isinstance(line, TrainingBasis):
                self.log.basis = line
        return lines


def has_end(path: Path, *, or_provisional: bool = False) -> bool:
    """Whether the file's meter has closed. With `or_provisional`, whether no step is missing."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _MAX_HEADER_BYTES))
        last_lines = file.read().splitlines()
    for text in reversed(last_lines):
        if text.startswith(b'{"kind":"end"'):
            return or_provisional or _PROVISIONAL not in text
        if any(map(_has_steps, _salvage(text)[0])):
            return False
    return False


def _has_steps(line: RecordLine) -> bool:
    return isinstance(line, Interval) and line.steps > 0


def _not_a_record(path: Path) -> InputError:
    return InputError(
        f"{display_name(path)} is not a flopsight record or a profiler trace. Give the folder that "
        "a meter wrote, or the file that export_chrome_trace wrote."
    )


def _read_header(first: bytes, path: Path) -> RankLog:
    if len(first) == _MAX_HEADER_BYTES and f'"{FORMAT}"'.encode() in first:
        raise InputError(
            f"the first line of {display_name(path)} is too long or too deeply nested for a "
            f"record's header, whose limit is {_MAX_HEADER_BYTES:,} bytes. Copy the record again."
        )
    try:
        stamp = msgspec.json.decode(first, type=_FormatStamp)
        if stamp.format != FORMAT:
            raise _not_a_record(path)
        if stamp.version > VERSION:
            raise InputError(
                f"{display_name(path)} is a version {stamp.version} record, from a newer "
                f"flopsight than this one ({__version__}), which reads up to version {VERSION}. "
                "Upgrade flopsight."
            )
        head = msgspec.json.decode(first, type=_RecordHeader)
    except RecursionError:
        raise InputError(
            f"{display_name(path)} is nested too deeply to be a record. Copy it again."
        ) from None
    except (msgspec.DecodeError, UnicodeError):
        raise _not_a_record(path) from None
    if head.world_size > MAX_RANKS:
        raise InputError(
            f"{display_name(path)} is from a job with {head.world_size:,} ranks, which is over the "
            f"limit of {MAX_RANKS:,}. Check that it is the right file."
        )
    if not 0 <= head.rank < head.world_size:
        raise _not_a_record(path)
    return RankLog(
        rank=head.rank, world_size=head.world_size, started=head.started, attempt_id=head.attempt_id
    )


def _salvage(body: bytes) -> tuple[list[RecordLine], int]:
    """The readable lines, and how many are damaged. One with no line end is still being written."""
    lines, damaged = [], 0
    for text in io.BytesIO(body):
        try:
            lines.append(_line_decoder.decode(text))
        except _DECODE_ERRORS:
            if text.endswith(b"\n") and not text.isspace():
                damaged += 1
            if damaged > _MOST_DAMAGED_LINES:
                break
    return lines, damaged
