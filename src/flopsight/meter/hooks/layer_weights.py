"""Counting the weights of the layers that a call runs, at the cost of one lookup for each.

The count tells a model's branches apart. It is no exact number of parameters: a layer counts each
time it runs, and biases and embeddings are left out.
"""

from functools import partial
from typing import Any
from weakref import ref
from zlib import crc32

import torch
from torch import nn

# These run their submodules' weights without calling them, always or on a fast path.
_FUSED_LAYERS = (torch.jit.ScriptModule, nn.TransformerEncoderLayer, nn.MultiheadAttention)
# Small beside any matrix. One pair of graphs in so many has the same checksum.
_CHECKSUM_MODULUS = 251

# By the `id` of each layer that has run. A size is read once, because sharding changes it from
# moment to moment.
LAYER_SIZES: dict[int, int] = {}
_references: dict[int, ref[nn.Module]] = {}


class WeightCount:
    """The weights that one outermost call has run so far.

    `assumed` stands in for `seen` if the call replays a CUDA graph, in which no layer shows.
    There is no `__init__`, which Dynamo would take for the job's code.
    """

    seen: int = 0
    assumed: int | None = None
    has_compiled_graph: bool = False

    @property
    def total(self) -> int:
        return self.seen if self.assumed is None else self.assumed

    def add_layer(self, layer: object, inside: "WeightCount") -> None:
        """For a layer that ran as an outermost call, and had a count of its own."""
        self.seen += inside.seen
        if isinstance(layer, nn.Module):
            self.seen += LAYER_SIZES[id(layer)] if id(layer) in LAYER_SIZES else learn_size(layer)
        if inside.assumed is not None:
            self.assumed = inside.assumed


def learn_size(layer: nn.Module) -> int:
    """Add a layer that runs for the first time to `LAYER_SIZES`, and return its size."""
    try:
        size = _own_weights(layer)
    except Exception:  # No fault may reach the job, and a layer of unknown size still counts.
        size = 1
    _references[id(layer)] = ref(layer, partial(_forget, id(layer)))
    LAYER_SIZES[id(layer)] = size
    return size


def forget_sizes() -> None:
    """The job may have resized layers, as pruning does."""
    _references.clear()
    LAYER_SIZES.clear()


def _forget(layer_id: int, _: object) -> None:
    LAYER_SIZES.pop(layer_id, None)
    _references.pop(layer_id, None)


def _own_weights(layer: nn.Module) -> int:
    """The elements of the layer's own matrices.

    A module that only holds others counts 1, since a fused kernel may run them unseen.
    """
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return 0
    # FSDP 1 and quantized layers keep their matrix in another form.
    sides = vars(layer).get("in_features"), vars(layer).get("out_features")
    if isinstance(sides[0], int) and isinstance(sides[1], int):
        return sides[0] * sides[1]
    own = sum(map(matrix_size, layer.parameters(recurse=isinstance(layer, _FUSED_LAYERS))))
    if own or not layer._modules:
        return own
    return 0 if next(layer.parameters(), None) is None else 1


def size_of_graph(graph_module: Any) -> int:
    """Of one of Dynamo's graphs: each matrix counts once for every operator that uses it.

    Graphs that run the same weights in another order get another size, by a small checksum.
    """
    weights, operators = 0, []
    for node in graph_module.graph.nodes:
        value = node.meta.get("example_value")
        if node.op != "placeholder":
            if isinstance(value, torch.Tensor):
                operators.append(getattr(node.target, "__name__", node.op))
        elif isinstance(value, nn.Parameter) and all(type(size) is int for size in value.shape):
            weights += matrix_size(value) * len(node.users)
    if not weights:
        return 0
    return weights + crc32(" ".join(operators).encode()) % _CHECKSUM_MODULUS


def matrix_size(weight: torch.Tensor) -> int:
    """0 for a bias or a scale. ZeRO-3 leaves an empty tensor, and notes its shape on it."""
    if nn.parameter.is_lazy(weight):
        return 0
    shape: torch.Size = getattr(weight, "ds_shape", weight.shape)
    return shape.numel() if len(shape) > 1 else 0
