"""What a call's autograd graph says about its work, without observing its operators.

The number of nodes is free to read, and changes when a branch starts or a layer is dropped. It also
changes for reasons that cost no FLOPs: transformers takes another path for a batch with no padding.
Such a call may be too rare to be caught by observation. So a graph with a new number of nodes is
walked once, and is priced like an observed one with the same matmuls and weights.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from flopsight.meter.hooks import autograd

_MATMUL_NODE = re.compile("(?i)mm|mv|dot|conv|attention|rnn|linear")
# A model with more kinds of graph than this has a loop or random depth, and is not walked again.
_MOST_WALKS = 24
# The same matmuls may have other sizes, so a graph is looked for in so many steps after its own.
_MOST_TRIES_TO_OBSERVE = 6


class KnownGraphs:
    """The graphs that one model's calls have made, each known by its number of nodes.

    The `familiar` ones need no more attention.
    """

    def __init__(self) -> None:
        self.familiar: set[int] = set()
        self._observed: set[int] = set()
        self._contents: dict[int, object] = {}
        self._tries_to_observe: Counter[int] = Counter()

    def add_observed(self, nodes: int) -> None:
        self._observed.add(nodes)
        self.familiar.add(nodes)

    def observed_alike(self, nodes: int) -> int:
        """The nodes of an observed graph with the same matmuls and weights, or else `nodes`."""
        if nodes in self._observed or nodes not in self._contents:
            return nodes
        alike = (n for n, contents in self._contents.items() if contents == self._contents[nodes])
        return next((other for other in alike if other in self._observed), nodes)

    def try_to_observe(self, nodes: int) -> bool:
        """After an unobserved call: whether to observe the next step, which may have its like."""
        if nodes in self.familiar or self.observed_alike(nodes) == nodes:
            return False
        self._tries_to_observe[nodes] += 1
        if self._tries_to_observe[nodes] >= _MOST_TRIES_TO_OBSERVE:
            self.familiar.add(nodes)
        return True

    def should_walk(self, nodes: int) -> bool:
        return nodes not in self._contents and len(self._contents) < _MOST_WALKS

    def add_walked(self, nodes: int, reached: Sequence[Any]) -> None:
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
        self._contents[nodes] = matmuls, weight_shapes, nodes - len(reached)
