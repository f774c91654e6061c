"""Events in a device's queue: when work ended there, learned later without waiting for it."""

from typing import Protocol

import torch


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end_event: "Event", /) -> float: ...


def has_events(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def record(device: torch.device) -> Event | None:
    """None while a CUDA graph is being captured, which the event would become part of."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    backend = getattr(torch, device.type)
    event = backend.Event(enable_timing=True)
    event.record(backend.current_stream(device))
    recorded: Event = event
    return recorded
