"""`watch`: the MFU and MBU of a live inference server, from its metrics."""

import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from flopsight.analysis.analyze import analyze
from flopsight.analysis.runs.serving import read_stretch, timeline_point
from flopsight.api import served
from flopsight.api.evidence_kinds import refuse_unused
from flopsight.api.options.declaration import Option, with_options
from flopsight.api.options.shared import (
    INFERENCE,
    Convention,
    File,
    HardwareKeywords,
    InferenceParallel,
    MemoryKeywords,
    ModelKeywords,
    ModelSource,
    Number,
    ServingExpertParallel,
    Unpack,
)
from flopsight.api.report_options import read_report_options
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import optional
from flopsight.core.record import EndLine, FindingLine, RankLog, RecordLine, ServingBasis
from flopsight.reports.report import Report
from flopsight.reports.results.serving import ServingPoint
from flopsight.sources.record import folder
from flopsight.sources.record.writer import RecordWriter
from flopsight.sources.serving import servers
from flopsight.sources.serving.endpoint import MetricsEndpoint, MetricsUnavailable

TOKEN = "FLOPSIGHT_SERVER_TOKEN"
_DEFAULT_INTERVAL_S = 2.0
_SHORTEST_INTERVAL_S = 0.05
_LONGEST_INTERVAL_S = 3600
_DEFAULT_PATIENCE_S = 60.0


class _ServerKeywords(HardwareKeywords, ModelKeywords, MemoryKeywords, total=False):
    """What a server's metrics do not say."""

    model: ModelSource
    context: Annotated[Number, Option("N", "the mean length of the sequences in decode", INFERENCE)]
    num_devices: Annotated[
        Number,
        Option(
            "N",
            "the number of devices of all the server's engines (default: --tp for each engine)",
            INFERENCE,
            aliases=("-n",),
        ),
    ]
    tp: InferenceParallel
    ep: ServingExpertParallel
    convention: Convention


@with_options
def watch(
    url: str,
    *,
    duration: Annotated[
        Number, Option("S", "how long to watch, such as 30 or 5min (default: until Ctrl-C)")
    ] = None,
    interval: Annotated[
        Number, Option("S", "the seconds between two polls of the server (default: 2)")
    ] = None,
    patience: Annotated[
        Number, Option("S", "the seconds to wait for a server that does not answer (default: 60)")
    ] = None,
    out: Annotated[
        File, Option("DIR", "where to keep the record (the command uses flopsight-runs)")
    ] = None,
    served_name: Annotated[
        str | None, Option("NAME", "the model to watch, if the server has several")
    ] = None,
    on_poll: Callable[[ServingPoint | None], object] | None = None,
    **options: Unpack[_ServerKeywords],
) -> Report:
    """Watch the vLLM, SGLang or llama.cpp server at `url`, and judge it against its own ceiling.

    It returns after `duration`, at Ctrl-C, or once the server has been away for `patience`.
    `on_poll` is given each stretch, or None if the server did not answer. A record is kept only if
    there is an `out`. Bad input, or no answer at the start, raises `InputError`.
    """
    schedule = _read_schedule(duration, interval, patience)
    report_options = read_report_options(options)
    refuse_unused(report_options.given, served.inference_kinds(None, report_options))
    with closing(MetricsEndpoint(url, os.environ.get(TOKEN))) as endpoint:

        def poll() -> servers.ServerReading:
            return servers.read(endpoint.text(), endpoint.shown, served_name)

        try:
            basis = served.apply_options(_describe_server(poll(), endpoint.shown), report_options)
            served.refuse_engines_too_small(basis)
            # Counting the model took time, so the first stretch begins at a reading of its own.
            first_reading = poll()
        except MetricsUnavailable as error:
            raise InputError(
                f"{endpoint.shown} gives no metrics ({error}). {error.remedy}"
            ) from None
        watcher = _ServerWatcher(basis, first_reading, out, report_options.convention, on_poll)
        watcher.follow(poll, schedule)
    # The other options are in the record's basis already.
    remaining = {"convention": report_options.convention, "bench": report_options.benchmarks}
    record = watcher.record
    run = served.run_from_inference(record.log, record.close(), read_report_options(remaining))
    return analyze(run)


@dataclass(frozen=True, kw_only=True)
class _PollSchedule:
    duration_s: float
    interval_s: float
    patience_s: float


def _read_schedule(duration: Number, interval: Number, patience: Number) -> _PollSchedule:
    duration_s = optional(quantities.seconds, duration, "--duration") or float("inf")
    interval_s = optional(quantities.seconds, interval, "--interval")
    interval_s = interval_s or min(_DEFAULT_INTERVAL_S, duration_s)
    patience_s = optional(quantities.seconds, patience, "--patience") or _DEFAULT_PATIENCE_S
    if not _SHORTEST_INTERVAL_S <= interval_s <= min(duration_s, _LONGEST_INTERVAL_S):
        raise InputError("--interval must be 50 ms to an hour, and no longer than --duration.")
    return _PollSchedule(duration_s=duration_s, interval_s=interval_s, patience_s=patience_s)


