"""What decoder-only families share: the usual keys, the embedding and the head."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from flopsight.core.measures import CAUSAL
from flopsight.core.model import INPUT, Block, Lookup, Model, Part
from flopsight.counting import layers
from flopsight.counting.config import Config
from flopsight.counting.layers import Branch, linear, vector

Kind = TypeVar("Kind", bound=Hashable)

SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes that Llama-style configs spell alike."""

    depth: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int

    def attention(self, mask: str = CAUSAL, **options: Any) -> Branch:
        return layers.attention(
            self.hidden, self.heads, self.kv_heads, self.head_dim, mask, **options
        )

    def layer(self, *branches: Branch, norms: int = 2) -> Block:
        return layers.layer(*branches, norms=norms * self.hidden)


def shape(
    config: Config,
    depth: int,
    hidden: int,
    heads: int,
    kv_heads: int | None = None,
    head_dim: int | None = None,
) -> Shape:
    """Read the sizes; the arguments are the family's defaults."""
    hidden = config.size("hidden_size", hidden)
    heads = config.size("num_attention_heads", heads)
    kv_heads = config.optional("num_key_value_heads", kv_heads) or heads
    head_dim = config.optional("head_dim", head_dim) or hidden // heads
    if heads % kv_heads:
        raise config.error(f"its {heads} attention heads do not divide among {kv_heads} KV heads")
    if not head_dim:
        raise config.error(f"it has more heads ({heads}) than hidden_size ({hidden})")
    depth = config.layers("num_hidden_layers", depth)
    return Shape(depth=depth, hidden=hidden, heads=heads, kv_heads=kv_heads, head_dim=head_dim)


def stack(kinds: Iterable[Kind], build: Callable[[Kind], Block]) -> list[Block]:
    """One block for each layer, built once for each kind."""
    kinds = list(kinds)
    built = {kind: build(kind) for kind in dict.fromkeys(kinds)}
    return [built[kind] for kind in kinds]


def window_masks(config: Config, window: int | None, sliding: Iterable[bool]) -> list[str]:
    """Each layer's mask, from `layer_types` or else the family's rule for which layers slide."""
    types = config.layer_types([SLIDING if s else FULL for s in sliding], (SLIDING, FULL))
    return [layers.window_mask(window if kind == SLIDING else None) for kind in types]


def language_model(
    config: Config,
    hidden: int,
    blocks: list[Block],
    *,
    vocab: int,
    tied: bool = False,
    final_norm: int | None = None,
    positions: int = 0,
    mtp: list[Block] | None = None,
    mtp_depth: int = 0,
) -> Model:
    """Wrap the layers in an embedding and the head that `architectures` names."""
    vocab = config.size("vocab_size", vocab)
    tied = config.flag("tie_word_embeddings", tied)
    lookup = Lookup(name="embedding", group="embedding", rows=vocab + positions, width=hidden)
    lm_head = replace(linear("head", "lm_head", hidden, vocab), tied=tied)
    head, gaps = _head(config, hidden, lm_head)
    norm = vector(hidden if final_norm is None else final_norm, "norm", INPUT)

    # One depth of multi-token prediction joins the hidden state to the next token's embedding,
    # runs a layer of its own, and applies the shared head again.
    join = (vector(3 * hidden, "norm", INPUT), linear("other", "eh_proj", 2 * hidden, hidden))
    extra = [Block(parts=join, layer=False), *(mtp or blocks[-1:])]
    extra.append(Block(parts=(replace(lm_head, tied=True, reads=(INPUT,)),), layer=False))
    return Model(
        name=config.name,
        family="",
        blocks=(
            Block(parts=(lookup,), layer=False),
            *blocks,
            Block(parts=(norm, *head), layer=False),
        ),
        hidden=hidden,
        vocab=vocab,
        max_len=positions or config.optional("max_position_embeddings"),
        mtp=tuple(extra),
        mtp_depth=mtp_depth,
        gaps=gaps,
    )


def _head(config: Config, hidden: int, lm_head: Part) -> tuple[list[Part], tuple[str, ...]]:
    name = config.architecture
    if not name or name.endswith(("ForCausalLM", "LMHeadModel")):
        return [lm_head], ()
    if name.endswith("ForSequenceClassification"):
        return [linear("head", "score", hidden, config.labels)], ()
    if name.endswith("ForTokenClassification"):
        return [linear("head", "score", hidden, config.labels, True)], ()
    if name.endswith("ForQuestionAnswering"):
        return [linear("head", "qa_outputs", hidden, 2, True)], ()
    return [], unknown_head(name)


def unknown_head(architecture: str) -> tuple[str, ...]:
    """The gap for a head that no reader knows. A bare `...Model` has none to miss."""
    bare = architecture.endswith("Model") and not any(
        word in architecture for word in ("Head", "For")
    )
    return () if bare else (f"the head of {architecture}: only the layers below it are counted",)
