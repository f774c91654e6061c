"""Flex attention in compiled code, which becomes a kernel that no operator shows.

Dynamo's graph has its shapes, and its mask as a small graph of its own. Both are read from the
arguments with which the compiled code is called.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from flopsight.meter import precision
from flopsight.meter.kernels.work import KernelWork
from flopsight.meter.live.observation import matmuls

_NAME = "compiled flex attention"
# A mask is read for as many evenly spaced queries as fit in the first number of pairs.
_MOST_PAIRS = 2**26
_LEAST_QUERIES = 256
_PAIRS_AT_ONCE = 2**21


class _IndexByTensors(TorchFunctionMode):
    """Under `vmap`, `table[index]` would take a scalar index for a number.

    torch's own remedy makes autograd nodes, by whose count the meter tells calls apart.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__:
            table, index = args
            indices = index if isinstance(index, tuple) else (index,)
            if all(isinstance(each, torch.Tensor | int) for each in indices):
                return torch.ops.aten.index(table, [_as_tensor(each, table) for each in indices])
        return func(*args, **(kwargs or {}))


def _as_tensor(index: torch.Tensor | int, table: torch.Tensor) -> torch.Tensor:
    return torch.full((), index, device=table.device) if isinstance(index, int) else index


@dataclass(frozen=True, kw_only=True, eq=False)
class FlexMask:
    """The mask of one call, for `rows` of so many `queries` and `keys`.

    `partial_blocks` and `full_blocks` are a `BlockMask`'s counts and indices of key blocks. Inside
    a partial block, `mask_mod` decides, given its `buffers`. Without blocks, it decides everywhere.
    """

    rows: int
    queries: int
    keys: int
    device: torch.device
    mask_mod: fx.GraphModule
    buffers: Sequence[Any]
    block_size: tuple[int, int]
    partial_blocks: Sequence[torch.Tensor]
    full_blocks: Sequence[torch.Tensor]

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for the layers that share a mask, as long as its tensors are alive."""
        tensors = (*self.buffers, *self.partial_blocks, *self.full_blocks)
        return self.rows, self.queries, self.keys, self.mask_mod.code, *map(id, tensors)

    def keys_of_queries(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The queries that were read, and how many keys each may see: [rows, heads, queries]."""
        heads = self.partial_blocks[0].shape[1] if self.partial_blocks else 1
        pairs_of_a_query = self.rows * heads * self.keys
        stride = ceil(self.queries / max(_LEAST_QUERIES, _MOST_PAIRS // pairs_of_a_query))
        # An odd stride does not fall in step with documents whose length is a power of two.
        stride |= 1
        queries = torch.arange(stride // 2, self.queries, stride, device=self.device)
        chunks = queries.split(max(1, _PAIRS_AT_ONCE // pairs_of_a_query))
        return queries, torch.cat([self._allowed(chunk, heads).sum(-1) for chunk in chunks], -1)

    def _allowed(self, queries: torch.Tensor, heads: int) -> torch.Tensor:
        """Flags of shape [rows, heads, queries, keys]. `mask_mod` takes one index of each."""
        rows, head_numbers, keys = (
            torch.arange(count, device=self.device) for count in (self.rows, heads, self.keys)
        )
        mask_mod = self.mask_mod.forward
        for mapped in reversed(range(4)):
            dims = [0 if index == mapped else None for index in range(4 + len(self.buffers))]
            mask_mod = torch.vmap(mask_mod, in_dims=tuple(dims))
        with _IndexByTensors():
            allowed: torch.Tensor = mask_mod(rows, head_numbers, queries, keys, *self.buffers)
        if self.partial_blocks:
            allowed = allowed & self._is_in_blocks(queries, *self.partial_blocks)
        if self.full_blocks:
            allowed = allowed | self._is_in_blocks(queries, *self.full_blocks)
        return allowed

    def _is_in_blocks(
        self, queries: torch.Tensor, counts: torch.Tensor, indices: torch.Tensor
    ) -> torch.Tensor:
        query_block, key_block = self.block_size
        counts, indices = (
            counts[:, :, queries // query_block],
            indices[:, :, queries // query_block],
        )
        is_listed = torch.arange(indices.shape[-1], device=self.device) < counts[..., None]
        # Unused places of the list go to one more block, which no key is in.
        blocks = ceil(self.keys / key_block)
        listed = torch.where(is_listed, indices, blocks).long().clamp(max=blocks)
        is_chosen = is_listed.new_zeros(*counts.shape, blocks + 1).scatter_(-1, listed, True)
        return is_chosen[..., torch.arange(self.keys, device=self.device) // key_block]


def graph_reader(graph: fx.GraphModule) -> Callable[[Sequence[Any]], list[KernelWork]] | None:
    """A function from the graph's inputs to its flex attention. None if the graph has none.

    It is made before the graph is compiled, since a backend may change the graph.
    """
    inputs = [node for node in graph.graph.nodes if node.op == "placeholder"]
    places = {node: place for place, node in enumerate(inputs)}
    sites = list(_flex_sites(graph, places))
    if not sites:
        return None
    symbols = _symbols(inputs)

    def read(arguments: Sequence[Any]) -> list[KernelWork]:
        sizes = {symbol: arguments[place] for symbol, place in symbols.items()}
        return [site.work(_GraphCall(arguments, sizes)) for site in sites]

    return read


@dataclass(frozen=True)
class _Input:
    """A value of the graph that is its argument at `place`."""

    place: int


class _MadeInGraph(LookupError):
    """A value that the compiled code computes, and so cannot be read from outside it."""


@dataclass(frozen=True)
class _GraphCall:
    """One call of a graph: its `arguments`, and what each of its dynamic `sizes` is."""

    arguments: Sequence[Any]
    sizes: Mapping[Any, int]

    def value(self, described: Any) -> Any:
        """`described` is from `_describe`."""
        if isinstance(described, _Input):
            return self.arguments[described.place]
        if isinstance(described, _MadeInGraph):
            raise _MadeInGraph
        if hasattr(described, "free_symbols"):
            if not described.free_symbols <= self.sizes.keys():
                raise _MadeInGraph
            return int(described.subs(self.sizes))
        return described


class _FlexSite:
    """One call of flex attention in a graph. It keeps no tensor, real or fake."""

    def __init__(self, node: fx.Node, owner: fx.GraphModule, places: Mapping[fx.Node, int]) -> None:
        arguments: Any = node.args
        query, key, value = (each.meta["example_value"] for each in arguments[:3])
        block_mask, buffers = arguments[4], arguments[8]
        self._shapes = [list(map(_expression, each.shape)) for each in (query, key, value)]
        self._device, self._dtype = query.device, precision.autocast_kernel_dtype(query)
        self._needs_gradient = [each.requires_grad for each in (query, key, value)]
        # `BlockMask.as_tuple` has two lengths, the key blocks, and at its end these three.
        *block_size, mask_mod = block_mask[-3:]
        self._mask_mod = getattr(owner, mask_mod.target)
        self._block_size = [_describe(size, places) for size in block_size]
        self._blocks = [_describe(each, places) for each in block_mask[2:6] if each is not None]
        self._buffers = [_describe(buffer, places) for buffer in buffers]

    def work(self, call: _GraphCall) -> KernelWork:
        try:
            query, key, value = (torch.Size(map(call.value, shape)) for shape in self._shapes)
            mask = self._mask(call, query[0], query[-2], key[-2])
        except _MadeInGraph:
            name = f"{_NAME}, whose mask is made in compiled code"
            return KernelWork(name=name, matmul=None, is_in_graph=True)
        matmul = matmuls.attention(query, key, value, is_causal=False, left_reach=None)
        share = matmuls.needed_gradient_share(query[-1], value[-1], *self._needs_gradient)
        return KernelWork(
            name=_NAME,
            matmul=matmul._replace(needed_gradient_share=share, dtype=self._dtype),
            needs_gradient=any(self._needs_gradient),
            block_mask=mask,
            is_in_graph=True,
        )

    def _mask(self, call: _GraphCall, rows: int, queries: int, keys: int) -> FlexMask:
        query_block, key_block = map(call.value, self._block_size)
        # Where the job gives no block mask, torch makes one with a single vast block.
        has_blocks = query_block < queries or key_block < keys
        blocks = list(map(call.value, self._blocks)) if has_blocks else []
        return FlexMask(
            rows=rows,
            queries=queries,
            keys=keys,
            device=self._device,
            mask_mod=self._mask_mod,
            buffers=list(map(call.value, self._buffers)),
            block_size=(query_block, key_block),
            partial_blocks=blocks[:2],
            full_blocks=blocks[2:],
        )


def _flex_sites(graph: fx.GraphModule, places: Mapping[fx.Node, int]) -> Iterator[_FlexSite]:
    """`places` has the nodes of this graph that are inputs of the outermost one."""
    for node in graph.graph.nodes:
        if getattr(node.target, "__name__", "") == "flex_attention":
            yield _FlexSite(node, graph, places)
        elif node.args and getattr(node.args[0], "op", None) == "get_attr":
            # A checkpointed region is a graph of its own, whose inputs are the last arguments.
            region = getattr(graph, node.args[0].target, None)
            if isinstance(region, fx.GraphModule):
                inputs = [each for each in region.graph.nodes if each.op == "placeholder"]
                passed = zip(reversed(inputs), reversed(node.args), strict=False)
                known = {own: places[arg] for own, arg in passed if _is_node_of(arg, places)}
                yield from _flex_sites(region, known)


def _is_node_of(value: Any, places: Mapping[fx.Node, int]) -> bool:
    return isinstance(value, fx.Node) and value in places


def _describe(value: Any, places: Mapping[fx.Node, int]) -> Any:
    """An `_Input`, a constant, an expression in the dynamic sizes, or else a `_MadeInGraph`."""
    if not isinstance(value, fx.Node):
        return value
    if value in places:
        return _Input(places[value])
    example = value.meta.get("example_value")
    return _expression(example) if isinstance(example, int | torch.SymInt) else _MadeInGraph()


def _expression(size: int | torch.SymInt) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _symbols(inputs: Sequence[fx.Node]) -> dict[Any, int]:
    """The place of each dynamic size, which Dynamo passes as an argument of its own."""
    symbols = {}
    for place, node in enumerate(inputs):
        example = node.meta.get("example_value")
        if isinstance(example, torch.SymInt) and example.node.expr.is_Symbol:
            symbols[example.node.expr] = place
    return symbols
