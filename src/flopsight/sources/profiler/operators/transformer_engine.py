"""Transformer Engine, whose layers are `autograd.Function`s that call cuBLAS and cuDNN themselves.

Their backward nodes record only the gradient, so they are priced from the forward call. The types
are those of the layer's inputs, even where it multiplies in FP8. Newer versions keep their
settings in an object, and then only the tensors are recorded.
"""

from typing import NamedTuple

from flopsight.core.kernel_classes import ATTENTION, MATMUL
from flopsight.sources.profiler.operators import attention
from flopsight.sources.profiler.operators.attention import CAUSAL_OR_FULL, QueryKeyValue
from flopsight.sources.profiler.operators.attention_pairs import Bounds, Lengths
from flopsight.sources.profiler.operators.calls import (
    Formula,
    OperatorCost,
    RecordedCall,
    Tensor,
    bounded_cost,
    result_bytes,
)

# Megatron's own layer, which is its output head even where the others are Transformer Engine's.
MEGATRON_LINEAR = "LinearWithGradAccumulationAndAsyncCommunication"
# An axis up to this size, beside a longer one, is the batch and not the sequence.
_SURELY_A_BATCH = 16


class MatmulKernels(NamedTuple):
    """How many matmul kernels a forward call launched, and how many its backward node did."""

    forward: int
    backward: int


def _operands(call: RecordedCall) -> tuple[Tensor, list[Tensor]]:
    """A layer's input, and the weights that each row meets. Old versions add FP8 copies of them."""
    first, *others = call.tensors(least_rank=2)
    if call.name == "_Linear" and first.rank == 2:
        return others[-1], [first]
    if call.name == "_LayerNormMLP":
        fc1_weight, fc2_weight = others[0], others[1:][-1]
        return first, [fc1_weight, fc2_weight]
    return first, [others[0]]


def _linear(call: RecordedCall) -> OperatorCost:
    inputs, weights = _operands(call)
    n, k = weights[0].shape[-2:]
    if inputs.shape[-1] != k:
        raise ValueError("the input does not fit the weight")
    fewest_rows, rows = _multiplied_rows(call, inputs, n)
    flops_per_row = 2 * sum(weight.shape[-2] * weight.shape[-1] for weight in weights)
    read = weights
    if call.name == "_GroupedLinear":
        read = call.tensors(least_rank=2)[1:]
    written = result_bytes(fewest_rows * weights[-1].shape[-2], inputs)
    moved_bytes = (
        fewest_rows * k * inputs.element_bytes + sum(each.bytes for each in read) + written
    )
    # Under autocast the layer casts fp32 itself, to a dtype that only its kernel's name shows.
    dtype = None if inputs.dtype == "fp32" else inputs.dtype
    cost = bounded_cost(fewest_rows * flops_per_row, rows * flops_per_row, dtype, moved_bytes)
    is_one_matmul = call.name not in ("_GroupedLinear", "_LayerNormMLP") and fewest_rows == rows
    return cost._replace(matmul=(1, rows, k, n) if is_one_matmul else None)


def _multiplied_rows(call: RecordedCall, inputs: Tensor, columns: int) -> Bounds:
    """With sequence parallelism, a layer that splits its columns first gathers every rank's rows.

    The gradient shows that. The settings do too, but `_Linear`'s `parallel_mode` is not recorded.
    """
    rows = inputs.rows
    if call.name == "_GroupedLinear":
        return Bounds(rows, rows)
    if call.name != "_LayerNormMLP" and call.result_shape[-1:] == (columns,):
        rows = max(rows, inputs._replace(shape=call.result_shape).rows)
        return Bounds(rows, rows)
    gathered = rows * _sequence_parallel_ranks(call)
    return Bounds(rows if call.name == "_Linear" else gathered, gathered)


def _sequence_parallel_ranks(call: RecordedCall) -> int:
    """`tp_size` is a layer's first integer, and `sequence_parallel` follows it."""
    for position in range(len(call.values) - 1):
        if (tp_size := call.integer(position)) is not None:
            return max(1, tp_size) if call.values[position + 1] == "True" else 1
    return 1


