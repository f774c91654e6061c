"""Fused attention in a jaxpr: cuDNN's primitives, and the splash and flash kernels of Pallas."""

import re
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from flopsight.counting.jaxpr import masks
from flopsight.counting.jaxpr.values import Value, is_float, shape_of
from flopsight.counting.xla_formulas import (
    EVERY_PAIR,
    UNSEEN_MASK,
    Shape,
    Share,
    attention_flops,
    causal_share,
)

_CUDNN = re.compile(r"dot_product_attention_(fp8_)?(fwd|bwd)")
_PALLAS = re.compile(r"splash_m[hq]a_|_flash_attention_(dkv_|dq_)?kernel|mha_(forward|backward)")
# Splash attention marks each block of its mask as empty, partial or full.
_PARTIAL_BLOCK, _FULL_BLOCK = 1, 2


class FusedAttention(NamedTuple):
    """A kernel's FLOPs with no mask. The last two axes of `scores_shape` are queries and keys."""

    flops: int
    scores_shape: Shape
    is_backward: bool


def kernel_name(equation: Any) -> str:
    """A Pallas kernel's own name, or else its function's."""
    info = equation.params["jaxpr"].debug_info
    return str(equation.params.get("name") or getattr(info, "func_name", "") or "a Pallas kernel")


def fused_attention(equation: Any) -> FusedAttention | None:
    is_pallas = equation.primitive.name == "pallas_call"
    name = kernel_name(equation) if is_pallas else equation.primitive.name
    if not (_PALLAS if is_pallas else _CUDNN).match(name):
        return None
    query, key, value = [shape_of(each) for each in equation.invars if is_float(each)][:3]
    if is_pallas:
        has_heads_last = name.startswith("mha_")
    else:
        layout = equation.params["layout"]
        has_heads_last = getattr(layout, "value", layout) == 0
    length_axis = -3 if has_heads_last else -2
    queries = query[length_axis]
    scores_shape = prod(query[:-1]) // queries, queries, key[length_axis]
    is_backward = bool(re.search("bwd|backward|dkv|dq", name))
    flops = attention_flops(prod(scores_shape), query[-1], value[-1], is_backward=is_backward)
    # Where the queries' gradient has a kernel of its own, the other kernel is given the whole pass.
    return FusedAttention(0 if "_dq_" in name else flops, scores_shape, is_backward)


def cudnn_share(equation: Any, scores_shape: Shape) -> Share:
    params = equation.params
    mask_type = getattr(params.get("mask_type"), "name", "")
    window = params.get("sliding_window_length")
    share = EVERY_PAIR
    if "CAUSAL" in mask_type or params.get("use_causal_mask") or window:
        share = causal_share(scores_shape[-2], scores_shape[-1], window)
    # A mask that is given as an array becomes a bias.
    has_bias = "fp8" not in equation.primitive.name and prod(shape_of(equation.invars[3])) > 0
    return share._replace(least=0) if "PADDING" in mask_type or has_bias else share


def splash_block_share(equation: Any, operands: Sequence[Value], scores_shape: Shape) -> Share:
    """The bounds that splash attention's blocks give. Its second operand says which it computes."""
    blocks = operands[1].formula
    if not (blocks and blocks.is_known and len(blocks.shape) >= 3):
        return UNSEEN_MASK
    kinds = masks.whole_value(blocks)
    query_ref, key_ref = [ref for ref in equation.params["jaxpr"].invars if is_float(ref)][:2]
    block_pairs = shape_of(query_ref)[-2] * shape_of(key_ref)[-2]
    block_share = block_pairs / (prod(scores_shape[-2:]) * prod(kinds.shape[:-2]))
    full, partial = (int((kinds == kind).sum()) for kind in (_FULL_BLOCK, _PARTIAL_BLOCK))
    return Share(min(1, full * block_share), min(1, (full + partial) * block_share))
