"""A transformer's shape: the sizes that decide its speed and its memory in training.

Records store these types as lists, so a new field goes last and has a default.
"""

from typing import Literal, NamedTuple

# How tensor parallelism cuts a matrix: by its outputs, by its inputs, or not at all.
Split = Literal["outputs", "inputs", "whole"]


class Projection(NamedTuple):
    """A weight matmul of a layer, in a `group` such as attention, mlp or experts.

    Matrices that read the same input, such as those of Q, K and V, are one projection of several
    `matrices`. Experts have several `copies`, of which a token `visits` some. Of the matrices,
    `adapters` have a LoRA adapter, and those have `adapted_outputs` together. An MLP's first
    projection `is_gated` if half of its outputs are a gate on the other half.
    """

    group: str
    inputs: int
    outputs: int
    split: Split
    matrices: int = 1
    copies: int = 1
    visits: int = 1
    adapters: int = 0
    adapted_outputs: int = 0
    is_gated: bool = False

    @property
    def feeds_activation(self) -> bool:
        """Whether an activation function follows it."""
        return self.split == "outputs" and self.group != "attention"


class Attention(NamedTuple):
    """The attention of a layer. `mask` is the measure that counts its pairs."""

    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    mask: str
    has_qk_norm: bool = False


class LayerShape(NamedTuple):
    """One kind of layer.

    `scan_flops` are a token's forward FLOPs in a recurrence, and `other_params` the norms' weights,
    the biases and the convolutions.
    """

    projections: tuple[Projection, ...]
    attention: Attention | None = None
    scan_flops: int = 0
    other_params: int = 0
    is_frozen: bool = False

    @property
    def branches(self) -> int:
        """How many branches add to the residual stream, each after a norm of its own."""
        has_mlp = any(each.group in ("mlp", "experts") for each in self.projections)
        return has_mlp + bool(self.attention or self.scan_flops)

    @property
    def has_rms_norm(self) -> bool:
        """Gated MLPs came in with RMSNorm. Older models have LayerNorm, which is one kernel."""
        return any(each.is_gated for each in self.projections)

    @property
    def experts(self) -> Projection | None:
        """The first projection of the routed experts."""
        for projection in self.projections:
            if projection.group == "experts":
                return projection
        return None


class TransformerShape(NamedTuple):
    """A stack of layers between an embedding and a head. `order` gives each layer's kind.

    The head makes `logits` for each token, and multi-token prediction applies it several times.
    """

    hidden: int
    kinds: tuple[LayerShape, ...]
    order: tuple[int, ...]
    embedding_params: int
    logits: int
    is_tied: bool
    head_passes: int = 1
    lora_rank: int = 0

    @property
    def layers(self) -> int:
        return len(self.order)

    @property
    def experts(self) -> Projection | None:
        for kind in self.kinds:
            if experts := kind.experts:
                return experts
        return None

    @property
    def attention(self) -> Attention | None:
        return next(filter(None, (kind.attention for kind in self.kinds)), None)

    @property
    def trains_embedding(self) -> bool:
        return not (self.lora_rank or self.kinds[self.order[0]].is_frozen)

    @property
    def trains_head(self) -> bool:
        return self.trains_embedding if self.is_tied else not self.lora_rank
