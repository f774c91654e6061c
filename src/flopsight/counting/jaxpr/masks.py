"""Attention masks as formulas of their indices, and the share of the pairs that one allows.

A mask is built from index grids and constants, so numpy can evaluate any of its rows. Where it
depends on the batch, as padding does, each value has two bounds, and so does the share.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np

from flopsight.counting.xla_formulas import UNSEEN_MASK, Shape, Share

# No mask takes more operations. Longer chains, such as rotary embeddings', are not followed.
MOST_OPERATIONS = 300
# A larger mask is evaluated at evenly spaced queries, which is exact for a causal one.
_MOST_EVALUATED_PAIRS = 2**20
_FEWEST_QUERIES = 64
# A score that is lowered by this much has no weight after the softmax.
_MASKING_BIAS = -1e3
# The bounds of what is not known. A float, like a learned bias, masks nothing until it is scaled.
_LARGEST_FLOAT, _LARGEST_INTEGER = 100.0, 2.0**40

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "min": np.minimum,
    "max": np.maximum,
    "rem": np.fmod,
    "div": lambda a, b: np.trunc(a / b).astype(int) if np.result_type(a).kind in "iu" else a / b,
    "floor": np.floor,
    "log": np.log,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
    "is_allowed_by_bias": lambda bias: bias > _MASKING_BIAS,
}
REARRANGEMENTS = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice")

# These take their result's elements from their first operand, at places that are not followed.
_SELECTIONS = ("dynamic_slice", "gather", "rev", "tile")

# The operations that `_bounds` can follow through unknown numbers.
_BOUNDED = frozenset(
    (
        *REARRANGEMENTS,
        *"convert_element_type concatenate add sub mul neg min max select_n".split(),
        *"eq ne lt le gt ge".split(),
    )
)


class _Constant:
    """An array that a program closes over. It is fetched from its device only if it is read."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def read(self) -> Any:
        self._array = np.asarray(self._array)
        return self._array if self._array.dtype.kind in "biuf" else self._array.astype(np.float32)


class Formula(NamedTuple):
    """An array, as an `operation` on `operands`. `size` counts all the operations in it."""

    operation: str
    shape: Shape
    operands: tuple["Formula", ...] = ()
    detail: Any = None
    size: int = 1
    is_known: bool = True


def constant(array: Any) -> Formula:
    return Formula("constant", np.shape(array), detail=_Constant(array))


def iota(shape: Shape, axis: int) -> Formula:
    return Formula("iota", shape, detail=axis)


def unknown(shape: Shape, dtype: str = "bool") -> Formula:
    largest = _LARGEST_FLOAT if "float" in dtype else _LARGEST_INTEGER
    bounds = (np.False_, np.True_) if dtype == "bool" else (-largest, largest)
    return Formula("unknown", shape, detail=bounds, is_known=False)


def combine(operation: str, shape: Shape, *operands: Formula, detail: Any = None) -> Formula:
    size = 1 + sum(operand.size for operand in operands)
    is_known = all(operand.is_known for operand in operands)
    return Formula(operation, shape, operands, detail, size, is_known)


def any_part_of(whole: Formula, shape: Shape) -> Formula:
    """An array whose elements are among those of another, so that they have its bounds."""
    return Formula("any_part", shape, (whole,), size=whole.size + 1, is_known=False)


def parts_of(whole: Formula, axis: int, sizes: Sequence[int]) -> list[Formula]:
    """The results of a split."""
    parts, starts = [], [0] * len(whole.shape)
    for size in sizes:
        shape = (*whole.shape[:axis], int(size), *whole.shape[axis + 1 :])
        parts.append(combine("slice", shape, whole, detail=(tuple(starts), (1,) * len(shape))))
        starts[axis] += int(size)
    return parts


