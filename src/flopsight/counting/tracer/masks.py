"""Finding softmax attention among plain operators, and which query-key pairs its mask allows."""

from dataclasses import dataclass, field
from functools import reduce
from math import prod
from typing import Literal, NamedTuple

import torch

from flopsight.core.measures import CAUSAL, FULL
from flopsight.counting import operators
from flopsight.counting.tracer.values import TensorRef, TraceNode, Untraceable, read_value

SOFTMAX = ("_softmax", "_safe_softmax")
_PASS_SCORES_ON = frozenset(
    "_to_copy clone copy cat native_dropout masked_fill where constant_pad_nd repeat".split()
)
_MOST_SEARCH_STEPS = 64
# The mildest bias by which models mask a pair is -10,000, in the first BERT.
_MASKING_BIAS = -9000
# A single value that replaces scores is no position bias, so a milder one also masks.
_MASKING_CONSTANT = -100


class MaskOperand(NamedTuple):
    """A tensor that masks scores: a bias, or booleans whose true pairs are kept or dropped."""

    use: Literal["add", "subtract", "keep", "drop"]
    ref: TensorRef


class MaskPattern(NamedTuple):
    """What the masks of one attention allow: the share `allowed / total` of all pairs.

    `measure` names the pattern, if it is one that holds at any length. With `has_unseen_part`,
    some mask depends on the data, and is left out.
    """

    measure: str | None
    allowed: int = 1
    total: int = 1
    has_unseen_part: bool = False


@dataclass(eq=False)
class MaskedScores:
    """The matmuls that made the scores of one softmax or top-k, and the masks applied since."""

    matmuls: list[TraceNode] = field(default_factory=list)
    masks: list[MaskOperand] = field(default_factory=list)
    has_unseen_mask: bool = False


def multiplies_activations(node: TraceNode) -> bool:
    """Whether `node` is a matmul of which both operands depend on the inputs."""
    matmul = operators.MATMULS.get(node.name)
    if matmul is None:
        return False
    return all(node.args[index].state.from_inputs for index in (matmul.left, matmul.right))


def _is_elementwise(node: TraceNode) -> bool:
    return node.name in _PASS_SCORES_ON or bool(node.func and torch.Tag.pointwise in node.func.tags)


def find_scores(consumer: TraceNode) -> MaskedScores | None:
    """Walk back from a softmax or a top-k to the matmuls that made its scores, gathering masks.

    The scores of a sparse attention's indexer are summed over its heads on their way to a top-k.
    """
    scores = MaskedScores()
    is_top_k = consumer.name == "topk"
    queue = [consumer.inputs[0]]
    visited: set[TraceNode] = set()
    while queue and len(visited) < _MOST_SEARCH_STEPS:
        node = queue.pop(0).state.producer
        if node is None or node in visited:
            continue
        visited.add(node)
        if multiplies_activations(node):
            scores.matmuls.append(node)
            masks = _masks_applied_by(node)
            sums_heads = is_top_k and node.shape[-2:-1] == (1,)
            sources = [node.inputs[-1]] if sums_heads else [mask.ref for mask in masks]
        elif _is_elementwise(node) or (is_top_k and node.name == "sum"):
            masks = _masks_applied_by(node)
            sources = node.inputs
        else:
            # A bias that is written through indices may hold a mask that depends on the data.
            scores.has_unseen_mask |= node.name in ("scatter", "index_put", "scatter_add")
            continue
        for mask in masks:
            state = mask.ref.state
            if state.is_known and not state.is_synthetic:
                scores.masks.append(mask)
            elif state.is_synthetic or mask.use in ("keep", "drop"):
                scores.has_unseen_mask = True
        queue += [ref for ref in sources if not ref.state.is_known and ref.dtype != torch.bool]
    return scores if scores.matmuls else None


def _masks_applied_by(node: TraceNode) -> list[MaskOperand]:
    """The operands of an operator on scores that may be masks."""
    if node.name == "baddbmm" and node.kwargs.get("beta", 1):
        return [MaskOperand("add", node.args[0])]
    if node.name in ("add", "minimum"):
        return [MaskOperand("add", ref) for ref in node.inputs]
    if node.name == "sub" and len(node.inputs) == 2:
        return [MaskOperand("subtract", node.inputs[1])]
    if node.name == "masked_fill" and _is_masking_constant(node.args[2]):
        return [MaskOperand("drop", node.args[1])]
    if node.name == "where" and _is_masking_constant(node.args[1]):
        return [MaskOperand("drop", node.args[0])]
    if node.name == "where" and _is_masking_constant(node.args[2]):
        return [MaskOperand("keep", node.args[0])]
    return []


def _is_masking_constant(argument: object) -> bool:
    if isinstance(argument, TensorRef):
        axes = zip(argument.shape, argument.stride, strict=True)
        if not argument.state.is_known or any(size > 1 and stride for size, stride in axes):
            return False
        argument = read_value(argument).flatten()[0].item()
    return isinstance(argument, int | float) and argument <= _MASKING_CONSTANT