def linear_backward(
    call: RecordedCall, forward: OperatorCost, kernels: MatmulKernels | None
) -> OperatorCost:
    """The gradients of the input and of the weight each cost as much as the forward pass.

    A frozen weight has none, and nor has an input that needs none. Only the kernels show that.
    """
    fewest, most = _gradients(call, kernels)
    least_flops = forward.flops if forward.least_flops is None else forward.least_flops
    moved_bytes = fewest * forward.bytes
    cost = bounded_cost(fewest * least_flops, most * forward.flops, forward.dtype, moved_bytes)
    return cost._replace(shapes=forward.shapes, group=forward.group)


def _gradients(call: RecordedCall, kernels: MatmulKernels | None) -> Bounds:
    if call.name == MEGATRON_LINEAR:
        # Frozen weights go through another function. The weight's gradient may be deferred.
        return Bounds(1, 1) if kernels and kernels.backward == 1 else Bounds(2, 2)
    if kernels is None or not all(kernels):
        return Bounds(1, 2)
    matmuls = {"_LayerNormMLP": 2, "_GroupedLinear": kernels.forward}.get(call.name, 1)
    if kernels.backward == matmuls:
        return Bounds(1, 1)
    # To overlap a collective, a matmul runs in chunks. So equal counts may be one chunked gradient.
    is_both = kernels.backward >= 2 * matmuls and kernels.backward != kernels.forward
    return Bounds(2 if is_both else 1, 2)


def _attention(call: RecordedCall) -> OperatorCost:
    """The mask and the layout are strings, so the cost is between causal and full attention.

    With context parallelism a rank has a part of each sequence, and as large a part of the work.
    """
    inputs = attention.find_inputs(call)
    offsets = [each for each in call.tensors() if each.rank == 1 and each.may_be_int32]
    sequences = offsets[0].elements - 1 if offsets else None
    longest = call.integers()[: 1 if "qkvpacked" in call.name else 2]
    has_parts = call.name.startswith("AttnFuncWithCP")
    if inputs.query.rank == 3:
        if has_parts:
            raise ValueError("the number of ranks is not recorded")
        return _packed_attention(inputs, sequences, longest)
    costs = []
    for layout in _layouts(inputs, sequences):
        batch, length = layout.query.shape[:2]
        ranks = longest[0] // length if has_parts else 1
        queries, keys = (Lengths.equal(batch, each.shape[1] * ranks) for each in layout[:2])
        costs.append(_share(attention.masked_cost(layout, queries, keys, CAUSAL_OR_FULL), ranks))
    least = min(cost.least_flops or cost.flops for cost in costs)
    most = max(costs, key=lambda cost: cost.flops)
    return bounded_cost(least, most.flops, most.dtype, most.bytes)


def _share(cost: OperatorCost, ranks: int) -> OperatorCost:
    least = (cost.least_flops or cost.flops) // ranks
    return bounded_cost(least, cost.flops // ranks, cost.dtype, cost.bytes)


def _packed_attention(
    inputs: QueryKeyValue, sequences: int | None, longest: list[int]
) -> OperatorCost:
    """With no offsets recorded, there may be as many sequences as tokens."""
    sequences = sequences or inputs.query.shape[0]
    longest_query, longest_key = attention.longest_query_and_key(longest)
    queries = Lengths.packed(sequences, inputs.query.shape[0], longest_query)
    keys = Lengths.packed(sequences, inputs.key.shape[0], longest_key)
    return attention.masked_cost(inputs, queries, keys, CAUSAL_OR_FULL)


def _layouts(inputs: QueryKeyValue, sequences: int | None) -> list[QueryKeyValue]:
    """The inputs with their batch first, in each way that `bshd` or `sbhd` allows."""
    swapped = QueryKeyValue(*(attention.swap_axes(tensor, 0, 1) for tensor in inputs))
    layouts = [each for each in (inputs, swapped) if each.query.shape[0] == each.key.shape[0]]
    if sequences is None and min(inputs.query.shape[:2]) <= _SURELY_A_BATCH and len(layouts) > 1:
        sequences = min(inputs.query.shape[:2])
    return [each for each in layouts if sequences in (None, each.query.shape[0])]


FORMULAS = [
    Formula(r"_(Linear|LayerNormLinear|LayerNormMLP|GroupedLinear)", MATMUL, _linear),
    Formula(MEGATRON_LINEAR, MATMUL, _linear),
    Formula(
        r"FusedAttnFunc(_q?kvpacked)?|AttnFuncWithCPAnd(KVP2P|KVAllGather|QKVOA2A)",
        ATTENTION,
        _attention,
    ),
]
