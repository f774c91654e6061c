"""Finding the matmuls in a traced graph: their sizes, masks, and the gradients that they need."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from math import prod
from typing import NamedTuple

import torch

from flopsight.core.measures import CAUSAL, FULL
from flopsight.counting import operators
from flopsight.counting.tracer import kernel_stubs, masks
from flopsight.counting.tracer.graph import ALLOCATING
from flopsight.counting.tracer.masks import MaskOperand, MaskPattern
from flopsight.counting.tracer.values import TensorRef, TraceNode

# Operators whose first argument is only a place to write in, or a shape.
_FILLING = re.compile(r"scatter|index_|copy|fill|bernoulli|_like|new_|normal|uniform")


class TracedAttention(NamedTuple):
    """The attention that a matmul belongs to. `pairs` are over all heads, before masking."""

    mask: MaskPattern
    pairs: int
    keys: int
    is_cross: bool


@dataclass(eq=False, kw_only=True)
class TracedMatmul:
    """One matmul of the forward pass, or a convolution or a scan, which count as one.

    `input_grads` and `weight_grads` are how many matmuls of the same size its backward pass needs.
    `activation_operands` is how many of its two operands depend on the inputs.
    """

    node: TraceNode
    multiply_adds: int | Fraction
    weights: frozenset[str] = frozenset()
    input_grads: int = 0
    weight_grads: int = 0
    activation_operands: int = 2
    from_decoder: bool = False
    attention: TracedAttention | None = None

    @property
    def is_scan(self) -> bool:
        return self.node.name == kernel_stubs.SCAN


class GraphSurvey:
    """The matmuls of a forward pass, the weights that it used, and what could not be counted.

    `roots` are the tensors that the loss is made from, and `width` the tokens in a row, if any.
    """

    def __init__(
        self, nodes: list[TraceNode], roots: list[TensorRef], is_training: bool, width: int | None
    ) -> None:
        self.matmuls: list[TracedMatmul] = []
        self.used_weights: set[str] = set()
        self.unknown_operators: dict[str, None] = {}
        self.hidden_kernel_paths = _modules_with_hidden_kernels(nodes, roots)
        self.backward_nodes = _ancestors(roots, by_gradient=True) if is_training else set()
        self._width = width
        self._read_pattern = cache(masks.read_pattern)
        self._matmul_of: dict[TraceNode, TracedMatmul] = {}
        self._scores_of_softmax: dict[TraceNode, TracedMatmul] = {}

        early_gradients = _gradients_made_early(nodes, roots)
        for node in nodes:
            is_constant = not any(ref.state.from_inputs or ref.state.weights for ref in node.inputs)
            if not is_constant and node not in early_gradients:
                self._add(node)
                self._follow_attention(node)

    def _add(self, node: TraceNode) -> None:
        states = [ref.state for ref in node.inputs]
        if any(state.from_inputs for state in states):
            self.used_weights.update(*(state.weights for state in states))
        if node.name in operators.LOOKUPS:
            self.used_weights |= states[0].weights
        if matmuls := list(self._matmuls_in(node)):
            self.matmuls += matmuls
            self.used_weights.update(*(matmul.weights for matmul in matmuls))
            self._matmul_of[node] = matmuls[0]
        elif node.name not in operators.FREE and torch.Tag.pointwise not in node.func.tags:
            self.unknown_operators[node.name if "::" in node.name else f"aten::{node.name}"] = None

    def _follow_attention(self, node: TraceNode) -> None:
        """Give a softmax's mask to the matmuls before it, and then to the one with the values."""
        if node.name in masks.SOFTMAX or node.name == "topk":
            score_matmuls = self._mask_scores(node)
            if score_matmuls and node.name in masks.SOFTMAX:
                self._scores_of_softmax[node] = score_matmuls[0]
        elif masks.multiplies_activations(node):
            for softmax in map(masks.softmax_behind, node.inputs[-2:]):
                if softmax in self._scores_of_softmax:
                    self._matmul_of[node].attention = self._scores_of_softmax[softmax].attention
                    break

    def _mask_scores(self, consumer: TraceNode) -> list[TracedMatmul]:
        scores = masks.find_scores(consumer)
        if scores is None:
            return []
        mask = self._read_pattern(tuple(scores.masks))
        if scores.has_unseen_mask:
            mask = mask._replace(has_unseen_part=True)
        matmuls = [self._matmul_of[node] for node in scores.matmuls if node in self._matmul_of]
        for matmul in matmuls:
            query, key = matmul.node.inputs[-2:]
            matmul.attention = _attention(mask, matmul.node.shape, query, key)
        return matmuls

    def _matmuls_in(self, node: TraceNode) -> Iterator[TracedMatmul]:
        if formula := operators.MATMULS.get(node.name):
            left, right = node.args[formula.left], node.args[formula.right]
            multiply_adds = formula.multiply_adds(left.shape, right.shape, node.shape)
            yield self._matmul(node, [left, right], multiply_adds)
        elif node.name in operators.CONVOLUTIONS:
            yield self._convolution(node)
        elif node.name == kernel_stubs.SCAN:
            has_backward = node in self.backward_nodes and any(r.needs_grad for r in node.inputs)
            yield TracedMatmul(
                node=node,
                multiply_adds=node.kwargs["multiply_adds"],
                input_grads=2 if has_backward else 0,
                from_decoder=any(ref.state.from_decoder for ref in node.inputs),
            )
        elif node.name == kernel_stubs.ATTENTION or node.name in operators.FUSED_ATTENTION:
            yield from self._fused_attention(node)
        elif node.name == "mkldnn_rnn_layer":
            yield from self._fused_rnn(node, list(node.args[1:3]))
        elif node.name in ("_cudnn_rnn", "miopen_rnn"):
            yield from self._fused_rnn(node, [ref for ref in node.args[1] if len(ref.shape) == 2])
        elif node.name == "sum" and (broadcast := _broadcast_with_weight(node.inputs[0])):
            yield self._matmul(node, broadcast.inputs, prod(broadcast.shape))

    def _matmul(
        self, node: TraceNode, operands: list[TensorRef], multiply_adds: int
    ) -> TracedMatmul:
        with_grad = [ref for ref in operands if ref.needs_grad and node in self.backward_nodes]
        return TracedMatmul(
            node=node,
            multiply_adds=multiply_adds,
            weights=frozenset[str]().union(*(ref.state.weights for ref in operands)),
            input_grads=sum(ref.state.from_inputs for ref in with_grad),
            weight_grads=sum(not ref.state.from_inputs for ref in with_grad),
            activation_operands=sum(ref.state.from_inputs for ref in operands),
            from_decoder=any(ref.state.from_decoder for ref in operands),
        )

    def _convolution(self, node: TraceNode) -> TracedMatmul:
        signal, weight = node.args[:2]
        out = node.shape
        # A causal convolution pads both ends, and throws away what it made past the last token.
        if len(out) == 3 and signal.shape[2] == self._width:
            out = (*out[:2], min(out[2], signal.shape[2]))
        size = operators.convolution(signal.shape, weight.shape, out, node.argument("transposed"))
        return self._matmul(node, [signal, weight], size)

    def _fused_rnn(self, node: TraceNode, matrices: list[TensorRef]) -> Iterator[TracedMatmul]:
        """Every matrix meets every position once. All but the first multiply a hidden state."""
        signal = node.args[0]
        positions = prod(signal.shape[:-1])
        for index, matrix in enumerate(matrices):
            needs_grad = signal.needs_grad or (index > 0 and matrix.needs_grad)
            operands = [signal._replace(needs_grad=needs_grad), matrix]
            yield self._matmul(node, operands, positions * prod(matrix.shape))

    def _fused_attention(self, node: TraceNode) -> Iterator[TracedMatmul]:
        """Queries times keys, and then probabilities times values."""
        query, key, value = node.inputs[:3]
        scores_shape = (*query.shape[:-1], key.shape[-2])
        attention = _attention(self._kernel_mask(node), scores_shape, query, key)
        sizes = operators.attention(query.shape, key.shape, value.shape)
        # The kernel's backward pass makes the scores again. That is not needed work.
        scores_need_grad = query.needs_grad or key.needs_grad
        operand_grads = (query.needs_grad, key.needs_grad), (scores_need_grad, value.needs_grad)
        for multiply_adds, needs_grads in zip(sizes, operand_grads, strict=True):
            yield TracedMatmul(
                node=node,
                multiply_adds=multiply_adds,
                input_grads=sum(needs_grads) if node in self.backward_nodes else 0,
                from_decoder=query.state.from_decoder,
                attention=attention,
            )

    def _kernel_mask(self, node: TraceNode) -> MaskPattern:
        if node.name == kernel_stubs.ATTENTION:
            stub_mask: MaskPattern = node.kwargs["mask"]
            return stub_mask
        if node.argument("is_causal"):
            queries, keys = (ref.shape[-2] for ref in node.inputs[:2])
            allowed = sum(min(row + 1, keys) for row in range(queries))
            return MaskPattern(CAUSAL if queries == keys else None, allowed, queries * keys)
        mask = node.argument("attn_mask") or node.argument("attn_bias")
        if mask is None:
            return MaskPattern(FULL)
        if not mask.state.is_known:
            return MaskPattern(FULL, has_unseen_part=True)
        operand = MaskOperand("keep" if mask.dtype == torch.bool else "add", mask)
        return self._read_pattern((operand,))