def softmax_behind(ref: TensorRef) -> TraceNode | None:
    """The softmax whose probabilities these are, through casts, dropout and scaling."""
    queue = [ref]
    for _ in range(1, _MOST_SEARCH_STEPS):
        if not queue:
            break
        node = queue.pop(0).state.producer
        if node and node.name in SOFTMAX:
            return node
        if node and _is_elementwise(node):
            queue += [ref for ref in node.inputs if ref.state.from_inputs]
    return None


def key_selection_masks(node: TraceNode) -> tuple[MaskOperand, ...]:
    """If `node` is the top-k by which a sparse attention picks keys, the masks on its scores."""
    if node.name != "topk" or node.argument("dim") not in (-1, len(node.inputs[0].shape) - 1):
        return ()
    scores = find_scores(node)
    return tuple(scores.masks) if scores else ()


def latest_allowed_keys(
    top_k: TraceNode, masks: tuple[MaskOperand, ...], layout: TensorRef, result_index: int
) -> torch.Tensor:
    """A made-up result of a sparse attention's top-k: the latest keys that the masks allow.

    Whichever keys a model would choose, they are as many, so its attention costs the same.
    """
    shape = top_k.inputs[0].shape
    allowed = reduce(torch.logical_and, map(_allowed_pairs, masks))
    while allowed.ndim > len(shape):
        allowed = allowed[0]
    positions = torch.arange(shape[-1], device="cpu", dtype=torch.float32)
    picks = positions.where(allowed, -torch.inf).topk(top_k.argument("k"))
    return layout.new_empty("cpu").copy_(picks[result_index])


def read_pattern(masks: tuple[MaskOperand, ...]) -> MaskPattern:
    """The pattern that masks make together, from their replayed values."""
    try:
        return classify([_allowed_pairs(mask) for mask in masks])
    except (Untraceable, RuntimeError):
        return MaskPattern(FULL, has_unseen_part=True)


def _allowed_pairs(mask: MaskOperand) -> torch.Tensor:
    """A mask as booleans, with each broadcast axis cut back to one."""
    values = read_value(mask.ref)
    values = values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]
    if mask.use == "keep":
        return values.bool()
    if mask.use == "drop":
        return ~values.bool()
    bias = values if mask.use == "add" else -values
    lowest = bias.min()
    if _MASKING_BIAS < lowest <= _MASKING_CONSTANT and ((bias == 0) | (bias == lowest)).all():
        return bias == 0
    return bias > _MASKING_BIAS


def window_mask(queries: int, keys: int, left: int, right: int) -> MaskPattern:
    """FlashAttention's mask, worked out without building its matrix.

    The last query lines up with the last key. A query sees `left` keys before its own and `right`
    after it, where a negative number means all of them.
    """
    sees_all_before = left < 0 or left >= keys - 1
    sees_all_after = right < 0 or right >= queries - 1
    if sees_all_before and sees_all_after:
        return MaskPattern(FULL)
    allowed = 0
    for position in range(keys - queries, keys):
        first = 0 if sees_all_before else max(position - left, 0)
        last = keys - 1 if sees_all_after else min(position + right, keys - 1)
        allowed += max(last - first + 1, 0)
    measure = None
    if queries == keys and right == 0:
        measure = CAUSAL if sees_all_before else f"pairs.window.{left + 1}"
    elif queries == keys and left == right:
        measure = f"pairs.band.{left}"
    return MaskPattern(measure, allowed, queries * keys)


def classify(masks: list[torch.Tensor]) -> MaskPattern:
    """The pattern of the pairs that all of these boolean masks allow."""
    masks = [torch.atleast_2d(mask) for mask in masks if not mask.all()]
    if not masks:
        return MaskPattern(FULL)
    allowed = reduce(torch.logical_and, masks)
    first = allowed.reshape(-1, *allowed.shape[-2:])[0]
    is_uniform = prod(allowed.shape[:-2]) == 1 or bool((allowed == first).all())
    measure = _measure_of(first) if is_uniform and first.shape[0] == first.shape[1] else None
    return MaskPattern(measure, int(allowed.count_nonzero()), allowed.numel())


def _measure_of(allowed: torch.Tensor) -> str | None:
    """The measure of a square mask that is causal, windowed, chunked or banded."""
    length = len(allowed)
    width = int(allowed[:, 0].count_nonzero())
    if not width:
        return None
    ones = torch.ones_like(allowed)
    if torch.equal(allowed, ones.tril().triu_(1 - width)):
        return CAUSAL if width == length else f"pairs.window.{width}"
    chunk = torch.arange(length, device="cpu") // width
    if torch.equal(allowed, (chunk[:, None] == chunk).tril_()):
        return f"pairs.chunk.{width}"
    if torch.equal(allowed, ones.tril(width - 1).triu_(1 - width)):
        return f"pairs.band.{width - 1}"
    return None
