"""The arithmetic of XLA's operations, for JAX's jaxprs and for the HLO of its profiles alike."""

import re
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]

_MOST_QUERIES = 2**26
# The names that JAX's transformations and einsum put among a model's own.
_TRANSFORMATION = re.compile(r"\b(?:jvp|transpose|vmap|jit)\(|\)|[\w.,]*->[\w.]*")
_NOT_MODULES = ("", "checkpoint", "rematted_computation", "while", "body", "closed_call")


class Share(NamedTuple):
    """The least and the most share of attention's query-key pairs that a mask allows."""

    least: float
    most: float


EVERY_PAIR = Share(1, 1)
UNSEEN_MASK = Share(0, 1)


def band_share(
    queries: int, keys: int, before: int | None, after: int | None, *, offset: int = 0
) -> Share:
    """Query q sees the keys q + offset − before through q + offset + after. None is no limit."""
    if queries > _MOST_QUERIES:
        raise ValueError("the sequence is too long")
    own = np.arange(queries) + offset
    first = 0 if before is None else np.maximum(0, own - before)
    last = keys - 1 if after is None else np.minimum(keys - 1, own + after)
    seen = np.broadcast_to(np.maximum(0, last - first + 1), queries)
    share = int(seen.sum()) / (queries * keys or 1)
    return Share(share, share)


def causal_share(queries: int, keys: int, window: int | None = None) -> Share:
    """The first query sees the first key, as in XLA. A `window` counts the query's own key."""
    return band_share(queries, keys, window - 1 if window else None, 0)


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

    A transposed convolution's input has holes, which taking the smaller side leaves out. With no
    stride it looks like a padded convolution, unless its input is one pixel, as in a generator.
    """
    positions = map(min, inputs, outputs) if is_transposed or prod(inputs) == 1 else outputs
    return prod(kernel) * prod(positions)


def gradient_taps(
    lhs: Sequence[int],
    rhs: Sequence[int],
    result: Sequence[int],
    *,
    is_of_weights: bool,
    is_strided: bool,
    has_holes: bool,
) -> int:
    """The taps of the forward convolution, from the sizes of one that makes a gradient of it.

    The weights' gradient slides the outputs' gradient over the inputs. The inputs' gradient slides
    the kernel over the outputs' gradient, and swaps the forward's strides with its holes.
    """
    if is_of_weights:
        return convolution_taps(lhs, result, rhs, is_transposed=has_holes)
    return convolution_taps(result, rhs, lhs, is_transposed=is_strided)


def module_path(scope: str, separator: str) -> str:
    """The names that Flax or `jax.named_scope` gave, from all that JAX notes of an operation."""
    names = _TRANSFORMATION.sub("", scope).split("/")
    return separator.join(dict.fromkeys(name for name in names if name not in _NOT_MODULES))


def sorted_sizes(shape: Shape) -> Shape:
    """What is the same of an array and its gradient, in any order of their axes."""
    return tuple(sorted(size for size in shape if size != 1))
