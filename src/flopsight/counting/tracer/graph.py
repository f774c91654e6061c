"""Recording every operator of a forward pass, on the meta device or a real one."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import FrameType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from flopsight.counting import operators
from flopsight.counting.tracer import masks, meta_results
from flopsight.counting.tracer.values import (
    StorageState,
    TensorRef,
    TraceNode,
    Untraceable,
    map_tree,
    read_value,
    replay,
    tensors_in,
)

META = torch.device("meta")
_MOST_OPERATORS = 200_000
_MOST_OPERATORS_IN_ONE_MODULE = 8000

# Operators that choose by value, and which of their results holds the chosen indices.
_CHOOSING = {"topk": 1, "sort": 1, "max": 1, "min": 1, "argmax": 0, "argmin": 0, "multinomial": 0}
# Operators whose result holds whatever was in memory.
ALLOCATING = frozenset("empty empty_like empty_strided new_empty new_empty_strided".split())
# Operators that take a shape and a dtype from their first argument, and none of its contents.
_SHAPE_ONLY = {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full")}
_SHAPE_ONLY |= {f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")}
_ZEROS = StorageState(
    16, is_known=True, load=lambda: torch.zeros(16, dtype=torch.uint8, device="cpu")
)


class TooLong(Untraceable):
    """The forward pass runs too many operators, as it would on any device."""


class _OperatorTraits(NamedTuple):
    """What an operator's schema and tags say of it. An in-place form has the plain form's name."""

    name: str
    is_view: bool
    written_arguments: tuple[tuple[int, str], ...]  # The position and the name of each
    reads_values: bool
    is_random: bool
    takes_device: bool


@cache
def _traits_of(func: Any) -> _OperatorTraits:
    schema, tags = func._schema, func.tags
    name = schema.name.removeprefix("aten::")
    return _OperatorTraits(
        name=name if name.endswith("__") else name.removesuffix("_"),
        is_view=func.is_view or torch.Tag.inplace_view in tags or name == "_unsafe_view",
        written_arguments=tuple(
            (index, argument.name)
            for index, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ),
        reads_values=torch.Tag.dynamic_output_shape in tags
        or torch.Tag.data_dependent_output in tags,
        is_random=torch.Tag.nondeterministic_seeded in tags,
        takes_device=any(argument.name == "device" for argument in schema.arguments),
    )


class TraceGraph(TorchDispatchMode):
    """A dispatch mode that records operators as `nodes`, and the state of each storage.

    With `on_meta`, any real tensor that the model uses is replaced by a meta twin, so that none is
    written to. Otherwise operators really run, and writing to a parameter ends the trace.
    """

    def __init__(self, on_meta: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.on_meta = on_meta
        self.nodes: list[TraceNode] = []
        self.module_stack = [""]
        self.has_selective_checkpoints = False
        self.skipped_kernels: list[str] = []
        self.refuses_token_loops = False
        self._first_node_of_module = 0
        self._states: WeakKeyDictionary[Any, StorageState] = WeakKeyDictionary()
        self._twins: WeakKeyDictionary[Any, torch.Tensor] = WeakKeyDictionary()
        self._equal_states: dict[Any, StorageState] = {}
        self._result_layouts: dict[Any, Any] = {}
        self._checkpoint_numbers: dict[FrameType, int] = {}

    def declare(self, tensor: torch.Tensor, **state_fields: Any) -> None:
        """Set the state of a tensor that no operator made, such as a weight or an input."""
        storage = tensor.untyped_storage()
        self._states[storage] = StorageState(storage.nbytes(), **state_fields)

    def meta_twin(self, tensor: torch.Tensor, **state_fields: Any) -> torch.Tensor:
        """A meta tensor that stands for a real one, whose value stays known."""
        if tensor.is_meta:
            return tensor
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_sparse:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
        storage = tensor.untyped_storage()
        if storage not in self._twins:
            self._twins[storage] = torch.empty(storage.nbytes(), dtype=torch.uint8, device=META)
            self.declare(self._twins[storage], is_known=True, load=lambda: tensor, **state_fields)
        return _layout_of(tensor).view_of(self._twins[storage])

    def ref(self, tensor: torch.Tensor) -> TensorRef:
        """A reference to the tensor as it is now."""
        state = self._state_of(self.meta_twin(tensor) if self.on_meta else tensor)
        if torch.is_grad_enabled():
            return _ref(tensor, state, tensor.requires_grad)
        needs_grad = _in_custom_function() and (tensor.requires_grad or state.has_hidden_grad)
        return _ref(tensor, state, needs_grad)

    def _state_of(self, tensor: torch.Tensor) -> StorageState:
        storage = tensor.untyped_storage()
        state = self._states.get(storage)
        if state is None:
            state = self._states[storage] = StorageState(storage.nbytes())
            if not tensor.is_meta:
                state.is_known = True
                state.load = lambda: tensor
        return state

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        traits = _traits_of(func)
        if "c10d" in traits.name:
            raise Untraceable("it communicates with other ranks in its forward pass")
        self._check_length()
        original_args = args = tuple(args)
        original_kwargs = kwargs = kwargs or {}
        if self.on_meta:
            args, kwargs = map_tree((args, kwargs), torch.Tensor, self.meta_twin)
        if traits.is_view:
            return func(*args, **kwargs)

        node = self.new_node(traits.name, func, original_args, original_kwargs)
        written = tensors_in(
            [args[i] if i < len(args) else kwargs.get(name) for i, name in traits.written_arguments]
        )
        node.written = [self.ref(tensor) for tensor in written]
        if not self.on_meta:
            if any(ref.state.weights and ref.state.producer is None for ref in node.written):
                raise Untraceable("it changes its own parameters in its forward pass")
            results = func(*args, **kwargs)
        elif written and "out" not in kwargs:
            returns_self = len(func._schema.returns) == 1
            results = original_args[0] if returns_self else func(*args, **kwargs)
        elif _needs_values(traits, node):
            return self._run_on_values(node)
        else:
            results = self._run_on_meta(traits, node, tuple(args), kwargs)
        self.add_node(node, written or tensors_in(results), is_replayable=not traits.is_random)
        return results

    def _check_length(self) -> None:
        if self.refuses_token_loops:
            if self.nodes and self.nodes[-1].path != self.module_stack[-1]:
                self._first_node_of_module = len(self.nodes)
            if len(self.nodes) - self._first_node_of_module > _MOST_OPERATORS_IN_ONE_MODULE:
                raise TooLong("it loops over its tokens")
        if len(self.nodes) > _MOST_OPERATORS:
            raise TooLong(f"it runs over the limit of {_MOST_OPERATORS:,} operators")

    def new_node(
        self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> TraceNode:
        """The node of an operator that is about to run."""
        inputs: list[TensorRef] = []

        def add_input(tensor: torch.Tensor) -> TensorRef:
            inputs.append(self.ref(tensor))
            return inputs[-1]

        args, kwargs = map_tree((args, kwargs), torch.Tensor, add_input)
        if name in _SHAPE_ONLY:
            strides = (0,) * len(inputs[0].shape)
            inputs[0] = inputs[0]._replace(state=_ZEROS, stride=strides, offset=0, needs_grad=False)
            args = (inputs[0], *args[1:])
        node = TraceNode(name, func, args, kwargs, inputs, self.module_stack[-1])
        if name not in operators.FREE and (func is None or torch.Tag.pointwise not in func.tags):
            node.checkpoint = self._running_checkpoint()
            node.in_custom_function = _in_custom_function() and not torch.is_grad_enabled()
        if name in ALLOCATING and _in_custom_function():
            # A kernel that bypasses the dispatcher may fill it, from any of the function's inputs.
            inputs += [self.ref(tensor) for tensor in _custom_function_inputs()]
        return node

    def add_node(self, node: TraceNode, outputs: list[torch.Tensor], is_replayable: bool) -> None:
        """Record an operator that has run, and the new state of each tensor that it wrote."""
        states = [ref.state for ref in node.inputs]
        is_known = is_replayable and all(state.is_known for state in states)
        from_inputs = any(state.from_inputs for state in states)
        if from_inputs and node.name in operators.MATMULS:
            # Scores are not a mask, even where the inputs alone decide them.
            is_known = False
        if node.name in operators.LOOKUPS and len(node.inputs[0].shape) > 2 and states[0].weights:
            # Matrices picked from a bank of experts are still weights, whoever picked them.
            from_inputs = False
        weights = frozenset[str]().union(*[state.weights for state in states])
        needs_grad = any(ref.needs_grad for ref in node.inputs)
        node.shape = tuple(outputs[0].shape) if outputs else ()
        self.nodes.append(node)
        for index, tensor in enumerate(outputs):
            state = StorageState(
                tensor.untyped_storage().nbytes(),
                producer=node,
                is_known=is_known,
                is_synthetic=is_known and any(state.is_synthetic for state in states),
                from_inputs=from_inputs,
                from_decoder=any(state.from_decoder for state in states),
                weights=frozenset() if from_inputs else weights,
                has_hidden_grad=needs_grad and tensor.is_floating_point(),
            )
            layout = _ref(tensor, state, needs_grad=False)
            state.output = index, layout
            if is_known:
                # Every layer builds the same mask: one state for them all is replayed once.
                key = node.func, _cache_key((node.args, node.kwargs)), index
                state = self._equal_states.setdefault(key, state)
            elif key_masks := masks.key_selection_masks(node):
                state.is_known = True
                state.load = partial(masks.latest_allowed_keys, node, key_masks, layout, index)
                state = self._equal_states.setdefault((key_masks, layout.geometry(), index), state)
            elif self.on_meta and _CHOOSING.get(node.name) == index:
                state.is_known = state.is_synthetic = True
                state.from_inputs = False
                state.load = partial(meta_results.round_robin_choices, node, layout)
            self._states[tensor.untyped_storage()] = state

    def _run_on_values(self, node: TraceNode) -> Any:
        if node.name == "_to_copy":
            return replay(node)
        if node.name == "rand":
            # Layer drop draws one number. The count is of the model with every layer.
            return self.meta_twin(torch.ones((), device="cpu"))
        to_meta = partial(
            self.meta_twin,
            is_synthetic=any(ref.state.is_synthetic for ref in node.inputs),
            from_inputs=any(ref.state.from_inputs for ref in node.inputs),
        )
        return map_tree(replay(node), torch.Tensor, to_meta)

    def _run_on_meta(
        self, traits: _OperatorTraits, node: TraceNode, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if traits.takes_device:
            kwargs = {**kwargs, "device": META, "pin_memory": None}
            node.kwargs = {**node.kwargs, "device": META, "pin_memory": None}
        if node.name == "index" and any(ref.dtype == torch.bool for ref in node.inputs[1:]):
            return node.func(args[0], meta_results.masks_to_positions(node.args[1], args[1]))
        if node.written:
            return node.func(*args, **kwargs)
        # Meta kernels are slow, and a model repeats few shapes many times.
        geometries = map_tree((node.args, node.kwargs), TensorRef, TensorRef.geometry)
        key = node.func, _cache_key(geometries)
        if key not in self._result_layouts:
            results = meta_results.run_on_meta(node, args, kwargs)
            self._result_layouts[key] = map_tree(results, torch.Tensor, _layout_of)
        return map_tree(self._result_layouts[key], TensorRef, lambda ref: ref.new_empty(META))

    def _running_checkpoint(self) -> int:
        """The number of the innermost activation checkpoint that is running, or 0."""
        frame = _innermost_frame(torch.utils.checkpoint, "checkpoint")
        if frame is None:
            return 0
        if frame.f_locals.get("context_fn") is not torch.utils.checkpoint.noop_context_fn:
            self.has_selective_checkpoints = True
        return self._checkpoint_numbers.setdefault(frame, len(self._checkpoint_numbers) + 1)


class PythonValueMode(TorchFunctionMode):
    """Keeps the values that pass between Python and a meta tensor outside the dispatcher."""

    def __init__(self, graph: TraceGraph) -> None:
        super().__init__()
        self._graph = graph

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._graph.on_meta:
            return func(*args, **kwargs)
        if func in (torch.Tensor.tolist, torch.Tensor.numpy):
            return self._read(func, args[0])
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            return func(args[0], _lists_to_tensors(args[1]), *args[2:], **kwargs)
        if func is torch.Tensor.new_tensor:
            kwargs = {"dtype": args[0].dtype, **kwargs}
            func, args = torch.tensor, args[1:]
        if func in (torch.tensor, torch.as_tensor) and args:
            if isinstance(args[0], torch.Tensor):
                return args[0].to(dtype=kwargs.get("dtype"))
            data = map_tree(args[0], torch.Tensor, partial(self._read, torch.Tensor.tolist))
            return func(data, *args[1:], **{**kwargs, "device": "cpu"})
        return func(*args, **kwargs)

    def _read(self, method: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
        with _disable_current_modes():
            return method(read_value(self._graph.ref(tensor)).clone())


def _lists_to_tensors(index: Any) -> Any:
    """An index whose lists of integers are CPU tensors. torch would make them meta tensors."""

    def convert(part: Any) -> Any:
        if type(part) is list and part and all(isinstance(item, int) for item in part):
            return torch.tensor(part, device="cpu")
        return part

    return tuple(map(convert, index)) if type(index) is tuple else convert(index)


def _needs_values(traits: _OperatorTraits, node: TraceNode) -> bool:
    if node.name == "_to_copy":
        return node.kwargs.get("device") == torch.device("cpu")
    if node.name == "rand":
        return not node.args[0]
    return traits.reads_values and node.name != "index"


def _in_custom_function() -> bool:
    """Autograd runs a custom function's forward with both of its modes off; `no_grad`, one."""
    return not torch._C._is_fwd_grad_enabled()


def _custom_function_inputs() -> list[torch.Tensor]:
    """The tensors that the running custom autograd function was applied to."""
    frame = _innermost_frame(torch.autograd.function, "apply")
    if frame is None or frame.f_locals.get("cls") is torch.utils.checkpoint.CheckpointFunction:
        return []
    return tensors_in(frame.f_locals.get("args", ()))


def _innermost_frame(file: ModuleType, function_name: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == function_name and frame.f_code.co_filename == file.__file__:
            return frame
        frame = frame.f_back
    return None


def _ref(tensor: torch.Tensor, state: StorageState, needs_grad: bool) -> TensorRef:
    offset = int(tensor.storage_offset())
    return TensorRef(state, tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, needs_grad)


def _layout_of(tensor: torch.Tensor) -> TensorRef:
    return _ref(tensor, StorageState(0), needs_grad=False)


def _cache_key(tree: Any) -> Any:
    """A hashable form of an operator's arguments, in which 1, 1.0 and True differ."""
    if type(tree) in (list, tuple):
        return tuple([_cache_key(item) for item in tree])
    if type(tree) is dict:
        return tuple([(key, _cache_key(item)) for key, item in tree.items()])
    return tree if type(tree) in (int, TensorRef) else (type(tree), tree)
