"""Matrices that only some calls use, and that run without a call of their own module.

An example is `F.linear(hidden, self.heads[task].weight)`. No layer shows it, but its gradient does.
A matrix is watched from the first observed backward pass that leaves its gradient as it was. Most
models have no such matrix, and then there is nothing to check.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import nn

from flopsight.meter.hooks import autograd, layer_weights
from flopsight.meter.live.weight_slots import WeightSlot, weight_slots

_MOST_WATCHED = 64

# For each weight, what changes when its gradient is set or added to.
GradientMarks = dict[WeightSlot, tuple[int, int] | None]


class ConditionalWeights:
    """One model's conditional weights. `watched` maps each to its number of elements."""

    def __init__(self, model: Callable[[], nn.Module | None]) -> None:
        self.watched: dict[WeightSlot, int] = {}
        self._model = model
        self._candidates: list[WeightSlot] | None = None

    def forget_structure(self, model: Callable[[], nn.Module | None]) -> None:
        self._model, self._candidates = model, None

    def marks_before_pass(self, called: Collection[int] | None) -> GradientMarks:
        """Before an observed pass, every matrix that might be conditional is looked at.

        `called` then has the `id` of each submodule in which the forward pass ran a matmul.
        """
        if called is None:
            return {slot: _gradient_mark(slot) for slot in self.watched}
        if self._candidates is None:
            watched = {slot.place for slot in self.watched}
            found = weight_slots(self._model())
            self._candidates = [slot for slot in found if slot.place not in watched]
        self._candidates = [slot for slot in self._candidates if _may_run_unseen(slot, called)]
        self.watched = {
            slot: size for slot, size in self.watched.items() if _may_run_unseen(slot, called)
        }
        return {slot: _gradient_mark(slot) for slot in (*self.watched, *self._candidates)}

    def update_after_pass(self, marks_before: GradientMarks) -> list[WeightSlot]:
        """Returns the watched matrices that the pass used. Those it left alone become watched."""
        used = []
        for slot, mark_before in marks_before.items():
            if _gradient_mark(slot) not in (None, mark_before):
                if slot in self.watched:
                    used.append(slot)
            elif slot not in self.watched and len(self.watched) < _MOST_WATCHED:
                weight = slot.weight()
                if weight is not None and weight.requires_grad:
                    self.watched[slot] = layer_weights.matrix_size(weight)
        return used

    def size_of(self, slots: Sequence[WeightSlot]) -> int:
        return sum(self.watched[slot] for slot in slots)


def nodes_that_use(slots: Sequence[WeightSlot], losses: Any) -> dict[WeightSlot, list[Any]]:
    """Walks the graph of `losses`, which takes about a microsecond for each node."""
    slot_of = {id(slot.weight()): slot for slot in slots}
    users: dict[WeightSlot, list[Any]] = {slot: [] for slot in slots}
    for node in autograd.graph_nodes(losses):
        for source, _ in node.next_functions:
            if slot := slot_of.get(id(getattr(source, "variable", None))):
                users[slot].append(node)
    return users


def _may_run_unseen(slot: WeightSlot, called: Collection[int]) -> bool:
    """False for a bias, an embedding, and the only matrix of a plain layer that is `called`."""
    weight, holder = slot.weight(), slot.holder()
    if not isinstance(weight, nn.Parameter) or not layer_weights.matrix_size(weight):
        return False
    if isinstance(holder, nn.Embedding):
        return False
    if id(holder) not in called or holder._modules:
        return True
    return sum(each is not None and each.ndim > 1 for each in holder._parameters.values()) > 1


def _gradient_mark(slot: WeightSlot) -> tuple[int, int] | None:
    weight = slot.weight()
    gradient = weight.grad if isinstance(weight, nn.Parameter) else None
    return None if gradient is None else (id(gradient), gradient._version)
