"""The FLOPs of HLO's dots and convolutions, and of the libraries' calls that stand for them."""

import json
import re
from math import prod
from typing import Any, NamedTuple

import numpy as np

from flopsight.counting.xla_formulas import (
    EVERY_PAIR,
    UNSEEN_MASK,
    Shape,
    Share,
    attention_flops,
    band_share,
    causal_share,
    convolution_taps,
    dot_flops,
    gradient_taps,
)
from flopsight.sources.profiler.xla.hlo import Instruction
from flopsight.sources.profiler.xla.messages import text

_SPLASH = re.compile(r"splash_m[hq]a_(fwd|dkv|dq)")
_TE_SETTING = re.compile(r"(\w+) = (-?\d+) :")
# Transformer Engine's `NVTE_Mask_Type`.
_TE_CAUSAL_MASKS, _TE_PADDING_MASKS = (2, 3, 4, 5), (1, 3, 5)
_TE_BOTTOM_RIGHT_MASKS = (4, 5)
_LONGEST_AXIS, _MOST_TAPS = 2**22, 2**26


class Arithmetic(NamedTuple):
    """An instruction's FLOPs with no mask. Fused attention has the `share` that its mask allows.

    A dot with batch axes may be attention that is written out, and `shapes` are its three arrays'.
    """

    flops: int
    share: Share | None = None
    shapes: tuple[Shape, ...] = ()


def arithmetic_of(instruction: Instruction) -> Arithmetic | None:
    """None if it is no matmul, or one that is not known. Damaged shapes raise."""
    opcode, message = instruction.opcode, instruction.message
    if opcode in ("dot", "scaled-dot"):
        return _dot(instruction, message.dot_axes.rhs_contracted, message.dot_axes.rhs_batch)
    if opcode == "ragged-dot":
        axes = message.ragged_dot_axes
        shared = *axes.dot_axes.rhs_contracted, *axes.dot_axes.rhs_batch, *axes.rhs_group
        return _dot(instruction, shared, ())
    if opcode == "convolution":
        return _convolution(instruction)
    if opcode != "custom-call":
        return None
    target = instruction.target
    if target.startswith("__cublas"):
        axes = _setting(instruction, "gemm_backend_config")["dot_dimension_numbers"]
        contracted, batch = (
            list(map(int, axes.get(f"rhs_{kind}_dimensions", ())))
            for kind in ("contracting", "batch")
        )
        return _dot(instruction, contracted, batch)
    if target.startswith("__cudnn$conv"):
        return _convolution(instruction)
    if target.startswith("__cudnn$fmha"):
        return _cudnn_attention(instruction)
    if target.startswith("te_fused_attn"):
        return _transformer_engine_attention(instruction)
    if splash := _SPLASH.search(f"{instruction.name} {instruction.scope}"):
        return _splash_attention(instruction, splash[1])
    return None


def _dot(instruction: Instruction, contracted: Any, batch: Any) -> Arithmetic:
    lhs, rhs = (operand.result.shape for operand in instruction.operands[:2])
    shapes = (instruction.result.shape, lhs, rhs) if len(batch) else ()
    return Arithmetic(dot_flops(lhs, rhs, (*contracted, *batch)), shapes=shapes)


def _convolution(instruction: Instruction) -> Arithmetic:
    """cuDNN's gradients keep the forward's axes, and make one of its operands."""
    axes, target = instruction.message.convolution_axes, instruction.target
    first, second = (operand.result.shape for operand in instruction.operands[:2])
    inputs, kernel, outputs = first, second, instruction.result.shape
    if "BackwardInput" in target:
        inputs, outputs = outputs, first
    elif "BackwardFilter" in target:
        kernel, outputs = outputs, second
    sizes_in = [inputs[axis] for axis in axes.input_spatial]
    sizes_out = [outputs[axis] for axis in axes.output_spatial]
    channels = outputs[axes.output_batch] * outputs[axes.output_feature] * kernel[axes.kernel_input]
    has_holes = any(axis.input_dilation > 1 for axis in instruction.message.window.axes)
    if not instruction.scope.endswith("dot_general"):
        widths = [kernel[axis] for axis in axes.kernel_spatial]
        if "transpose(" in instruction.scope and "Backward" not in target:
            taps = _gradient_taps(instruction, sizes_in, widths, sizes_out)
        else:
            taps = convolution_taps(sizes_in, widths, sizes_out, is_transposed=has_holes)
        return Arithmetic(2 * channels * taps)
    # A TPU writes a dot as a convolution, whose windows mostly meet padding and holes.
    windows = zip(instruction.message.window.axes, sizes_in, sizes_out, strict=True)
    taps = prod(_real_taps(*each) for each in windows)
    return Arithmetic(2 * channels * taps, shapes=(outputs, inputs, kernel) if has_holes else ())


