"""The sizes of the model that every job trains, and its FLOPs, derived by hand.

The convention is flopsight's `exact`: 2 FLOPs for each multiply-add, and attention on the
query-key pairs that its mask allows. Nothing here comes from flopsight.
"""

from dataclasses import dataclass

STEPS = 40
# The job's own timer leaves out these first steps, which compile kernels and fill caches.
WARM_UP_STEPS = 10
PROFILED_STEPS = 3
LAYERS = 2
HEAD_WIDTH = 64
MLP_RATIO = 4


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """A batch has `rows` sequences of `length` tokens. Flex attention sees `window` keys."""

    width: int
    vocabulary: int
    rows: int
    length: int
    window: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    @property
    def causal_pairs(self) -> int:
        """Of one sequence. Query i, counted from 1, sees i keys."""
        return self.length * (self.length + 1) // 2

    @property
    def window_pairs(self) -> int:
        """Of one sequence. The first `window` queries are causal, and the rest see `window`."""
        return self.window * (self.window + 1) // 2 + (self.length - self.window) * self.window


# A GPU's step is 12 TFLOP in under 200 kernels, so the card sets the pace and not the host.
# Neither window is a multiple of flex attention's 128 keys, so a count of whole blocks would fail.
SIZES = {
    "cuda": Sizes(width=2048, vocabulary=4096, rows=8, length=2048, window=600),
    "cpu": Sizes(width=128, vocabulary=256, rows=2, length=256, window=100),
}


@dataclass(frozen=True, kw_only=True)
class StepFlops:
    """One step's FLOPs, in the layers' linear maps, in the output head and in attention."""

    layers: int
    head: int
    attention: int

    @property
    def total(self) -> int:
        return self.layers + self.head + self.attention


def causal_step(sizes: Sizes) -> StepFlops:
    """Every weight is trained, and attention is causal."""
    return _trained_step(sizes, sizes.causal_pairs)


def window_step(sizes: Sizes) -> StepFlops:
    """Every weight is trained, and attention has a sliding window."""
    return _trained_step(sizes, sizes.window_pairs)


def window_step_without_attention_gradients(sizes: Sizes) -> StepFlops:
    """No gradient passes through attention, as on a CPU, where flex attention has no backward.

    The query, key and value maps then run forward alone. The output map has its forward pass and
    its weight's gradient. The MLP and the head keep all three passes.
    """
    square_map = 2 * sizes.tokens * sizes.width**2
    return StepFlops(
        layers=LAYERS * square_map * (3 * 1 + 1 * 2 + 2 * MLP_RATIO * 3),
        head=3 * _head_forward(sizes),
        attention=_attention_forward(sizes, sizes.window_pairs),
    )


def _trained_step(sizes: Sizes, pairs: int) -> StepFlops:
    """Each forward matmul has two more of its size in the backward pass, one for each operand.

    A layer has four square maps in attention, and two in the MLP that are `MLP_RATIO` as large.
    """
    square_map = 2 * sizes.tokens * sizes.width**2
    return StepFlops(
        layers=3 * LAYERS * square_map * (4 + 2 * MLP_RATIO),
        head=3 * _head_forward(sizes),
        attention=3 * _attention_forward(sizes, pairs),
    )


def _head_forward(sizes: Sizes) -> int:
    return 2 * sizes.tokens * sizes.width * sizes.vocabulary


def _attention_forward(sizes: Sizes, pairs: int) -> int:
    """Over all heads, a pair takes `width` multiply-adds for its score, and again for its value."""
    return LAYERS * sizes.rows * pairs * 2 * 2 * sizes.width
