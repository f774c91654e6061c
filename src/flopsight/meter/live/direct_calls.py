"""Counting `model.forward(...)` or `model.loss(...)` as one call, though it bypasses `__call__`.

No hook sees such a *direct call*, so each of the model's layers looks like a call of its own. The
layers after an embedding have neither ids nor a mask, and their padding would count as work. So the
first layer marks the method's stack frame, and the model's layers under it make up one call.

If the first submodule is a whole encoder, as in CLIP, each submodule stays a separate call. It has
its own ids and mask.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import nn

from flopsight.meter.batch_inputs import MASKS, main_input
from flopsight.meter.batches import Batch
from flopsight.meter.hooks import frames
from flopsight.meter.hooks.layer_weights import WeightCount
from flopsight.meter.hooks.module_calls import BeforeCall
from flopsight.meter.live import inputs
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.observation.observer import OperatorObserver
from flopsight.meter.live.padding.sources import is_named_as_mask
from flopsight.meter.live.registry import ModelRegistry
from flopsight.pytorch.patching import AfterHook, no_result_needed
from flopsight.pytorch.wrappers import unwrap

# Helper functions, decorators and activation checkpointing lie between a method and its layer.
_MOST_FRAMES_TO_A_METHOD = 8
# A method may also be given an optimizer, a logger or a file name.
_DATA_TYPES = (torch.Tensor, int, float, Mapping, list, tuple)


class _LayerCall(NamedTuple):
    """A layer's call, with the count of the weights that run inside it."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    weight_count: WeightCount


class _Method(NamedTuple):
    """A running method of `model`. Its `arguments` are those that are not None."""

    frame: FrameType
    model: LiveModel
    arguments: dict[str, Any]

    @property
    def batch(self) -> Batch | None:
        arguments = self.model.arguments_by_name((), self.arguments)
        return inputs.batch_by_shape(arguments, self.model.has_decoder)

    @property
    def mask_count(self) -> int:
        return sum(map(is_named_as_mask, self.arguments))


class _FrameMark:
    """Tells one run of a method from the next. It is freed when its frame returns.

    It is set as the frame's trace function, which is the one attribute of a frame that can be
    written without changing how it runs.
    """

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        """Python calls it only while a debugger traces other frames."""


class _DirectCall(NamedTuple):
    mark: "ref[_FrameMark]"
    model: LiveModel
    train_mode: bool
    weight_count: WeightCount

    def runs(self, layer_model: LiveModel) -> bool:
        """A teacher, a validation, or the model itself on a second text is a call of its own."""
        mark = self.mark()
        if mark is None or not _is_layer_of(layer_model, self.model):
            return False
        if self.model.is_in_train_mode() != self.train_mode:
            return False
        return any(frame.f_trace is mark for frame in frames.callers_of_running_module())


class _ThreadState(threading.local):
    latest_call: _DirectCall | None = None