def _gradient_taps(
    instruction: Instruction, lhs: list[int], rhs: list[int], result: list[int]
) -> int:
    """HLO does not say which gradient it is. A kernel is taken to be smaller than its maps."""
    windows = instruction.message.window.axes
    return gradient_taps(
        lhs,
        rhs,
        result,
        is_of_weights=prod(rhs) > prod(result),
        is_strided=any(axis.stride > 1 for axis in windows),
        has_holes=any(axis.input_dilation > 1 for axis in windows),
    )


def _real_taps(window: Any, size_in: int, size_out: int) -> int:
    """How often a window meets an element of its input along one axis."""
    if window.size * size_out > _MOST_TAPS or max(window.size, size_out) > _LONGEST_AXIS:
        raise ValueError("the window is too large")
    starts = np.arange(size_out) * max(1, window.stride) - window.padding_low
    offsets = np.arange(window.size) * max(1, window.kernel_dilation)
    spacing, taps = max(1, window.input_dilation), 0
    shorter, longer = sorted((starts, offsets), key=len)
    for each in shorter:
        index, remainder = np.divmod(longer + each, spacing)
        taps += int(((remainder == 0) & (index >= 0) & (index < size_in)).sum())
    return taps


def _setting(instruction: Instruction, name: str) -> Any:
    config = json.loads(text(instruction.message.backend_config))
    return config.get(name, config)


def _cudnn_attention(instruction: Instruction) -> Arithmetic:
    config = _setting(instruction, "cudnn_fmha_backend_config")
    batch, heads, queries, keys = map(int, config["intermediate_tensor_shape"]["dimensions"])
    mask, window = config.get("mask_type", ""), int(config.get("sliding_window_length") or 0)
    share = causal_share(queries, keys, window) if "CAUSAL" in mask or window else EVERY_PAIR
    if "PADDING" in mask or "Bias" in instruction.target:
        share = share._replace(least=0)
    qk_dim, v_dim = (instruction.operands[at].result.shape[-1] for at in (0, 2))
    scores, is_backward = batch * heads * queries * keys, "Backward" in instruction.target
    return Arithmetic(attention_flops(scores, qk_dim, v_dim, is_backward=is_backward), share)


def _transformer_engine_attention(instruction: Instruction) -> Arithmetic:
    found = _TE_SETTING.findall(text(instruction.message.backend_config))
    config = {name: int(value) for name, value in found}
    queries, keys = config["q_max_seqlen"], config["kv_max_seqlen"]
    # A window's side is negative where it has no limit.
    sides = (config.get(f"window_size_{side}", -1) for side in ("left", "right"))
    before, after = (size if size >= 0 else None for size in sides)
    if config["mask_type"] in _TE_CAUSAL_MASKS:
        after = 0
    is_bottom_right = config["mask_type"] in _TE_BOTTOM_RIGHT_MASKS
    offset = keys - queries if config.get("bottom_right_diagonal", is_bottom_right) else 0
    share = band_share(queries, keys, before, after, offset=offset)
    if config["mask_type"] in _TE_PADDING_MASKS:
        share = share._replace(least=0)
    qk_dim = config.get("qk_head_dim") or config["head_dim"]
    flops = attention_flops(
        config["input_batch"] * config["attn_heads"] * queries * keys,
        qk_dim,
        config.get("v_head_dim", qk_dim),
        is_backward="backward" in instruction.target,
    )
    return Arithmetic(flops, share)


def _splash_attention(instruction: Instruction, kernel: str) -> Arithmetic:
    """Its mask is inside the compiled kernel. The keys' gradient is given the whole pass."""
    arrays = [operand.result for operand in instruction.operands]
    query, key, value = [each.shape for each in arrays if each.dtype not in (None, "int8")][:3]
    scores = prod(query[:-1]) * key[-2]
    flops = attention_flops(scores, query[-1], value[-1], is_backward=kernel != "fwd")
    return Arithmetic(0 if kernel == "dq" else flops, UNSEEN_MASK)
