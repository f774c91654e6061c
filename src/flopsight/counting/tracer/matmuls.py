"""From a graph to the products in it: their sizes, masks, and the gradients that they need."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from math import prod

import torch

from flopsight.core.measures import CAUSAL, FULL
from flopsight.counting import operators
from flopsight.counting.tracer import kernel_stubs, masks
from flopsight.counting.tracer.graph import UNFILLED
from flopsight.counting.tracer.masks import Core, Layer, Mask, Masks
from flopsight.counting.tracer.values import Node, Ref

# Their first argument is only a place to write in, or a shape.
_FILLS = re.compile(r"scatter|index_|copy|fill|bernoulli|_like|new_|normal|uniform")


@dataclass(eq=False, kw_only=True)
class Work:
    """One product. `input_grads` and `weight_grads` count the backward products of equal size.

    For attention, `mask` is set, `keys` is their number, and `cross` says that they are not the
    queries' own. `data` says how many of the operands stem from the inputs.
    """

    node: Node
    multiply_adds: int | Fraction
    weights: frozenset[str] = frozenset()
    input_grads: int = 0
    weight_grads: int = 0
    data: int = 2
    target: bool = False
    mask: Mask | None = None
    pairs: int = 0
    keys: int = 0
    cross: bool = False


@dataclass
class Survey:
    """The products, the weights that were put to other use, and operators with no formula.

    `unfilled` are the modules that use a tensor which no visible operator wrote.
    """

    works: list[Work] = field(default_factory=list)
    looked_up: set[str] = field(default_factory=set)
    touched: set[str] = field(default_factory=set)
    unknown: dict[str, None] = field(default_factory=dict)
    unfilled: dict[str, None] = field(default_factory=dict)


def reached(roots: list[Ref], *, by_gradient: bool = True) -> set[Node]:
    """The operators that a gradient passes back through, or else all that lead to the roots."""
    found: set[Node] = set()
    stack = [root.state.node for root in roots if root.grad or not by_gradient]
    while stack:
        node = stack.pop()
        if node is not None and node not in found:
            found.add(node)
            stack += [ref.state.node for ref in node.inputs if ref.grad or not by_gradient]
    return found


def _unfilled(nodes: list[Node], roots: list[Ref]) -> dict[str, None]:
    read = list(roots)
    for node in nodes:
        fills = node.written or _FILLS.search(node.name)
        read += node.inputs[bool(fills) :] if node.name not in UNFILLED else ()
        if "out" in node.kwargs:
            del read[len(read) - len(node.written) :]
    makers = (ref.state.node for ref in read if prod(ref.shape))
    return {node.path or "the model": None for node in makers if node and node.name in UNFILLED}


def find(nodes: list[Node], roots: list[Ref], learning: set[Node], width: int | None) -> Survey:
    found, reader = Survey(unfilled=_unfilled(nodes, roots)), Masks()
    leading = reached(roots, by_gradient=False) if any(node.custom for node in nodes) else set()
    by_node: dict[Node, Work] = {}
    cores: dict[Node, Work] = {}
    for node in nodes:
        states = [ref.state for ref in node.inputs]
        if not any(state.data or state.weights for state in states):
            continue
        if node.custom and leading and not node.region and node not in leading:
            # A fused loss makes its gradients in the forward pass. They count once, as backward.
            continue
        if any(state.data for state in states):
            found.touched.update(*(state.weights for state in states))
        if node.name in operators.LOOKUPS:
            found.looked_up |= states[0].weights
        works = list(_works(node, node in learning, width, reader))
        found.works += works
        if works:
            by_node[node] = works[0]
        elif node.name not in operators.FREE and torch.Tag.pointwise not in node.func.tags:
            found.unknown[node.name if "::" in node.name else f"aten::{node.name}"] = None

        if node.name in masks.SOFTMAX and (core := masks.core_of(node)):
            if scores := _mask_scores(core, by_node, reader):
                cores[node] = scores
        elif node.name == "topk" and (core := masks.core_of(node)):
            _mask_scores(core, by_node, reader)
        elif masks.of_activations(node):
            softmaxes = (masks.softmax_behind(ref) for ref in node.inputs[-2:])
            if scores := next((cores[each] for each in softmaxes if each in cores), None):
                mix = works[0]
                mix.mask, mix.keys, mix.cross = scores.mask, scores.keys, scores.cross
                mix.pairs = scores.pairs
    return found


def _mask_scores(core: Core, by_node: dict[Node, Work], reader: Masks) -> Work | None:
    works = [by_node[node] for node in core.scores if node in by_node]
    mask = reader.read(core.layers, core.unseen)
    for work in works:
        left, right = work.node.inputs[-2:]
        work.mask, work.pairs, work.keys = mask, prod(work.node.shape), work.node.shape[-1]
        work.cross = left.state.target != right.state.target
    return works[0] if works else None


def _product(node: Node, operands: list[Ref], multiply_adds: int, learns: bool) -> Work:
    return Work(
        node=node,
        multiply_adds=multiply_adds,
        weights=frozenset[str]().union(*(ref.state.weights for ref in operands)),
        input_grads=sum(learns and ref.grad and ref.state.data for ref in operands),
        weight_grads=sum(learns and ref.grad and not ref.state.data for ref in operands),
        data=sum(ref.state.data for ref in operands),
        target=any(ref.state.target for ref in operands),
    )


def _works(node: Node, learns: bool, width: int | None, reader: Masks) -> Iterator[Work]:
    if formula := operators.PRODUCTS.get(node.name):
        left, right = node.args[formula.left], node.args[formula.right]
        size = formula.multiply_adds(left.shape, right.shape, node.shape)
        yield _product(node, [left, right], size, learns)
    elif node.name in operators.CONVOLUTIONS:
        signal, weight = node.args[:2]
        out = node.shape
        # A causal convolution pads both ends, and throws away what it made past the last token.
        if len(out) == 3 and signal.shape[2] == width:
            out = (*out[:2], min(out[2], signal.shape[2]))
        size = operators.convolution(signal.shape, weight.shape, out, node.argument("transposed"))
        yield _product(node, [signal, weight], size, learns)
    elif node.name == kernel_stubs.SCAN:
        fed = learns and any(ref.grad for ref in node.inputs)
        target = any(ref.state.target for ref in node.inputs)
        size = node.kwargs["multiply_adds"]
        yield Work(node=node, multiply_adds=size, input_grads=2 * fed, target=target)
    elif node.name == kernel_stubs.ATTENTION or node.name in operators.FUSED_ATTENTION:
        yield from _fused_attention(node, learns, reader)
    elif node.name == "mkldnn_rnn_layer":
        yield from _recurrent(node, list(node.args[1:3]), learns)
    elif node.name in ("_cudnn_rnn", "miopen_rnn"):
        yield from _recurrent(node, [ref for ref in node.args[1] if len(ref.shape) == 2], learns)
    elif node.name == "sum" and (scaled := node.inputs[0].state.node) and scaled.name == "mul":
        # A product with a weight matrix, spelled as a broadcast and a sum.
        weights = [ref for ref in scaled.inputs if ref.state.weights and is_matrix(ref.shape)]
        if weights and node.inputs[0].state.data:
            yield _product(node, scaled.inputs, prod(scaled.shape), learns)


def is_matrix(shape: tuple[int, ...]) -> bool:
    return sum(size > 1 for size in shape) > 1


def _recurrent(node: Node, matrices: list[Ref], learns: bool) -> Iterator[Work]:
    """Every matrix of a fused recurrent layer meets every position once."""
    signal = node.args[0]
    for index, matrix in enumerate(matrices):
        fed = signal._replace(grad=signal.grad or (index > 0 and matrix.grad))
        yield _product(node, [fed, matrix], prod(signal.shape[:-1]) * prod(matrix.shape), learns)


def _fused_attention(node: Node, learns: bool, reader: Masks) -> Iterator[Work]:
    query, key, value = node.inputs[:3]
    mask = node.kwargs["mask"] if node.func is None else _kernel_mask(node, reader)
    sizes = operators.attention(query.shape, key.shape, value.shape)
    # The kernel's backward pass makes the scores again. That is not needed work.
    grads = query.grad + key.grad, value.grad + (query.grad or key.grad)
    for size, n in zip(sizes, grads, strict=True):
        yield Work(
            node=node,
            multiply_adds=size,
            input_grads=n * learns,
            target=query.state.target,
            mask=mask,
            pairs=prod(query.shape[:-1]) * key.shape[-2],
            keys=key.shape[-2],
            cross=query.state.target != key.state.target,
        )


def _kernel_mask(node: Node, reader: Masks) -> Mask:
    if node.argument("is_causal"):
        queries, keys = (ref.shape[-2] for ref in node.inputs[:2])
        allowed = sum(min(row + 1, keys) for row in range(queries))
        return Mask(CAUSAL if queries == keys else None, allowed, queries * keys)
    given = node.argument("attn_mask") or node.argument("attn_bias")
    if given is None:
        return Mask(FULL)
    layers = [Layer("keep" if given.dtype == torch.bool else "add", given)]
    return reader.read(layers, False) if given.state.known else Mask(FULL, unseen=True)
