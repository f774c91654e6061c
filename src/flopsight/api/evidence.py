"""Which of the given paths are a record, and which are traces."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from flopsight.core.errors import InputError
from flopsight.readers.trace.stream import is_trace
from flopsight.record import folder

MOST_FILES = 100_000
_SUFFIXES = (".json", ".gz", ".trace")


class Found(NamedTuple):
    records: list[Path]
    traces: list[Path]


def sort_out(paths: Sequence[Path]) -> Found:
    """What is no trace is left to the reader of records, which says what is wrong with it."""
    found = Found([], [])
    for path in paths:
        try:
            recorded = path.is_dir() and folder.holds_record(path)
            traces = list(_traces_in(path, deep=not recorded)) if path.is_dir() else []
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
        if path.is_file() and path.suffix != ".jsonl" and is_trace(path):
            traces = [path]
        found.traces.extend(traces)
        found.records.extend([path] * (recorded or not traces))
    return found._replace(traces=list({path.resolve(): path for path in found.traces}.values()))


def _traces_in(top: Path, deep: bool) -> Iterator[Path]:
    """A folder's own traces, or if it has none, those of its folders. A record's stay with it."""
    seen = 0
    for place, folders, names in os.walk(top):
        if (seen := seen + len(names) + len(folders)) > MOST_FILES:
            raise InputError(f"{top} has over {MOST_FILES:,} files. Give the traces' own folder.")
        files = [Path(place, name) for name in sorted(names) if name.lower().endswith(_SUFFIXES)]
        traces = [f for f in files if not folder.is_profile(f) and f.is_file() and is_trace(f)]
        yield from traces
        hidden = [name for name in folders if name.startswith(".")]
        folders[:] = sorted(set(folders).difference(hidden)) if deep and not traces else []
