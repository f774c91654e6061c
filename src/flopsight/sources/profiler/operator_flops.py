"""What an operator cost, from the arguments that the profiler recorded.

A trace has no results' shapes. They are derived here, and the tracer's formulas do the rest.
"""

import json
import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from flopsight.core.dtypes import BITS, known_dtype
from flopsight.core.kernel_classes import ATTENTION, MATMUL
from flopsight.counting import operators

Shape = tuple[int, ...]
Outputs = Mapping[tuple[Shape, Shape], Shape | None]

_OLD_BACKWARD = ("cudnn_convolution_backward", "miopen_convolution_backward")
_IMAGE_CHANNELS = 4
_SDPA = "_scaled_dot_product_"
# Where `is_causal` stands among the arguments, forward and backward.
CAUSAL_AT = {
    f"{_SDPA}flash_attention": (4, 11),
    f"{_SDPA}flash_attention_for_cpu": (4, 7),
    f"{_SDPA}efficient_attention": (6, 11),
    f"{_SDPA}cudnn_attention": (6, 14),
    f"{_SDPA}fused_attention_overrideable": (5, 13),
}
# The flash-attn package has the length before the heads, and a window after `causal`.
_FLASH_ATTN = {"flash_attn::_flash_attn_forward": 5, "flash_attn::_flash_attn_backward": 11}
# These call other operators, which are counted in their place.
_COMPOSITE = ("matmul", "linear")
# These multiply matrices inside, and have no formula here. Their time lowers the coverage.
_UNPRICED = re.compile(
    r"mkldnn_rnn_layer|_cudnn_rnn|miopen_rnn|_trilinear|fbgemm_linear|_native_multi_head_attention"
    r"|(quantized|onednn|mkldnn|mkl)::(_mkl)?_?q?(linear|conv)"
)
_TYPES = {"float": "fp32", "double": "fp64", "signed char": "int8"}
_OTHER_BYTES = {"long int": 8, "long": 8, "int": 4, "short int": 2, "bool": 1, "unsigned char": 1}
_READS_A_PART = ("index", "embedding", "gather", "take", "scatter", "select", "slice", "narrow")


class Cost(NamedTuple):
    """`group` is None for an operator that has no formula, or lacks what its formula needs."""

    shapes: tuple[Shape, ...] = ()
    dtype: str | None = None
    group: str | None = None
    flops: int = 0
    unmasked: int = 0
    bytes: int = 0


class Call(NamedTuple):
    name: str
    shapes: list[Shape]
    types: list[str]
    values: list[str]


def _short(name: str) -> str:
    return name.removeprefix("aten::").removesuffix("_")


def group_of(name: str) -> str | None:
    """Whether an operator of this name is arithmetic, and of which group."""
    name = _short(name)
    if name.removesuffix("_backward") in CAUSAL_AT or name in _FLASH_ATTN:
        return ATTENTION
    product = name in operators.PRODUCTS and name not in _COMPOSITE
    convolution = name in (*operators.CONVOLUTIONS, "convolution_backward", *_OLD_BACKWARD)
    return MATMUL if product or convolution or _UNPRICED.match(name) else None


def decoded(name: str, dims: bytes, types: bytes, values: bytes) -> Call:
    def listed(text: bytes) -> list[Any]:
        found = json.loads(text.decode(errors="replace") or "[]", strict=False)
        return found if isinstance(found, list) else []

    def shape(dims: Any) -> Shape:
        plain = isinstance(dims, list) and all(type(n) is int and 0 <= n < 2**48 for n in dims)
        return tuple(dims[:16]) if plain else ()

    kinds, scalars = (list(map(str, listed(text))) for text in (types, values))
    return Call(_short(name), list(map(shape, listed(dims))), kinds, scalars)


def convolution_outputs(calls: Sequence[Call]) -> Outputs:
    """Before 2023 a trace had no strides, and a backward call shows what its forward one made."""
    found: dict[tuple[Shape, Shape], Shape | None] = {}
    for call in calls:
        if call.name.endswith("convolution_backward") and len(call.shapes) > 2:
            out, signal, weight = _backward_shapes(call)
            found[signal, weight] = out if found.get((signal, weight), out) == out else None
    return found


def _backward_shapes(call: Call) -> tuple[Shape, Shape, Shape]:
    first, second, weight = call.shapes[:3]
    return (second, first, weight) if call.name in _OLD_BACKWARD else (first, second, weight)


def _dtype(name: str) -> str | None:
    return _TYPES.get(name) or known_dtype(name.removeprefix("c10::"))


def _size(name: str) -> float:
    return BITS[dtype] / 8 if (dtype := _dtype(name)) else _OTHER_BYTES.get(name, 0)


