"""The profile formats that are read. Each reader yields one `Trace` for each device."""

from collections.abc import Iterator
from pathlib import Path

from flopsight.sources.profiler import kineto
from flopsight.sources.profiler.nsys import read as nsys
from flopsight.sources.profiler.nsys.recognition import is_report_or_database
from flopsight.sources.profiler.trace import Trace
from flopsight.sources.profiler.xla.recognition import is_xplane


def read_file(path: Path) -> Iterator[Trace]:
    if is_report_or_database(path):
        return nsys.read_traces(path)
    if is_xplane(path):
        from flopsight.sources.profiler.xla import read as xla

        return xla.read_traces(path)
    return kineto.read_traces(path)
