"""Where records live: `OUT/run-0001/attempt-1.rank-0.jsonl`. Nothing is ever overwritten."""

import glob
import os
import re
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.file_opening import COMPRESSED_SUFFIX, cannot_read, display_name
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.record import RankLog, Record
from flopsight.core.streams import open_above_standard
from flopsight.sources.record.format import has_end, read_rank

TRACE_SUFFIX = ".pt.trace.json.gz"
XPLANE_SUFFIX = ".xplane.pb"
_PROFILE_SUFFIXES = (TRACE_SUFFIX, XPLANE_SUFFIX)
_RUN = re.compile(r"run-(\d+)")
_FILE = re.compile(rf"attempt-(\d+)\.rank-(\d+)\.jsonl{COMPRESSED_SUFFIX}")


class AttemptPlace(NamedTuple):
    """A run's folder, and the number of one attempt. Each restart of a job is a new attempt."""

    folder: Path
    attempt: int


def _runs(out: Path) -> dict[int, Path]:
    """The run folders in `out`, by number and in order."""
    runs = [(int(match[1]), p) for p in out.iterdir() if (match := _RUN.fullmatch(p.name))]
    return dict(sorted(runs))


def _files(folder: Path) -> list[Path]:
    """A run's record files. A compressed one counts unless the plain one is there too."""
    paths = [p for p in folder.iterdir() if _FILE.fullmatch(p.name)] if folder.is_dir() else []
    names = {path.name for path in paths}
    return [path for path in paths if path.stem not in names]


def _is_run(folder: Path) -> bool:
    return bool(_RUN.fullmatch(folder.name) and _files(folder))


def holds_record(path: Path) -> bool:
    return any(map(_files, (path, *_runs(path).values())))


def is_named_as_record(path: Path) -> bool:
    return bool(_FILE.fullmatch(path.name))


def is_profile(path: Path) -> bool:
    """Whether this is a trace that was saved beside its record."""
    if not path.name.endswith(_PROFILE_SUFFIXES):
        return False
    record = _record_of(path)
    return record.exists() or any(path.parent.glob(f"{glob.escape(record.name)}.*"))


def _profiles_of(record: Path) -> list[Path]:
    plain = record.with_suffix("") if record.stem.endswith(".jsonl") else record
    return [plain.with_suffix(suffix) for suffix in _PROFILE_SUFFIXES]


def _record_of(profile: Path) -> Path:
    stem = profile.name.removesuffix(TRACE_SUFFIX).removesuffix(XPLANE_SUFFIX)
    return profile.with_name(f"{stem}.jsonl")


def latest_profiles(record: Record) -> list[Path]:
    """The traces of the last attempt that saved any."""
    attempts = {path: place_of(_record_of(path)).attempt for path in map(Path, record.profiles)}
    last = max(attempts.values(), default=0)
    return [path for path, attempt in attempts.items() if attempt == last]


def _attempt_and_rank(path: Path) -> tuple[int, int]:
    match = _FILE.fullmatch(path.name)
    return (int(match[1]), int(match[2])) if match else (1, 0)


def place_of(record: Path) -> AttemptPlace:
    return AttemptPlace(record.parent, _attempt_and_rank(record)[0])


def new_run(out: Path) -> AttemptPlace:
    """Make the folder of a new run. If `out` is itself a run, the new one goes beside it."""
    if _is_run(out):
        out = out.parent
    out.mkdir(parents=True, exist_ok=True)
    number = max(_runs(out), default=0)
    while True:
        number += 1
        try:
            (folder := out / f"run-{number:04}").mkdir()
        except FileExistsError:
            continue
        return AttemptPlace(folder, 1)


def next_attempt(run: Path) -> AttemptPlace | None:
    """The attempt after the run's last, or None if it has no record."""
    attempts = [place_of(path).attempt for path in _files(run)]
    return AttemptPlace(run, max(attempts) + 1) if attempts else None


def resume_place(out: Path) -> AttemptPlace | None:
    """The next attempt of the latest run in `out`, or of `out` itself if that is a run."""
    if not out.is_dir():
        return None
    for run in (out, *reversed(_runs(out).values())):
        if place := next_attempt(run):
            return place
    return None


