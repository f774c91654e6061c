"""CUDA and XPU timing events, which time device work without blocking the host."""

from typing import Protocol

import torch


class Event(Protocol):
    """Torch's event, whose `elapsed_time` is in milliseconds."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end_event: "Event", /) -> float: ...


def has_events(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def record_event(device: torch.device) -> Event | None:
    """None while a CUDA graph is being captured, which the event would become part of."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    backend = getattr(torch, device.type)
    event = backend.Event(enable_timing=True)
    event.record(backend.current_stream(device))
    recorded: Event = event
    return recorded
