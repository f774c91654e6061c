"""Results on the meta device, where torch's own kernels refuse or need values."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch

from flopsight.counting import operators
from flopsight.counting.tracer.values import Node, Ref, mapped, value


def infer(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if node.name.endswith(("grouped_mm", "grouped_mm_fallback", "grouped_mm_v2")):
        # The meta kernel wants what the GPU's does: bf16, and aligned rows.
        left, right = args[:2]
        groups: tuple[int, ...] = left.shape[:1] if left.ndim == right.ndim == 3 else ()
        if left.ndim == right.ndim == 2:
            groups = node.argument("offs").shape
        narrow = left.dtype.itemsize == 1
        dtype = node.argument("out_dtype") or (torch.bfloat16 if narrow else left.dtype)
        return left.new_empty((*groups, left.shape[-2], right.shape[-1]), dtype=dtype)
    mixed = len({ref.dtype for ref in node.inputs}) > 1
    plain = node.name in ("mm", "addmm", "bmm", "baddbmm") or node.name in operators.CONVOLUTIONS
    if mixed and plain:
        # Autocast does not reach the meta device, so do its work.
        dtype = min((ref.dtype for ref in node.inputs), key=lambda dtype: dtype.itemsize)
        args = mapped(args, torch.Tensor, lambda tensor: tensor.to(dtype))
    results = node.func(*args, **kwargs)
    return tuple(results) if isinstance(results, tuple) else results


def as_positions(refs: list[Ref | None], indices: list[Any]) -> list[torch.Tensor | None]:
    """Indices in which each boolean mask has become as many positions as it selects."""
    positions: list[torch.Tensor | None] = []
    for ref, index in zip(refs, indices, strict=True):
        if ref is None or ref.dtype != torch.bool:
            positions.append(index)
        else:
            selected = index.new_empty(int(value(ref).sum()), dtype=torch.long)
            positions += [selected] * len(ref.shape)
    return positions


def choice(node: Node) -> tuple[int, int, int]:
    """For an operator that chooses: its axis, how many options that has, and how many it takes."""
    shape = node.inputs[0].shape or (1,)
    axis = -1 if node.name == "multinomial" else node.argument("dim")
    if axis is None:
        return 0, prod(shape), 1
    taken = node.argument("k") or node.argument("num_samples") or 1
    return axis % len(shape), shape[axis], shape[axis] if node.name == "sort" else taken


def round_robin(node: Node, layout: Ref) -> Callable[[], torch.Tensor]:
    """Choices as a perfectly balanced router makes them. The work is the same for any others."""

    def choices() -> torch.Tensor:
        axis, options, taken = choice(node)
        rows = torch.arange(prod(layout.shape) // max(taken, 1), device="cpu")[:, None]
        picks = (rows * (taken % options or 1) + torch.arange(taken, device="cpu")) % options
        out = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="cpu")
        along = out.movedim(axis, -1) if taken > 1 else out
        along.copy_(picks.view(along.shape))
        return out

    return choices