def result_of(equation: Any, operands: Sequence[Formula]) -> Formula | None:
    """The formula of an equation's result, if masks are built with its primitive."""
    name, params = equation.primitive.name, equation.params
    result = equation.outvars[0].aval
    detail: Any
    if name == "iota":
        return iota(result.shape, params["dimension"])
    if name == "dynamic_slice" and all(start.is_known for start in operands[1:]):
        # XLA moves a slice back until it fits.
        sizes = zip(operands[1:], operands[0].shape, result.shape, strict=True)
        starts = [np.clip(whole_value(start), 0, whole - part) for start, whole, part in sizes]
        name, operands, detail = (
            "slice",
            operands[:1],
            (tuple(map(int, starts)), (1,) * len(starts)),
        )
    elif name in _SELECTIONS:
        is_bias = "float" in str(result.dtype) and operands[0].size < MOST_OPERATIONS
        return any_part_of(operands[0], result.shape) if is_bias else None
    elif name == "concatenate":
        detail = params["dimension"]
    elif name == "stack":
        name, detail = "concatenate", params["axis"]
        layer_shape = (*result.shape[:detail], 1, *result.shape[detail + 1 :])
        operands = [combine("reshape", layer_shape, each) for each in operands]
    elif name == "convert_element_type":
        detail = {"b": bool, "i": np.int64, "u": np.int64}.get(result.dtype.kind, np.float32)
    elif name == "broadcast_in_dim":
        detail = params["broadcast_dimensions"]
    elif name == "transpose":
        detail = params["permutation"]
    elif name == "slice":
        detail = params["start_indices"], params["strides"] or (1,) * len(result.shape)
    elif name in _ELEMENTWISE or name in REARRANGEMENTS:
        detail = None
    else:
        return None
    formula = combine(name, result.shape, *operands, detail=detail)
    is_logic = name in ("and", "or", "not") and result.dtype.kind == "b"
    has_bounds = formula.is_known or is_logic or name in _BOUNDED
    has_bounds &= name != "select_n" or len(operands) == 3
    return formula if has_bounds and formula.size <= MOST_OPERATIONS else None


def whole_value(formula: Formula) -> Any:
    """All the elements of a small formula that `is_known`."""
    index = np.ix_(*map(np.arange, formula.shape))
    return np.broadcast_to(_evaluate(formula, index), formula.shape)


