"""Giving each operator that runs to the call that it belongs to."""

import threading
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from operator import attrgetter
from time import perf_counter
from typing import Any

import torch
from torch import nn

from flopsight.meter import precision
from flopsight.meter.hooks import autograd, module_calls, operator_hooks
from flopsight.meter.kernels import flash_attention
from flopsight.meter.live.calls import ForwardMatmul, ModelCall, Observation, TopK
from flopsight.meter.live.cost import towers
from flopsight.meter.live.inputs import is_plain
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.observation import hidden_kernels
from flopsight.meter.live.observation.attention_reader import AttentionReader
from flopsight.meter.live.observation.inductor_padding import without_inductors_padding
from flopsight.meter.live.observation.matmuls import Matmul
from flopsight.meter.live.observation.nodeless_gradients import NodelessGradients
from flopsight.pytorch import patching

_MOST_MATMULS_BETWEEN_CALLS = 2**15
_TOO_MANY = f"the matmuls past the first {_MOST_MATMULS_BETWEEN_CALLS:,} between two model calls"
# Observing so many takes seconds. DeepSeek-V3's experts, in a Python loop, run 45,000 in a call.
_MOST_MATMULS_IN_A_CALL = 2**16
_TOO_LONG_A_CALL = f"the matmuls past the first {_MOST_MATMULS_IN_A_CALL:,} of one model call"


@dataclass(frozen=True, kw_only=True, slots=True)
class BackwardPass:
    """A running backward pass. One that runs inside another belongs to a single call, `owner`."""

    creates_graph: bool
    is_for_inputs: bool
    owner: ModelCall | None = None
    reached: list[ModelCall] = field(default_factory=list)
    # Only under compiled autograd.
    nodeless: NodelessGradients | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class _RunningModule:
    module: nn.Module
    path: str
    matmuls_before: int
    kernels_before: int
    # A reentrant checkpoint runs its modules with no graph, and makes their gradients later.
    is_in_checkpoint: bool


@dataclass(frozen=True, kw_only=True, slots=True)
class ForwardPlace:
    """Where in an observed forward pass the running code is."""

    observation: Observation
    path: str
    is_in_checkpoint: bool
    reads_masks: bool
    real_tokens: torch.Tensor | None


