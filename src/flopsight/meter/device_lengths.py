"""Sequence lengths from tensors, in operations that never make the host wait for a device."""

from collections.abc import Sequence

import torch

from flopsight.meter import device_events
from flopsight.meter.batches import are_ascending
from flopsight.pytorch.patching import is_capturing_cuda_graph, reads_unrecorded


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own shard: operating on the whole could start a collective."""
    local: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return local.detach()


def sequence_lengths(
    mask: torch.Tensor | None, positions: torch.Tensor | None, rows: int, width: int
) -> torch.Tensor:
    """A row of lengths for each row of the batch, with zeros where it has no more sequences."""
    if mask is not None:
        mask = _local(mask).reshape(rows, -1)
        if positions is None and mask.dtype == torch.bool:
            return mask.sum(1, keepdim=True)
        real, segment = (mask != 0).long(), mask.long().clamp(0, width)
    if positions is not None:
        places = _local(positions).reshape(-1, width).expand(rows, width)
        if mask is None:
            real = torch.ones_like(places, dtype=torch.long)
            segment = torch.zeros_like(real)
        places = places.to(real.device)
        restarts = (places <= places.roll(1, 1)) & are_ascending(places, real != 0)
        segment = segment + restarts.cumsum(1)
    bins = width + 1 if mask is None or positions is None else 2 * (width + 1)
    return real.new_zeros(rows, bins).scatter_add_(1, segment, real)


def flat_positions(
    positions: torch.Tensor, mask: torch.Tensor | None, rows: int, padding: int
) -> torch.Tensor:
    """A copy, which has `padding` wherever the mask is 0."""
    places = _local(positions).reshape(-1, positions.shape[-1]).expand(rows, -1)
    if mask is None or mask.device != places.device:
        return places.clone().flatten()
    return places.masked_fill(_local(mask).reshape(rows, -1) == 0, padding).flatten()


@reads_unrecorded
def on_host(lengths: torch.Tensor, by_row: bool) -> list[int]:
    """Each row's total, or else every sequence."""
    return (lengths.sum(1) if by_row else lengths[lengths > 0]).tolist()


class Transfer:
    """One copy of many tensors to the host, which runs behind the job's own work.

    During the capture of a CUDA graph it is neither started nor asked after.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._shapes = [tensor.shape for tensor in tensors]
        self._unsent = tensors
        if not is_capturing_cuda_graph():
            self._send()

    @reads_unrecorded
    def _send(self) -> None:
        tensors, self._unsent = self._unsent, ()
        device = tensors[0].device
        joined = torch.cat([_local(tensor).to(device, torch.long).flatten() for tensor in tensors])
        self._host = joined.to("cpu", non_blocking=device_events.has_events(device))
        self._done = (
            device_events.record_event(device) if device_events.has_events(device) else None
        )

    def has_arrived(self, wait: bool) -> bool:
        if is_capturing_cuda_graph():
            return False
        if self._unsent:
            self._send()
        if self._done and wait:
            self._done.synchronize()
        return wait or self._done is None or self._done.query()

    @reads_unrecorded
    def tensors(self) -> list[torch.Tensor]:
        parts = self._host.split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]
