"""Reading a model's weights at every step, with no reference to any of them.

A strong reference would keep a weight alive. A weak one makes `torch.utils.swap_tensors` raise, by
which `Module.to` moves the weights of FSDP2 and of quantized layers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor, nn


class WeightSlot(NamedTuple):
    """The place of a weight: a weak reference to the module that holds it, and its name there."""

    holder: Callable[[], Any]
    name: str

    def weight(self) -> Tensor | None:
        """None if it has gone, as when sharding or a parametrization has taken its place."""
        try:
            weight: Tensor | None = self.holder()._parameters[self.name]
        except (AttributeError, KeyError):
            return None
        return weight


def weight_slots(model: nn.Module | None) -> list[WeightSlot]:
    return [
        WeightSlot(ref(part), name)
        for part in (() if model is None else model.modules())
        for name, _ in part.named_parameters(recurse=False)
    ]


def trainable_flags(slots: Sequence[WeightSlot]) -> bytes:
    """One byte for each weight. One that has gone, or that `torch.func` has replaced, may train."""
    try:
        weights = [holder()._parameters[name] for holder, name in slots]
        return bytes([weight.requires_grad or type(weight) is Tensor for weight in weights])
    except (AttributeError, KeyError):
        return bytes([getattr(slot.weight(), "requires_grad", True) for slot in slots])
