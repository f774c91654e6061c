"""From the options of `report` to the report of counters that come with no job."""

from dataclasses import fields, replace
from typing import Any

from flopsight.analysis.utilization import Evidence, score
from flopsight.api.calc import calc
from flopsight.api.request import Request
from flopsight.core.counters import Counters, Use
from flopsight.core.errors import InputError
from flopsight.core.ledger import Ledger
from flopsight.hardware.catalogue import catalogue, find, printed
from flopsight.reports.result import Report
from flopsight.reports.results.evidence import CounterReport


def own_device(counters: Counters, request: Request) -> str | None:
    """The part that all the GPUs say that they are."""
    known = catalogue(request.hardware.devices_file)
    parts = (printed(use.gpu.model, known) for use in counters.uses)
    found = {part.id if part else None for part in parts}
    return found.pop() if len(found) == 1 else None


def alone(counters: Counters, request: Request, options: dict[str, Any]) -> CounterReport:
    """With a model and a speed, MFU is as `calc` gives it."""
    busy = {use.gpu for use in counters.uses if use.idle_s < use.seconds}
    devices = request.sizes.get("num_devices") or len(busy or {use.gpu for use in counters.uses})
    device = request.hardware.device or own_device(counters, request)
    given = {name: value for name, value in options.items() if value not in (None, False)}
    if request.subject.known != bool(given.keys() & {"step_time", "tokens_per_s"}):
        raise InputError(
            "to set an MFU against the counters, give the model (--model or --params) and its "
            "speed (--tokens-per-s, or --step-time and --tokens). Or give the job's log or record."
        )
    if request.subject.known:
        for name in (
            "claimed_mfu",
            "clock_mhz",
            "rated_clock_mhz",
            "sustained_tflops",
            "tp",
            "pp",
            "job_name",
            "gpus",
        ):
            given.pop(name, None)
        given |= {"device": device, "num_devices": devices or None}
        report = calc(**given)
    else:
        evidence = Evidence(
            ledger=Ledger(origin="counters", phase="unknown"),
            counts={},
            time_s=1,
            num_devices=1,
            peak=None,
        )
        part = find(device, catalogue(request.hardware.devices_file)) if device else None
        report = replace(
            score(evidence),
            num_devices=devices or None,
            device=part.id if part else None,
            device_name=part.name if part else None,
            dtype=request.hardware.dtype,
        )
    return CounterReport(**{each.name: getattr(report, each.name) for each in fields(Report)})


def chosen(counters: Counters, request: Request) -> Counters:
    """Those of --job-name and --gpus. A table that names no device is of --device alone."""
    uses, (jobs, gpus) = counters.uses, (_words(request.job_name), _words(request.gpus))
    for option, wanted, name_of in (("--job-name", jobs, _job), ("--gpus", gpus, _index)):
        if absent := [word for word in wanted if word not in map(name_of, uses)]:
            known = ", ".join(list(dict.fromkeys(filter(None, map(name_of, uses))))[:12])
            raise InputError(
                f"{option}: the counters have no {absent[0][:60]!r}. They have {known or 'none'}."
            )
        uses = tuple(use for use in uses if not wanted or name_of(use) in wanted)
    measured = {name or request.hardware.device or "": p for name, p in counters.measured.items()}
    return replace(counters, uses=uses, measured=measured, chosen=bool(jobs or gpus))


def _words(given: object) -> list[str]:
    many = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return [word.strip() for each in many for word in str(each).split(",") if word.strip()]


def _job(use: Use) -> str:
    return use.job[0] if use.job else ""


def _index(use: Use) -> str:
    return use.gpu.name.partition(" instance")[0].rpartition(" ")[2]
