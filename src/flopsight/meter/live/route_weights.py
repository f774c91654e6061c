"""Counting the weights on a call's route. Which layers ran is known without observing the call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import nn

from flopsight.meter.live.weight_slots import WeightSlot, weight_slots

_MOST_SPARE_WEIGHTS = 64


@dataclass(frozen=True, kw_only=True, eq=False)
class CompiledGraph:
    """Stands for a graph among the layers that ran, since compiled code calls no submodule."""

    weights: int

    @classmethod
    def of(cls, graph_module: Any) -> "CompiledGraph":
        """A matrix among the graph's inputs counts once for each operator that uses it."""
        weights = 0
        for node in graph_module.graph.nodes:
            value = node.meta.get("example_value") if node.op == "placeholder" else None
            if isinstance(value, nn.Parameter) and all(type(size) is int for size in value.shape):
                weights += _matrix_size(value) * len(node.users)
        return cls(weights=weights)


class LayerWeights:
    """The size of each layer's own matrices, kept from the first time that the layer ran.

    Sharding changes the sizes from moment to moment, and a route must not change with them.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, int] = {}
        self._references: dict[int, ref[Any]] = {}
        self._latest_hash = self._latest_total = 0

    def total(self, layers: Sequence[Any]) -> int:
        """`layers` are the modules and the compiled graphs that a call ran, each time it did."""
        try:
            layers_hash = hash(tuple(layers))
        except TypeError:  # A module that is a dataclass has no hash.
            return self._sum(layers)
        if layers_hash != self._latest_hash:
            self._latest_hash, self._latest_total = layers_hash, self._sum(layers)
        return self._latest_total

    def _sum(self, layers: Sequence[Any]) -> int:
        by_id, total = self._by_id, 0
        for layer in layers:
            layer_id = id(layer)
            if layer_id not in by_id:
                by_id[layer_id] = _own_weights(layer)
                self._references[layer_id] = ref(layer, partial(self._forget, layer_id))
            total += by_id[layer_id]
        return total

    def has_run(self, layer: Any) -> bool:
        return id(layer) in self._by_id

    def _forget(self, layer_id: int, _: object) -> None:
        del self._by_id[layer_id], self._references[layer_id]


class _SpareWeight(NamedTuple):
    slot: WeightSlot
    size: int
    holder_ran_without_it: bool


class SpareWeights:
    """The trainable matrices of a model that its first backward pass gave no gradient.

    A later call may use one without calling a module, as in `F.linear(hidden, self.heads[task])`.
    Only its gradient shows that. Most models have none, and there is nothing to check.
    """

    def __init__(self, model: nn.Module | None, layers: LayerWeights) -> None:
        self._layers = layers
        spare, has_gradients = [], False
        for slot in weight_slots(model):
            weight = slot.weight()
            if not (isinstance(weight, nn.Parameter) and weight.requires_grad):
                continue
            if weight.grad is not None:
                has_gradients = True
            elif size := _matrix_size(weight):
                holder_ran = slot.holder() is model or layers.has_run(slot.holder())
                spare.append(_SpareWeight(slot, size, holder_ran))
        spare.sort(key=lambda weight: weight.size, reverse=True)
        # If no weight has a gradient, a sharding library keeps them elsewhere.
        self.weights = spare[:_MOST_SPARE_WEIGHTS] if has_gradients else []

    def total_in_use(self) -> int:
        """Of those that have a gradient now. One whose module has run since is counted there."""
        total = 0
        for slot, size, holder_ran_without_it in self.weights:
            weight = slot.weight()
            has_gradient = isinstance(weight, nn.Parameter) and weight.grad is not None
            if has_gradient and (holder_ran_without_it or not self._layers.has_run(slot.holder())):
                total += size
        return total


def _own_weights(layer: Any) -> int:
    if isinstance(layer, CompiledGraph):
        return layer.weights
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return 0
    # FSDP 1 and quantized layers keep their matrix in another form.
    sides = getattr(layer, "in_features", None), getattr(layer, "out_features", None)
    if isinstance(sides[0], int) and isinstance(sides[1], int):
        return sides[0] * sides[1]
    # TorchScript runs its submodules unseen.
    weights = layer.parameters(recurse=isinstance(layer, torch.jit.ScriptModule))
    return sum(map(_matrix_size, weights))


def _matrix_size(weight: torch.Tensor) -> int:
    """0 for a bias or a scale. ZeRO-3 leaves an empty tensor, and notes its shape on it."""
    if nn.parameter.is_lazy(weight):
        return 0
    shape: torch.Size = getattr(weight, "ds_shape", weight.shape)
    return shape.numel() if len(shape) > 1 else 0
