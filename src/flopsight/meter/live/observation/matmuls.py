"""The size of a matmul, a convolution or an attention kernel, read from its real arguments."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any, Literal, NamedTuple

import torch

from flopsight.counting import operators
from flopsight.pytorch.patching import in_backward

Kind = Literal["matmul", "sparse", "convolution", "attention", "recurrent", "scan"]
Arguments = Mapping[str, Any]


class Matmul(NamedTuple):
    """`batch` products of a [rows, inner] matrix and an [inner, columns] one.

    A convolution's rows are its output positions. Attention's rows are its queries and its columns
    its keys, and `inner` is the width of a key plus that of a value. A recurrent layer's rows are
    its positions, and `inner` the size of its weights.
    """

    kind: Kind
    batch: int
    rows: int
    inner: int
    columns: int
    # Whether each operand is stored transposed. It tells a forward matmul from its gradients.
    transposed: tuple[bool, bool] = (False, False)
    # A fused backward kernel does the work of this many forward passes. 0 for any other operator.
    gradients: int = 0
    # Of a fused backward kernel's work, the share for the inputs that need a gradient.
    needed_gradient_share: float = 1.0
    # The positions that a causal 1-D convolution makes past the end of its input.
    extra_rows: int = 0
    is_causal: bool = False
    # How many keys a query can reach, if the kernel itself has a sliding window.
    window: int | None = None
    # Whether the queries are documents in one row, none of which attends to another.
    is_packed: bool = False
    # With fewer queries than keys, a causal mask lines up their ends, or else their beginnings.
    ends_are_aligned: bool = False
    # The precision that it ran in, if that is one which a peak is quoted for.
    dtype: str | None = None

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.rows * self.inner * self.columns * (self.gradients or 1)

    @property
    def signature(self) -> tuple[object, ...]:
        """What a forward matmul has in common with the two that make its gradients."""
        return self.kind, self.batch, *sorted((self.rows, self.inner, self.columns))

    @property
    def weight_shape(self) -> tuple[int, int]:
        """The right operand's shape, whichever way round a module stores it."""
        return min(self.inner, self.columns), max(self.inner, self.columns)


def _is_transposed(matrix: torch.Tensor) -> bool:
    return matrix.ndim > 1 and matrix.stride(-2) == 1 and matrix.stride(-1) != 1


def _product(place: operators.MatmulFormula, arguments: Arguments, result: Any) -> Matmul | None:
    operands = list(arguments.values())
    left, right = operands[place.left], operands[place.right]
    columns = right.shape[-1] if right.ndim > 1 else 1
    rows = left.shape[-2] if left.ndim > 1 else 1
    if left.layout != torch.strided:
        return Matmul("sparse", 1, left._nnz(), 1, columns)
    if right.layout != torch.strided:
        return Matmul("sparse", 1, right._nnz(), 1, rows)
    inner = left.shape[-1]
    if str(left.dtype).endswith("_x2"):
        inner *= 2  # Each element holds two 4-bit numbers.
    # Rotary embeddings make their angles by an outer product, which adds nothing up. In a backward
    # pass, one is a weight's gradient for each sample.
    is_outer_product = left.ndim == 3 and inner == 1
    if is_outer_product and not (left.requires_grad or right.requires_grad or in_backward()):
        return None
    transposed = _is_transposed(left), _is_transposed(right)
    # A grouped matmul's 2-D right operand is cut among the groups, so a column meets only one.
    batch = prod(left.shape[:-2]) if right.ndim > 2 else 1
    return Matmul("matmul", batch, rows, inner, columns, transposed)


def _quantised_product(arguments: Arguments, result: torch.Tensor) -> Matmul:
    """The weight is packed, so only the result shows its width."""
    left = next(iter(arguments.values()))
    return Matmul("matmul", 1, prod(left.shape[:-1]), left.shape[-1], result.shape[-1])


def _convolution(arguments: Arguments, result: Any) -> Matmul | None:
    signal, weight = arguments["input"], arguments["weight"]
    gradients = 0
    if "grad_output" in arguments:
        result, gradients = arguments["grad_output"], sum(arguments["output_mask"][:2])
        if not gradients:
            return None
    positions = signal if arguments["transposed"] else result
    rows = len(positions) * prod(positions.shape[2:])
    extra_rows = 0
    if signal.ndim == 3:
        extra_rows = max(0, rows - len(signal) * signal.shape[2])
    fan_in = prod(weight.shape[1:])
    return Matmul(
        "convolution", 1, rows, fan_in, len(weight), gradients=gradients, extra_rows=extra_rows
    )


