"""Which calls each backward pass reaches. That is what makes a call part of training."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from flopsight.meter.hooks import autograd
from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.observation import hidden_kernels
from flopsight.meter.live.observation.nodeless_gradients import NodelessGradients
from flopsight.meter.live.observation.observer import BackwardPass, OperatorObserver
from flopsight.pytorch import patching

_MOST_INSPECTED_NODES = 50_000
# As many as a step keeps, and a few of earlier steps whose graphs are still alive.
_MOST_HOOKED_CALLS = 2**15
_MOST_EARLIER_CALLS = 16


class BackwardRequest(NamedTuple):
    """What `backward` or `autograd.grad` asks of autograd's engine.

    A pass `is_for_inputs` if it gives no weight a gradient, as when forces or an attack are made.
    """

    losses: Any
    retains_graph: bool
    creates_graph: bool
    is_for_inputs: bool

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "BackwardRequest":
        """From the arguments of `torch.autograd._engine_run_backward`."""
        losses, _, retains_graph, creates_graph, *rest = args
        inputs = rest[0] if rest else kwargs.get("inputs", ())
        is_for_inputs = bool(inputs) and all(map(_is_data, inputs))
        return cls(losses, retains_graph, creates_graph, is_for_inputs)


def _is_data(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_leaf


class _CallNodes(NamedTuple):
    """A call, the numbers of the autograd nodes that it made, and the hooks on its outputs."""

    call: ModelCall
    numbers: range
    hooks: Sequence[RemovableHandle] = ()

    def remove_hooks(self) -> None:
        for hook in self.hooks:
            hook.remove()

    def has_live_hooks(self) -> bool:
        return any(hook.hooks_dict_ref() is not None for hook in self.hooks)


class BackwardTracker:
    """Counts the `passes` of a job, and on each call those that reach it.

    A hook on a call's outputs tells of a pass. Where there is no output to hook, the pass's graph
    is searched for the call's nodes.
    """

    def __init__(self, observer: OperatorObserver) -> None:
        self.passes = 0
        # The latest call that began inside a backward pass, as GradCache's do.
        self.call_in_backward: ModelCall | None = None
        self._observer = observer
        self._unhooked: list[_CallNodes] = []
        self._hooked: deque[_CallNodes] = deque()
        self._with_new_graph: list[ModelCall] = []
        self._graph_is_retained = False

    def watch_outputs(self, call: ModelCall, result: Any) -> None:
        """At the end of a call that has made nodes."""
        if nodes := autograd.output_nodes(result):
            hook = partial(_backward_reaches, call, self._observer)
            numbers = range(call.first_node, patching.next_node_number())
            hooks = [node.register_prehook(hook) for node in nodes]
            self._hooked.append(_CallNodes(call, numbers, hooks))
            if len(self._hooked) > _MOST_HOOKED_CALLS:
                self._hooked.popleft().remove_hooks()
        elif not call.backward_passes:
            self.watch_nodes(call)

    def watch_nodes(self, call: ModelCall) -> None:
        """The nodes that have been made since the call began."""
        numbers = range(call.first_node, patching.next_node_number())
        if self._unhooked and self._unhooked[-1].call is call:
            self._unhooked.pop()  # The call has gone on since.
        self._unhooked.append(_CallNodes(call, numbers))

    def walk_graph_of(self, call: ModelCall) -> None:
        """Have the next pass read what the call's graph holds."""
        self._with_new_graph.append(call)

    def has_unused_graph(self) -> bool:
        """Whether a training call of this step has a live graph that no pass has reached yet."""
        for each in self._hooked:
            call = each.call
            can_train = call.kind.train_mode and any(call.kind.trainable_flags)
            is_waiting = not (call.backward_passes or call.is_of_earlier_step)
            if can_train and is_waiting and each.has_live_hooks():
                return True
        return False

    def end_step(self, later_calls: Sequence[ModelCall]) -> None:
        """`later_calls` have been made already, and are the next step's.

        A call whose graph a later pass may still run keeps its hooks, so that this is noticed.
        """
        retained_a_graph, self._graph_is_retained = self._graph_is_retained, False
        self._with_new_graph.clear()
        of_next_step = set(later_calls)
        self._unhooked = [each for each in self._unhooked if each.call in of_next_step]
        earlier = []
        for each in self._hooked:
            if each.call in of_next_step:
                continue
            may_be_reached = retained_a_graph or not each.call.backward_passes
            if (may_be_reached or each.call.is_of_earlier_step) and each.has_live_hooks():
                each.call.is_of_earlier_step = True
                earlier.append(each)
            else:
                each.remove_hooks()
        for each in earlier[:-_MOST_EARLIER_CALLS]:
            each.remove_hooks()
        later = [each for each in self._hooked if each.call in of_next_step]
        self._hooked = deque(earlier[-_MOST_EARLIER_CALLS:] + later)

    def begin_pass(
        self,
        request: BackwardRequest,
        running_call: ModelCall | None,
        observed_calls: Sequence[ModelCall],
    ) -> None:
        observer, owner, nodeless = self._observer, None, None
        reached: list[ModelCall] = []
        self.passes += 1
        if patching.in_backward():
            owner = self.call_in_backward or observer.call_of_running_node()
            self.call_in_backward = None
        else:
            if observed_calls:
                self._prepare_to_observe(request, observed_calls)
            self._graph_is_retained |= request.retains_graph
            if running_call:
                running_call.backward_passes = 1
                running_call.gives_weight_gradients |= not request.is_for_inputs
                reached.append(running_call)
            is_compiled = patching.compiles_autograd()
            if is_compiled:
                self._unhook_calls()
            if self._unhooked:
                reached += self._find_unhooked_calls(request, is_compiled)
            if is_compiled:
                nodeless = NodelessGradients(reached)
            if self._with_new_graph:
                self._walk_new_graphs(request.losses)
        observer.running_backwards.append(
            BackwardPass(
                creates_graph=request.creates_graph,
                is_for_inputs=request.is_for_inputs,
                owner=owner,
                reached=reached,
                nodeless=nodeless,
            )
        )

    def end_pass(self) -> BackwardPass:
        self._observer.follows_backward = True
        return self._observer.running_backwards.pop()

    def _unhook_calls(self) -> None:
        """Compiled autograd would compile the hooks. A job may switch it on just for a pass."""
        for each in self._hooked:
            each.remove_hooks()
        self._unhooked += self._hooked
        self._hooked.clear()
        self._unhooked.sort(key=lambda each: each.numbers.start)

    def _prepare_to_observe(self, request: BackwardRequest, observed: Sequence[ModelCall]) -> None:
        may_reach_observed = self._graph_is_retained or not all(
            call.backward_passes for call in observed if call.kind.makes_graph
        )
        if may_reach_observed:
            started = perf_counter()
            nodes = islice(autograd.graph_nodes(request.losses), _MOST_INSPECTED_NODES)
            hidden_kernels.inspect_graph(nodes, self._observer.call_of_node)
            self._observer.overhead_s += perf_counter() - started
            self._observer.switch(True)

    def _find_unhooked_calls(self, request: BackwardRequest, is_compiled: bool) -> list[ModelCall]:
        unhooked = self._unhooked
        starts = [each.numbers.start for each in unhooked]
        reached: set[ModelCall] = set()
        for node in autograd.graph_nodes(request.losses):
            number = node._sequence_nr()
            index = bisect_right(starts, number) - 1
            # The calls inside one reentrant checkpoint share its node.
            while index >= 0 and number in unhooked[index].numbers:
                reached.add(unhooked[index].call)
                index -= 1
            if len(reached) == len(unhooked):
                break
        for call in reached:
            call.backward_passes += 1
            call.gives_weight_gradients |= not request.is_for_inputs
        # A later pass may run another part of a call's graph, and no hook would tell of it.
        if not (request.retains_graph or is_compiled):
            self._unhooked = [each for each in unhooked if each.call not in reached]
        return [each.call for each in unhooked if each.call in reached]

    def _walk_new_graphs(self, losses: Any) -> None:
        started = perf_counter()
        nodes = list(islice(autograd.graph_nodes(losses), _MOST_INSPECTED_NODES))
        calls = {(call.kind.model, call.route): call for call in self._with_new_graph}
        self._with_new_graph.clear()
        for (model, route), call in calls.items():
            numbers = range(call.first_node, call.first_node + call.compiler_nodes + route.nodes)
            if model and model.routes.should_walk(route):
                reached = [node for node in nodes if node._sequence_nr() in numbers]
                model.routes.add_walked(route, reached, call.sizes)
        self._observer.overhead_s += perf_counter() - started


@patching.never_compiled
def _backward_reaches(call: ModelCall, observer: OperatorObserver, gradients: Any) -> None:
    backward = torch._C._current_graph_task_id()
    if backward != call.last_backward:
        call.last_backward = backward
        call.backward_passes += 1
        running = observer.running_backwards
        if running:
            running[-1].reached.append(call)
        if not (running and running[-1].is_for_inputs):
            call.gives_weight_gradients = True
