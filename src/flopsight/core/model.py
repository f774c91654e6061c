"""A model as a few primitives. Attention variants and MoE are compositions of these."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from flopsight.core.finding import Finding
from flopsight.core.measures import TOKENS

GROUPS = (
    "embedding",
    "attention",
    "attention_core",
    "mixer",
    "scan",
    "mlp",
    "router",
    "experts",
    "head",
    "other",
)

INPUT = "input"
MEMORY = "memory"


@dataclass(frozen=True, kw_only=True)
class Part:
    """A step of a block.

    `reads` names what feeds it: earlier parts, the block's INPUT, or an encoder's MEMORY. None
    means the part before. It decides which gradients a partly frozen model needs.
    """

    name: str
    group: str
    reads: tuple[str, ...] | None = None

    @property
    def params(self) -> int:
        return 0

    @property
    def active_params(self) -> int:
        return self.params


@dataclass(frozen=True, kw_only=True)
class Matmul(Part):
    """A weight matrix, stored `copies` times, of which `visits` apply to each unit of `measure`."""

    inputs: int
    outputs: int
    bias: bool = False
    copies: int = 1
    visits: int = 1
    tied: bool = False
    measure: str = TOKENS

    @property
    def multiply_adds(self) -> int:
        return self.visits * self.inputs * self.outputs

    @property
    def params(self) -> int:
        return self.copies * ((0 if self.tied else self.inputs) + self.bias) * self.outputs

    @property
    def active_params(self) -> int:
        return self.params // self.copies * self.visits


@dataclass(frozen=True, kw_only=True)
class Convolution(Matmul):
    """A convolution, as the matrix that makes one output position: `inputs` is its fan-in."""


@dataclass(frozen=True, kw_only=True)
class AttentionCore(Part):
    """The two products of attention. `reads` is (query, key, value); `measure` is the mask.

    A token leaves `cached` numbers behind, in `kv_heads` pieces.
    """

    cached: int
    kv_heads: int
    heads: int
    qk_dim: int
    v_dim: int
    measure: str


@dataclass(frozen=True, kw_only=True)
class Scan(Part):
    """A recurrence that makes `products` passes over a state of `state` numbers for each token."""

    state: int
    products: int


@dataclass(frozen=True, kw_only=True)
class Lookup(Part):
    """A table of embeddings. Reading it is no arithmetic."""

    rows: int
    width: int
    tied: bool = False

    @property
    def params(self) -> int:
        return 0 if self.tied else self.rows * self.width


@dataclass(frozen=True, kw_only=True)
class Vector(Part):
    """Parameters that act element by element: norms, sinks, decay rates."""

    size: int

    @property
    def params(self) -> int:
        return self.size


@dataclass(frozen=True, kw_only=True, eq=False)
class Block:
    """Parts that run together. Equal layers share one Block, so it is counted once.

    A block that `starts_decoder` turns what came before into MEMORY.
    """

    parts: tuple[Part, ...]
    layer: bool = True
    starts_decoder: bool = False


@dataclass(frozen=True, kw_only=True)
class Model:
    """An architecture. `mtp` is one depth of multi-token prediction, declared `mtp_depth` times."""

    name: str
    family: str
    blocks: tuple[Block, ...]
    hidden: int
    vocab: int = 0
    generates: bool = True
    max_len: int | None = None
    patch: tuple[int, int] | None = None
    mtp: tuple[Block, ...] = ()
    mtp_depth: int = 0
    gaps: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = field(default=())

    @property
    def layers(self) -> int:
        return sum(block.layer for block in self.blocks)

    @property
    def has_decoder(self) -> bool:
        return any(block.starts_decoder for block in self.blocks)

    def parts(self) -> Iterator[tuple[Part, int]]:
        """Each distinct part, with how often it occurs."""
        repeats: dict[Block, int] = {}
        for block in self.blocks:
            repeats[block] = repeats.get(block, 0) + 1
        return ((part, n) for block, n in repeats.items() for part in block.parts)

    @property
    def params(self) -> int:
        return sum(part.params * n for part, n in self.parts())

    @property
    def active_params(self) -> int:
        return sum(part.active_params * n for part, n in self.parts())