def chosen_run_folder(out: Path, name: str) -> Path:
    """The folder of the run that was chosen in `out`, here or on another machine."""
    if name == out.name and (_files(out) or _RUN.fullmatch(name)):
        return out
    return (out.parent if _is_run(out) else out) / name


def create(place: AttemptPlace, rank: int) -> tuple[Path, int]:
    """Open a rank's file. If that exists, the job has restarted, and this is a later attempt."""
    place.folder.mkdir(parents=True, exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
    attempt = place.attempt
    while True:
        path = place.folder / f"attempt-{attempt}.rank-{rank}.jsonl"
        try:
            return path, open_above_standard(path, flags)
        except FileExistsError:
            attempt += 1


def open_record(paths: Sequence[Path]) -> Record:
    """The run that `paths` hold: an `out` folder's latest, a run's folder, or its files.

    Several folders are one run's parts, as gathered from machines that share no disk.
    """
    attempts: dict[int, dict[int, Path]] = {}
    findings: list[Finding] = []
    for given in paths:
        try:
            files = _files_to_report(given, findings)
        except OSError as error:
            raise cannot_read(given, error) from None
        for path in files:
            attempt, rank = _attempt_and_rank(path)
            other = attempts.setdefault(attempt, {}).setdefault(rank, path)
            if not other.samefile(path):
                raise _different_runs(other, path)
    ordered = [[ranks[rank] for rank in sorted(ranks)] for _, ranks in sorted(attempts.items())]
    profiles = (each for files in ordered for path in files for each in _profiles_of(path))
    return Record(
        source=display_name(ordered[0][0].parent),
        attempts=[partial(_read_attempt, files) for files in ordered],
        findings=tuple(findings),
        profiles=tuple(str(path) for path in profiles if path.exists()),
    )


def _read_attempt(files: list[Path]) -> Iterator[RankLog]:
    """Read the ranks' files one at a time, and check that they are of one job."""
    file_of_job: dict[tuple[str | None, int], Path] = {}
    for path in files:
        if log := read_rank(path):
            file_of_job.setdefault((log.attempt_id, log.world_size), path)
            if len(file_of_job) > 1:
                raise _different_runs(*file_of_job.values())
            yield log
            del log  # So that only one is in memory at a time.


def _different_runs(one: Path, other: Path) -> InputError:
    return InputError(f"{one} and {other} are records of different runs. Report one at a time.")


def await_ends(file: Path, within_s: float, ignored: Sequence[Path] = ()) -> None:
    """Wait a little for every file of the same attempt to have its last line."""
    deadline = time.monotonic() + within_s
    waiting = [p for p in _files(file.parent) if place_of(p) == place_of(file) and p not in ignored]
    while time.monotonic() < deadline:
        waiting = [path for path in waiting if not has_end(path, or_provisional=True)]
        if not waiting:
            return
        time.sleep(0.02)


def _files_to_report(path: Path, findings: list[Finding]) -> list[Path]:
    """The record files at a path. Choosing the latest of several runs adds to `findings`."""
    if not path.is_dir():
        path.stat()
        return [path]
    if files := _files(path):
        return files
    runs = [folder for folder in _runs(path).values() if _files(folder)]
    if not runs:
        inner = sorted({p.parent.parent.name for p in path.glob("*/run-*/attempt-*.jsonl")})
        hint = "Give the `out` folder of a meter, a folder of traces or of logs, or a file."
        if inner:
            hint = f"Choose one of its folders: {', '.join(inner[:8])}."
        raise InputError(f"{display_name(path)} holds no record, trace or log. {hint}")
    if len(runs) > 1:
        earlier = display_name(runs[-2])
        findings.append(
            Code.LATEST_RUN.info(
                message=f"{display_name(path)} holds {len(runs)} runs. This is the latest, "
                f"{runs[-1].name}.",
                action=f"For an earlier one, give its own folder, such as {earlier}.",
            )
        )
    return _files(runs[-1])
