"""What is known of a tensor during a trace: where it came from, and perhaps its value.

A meta tensor has no data, but masks, positions and routing tables do not depend on any weight. So
each storage remembers the operator that last wrote it, and the few values that are asked for are
replayed on the CPU.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple

import torch

_MOST_BYTES = 2**31
_MOST_KEPT_BYTES = 2**21


class Untraceable(Exception):
    """The model did something that a trace cannot follow."""


@dataclass(eq=False, slots=True)
class State:
    """The contents of one storage, between two writes.

    A `known` state can be replayed. It is `synthetic` if it stems from a routing choice that was
    made up. `data` stems from the inputs, and `target` from a decoder's. `weights` names the
    parameters behind a state that stems from nothing else. `shadow` needs a gradient that autograd
    cannot show, inside a custom function.
    """

    nbytes: int
    node: "Node | None" = None
    place: "tuple[int, Ref] | None" = None
    source: Callable[[], torch.Tensor] | None = None
    known: bool = False
    synthetic: bool = False
    data: bool = False
    target: bool = False
    weights: frozenset[str] = frozenset()
    shadow: bool = False
    kept: torch.Tensor | None = None


class Ref(NamedTuple):
    """A tensor, as a view of a state. `grad` is whether a gradient flows back into it."""

    state: State
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    grad: bool

    def view(self, raw: torch.Tensor) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=raw.device)
        return tensor.set_(raw.untyped_storage(), self.offset, self.shape, self.stride)


@dataclass(eq=False, slots=True)
class Node:
    """One operator, with a Ref for each tensor. `region` numbers an activation checkpoint.

    `custom` says that it ran in the forward pass of a custom autograd function.
    """

    name: str
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Ref]
    path: str
    written: list[Ref] = field(default_factory=list)
    shape: tuple[int, ...] = ()
    region: int = 0
    custom: bool = False

    def argument(self, name: str) -> Any:
        for index, argument in enumerate(self.func._schema.arguments):
            if argument.name == name:
                given = index < len(self.args)
                return self.args[index] if given else self.kwargs.get(name, argument.default_value)
        return None


def mapped(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """An operator's arguments, with `change` applied to each of one `kind`."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)([mapped(item, kind, change) for item in tree])
    if type(tree) is dict:
        return {key: mapped(item, kind, change) for key, item in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_make") and type(tree) is not Ref:
        return tree._make([mapped(item, kind, change) for item in tree])
    return tree


def tensors_in(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    mapped(list(tree) if isinstance(tree, tuple) else tree, torch.Tensor, found.append)
    return found


def tensors_under(value: Any, depth: int = 6) -> list[torch.Tensor]:
    """Every tensor in a model's output, whatever holds it."""
    if isinstance(value, torch.Tensor):
        return [value]
    if not depth or isinstance(value, torch.nn.Module | type):
        return []
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, each.name) for each in fields(value)]
    elif not isinstance(value, list | tuple):
        value = list(getattr(value, "__dict__", {}).values())
    return [tensor for item in value for tensor in tensors_under(item, depth - 1)]


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """All of the storage under a real tensor, on the CPU."""
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return whole.set_(tensor.untyped_storage()).cpu()


def value(ref: Ref) -> torch.Tensor:
    """The tensor itself, on the CPU. It may be shared: do not write to it."""
    if not ref.state.known:
        raise Untraceable("it reads the value of a tensor that depends on the weights")
    done: dict[State, torch.Tensor] = {}
    stack = [ref.state]
    while stack:
        state = stack[-1]
        if state not in done:
            replays = state.kept is None and state.source is None and state.node
            waiting = [r.state for r in replays.inputs if r.state not in done] if replays else []
            if waiting:
                stack += waiting
                continue
            done[state] = _bytes(state, done)
        stack.pop()
    return ref.view(done[ref.state])


def _bytes(state: State, done: dict[State, torch.Tensor]) -> torch.Tensor:
    if state.kept is not None:
        return state.kept
    if state.nbytes > _MOST_BYTES:
        raise Untraceable("it reads the value of a tensor of over 2 GiB")
    if state.source:
        raw = raw_bytes(state.source())
    else:
        assert state.node and state.place
        index, layout = state.place
        copies = {ref.state: done[ref.state].clone() for ref in state.node.written}
        results = replay(state.node, lambda ref: ref.view(copies.get(ref.state, done[ref.state])))
        if state.node.written:
            raw = copies[state.node.written[index].state]
        else:
            raw = torch.zeros(state.nbytes, dtype=torch.uint8, device="cpu")
            if "empty" not in state.node.name:
                layout.view(raw).copy_(tensors_in(results)[index])
    if state.nbytes <= _MOST_KEPT_BYTES:
        state.kept = raw
    return raw


def replay(node: Node, materialise: Callable[[Ref], torch.Tensor] = value) -> Any:
    args, kwargs = mapped((node.args, node.kwargs), Ref, materialise)
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    return node.func(*args, **kwargs)
