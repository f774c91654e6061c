"""The FLOPs of HLO's convolutions, as the model wrote them and not as the compiler has.

A gradient costs as much as its forward convolution. The compiler rewrites gradients freely, so
each is priced by the forward convolution whose arrays are as large as its own.

A tap is one product of a kernel's element and an input's, for one pair of channels. The holes of a
transposed convolution are the zeros that dilate its input.
"""

from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from flopsight.counting.xla_formulas import Shape, convolution_taps, gradient_taps
from flopsight.sources.profiler.xla.compiler_zeros import widened_gradients
from flopsight.sources.profiler.xla.hlo import HloProgram, Instruction

_LONGEST_AXIS, _MOST_TAPS = 2**22, 2**26


def is_convolution(instruction: Instruction) -> bool:
    return instruction.opcode == "convolution" or instruction.target.startswith("__cudnn$conv")


def products_of_rewritten_convolution(program: HloProgram, instruction: Instruction) -> int:
    """A depthwise convolution of one tap becomes a product, and one of one output a sum of them.

    The compiler gives that sum and its product no scope. Anything else has 0 such products.
    """
    if instruction.opcode == "reduce" and not instruction.scope and instruction.operands:
        product = program.origin(instruction.operands[0])
        is_rewritten = not product.scope and program.is_from_jax
    else:
        product, is_rewritten = instruction, instruction.scope.endswith("conv_general_dilated")
    if product.opcode != "multiply" or not is_rewritten:
        return 0
    for factor in map(program.origin, product.operands):
        if factor.opcode == "broadcast" and factor.operands[0].result.size == 1:
            return 0
    return product.result.size


class Convolution(NamedTuple):
    """An instruction with its three arrays, in the roles that its axes are numbered for."""

    instruction: Instruction
    inputs: Shape
    kernel: Shape
    outputs: Shape

    @classmethod
    def of(cls, instruction: Instruction) -> "Convolution":
        """cuDNN's gradients keep the forward's axes, and make one of its operands."""
        first, second = (operand.result.shape for operand in instruction.operands[:2])
        result = instruction.result.shape
        if "BackwardInput" in instruction.target:
            return cls(instruction, result, second, first)
        if "BackwardFilter" in instruction.target:
            return cls(instruction, first, result, second)
        return cls(instruction, first, second, result)

    @property
    def sizes(self) -> list[int]:
        return sorted(map(prod, (self.inputs, self.kernel, self.outputs)))

    @property
    def has_holes(self) -> bool:
        return any(axis.input_dilation > 1 for axis in self._windows)

    @property
    def is_dot(self) -> bool:
        """A TPU writes a dot as a convolution, whose windows mostly meet padding and holes."""
        return self.instruction.scope.endswith("dot_general")

    def flops_as_dot(self) -> int:
        inputs, _, outputs = self._spatial_sizes()
        windows = zip(self._windows, inputs, outputs, strict=True)
        return self._flops_of_a_tap() * prod(_real_taps(*each) for each in windows)

    def flops_as_forward(self) -> int:
        inputs, kernel, outputs = self._spatial_sizes()
        if self._windows and all(axis.is_reversed for axis in self._windows):
            # Where the kernel is larger than the image, the compiler slides the image over it.
            inputs, kernel = kernel, inputs
        taps = convolution_taps(inputs, kernel, outputs, is_transposed=self.has_holes)
        return self._flops_of_a_tap() * taps

    def flops_as_gradient(self) -> int:
        """HLO does not say which gradient it is. A kernel is taken to be smaller than its maps."""
        if "Backward" in self.instruction.target:
            return self.flops_as_forward()
        lhs, rhs, result = self._spatial_sizes()
        return self._flops_of_a_tap() * gradient_taps(
            lhs,
            rhs,
            result,
            is_of_weights=prod(rhs) > prod(result),
            is_strided=any(axis.stride > 1 for axis in self._windows),
            has_holes=self.has_holes,
        )

    @property
    def _windows(self) -> Any:
        return self.instruction.message.window.axes

    def _spatial_sizes(self) -> tuple[list[int], list[int], list[int]]:
        axes = self.instruction.message.convolution_axes
        return (
            [self.inputs[axis] for axis in axes.input_spatial],
            [self.kernel[axis] for axis in axes.kernel_spatial],
            [self.outputs[axis] for axis in axes.output_spatial],
        )

    def _flops_of_a_tap(self) -> int:
        axes = self.instruction.message.convolution_axes
        outputs = self.outputs[axes.output_batch] * self.outputs[axes.output_feature]
        return int(2 * outputs * self.kernel[axes.kernel_input])


class ProgramConvolutions:
    """Prices the convolutions of one program."""

    def __init__(self, program: HloProgram) -> None:
        self._program = program

    def flops_range(self, convolution: Convolution) -> tuple[int, int]:
        """The least and the most. They differ if a gradient fits forwards of several costs."""
        if not self._is_gradient(convolution.instruction):
            flops = convolution.flops_as_forward()
            return flops, flops
        widening = self.widenings.get(convolution.instruction.name, 1)
        arrays = convolution.inputs, convolution.kernel
        sizes = sorted([*map(prod, arrays), prod(convolution.outputs) // widening])
        own = convolution.flops_as_gradient() // widening
        costs = [flops for its_sizes, flops in self._forwards if its_sizes == sizes]
        if own in costs or not costs:
            return own, own
        return min(costs), max(costs)

    def _is_gradient(self, instruction: Instruction) -> bool:
        """What the compiler has made anew has no scope."""
        if "Backward" in instruction.target:
            return True
        return "transpose(" in instruction.scope if instruction.scope else self._has_gradients

    @cached_property
    def widenings(self) -> dict[str, int]:
        return widened_gradients(self._program)

    @cached_property
    def _has_gradients(self) -> bool:
        return any("transpose(" in each.scope for each in self._program.by_name.values())

    @cached_property
    def _forwards(self) -> list[tuple[list[int], int]]:
        """The sizes of each one's arrays, and its FLOPs."""
        found = map(Convolution.of, filter(is_convolution, self._program.by_name.values()))
        return [
            (each.sizes, each.flops_as_forward())
            for each in found
            if not (each.is_dot or self._is_gradient(each.instruction))
        ]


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
