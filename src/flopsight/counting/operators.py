"""What each PyTorch operator costs, from shapes alone. An operator in no table here is a gap."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

Shape = Sequence[int]


class MatmulFormula(NamedTuple):
    """How to count a matmul operator.

    `left` and `right` are the positions of the two arguments that are multiplied. `multiply_adds`
    takes their shapes, and the result's.
    """

    left: int
    right: int
    multiply_adds: Callable[[Shape, Shape, Shape], int]


def _contraction(left: Shape, right: Shape, out: Shape) -> int:
    """Each result is a sum over the left operand's last axis. This holds for packed weights too."""
    return prod(out) * left[-1]


def _summed_batches(left: Shape, right: Shape, out: Shape) -> int:
    return prod(left) * right[-1]


def _grouped(left: Shape, right: Shape, out: Shape) -> int:
    """Offsets cut one axis into groups, so a row or column meets one group's matrix, not all."""
    batches = left[0] if len(left) == len(right) == 3 else 1
    return batches * left[-2] * left[-1] * right[-1]


def _triangular(left: Shape, right: Shape, out: Shape) -> int:
    return prod(out) * (left[-1] + 1) // 2


def _for_each(names: str, formula: MatmulFormula) -> dict[str, MatmulFormula]:
    return dict.fromkeys(names.split(), formula)


MATMULS = {
    **_for_each(
        "mm bmm mv dot vdot matmul linear _int_mm _scaled_mm _scaled_mm_v2 _weight_int8pack_mm "
        "_weight_int4pack_mm _weight_int4pack_mm_for_cpu mkldnn_linear _mixed_dtypes_linear",
        MatmulFormula(0, 1, _contraction),
    ),
    **_for_each("addmm baddbmm addmv _addmm_activation", MatmulFormula(1, 2, _contraction)),
    **_for_each("addbmm", MatmulFormula(1, 2, _summed_batches)),
    **_for_each(
        "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 transformers::grouped_mm_fallback",
        MatmulFormula(0, 1, _grouped),
    ),
    **_for_each("linalg_solve_triangular", MatmulFormula(0, 1, _triangular)),
}

CONVOLUTIONS = frozenset(("convolution", "_convolution", "convolution_overrideable"))


def convolution(inputs: Shape, weight: Shape, out: Shape, transposed: bool) -> int:
    """Multiply-adds. The weight holds one group's fan-in, and applies whole at every position."""
    positions = inputs if transposed else out
    return prod(weight) * positions[0] * prod(positions[2:])


# Fused attention takes query, key and value first, as (batch, heads, length, width).
FUSED_ATTENTION = frozenset(
    f"_scaled_dot_product_{kind}"
    for kind in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
        "attention_math_for_mps",
    )
)


def attention(query: Shape, key: Shape, value: Shape) -> tuple[int, int]:
    """Multiply-adds of Q·K and of P·V, unmasked. Every query head scores every key."""
    pairs = prod(query[:-1]) * key[-2]
    return pairs * query[-1], pairs * value[-1]


LOOKUPS = frozenset(
    "embedding _embedding_bag _embedding_bag_forward_only index _unsafe_index index_select gather "
    "take".split()
)

# Deliberately free, beside all that torch tags as pointwise or declares a view.
FREE = LOOKUPS | frozenset(
    (
        # making, moving and arranging
        "empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros "
        "ones ones_like new_ones full full_like new_full scalar_tensor arange linspace eye fill "
        "zero copy clone _to_copy lift_fresh lift_fresh_copy _unsafe_view cat stack repeat roll "
        "flip tril triu diag_embed repeat_interleave unsafe_split unsafe_split_with_sizes "
        "constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
        "replication_pad2d replication_pad3d im2col col2im pixel_shuffle pixel_unshuffle "
        "channel_shuffle slice_scatter select_scatter scatter scatter_add scatter_reduce index_put "
        "_index_put_impl index_add index_copy index_fill index_reduce masked_fill masked_scatter "
        "masked_select where nonzero complex polar floor_divide _pack_padded_sequence "
        # choosing and reducing
        "sum nansum mean prod cumsum cumprod cummax cummin logcumsumexp logsumexp var var_mean "
        "std std_mean norm linalg_vector_norm amax amin aminmax max min median argmax argmin all "
        "any topk sort kthvalue bincount histc bucketize searchsorted isin count_nonzero _unique2 "
        "unique_dim unique_consecutive equal _local_scalar_dense _assert_async trace "
        # assertions and checks
        "_is_all_true _is_any_true _assert_scalar _assert_tensor_metadata _functional_assert_async "
        "_functional_assert_scalar sym_constrain_range sym_constrain_range_for_size is_nonzero "
        "is_same_size allclose _linalg_check_errors "
        # norms, activations and losses
        "native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit "
        "_native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update "
        "cudnn_batch_norm miopen_batch_norm _fused_rms_norm _weight_norm_interface _softmax "
        "_safe_softmax _log_softmax gelu glu silu mish elu celu hardswish hardsigmoid hardtanh "
        "leaky_relu softplus threshold log_sigmoid_forward _prelu_kernel nll_loss_forward "
        "nll_loss2d_forward mse_loss smooth_l1_loss huber_loss binary_cross_entropy "
        "binary_cross_entropy_with_logits _ctc_loss "
        # noise, pooling and resampling
        "native_dropout bernoulli rand rand_like randn randn_like randint randint_like randperm "
        "normal uniform exponential multinomial max_pool2d_with_indices max_pool3d_with_indices "
        "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d "
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d "
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d "
        "_upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler_2d grid_sampler_3d "
        "_thnn_fused_lstm_cell _thnn_fused_gru_cell"
    ).split()
)
