"""A dump of hardware counters, read and scored with the options of `report`."""

from dataclasses import replace

from flopsight.analysis.counters import labelled_jobs
from flopsight.analysis.run import Hardware, Run
from flopsight.api.given_speed import GivenSpeed, run_from_speed
from flopsight.api.report_options import ReportOptions
from flopsight.core.counters import Counters
from flopsight.core.errors import InputError
from flopsight.core.ledger import Ledger
from flopsight.hardware.catalogue import catalogue, find, find_printed_name
from flopsight.sources.input_files import InputFiles
from flopsight.sources.profiler.profile import Profile


def read_dump(files: InputFiles, options: ReportOptions) -> Counters | None:
    """The counters of --job-name and --gpus. A table that names no device is of --device."""
    if not files.counters:
        return None
    from flopsight.sources.counters.job_samples import GpuChoice
    from flopsight.sources.counters.read import read_counters

    counters = read_counters(files.counters, GpuChoice(options.job_names, options.gpus))
    device = options.hardware.device or ""
    measured = {name or device: points for name, points in counters.measured.items()}
    return replace(counters, measured=measured)


def sampled_by_profiler(profile: Profile | None) -> Counters | None:
    """The GPU metrics in a profile, which are of its own devices and window."""
    if not (profile and profile.gpu_uses):
        return None
    sources = tuple(dict.fromkeys(profile.traces))
    return Counters(sources=sources, tool="Nsight Systems", uses=profile.gpu_uses, chosen=True)


def common_device(counters: Counters, options: ReportOptions) -> str | None:
    """The catalogue's id of the device that all the GPUs say that they are."""
    known = catalogue(options.hardware.devices_file)
    entries = (find_printed_name(use.gpu.model, known) for use in counters.uses)
    ids = {entry.id if entry else None for entry in entries}
    return ids.pop() if len(ids) == 1 else None


def score_counters(counters: Counters, options: ReportOptions) -> Run:
    """The run of counters alone. With a model and a speed, it has an MFU, as `calc` gives it."""
    gpus = {use.gpu for use in counters.uses}
    count_doubt = counters.count_doubt or labelled_jobs.count_doubt(counters)
    num_devices = options.num_devices
    if gpus and not (num_devices or count_doubt):
        num_devices = len(gpus)
    device = options.hardware.device or common_device(counters, options)
    if options.model.is_known != bool(options.step_s or options.tokens_per_s):
        raise InputError(
            "to compare an MFU with the counters, give the model (--model or --params) and its "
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
    if count_doubt and not num_devices:
        raise InputError(
            f"an MFU needs the job's number of GPUs: give --num-devices. {count_doubt.message} "
            f"{count_doubt.action}"
        )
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