class DirectCalls:
    """Joins the layers of each direct call.

    `begin_call` is told of the whole call at its first layer. `resume_call` is given its count of
    weights at each later one, and returns None if the call has been closed since.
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
        self._thread = _ThreadState()

    def layer_begins(
        self, layer_model: LiveModel, layer: Any, args: Any, kwargs: Any, weight_count: WeightCount
    ) -> AfterHook:
        """Begin or resume the direct call that the layer is in, and return the hook for its end.

        None if there is no such call.
        """
        whole, after = self._thread.latest_call, None
        may_begin = layer_model.owner is not layer_model
        if whole and whole.runs(layer_model):
            after = self._resume_call(whole.weight_count)
            may_begin &= layer_model.only_embeds  # The method may take several steps.
        if after is None and may_begin and (method := self._method_to_join(layer_model, args)):
            whole = self._thread.latest_call = _marked(method)
            module = method.model.module()
            after = self._begin_call(module, (), method.arguments, whole.weight_count)
        if after is None or whole is None:
            return None
        if after is not no_result_needed:
            self._observer.enter_module(layer)
        call = _LayerCall(layer, args, kwargs, weight_count)
        return partial(self._layer_ends, call, whole, after)

    def _layer_ends(
        self, call: _LayerCall, whole: _DirectCall, after: Callable[[Any], None], _: Any
    ) -> None:
        whole.weight_count.add_layer(call.layer, call.weight_count)
        if after is not no_result_needed:
            self._observer.leave_module(call.args, call.kwargs)
            after(None)  # The layer's result is not the whole call's.

    def _method_to_join(self, layer_model: LiveModel, args: tuple[Any, ...]) -> _Method | None:
        """The innermost one that is `forward` or has a mask, or else the outermost one."""
        is_embedding = layer_model.only_embeds
        if not (is_embedding or layer_model.owner.is_of_transformers):
            return None
        found = None
        for method in self._running_methods(layer_model):
            if method.frame.f_code.co_name == "forward":
                # A transformers model may begin with its encoder, and its labels show padding too.
                may_join = is_embedding or method.model.is_of_transformers
                return method if may_join and _takes_sequences(method) else found
            # Without gradients, another method is likely to be a whole loop that generates.
            if is_embedding and torch.is_grad_enabled() and not (found and found.mask_count):
                found = _on_embedded_ids(method, next(iter(args), None)) or found
        return found

    def _running_methods(self, layer_model: LiveModel) -> Iterator[_Method]:
        """Those of models that hold the layer, from the inside out.

        A frame that a debugger or a coverage tool traces cannot be marked, and is skipped.
        """
        for frame in islice(frames.callers_of_running_module(), _MOST_FRAMES_TO_A_METHOD):
            if not (frames.is_method(frame) and isinstance(frame.f_trace, _FrameMark | None)):
                continue
            values = frames.parameter_values(frame)
            module = values.pop("self", None)
            if not isinstance(module, nn.Module) or unwrap(module) is not module:
                return
            model = self._models.of_module(module)
            if model is None or not _is_layer_of(layer_model, model):
                return
            yield _Method(frame, model, _as_arguments(values, frame, model))


def _is_layer_of(layer_model: LiveModel, model: LiveModel) -> bool:
    return layer_model is not model and model.holds(layer_model)


def _marked(method: _Method) -> _DirectCall:
    """Another meter may have marked the frame already."""
    frame = method.frame
    mark = frame.f_trace = frame.f_trace if isinstance(frame.f_trace, _FrameMark) else _FrameMark()
    return _DirectCall(ref(mark), method.model, method.model.is_in_train_mode(), WeightCount())


def _as_arguments(values: dict[str, Any], frame: FrameType, model: LiveModel) -> dict[str, Any]:
    """The method may have inverted its mask by now. Under another name, that has to be proved."""
    arguments = {name: value for name, value in values.items() if value is not None}
    if not model.is_of_transformers:
        for name in frames.reassigned_names(frame).intersection(MASKS, arguments):
            arguments[f"changed {name}"] = arguments.pop(name)
    return arguments


def _takes_sequences(method: _Method) -> bool:
    """Ids, or a transformers model's padded sound."""
    if method.model.is_of_transformers and "attention_mask" in method.arguments:
        return True
    batch = method.batch
    return bool(batch and batch.width)


def _on_embedded_ids(method: _Method, ids: object) -> _Method | None:
    """The method with only the arguments that may size its work, and the `ids` as its main input.

    None if it loops over a dataset, or if a mask may be another text's.
    """
    given = method.model.arguments_by_name((), method.arguments)
    arguments = {str(name): each for name, each in given.items() if isinstance(each, _DATA_TYPES)}
    texts = [name for name, each in arguments.items() if _is_text(name, each)]
    if len(texts) == 1 and main_input(arguments) is not arguments[texts[0]]:
        # A decoder is given its encoder's states first.
        arguments["input_ids"] = arguments.pop(texts[0])
    method = method._replace(arguments=arguments)
    batch = method.batch
    if not (batch and batch.width and isinstance(ids, torch.Tensor)):
        return None
    if len(texts) > 1:
        is_later_text = any(arguments[name] is ids for name in texts[1:])
        if is_later_text or method.mask_count > 1:
            return None
    return method if ids.numel() == batch.rows * batch.width else None


def _is_text(name: str, value: object) -> bool:
    is_ids = isinstance(value, torch.Tensor) and value.dtype == torch.long and value.ndim > 1
    return is_ids and not is_named_as_mask(name)
