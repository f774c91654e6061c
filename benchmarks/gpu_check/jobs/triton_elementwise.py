"""The MLP's activation is a pair of Triton kernels. They multiply no matrices, so they are free."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_check.jobs.model import Kernels
from gpu_check.jobs.training import Training, read_options

# On a CPU, Triton's interpreter runs one block at a time in Python, so blocks are larger there.
_BLOCK = {"cuda": 1024, "cpu": 2**17}


@triton.jit
def squared_relu_kernel(inputs, outputs, count, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    positive = tl.maximum(tl.load(inputs + offsets, mask=offsets < count), 0.0)
    tl.store(outputs + offsets, positive * positive, mask=offsets < count)


@triton.jit
def squared_relu_gradient_kernel(inputs, gradients, outputs, count, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    positive = tl.maximum(tl.load(inputs + offsets, mask=offsets < count), 0.0)
    gradient = tl.load(gradients + offsets, mask=offsets < count)
    tl.store(outputs + offsets, 2.0 * positive * gradient, mask=offsets < count)


def _launch(kernel: triton.JITFunction, *operands: Tensor) -> Tensor:
    operands = tuple(operand.contiguous() for operand in operands)
    outputs = torch.empty_like(operands[0])
    count, block = outputs.numel(), _BLOCK[outputs.device.type]
    kernel[(triton.cdiv(count, block),)](*operands, outputs, count, block=block)
    return outputs


class SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs: Tensor) -> Tensor:
        context.save_for_backward(inputs)
        return _launch(squared_relu_kernel, inputs)

    @staticmethod
    def backward(context, gradient: Tensor) -> Tensor:
        return _launch(squared_relu_gradient_kernel, *context.saved_tensors, gradient)


def activation(hidden: Tensor) -> Tensor:
    """In fp32, since the interpreter has no arithmetic in bf16."""
    return SquaredRelu.apply(hidden.float())


def main() -> None:
    training = Training(read_options(), Kernels(activation=activation))
    training.run(training.step)
    training.save()


if __name__ == "__main__":
    main()
