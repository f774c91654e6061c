"""What is known of a tensor during a trace: where it came from, and perhaps its value.

A meta tensor has no data, but masks, positions and routing tables do not depend on any weight. So
each storage remembers the operator that last wrote it, and the few values that are asked for are
replayed on the CPU.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple

import torch

from flopsight.core.mappings import stored_items

_MOST_REPLAYED_BYTES = 2**31
_MOST_CACHED_BYTES = 2**21


class Untraceable(Exception):
    """The model did something that a trace cannot follow."""


@dataclass(eq=False, slots=True)
class StorageState:
    """The contents of one tensor storage, between two writes."""

    nbytes: int
    producer: "TraceNode | None" = None
    output: "tuple[int, TensorRef] | None" = None  # Which of the producer's results, and its layout
    load: Callable[[], torch.Tensor] | None = None  # Gives the value without replaying the producer
    is_known: bool = False  # Its value can be loaded or replayed
    is_synthetic: bool = False  # Its value depends on a routing choice that the trace made up
    from_inputs: bool = False  # It depends on the model's inputs, as an activation does
    from_decoder: bool = False  # It depends on a decoder's inputs
    weights: frozenset[str] = frozenset()  # The parameters behind it, if it depends on no input
    has_hidden_grad: bool = False  # It needs a gradient, which a custom function's forward hides
    cached_bytes: torch.Tensor | None = None


class TensorRef(NamedTuple):
    """A tensor, as a view of a storage's state."""

    state: StorageState
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    needs_grad: bool

    def geometry(self) -> tuple[Any, ...]:
        return self.shape, self.stride, self.offset, self.dtype

    def view_of(self, raw_bytes: torch.Tensor) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=raw_bytes.device)
        return tensor.set_(raw_bytes.untyped_storage(), self.offset, self.shape, self.stride)

    def new_empty(self, device: torch.device | str) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


@dataclass(eq=False, slots=True)
class TraceNode:
    """One call of an operator, with a TensorRef in place of each tensor."""

    name: str
    func: Any  # None for a kernel stub
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[TensorRef]
    path: str  # Of the module that ran it
    written: list[TensorRef] = field(default_factory=list)
    shape: tuple[int, ...] = ()  # Of its first result
    checkpoint: int = 0  # The number of the activation checkpoint around it, or 0
    in_custom_function: bool = False  # It ran in the forward pass of a custom autograd function

    def argument(self, name: str) -> Any:
        """An argument by its name in the operator's schema, however it was passed."""
        for index, argument in enumerate(self.func._schema.arguments):
            if argument.name == name:
                if index < len(self.args):
                    return self.args[index]
                return self.kwargs.get(name, argument.default_value)
        return None


def map_tree(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Nested lists, tuples and dicts, with `change` applied to every leaf of one `kind`."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)([map_tree(item, kind, change) for item in tree])
    if type(tree) is dict:
        return {key: map_tree(item, kind, change) for key, item in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_make") and type(tree) is not TensorRef:
        return tree._make([map_tree(item, kind, change) for item in tree])
    return tree


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors in nested lists, tuples and dicts, such as an operator's arguments."""
    tensors: list[torch.Tensor] = []
    map_tree(list(tree) if isinstance(tree, tuple) else tree, torch.Tensor, tensors.append)
    return tensors


def tensors_under(value: Any, depth: int = 6) -> list[torch.Tensor]:
    """Every tensor in a model's output, whatever kind of object holds it."""
    if isinstance(value, torch.Tensor):
        return [value]
    if not depth or isinstance(value, torch.nn.Module | type):
        return []
    if isinstance(value, Mapping):
        value = list(stored_items(value).values())
    elif is_dataclass(value):
        value = [getattr(value, each.name) for each in fields(value)]
    elif not isinstance(value, list | tuple):
        value = list(getattr(value, "__dict__", {}).values())
    return [tensor for item in value for tensor in tensors_under(item, depth - 1)]


def read_value(ref: TensorRef) -> torch.Tensor:
    """The tensor itself, on the CPU. It may be shared: do not write to it."""
    if not ref.state.is_known:
        raise Untraceable("it reads the value of a tensor that depends on the weights")
    contents: dict[StorageState, torch.Tensor] = {}
    stack = [ref.state]
    while stack:
        state = stack[-1]
        if state in contents:
            stack.pop()
        elif missing := [each for each in _prerequisites(state) if each not in contents]:
            stack += missing
        else:
            contents[state] = _storage_bytes(state, contents)
    return ref.view_of(contents[ref.state])


def replay(node: TraceNode, materialise: Callable[[TensorRef], torch.Tensor] = read_value) -> Any:
    """Run an operator again, on the CPU and with real values."""
    args, kwargs = map_tree((node.args, node.kwargs), TensorRef, materialise)
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    return node.func(*args, **kwargs)


def _prerequisites(state: StorageState) -> list[StorageState]:
    if state.cached_bytes is not None or state.load or state.producer is None:
        return []
    return [ref.state for ref in state.producer.inputs]


def _storage_bytes(state: StorageState, contents: dict[StorageState, torch.Tensor]) -> torch.Tensor:
    """All of a storage as bytes on the CPU, given the `contents` of its prerequisites."""
    if state.cached_bytes is not None:
        return state.cached_bytes
    if state.nbytes > _MOST_REPLAYED_BYTES:
        raise Untraceable("it reads the value of a tensor of over 2 GiB")
    if state.load:
        tensor = state.load()
        raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        raw = raw.set_(tensor.untyped_storage()).cpu()
    else:
        assert state.producer and state.output
        node, (index, layout) = state.producer, state.output
        # An in-place operator works on copies, since the earlier state may be read again.
        copies = {ref.state: contents[ref.state].clone() for ref in node.written}
        results = replay(node, lambda ref: ref.view_of(copies.get(ref.state, contents[ref.state])))
        if node.written:
            raw = copies[node.written[index].state]
        else:
            raw = torch.zeros(state.nbytes, dtype=torch.uint8, device="cpu")
            if "empty" not in node.name:
                layout.view_of(raw).copy_(tensors_in(results)[index])
    if state.nbytes <= _MOST_CACHED_BYTES:
        state.cached_bytes = raw
    return raw