def attention(
    query: torch.Size, key: torch.Size, value: torch.Size, is_causal: bool, left_reach: int | None
) -> Matmul:
    """Shapes are [batch, heads, length, width]. Every query head scores every key."""
    window = None if left_reach is None or left_reach < 0 else left_reach + 1
    widths = query[-1] + value[-1]
    return Matmul(
        "attention",
        prod(query[:-2]),
        query[-2],
        widths,
        key[-2],
        is_causal=is_causal,
        window=window,
    )


def heads_first(shape: torch.Size) -> torch.Size:
    """flash-attn has the length before the heads."""
    *batch, length, heads, width = shape
    return torch.Size((*batch, heads, length, width))


def needed_gradient_share(
    key_width: int, value_width: int, of_query: bool, of_key: bool, of_value: bool
) -> float:
    """Attention's backward pass has four matmuls: for the query, key, value and scores.

    Compiled code and reentrant checkpoints show no input as needing a gradient. All then count.
    """
    needed = key_width * [of_query, of_key].count(True)
    needed += value_width * [of_value, of_query or of_key].count(True)
    return needed / (2 * (key_width + value_width)) or 1.0


def with_needed_gradients(
    matmul: Matmul, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> Matmul:
    flags = query.requires_grad, key.requires_grad, value.requires_grad
    share = needed_gradient_share(key.shape[-1], value.shape[-1], *flags)
    return matmul._replace(needed_gradient_share=share)


def _fused_attention(arguments: Arguments, result: Any) -> Matmul:
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    matmul = attention(query.shape, key.shape, value.shape, bool(arguments.get("is_causal")), None)
    if "out" in arguments:
        # Only the backward kernel takes `out`. It makes the scores again, which is not needed work.
        return matmul._replace(gradients=2)
    return with_needed_gradients(matmul, query, key, value)


def _recurrent_matrices(arguments: Arguments) -> list[torch.Tensor]:
    """cuDNN is given each layer's two matrices, then any two biases, then any projection.

    Under autocast the biases have two dimensions too.
    """
    if "weight" not in arguments:
        return list(arguments.values())[1:3]
    per_layer = arguments["weight_stride0"]
    biases = (2, 3) if per_layer >= 4 else ()
    return [
        each for place, each in enumerate(arguments["weight"]) if place % per_layer not in biases
    ]


def _recurrent(arguments: Arguments, result: Any) -> Matmul:
    """Every matrix of a fused LSTM or GRU meets every position once."""
    signal = arguments["input"]
    matrices = _recurrent_matrices(arguments)
    size = sum(matrix.numel() for matrix in matrices)
    matmul = Matmul("recurrent", 1, prod(signal.shape[:-1]), size, 1)
    if "grad_output" in arguments:
        return matmul._replace(gradients=2)
    # Each trainable weight needs a gradient, and each input but perhaps the first layer's.
    needed = sum(matrix.numel() for matrix in matrices if matrix.requires_grad) + size
    if not signal.requires_grad:
        directions = 2 if "weight" in arguments and arguments["bidirectional"] else 1
        needed -= directions * matrices[0].numel()
    return matmul._replace(needed_gradient_share=needed / (2 * size))


def _readers() -> dict[str, Callable[[Arguments, Any], Matmul | None]]:
    readers: dict[str, Callable[[Arguments, Any], Matmul | None]] = {}
    for name, place in operators.MATMULS.items():
        if name in ("matmul", "linear", "linalg_solve_triangular"):
            continue  # The first two call other operators, and a solve is no layer's matmul.
        if name in _PACKED_WEIGHTS:
            readers[name] = _quantised_product
        else:
            readers[name] = readers[f"{name}_"] = partial(_product, place)
    readers["convolution"] = readers["convolution_backward"] = _convolution
    readers["_convolution"] = _convolution
    for name in operators.FUSED_ATTENTION:
        readers[name] = readers[f"{name}_backward"] = _fused_attention
    for name in ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn"):
        readers[name] = readers[f"{name}_backward"] = _recurrent
    return readers


_PACKED_WEIGHTS = (
    "_weight_int8pack_mm",
    "_weight_int4pack_mm",
    "_weight_int4pack_mm_for_cpu",
    "_mixed_dtypes_linear",
    "mkldnn_linear",
)
# Of torch's own operators, by name.
READERS = _readers()
