"""The routes that a model's calls have taken, and which of them do the same work.

A route also changes for reasons that cost no FLOPs: transformers makes other autograd nodes for a
batch with no padding. Such a call may be too rare to be caught by observation. So the graph of a
new route is walked once. It is priced like an observed one that ran the same weights and has the
same matmuls, if those matmuls are as large, in proportion to the call's inputs.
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
from flopsight.meter.live.prediction.size_range import Sizes
from flopsight.meter.live.routes.route import Route

_MATMUL_NODE = re.compile("(?i)mm|mv|dot|conv|attention|rnn|linear")
# The nodes of layers, whose outputs grow in proportion to an input. Attention's scores do not.
_LINEAR_NODE = re.compile("(Addmm|Mm|Linear)Backward")
# A model with more kinds of graph than this has a loop or random depth, and is not walked again.
_MOST_WALKS = 24
# Graphs that look alike may differ in attention, so each is looked for in so many later steps.
_MOST_TRIES_TO_OBSERVE = 6
# A route that no formula predicts after so many observed calls is estimated, and not waited for.
_MOST_CALLS_TO_LEARN = 8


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


class KnownRoutes:
    """The routes of one model. The `familiar` ones need be neither walked nor looked for again."""

    def __init__(self) -> None:
        self.familiar: set[Route] = set()
        # The weights of the layers that the latest observed call ran.
        self.latest_layer_weights = 0
        self._observed: Counter[Route] = Counter()
        self._walked: dict[Route, _WalkedGraph] = {}
        self._alike: dict[Route, list[Route]] = {}
        self._tries_to_observe: Counter[Route] = Counter()

    def add_observed(self, route: Route, conditional_weights: int, was_predicted: bool) -> None:
        """Note an observed call. Its route is familiar once a formula has predicted such a call.

        The route holds its `conditional_weights`, which show only after the backward pass.
        """
        self._observed[route] += 1
        self.latest_layer_weights = route.weights - conditional_weights
        if was_predicted or self._observed[route] >= _MOST_CALLS_TO_LEARN:
            self.familiar |= {route, Route(self.latest_layer_weights, route.nodes)}

    def observed_alike(self, route: Route) -> Route:
        """An observed route with the same matmuls and weights, or else `route`."""
        if route in self._observed:
            return route
        return next((each for each in self._alike.get(route, ()) if each in self._observed), route)

    def should_look_for(self, route: Route) -> bool:
        """Whether to observe the next step, after a priced call on an unfamiliar route.

        A route that needs no more looking for becomes familiar.
        """
        if self.observed_alike(route) == route:  # It was observed, or a rule covers it.
            self.familiar.add(route)
            return False
        self._tries_to_observe[route] += 1
        if self._tries_to_observe[route] >= _MOST_TRIES_TO_OBSERVE:
            self.familiar.add(route)
        return True

    def should_walk(self, route: Route) -> bool:
        return route not in self._walked and len(self._walked) < _MOST_WALKS

    def add_walked(self, route: Route, reached: Sequence[Any], sizes: Sizes) -> None:
        """`reached` are those of a call's nodes that a backward pass is about to run."""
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
        contents = matmuls, weight_shapes, route.weights, route.nodes - len(reached)
        graph = _WalkedGraph(contents, _rows_by_width(reached), _input_counts(sizes))
        self._alike[route] = [each for each, other in self._walked.items() if graph.is_like(other)]
        for each in self._alike[route]:
            self._alike[each].append(route)
        self._walked[route] = graph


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