class OperatorObserver:
    """Records each matmul in the observation of one of `calls`, which are the running step's.

    A forward matmul belongs to the latest call. A backward one belongs to the call that made
    its autograd node. One without gradients that follows a backward pass is the optimizer's.
    """

    def __init__(self, calls: list[ModelCall], on_fault: Callable[[Exception], None]) -> None:
        self.overhead_s = 0.0
        self.optimizer_flops = 0
        self.thread = threading.get_ident()
        self.running_backwards: list[BackwardPass] = []
        self.follows_backward = False
        # While the compiler is at work, no operator is a step's.
        self.is_muted = False
        # While a `DataLoader` fetches a batch, only the operators inside model calls count.
        self.is_loading = False
        self.compiled_code_recomputes = False
        # Whether a step has trained weights without any call of a module, as in `x @ weight`.
        self.step_code_trains = False
        # One that an observed step has trained in train mode.
        self.trained_model: LiveModel | None = None
        self.is_on = False
        self.attention = AttentionReader()
        self.on_switch: Callable[[bool], None] = lambda on: None
        self.on_call_end: Callable[[], None] = lambda: None
        self._calls, self._on_fault = calls, on_fault
        self._call: ModelCall | None = None
        # The latest call that made a graph. A loss may follow it after a teacher's call.
        self._graph_call: ModelCall | None = None
        self._earlier_graph_call: ModelCall | None = None
        self._matmuls_since_call = 0
        self._in_call = self._in_module = self._uses_threads = False
        self._depth_at_call = 0
        self._modules: list[_RunningModule] = []
        self._side_shapes: frozenset[towers.Shape] = frozenset()

    def switch(self, on: bool) -> None:
        if on == self.is_on:
            return
        started = perf_counter()
        self.is_on = on
        self.on_switch(on)
        if on:
            operator_hooks.watch(self)
        else:
            operator_hooks.unwatch(self)
        self.overhead_s += perf_counter() - started

    def begin_call(self, call: ModelCall | None, subject: Any, real_tokens: Any = None) -> None:
        """`real_tokens` marks the positions of the batch that are not padding."""
        self._call = call
        self.attention.begin_call(call, real_tokens)
        self._in_module = isinstance(subject, nn.Module)
        self._in_call = subject is not None
        self._earlier_graph_call, self._matmuls_since_call = self._graph_call, 0
        if subject is None or (call and call.kind.makes_graph):
            self._graph_call = call
        self._uses_threads = isinstance(subject, nn.DataParallel)
        self._depth_at_call = len(self.running_backwards)
        self.follows_backward = False
        if call and call.observation:
            self._side_shapes = towers.side_input_shapes(call)
        self.switch(call is not None and call.observation is not None)

    def resume_call(self, call: ModelCall) -> None:
        """The latest call goes on with another layer."""
        self._call = call
        self._in_call = self._in_module = True
        if call.kind.makes_graph:
            self._graph_call = call
        self.switch(call.observation is not None)

    def forget_call(self) -> None:
        """At the end of a step. Switching is slow, so the hooks stay until the next step begins."""
        self._call = self._graph_call = self._earlier_graph_call = None
        self.follows_backward = False
        self.attention.begin_call(None)

    def end_call(self) -> None:
        self._in_call = self._in_module = self._uses_threads = False
        self._depth_at_call = 0
        self.on_call_end()
        if self._call and not self._call.may_have_graph:
            self._graph_call = self._earlier_graph_call
        waiting = self._graph_call
        may_have_loss = waiting and (waiting.kind.model or self.step_code_trains)
        if waiting and may_have_loss and waiting.observation and not waiting.backward_passes:
            self.switch(True)

    def call_of_running_node(self) -> ModelCall | None:
        if self.running_backwards and self.running_backwards[-1].owner:
            return self.running_backwards[-1].owner
        node = torch._C._current_autograd_node()
        return None if node is None else self.call_of_node(node)

    def call_of_node(self, node: Any) -> ModelCall | None:
        index = bisect_right(self._calls, node._sequence_nr(), key=attrgetter("first_node"))
        earlier = (self._calls[place] for place in reversed(range(index)))
        return next(
            (call for call in earlier if call.kind.makes_graph and call.may_have_graph), None
        )

    def enter_module(self, module: nn.Module) -> None:
        call = self._call
        if call and call.observation and call.kind.model:
            started = perf_counter()
            path = call.kind.model.paths.get(id(module), self._path())
            self._modules.append(
                _RunningModule(
                    module=module,
                    path=path,
                    matmuls_before=len(call.observation.forward),
                    kernels_before=len(call.observation.unpriced_kernels),
                    is_in_checkpoint=patching.in_function_forward(),
                )
            )
            self.overhead_s += perf_counter() - started

    def leave_module(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._modules:
            return
        started = perf_counter()
        running = self._modules.pop()
        observation = self._call.observation if self._call else None
        try:
            if observation and len(self.running_backwards) == self._depth_at_call:
                inside = observation.forward[running.matmuls_before :]
                inputs = (*args, *kwargs.values())
                if len(inside) == 1 and inputs and inside[0].input_id is None:
                    inside[0].input_id = id(inputs[0])
                    if is_plain(inputs[0]):
                        inside[0].input_axes = tuple(inputs[0].shape[:-1])
                if added := hidden_kernels.of_module(
                    running.module, running.path, inputs, inside, running.is_in_checkpoint
                ):
                    observation.forward += added
                    del observation.unpriced_kernels[running.kernels_before :]
                if dtype := precision.layer_dtype(running.module):
                    for forward in observation.forward[running.matmuls_before :]:
                        forward.layer_dtype = dtype
                if self._side_shapes and towers.takes_only_side_inputs(inputs, self._side_shapes):
                    for forward in observation.forward[running.matmuls_before :]:
                        forward.inside_tower = True
        except Exception as error:
            self._on_fault(error)
        self.overhead_s += perf_counter() - started

    def on_operator(self, name: str, arguments: dict[str, Any], result: Any) -> None:
        if self.is_muted or patching.state.aside:
            return
        try:
            if self._is_in_backward():
                self._backward_operator(name, arguments, result)
            elif self._is_the_jobs_thread() and not self._is_loaders_own_code():
                self._forward_operator(name, arguments, result)
        except Exception as error:
            self._on_fault(error)

    def forward_place(self) -> ForwardPlace | None:
        """None unless the running code is the forward pass of an observed call, or its loss."""
        if self.is_muted or self._is_in_backward() or not self._is_the_jobs_thread():
            return None
        if self._is_in_optimizer() or self._is_loaders_own_code():
            return None
        call = self._forward_call()
        if call is None or call.observation is None:
            return None
        return ForwardPlace(
            observation=call.observation,
            path=self._path(),
            is_in_checkpoint=bool(self._modules) and self._modules[-1].is_in_checkpoint,
            reads_masks=self.attention.reads_masks(),
            real_tokens=self.attention.real_tokens,
        )

    def recomputing_call(self) -> ModelCall | None:
        """The observed call whose forward pass the running code repeats, in a backward pass."""
        if self.is_muted or not (self._is_in_backward() and self._is_recomputing()):
            return None
        call = self.call_of_running_node()
        return call if call and call.observation else None

    def _is_in_backward(self) -> bool:
        """A call that began inside the running backward pass, as GradCache's do, is a forward."""
        began_inside = self._in_module and 0 < self._depth_at_call == len(self.running_backwards)
        return patching.in_backward() and not began_inside

    def _is_the_jobs_thread(self) -> bool:
        return threading.get_ident() == self.thread or self._uses_threads or patching.in_backward()

    def _is_loaders_own_code(self) -> bool:
        """Whether a loader's code is running, outside any model call that it has made."""
        call = self._call
        return self.is_loading and not (self._in_call and call and call.in_loader)

    def _is_recomputing(self) -> bool:
        creates_graph = bool(self.running_backwards) and self.running_backwards[-1].creates_graph
        return not creates_graph and _may_make_graph()

    def _is_in_optimizer(self) -> bool:
        return self.follows_backward and not (self._in_module or _may_make_graph())

    def _forward_call(self) -> ModelCall | None:
        if not self._in_call and _may_make_graph():
            return self._loss_owner() or self._call
        return self._call

    def _uses_weights_without_a_call(self, arguments: dict[str, Any]) -> bool:
        """Whether an operand requires a gradient, between calls of which none has made a graph."""
        graph_call = self._graph_call
        if self._in_call or (graph_call and graph_call.kind.model):
            return False
        return any(getattr(value, "requires_grad", False) for value in arguments.values())

    def _evaluates_without_a_call(self, call: ModelCall) -> bool:
        """Whether a step's own code runs without gradients while its model is in eval mode."""
        if call.kind.model or self.trained_model is None or _may_make_graph():
            return False
        return not getattr(self.trained_model.module(), "training", True)

    def _path(self) -> str:
        return self._modules[-1].path if self._modules else ""

    def _backward_operator(self, name: str, arguments: dict[str, Any], result: Any) -> None:
        matmul = _read(name, arguments, result)
        node = torch._C._current_autograd_node()
        if matmul and autograd.stores_a_gradient(node):
            # A hook compresses the gradient, as PowerSGD does, or steps an optimizer.
            self.optimizer_flops += matmul.flops
            return
        nodeless = self.running_backwards[-1].nodeless if self.running_backwards else None
        call = matmul and (nodeless.call_of(matmul) if nodeless else self.call_of_running_node())
        if matmul is None or call is None or call.observation is None:
            return
        matmul = without_inductors_padding(matmul, arguments, call)
        if self._is_recomputing():
            call.observation.recomputed[matmul] += 1
        elif self._may_recompute(node):
            call.observation.custom_backward[matmul] += 1
        else:
            call.observation.backward[matmul] += 1

    def _may_recompute(self, node: Any) -> bool:
        if node is None:
            return self.compiled_code_recomputes
        if not autograd.is_custom_function(node):
            return False
        return self.compiled_code_recomputes or not autograd.is_compiled(node)

    def _forward_operator(self, name: str, arguments: dict[str, Any], result: Any) -> None:
        if not self._in_call and self._is_past_its_budget():
            return
        if self._is_in_optimizer():
            if matmul := _read(name, arguments, result):
                self.optimizer_flops += matmul.flops
            return
        call = self._forward_call()
        if self._uses_weights_without_a_call(arguments):
            if torch.is_grad_enabled():
                call = self._calls[0]
            elif self.step_code_trains and not patching.in_function_forward():
                return  # It validates those weights.
        observation = call.observation if call else None
        if call is None or observation is None or self._evaluates_without_a_call(call):
            return
        if len(observation.forward) >= _MOST_MATMULS_IN_A_CALL:
            self._stop_observing(observation, _TOO_LONG_A_CALL)
        elif name == operator_hooks.TOP_K:
            self._top_k(observation, arguments)
        elif name in operator_hooks.SOFTMAXES:
            self.attention.note_softmax(call, arguments["self"], arguments["dim"])
        elif matmul := _read(name, arguments, result):
            matmul = without_inductors_padding(matmul, arguments, call)
            forward = ForwardMatmul(matmul, self._path())
            observation.forward.append(forward)
            if call is not self._call and call.kind.model:
                forward.is_teachers = _fits(matmul, self._call) and not _fits(matmul, call)
            if patching.in_function_forward():
                observation.nodes_with_matmuls.add(patching.next_node_number() - 1)
            elif not torch.is_grad_enabled():
                forward.under_no_grad = True
            if matmul.kind == "attention":
                self.attention.note_fused_kernel(call, forward, arguments)
            elif matmul.kind == "matmul" and result.ndim == 3:
                self.attention.note_batched_matmul(call, forward, arguments)
        elif name in flash_attention.FORWARD_OPERATORS:
            unread = flash_attention.forward_work(arguments).name
            observation.gaps.append(f"{hidden_kernels.UNSEEN_ATTENTION} ({unread})")

    def _is_past_its_budget(self) -> bool:
        """Code that calls no model, such as an analysis after training, may run for ever."""
        self._matmuls_since_call += 1
        if self._matmuls_since_call <= _MOST_MATMULS_BETWEEN_CALLS:
            return False
        observation = self._call.observation if self._call else None
        self._stop_observing(None if self.follows_backward else observation, _TOO_MANY)
        return True

    def _stop_observing(self, observation: Observation | None, gap: str) -> None:
        if observation and gap not in observation.gaps:
            observation.gaps.append(gap)
        module_calls.stop_watching_submodules()
        if operator_hooks.CAN_UNWATCH_IN_A_KERNEL:
            self.switch(False)

    def _loss_owner(self) -> ModelCall | None:
        call = self._graph_call
        return call if call and call.kind.model and not call.backward_passes else None

    def _top_k(self, observation: Observation, arguments: dict[str, Any]) -> None:
        scores = arguments["self"]
        if scores.ndim > 1 and arguments.get("dim", -1) in (-1, scores.ndim - 1):
            rows, options = prod(scores.shape[:-1]), scores.shape[-1]
            observation.choices.append(TopK(self._path(), rows, options, arguments["k"]))


def _may_make_graph() -> bool:
    return torch.is_grad_enabled() or patching.in_function_forward()


def _fits(matmul: Matmul, call: ModelCall | None) -> bool:
    """Whether the matmul's input is as wide as the hidden states of the call's model."""
    model = call.kind.model if call else None
    return model is not None and matmul.inner == model.width


def _read(name: str, arguments: dict[str, Any], result: Any) -> Matmul | None:
    reader = operator_hooks.READERS.get(name)
    if reader is None or next(iter(arguments.values())).is_nested:
        return None
    matmul = reader(arguments, result)
    return matmul and matmul._replace(dtype=precision.operator_dtype(matmul.kind, arguments))
