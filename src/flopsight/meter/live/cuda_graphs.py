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

from flopsight.meter import batch_inputs
from flopsight.meter.frameworks.hidden_states import HiddenStates
from flopsight.meter.live import inputs
from flopsight.meter.live.calls import ModelCall
from flopsight.pytorch.patching import next_node_number


@dataclass(kw_only=True)
class Capture:
    """What the job did while one graph was captured.

    Each call has a getter for each argument that describes its batch. The job fills the tensors
    anew before a replay.
    """

    calls: dict[ModelCall, dict[str, Callable[[], Any]]] = field(default_factory=dict)
    ends_step: bool = False

    def add(self, call: ModelCall, arguments: batch_inputs.BatchParts) -> None:
        getters = self.calls[call] = {}
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                getters[name] = _weak_getter(value)
            elif isinstance(value, int | HiddenStates):
                getters[name] = partial(copy, value)

    def replayed_calls(self) -> Iterator[ModelCall]:
        for captured, getters in self.calls.items():
            call = replace(captured, ignored=False, first_node=next_node_number())
            call.started = call.ended = 0.0
            # An argument that is gone was made inside the graph, and cannot be read.
            values = {name: getter() for name, getter in getters.items()}
            _read_batch(call, {name: value for name, value in values.items() if value is not None})
            yield call


def _weak_getter(tensor: torch.Tensor) -> Callable[[], torch.Tensor | None]:
    """A view such as `ids[:, :-1]` is freed after the capture, and is made again from its base."""
    own = ref(tensor)
    if tensor._base is None or tensor._base.dtype != tensor.dtype:
        return own
    base, geometry = ref(tensor._base), (tensor.shape, tensor.stride(), tensor.storage_offset())

    def view() -> torch.Tensor | None:
        alive, whole = own(), base()
        if alive is not None or whole is None:
            return alive
        return whole.detach().as_strided(*geometry)

    return view


def _read_batch(call: ModelCall, arguments: batch_inputs.BatchParts) -> None:
    """The call keeps the captured batch's shape, if the `arguments` that are left show another."""
    model = call.kind.model
    if model is None or call.batch is None:
        return
    batch = inputs.read_batch(arguments, model.has_decoder)
    if batch and (batch.rows, batch.width) == (call.batch.rows, call.batch.width):
        call.batch = batch
    call.read_padding(arguments)
    if model.head_skips_unlabelled:
        call.labels = inputs.labelled_positions(arguments)


class CudaGraphs:
    """The `Capture` of each graph that is alive, and the `open_capture` that is being made."""

    def __init__(self) -> None:
        self.open_capture = Capture()
        self._captures: WeakKeyDictionary[Any, Capture] = WeakKeyDictionary()

    def end_capture(self, graph: Any) -> None:
        self._captures[graph], self.open_capture = self.open_capture, Capture()

    def capture_of(self, graph: Any) -> Capture | None:
        return self._captures.get(graph)
