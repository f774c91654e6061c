"""A dump of hardware counters, read and scored with the options of `report`."""

from collections.abc import Callable
from dataclasses import replace

from flopsight.analysis.run import Hardware, Run
from flopsight.api.given_speed import GivenSpeed, run_from_speed
from flopsight.api.report_options import ReportOptions
from flopsight.core.counters import Counters, GpuUsage
from flopsight.core.errors import InputError
from flopsight.core.ledger import Ledger
from flopsight.hardware.catalogue import catalogue, find, find_printed_name
from flopsight.sources.input_files import InputFiles

_MOST_NAMES_SHOWN = 12


def read_dump(files: InputFiles, options: ReportOptions) -> Counters | None:
    """The counters of --job-name and --gpus. A table that names no device is of --device."""
    if not files.counters:
        return None
    from flopsight.sources.counters.read import read_counters

    counters = read_counters(files.counters)
    uses = _select(counters.uses, "--job-name", options.job_names, _job_name)
    uses = _select(uses, "--gpus", options.gpus, _gpu_index)
    device = options.hardware.device or ""
    measured = {name or device: points for name, points in counters.measured.items()}
    is_chosen = bool(options.job_names or options.gpus)
    return replace(counters, uses=uses, measured=measured, chosen=is_chosen)


def _select(
    uses: tuple[GpuUsage, ...], option: str, wanted: list[str], name_of: Callable[[GpuUsage], str]
) -> tuple[GpuUsage, ...]:
    if not wanted:
        return uses
    names = list(dict.fromkeys(filter(None, map(name_of, uses))))
    if absent := [name for name in wanted if name not in names]:
        shown = ", ".join(names[:_MOST_NAMES_SHOWN]) or "none"
        raise InputError(f"{option}: the counters have no {absent[0][:60]!r}. They have {shown}.")
    return tuple(use for use in uses if name_of(use) in wanted)


def _job_name(use: GpuUsage) -> str:
    return use.job[0] if use.job else ""


def _gpu_index(use: GpuUsage) -> str:
    return use.gpu.name.partition(" instance")[0].rpartition(" ")[2]


def common_device(counters: Counters, options: ReportOptions) -> str | None:
    """The catalogue's id of the device that all the GPUs say that they are."""
    known = catalogue(options.hardware.devices_file)
    entries = (find_printed_name(use.gpu.model, known) for use in counters.uses)
    ids = {entry.id if entry else None for entry in entries}
    return ids.pop() if len(ids) == 1 else None


def score_counters(counters: Counters, options: ReportOptions) -> Run:
    """The run of counters alone. With a model and a speed, it has an MFU, as `calc` gives it."""
    busy_gpus = {use.gpu for use in counters.uses if use.idle_s < use.seconds}
    gpus = busy_gpus or {use.gpu for use in counters.uses}
    num_devices = options.num_devices or len(gpus) or None
    device = options.hardware.device or common_device(counters, options)
    if options.model.is_known != bool(options.step_s or options.tokens_per_s):
        raise InputError(
            "to set an MFU against the counters, give the model (--model or --params) and its "
            "speed (--tokens-per-s, or --step-time and --tokens). Or give the job's log or record."
        )
    if not options.model.is_known:
        entry = find(device, catalogue(options.hardware.devices_file)) if device else None
        hardware = Hardware(
            num_devices=num_devices,
            device=entry.id if entry else None,
            device_name=entry.name if entry else None,
            dtype=options.hardware.dtype,
        )
        return Run(model=Ledger(origin="counters", phase="unknown"), hardware=hardware)
    speed = GivenSpeed(
        num_devices=num_devices or 1,
        step_s=options.step_s,
        step_tokens=options.tokens,
        tokens_per_s=options.tokens_per_s,
        global_batch=options.global_batch,
    )
    return run_from_speed(
        speed,
        options.model,
        options.workload,
        options.memory,
        options.hardware._replace(device=device),
        options.benchmarks,
        options.convention,
    )
