"""Where a meter's lines go: this rank's file of the record, and the sinks."""

import time
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from flopsight.analysis.records.live_figures import LiveTotals
from flopsight.core import exit_hooks
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.record import FindingLine, Interval, RankLog, Record, RecordLine
from flopsight.core.streams import standard_descriptors_reserved
from flopsight.meter.distributed import ranks
from flopsight.meter.faults import Faults
from flopsight.meter.sink_feed import Sink, SinkElection, SinkFeed
from flopsight.sources.record import folder
from flopsight.sources.record.format import ProvisionalEnd
from flopsight.sources.record.own_run import OwnRun, own_run
from flopsight.sources.record.writer import RecordWriter

_SINKS_AT_CLOSE_S = 1.0
_SINKS_AT_EXIT_S = 10.0
_OTHER_RANKS_S = 5.0
_PROVISIONAL_END_S = 0.25


class Outputs:
    """The record file and the sinks of one attempt on one rank.

    Ranks share a run, so under a launcher the record opens once the process group exists.
    """

    def __init__(
        self,
        log: RankLog,
        faults: Faults,
        out: Path | None,
        resume: bool | OwnRun,
        sinks: Sink | Iterable[Sink],
        on_open: Callable[[Path], None] | None = None,
    ) -> None:
        self._log, self._faults, self._out, self._on_open = log, faults, out, on_open
        self._own_run = own_run(resume)
        if ranks.restarts() > 0:
            self._own_run.resume = True
        self._sinks = [sinks] if callable(sinks) or isinstance(sinks, str) else list(sinks or ())
        self._feeds: list[SinkFeed] = []
        self._live: LiveTotals | None = None
        self._writer: RecordWriter | None = None
        self._opened = self._waited = False
        if ranks.identity().store or not ranks.group_is_expected():
            self._open()

    @property
    def path(self) -> Path | None:
        return self._writer.path if self._writer and self._writer.flush() else None

    def begin(self) -> None:
        """The first step has come, so the rank is known."""
        self._open()
        for sink in self._sinks:
            try:
                if not callable(sink):
                    raise InputError(f"{repr(sink)[:40]} cannot be called with the figures.")
                self._attach(sink)
            except Exception as error:
                self._sink_failed(sink, error)
        self._live = LiveTotals(self._log.rank, self._log.world_size) if self._feeds else None

    def _attach(self, sink: Any) -> None:
        """Start to feed a sink, if this is a rank that should.

        That is every rank for a sink that sets `every_rank`, and otherwise one. It is rank 0,
        unless the sink joins the job's own run and another rank has that, as Megatron's last does.
        """
        identity, election = ranks.identity(), None
        if getattr(sink, "every_rank", False):
            may_feed = True
        elif identity.store is not None and hasattr(sink, "sees_job_run"):
            election = SinkElection(identity, type(sink).__name__, sink.sees_job_run())
            may_feed = election.can_win
        else:
            may_feed = self._log.rank == 0
        if may_feed:
            with standard_descriptors_reserved():
                getattr(sink, "attach", lambda: None)()
            self._feeds.append(SinkFeed(sink, partial(self._sink_failed, sink), election))
        elif election:
            election.abstain()

    def write(self, line: RecordLine) -> None:
        if self._writer:
            self._writer.write(line)
        if self._live and isinstance(line, Interval):
            figures = self._live.add(self._log.basis, [line])
            for feed in self._feeds:
                feed.put(figures)

    def end_provisionally(self, end_s: float) -> None:
        """Mark the record as whole so far, and give it a moment to reach the file."""
        if self._writer:
            self._writer.write(ProvisionalEnd(end_s=end_s, provisional=True))
            self._writer.flush(_PROVISIONAL_END_S)

    def record(self, own_log: RankLog, closed: bool) -> Record | None:
        """The record with every rank's file. After the close, the others get a moment to end."""
        if not (path := self.path):
            return None
        if closed and own_log.world_size > 1 and not self._waited:
            self._waited = True
            folder.await_ends(path, _OTHER_RANKS_S)
        return folder.open_record([path.parent]).with_log(own_log)

    def open_at_last(self) -> None:
        """A job that never stepped still leaves a record."""
        if not self._opened:
            self._open()

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()
        if self._writer:
            self._writer.close()
        self._own_run.release()
        if not self._wait_for_sinks(_SINKS_AT_CLOSE_S):
            exit_hooks.at_exit(self._wait_at_exit)

    def _wait_at_exit(self) -> None:
        self._wait_for_sinks(_SINKS_AT_EXIT_S)

    def _wait_for_sinks(self, within_s: float) -> bool:
        deadline = time.monotonic() + within_s
        return all(feed.ended(deadline - time.monotonic()) for feed in self._feeds)

    def _open(self) -> None:
        identity, log = ranks.identity(), self._log
        if self._opened and identity.world_size in (1, log.world_size):
            return
        quorum = 1
        if self._writer:
            # The group was formed after the meter, by a launcher that gave no sign of it.
            self._discard(self._writer)
            if self._own_run.resume:
                # Until they have discarded their own files, the other ranks look like other jobs.
                quorum = identity.world_size
        self._opened, log.rank, log.world_size = True, identity.rank, identity.world_size
        if (out := self._out) is None:
            return
        agree = ranks.agreement(identity.store, "record", quorum)

        def decide() -> str:
            place = self._own_run.choose(out)
            if refused := self._own_run.refused:
                self._faults.note(_run_in_use(refused, place.folder))
            return f"{uuid.uuid4().hex[:12]} {place.attempt} {place.folder.name}"

        def find_place() -> folder.AttemptPlace:
            attempt_id, attempt, name = agree(decide).split(" ", 2)
            log.attempt_id = attempt_id if identity.store else None
            return folder.AttemptPlace(folder.chosen_run_folder(out, name), int(attempt))

        self._writer = writer = RecordWriter(
            find_place, log, self._record_failed, self._record_opened
        )
        self._faults.listener = lambda finding: writer.write(FindingLine(finding=finding))
        for finding in list(self._faults.findings.values()):
            writer.write(FindingLine(finding=finding))

    def _record_opened(self, path: Path) -> None:
        self._own_run.opened(path)
        if self._on_open:
            self._on_open(path)

    def _discard(self, writer: RecordWriter) -> None:
        writer.close()
        self._own_run.release()
        self._faults.findings.pop(Code.RUN_IN_USE, None)
        if writer.path:
            self._own_run.discard(writer.path)

    def _record_failed(self, error: Exception) -> None:
        action = "Free some disk space, or choose another `out`. meter.report() still has the run."
        self._faults.warn(
            Code.RECORD_FAILED, f"The record in {self._out} is cut short", error, action
        )

    def _sink_failed(self, sink: object, error: Exception) -> None:
        name = getattr(sink, "__name__", type(sink).__name__)
        action = "Check the sink's settings and its server. The record has every figure."
        if isinstance(error, ImportError):
            action = "Install the sink's library where the job runs. The record has every figure."
        self._faults.warn(
            Code.SINK_FAILED, f"The sink {name} did not receive some figures", error, action
        )


def _run_in_use(latest: Path, new: Path) -> Finding:
    return Code.RUN_IN_USE.warning(
        message=f"Another job was using {latest.name}, so this one did not resume it, and began "
        f"{new.name}.",
        action="Give each job its own `out`, or resume a run by its own folder.",
    )
