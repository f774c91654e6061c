"""All that is read from one export, held until each device's trace is made."""

import numpy as np

from flopsight.core.errors import InputError
from flopsight.sources.profiler.nsys import cuda_events, database, gpu_metrics, nccl, nvtx_ranges
from flopsight.sources.profiler.nsys.cuda_events import DeviceKey
from flopsight.sources.profiler.nsys.database import Export
from flopsight.sources.profiler.nsys.event_store import CaptureClock, EventStore, Numbering
from flopsight.sources.profiler.nsys.gpus import MachineGpus
from flopsight.sources.profiler.trace import EventArgs, EventTable, Tag


class ExportEvents:
    """An export's events. Each table is read once, however many processes it has."""

    def __init__(self, export: Export) -> None:
        self.names = Numbering[str]()
        self.args = Numbering(EventArgs())
        self.threads = Numbering[int]()
        self.clock = CaptureClock()
        device_events = EventStore(self.clock)
        self.runtime_calls = EventStore(self.clock)
        self.ranges = EventStore(self.clock)

        cuda_events.read_device_events(export, device_events, self.names)
        if not device_events.owners():
            raise _no_gpu_work(export)
        cuda_events.read_runtime_calls(export, self.runtime_calls, self.names, self.threads)
        nvtx_ranges.read_ranges(export, self.ranges, self.names, self.args, self.threads)
        self.devices = {
            DeviceKey.of_owner(owner): device_events.pop(owner) for owner in device_events.owners()
        }
        self.work_ns = {key: _work_ns(events) for key, events in self.devices.items()}
        if not any(self.work_ns.values()):
            if self.clock.dropped:
                raise export.damaged("its kernels have impossible times")
            raise _no_gpu_work(export)
        has_nccl = any(name.startswith("nccl") for name in self.names.values)
        self.nccl_calls = nccl.read_calls(export) if has_nccl else {}
        self.gpus = MachineGpus(export)
        gpu_ids = set(map(self.gpus.gpu_id, self.devices))
        self.metrics = gpu_metrics.read_metrics(export, gpu_ids, self.clock.origin_ns)


def _work_ns(events: EventTable) -> int:
    """The time of a device's kernels and graphs, summed without a column of durations."""
    is_work = events.tag != Tag.COPY
    return int(np.subtract(events.end.sum(where=is_work), events.start.sum(where=is_work)))


def _no_gpu_work(export: Export) -> InputError:
    if not any(map(export.has, database.TABLES)):
        return InputError(
            f"{export.source} is a SQLite database, but not an Nsight Systems export: it has no "
            f"table such as {database.KERNELS}. Give the file that `nsys export --type sqlite` "
            "writes. If this one holds a job's metrics, export their table as CSV."
        )
    return InputError(
        f"{export.source} has no GPU kernel that took any time. Record with `nsys profile "
        "--trace=cuda,nvtx`, and check that the capture range is reached while the job runs."
    )