def is_matrix(shape: tuple[int, ...]) -> bool:
    return sum(size > 1 for size in shape) > 1


def _attention(
    mask: MaskPattern, scores_shape: tuple[int, ...], query: TensorRef, key: TensorRef
) -> TracedAttention:
    is_cross = query.state.from_decoder != key.state.from_decoder
    return TracedAttention(mask, prod(scores_shape), scores_shape[-1], is_cross)


def _broadcast_with_weight(summed: TensorRef) -> TraceNode | None:
    """The first half of a matmul with a weight that is spelled `(x[:, None] * w).sum(-1)`."""
    node = summed.state.producer
    if node is None or node.name != "mul" or not summed.state.from_inputs:
        return None
    return node if any(ref.state.weights and is_matrix(ref.shape) for ref in node.inputs) else None


def _ancestors(roots: list[TensorRef], *, by_gradient: bool) -> set[TraceNode]:
    """The operators that lead to the roots, or only those that a gradient passes back through."""
    nodes: set[TraceNode] = set()
    stack = list(roots)
    while stack:
        ref = stack.pop()
        node = ref.state.producer
        if node is not None and node not in nodes and (ref.needs_grad or not by_gradient):
            nodes.add(node)
            stack += node.inputs
    return nodes


def _gradients_made_early(nodes: list[TraceNode], roots: list[TensorRef]) -> set[TraceNode]:
    """A fused loss makes its gradients in the forward pass. They count once, as backward."""
    candidates = {node for node in nodes if node.in_custom_function and not node.checkpoint}
    if candidates and (forward_nodes := _ancestors(roots, by_gradient=False)):
        return candidates - forward_nodes
    return set()


def _modules_with_hidden_kernels(nodes: list[TraceNode], roots: list[TensorRef]) -> list[str]:
    """The modules that allocate a tensor which is read before any visible operator writes it."""
    reads = list(roots)
    for node in nodes:
        if node.name in ALLOCATING:
            continue
        inputs, fills_first = node.inputs, node.written or _FILLING.search(node.name)
        if "out" in node.kwargs:
            inputs = inputs[: len(inputs) - len(node.written)]
            fills_first = _FILLING.search(node.name)
        reads += inputs[1:] if fills_first else inputs
    producers = (ref.state.producer for ref in reads if prod(ref.shape))
    return [node.path for node in producers if node and node.name in ALLOCATING]
