"""Reading many traces, in parallel where that pays, into one profile."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from flopsight.core.errors import InputError
from flopsight.core.file_opening import display_name
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import plural
from flopsight.reports.progress import with_progress_bar
from flopsight.sources.profiler import workers
from flopsight.sources.profiler.formats import read_file
from flopsight.sources.profiler.graphs import GraphCapture, captures_without_replays
from flopsight.sources.profiler.kernel_names import KernelClassifier
from flopsight.sources.profiler.merge import merge
from flopsight.sources.profiler.profile import Profile, WindowRequest
from flopsight.sources.profiler.summary import TraceSummary, summarise

# Less than this on disk is read before a process could start.
_SMALL_BYTES = 2**20
_MOST_PROCESSES = 8


@dataclass(frozen=True, kw_only=True)
class TraceReadOptions:
    """The options for reading traces. `executor`, `dask` or `jobs` says where they are read."""

    window: WindowRequest
    classes: KernelClassifier
    jobs: int | None = None
    dask: str | None = None
    executor: Executor | None = None


@dataclass
class _FileResult:
    """What a worker found in one file: the summary of each device, or captures, or an error."""

    summaries: list[TraceSummary] = field(default_factory=list)
    captures: list[GraphCapture] = field(default_factory=list)
    error: InputError | None = None


def _read_one(
    path: Path,
    source: str,
    classes: KernelClassifier,
    window: WindowRequest,
    captures: Sequence[GraphCapture] | None,
) -> _FileResult:
    """A worker's task. `source` is the path as the user gave it, for messages.

    With no `captures`, a trace that captures graphs and replays none gives those and no summary.
    """
    result = _FileResult()
    try:
        for trace in read_file(path):
            if captures is None and (found := captures_without_replays(trace)):
                result.captures += found
            else:
                summary = summarise(trace, classes, window, captures or ())
                result.summaries.append(replace(summary, source=source))
    except InputError as error:
        result.error = InputError(str(error).replace(str(path), source))
    except RecursionError:
        message = f"{source} has an event that is nested too deeply. Export it again."
        result.error = InputError(message)
    return result


def read_profile(
    paths: Sequence[Path], reading: TraceReadOptions, pp: int | None, *, needed: bool
) -> tuple[Profile | None, list[Finding]]:
    """Read and merge the traces of one job, which has `pp` pipeline stages if that is known.

    A trace that cannot be read gives a finding, unless traces are `needed` and none is left.
    """
    with _executor(paths, reading) as executor:
        job = _JobReader(paths, reading, executor)
        profile = merge(job.summaries(), pp)
        if job.capture_files:
            # Which files hold captures is known only now, so the others are read again with them.
            others = [path for path in paths if path not in job.capture_files]
            captures = list(dict.fromkeys(job.captures))
            job = _JobReader(others or paths, reading, executor, captures)
            profile = merge(job.summaries(), pp)
    if not job.errors:
        return profile, []
    first = min(job.errors, key=str)
    if profile is None and needed:
        raise first
    return profile, [
        Code.TRACE_UNREAD.warning(
            message=f"{plural(len(job.errors), 'trace')} of {len(paths)} could not be read: "
            f"{first}",
            action="The report covers the other traces. Export or copy the trace again.",
        )
    ]


class _JobReader:
    """One pass over a job's files, which notes their errors and their captures on the way."""

    def __init__(
        self,
        paths: Sequence[Path],
        reading: TraceReadOptions,
        executor: Executor | None,
        captures: Sequence[GraphCapture] | None = None,
    ) -> None:
        self.errors: list[InputError] = []
        self.captures: list[GraphCapture] = []
        self.capture_files: set[Path] = set()
        self._executor = executor
        read = partial(_read_one, classes=reading.classes, window=reading.window, captures=captures)
        self._tasks = {path: partial(read, path.absolute(), display_name(path)) for path in paths}

    def summaries(self) -> Iterator[TraceSummary]:
        for path, result in with_progress_bar(self._results(), len(self._tasks), "reading traces"):
            if result.error:
                self.errors.append(result.error)
            if result.captures and not result.summaries:
                self.captures += result.captures
                self.capture_files.add(path)
            yield from result.summaries

    def _results(self) -> Iterator[tuple[Path, _FileResult]]:
        if self._executor is None:
            yield from ((path, task()) for path, task in self._tasks.items())
            return
        pending = {self._executor.submit(task): path for path, task in self._tasks.items()}
        try:
            for future in as_completed(pending):
                yield pending.pop(future), future.result()
        finally:
            for future in pending:
                future.cancel()


def _executor(
    paths: Sequence[Path], reading: TraceReadOptions
) -> AbstractContextManager[Executor | None]:
    if reading.executor:
        return nullcontext(reading.executor)
    if reading.dask:
        return workers.dask_executor(reading.dask)
    count = min(len(paths), reading.jobs or _default_jobs(paths))
    return workers.WorkerPool(count) if count > 1 else nullcontext()


def _default_jobs(paths: Sequence[Path]) -> int:
    if sum(path.stat().st_size for path in paths) < _SMALL_BYTES:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_PROCESSES)
