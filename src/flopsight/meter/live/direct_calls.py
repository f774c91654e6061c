"""A job that calls `model.forward(ids, mask)` or `model.loss(ids, mask)`, and not the model itself.

No hook sees such a *direct call*, so each of the model's layers looks like a call of its own. The
layers after an embedding have neither ids nor a mask, and their padding would count as work. So the
first layer marks the method's stack frame, and all the layers under that frame make up one call.

A model that begins with a whole tower is left in parts, since each has its own ids and mask.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import nn

from flopsight.meter.batches import Batch
from flopsight.meter.hooks import frames
from flopsight.meter.hooks.layer_weights import WeightCount
from flopsight.meter.hooks.module_calls import BeforeCall
from flopsight.meter.live import inputs
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.observation.observer import OperatorObserver
from flopsight.meter.live.registry import ModelRegistry
from flopsight.pytorch.patching import AfterHook, no_result_needed
from flopsight.pytorch.wrappers import unwrap

# Helper functions, decorators and activation checkpointing lie between a method and its layer.
_MOST_FRAMES_TO_A_METHOD = 8


class _LayerCall(NamedTuple):
    """A layer's call, with the `weights` that are run inside it."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    weights: WeightCount


class _Method(NamedTuple):
    """A running method of `model`. Its `arguments` are those that are not None."""

    frame: FrameType
    model: LiveModel
    arguments: dict[str, Any]

    @property
    def is_forward(self) -> bool:
        return self.frame.f_code.co_name == "forward"

    @property
    def batch(self) -> Batch | None:
        arguments = self.model.arguments_by_name((), self.arguments)
        return inputs.batch_by_shape(arguments, self.model.has_decoder)


class _FrameMark:
    """Holds the weights that a direct call has run so far, for each meter that follows it.

    It is set as the frame's trace function, since that is the one part of a frame that can be set
    without the job seeing it. It is freed when the frame returns.
    """

    def __init__(self) -> None:
        self.weights: dict[DirectCalls, WeightCount] = {}

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        """Python calls it only while a debugger traces other frames."""


class DirectCalls:
    """Joins the layers of each direct call.

    `begin_call` is told of the whole call at its first layer. `resume_call` is given its weights at
    each later one, and returns None if the call cannot go on.
    """

    def __init__(
        self,
        models: ModelRegistry,
        observer: OperatorObserver,
        begin_call: BeforeCall,
        resume_call: Callable[[WeightCount], AfterHook],
    ) -> None:
        self._models, self._observer = models, observer
        self._begin_call, self._resume_call = begin_call, resume_call
        self._latest_mark: Callable[[], _FrameMark | None] = lambda: None

    def layer_begins(
        self, part: LiveModel, layer: Any, args: Any, kwargs: Any, weights: WeightCount
    ) -> AfterHook:
        """None if the `layer` is no part of a direct call, and so is a call of its own."""
        mark = self._latest_mark()
        if mark and any(frame.f_trace is mark for frame in frames.callers_of_running_module()):
            after = self._resume_call(mark.weights[self])
        elif part.owner is not part and (method := self._method_to_join(part, args)):
            mark = self._mark(method.frame)
            module = method.model.module()
            after = self._begin_call(module, (), method.arguments, mark.weights[self])
        else:
            return None
        if after is None:
            return None
        if after is not no_result_needed:
            self._observer.enter_module(layer)
        call = _LayerCall(layer, args, kwargs, weights)
        return partial(self._layer_ends, call, mark.weights[self], after)

    def _mark(self, frame: FrameType) -> _FrameMark:
        mark = frame.f_trace if isinstance(frame.f_trace, _FrameMark) else _FrameMark()
        mark.weights[self] = WeightCount()
        frame.f_trace, self._latest_mark = mark, ref(mark)
        return mark

    def _layer_ends(
        self, call: _LayerCall, of_whole_call: WeightCount, after: Callable[[Any], None], _: Any
    ) -> None:
        of_whole_call.add_layer(call.layer, call.weights)
        if after is not no_result_needed:
            self._observer.leave_module(call.args, call.kwargs)
            after(None)  # The layer's result is not the whole call's.

    def _method_to_join(self, part: LiveModel, args: tuple[Any, ...]) -> _Method | None:
        """The innermost `forward`, or else the outermost method that is given the same ids."""
        if not (part.only_embeds or part.owner.is_of_transformers):
            return None
        outermost = None
        for method in self._running_methods(part):
            if method.is_forward:
                return method if _forward_takes_sequences(method, part) else None
            # Without gradients, another method is likely to be a whole loop that generates.
            if part.only_embeds and torch.is_grad_enabled() and _is_given_the_ids(method, args):
                outermost = method
        return outermost

    def _running_methods(self, part: LiveModel) -> Iterator[_Method]:
        """Those of models that hold the part, from the inside out. A debugger's are left alone."""
        for frame in islice(frames.callers_of_running_module(), _MOST_FRAMES_TO_A_METHOD):
            if not frames.is_method(frame) or not isinstance(frame.f_trace, _FrameMark | None):
                continue
            arguments = frames.arguments_of(frame)
            module = arguments.pop("self", None)
            if not isinstance(module, nn.Module) or unwrap(module) is not module:
                return
            model = self._models.of_module(module)
            if model is None or not model.holds(part):
                return
            given = {name: value for name, value in arguments.items() if value is not None}
            yield _Method(frame, model, given)


def _forward_takes_sequences(forward: _Method, first_layer: LiveModel) -> bool:
    """A transformers model is joined whatever it begins with, since its labels show padding too."""
    is_of_transformers = forward.model.is_of_transformers
    if is_of_transformers and "attention_mask" in forward.arguments:
        return True
    batch = forward.batch
    return bool(batch and batch.width) and (is_of_transformers or first_layer.only_embeds)


def _is_given_the_ids(method: _Method, embedding_args: tuple[Any, ...]) -> bool:
    """Whether the embedding takes all of the method's ids, which are then no whole dataset."""
    batch, ids = method.batch, next(iter(embedding_args), None)
    if not (batch and batch.width and isinstance(ids, torch.Tensor)):
        return False
    return ids.numel() == batch.rows * batch.width
