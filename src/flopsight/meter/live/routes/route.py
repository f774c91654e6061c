"""The route that a call has taken through its model. It is read from every call, cheaply."""

from collections.abc import Collection
from typing import NamedTuple

# Any two routes lie on a line, and a third confirms it.
_ROUTES_TO_CONFIRM_A_LINE = 3
# A fit has two terms for the route. So many exact predictions are no chance, whatever the branches.
_ROUTES_TO_TRUST_ANY_FIT = 8


class Route(NamedTuple):
    """The elements of the weight matrices that a call ran, and the autograd nodes that it made.

    One or the other changes with a new branch, another head or a dropped layer.
    """

    weights: int
    nodes: int


def can_extrapolate_from(routes: Collection[Route]) -> bool:
    """Whether a fit that has predicted these routes can be expected to predict others.

    It can if they lie on one line along which the nodes grow, as when a loop or LayerDrop changes
    how often a block runs. A few heads say nothing of one more, which may run on other positions.
    """
    if len(routes) >= _ROUTES_TO_TRUST_ANY_FIT:
        return True
    if len(routes) < _ROUTES_TO_CONFIRM_A_LINE:
        return False
    first, *others = routes
    if any(route.nodes == first.nodes for route in others):
        return False
    slopes = {(route.weights - first.weights) / (route.nodes - first.nodes) for route in others}
    return len(slopes) == 1
