"""What a call's autograd graph says about its work, without observing its operators.

The number of nodes is free to read, and changes when a branch starts or a layer is dropped. It also
changes for reasons that cost no FLOPs: transformers takes another path for a batch with no padding.
Such a call may be too rare to be caught by observation. So a graph with a new number of nodes is
walked once. It is priced like an observed one that has the same matmuls and weights, if those
matmuls are as large, in proportion to the call's inputs.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, NamedTuple

import torch

from flopsight.meter.hooks import autograd
from flopsight.meter.live.size_range import Sizes

_MATMUL_NODE = re.compile("(?i)mm|mv|dot|conv|attention|rnn|linear")
# The nodes of layers, whose outputs grow in proportion to an input. Attention's scores do not.
_LINEAR_NODE = re.compile("(Addmm|Mm|Linear)Backward")
# A model with more kinds of graph than this has a loop or random depth, and is not walked again.
_MOST_WALKS = 24
# Graphs that look alike may differ in attention, so each is looked for in so many later steps.
_MOST_TRIES_TO_OBSERVE = 6


class _WalkedGraph(NamedTuple):
    """`contents` counts a graph's matmuls and weights.

    `rows_by_width` has the rows of each layer's output, in the order in which the layers ran.
    `input_counts` are what those rows may be in proportion to, such as sequences or tokens.
    """

    contents: object
    rows_by_width: dict[int, list[int]]
    input_counts: list[int]

    def is_like(self, other: "_WalkedGraph") -> bool:
        if self.contents != other.contents:
            return False
        counts = list(zip(self.input_counts, other.input_counts, strict=False))

        def in_proportion(rows: int, other_rows: int) -> bool:
            return any(rows * theirs == other_rows * ours for ours, theirs in counts)

        for width, rows in self.rows_by_width.items():
            other_rows = other.rows_by_width.get(width, [])
            if in_proportion(sum(rows), sum(other_rows)):
                continue  # Experts share the tokens unevenly, so only their sum is in proportion.
            if len(rows) != len(other_rows) or not all(map(in_proportion, rows, other_rows)):
                return False
        return True


class KnownGraphs:
    """The graphs that one model's calls have made, each known by its number of nodes.

    The `familiar` ones need be neither walked nor looked for again.
    """

    def __init__(self) -> None:
        self.familiar: set[int] = set()
        self._observed: set[int] = set()
        self._walked: dict[int, _WalkedGraph] = {}
        self._alike: dict[int, list[int]] = {}
        self._tries_to_observe: Counter[int] = Counter()

    def add_observed(self, nodes: int) -> None:
        self._observed.add(nodes)
        self.familiar.add(nodes)

    def observed_alike(self, nodes: int) -> int:
        """The nodes of an observed graph with the same matmuls and weights, or else `nodes`."""
        if nodes in self._observed:
            return nodes
        return next((each for each in self._alike.get(nodes, ()) if each in self._observed), nodes)

    def try_to_observe(self, nodes: int) -> bool:
        """After an unobserved call: whether to observe the next step, which may have its like."""
        if nodes in self.familiar or self.observed_alike(nodes) == nodes:
            return False
        self._tries_to_observe[nodes] += 1
        if self._tries_to_observe[nodes] >= _MOST_TRIES_TO_OBSERVE:
            self.familiar.add(nodes)
        return True

    def should_walk(self, nodes: int) -> bool:
        return nodes not in self._walked and len(self._walked) < _MOST_WALKS

    def add_walked(self, nodes: int, reached: Sequence[Any], sizes: Sizes) -> None:
        """`reached` are those of a call's `nodes` that a backward pass is about to run."""
        matmuls: Counter[str] = Counter()
        weight_shapes: Counter[torch.Size] = Counter()
        for node in reached:
            if autograd.is_custom_function(node):
                matmuls[type(node).__name__] += 1
            elif found := _MATMUL_NODE.search(node.name()):
                matmuls[found[0].lower()] += 1
            for source, _ in node.next_functions:
                if isinstance(getattr(source, "variable", None), torch.nn.Parameter):
                    weight_shapes[source.variable.shape] += 1
        contents = matmuls, weight_shapes, nodes - len(reached)
        graph = _WalkedGraph(contents, _rows_by_width(reached), _input_counts(sizes))
        self._alike[nodes] = [each for each, other in self._walked.items() if graph.is_like(other)]
        for each in self._alike[nodes]:
            self._alike[each].append(nodes)
        self._walked[nodes] = graph


def _rows_by_width(nodes: Sequence[Any]) -> dict[int, list[int]]:
    """A convolution's channels are its width, and its output positions its rows."""
    rows_by_width = defaultdict(list)
    for node in sorted(nodes, key=lambda node: node._sequence_nr()):
        is_convolution = node.name().startswith("ConvolutionBackward")
        if is_convolution or _LINEAR_NODE.match(node.name()):
            output = node._input_metadata[0]
            if not output.is_nested_tensor:
                shape = list(output.shape)
                width = shape.pop(1 if is_convolution else -1)
                rows_by_width[width].append(prod(shape))
    return rows_by_width


def _input_counts(sizes: Sizes) -> list[int]:
    """1, and for each input the products of its leading dimensions."""
    shapes = [size for size in sizes if isinstance(size, tuple)]
    return [1, *(count for shape in shapes for count in accumulate(shape, mul))]
