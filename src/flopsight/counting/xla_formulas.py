"""The arithmetic of XLA's operations, for JAX's jaxprs and for the HLO of its profiles alike."""

import re
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from flopsight.core.measures import CAUSAL, Span, measure_of

Shape = tuple[int, ...]

_WIDEST_USUAL_KERNEL = 3
# The names that JAX's transformations and einsum put among a model's own.
_TRANSFORMATION = re.compile(r"\b(?:jvp|transpose|vmap|jit)\(|\)|[\w.,]*->[\w.]*")
_NOT_MODULES = ("", "checkpoint", "rematted_computation", "while", "body", "closed_call")


class Share(NamedTuple):
    """The least and the most share of attention's query-key pairs that a mask allows."""

    least: float
    most: float


EVERY_PAIR = Share(1, 1)
UNSEEN_MASK = Share(0, 1)


def causal_share(queries: int, keys: int, window: int | None = None) -> Share:
    """The last query sees the last key. A `window` counts the query's own key."""
    measure = f"pairs.window.{window}" if window else CAUSAL
    pairs = measure_of(measure, Span(min(queries, keys), past=max(0, keys - queries)))
    share = pairs / (queries * keys or 1)
    return Share(share, share)


def attention_flops(scores: int, qk_dim: int, v_dim: int, *, is_backward: bool) -> int:
    """With no mask. The scores that a fused backward pass computes again are not the model's."""
    return 2 * scores * (qk_dim + v_dim) * (2 if is_backward else 1)


def dot_flops(lhs: Shape, rhs: Shape, rhs_shared_axes: Iterable[int]) -> int:
    """`rhs_shared_axes` are the right operand's contracted, batch and group axes."""
    shared = set(rhs_shared_axes)
    return 2 * prod(lhs) * prod(size for axis, size in enumerate(rhs) if axis not in shared)


def convolution_taps(
    inputs: Sequence[int], kernel: Sequence[int], outputs: Sequence[int], *, is_transposed: bool
) -> int:
    """The products for one pair of channels, from the spatial sizes. Padding counts, as in torch.

    A gradient is a transposed convolution, whose input has holes and wide borders of zeros. Taking
    the smaller of its input and its output leaves those out, and gives the forward's count.
    """
    if not is_transposed:
        return prod(kernel) * prod(outputs)
    taps = 1
    for size_in, width, size_out in zip(inputs, kernel, outputs, strict=True):
        # In the weights' gradient of a transposed convolution, the kernel is the largest.
        is_weight_gradient = width > max(size_in, size_out, _WIDEST_USUAL_KERNEL)
        taps *= size_in * size_out if is_weight_gradient else width * min(size_in, size_out)
    return taps


def module_path(scope: str, separator: str) -> str:
    """The names that Flax or `jax.named_scope` gave, from all that JAX notes of an operation."""
    names = _TRANSFORMATION.sub("", scope).split("/")
    return separator.join(dict.fromkeys(name for name in names if name not in _NOT_MODULES))


def sorted_sizes(shape: Shape) -> Shape:
    """What is the same of an array and its gradient, in any order of their axes."""
    return tuple(sorted(size for size in shape if size != 1))