def allowed_share(mask: Formula, shape: Shape) -> Share:
    """The share of true values in a mask, when its indices run over `shape`."""
    if len(shape) < 2:
        return UNSEEN_MASK
    queries, keys = shape[-2:]
    count = min(queries, max(_FEWEST_QUERIES, _MOST_EVALUATED_PAIRS // keys))
    rows = _spaced(queries, count)
    index = np.ix_(*map(np.arange, shape[:-2]), rows, np.arange(keys))
    shares = []
    for bound in _bounds(mask, index):
        allowed = np.array(bound, bool, ndmin=len(shape))
        by_row = allowed.mean(axis=(*range(len(shape) - 2), -1))
        by_query = np.interp(np.arange(queries), rows, np.broadcast_to(by_row, rows.shape))
        shares.append(float(by_query.mean()))
    return Share(min(shares), max(shares))


def both(first: Formula | None, second: Formula, shape: Shape) -> Formula:
    """The pairs that two masks allow. None is no mask."""
    return combine("and", shape, first or constant(True), second)


def _bounds(formula: Formula, index: Sequence[Any]) -> tuple[Any, Any]:
    """The least and the most that each value can be. False is less than True."""
    operation, operands = formula.operation, formula.operands
    if formula.is_known:
        value = _evaluate(formula, index)
        return value, value
    if operation == "unknown":
        return formula.detail[0], formula.detail[1]
    if operation == "any_part":
        grid = np.ix_(*(_spaced(size, _FEWEST_QUERIES) for size in operands[0].shape))
        least, most = _bounds(operands[0], grid)
        return np.min(least), np.max(most)
    if operation == "concatenate":
        lows, highs = zip(*(_bounds(*part) for part in _parts_at(formula, index)), strict=True)
        return _joined(formula, index, lows), _joined(formula, index, highs)
    if operation in REARRANGEMENTS:
        return _bounds(operands[0], _source_index(formula, index))
    ranges = [_bounds(each, _broadcast(each.shape, index)) for each in operands]
    if operation == "convert_element_type":
        if formula.detail is bool:
            return _equality_bounds("ne", ranges[0], (0, 0))
        return np.asarray(ranges[0][0], float), np.asarray(ranges[0][1], float)
    if operation in ("eq", "ne"):
        return _equality_bounds(operation, *ranges)
    # Each of the others is at its least and its most where every operand is at one of its bounds.
    with np.errstate(all="ignore"):
        corners = [_ELEMENTWISE[operation](*corner) for corner in product(*ranges)]
    return reduce(np.fmin, corners), reduce(np.fmax, corners)


def _equality_bounds(operation: str, first: Any, second: Any) -> tuple[Any, Any]:
    may_be_equal = np.logical_and(first[0] <= second[1], second[0] <= first[1])
    is_equal = np.logical_and(first[0] == second[1], second[0] == first[1])
    return (is_equal, may_be_equal) if operation == "eq" else (~may_be_equal, ~is_equal)


def _evaluate(formula: Formula, index: Sequence[Any]) -> Any:
    """The values at an open grid of indices. An axis that they do not depend on stays of size 1."""
    operation, operands, detail = formula.operation, formula.operands, formula.detail
    if operation == "constant":
        return detail.read()[tuple(index)]
    if operation == "iota":
        return index[detail]
    if operation == "convert_element_type":
        return np.asarray(_evaluate(operands[0], index)).astype(detail)
    if operation == "concatenate":
        return _joined(formula, index, [_evaluate(*part) for part in _parts_at(formula, index)])
    if operation in REARRANGEMENTS:
        return _evaluate(operands[0], _source_index(formula, index))
    values = [_evaluate(each, _broadcast(each.shape, index)) for each in operands]
    with np.errstate(all="ignore"):
        return _ELEMENTWISE[operation](*values)


def _spaced(size: int, count: int) -> Any:
    """At most `count` evenly spaced indices, with the first and the last."""
    return np.unique(np.linspace(0, size - 1, count).round().astype(np.int64))


def _parts_at(formula: Formula, index: Sequence[Any]) -> Iterator[tuple[Formula, Sequence[Any]]]:
    """Each part of a concatenation, with the indices moved and clipped into it."""
    axis, start = formula.detail, 0
    for part in formula.operands:
        if size := part.shape[axis]:
            yield (
                part,
                [*index[:axis], np.clip(index[axis] - start, 0, size - 1), *index[axis + 1 :]],
            )
            start += size


def _joined(formula: Formula, index: Sequence[Any], values: Sequence[Any]) -> Any:
    """A concatenation's values, from those of its `_parts_at` the same indices."""
    axis = formula.detail
    ends = accumulate(part.shape[axis] for part in formula.operands if part.shape[axis])
    return np.select([index[axis] < end for end in ends], values, values[-1])


def _broadcast(shape: Shape, index: Sequence[Any]) -> list[Any]:
    return [0 if size == 1 else at for size, at in zip(shape, index, strict=False)]


def _source_index(formula: Formula, index: Sequence[Any]) -> Sequence[Any]:
    """Where a rearranged array's elements are in its operand."""
    source = formula.operands[0].shape
    if formula.operation == "broadcast_in_dim":
        return _broadcast(source, [index[axis] for axis in formula.detail])
    if formula.operation == "transpose":
        return [index[formula.detail.index(axis)] for axis in range(len(source))]
    if formula.operation == "slice":
        return [
            start + at * stride for at, start, stride in zip(index, *formula.detail, strict=True)
        ]

    # A reshape. The last axes that it keeps are passed through, so that the grid stays open.
    axes = [(size, at) for size, at in zip(formula.shape, index, strict=True) if size != 1]
    found: list[Any] = [0] * len(source)
    source_axes = [axis for axis, size in enumerate(source) if size != 1]
    while axes and source_axes and axes[-1][0] == source[source_axes[-1]]:
        found[source_axes.pop()] = axes.pop()[1]
    flat = reduce(lambda total, axis: total * axis[0] + axis[1], axes, 0)
    for axis in reversed(source_axes):
        flat, found[axis] = divmod(flat, source[axis])
    return found
