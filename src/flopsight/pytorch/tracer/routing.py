"""Experts: the share of a bank that a token needs, whatever the implementation executes."""

from collections import Counter
from fractions import Fraction
from math import prod
from typing import NamedTuple

from torch import nn

from flopsight.pytorch.tracer import shapes
from flopsight.pytorch.tracer.values import Node
from flopsight.pytorch.tracer.work import Work


class Routing(NamedTuple):
    """The routers' products, and for each expert parameter, the share of tokens that visit it."""

    routers: set[Work]
    shares: dict[str, Fraction]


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

    choices: dict[tuple[str, int], tuple[int, int]] = {}
    routing, recent = Routing(set(), {}), None
    for node in nodes:
        recent = by_node.get(node, recent)
        chooses = node.name in ("topk", "argmax") or (node.name == "max" and len(node.args) > 1)
        if chooses and node.inputs[0].state.data and node.inputs[0].shape and len(node.inputs) == 1:
            _, options, taken = shapes.choice(node)
            if 0 < taken <= options:
                rows = prod(node.inputs[0].shape) // options
                choices[node.path, options] = taken, rows
                if recent and recent.node.shape[-1:] == (options,):
                    routing.routers.add(recent)

    for (path, options), (taken, rows) in choices.items():
        for bank in _banks(module, path, options):
            needed = Fraction(taken, options)
            executed = Counter(
                {n: sum(w.multiply_adds for w in by_weight.get(n, ())) for n in bank}
            )
            used = [name for name in bank if executed[name]]
            if not used:
                continue
            share = Fraction(executed.total()) / (rows * sum(weights[n].numel() for n in used))
            if share == 1 and len(used) >= (1 if weights[used[0]].ndim == 3 else options):
                for work in {work for name in used for work in by_weight[name]}:
                    work.multiply_adds *= needed
            routing.shares.update(dict.fromkeys(bank, needed))

    # Banks in any other layout show themselves by being visited less than once a token.
    for name, uses in by_weight.items() if choices else ():
        share = Fraction(sum(work.multiply_adds for work in uses)) / (
            tokens * weights[name].numel()
        )
        scoped = any(_within(name, path.rpartition(".")[0]) and path for path, _ in choices)
        if share < 1 and scoped and name not in routing.shares:
            routing.shares[name] = share
    if not routing.shares:
        routing.routers.clear()
    return routing


def _banks(module: nn.Module, path: str, options: int) -> list[list[str]]:
    """Sets of `options` experts near the choice: stacked in one tensor, or listed as modules."""
    for scope in dict.fromkeys((path, path.rpartition(".")[0])):
        banks = []
        for name, part in module.get_submodule(scope).named_modules(prefix=scope):
            own = dict(part.named_parameters(prefix=name, recurse=False))
            listed = isinstance(part, nn.ModuleList | nn.ModuleDict) and len(part) == options
            if any(weight.ndim == 3 and len(weight) == options for weight in own.values()):
                if not isinstance(part, nn.Conv1d):
                    banks.append([key for key, weight in own.items() if len(weight) == options])
            elif listed and not _within(path, name):
                banks.append([key for key, _ in part.named_parameters(prefix=name)])
        if banks:
            return banks
    return []
