"""Following `torch.compile`: its own work is no step's, and the code that it makes is new work."""

import threading
from collections.abc import Callable
from typing import Any

from flopsight.meter.hooks import layer_weights, module_calls
from flopsight.meter.live.observation.library_kernels import LibraryKernels
from flopsight.meter.live.observation.observer import OperatorObserver
from flopsight.meter.live.prediction.pricing import Pricer
from flopsight.meter.live.running_step import RunningStep
from flopsight.pytorch.patching import next_node_number


class Compilations:
    """Takes the operators, nodes and weights that the compiler runs out of the call it is in."""

    def __init__(
        self, step: RunningStep, observer: OperatorObserver, pricer: Pricer, kernels: LibraryKernels
    ) -> None:
        # The thread that is compiling, if one is.
        self.thread: int | None = None
        self._step, self._observer, self._pricer, self._kernels = step, observer, pricer, kernels
        self._first_node = self._weights_before = 0
        self._has_new_code = False

    def begin(self) -> None:
        self._observer.is_muted = True
        self.thread = threading.get_ident()
        self._first_node = next_node_number()
        self._weights_before = module_calls.running_weights().seen

    def end(self) -> None:
        step = self._step
        self._observer.is_muted = False
        if step.open_call and self.thread == self._observer.thread:
            step.open_call.compiler_nodes += next_node_number() - self._first_node
        module_calls.running_weights().seen = self._weights_before
        self.thread = None
        call = step.running_call or step.left_by_routine
        if call and (model := call.kind.model):
            step.tracked.is_as_expected = False
            # Recording a CUDA graph is announced as a compilation too, and makes no new code.
            if self._has_new_code:
                # New code may cost more or less on the same route, so it is a new kind of call.
                model.compilations += 1
                call.kind = call.kind._replace(compilations=model.compilations)
        self._has_new_code = False

    def read_graph(self, graph_module: Any, backend: Any) -> Callable[[Any], Any]:
        """Before a graph is compiled. Returns a wrapper for the compiled code."""
        self._has_new_code = True
        kind = self._step.calls[-1].kind
        code = self._pricer.compiled[kind.model, kind.makes_graph]
        code.read(graph_module, backend)
        self._observer.compiled_code_recomputes |= code.has_checkpoints
        size = layer_weights.size_of_graph(graph_module)
        with_flex_attention = self._kernels.with_flex_attention(graph_module)

        def wrap(run: Callable[..., Any]) -> Callable[..., Any]:
            if with_flex_attention:
                run = with_flex_attention(run)
            return module_calls.counted_as(size, run) if size else run

        return wrap
