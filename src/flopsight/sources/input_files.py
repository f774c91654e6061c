"""Sorting the paths that a user gives into records, traces, logs, counters and benchmarks."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from flopsight.core import archives
from flopsight.core.errors import DamagedArchive, InputError
from flopsight.core.file_opening import (
    COMPRESSED_SUFFIX,
    STDIN,
    cannot_read,
    display_name,
    read_head,
)
from flopsight.core.files import MAX_JSON_DEPTH, too_deep
from flopsight.sources.benchmark_file import is_benchmark
from flopsight.sources.log_folders import TRAINER_STATE, find_texts
from flopsight.sources.profiler.nsys import recognition as nsys
from flopsight.sources.profiler.stream import is_trace
from flopsight.sources.profiler.xla import recognition as xla
from flopsight.sources.record import folder
from flopsight.sources.record.format import is_record
from flopsight.sources.text_blocks import TextInput

MOST_FILES = 100_000
_TRACE_NAME = re.compile(rf"(\.(json|trace){COMPRESSED_SUFFIX}|\.(gz|zst|bz2|xz))$", re.IGNORECASE)
# vLLM and SGLang save the traces of graph capture in capture_traces/, beside those of the steps.
_CAPTURE_FOLDER = "capture"
# JSON that opens too many lists or objects in a row. No reader would get far enough to say why.
_DEEP_JSON = re.compile(rb'(?:\[\s*|\{\s*"\w*"\s*:\s*){%d}' % (MAX_JSON_DEPTH + 1))
_SEARCHED_BYTES = 4096
# What is read only from a file, each with the pattern that its JSON has near the start.
_KINDS_THAT_NEED_A_FILE = {
    "a record": r'"format"\s*:\s*"flopsight-record"',
    "a benchmark": r'"format"\s*:\s*"flopsight-bench"',
    "a saved report": r'(?s)\A.{0,4096}"mfu_by_convention"',
    "a trace": r'"traceEvents"\s*:|"ph"\s*:\s*"\w"',
}


class InputFiles(NamedTuple):
    """The inputs by kind. Each of `counters` comes with the name of the tool that wrote it.

    Files that came out of an archive exist for as long as `unpacked` is kept.
    """

    records: list[Path]
    traces: list[Path]
    logs: list[TextInput]
    counters: list[tuple[str, TextInput]]
    benchmarks: list[Path]
    unpacked: list[archives.UnpackedArchive]


def classify_inputs(paths: Sequence[Path]) -> InputFiles:
    files = InputFiles([], [], [], [], [], [])
    text_paths: list[Path] = []
    for path in _distinct(paths):
        try:
            if _is_pipe(path):
                # A pipe can be read only once, so it is not probed for the other kinds.
                text_paths.append(path)
            else:
                _add_path(_unpack_if_archive(path, files), files, text_paths)
        except OSError as error:
            raise cannot_read(path, error) from None
    for path in _distinct(text_paths):
        text = TextInput(path)
        if _is_pipe(path):
            _refuse_kinds_that_need_a_file(text)
        # Only text and traces need numpy.
        from flopsight.sources.counters.read import detect_tool

        if tool := detect_tool(text):
            files.counters.append((tool, text))
        else:
            files.logs.append(text)
    return files._replace(traces=nsys.without_copies(_distinct(files.traces)))


def _is_pipe(path: Path) -> bool:
    return path == STDIN or (path.exists() and not (path.is_file() or path.is_dir()))


def _refuse_kinds_that_need_a_file(pipe: TextInput) -> None:
    head = pipe.first_block()
    if not re.match(r'\s*(\[\s*)?\{\s*"', head):
        return
    for kind, pattern in _KINDS_THAT_NEED_A_FILE.items():
        if re.search(pattern, head):
            raise InputError(
                f"{pipe.name} holds {kind}, which cannot be read from a pipe. Save it as a file, "
                "and give its path."
            )


def _unpack_if_archive(path: Path, files: InputFiles) -> Path:
    """The path itself, or the file or the folder that an archive was made of."""
    try:
        unpacked = None if path.is_dir() else archives.unpack(path)
    except DamagedArchive as damage:
        raise damage.refusal() from None
    if unpacked is None:
        return path
    files.unpacked.append(unpacked)
    path = unpacked.folder
    while path.is_dir() and len(entries := list(path.iterdir())) == 1:
        path = entries[0]
    return path


def _add_path(path: Path, files: InputFiles, text_paths: list[Path]) -> None:
    if path.is_dir():
        _add_folder(path, files, text_paths)
    elif nsys.is_report_or_database(path):
        files.traces.append(path)
    elif _is_deep_json(path):
        raise too_deep(display_name(path))
    elif is_benchmark(path):
        files.benchmarks.append(path)
    elif is_record(path) or folder.is_named_as_record(path):
        files.records.append(path)
    elif xla.is_xplane(path) or is_trace(path):
        files.traces.append(path)
    elif nsys.is_named_as_profile(path):
        raise _no_profile(path)
    else:
        text_paths.append(path)


def _no_profile(path: Path) -> InputError:
    cause = "does not have that format" if path.stat().st_size else "is empty"
    return InputError(
        f"{display_name(path)} is named like an Nsight Systems profile, but {cause}. Copy or "
        "export it again."
    )


def _is_deep_json(path: Path) -> bool:
    head = read_head(path, _SEARCHED_BYTES).lstrip()
    return head.startswith((b"[", b"{")) and bool(_DEEP_JSON.search(head))


def _add_folder(path: Path, files: InputFiles, text_paths: list[Path]) -> None:
    has_record = folder.holds_record(path)
    traces = list(_find_traces(path, recursive=not has_record))
    files.traces.extend(traces)
    if has_record:
        files.records.append(path)
    elif traces and (path / TRAINER_STATE).is_file():
        text_paths.append(path / TRAINER_STATE)
    elif not traces:
        texts = find_texts(path)
        text_paths.extend(texts)
        if not texts:
            # The reader of records says what is wrong with a folder that has nothing to read.
            files.records.append(path)


def _distinct(paths: Sequence[Path]) -> list[Path]:
    return list({path.resolve(): path for path in paths}.values())


def _may_be_trace(path: Path) -> bool:
    """Whether a file in a folder is worth opening. `nsys export` writes to any name."""
    return (_is_named_as_trace(path) or path.suffix in ("", ".db")) and path.is_file()


def _is_named_as_trace(path: Path) -> bool:
    is_profile = nsys.is_named_as_profile(path) or xla.is_named_as_xplane(path)
    return is_profile or bool(_TRACE_NAME.search(path.name))


def _is_readable_trace(path: Path) -> bool:
    """An archive or a bomb that lies in the folder is no reason to refuse the folder."""
    try:
        return nsys.is_profile(path) or (bool(_TRACE_NAME.search(path.name)) and is_trace(path))
    except InputError:
        if ".json" in path.suffixes or (_is_named_as_trace(path) and not os.access(path, os.R_OK)):
            raise
        return False


def _find_traces(top: Path, recursive: bool) -> Iterator[Path]:
    """A folder's traces, or if it has none, its subfolders'. A record's own are left out.

    Traces bring along those of graph capture, from a subfolder with such a name.
    """
    entry_count = 0
    for parent, subfolders, names in os.walk(top):
        entry_count += len(names) + len(subfolders)
        if entry_count > MOST_FILES:
            raise InputError(f"{top} has over {MOST_FILES:,} files. Give the traces' own folder.")
        paths = [Path(parent, name) for name in sorted(names)]
        paths = [path for path in paths if _may_be_trace(path) and not folder.is_profile(path)]
        # JAX saves a part of each XPlane file as JSON too.
        xplanes = list(filter(xla.is_named_as_xplane, paths))
        paths = xplanes or paths
        traces = xplanes or list(filter(_is_readable_trace, paths))
        if traces:
            yield from traces
            # An empty file beside traces is one that was never written, and is named as such.
            yield from (p for p in paths if _is_named_as_trace(p) and not p.stat().st_size)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if xla.is_session_folder(Path(parent)):
            del subfolders[:-1]
        if traces:
            subfolders[:] = [name for name in subfolders if _CAPTURE_FOLDER in name.lower()]
        elif not recursive:
            subfolders.clear()