def _describe_server(first: servers.ServerReading, server: str) -> ServingBasis:
    assumptions = [served.AS_CONFIGURED]
    if not first.attention_tp:
        assumptions.insert(0, served.ONE_DEVICE)
    tp = first.attention_tp or 1
    if not first.sees_the_cache:
        assumptions.append(
            "The server has shown no cache hits, so every prompt token counts as computed."
        )
    if first.lumpy:
        assumptions.append(
            "The server counts tokens only as requests end, so watch it long enough for many to "
            "finish."
        )
    return ServingBasis(
        engine=first.engine,
        server=server,
        served_name=first.model,
        engines=first.engines,
        devices=first.engines * tp,
        tp=tp,
        ep=first.engines * tp if first.attention_tp else None,
        dp_attention=bool(first.attention_tp),
        # vLLM's data-parallel ranks split the experts, with expert parallelism or without it.
        pools_experts=first.engine == "vllm" and first.engines > 1,
        lumpy=first.lumpy,
        assumptions=tuple(assumptions),
    )


class _ServerWatcher:
    """Polls a server, and records the work that it did between each two readings."""

    def __init__(
        self,
        basis: ServingBasis,
        first_reading: servers.ServerReading,
        out: File,
        convention: str | None,
        on_poll: Callable[[ServingPoint | None], object] | None,
    ) -> None:
        self._basis = basis
        self._convention = convention
        self._on_poll = on_poll
        self._differ = servers.ServedTracker(first_reading)
        self._started = time.monotonic()
        self._last_answer_s = 0.0
        self._is_away = False
        self.record = _WatchRecord(out)
        self.record.add(basis)

    def follow(self, poll: Callable[[], servers.ServerReading], schedule: _PollSchedule) -> None:
        """Returns at the schedule's end, at Ctrl-C, or when the server has gone or changed."""
        interval_s = schedule.interval_s
        with suppress(KeyboardInterrupt):
            while (now_s := self._elapsed_s()) < schedule.duration_s - interval_s / 2:
                # Polls fall on multiples of the interval, and at least a quarter of it from now.
                time.sleep(interval_s - (now_s + interval_s / 4) % interval_s + interval_s / 4)
                try:
                    reading = poll()
                except (MetricsUnavailable, InputError) as error:
                    self._note_absence(error)
                    if self._elapsed_s() - self._last_answer_s > schedule.patience_s:
                        break
                    continue
                if self._is_another_server(reading):
                    changed = (
                        "The server now has a different model or more engines, so the watch ended."
                    )
                    self.record.warn_once(Code.SERVER_CHANGED, changed, "Watch it again.")
                    break
                self._add_reading(reading)
        end_s = self._elapsed_s() if self._is_away else self._last_answer_s
        self.record.add(EndLine(end_s=round(end_s, 6)))

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._started

    def _is_another_server(self, reading: servers.ServerReading) -> bool:
        basis = self._basis
        return reading.engines > basis.engines or reading.model not in (None, basis.served_name)

    def _note_absence(self, error: Exception) -> None:
        message = f"The server stopped answering: {error}".rstrip(".") + "."
        self.record.warn_once(Code.SERVER_AWAY, message)
        self._is_away = True
        if self._on_poll:
            self._on_poll(None)

    def _add_reading(self, reading: servers.ServerReading) -> None:
        now_s = self._elapsed_s()
        if self._is_away:
            # The time in which it gave no answer is left out.
            self._differ = servers.ServedTracker(reading)
            self._is_away = False
        elif line := self._differ.since(reading, now_s, now_s - self._last_answer_s):
            self.record.add(line)
            if self._differ.restarts:
                self.record.warn_once(Code.SERVER_RESTARTED, "The server's counters were reset.")
            if self._on_poll:
                stretch = read_stretch(self._basis, line)
                self._on_poll(timeline_point(self._basis, [stretch], self._convention))
        self._last_answer_s = now_s


class _WatchRecord:
    """The record of a watch. It is kept in memory, and also written if there is an `out`."""

    def __init__(self, out: File) -> None:
        self.log = RankLog(started=time.time())
        self._writer: RecordWriter | None = None
        if out is None:
            return
        try:
            place = folder.new_run(Path(out).expanduser())
        except OSError as error:
            raise InputError(f"cannot write to {out}: {error.strerror}. Change --out.") from None
        self._writer = RecordWriter(lambda: place, self.log, self._on_write_error)

    def _on_write_error(self, error: Exception) -> None:
        action = (
            "Free some disk space, or choose another --out. This report still covers the whole "
            "time."
        )
        self.warn_once(Code.RECORD_FAILED, f"The record is cut short: {error}.", action)

    def add(self, line: RecordLine) -> None:
        self.log.add(line)
        if self._writer:
            self._writer.write(line)

    def warn_once(self, code: Code, message: str, action: str = "") -> None:
        action = action or (
            "Look at the server's log. The figures cover only the time that was observed."
        )
        if all(finding.code != code for finding in self.log.findings):
            self.add(FindingLine(finding=code.warning(message, action)))

    def close(self) -> str | None:
        """Returns the folder that it was written to, if there is one."""
        if self._writer is None:
            return None
        self._writer.close()
        return str(self._writer.path.parent) if self._writer.path else None
