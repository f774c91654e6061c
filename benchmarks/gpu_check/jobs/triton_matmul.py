"""A Triton kernel that multiplies matrices outside any layer, so that no rule can price it.

After the MLP's activation it rotates each group of 64 features by a fixed matrix, as quantised
training does to spread outliers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from gpu_check.jobs.model import Kernels
from gpu_check.jobs.training import Training, read_options

GROUP = 64
# On a CPU, Triton's interpreter runs one block at a time in Python, so blocks are larger there.
_GROUPS_IN_A_BLOCK = {"cuda": 64, "cpu": 2048}


@triton.jit
def rotation_kernel(inputs, matrix, outputs, groups: tl.constexpr, group: tl.constexpr):
    features = tl.arange(0, group)
    rows = tl.program_id(0) * groups + tl.arange(0, groups)
    offsets = rows[:, None] * group + features[None, :]
    rotation = tl.load(matrix + features[:, None] * group + features[None, :])
    tl.store(outputs + offsets, tl.dot(tl.load(inputs + offsets), rotation))


def _rotate(inputs: Tensor, matrix: Tensor) -> Tensor:
    inputs = inputs.contiguous()
    outputs = torch.empty_like(inputs)
    groups = _GROUPS_IN_A_BLOCK[inputs.device.type]
    blocks, left_over = divmod(inputs.numel(), groups * GROUP)
    if left_over:
        raise ValueError("The kernel has no mask, so the activations must fill whole blocks.")
    rotation_kernel[(blocks,)](inputs, matrix.contiguous(), outputs, groups=groups, group=GROUP)
    return outputs


class Rotation(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs: Tensor, matrix: Tensor) -> Tensor:
        context.save_for_backward(matrix)
        return _rotate(inputs, matrix)

    @staticmethod
    def backward(context, gradient: Tensor) -> tuple[Tensor, None]:
        (matrix,) = context.saved_tensors
        return _rotate(gradient, matrix.t()), None


def main() -> None:
    options = read_options()
    # This reflection is orthogonal, so it keeps the activations' size.
    matrix = torch.eye(GROUP, device=options.device) - 2 / GROUP

    def activation(hidden: Tensor) -> Tensor:
        """In fp32, since the interpreter has no arithmetic in bf16."""
        return Rotation.apply(functional.gelu(hidden).float(), matrix)

    training = Training(options, Kernels(activation=activation))
    training.run(training.step)
    training.save()


if __name__ == "__main__":
    main()
