"""Results of operators on the meta device, where torch's own kernels refuse or need values."""

from math import prod
from typing import Any, NamedTuple

import torch

from flopsight.counting import operators
from flopsight.counting.tracer.values import TensorRef, TraceNode, map_tree, read_value

_AUTOCAST_OPERATORS = {"mm", "addmm", "bmm", "baddbmm", *operators.CONVOLUTIONS}


class ChoiceSize(NamedTuple):
    """What an operator such as top-k or argmax chooses: `taken` of the `options` on an `axis`."""

    axis: int
    options: int
    taken: int


def run_on_meta(node: TraceNode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if node.name.endswith(("grouped_mm", "grouped_mm_fallback", "grouped_mm_v2")):
        return _grouped_matmul_result(node, *args[:2])
    dtypes = [ref.dtype for ref in node.inputs]
    if node.name in _AUTOCAST_OPERATORS and len(set(dtypes)) > 1:
        # Autocast does not reach the meta device, so do its work.
        narrowest = min(dtypes, key=lambda dtype: dtype.itemsize)
        args = map_tree(args, torch.Tensor, lambda tensor: tensor.to(narrowest))
    results = node.func(*args, **kwargs)
    return tuple(results) if isinstance(results, tuple) else results


def _grouped_matmul_result(node: TraceNode, left: torch.Tensor, right: torch.Tensor) -> Any:
    """torch's meta kernel demands what the GPU's does: bf16, and aligned rows."""
    groups: tuple[int, ...] = ()
    if left.ndim == right.ndim == 3:
        groups = left.shape[:1]
    elif left.ndim == right.ndim == 2:
        groups = node.argument("offs").shape
    default_dtype = torch.bfloat16 if left.dtype.itemsize == 1 else left.dtype
    dtype = node.argument("out_dtype") or default_dtype
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]), dtype=dtype)


def masks_to_positions(refs: list[TensorRef | None], indices: list[Any]) -> list[Any]:
    """Indices in which each boolean mask has become as many positions as it selects."""
    positions = []
    for ref, index in zip(refs, indices, strict=True):
        if ref is None or ref.dtype != torch.bool:
            positions.append(index)
        else:
            selected = index.new_empty(int(read_value(ref).sum()), dtype=torch.long)
            positions += [selected] * len(ref.shape)
    return positions


def choice_size(node: TraceNode) -> ChoiceSize:
    shape = node.inputs[0].shape or (1,)
    axis = -1 if node.name == "multinomial" else node.argument("dim")
    if axis is None:
        return ChoiceSize(axis=0, options=prod(shape), taken=1)
    if node.name == "sort":
        taken = shape[axis]
    else:
        taken = node.argument("k") or node.argument("num_samples") or 1
    return ChoiceSize(axis % len(shape), shape[axis], taken)


def round_robin_choices(node: TraceNode, layout: TensorRef) -> torch.Tensor:
    """Choices as a perfectly balanced router makes them. The work is the same for any others."""
    axis, options, taken = choice_size(node)
    rows = torch.arange(prod(layout.shape) // max(taken, 1), device="cpu")[:, None]
    picks = (rows * (taken % options or 1) + torch.arange(taken, device="cpu")) % options
    choices = layout.new_empty("cpu")
    choices_last = choices.movedim(axis, -1) if taken > 1 else choices
    choices_last.copy_(picks.view(choices_last.shape))
    return choices
