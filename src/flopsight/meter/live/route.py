"""The route that a call has taken through its model. It is read from every call, cheaply."""

from collections.abc import Collection
from typing import NamedTuple

# Any two routes lie on a line, and a third confirms it.
_ROUTES_OF_A_LINE = 3
_ROUTES_OF_ANY_RULE = 8


class Route(NamedTuple):
    """The number of `weights` in the layers that a call ran, and of the autograd `nodes` it made.

    One or the other changes with a new branch, another head or a dropped layer.
    """

    weights: int
    nodes: int


def show_a_rule(routes: Collection[Route]) -> bool:
    """Whether a fit that has predicted these routes can be expected to predict others.

    It can if they differ only in how often one block ran, as in a loop or with LayerDrop. A few
    heads say nothing of one more, which may run on other positions or without gradients.
    """
    if len(routes) >= _ROUTES_OF_ANY_RULE:
        return True
    if len(routes) < _ROUTES_OF_A_LINE:
        return False
    first, *others = routes
    if any(route.nodes == first.nodes for route in others):
        return False
    slopes = {(route.weights - first.weights) / (route.nodes - first.nodes) for route in others}
    return len(slopes) == 1
