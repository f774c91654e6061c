"""A small decoder-only transformer. Jobs swap its linear layers, attention or activation."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from gpu_check.workload import HEAD_WIDTH, LAYERS, MLP_RATIO, Sizes


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """What a layer is made of. `attention` takes tensors of [rows, heads, length, head width]."""

    linear: type[nn.Linear] = nn.Linear
    attention: Callable[[Tensor, Tensor, Tensor], Tensor] = causal_attention
    activation: Callable[[Tensor], Tensor] = functional.gelu


class Layer(nn.Module):
    def __init__(self, width: int, kernels: Kernels) -> None:
        super().__init__()
        self.attend, self.activate = kernels.attention, kernels.activation
        self.attention_norm = nn.LayerNorm(width)
        self.query = kernels.linear(width, width, bias=False)
        self.key = kernels.linear(width, width, bias=False)
        self.value = kernels.linear(width, width, bias=False)
        self.output = kernels.linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = kernels.linear(width, MLP_RATIO * width, bias=False)
        self.down = kernels.linear(MLP_RATIO * width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        normed = self.attention_norm(hidden)
        attended = self.attend(
            _split_heads(self.query(normed)),
            _split_heads(self.key(normed)),
            _split_heads(self.value(normed)),
        )
        hidden = hidden + self.output(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(self.activate(self.up(self.mlp_norm(hidden))))


class Decoder(nn.Module):
    def __init__(self, sizes: Sizes, kernels: Kernels) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layers = nn.ModuleList(Layer(sizes.width, kernels) for _ in range(LAYERS))
        self.norm = nn.LayerNorm(sizes.width)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)

    def forward(self, input_ids: Tensor) -> Tensor:
        hidden = self.embedding(input_ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(self.norm(hidden))


def _split_heads(projected: Tensor) -> Tensor:
    return projected.unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)
