"""From the options of `report` to the run of counters that come with no job."""

from collections.abc import Sequence
from dataclasses import replace

from flopsight.analysis.run import Hardware, Run
from flopsight.api.given_speed import GivenSpeed, run_from_speed
from flopsight.api.request import Request
from flopsight.core import quantities
from flopsight.core.counters import Counters, Use
from flopsight.core.errors import InputError
from flopsight.core.ledger import Ledger
from flopsight.core.quantities import optional
from flopsight.hardware.catalogue import catalogue, find, printed
from flopsight.reports.results.benchmark import Benchmark


def own_device(counters: Counters, request: Request) -> str | None:
    """The part that all the GPUs say that they are."""
    known = catalogue(request.hardware.devices_file)
    parts = (printed(use.gpu.model, known) for use in counters.uses)
    found = {part.id if part else None for part in parts}
    return found.pop() if len(found) == 1 else None


def run_from_counters(counters: Counters, request: Request, benchmarks: Sequence[Benchmark]) -> Run:
    """With a model and a speed, the run has an MFU, as `calc` gives it."""
    busy_gpus = {use.gpu for use in counters.uses if use.idle_s < use.seconds}
    gpus = busy_gpus or {use.gpu for use in counters.uses}
    num_devices = request.sizes.get("num_devices") or len(gpus) or None
    device = request.hardware.device or own_device(counters, request)
    if request.subject.known != bool(request.step_s or request.rate):
        raise InputError(
            "to set an MFU against the counters, give the model (--model or --params) and its "
            "speed (--tokens-per-s, or --step-time and --tokens). Or give the job's log or record."
        )
    if not request.subject.known:
        entry = find(device, catalogue(request.hardware.devices_file)) if device else None
        hardware = Hardware(
            num_devices=num_devices,
            device=entry.id if entry else None,
            device_name=entry.name if entry else None,
            dtype=request.hardware.dtype,
        )
        return Run(model=Ledger(origin="counters", phase="unknown"), hardware=hardware)
    speed = GivenSpeed(
        num_devices=num_devices or 1,
        step_s=request.step_s,
        step_tokens=request.sizes.get("tokens"),
        tokens_per_s=optional(quantities.amount, request.rate, "--tokens-per-s"),
        global_batch=request.sizes.get("global_batch"),
    )
    return run_from_speed(
        speed,
        request.subject,
        request.workload,
        request.bytes,
        request.hardware._replace(device=device),
        benchmarks,
        request.convention,
    )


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
