"""What is known of each array in a jaxpr, and how an equation passes that on to its results."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from flopsight.counting.jaxpr import masks
from flopsight.counting.jaxpr.masks import Formula
from flopsight.counting.xla_formulas import Shape, Share

# These return their operand's elements, in the same shape.
_IDENTITIES = frozenset(
    """copy copy_p stop_gradient name sharding_constraint reshard mesh_cast device_put pvary pcast
    reduce_precision layout_constraint optimization_barrier""".split()
)
# After these, a weight is still a weight.
_KEEP_WEIGHTS = frozenset(
    (
        *masks.REARRANGEMENTS,
        "convert_element_type",
        "dynamic_slice",
        "all_gather",
        "split",
        "unstack",
    )
)
# What scores go through on the way to their softmax, and from there to the values.
_KEEP_SCORES = frozenset(
    "convert_element_type add sub mul div exp exp2 tanh min max select_n".split()
)


class Scores:
    """A dot's result. It is attention's once a softmax has given it the `share` of its mask."""

    def __init__(self, shape: Shape, *, is_batched: bool, share: Share | None = None) -> None:
        self.shape, self.is_batched, self.share = shape, is_batched, share


class Value(NamedTuple):
    """An array in a program.

    `formula` gives what is known of its elements. `input_number` is that of the program's argument
    or constant that it is a part of. It may be made from `scores`, before their softmax or after
    it, and have a `mask` on them. If it is a concatenation, `joined` has all the scores in it, and
    `is_score` says which of its elements those are.
    """

    formula: Formula | None = None
    input_number: int | None = None
    scores: Scores | None = None
    mask: Formula | None = None
    joined: tuple[Scores, ...] = ()
    is_score: Formula | None = None
    is_one_hot: bool = False  # A matmul with it only picks rows.
    is_flipped: bool = False  # As a convolution's kernel is, for the gradient of its input.
    is_scaled_input: bool = False  # An argument times a constant, such as a weight over its fan-in.
    follows_backward: bool = False  # It is made from a gradient.

    @property
    def may_be_weight(self) -> bool:
        return self.input_number is not None or self.is_scaled_input

    @property
    def is_known(self) -> bool:
        """Whether its elements follow from indices and constants alone."""
        return self.formula is not None and self.formula.is_known


def dtype_of(variable: Any) -> str:
    return str(getattr(variable.aval, "dtype", ""))


def shape_of(variable: Any) -> tuple[int, ...]:
    return tuple(getattr(variable.aval, "shape", ()))


def is_float(variable: Any) -> bool:
    return "float" in dtype_of(variable)


def results_of(equation: Any, operands: Sequence[Value]) -> list[Value]:
    """For an equation that is no matmul, and holds no jaxpr."""
    name = equation.primitive.name
    if name in _IDENTITIES and len(operands) == len(equation.outvars):
        return list(operands)
    result = Value(follows_backward=any(each.follows_backward for each in operands))
    if name == "rev":
        result = result._replace(is_flipped=True)
    if name in ("mul", "div", *_KEEP_WEIGHTS):
        unknown = [each for each in operands if each.may_be_weight or not each.is_known]
        result = result._replace(is_scaled_input=len(unknown) == 1 and unknown[0].may_be_weight)
    if name in _KEEP_WEIGHTS:
        first = operands[0]
        result = result._replace(input_number=first.input_number, is_one_hot=first.is_one_hot)
    formulas = [each.formula for each in operands if each.formula]
    if name == "split":
        parts = masks.parts_of(formulas[0], equation.params["axis"], equation.params["sizes"])
        return [result._replace(formula=part) for part in parts]
    if len(equation.outvars) != 1:
        return [result] * len(equation.outvars)

    result = result._replace(formula=masks.result_of(equation, formulas))
    if name == "eq" and any(map(_is_index_grid, formulas)):
        result = result._replace(is_one_hot=not all(each.is_known for each in operands))
    if scores := next((each for each in operands if each.scores), None):
        result = _as_scores(result, scores, equation, operands)
    return [result]


def _is_index_grid(formula: Formula) -> bool:
    if formula.operation in (*masks.REARRANGEMENTS, "convert_element_type"):
        return _is_index_grid(formula.operands[0])
    return formula.operation == "iota"


def _as_scores(result: Value, scores: Value, equation: Any, operands: Sequence[Value]) -> Value:
    name, mask, is_score = equation.primitive.name, scores.mask, scores.is_score
    if name == "concatenate":
        return _joined_scores(result, equation, operands)
    if name in masks.REARRANGEMENTS:
        mask, is_score = _rearranged(mask, equation), _rearranged(is_score, equation)
    elif name not in _KEEP_SCORES:
        return result
    elif allowed := _allowed_by(equation, operands):
        mask = masks.both(mask, allowed, shape_of(equation.outvars[0]))
    return result._replace(scores=scores.scores, mask=mask, joined=scores.joined, is_score=is_score)


def _rearranged(flags: Formula | None, equation: Any) -> Formula | None:
    if flags is None:
        return None
    return masks.result_of(equation, [flags]) or masks.unknown(shape_of(equation.outvars[0]))


def _joined_scores(result: Value, equation: Any, operands: Sequence[Value]) -> Value:
    """Scores beside those of a cache, or beside attention sinks, which are no pairs."""

    def concatenated(parts: Iterable[Formula]) -> Formula:
        shaped = map(masks.both, [None] * len(operands), parts, map(shape_of, equation.invars))
        shape, axis = shape_of(equation.outvars[0]), equation.params["dimension"]
        return masks.combine("concatenate", shape, *shaped, detail=axis)

    is_score = concatenated(each.is_score or masks.constant(bool(each.scores)) for each in operands)
    if is_score.size > masks.MOST_OPERATIONS:
        return result  # So many pieces are the outputs of a loop, and no attention's.
    mask = None
    if any(each.mask for each in operands):
        mask = concatenated(each.mask or masks.constant(True) for each in operands)
    joined = tuple(s for each in operands if each.scores for s in each.joined or (each.scores,))
    return result._replace(scores=joined[0], mask=mask, joined=joined, is_score=is_score)


def _allowed_by(equation: Any, operands: Sequence[Value]) -> Formula | None:
    """The pairs that an equation leaves of the scores: those that it does not lower far."""
    name, shape = equation.primitive.name, shape_of(equation.outvars[0])
    if name not in ("add", "sub", "select_n") or (name == "select_n" and len(operands) != 3):
        return None
    others = [each for each in operands if not each.scores]
    if any(each.input_number is not None and not each.is_known for each in others):
        return masks.unknown(shape)  # An argument may be a mask, or only a learned bias.
    # The same equation, with scores of zero.
    formulas = [masks.constant(0.0) if each.scores else each.formula for each in operands]
    bias = masks.combine(name, shape, *filter(None, formulas))
    return masks.combine("is_allowed_by_bias", shape, bias)
