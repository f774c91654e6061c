"""Recording every operator of a forward pass, on the meta device or a real one."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.utils.checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from flopsight.counting import operators
from flopsight.counting.tracer import masks, shapes
from flopsight.counting.tracer.values import (
    Node,
    Ref,
    State,
    Untraceable,
    mapped,
    replay,
    tensors_in,
    value,
)

META = torch.device("meta")
MOST_OPERATORS = 200_000
_MOST_IN_ONE_MODULE = 8000

# Operators that choose by value, and which of their results holds the choice.
CHOICES = {"topk": 1, "sort": 1, "max": 1, "min": 1, "argmax": 0, "argmin": 0, "multinomial": 0}
# Their first argument gives a shape and a dtype, and nothing of its contents.
_SHAPE_ONLY = {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full")}
_SHAPE_ONLY |= {f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")}
UNFILLED = frozenset("empty empty_like empty_strided new_empty new_empty_strided".split())
_BLANK = State(16, known=True, source=lambda: torch.zeros(16, dtype=torch.uint8, device="cpu"))


class TooLong(Untraceable):
    pass


class _Operator(NamedTuple):
    name: str
    view: bool
    writes: tuple[tuple[int, str], ...]
    reads_values: bool
    random: bool
    has_device: bool


@cache
def _operator(func: Any) -> _Operator:
    schema, tags = func._schema, func.tags
    name = schema.name.removeprefix("aten::")
    writes = tuple(
        (index, argument.name)
        for index, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    return _Operator(
        name=name if name.endswith("__") else name.removesuffix("_"),
        view=func.is_view or torch.Tag.inplace_view in tags or name == "_unsafe_view",
        writes=writes,
        reads_values=torch.Tag.dynamic_output_shape in tags
        or torch.Tag.data_dependent_output in tags,
        random=torch.Tag.nondeterministic_seeded in tags,
        has_device=any(argument.name == "device" for argument in schema.arguments),
    )


class Graph(TorchDispatchMode):
    """On `meta`, a real tensor that strays in is replaced by a twin, so that none is written to.

    Otherwise operators really run, and writing to a parameter ends the trace.
    """

    def __init__(self, meta: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.meta = meta
        self.nodes: list[Node] = []
        self.paths = [""]
        self.selective_checkpoints = False
        self.skipped_kernels: dict[str, None] = {}
        self.loops_are_too_long = False
        self._run_from = 0
        self._states: WeakKeyDictionary[Any, State] = WeakKeyDictionary()
        self._twins: WeakKeyDictionary[Any, torch.Tensor] = WeakKeyDictionary()
        self._same: dict[Any, State] = {}
        self._layouts: dict[Any, Any] = {}
        self._regions: dict[FrameType, int] = {}

    def state(self, tensor: torch.Tensor) -> State:
        storage = tensor.untyped_storage()
        state = self._states.get(storage)
        if state is None:
            state = self._states[storage] = State(storage.nbytes())
            if not tensor.is_meta:
                state.known, state.source = True, lambda: tensor
        return state

    def declare(self, tensor: torch.Tensor, **facts: Any) -> None:
        storage = tensor.untyped_storage()
        self._states[storage] = State(storage.nbytes(), **facts)

    def twin(self, tensor: torch.Tensor, **facts: Any) -> torch.Tensor:
        """A meta tensor that stands for a real one, whose value stays known."""
        if tensor.is_meta:
            return tensor
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_sparse:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
        storage = tensor.untyped_storage()
        if storage not in self._twins:
            whole = self._twins[storage] = torch.empty(
                storage.nbytes(), dtype=torch.uint8, device=META
            )
            self.declare(whole, known=True, source=lambda: tensor, **facts)
        return _ref(tensor, State(0), False).view(self._twins[storage])

    def ref(self, tensor: torch.Tensor) -> Ref:
        """Autograd runs a custom function's forward with both of its modes off; `no_grad`, one."""
        state = self.state(self.twin(tensor) if self.meta else tensor)
        if torch.is_grad_enabled():
            return _ref(tensor, state, tensor.requires_grad)
        hidden = not torch._C._is_fwd_grad_enabled()
        return _ref(tensor, state, hidden and (tensor.requires_grad or state.shadow))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operator, kwargs = _operator(func), kwargs or {}
        if "c10d" in operator.name:
            raise Untraceable("it communicates with other ranks in its forward pass")
        if self.loops_are_too_long and self._in_one_module() > _MOST_IN_ONE_MODULE:
            raise TooLong("it loops over its tokens")
        if len(self.nodes) > MOST_OPERATORS:
            raise TooLong(f"it runs over the limit of {MOST_OPERATORS:,} operators")
        given = tuple(args), kwargs
        if self.meta:
            args, kwargs = mapped(given, torch.Tensor, self.twin)
        if operator.view:
            return func(*args, **kwargs)

        node = self.node(operator.name, func, *given)
        targets = [args[i] if i < len(args) else kwargs.get(name) for i, name in operator.writes]
        written = tensors_in(targets)
        node.written = [self.ref(tensor) for tensor in written]
        if not self.meta:
            if any(ref.state.weights and ref.state.node is None for ref in node.written):
                raise Untraceable("it changes its own parameters in its forward pass")
            results = func(*args, **kwargs)
        elif written and "out" not in kwargs:
            results = given[0][0] if len(func._schema.returns) == 1 else func(*args, **kwargs)
        else:
            early = self._by_value(operator, node)
            if early is not None:
                return early[0]
            results = self._on_meta(operator, node, tuple(args), kwargs)
        self.bind(node, written or tensors_in(results), replayable=not operator.random)
        return results

    def _in_one_module(self) -> int:
        """How many operators in a row the running module has run by itself."""
        if self.nodes and self.nodes[-1].path != self.paths[-1]:
            self._run_from = len(self.nodes)
        return len(self.nodes) - self._run_from

    def node(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        inputs: list[Ref] = []

        def referred(tensor: torch.Tensor) -> Ref:
            inputs.append(self.ref(tensor))
            return inputs[-1]

        args, kwargs = mapped((args, kwargs), torch.Tensor, referred)
        if name in _SHAPE_ONLY:
            strides = (0,) * len(inputs[0].shape)
            inputs[0] = inputs[0]._replace(state=_BLANK, stride=strides, offset=0, grad=False)
            args = (inputs[0], *args[1:])
        node = Node(name, func, args, kwargs, inputs, self.paths[-1])
        if name not in operators.FREE and (func is None or torch.Tag.pointwise not in func.tags):
            node.region = self._region()
            node.custom = not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())
        if name in UNFILLED and not torch._C._is_fwd_grad_enabled():
            # A kernel that bypasses the dispatcher may fill it, from any of the function's inputs.
            inputs += [self.ref(tensor) for tensor in _custom_inputs()]
        return node

    def bind(self, node: Node, outputs: list[torch.Tensor], replayable: bool) -> None:
        """Give each tensor that `node` made or changed its new state."""
        states = [ref.state for ref in node.inputs]
        known = replayable and all(state.known for state in states)
        data = any(state.data for state in states)
        # Scores are not a mask, even where the inputs alone decide them.
        known = known and not (data and node.name in operators.PRODUCTS)
        weights = frozenset[str]().union(*[state.weights for state in states])
        if node.name in operators.LOOKUPS and len(node.inputs[0].shape) > 2 and states[0].weights:
            # Matrices picked from a bank of experts are still weights, whoever picked them.
            data = False
        node.shape = tuple(outputs[0].shape) if outputs else ()
        self.nodes.append(node)
        for index, tensor in enumerate(outputs):
            state = State(
                tensor.untyped_storage().nbytes(),
                node=node,
                known=known,
                synthetic=known and any(state.synthetic for state in states),
                data=data,
                target=any(state.target for state in states),
                weights=frozenset() if data else weights,
                shadow=tensor.is_floating_point() and any(ref.grad for ref in node.inputs),
            )
            layout = _ref(tensor, state, False)
            state.place = index, layout
            if known:
                # Every layer builds the same mask: one state for them all is replayed once.
                key = node.func, _frozen((node.args, node.kwargs)), index
                state = self._same.setdefault(key, state)
            elif layers := masks.selection_masks(node):
                state.known, state.source = True, masks.latest_allowed(node, layers, layout, index)
                state = self._same.setdefault((layers, layout[1:], index), state)
            elif self.meta and CHOICES.get(node.name) == index:
                state.known, state.synthetic, state.data = True, True, False
                state.source = shapes.round_robin(node, layout)
            self._states[tensor.untyped_storage()] = state

    def _by_value(self, operator: _Operator, node: Node) -> tuple[Any] | None:
        """The result of an operator that cannot do without values."""
        if node.name == "_to_copy" and node.kwargs.get("device") == torch.device("cpu"):
            return (replay(node),)
        if node.name == "rand" and not node.args[0]:
            # Layer drop draws one number. The count is of the model with every layer.
            return (self.twin(torch.ones((), device="cpu")),)
        if not operator.reads_values or node.name == "index":
            return None
        facts = {
            "synthetic": any(ref.state.synthetic for ref in node.inputs),
            "data": any(ref.state.data for ref in node.inputs),
        }
        return (mapped(replay(node), torch.Tensor, lambda tensor: self.twin(tensor, **facts)),)

    def _on_meta(
        self, operator: _Operator, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if operator.has_device:
            kwargs = {**kwargs, "device": META, "pin_memory": None}
            node.kwargs = {**node.kwargs, "device": META, "pin_memory": None}
        if node.name == "index" and any(ref.dtype == torch.bool for ref in node.inputs[1:]):
            return node.func(args[0], shapes.as_positions(node.args[1], args[1]))
        if node.written:
            return node.func(*args, **kwargs)
        # Meta kernels are slow, and a model repeats few shapes many times.
        key = node.func, _frozen(mapped((node.args, node.kwargs), Ref, lambda ref: ref[1:5]))
        if key not in self._layouts:
            results = shapes.infer(node, args, kwargs)
            self._layouts[key] = mapped(results, torch.Tensor, lambda t: _ref(t, State(0), False))
        return mapped(self._layouts[key], Ref, _fresh)

    def _region(self) -> int:
        """The number of the innermost activation checkpoint that is running, or 0."""
        frame: FrameType | None = sys._getframe()
        while frame:
            code = frame.f_code
            if code.co_name == "checkpoint" and code.co_filename == torch.utils.checkpoint.__file__:
                policy = frame.f_locals.get("context_fn")
                self.selective_checkpoints |= policy is not torch.utils.checkpoint.noop_context_fn
                return self._regions.setdefault(frame, len(self._regions) + 1)
            frame = frame.f_back
        return 0

    def read(self, tensor: torch.Tensor, method: Callable[[torch.Tensor], Any]) -> Any:
        """`tolist` and `numpy`, which reach for memory without passing the dispatcher."""
        with _disable_current_modes():
            return method(value(self.ref(tensor)).clone())


def _custom_inputs() -> list[torch.Tensor]:
    """The tensors that the running custom autograd function was applied to."""
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if code.co_name == "apply" and code.co_filename == torch.autograd.function.__file__:
            checkpoint = frame.f_locals.get("cls") is torch.utils.checkpoint.CheckpointFunction
            return [] if checkpoint else tensors_in(frame.f_locals.get("args", ()))
        frame = frame.f_back
    return []


def _ref(tensor: torch.Tensor, state: State, grad: bool) -> Ref:
    offset = int(tensor.storage_offset())
    return Ref(state, tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, grad)


def _fresh(layout: Ref) -> torch.Tensor:
    return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=META)


def _frozen(tree: Any) -> Any:
    """A key in which 1, 1.0 and True differ."""
    if type(tree) in (list, tuple):
        return tuple([_frozen(item) for item in tree])
    if type(tree) is dict:
        return tuple([(key, _frozen(item)) for key, item in tree.items()])
    return tree if type(tree) in (int, Ref) else (type(tree), tree)
