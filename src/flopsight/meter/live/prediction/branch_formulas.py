"""A cost formula for each branch that a model's calls take."""

from collections.abc import Callable
from copy import deepcopy

from flopsight.meter.live.cost.rates import Rates
from flopsight.meter.live.prediction.cost_formula import CostFormula
from flopsight.meter.live.prediction.size_range import SizeRange, Sizes, choices_in
from flopsight.meter.live.routes.route import Route

_MOST_BRANCHES = 16
# Until so many observed calls have followed the newest branch, the next call may bring another.
_CALLS_TO_SETTLE = 8


class BranchFormulas:
    """The formulas of one kind of call: one for each of its first branches, and one for them all.

    A branch is known by its route and by the arguments that may choose it. Its own
    formula holds again when it returns. The shared formula is for routes that grow with the work,
    as in a recurrent loop or with LayerDrop.
    """

    def __init__(self) -> None:
        self._shared = CostFormula()
        self._by_branch: dict[Sizes, CostFormula] = {}
        self._calls_since_new_branch = 0

    def learn(self, sizes: Sizes, rates: Rates, flops_of: Callable[[Rates], float]) -> None:
        branch = _branch_of(sizes)
        self._calls_since_new_branch += 1
        # Most models have one branch, so it uses the shared formula until a second appears.
        if not self._by_branch:
            self._by_branch[branch] = self._shared
        elif branch not in self._by_branch and len(self._by_branch) < _MOST_BRANCHES:
            if len(self._by_branch) == 1:
                self._shared = deepcopy(self._shared)
            self._by_branch[branch] = CostFormula()
            self._calls_since_new_branch = 0
        own = self._by_branch.get(branch, self._shared)
        own.learn(sizes, rates, flops_of)
        if own is not self._shared:
            self._shared.learn(sizes, rates, flops_of)

    def is_sure_of(self, sizes: Sizes, route_is_known: bool) -> bool:
        """Before a call its route is a guess, which is poor while new branches keep appearing."""
        if not (route_is_known or self._can_guess_route()):
            return False
        return self.formula_for(sizes, route_is_known).is_sure_of(sizes, route_is_known)

    def range_where_sure(self, route: Route) -> SizeRange | None:
        """Sizes that `is_sure_of` accepts before a call on this route, as a quicker test."""
        if not self._can_guess_route():
            return None
        own = self._by_branch.get((route,), self._shared)
        return self._shared.range_where_sure(route) or own.range_where_sure(route)

    def _can_guess_route(self) -> bool:
        if len(self._by_branch) <= 1 or self._calls_since_new_branch >= _CALLS_TO_SETTLE:
            return True
        return self._shared.holds_for_any_route()

    def formula_for(self, sizes: Sizes, route_is_known: bool = True) -> CostFormula:
        """The branch's own formula, unless the shared one knows such calls better."""
        if len(self._by_branch) <= 1:
            return self._shared
        own = self._by_branch.get(_branch_of(sizes), self._shared)
        if own is self._shared or own.is_sure_of(sizes, route_is_known):
            return own
        if self._shared.is_sure_of(sizes, route_is_known):
            return self._shared
        if own.holds_for_branch(sizes) or own.has_enough_samples_at(sizes):
            return own
        return self._shared


def _branch_of(sizes: Sizes) -> Sizes:
    return (*choices_in(sizes), sizes[-1])
