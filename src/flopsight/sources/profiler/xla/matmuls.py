"""The FLOPs of HLO's dots and convolutions, and of the libraries' calls that stand for them."""

import json
import re
from math import prod
from typing import Any, NamedTuple

from flopsight.counting.xla_formulas import (
    EVERY_PAIR,
    UNSEEN_MASK,
    Shape,
    Share,
    attention_flops,
    band_share,
    causal_share,
    dot_flops,
)
from flopsight.sources.profiler.xla.compiler_zeros import ragged_groups
from flopsight.sources.profiler.xla.convolutions import (
    Convolution,
    ProgramConvolutions,
    is_convolution,
    products_of_rewritten_convolution,
)
from flopsight.sources.profiler.xla.hlo import HloProgram, Instruction
from flopsight.sources.profiler.xla.messages import text

_SPLASH = re.compile(r"splash_m[hq]a_(fwd|dkv|dq)")
_TE_SETTING = re.compile(r"(\w+) = (-?\d+) :")
# Transformer Engine's `NVTE_Mask_Type`.
_TE_CAUSAL_MASKS, _TE_PADDING_MASKS = (2, 3, 4, 5), (1, 3, 5)
_TE_BOTTOM_RIGHT_MASKS = (4, 5)


class Arithmetic(NamedTuple):
    """An instruction's FLOPs with no mask. Fused attention has the `share` that its mask allows.

    A dot with batch axes may be attention that is written out, and `shapes` are its three arrays'.
    If the work is not known exactly, `flops` is the most that it can be.
    """

    flops: int
    share: Share | None = None
    shapes: tuple[Shape, ...] = ()
    least_flops: int | None = None


class ProgramArithmetic:
    """Finds the arithmetic of one program's instructions."""

    def __init__(self, program: HloProgram) -> None:
        self._program = program
        self._convolutions = ProgramConvolutions(program)

    def of(self, instruction: Instruction) -> Arithmetic | None:
        """None if it is no matmul, or one that is not known. Damaged shapes raise."""
        if is_convolution(instruction):
            return self._convolution(Convolution.of(instruction))
        if products := products_of_rewritten_convolution(self._program, instruction):
            return Arithmetic(2 * products)
        if axes := _right_operands_axes(instruction):
            return self._dot(instruction, *axes)
        if instruction.opcode != "custom-call":
            return None
        if instruction.target.startswith("__cudnn$fmha"):
            return _cudnn_attention(instruction)
        if instruction.target.startswith("te_fused_attn"):
            return _transformer_engine_attention(instruction)
        if splash := _SPLASH.search(f"{instruction.name} {instruction.scope}"):
            return _splash_attention(instruction, splash[1])
        return None

    def _dot(self, instruction: Instruction, contracted: Any, batch: Any) -> Arithmetic:
        lhs, rhs = (operand.result.shape for operand in instruction.operands[:2])
        flops = dot_flops(lhs, rhs, (*contracted, *batch))
        shapes = (instruction.result.shape, lhs, rhs) if len(batch) else ()
        flops //= self._convolutions.widenings.get(instruction.name, 1)
        groups = ragged_groups(self._program, instruction)
        return Arithmetic(flops // groups.least, shapes=shapes, least_flops=flops // groups.most)

    def _convolution(self, convolution: Convolution) -> Arithmetic:
        if convolution.is_dot:
            shapes = convolution.outputs, convolution.inputs, convolution.kernel
            is_batched = convolution.has_holes
            return Arithmetic(convolution.flops_as_dot(), shapes=shapes if is_batched else ())
        least, most = self._convolutions.flops_range(convolution)
        return Arithmetic(most, least_flops=least)


def _right_operands_axes(instruction: Instruction) -> tuple[Any, Any] | None:
    """A dot's contracted axes and its batch axes. None for what is no dot."""
    opcode, message = instruction.opcode, instruction.message
    if opcode in ("dot", "scaled-dot"):
        return message.dot_axes.rhs_contracted, message.dot_axes.rhs_batch
    if opcode == "ragged-dot":
        axes = message.ragged_dot_axes
        return (*axes.dot_axes.rhs_contracted, *axes.dot_axes.rhs_batch, *axes.rhs_group), ()
    if instruction.target.startswith("__cublas"):
        axes = _setting(instruction, "gemm_backend_config")["dot_dimension_numbers"]
        contracted = list(map(int, axes.get("rhs_contracting_dimensions", ())))
        return contracted, list(map(int, axes.get("rhs_batch_dimensions", ())))
    return None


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
