"""Which of the given paths are a record, traces, a log, counters and benchmarks."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from flopsight.core.errors import InputError
from flopsight.sources.benchmark_file import is_benchmark
from flopsight.sources.profiler.stream import is_trace
from flopsight.sources.record import folder
from flopsight.sources.record.format import is_record
from flopsight.sources.text_blocks import Text

MOST_FILES = 100_000
_SUFFIXES = (".json", ".gz", ".trace")
_TRAINER_STATE = "trainer_state.json"


class InputFiles(NamedTuple):
    records: list[Path]
    traces: list[Path]
    logs: list[Text]
    counters: list[tuple[str, Text]]
    benchmarks: list[Path]


def sort_out(paths: Sequence[Path]) -> InputFiles:
    """A folder with nothing in it is left to the reader of records, which says what is wrong."""
    found, texts = InputFiles([], [], [], [], []), list[Path]()
    for path in paths:
        try:
            if str(path) == "-" or (path.exists() and not (path.is_file() or path.is_dir())):
                # A pipe can be read only once.
                texts.append(path)
            elif path.is_dir():
                recorded = folder.holds_record(path)
                traces = list(_traces_in(path, deep=not recorded))
                found.traces.extend(traces)
                if not recorded and (path / _TRAINER_STATE).is_file():
                    texts.append(path / _TRAINER_STATE)
                else:
                    found.records.extend([path] * (recorded or not traces))
            elif is_benchmark(path):
                found.benchmarks.append(path)
            elif is_record(path) or folder.is_named_as_record(path):
                found.records.append(path)
            else:
                (found.traces if is_trace(path) else texts).append(path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    for text in map(Text, _distinct(texts)):
        # Only text and traces need numpy.
        from flopsight.sources.counters.read import tool_of

        found.counters.append((tool, text)) if (tool := tool_of(text)) else found.logs.append(text)
    return found._replace(traces=_distinct(found.traces))


def _distinct(paths: Sequence[Path]) -> list[Path]:
    return list({path.resolve(): path for path in paths}.values())


def _traces_in(top: Path, deep: bool) -> Iterator[Path]:
    """A folder's own traces, or if it has none, those of its folders. A record's stay with it."""
    seen = 0
    for place, folders, names in os.walk(top):
        if (seen := seen + len(names) + len(folders)) > MOST_FILES:
            raise InputError(f"{top} has over {MOST_FILES:,} files. Give the traces' own folder.")
        files = [Path(place, name) for name in sorted(names) if name.lower().endswith(_SUFFIXES)]
        traces = [f for f in files if not folder.is_profile(f) and f.is_file()]
        # An empty file beside traces is one that was never written, and is named as such.
        whole = list(filter(is_trace, traces))
        traces = [*whole, *(f for f in traces if whole and not f.stat().st_size)]
        yield from traces
        hidden = [name for name in folders if name.startswith(".")]
        folders[:] = sorted(set(folders).difference(hidden)) if deep and not traces else []
