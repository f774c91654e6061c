"""Hand counts of transformers, from their sizes alone. A multiply-add is 2 FLOPs.

Training is three times the forward pass: each matmul has two gradients of its own size.
"""

from dataclasses import dataclass


def causal_pairs(length, window=None):
    """Each token sees itself and those before it, up to `window` keys in all."""
    return sum(min(keys, window or keys) for keys in range(1, length + 1))


def attention_flops(pairs, width):
    """Scores, and the weighted sum of values, for one layer whose heads are `width` in all."""
    return 2 * 2 * width * pairs


def masked_flops(rows, length, layers, width):
    """What one forward pass of causal attention spends on the pairs that its mask hides."""
    return rows * layers * attention_flops(length**2 - causal_pairs(length), width)


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A causal language model. `mlp_weights` are those that one token visits in one layer."""

    layers: int
    hidden: int
    key_width: int
    mlp_weights: int
    vocabulary: int
    window: int | None = None

    def layers_flops(self, lengths):
        """The forward pass over sequences of these lengths, without the head."""
        projections = 2 * self.hidden * (self.hidden + self.key_width)
        pairs = sum(causal_pairs(length, self.window) for length in lengths)
        matmuls = 2 * (projections + self.mlp_weights) * sum(lengths)
        return self.layers * (matmuls + attention_flops(pairs, self.hidden))

    def head_flops(self, positions):
        return 2 * self.hidden * self.vocabulary * positions

    def forward_flops(self, lengths, head_positions=None):
        if head_positions is None:
            head_positions = sum(lengths)
        return self.layers_flops(lengths) + self.head_flops(head_positions)

    def generation_flops(self, lengths, new_tokens):
        """With a cache, every token but the last is read once. Each new one needs the head."""
        return self.forward_flops([length - 1 for length in lengths], sum(new_tokens))


def tiny_llama(hidden):
    """Two layers, two query heads that share one key head, and a gated MLP three times as wide."""
    return Decoder(
        layers=2,
        hidden=hidden,
        key_width=hidden // 2,
        mlp_weights=3 * hidden * 3 * hidden,
        vocabulary=200,
    )
