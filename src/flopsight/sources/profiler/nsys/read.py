"""Reading an Nsight Systems profile into one `Trace` for each process and device."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from flopsight.core.counters import Gpu
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import plural
from flopsight.sources.profiler.gpu_samples import GpuSamples
from flopsight.sources.profiler.names import RANK_IN_FILE_NAME
from flopsight.sources.profiler.nsys.capture import ExportEvents
from flopsight.sources.profiler.nsys.cuda_events import DeviceKey
from flopsight.sources.profiler.nsys.database import open_export
from flopsight.sources.profiler.nsys.export import plain_database
from flopsight.sources.profiler.nsys.marks import find_marks
from flopsight.sources.profiler.nsys.modules import find_modules
from flopsight.sources.profiler.nsys.nccl import CollectiveLaunches
from flopsight.sources.profiler.nsys.nvtx_ranges import tag_operators
from flopsight.sources.profiler.trace import LEAST_WORK_SHARE, EventTable, Trace

_HOW_TO_RECORD_SHAPES = (
    "Record with `nsys profile --pytorch=autograd-shapes-nvtx`, or inside "
    "emit_nvtx(record_shapes=True)"
)


class _HostEvents(NamedTuple):
    """What one process did, which the traces of all its devices share."""

    runtime_calls: EventTable
    operators: EventTable
    marks: EventTable
    modules: EventTable
    collectives: CollectiveLaunches


def read_traces(path: Path) -> Iterator[Trace]:
    """The traces in the order of their devices. A trace's events are let go once it is taken."""
    with plain_database(path) as plain, open_export(plain, path) as export:
        capture = ExportEvents(export)
    keys = sorted(
        _working_devices(capture), key=lambda key: (key.device, capture.gpus.gpu_id(key), key)
    )
    findings = tuple(_findings(capture, keys, path))
    # In the name of a file with several devices, a rank is the machine's.
    named_rank = RANK_IN_FILE_NAME.search(path.name) if len(keys) == 1 else None
    hosts: dict[int, _HostEvents] = {}
    for index, key in enumerate(keys):
        host = hosts.pop(key.process, None) or _host_events(capture, key.process)
        if any(later.process == key.process for later in keys[index + 1 :]):
            hosts[key.process] = host
        yield Trace(
            source=str(path),
            device_events=host.collectives.describe(capture.devices.pop(key), capture.args),
            runtime_calls=host.runtime_calls,
            operators=host.operators,
            marks=host.marks,
            are_steps_guessed=True,
            modules=host.modules,
            names=list(capture.names.values),
            args=list(capture.args.values),
            rank=int(named_rank[1]) if named_rank else index,
            has_rank=named_rank is not None,
            card=capture.gpus.card(key),
            gpu_samples=_gpu_samples(capture, key, path),
            how_to_record_shapes=_HOW_TO_RECORD_SHAPES,
            findings=findings,
        )


def _working_devices(capture: ExportEvents) -> Iterator[DeviceKey]:
    """The pairs of a process and a device that are ranks.

    A rank may set up a context on GPU 0, and a helper process may run a few kernels on a rank's
    GPU. Either would pass for a rank that is all but idle.
    """
    gpu_ids = {key: capture.gpus.gpu_id(key) for key in capture.work_ns}
    for key, work_ns in capture.work_ns.items():
        most_ns = max(
            other_ns
            for other, other_ns in capture.work_ns.items()
            if other.process == key.process or gpu_ids[other] == gpu_ids[key]
        )
        if work_ns > LEAST_WORK_SHARE * most_ns:
            yield key


def _host_events(capture: ExportEvents, process: int) -> _HostEvents:
    names = capture.names.values
    calls, operators = capture.runtime_calls.pop(process), capture.ranges.pop(process)
    tag_operators(operators, names)
    marks = find_marks(operators, calls, names)
    modules = find_modules(operators, marks, capture.names)
    nccl_calls = capture.nccl_calls.pop(process, [])
    origin_ns = capture.clock.origin_ns
    collectives = CollectiveLaunches(nccl_calls, calls, names, capture.threads, origin_ns)
    return _HostEvents(calls, operators, marks, modules, collectives)


def _gpu_samples(capture: ExportEvents, key: DeviceKey, path: Path) -> GpuSamples | None:
    gpu_id, card = capture.gpus.gpu_id(key), capture.gpus.card(key)
    if gpu_id not in capture.metrics:
        return None
    name = f"{path.name} GPU {gpu_id}"
    gpu = Gpu(card=f"{path}/{gpu_id}", name=name, model=card.name if card else "")
    return GpuSamples(gpu, capture.metrics[gpu_id])


def _findings(capture: ExportEvents, reported: list[DeviceKey], path: Path) -> Iterator[Finding]:
    if dropped := capture.clock.dropped:
        yield Code.TRACE_DAMAGED.warning(
            message=f"{path.name} is damaged: it has {plural(dropped, 'event')} with impossible "
            "times, whose time is lost.",
            action="If the job was killed or the copy broke off, export or copy the trace again.",
        )
    gpus = {capture.gpus.gpu_id(key) for key in reported}
    if len(gpus) < len(reported):
        yield Code.SEVERAL_DEVICES.warning(
            message=f"{path.name} has {len(reported)} processes on {plural(len(gpus), 'GPU')}. "
            "Each is a rank here, and is shown as idle while another uses its GPU.",
            action="For the MFU, give --num-devices with the model and its batch.",
        )
    strays = [key for key, work_ns in capture.work_ns.items() if work_ns and key not in reported]
    if strays:
        devices = ", ".join(map(str, sorted({key.device for key in strays})))
        yield Code.SEVERAL_DEVICES.info(
            message=f"{path.name} has a few stray kernels on device {devices}, under 1% of the "
            "work of their process or their GPU. They are not counted as a rank.",
            action="If a rank runs them by mistake, call torch.cuda.set_device before any other "
            "CUDA call.",
        )
