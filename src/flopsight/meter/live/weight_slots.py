"""Reading a model's weights at every step, with no reference to any of them.

A strong reference would keep a weight alive. A weak one makes `torch.utils.swap_tensors` raise, by
which `Module.to` moves the weights of FSDP2 and of quantized layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import ref

from torch import Tensor, nn


@dataclass(frozen=True, slots=True, eq=False)
class WeightSlot:
    """The place of a weight: a weak reference to the module that holds it, and its name there."""

    holder: Callable[[], Any]
    name: str

    @property
    def place(self) -> tuple[int, str]:
        return id(self.holder()), self.name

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
    """A byte for each weight: 1 if it may train, as a missing or a `torch.func` weight may."""
    try:
        weights = [slot.holder()._parameters[slot.name] for slot in slots]
    except (AttributeError, KeyError):
        weights = [slot.weight() for slot in slots]
    return bytes([each is None or each.requires_grad or type(each) is Tensor for each in weights])
