"""A live inference server, by its metrics."""

import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

from flopsight.analysis.analyze import analyze
from flopsight.analysis.runs.serving import read_stretch, timeline_point
from flopsight.api.hardware_options import read_benchmarks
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
    Unpack,
)
from flopsight.api.request import read_request
from flopsight.api.served import AS_CONFIGURED, ONE_DEVICE, rebased, run_from_inference
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import optional
from flopsight.core.record import End, Line, Note, RankLog, Serving
from flopsight.reports.report import Report
from flopsight.reports.results.serving import ServingPoint
from flopsight.sources.record import folder
from flopsight.sources.record.writer import Writer
from flopsight.sources.serving import servers
from flopsight.sources.serving.endpoint import Away, Endpoint

TOKEN = "FLOPSIGHT_SERVER_TOKEN"
_INTERVAL_S, _SHORTEST_S, _PATIENCE_S = 2.0, 0.05, 60.0


class _ServerKeywords(HardwareKeywords, ModelKeywords, MemoryKeywords, total=False):
    """What a server's metrics do not say."""

    model: ModelSource
    context: Annotated[Number, Option("N", "the mean length of the sequences in decode", INFERENCE)]
    num_devices: Annotated[
        Number,
        Option(
            "N",
            "devices of all the server's engines (default: one copy's for each)",
            INFERENCE,
            aliases=("-n",),
        ),
    ]
    tp: InferenceParallel
    convention: Convention


@with_options
def watch(
    url: str,
    *,
    duration: Annotated[
        Number, Option("S", "how long to watch: 30, 5min (default: until Ctrl-C)")
    ] = None,
    interval: Annotated[Number, Option("S", "seconds between polls (default: 2)")] = None,
    patience: Annotated[
        Number, Option("S", "seconds to wait for a server that is away (default: 60)")
    ] = None,
    out: Annotated[
        File, Option("DIR", "where to keep the record (command line default: flopsight-runs)")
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
    longest_s = optional(quantities.seconds, duration, "--duration") or float("inf")
    every_s = optional(quantities.seconds, interval, "--interval") or min(_INTERVAL_S, longest_s)
    patience_s = optional(quantities.seconds, patience, "--patience") or _PATIENCE_S
    if not _SHORTEST_S <= every_s <= min(longest_s, 3600):
        raise InputError("--interval must be 50 ms to an hour, and no longer than --duration.")
    request = read_request(options)
    held = read_benchmarks(request.bench)
    with closing(Endpoint(url, os.environ.get(TOKEN))) as endpoint:

        def poll() -> servers.Reading:
            return servers.read(endpoint.text(), endpoint.shown, served_name)

        try:
            basis = rebased(_basis(poll(), endpoint.shown), request, held)
            # Counting the model took time, so the first stretch begins now.
            differ, start = servers.Differ(poll()), time.monotonic()
        except Away as error:
            raise InputError(
                f"{endpoint.shown} gives no metrics ({error}). {error.remedy}"
            ) from None
        record = _Record(out)
        record.add(basis)
        last_s, away = 0.0, False
        with suppress(KeyboardInterrupt):
            while (now_s := time.monotonic() - start) < longest_s - every_s / 2:
                time.sleep(every_s - (now_s + every_s / 4) % every_s + every_s / 4)
                try:
                    reading, now_s = poll(), time.monotonic() - start
                except (Away, InputError) as error:
                    record.note(
                        Code.SERVER_AWAY, f"The server stopped answering: {error}".rstrip(".") + "."
                    )
                    away = True
                    if on_poll:
                        on_poll(None)
                    if time.monotonic() - start - last_s > patience_s:
                        break
                    continue
                if reading.engines > basis.engines or reading.model not in (
                    None,
                    basis.served_name,
                ):
                    changed = "The server has another model or more engines, so the watch ended."
                    record.note(Code.SERVER_CHANGED, changed, "Watch it again.")
                    break
                if away:
                    differ, away = servers.Differ(reading), False
                elif line := differ.since(reading, now_s, now_s - last_s):
                    record.add(line)
                    if differ.restarts:
                        record.note(Code.SERVER_RESTARTED, "The server's counters began again.")
                    if on_poll:
                        on_poll(
                            timeline_point(basis, [read_stretch(basis, line)], request.convention)
                        )
                last_s = now_s
        record.add(End(end_s=round(time.monotonic() - start if away else last_s, 6)))
    # The other options are in the record's basis already.
    request = read_request({"convention": request.convention})
    return analyze(run_from_inference(record.log, record.close(), request, held))


def _basis(first: servers.Reading, server: str) -> Serving:
    said = [ONE_DEVICE, AS_CONFIGURED]
    if not first.sees_the_cache:
        said.append("The server has shown no cache hits, so every prompt token counts as computed.")
    if first.lumpy:
        said.append("It counts tokens only as requests end, so watch it for many requests' time.")
    return Serving(
        engine=first.engine,
        server=server,
        served_name=first.model,
        engines=first.engines,
        devices=first.engines,
        lumpy=first.lumpy,
        assumptions=tuple(said),
    )


class _Record:
    def __init__(self, out: str | os.PathLike[str] | None) -> None:
        self.log, self._writer = RankLog(started=time.time()), None
        if out is not None:
            try:
                place = folder.new_run(Path(out).expanduser())
            except OSError as error:
                raise InputError(
                    f"cannot write to {out}: {error.strerror}. Change --out."
                ) from None
            self._writer = Writer(lambda: place, self.log, self._failed)

    def _failed(self, error: Exception) -> None:
        action = "Free some space, or choose another --out. This report has the whole time."
        self.note(Code.RECORD_FAILED, f"The record is cut short: {error}.", action)

    def add(self, line: Line) -> None:
        self.log.add(line)
        if self._writer:
            self._writer.write(line)

    def note(self, code: Code, message: str, action: str = "") -> None:
        action = action or "Look at the server's log. The figures are of the time that was seen."
        if all(each.code != code for each in self.log.findings):
            self.add(Note(finding=code.warning(message, action)))

    def close(self) -> str | None:
        if self._writer:
            self._writer.close()
        return str(self._writer.path.parent) if self._writer and self._writer.path else None
