"""The meter's clock. The host runs ahead of an accelerator, so there a time has an event too."""

import sys
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flopsight.meter.device_events import Event

Clock = Callable[[], float]


class DeviceMark(float):
    """The host's time, with the event that says when the device came as far."""

    __slots__ = ("event",)
    event: "Event"


def device_clock(record: Callable[[], "Event | None"]) -> Clock:
    def mark() -> float:
        moment = DeviceMark(perf_counter())
        if (event := record()) is None:
            return float(moment)
        moment.event = event
        return moment

    return mark


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, which a query of an event would invalidate."""
    if "torch" not in sys.modules:
        return False
    from flopsight.pytorch.patching import is_capturing_cuda_graph

    return is_capturing_cuda_graph()


def reached(mark: float, wait: bool) -> bool:
    """Whether the device has come as far as `mark`."""
    if not isinstance(mark, DeviceMark):
        return True
    if wait:
        mark.event.synchronize()
        return True
    return mark.event.query()


def between(start: float, end: float) -> float:
    """Seconds from one moment to a later one. Both must have been reached."""
    if start is end:
        return 0.0
    if isinstance(start, DeviceMark) and isinstance(end, DeviceMark):
        return start.event.elapsed_time(end.event) / 1000
    return end - start