def cost(call: Call, outputs: Outputs) -> Cost:
    shapes = tuple(shape for shape in call.shapes if shape)
    typed = zip(call.shapes, call.types, strict=False)
    if formula := operators.PRODUCTS.get(call.name):
        # What follows the operands is a scale, or the place for the result.
        typed = zip(call.shapes[: formula.right + 1], call.types, strict=False)
    tensors = [(prod(shape) * _size(kind), _dtype(kind)) for shape, kind in typed if shape]
    read = sum(size for size, _ in tensors)
    largest, dtype = max(tensors, key=lambda tensor: tensor[0], default=(0, None))
    group = group_of(call.name)
    if group is None:
        # One pass over its inputs, and a result like the largest. Some are given theirs.
        given = call.name in ("copy", "fill", "zero") or call.name.startswith("triton_")
        moved = read + largest * (not given)
        partial = any(word in call.name for word in _READS_A_PART)
        return Cost(shapes, dtype, bytes=0 if partial else int(moved))
    if _UNPRICED.match(call.name):
        return Cost(shapes, dtype)
    try:
        if group == ATTENTION:
            allowed, every, written = _attention(call)
        else:
            every, written = _product(call, formula) if formula else _convolution(call, outputs)
            allowed = every
            if formula and len(call.types) > formula.left:
                dtype = _dtype(call.types[formula.left])
    except (IndexError, ValueError, TypeError, KeyError, ZeroDivisionError):
        return Cost(shapes, dtype)
    moved = read + written * BITS[dtype] / 8 if dtype else 0
    return Cost(shapes, dtype, group, 2 * allowed, 2 * every, int(moved))


def _product(call: Call, formula: operators.Product) -> tuple[int, int]:
    left, right = call.shapes[formula.left], call.shapes[formula.right]
    columns = right[-1:] if len(right) > 1 else ()
    if "pack" in call.name or "linear" in call.name:
        columns = right[:1]
    out = (*left[:-1], *columns)
    if not right:
        raise ValueError("no shapes")
    return formula.multiply_adds(left, right, out), prod(out)


def _convolution(call: Call, outputs: Outputs) -> tuple[int, int]:
    if call.name in operators.CONVOLUTIONS:
        signal, weight = call.shapes[:2]
        transposed = call.values[6:7] == ["True"]
        out = outputs[signal, weight] if not call.values else _convolved(call, transposed)
        if out is None:
            raise ValueError("no strides")
        return operators.convolution(signal, weight, out, transposed), prod(out)
    out, signal, weight = _backward_shapes(call)
    if call.values:
        transposed, wanted = call.values[7] == "True", json.loads(call.values[10].lower())[:2]
    else:
        transposed, wanted = False, [signal[1] > _IMAGE_CHANNELS, True]
    once = operators.convolution(signal, weight, out, transposed)
    return once * sum(wanted), wanted[0] * prod(signal) + wanted[1] * prod(weight)


def _convolved(call: Call, transposed: bool) -> Shape:
    signal, weight = call.shapes[:2]
    sides = len(signal) - 2
    strides, pads, dilations = ((json.loads(text) * sides)[:sides] for text in call.values[3:6])
    if transposed:
        return signal[0], weight[1], *(n * s for n, s in zip(signal[2:], strides, strict=True))
    axes = zip(signal[2:], weight[2:], strides, pads, dilations, strict=True)
    return signal[0], weight[0], *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)


def _attention(call: Call) -> tuple[int, int, int]:
    """Backward is twice forward. The scores that its kernel makes again are not needed work."""
    backward = call.name.endswith("_backward")
    query, key, value = call.shapes[backward : backward + 3]
    if call.name in _FLASH_ATTN:
        query, key, value = ((b, h, s, d) for b, s, h, d in (query, key, value))
        place = _FLASH_ATTN[call.name]
        reach, past = int(call.values[place + 1]), key[-2] - query[-2]
    else:
        place, reach, past = CAUSAL_AT[call.name.removesuffix("_backward")][backward], -1, 0
    causal = {"True": True, "False": False}[call.values[place]]
    every = sum(operators.attention(query, key, value)) * (1 + backward)
    queries, keys = query[-2], key[-2]
    allowed = queries * keys
    if causal:
        most = keys if reach < 0 else min(keys, reach + 1)
        allowed = _causal_pairs(past + queries, most) - _causal_pairs(max(0, past), most)
    written = prod(query) + (prod(key) + prod(value)) * backward
    return every * allowed // (queries * keys), every, written


def _causal_pairs(queries: int, most: int) -> int:
    rising = min(queries, most)
    return rising * (rising + 1) // 2 + (queries - rising) * most
