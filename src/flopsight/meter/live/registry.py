"""Finding the model behind each call: through wrappers, compiled functions and copies."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import nn

from flopsight.meter.frameworks import torchtitan
from flopsight.meter.hooks import events, frames, layer_weights
from flopsight.meter.live.models import LiveModel
from flopsight.pytorch.wrappers import find_transformers_model, has_base_class, unwrap

# The models of sentence-transformers.
_TEXT_ENCODERS = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")


class ModelRegistry:
    """Finds the `LiveModel` behind a module, its wrappers, or a compiled function that calls it."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Any, LiveModel | None] = WeakKeyDictionary()
        self._by_structure: dict[int, list[LiveModel]] = {}

    def forget_structure(self) -> None:
        layer_weights.forget_sizes()
        for model in filter(None, self._known.values()):
            model.forget_structure()

    def if_known(self, module: Any) -> LiveModel | None:
        return self._known.get(module) if isinstance(module, Hashable) else None

    def of_function(self, function: Any, args: tuple[Any, ...]) -> LiveModel | None:
        key = getattr(function, "__func__", function)
        model = self._known.get(key)
        if key not in self._known or (model and model.module() is None):
            module = events.model_of(function, args)
            model = self._known[key] = None if module is None else self.of_module(module)
        return model

    def of_module(self, called: nn.Module) -> LiveModel | None:
        """None for a module with no weights of its own, and for a loss that holds the model."""
        try:
            return self._known[called]
        except KeyError:
            pass
        except TypeError:  # A dataclass has no hash, and torch lets no such module have weights.
            return None
        module = unwrap(called)
        if module is not called:
            model = self.of_module(module)
            if model and model.wrapped() in (module, None):
                model.wrapped = ref(called)
        elif next(module.parameters(), None) is None or _is_loss_around_model(module):
            model = None
        else:
            model = self._new_model(module)
        self._known[called] = model
        return model

    def _new_model(self, module: nn.Module) -> LiveModel | None:
        owner = self._owner(module)
        if owner is None:
            return self._whole_model(module)
        if torchtitan.is_chunked_head(owner.module(), module):
            return None  # Its matmuls are then those of the loss after the owner's call.
        return LiveModel(module, owner)

    def _whole_model(self, module: nn.Module) -> LiveModel:
        """A job may copy its model for each task or client. A copy takes a freed one's place."""
        alike = self._by_structure.setdefault(_structure(module), [])
        for model in alike:
            if model.module() is None:
                model.take_copy(module)
                return model
        alike.append(LiveModel(module))
        return alike[-1]

    def _owner(self, module: nn.Module) -> LiveModel | None:
        """The model that contains this module, or None if the module is a whole model."""
        base = find_transformers_model(module)
        if base is not None and base is not module:
            return self.of_module(base)
        for known, model in list(self._known.items()):
            if model and known is model.module() and id(module) in model.paths:
                return model.owner
        caller = _calling_module()
        caller = None if caller is None else unwrap(caller)
        if caller is None or caller is module or all(p is not module for p in caller.modules()):
            return None
        # A LightningModule holds a job's models side by side.
        if has_base_class(caller, "LightningModule") and next(module.children(), None) is not None:
            return None
        self._known[module] = None  # So that the caller is not taken for a part of its own part.
        if caller not in self._known:
            self._known[caller] = LiveModel(caller)
        holder = self._known[caller]
        return holder and holder.owner


def _structure(module: nn.Module) -> int:
    """A hash of what decides a model's work: its classes, settings and weights' shapes."""
    found: list[object] = [repr(getattr(find_transformers_model(module), "config", None))]
    for part in module.modules():
        found.append(type(part))
        for name, value in vars(part).items():
            if name != "training" and _is_setting(value):
                found.append((name, value))
        weights = part.parameters(recurse=False)
        found += [weight.shape for weight in weights if not nn.parameter.is_lazy(weight)]
    return hash(tuple(found))


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return isinstance(value, int | float | str)


def _is_loss_around_model(module: nn.Module) -> bool:
    """sentence-transformers calls its model from inside a loss, once for each column of text."""
    return not _is_text_encoder(module) and any(map(_is_text_encoder, module.modules()))


def _is_text_encoder(module: nn.Module) -> bool:
    return any(has_base_class(module, name) for name in _TEXT_ENCODERS)


def _calling_module() -> nn.Module | None:
    """The module whose method, such as `encode` or `training_step`, makes the running call."""
    frame = next(frames.callers_of_running_module(), None)
    if frame is None or not frames.is_method(frame):
        return None
    caller = frames.parameter_values(frame).get("self")
    return caller if isinstance(caller, nn.Module) else None
