"""CUDA graphs that hold whole calls. A capture runs nothing, and each replay repeats its calls.

A graph that is replayed inside a call, as those of `torch.compile` are, needs none of this: the
call is seen, and is priced like the warm-up calls before the capture.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from flopsight.meter import parts
from flopsight.meter.live import inputs
from flopsight.meter.live.calls import ModelCall
from flopsight.pytorch.frameworks.hidden_states import HiddenStates
from flopsight.pytorch.patching import next_node_number


@dataclass(kw_only=True)
class Capture:
    """What the job did while one graph was captured.

    Each call has a getter for each argument that describes its batch. The job fills the tensors
    anew before a replay.
    """

    calls: dict[ModelCall, dict[str, Callable[[], Any]]] = field(default_factory=dict)
    ends_step: bool = False

    def add(self, call: ModelCall, arguments: parts.Parts) -> None:
        getters = self.calls[call] = {}
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                getters[name] = ref(value)
            elif isinstance(value, int | HiddenStates):
                getters[name] = partial(copy, value)

    def replayed_calls(self) -> Iterator[ModelCall]:
        for captured, arguments in self.calls.items():
            call = replace(captured, ignored=False, first_node=next_node_number())
            call.started = call.ended = 0.0
            tensors = {name: argument() for name, argument in arguments.items()}
            model = call.kind.model
            # An argument that is gone was made inside the graph, so only its shape is known.
            if model and tensors and all(tensor is not None for tensor in tensors.values()):
                call.batch = inputs.read_batch(tensors, model.has_decoder)
                if model.head_skips_unlabelled:
                    call.labels = inputs.labelled_positions(tensors)
            yield call


class CudaGraphs:
    """The `Capture` of each graph that is alive, and the `open_capture` that is being made."""

    def __init__(self) -> None:
        self.open_capture = Capture()
        self._captures: WeakKeyDictionary[Any, Capture] = WeakKeyDictionary()

    def end_capture(self, graph: Any) -> None:
        self._captures[graph], self.open_capture = self.open_capture, Capture()

    def capture_of(self, graph: Any) -> Capture | None:
        return self._captures.get(graph)
