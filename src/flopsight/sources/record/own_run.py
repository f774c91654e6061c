"""Which run a job writes to, when other jobs may use the same `out` folder."""

from contextlib import suppress
from pathlib import Path

from flopsight.sources.record import folder, locks
from flopsight.sources.record.folder import AttemptPlace
from flopsight.sources.record.format import has_end
from flopsight.sources.record.launch import LaunchIndex

# The attempts that this process wrote to. Other ranks of them may be slower to close.
_attempts_written: set[AttemptPlace] = set()


class OwnRun:
    """The run of one job. Its first attempt picks the run, and every later one continues it.

    The first attempt starts a new run. With `resume` it continues the latest, unless another job
    is using that one.
    """

    def __init__(self, resume: bool) -> None:
        self.resume = resume
        # The run that was to be resumed, if another job had it.
        self.refused: Path | None = None
        self._run: Path | None = None
        self._locked_runs: list[Path] = []

    def choose(self, out: Path) -> AttemptPlace:
        """The place of the attempt that begins now. One rank chooses for all."""
        self.refused = None
        if place := self._next_attempt():
            return place
        if place := self._resume_place(out):
            if self._claim(place):
                return place
            self.refused = place.folder
        return folder.new_run(out)

    def opened(self, record: Path) -> None:
        """This rank has created its file. The run is in use until `release`."""
        self._run = record.parent
        _attempts_written.add(folder.place_of(record))
        self._lock(record.parent)

    def release(self) -> None:
        """Let other jobs resume the run."""
        while self._locked_runs:
            locks.release(self._locked_runs.pop())

    def discard(self, record: Path) -> None:
        """Remove a file that was opened too early, and its run if nothing else is in it."""
        self._run = None
        _attempts_written.discard(folder.place_of(record))
        with suppress(OSError):
            record.unlink()
            if not folder.holds_record(record.parent):
                locks.remove_files(record.parent)
                record.parent.rmdir()

    def _next_attempt(self) -> AttemptPlace | None:
        return folder.next_attempt(self._run) if self._run else None

    def _resume_place(self, out: Path) -> AttemptPlace | None:
        return folder.resume_place(out) if self.resume else None

    def _claim(self, place: AttemptPlace) -> bool:
        """Lock a run in order to resume it. Returns False if another job is using it."""
        is_ours = AttemptPlace(place.folder, place.attempt - 1) in _attempts_written
        return self._lock(place.folder, only_if_free=not is_ours)

    def _lock(self, run: Path, only_if_free: bool = False) -> bool:
        is_locked = locks.hold(run, only_if_free=only_if_free)
        if is_locked:
            self._locked_runs.append(run)
        return is_locked


class LaunchedRun(OwnRun):
    """The run of a `flopsight run` command, as one of the command's processes sees it.

    `resume_at` is where `--resume` pointed at the launch. If another job has taken that attempt
    since, the run is that job's.
    """

    def __init__(
        self, index: LaunchIndex, resume_at: AttemptPlace | None, process_started: float
    ) -> None:
        super().__init__(resume=resume_at is not None)
        self._index, self._resume_at = index, resume_at
        self._earlier_records = set(index.records(before=process_started))

    @property
    def is_later_process(self) -> bool:
        """Whether the command had a record before this process started."""
        return bool(self._earlier_records)

    def opened(self, record: Path) -> None:
        super().opened(record)
        self._index.add(record)

    def _next_attempt(self) -> AttemptPlace | None:
        if place := super()._next_attempt():
            return place
        # Processes that train side by side, as in a sweep, are not attempts of one run.
        for record in reversed(self._index.records()):
            if record in self._earlier_records or has_end(record):
                return folder.next_attempt(record.parent)
        return None

    def _resume_place(self, out: Path) -> AttemptPlace | None:
        return self._resume_at

    def _claim(self, place: AttemptPlace) -> bool:
        return folder.next_attempt(place.folder) == place and super()._claim(place)


def own_run(resume: bool | OwnRun) -> OwnRun:
    """A meter's `resume` option is a flag, or the run of a job that outlasts the meter."""
    return resume if isinstance(resume, OwnRun) else OwnRun(resume)
