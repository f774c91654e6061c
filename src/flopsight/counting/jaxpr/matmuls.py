"""The FLOPs of each primitive that multiplies matrices."""

from math import prod
from typing import Any, Literal, NamedTuple

from flopsight.core.dtypes import BITS, known_dtype
from flopsight.counting.jaxpr.values import Scores, dtype_of, shape_of
from flopsight.counting.xla_formulas import (
    EVERY_PAIR,
    Shape,
    Share,
    convolution_taps,
    dot_flops,
    gradient_taps,
)

# `lookup` is a product with a one-hot matrix, which only picks rows.
Purpose = Literal["forward", "input_grad", "weight_grad", "recompute", "after_backward", "lookup"]
# fp32 operands that the device may round: to TF32 on a GPU, and to bf16 on a TPU.
ROUNDED_FP32 = "rounded-fp32"
DOTS = ("dot_general", "ragged_dot", "ragged_dot_general")
CONVOLUTION = "conv_general_dilated"
PRIMITIVES = (*DOTS, CONVOLUTION, "scaled_matmul_wrapper", "scaled_dot")


class Matmul(NamedTuple):
    """One equation's FLOPs on all devices, with no mask, over all the times that it runs.

    A branch makes them a range. `repeated_flops` are what devices do that another does too. It
    has the same `signature` as its gradients. It may make `scores`, or multiply them by values.
    """

    scope: str
    purpose: Purpose
    dtype: str | None
    least_flops: int
    most_flops: int
    repeated_flops: int
    signature: tuple[Shape, ...]
    scores: Scores | None

    @property
    def share(self) -> Share | None:
        """That of the pairs that its mask allows, if it is attention's in the forward pass."""
        return self.scores.share if self.scores else None

    @property
    def least_masked_flops(self) -> float:
        return self.least_flops * (self.share or EVERY_PAIR).least

    @property
    def most_masked_flops(self) -> float:
        return self.most_flops * (self.share or EVERY_PAIR).most


def flops_of(equation: Any, purpose: Purpose) -> int:
    name, params = equation.primitive.name, equation.params
    lhs, rhs = map(shape_of, equation.invars[:2])
    if name == CONVOLUTION:
        return _convolution_flops(equation, lhs, rhs, purpose)
    if name == "scaled_matmul_wrapper":
        return dot_flops(lhs, rhs, (0, 2))
    if name == "ragged_dot":
        return dot_flops(lhs, rhs, (0, 1))
    if name == "ragged_dot_general":
        numbers = params["ragged_dot_dimension_numbers"]
        (_, contracted), (_, batch) = numbers.dot_dimension_numbers
        return dot_flops(lhs, rhs, (*contracted, *batch, *numbers.rhs_group_dimensions))
    (_, contracted), (_, batch) = params["dimension_numbers"]
    # Inner products of matching rows are elementwise work, such as fused attention's row sums.
    is_rowwise = len(lhs) == len(rhs) == len(contracted) + len(batch)
    return 0 if is_rowwise else dot_flops(lhs, rhs, (*contracted, *batch))


def has_batch_axes(equation: Any) -> bool:
    return equation.primitive.name == "dot_general" and bool(
        equation.params["dimension_numbers"][1][0]
    )


def sums_over_rows(equation: Any) -> bool:
    """Whether a dot contracts both operands' first axis, as a weight's gradient does the batch."""
    if equation.primitive.name != "dot_general":
        return False
    return all(0 in axes for axes in equation.params["dimension_numbers"][0])


def matmul_dtype(equation: Any) -> str | None:
    """The wider of the operands' dtypes."""
    dtypes = list(filter(None, (known_dtype(dtype_of(each)) for each in equation.invars[:2])))
    dtype = max(dtypes, key=BITS.__getitem__, default=None)
    precision = str(equation.params.get("precision"))
    is_exact = "HIGHEST" in precision or (
        precision.endswith("F32_F32_F32") and "TF32" not in precision
    )
    return ROUNDED_FP32 if dtype == "fp32" and not is_exact else dtype


def _convolution_flops(equation: Any, lhs: Shape, rhs: Shape, purpose: Purpose) -> int:
    lhs_axes, rhs_axes, out_axes = equation.params["dimension_numbers"]
    out = shape_of(equation.outvars[0])
    sizes = (
        [lhs[axis] for axis in lhs_axes[2:]],
        [rhs[axis] for axis in rhs_axes[2:]],
        [out[axis] for axis in out_axes[2:]],
    )
    has_holes = max(equation.params["lhs_dilation"], default=1) > 1
    if purpose in ("input_grad", "weight_grad"):
        taps = gradient_taps(
            *sizes,
            is_of_weights=purpose == "weight_grad",
            is_strided=max(equation.params["window_strides"], default=1) > 1,
            has_holes=has_holes,
        )
    else:
        taps = convolution_taps(*sizes, is_transposed=has_holes)
    return 2 * prod(out[axis] for axis in out_axes[:2]) * int(rhs[rhs_axes[1]]) * taps
