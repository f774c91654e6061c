"""The layers' matmuls run in FP8, with one scale for each tensor. The head stays in 16 bits."""

import torch
from torch import Tensor, nn

from gpu_check.jobs.model import Kernels
from gpu_check.jobs.training import Training, read_options

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def quantise(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The matrix in FP8, and the fp32 scale that restores it."""
    largest = torch.finfo(dtype).max
    scale = matrix.abs().max().float().clamp(min=1e-12) / largest
    return (matrix.float() / scale).clamp(-largest, largest).to(dtype), scale


def scaled_matmul(left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor) -> Tensor:
    """cuBLAS takes a row-major left operand and a column-major right one, and not two in E5M2."""
    return torch._scaled_mm(
        left.contiguous(),
        right.t().contiguous().t(),
        scale_a=left_scale,
        scale_b=right_scale,
        out_dtype=torch.bfloat16,
    )


class ScaledLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, rows: Tensor, weight: Tensor) -> Tensor:
        rows, rows_scale = quantise(rows, E4M3)
        weight, weight_scale = quantise(weight, E4M3)
        context.save_for_backward(rows, rows_scale, weight, weight_scale)
        return scaled_matmul(rows, rows_scale, weight.t(), weight_scale)

    @staticmethod
    def backward(context, gradient: Tensor) -> tuple[Tensor, Tensor]:
        rows, rows_scale, weight, weight_scale = context.saved_tensors
        gradient, gradient_scale = quantise(gradient, E5M2)
        return (
            scaled_matmul(gradient, gradient_scale, weight, weight_scale),
            scaled_matmul(gradient.t(), gradient_scale, rows, rows_scale),
        )


class ScaledLinear(nn.Linear):
    """flopsight does not know this class, so it has to read the dtype from the operators."""

    def forward(self, hidden: Tensor) -> Tensor:
        rows = ScaledLinearFunction.apply(hidden.flatten(0, 1), self.weight)
        return rows.unflatten(0, hidden.shape[:2])


def main() -> None:
    training = Training(read_options(), Kernels(linear=ScaledLinear))
    training.run(training.step)
    training.save()


if __name__ == "__main__":
    main()
