"""Mixtures of experts: the share of the experts that a token needs, whatever the code executes.

A router shows as a top-k, a sort or an argmax over scores. Its experts are a bank of weights near
it, with one entry for each of the options that it chooses among.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from math import prod
from typing import NamedTuple

from torch import nn

from flopsight.counting.tracer.matmuls import TracedMatmul
from flopsight.counting.tracer.meta_results import choice_size
from flopsight.counting.tracer.values import TraceNode

_CONTAINERS = nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict


class ExpertRouting(NamedTuple):
    """The routers' matmuls, and for each expert parameter, the share of tokens that visit it.

    `unexplained_paths` are modules that choose among options, after which every weight still meets
    every token.
    """

    routers: set[TracedMatmul]
    shares: dict[str, Fraction]
    unexplained_paths: list[str]


@dataclass
class _RouterChoice:
    """How the module at `path` chose `taken` of its `options` for `rows` tokens in all.

    `taken` is 0 if only a sort was seen. `follows` holds the weight matmul before each round of
    choices, by which a module that runs again is told from one that chooses again.
    """

    path: str
    options: int
    taken: int = 0
    rows: int = 0
    by_top_k: bool = False
    follows: set[TracedMatmul | None] = field(default_factory=set)
    routers: set[TracedMatmul] = field(default_factory=set)

    @property
    def parent(self) -> str:
        return self.path.rpartition(".")[0]


def apply_routing(
    module: nn.Module, nodes: list[TraceNode], matmuls: list[TracedMatmul], tokens: int
) -> ExpertRouting:
    """Scale down, in place, the matmuls of experts that ran for tokens which chose others."""
    choices = _router_choices(nodes, matmuls)
    if not choices:
        return ExpertRouting(set(), {}, [])
    weights = dict(module.named_parameters())
    matmuls_by_weight: dict[str, list[TracedMatmul]] = defaultdict(list)
    for matmul in matmuls:
        for name in matmul.weights:
            matmuls_by_weight[name].append(matmul)

    shares: dict[str, Fraction] = {}
    for choice in choices:
        if not choice.taken:
            continue
        for bank in _expert_banks(module, choice):
            uses = {matmul for name in bank for matmul in matmuls_by_weight.get(name, ())}
            size = _matrix_size([weights[name] for name in bank])
            if uses and size:
                shares.update(dict.fromkeys(bank, _scale_to_needed_share(uses, size, choice)))

    # Banks in any other layout show themselves by being visited less than once a token.
    for name, visits in matmuls_by_weight.items():
        share = _multiply_adds(visits) / (tokens * weights[name].numel())
        if share < 1 and any(choice.path and _is_within(name, choice.parent) for choice in choices):
            shares.setdefault(name, share)

    unexplained = [choice.path for choice in choices if _is_unexplained(choice, matmuls, shares)]
    routers = {router for choice in choices for router in choice.routers} if shares else set()
    return ExpertRouting(routers, shares, unexplained)


def _is_within(name: str, scope: str) -> bool:
    return not scope or name == scope or name.startswith(f"{scope}.")


def _multiply_adds(matmuls: Iterable[TracedMatmul]) -> Fraction:
    return Fraction(sum(matmul.multiply_adds for matmul in matmuls))


def _matrix_size(bank: list[nn.Parameter]) -> int:
    """A bank's parameters without its biases, which have two axes where experts are stacked."""
    bias_axes = 2 if any(weight.ndim == 3 for weight in bank) else 1
    return sum(weight.numel() for weight in bank if weight.ndim > bias_axes)


def _scale_to_needed_share(uses: set[TracedMatmul], size: int, choice: _RouterChoice) -> Fraction:
    executed = _multiply_adds(uses) / (choice.rows * size)
    needed = min(Fraction(choice.taken, choice.options), executed)
    for matmul in uses:
        matmul.multiply_adds *= needed / executed
    return needed


def _is_unexplained(
    choice: _RouterChoice, matmuls: list[TracedMatmul], shares: dict[str, Fraction]
) -> bool:
    """A choice after the model's last matmul is a prediction, and routes nothing."""
    if not choice.routers or choice.taken == choice.options or matmuls[-1] in choice.routers:
        return False
    return not any(_is_within(name, choice.parent) for name in shares)


def _router_choices(nodes: list[TraceNode], matmuls: list[TracedMatmul]) -> list[_RouterChoice]:
    """One for each module and number of options. A top-k takes k, and each argmax takes one."""
    weight_matmuls = {matmul.node: matmul for matmul in matmuls if matmul.weights}
    choices: dict[tuple[str, int], _RouterChoice] = {}
    last_matmul = None
    for node in nodes:
        last_matmul = weight_matmuls.get(node, last_matmul)
        is_argmax = node.name == "argmax" or (node.name == "max" and len(node.args) > 1)
        if not (is_argmax or node.name in ("topk", "sort")) or len(node.inputs) != 1:
            continue
        scores = node.inputs[0]
        if not (scores.state.from_inputs and scores.shape and scores.dtype.is_floating_point):
            continue
        _, options, taken = choice_size(node)
        if not 0 < taken <= options:
            continue
        choice = choices.setdefault((node.path, options), _RouterChoice(node.path, options))
        if last_matmul not in choice.follows:
            choice.follows.add(last_matmul)
            choice.rows += prod(scores.shape) // options
            if not choice.by_top_k:
                choice.taken = 0
        if last_matmul and last_matmul.node.shape[-1:] == (options,):
            choice.routers.add(last_matmul)
        if node.name == "topk":
            choice.taken = taken
            choice.by_top_k = True
        elif is_argmax and not choice.by_top_k:
            choice.taken += 1
    return list(choices.values())


def _expert_banks(module: nn.Module, choice: _RouterChoice) -> list[list[str]]:
    """The parameter names of each bank near a choice: stacked in tensors, or listed as modules."""
    for scope in dict.fromkeys((choice.path, choice.parent)):
        banks = []
        for path, part in module.get_submodule(scope).named_modules(prefix=scope):
            direct = dict(part.named_parameters(prefix=path, recurse=False))
            is_listed = isinstance(part, _CONTAINERS) and len(part) == choice.options
            if any(w.ndim == 3 and len(w) == choice.options for w in direct.values()):
                if not isinstance(part, nn.Conv1d):
                    banks.append([name for name, w in direct.items() if len(w) == choice.options])
            elif is_listed and not _is_within(choice.path, path):
                banks.append([name for name, _ in part.named_parameters(prefix=path)])
        if banks:
            return banks
    return []
