"""Finding softmax attention among plain operators, and which pairs its mask allows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from math import prod
from typing import NamedTuple

import torch

from flopsight.core.measures import CAUSAL, FULL
from flopsight.counting import operators
from flopsight.counting.tracer.values import Node, Ref, Untraceable, value

SOFTMAX = ("_softmax", "_safe_softmax")
_PASSES_THROUGH = frozenset(
    "_to_copy clone copy cat native_dropout masked_fill where constant_pad_nd repeat".split()
)
_MOST_STEPS = 64
# The mildest value that models use for "never": -10,000, in the first BERT.
_NEVER = -9000
# Where one value stands in for scores, it is no position bias, and a milder one means the same.
_NEVER_IF_ALONE = -100


class Layer(NamedTuple):
    """One mask. `kind` is `add`, or for booleans, whether true pairs are to `keep` or `drop`."""

    kind: str
    ref: Ref


class Mask(NamedTuple):
    """`measure` if the pattern is one that holds at any length; in any case, the share allowed."""

    measure: str | None
    allowed: int = 1
    of: int = 1
    unseen: bool = False


@dataclass(eq=False)
class Core:
    """The products around one softmax."""

    scores: list[Node] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    unseen: bool = False


def of_activations(node: Node) -> bool:
    product = operators.PRODUCTS.get(node.name)
    if product is None:
        return False
    left, right = node.args[product.left].state, node.args[product.right].state
    return bool(left.data and right.data)


def _elementwise(node: Node) -> bool:
    return node.name in _PASSES_THROUGH or bool(node.func and torch.Tag.pointwise in node.func.tags)


def _never(argument: object) -> bool:
    if isinstance(argument, Ref):
        small = argument.state.known and not any(
            size > 1 and stride
            for size, stride in zip(argument.shape, argument.stride, strict=True)
        )
        return small and _never(value(argument).flatten()[0].item())
    return isinstance(argument, int | float) and argument <= _NEVER_IF_ALONE


def core_of(consumer: Node) -> Core | None:
    """Walk back from a softmax or a top-k to the products that made its scores, gathering masks.

    The scores of a sparse attention's indexer are summed over its heads on their way to a top-k.
    """
    core, queue = Core(), [consumer.inputs[0]]
    selects = consumer.name == "topk"
    seen: set[Node] = set()
    while queue and len(seen) < _MOST_STEPS:
        node = queue.pop(0).state.node
        if node is None or node in seen:
            continue
        seen.add(node)
        masks: list[Layer] = []
        if of_activations(node):
            core.scores.append(node)
            biased = node.name == "baddbmm" and node.kwargs.get("beta", 1)
            masks, sources = ([Layer("add", node.args[0])], [node.args[0]]) if biased else ([], [])
            if selects and node.shape[-2:-1] == (1,):
                sources = [node.inputs[-1]]
        elif not (_elementwise(node) or (selects and node.name == "sum")):
            # A bias that is written through indices may hold a mask that depends on the data.
            core.unseen |= node.name in ("scatter", "index_put", "scatter_add")
            continue
        else:
            sources = node.inputs
            if node.name in ("add", "minimum"):
                masks = [Layer("add", ref) for ref in sources]
            elif node.name == "sub" and len(sources) == 2:
                masks = [Layer("subtract", sources[1])]
            elif node.name == "masked_fill" and _never(node.args[2]):
                masks = [Layer("drop", node.args[1])]
            elif node.name == "where" and (_never(node.args[1]) or _never(node.args[2])):
                masks = [Layer("drop" if _never(node.args[1]) else "keep", node.args[0])]
        for layer in masks:
            state = layer.ref.state
            if state.known and not state.synthetic:
                core.layers.append(layer)
            else:
                core.unseen |= state.synthetic or layer.kind in ("keep", "drop")
        queue += [ref for ref in sources if not ref.state.known and ref.dtype != torch.bool]
    return core if core.scores else None


def softmax_behind(ref: Ref) -> Node | None:
    """The softmax whose probabilities these are, through casts, dropout and scaling."""
    queue, steps = [ref], 0
    while queue and (steps := steps + 1) < _MOST_STEPS:
        node = queue.pop(0).state.node
        if node and node.name in SOFTMAX:
            return node
        if node and _elementwise(node):
            queue += [ref for ref in node.inputs if ref.state.data]
    return None


def selection_masks(node: Node) -> tuple[Layer, ...]:
    """The masks on the scores from which a sparse attention picks its keys, if `node` is that."""
    last = node.name == "topk" and node.argument("dim") in (-1, len(node.inputs[0].shape) - 1)
    core = core_of(node) if last else None
    return tuple(core.layers) if core else ()


def latest_allowed(
    topk: Node, layers: tuple[Layer, ...], layout: Ref, result: int
) -> Callable[[], torch.Tensor]:
    """A choice of keys that respects the masks: the latest ones.

    Whichever keys a model would choose, they are as many, so its attention costs the same.
    """
    shape = topk.inputs[0].shape

    def chosen() -> torch.Tensor:
        allowed = reduce(torch.logical_and, map(_allowed, layers))
        while allowed.ndim > len(shape):
            allowed = allowed[0]
        order = torch.arange(shape[-1], device="cpu", dtype=torch.float32)
        picks = order.where(allowed, -torch.inf).topk(topk.argument("k"))[result]
        out = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="cpu")
        return out.copy_(picks)

    return chosen


class Masks:
    """Reads masks, each distinct one once."""

    def __init__(self) -> None:
        self._read: dict[tuple[Layer, ...], Mask] = {}

    def read(self, layers: list[Layer], unseen: bool) -> Mask:
        key = tuple(layers)
        if key not in self._read:
            try:
                self._read[key] = classify([_allowed(layer) for layer in layers])
            except (Untraceable, RuntimeError):
                self._read[key] = Mask(FULL, unseen=True)
        mask = self._read[key]
        return mask._replace(unseen=mask.unseen or unseen)


def _allowed(layer: Layer) -> torch.Tensor:
    mask = value(layer.ref)
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    if layer.kind in ("keep", "drop"):
        return mask.bool() if layer.kind == "keep" else ~mask.bool()
    mask = mask if layer.kind == "add" else -mask
    lowest = mask.min()
    if _NEVER < lowest <= _NEVER_IF_ALONE and ((mask == 0) | (mask == lowest)).all():
        return mask == 0
    return mask > _NEVER


def window_mask(queries: int, keys: int, left: int, right: int) -> Mask:
    """FlashAttention's mask, worked out without building its matrix.

    The last query lines up with the last key. A query sees `left` keys before its own and `right`
    after it, where a negative number means all of them.
    """
    sees_all_before = left < 0 or left >= keys - 1
    sees_all_after = right < 0 or right >= queries - 1
    if sees_all_before and sees_all_after:
        return Mask(FULL)
    allowed = 0
    for own in range(keys - queries, keys):
        first = 0 if sees_all_before else max(own - left, 0)
        last = keys - 1 if sees_all_after else min(own + right, keys - 1)
        allowed += max(last - first + 1, 0)
    measure = None
    if queries == keys and right == 0:
        measure = CAUSAL if sees_all_before else f"pairs.window.{left + 1}"
    elif queries == keys and left == right:
        measure = f"pairs.band.{left}"
    return Mask(measure, allowed, queries * keys)


def classify(masks: list[torch.Tensor]) -> Mask:
    masks = [torch.atleast_2d(mask) for mask in masks if not mask.all()]
    if not masks:
        return Mask(FULL)
    allowed = reduce(torch.logical_and, masks)
    first = allowed.reshape(-1, *allowed.shape[-2:])[0]
    same = prod(allowed.shape[:-2]) == 1 or bool((allowed == first).all())
    measure = _pattern(first) if same and first.shape[0] == first.shape[1] else None
    return Mask(measure, int(allowed.count_nonzero()), allowed.numel())


def _pattern(allowed: torch.Tensor) -> str | None:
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
