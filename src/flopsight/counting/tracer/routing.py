"""Experts: the share of a bank that a token needs, whatever the implementation executes."""

from dataclasses import dataclass, field
from fractions import Fraction
from math import prod
from typing import NamedTuple

from torch import nn

from flopsight.counting.tracer import shapes
from flopsight.counting.tracer.matmuls import Work
from flopsight.counting.tracer.values import Node

_LISTS = nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict


class Routing(NamedTuple):
    """The routers' products, and for each expert parameter, the share of tokens that visit it.

    `unexplained` are modules that choose among options, after which every weight meets every token.
    """

    routers: set[Work]
    shares: dict[str, Fraction]
    unexplained: list[str]


@dataclass
class _Choice:
    """`taken` is 0 if only a sort was seen. A module that runs again chooses `after` new work."""

    taken: int = 0
    rows: int = 0
    by_top_k: bool = False
    after: set[Work | None] = field(default_factory=set)
    routers: set[Work] = field(default_factory=set)


def _within(name: str, scope: str) -> bool:
    return not scope or name == scope or name.startswith(f"{scope}.")


def route(module: nn.Module, nodes: list[Node], works: list[Work], tokens: int) -> Routing:
    """Scales down, in place, the work of experts that ran for tokens which did not choose them."""
    weights = dict(module.named_parameters())
    by_node = {work.node: work for work in works if work.weights}
    by_weight: dict[str, list[Work]] = {}
    for work in works:
        for name in work.weights:
            by_weight.setdefault(name, []).append(work)

    routing = Routing(set(), {}, [])
    choices = _choices(nodes, by_node)
    for (path, options), choice in choices.items():
        routing.routers.update(choice.routers)
        for bank in _banks(module, path, options) if choice.taken else ():
            uses = {work for name in bank for work in by_weight.get(name, ())}
            stacked = any(weights[name].ndim == 3 for name in bank)
            size = sum(weights[n].numel() for n in bank if weights[n].ndim > 1 + stacked)
            if not (uses and size):
                continue
            executed = Fraction(sum(work.multiply_adds for work in uses)) / (choice.rows * size)
            needed = min(Fraction(choice.taken, options), executed)
            for work in uses:
                work.multiply_adds *= needed / executed
            routing.shares.update(dict.fromkeys(bank, needed))

    # Banks in any other layout show themselves by being visited less than once a token.
    for name, visits in by_weight.items() if choices else ():
        share = Fraction(sum(work.multiply_adds for work in visits)) / (
            tokens * weights[name].numel()
        )
        scoped = any(_within(name, path.rpartition(".")[0]) and path for path, _ in choices)
        if share < 1 and scoped and name not in routing.shares:
            routing.shares[name] = share
    for (path, options), choice in choices.items():
        near = path.rpartition(".")[0]
        last = choice.routers and works[-1] in choice.routers
        routed = any(_within(name, near) for name in routing.shares)
        if choice.routers and choice.taken != options and not (last or routed):
            routing.unexplained.append(path or "the model")
    if not routing.shares:
        routing.routers.clear()
    return routing


def _choices(nodes: list[Node], by_node: dict[Node, Work]) -> dict[tuple[str, int], _Choice]:
    """By module and number of options. A top-k says how many are taken; each argmax takes one."""
    choices: dict[tuple[str, int], _Choice] = {}
    recent = None
    for node in nodes:
        recent = by_node.get(node, recent)
        single = node.name == "argmax" or (node.name == "max" and len(node.args) > 1)
        if not (single or node.name in ("topk", "sort")) or len(node.inputs) != 1:
            continue
        scores = node.inputs[0]
        if not (scores.state.data and scores.shape and scores.dtype.is_floating_point):
            continue
        _, options, taken = shapes.choice(node)
        if not 0 < taken <= options:
            continue
        choice = choices.setdefault((node.path, options), _Choice())
        if recent not in choice.after:
            choice.after.add(recent)
            choice.rows += prod(scores.shape) // options
            choice.taken *= choice.by_top_k
        if recent and recent.node.shape[-1:] == (options,):
            choice.routers.add(recent)
        if node.name == "topk":
            choice.taken, choice.by_top_k = taken, True
        elif single and not choice.by_top_k:
            choice.taken += 1
    return choices


def _banks(module: nn.Module, path: str, options: int) -> list[list[str]]:
    """Sets of `options` experts near the choice: stacked in one tensor, or listed as modules."""
    for scope in dict.fromkeys((path, path.rpartition(".")[0])):
        banks = []
        for name, part in module.get_submodule(scope).named_modules(prefix=scope):
            own = dict(part.named_parameters(prefix=name, recurse=False))
            listed = isinstance(part, _LISTS) and len(part) == options
            if any(weight.ndim == 3 and len(weight) == options for weight in own.values()):
                if not isinstance(part, nn.Conv1d):
                    banks.append([key for key, weight in own.items() if len(weight) == options])
            elif listed and not _within(path, name):
                banks.append([key for key, _ in part.named_parameters(prefix=name)])
        if banks:
            return banks
    return []
