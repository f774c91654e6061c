"""Sorting the paths that a user gives into records, traces, logs, counters and benchmarks."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.file_opening import STDIN, cannot_read
from flopsight.sources.benchmark_file import is_benchmark
from flopsight.sources.profiler.stream import is_trace
from flopsight.sources.record import folder
from flopsight.sources.record.format import is_record
from flopsight.sources.text_blocks import TextInput

MOST_FILES = 100_000
_TRACE_SUFFIXES = (".json", ".gz", ".trace")
_TRAINER_STATE = "trainer_state.json"


class InputFiles(NamedTuple):
    """The inputs by kind. Each of `counters` comes with the name of the tool that wrote it."""

    records: list[Path]
    traces: list[Path]
    logs: list[TextInput]
    counters: list[tuple[str, TextInput]]
    benchmarks: list[Path]


def classify_inputs(paths: Sequence[Path]) -> InputFiles:
    files = InputFiles([], [], [], [], [])
    text_paths: list[Path] = []
    for path in paths:
        try:
            if _is_pipe(path):
                # A pipe can be read only once, so it is not probed for the other kinds.
                text_paths.append(path)
            elif path.is_dir():
                _add_folder(path, files, text_paths)
            elif is_benchmark(path):
                files.benchmarks.append(path)
            elif is_record(path) or folder.is_named_as_record(path):
                files.records.append(path)
            elif is_trace(path):
                files.traces.append(path)
            else:
                text_paths.append(path)
        except OSError as error:
            raise cannot_read(path, error) from None
    for text in map(TextInput, _distinct(text_paths)):
        # Only text and traces need numpy.
        from flopsight.sources.counters.read import detect_tool

        if tool := detect_tool(text):
            files.counters.append((tool, text))
        else:
            files.logs.append(text)
    return files._replace(traces=_distinct(files.traces))


def _is_pipe(path: Path) -> bool:
    return path == STDIN or (path.exists() and not (path.is_file() or path.is_dir()))


def _add_folder(path: Path, files: InputFiles, text_paths: list[Path]) -> None:
    has_record = folder.holds_record(path)
    traces = list(_find_traces(path, recursive=not has_record))
    files.traces.extend(traces)
    if has_record:
        files.records.append(path)
    elif (path / _TRAINER_STATE).is_file():
        text_paths.append(path / _TRAINER_STATE)
    elif not traces:
        # The reader of records says what is wrong with a folder that has nothing to read.
        files.records.append(path)


def _distinct(paths: Sequence[Path]) -> list[Path]:
    return list({path.resolve(): path for path in paths}.values())


def _find_traces(top: Path, recursive: bool) -> Iterator[Path]:
    """A folder's traces, or if it has none, its subfolders'. A record's own are left out."""
    entry_count = 0
    for parent, subfolders, names in os.walk(top):
        entry_count += len(names) + len(subfolders)
        if entry_count > MOST_FILES:
            raise InputError(f"{top} has over {MOST_FILES:,} files. Give the traces' own folder.")
        paths = [Path(parent, n) for n in sorted(names) if n.lower().endswith(_TRACE_SUFFIXES)]
        paths = [path for path in paths if not folder.is_profile(path) and path.is_file()]
        traces = list(filter(is_trace, paths))
        if traces:
            yield from traces
            # An empty file beside traces is one that was never written, and is named as such.
            yield from (path for path in paths if not path.stat().st_size)
        if traces or not recursive:
            subfolders.clear()
        else:
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
