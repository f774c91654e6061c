"""The experts of a mixture in an observed call, and how much of their work was needed.

Some implementations run every expert on every token, or pad each expert's tokens. The router's
top-k shows how many visits the tokens asked for.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from flopsight.meter.live.calls import ForwardMatmul, TopK
from flopsight.meter.live.models import ExpertBank, is_within


class RoutedExperts:
    """The expert matmuls of one call. `places` are the submodules that each matmul may be in.

    `idle_weights` are the weights that a token does not visit. If the experts `are_split` among
    ranks, a rank's experts serve other ranks' tokens too, so all their work is taken as needed.
    """

    def __init__(
        self,
        banks: Sequence[ExpertBank],
        choices: Sequence[TopK],
        places: Mapping[ForwardMatmul, list[str]],
        are_split: bool,
    ) -> None:
        self.idle_weights = 0
        self._bank_of: dict[ForwardMatmul, ExpertBank] = {}
        self._needed_shares: dict[ExpertBank, float] = {}
        choices_for = {
            bank: [choice for choice in choices if choice.options == bank.experts] for bank in banks
        }
        for bank, own_choices in choices_for.items():
            routed = [path for path in bank.paths if _is_routed(path, own_choices)]
            for forward, paths in places.items() if routed else ():
                inside = all(any(is_within(path, home) for home in routed) for path in paths)
                if inside and forward.matmul.weight_shape in bank.matrix_shapes:
                    self._bank_of[forward] = bank

        executed: Counter[ExpertBank] = Counter()
        for forward, bank in self._bank_of.items():
            executed[bank] += forward.matmul.flops
        for bank, flops in executed.items():
            needed = 2 * _visits(bank, choices_for[bank]) * bank.weights_per_expert
            self._needed_shares[bank] = 1.0 if are_split else min(1.0, needed / (flops or 1))
            idle_experts = (bank.experts - choices_for[bank][0].taken) * len(bank.paths)
            self.idle_weights += idle_experts * bank.weights_per_expert

    def __contains__(self, forward: ForwardMatmul) -> bool:
        return forward in self._bank_of

    def needed_share(self, forward: ForwardMatmul) -> float:
        return self._needed_shares[self._bank_of[forward]]

    def is_router(self, forward: ForwardMatmul) -> bool:
        return any(bank.experts == forward.matmul.columns for bank in self._needed_shares)


def _is_routed(path: str, choices: Sequence[TopK]) -> bool:
    """A router is beside its experts. A list of layers has its choices inside its members."""
    if any(choice.path.startswith(f"{path}.") for choice in choices):
        return any(choice.path[len(path) + 1 :].isidentifier() for choice in choices)
    parent = path.rpartition(".")[0]
    return any(is_within(each.path, parent) or is_within(path, each.path) for each in choices)


def _visits(bank: ExpertBank, choices: Sequence[TopK]) -> int:
    """How often a token chose an expert. A balancing loss chooses again, outside the layers."""
    parents = [path.rpartition(".")[0] for path in bank.paths]
    beside = [each for each in choices if any(is_within(each.path, parent) for parent in parents)]
    return sum(choice.rows * choice.taken for choice in beside or choices)
