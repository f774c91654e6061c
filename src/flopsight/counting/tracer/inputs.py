"""What a model is called with in a trace."""

import re
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter, signature
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import nn

from flopsight.counting.media import NeedsOtherInputs, tower_gaps
from flopsight.counting.tracer import towers
from flopsight.pytorch.wrappers import find_transformers_model

_TARGET_NAMES = ("targets", "target")
_LABEL_NAMES = (*_TARGET_NAMES, "labels", "label", "y")
_PLAIN_TOKEN_ID = 7
_WINDOW_SETTING = re.compile(r"window|attention_chunk|local_attention|index_topk")


class ExampleCall(NamedTuple):
    """A model's arguments, and their size: `rows` of `width` tokens, or else a number of elements.

    A call that runs only part of a model on purpose says by `leaves_out` which modules it does not
    reach, and may name them in `gaps`.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rows: int
    width: int | None = None
    target_width: int = 0  # The tokens in a row of any decoder's input
    elements: int = 0  # Of the main input
    is_made_up: bool = False  # Its token ids are, since the user gave only a length
    entry: Callable[..., Any] | None = None  # Runs in place of the module, and is given it first
    leaves_out: Callable[[str], bool] = lambda path: False
    gaps: tuple[str, ...] = ()


def _forward_parameters(module: nn.Module) -> Mapping[str, Parameter]:
    return signature((find_transformers_model(module) or module).forward).parameters


def _settings(config: Any) -> Iterator[tuple[str, Any]]:
    """The keys and values of a config, and of its text model's."""
    for key, setting in vars(config).items():
        yield key, setting
        if key in ("text_config", "decoder") and hasattr(setting, "to_dict"):
            yield from _settings(setting)


def declared_windows(module: nn.Module) -> set[int]:
    """The widths of local attention that a config or, outside transformers, a module declares."""
    configs = {id(c): c for part in module.modules() if (c := vars(part).get("config"))}
    owners = [config for config in configs.values() if hasattr(config, "__dict__")]
    owners = owners[:1] if find_transformers_model(module) else [*owners, *module.modules()]
    settings = (setting for owner in owners for setting in _settings(owner))
    return {size for key, size in settings if type(size) is int and _WINDOW_SETTING.search(key)}


def make_call_of_length(module: nn.Module, width: int, target_width: int) -> ExampleCall:
    """A call on one sequence of `width` tokens, or on one image of the config's size."""
    model: Any = find_transformers_model(module)
    parameters = _forward_parameters(module)
    if model is None:
        return _plain_module_call(module, parameters, width)
    settings = dict(_settings(model.config))
    if model.main_input_name == "pixel_values" and not is_video_model(model):
        size = settings.get("image_size") or 224
        sides = size if isinstance(size, list | tuple) else (size, size)
        pixels = torch.zeros(1, settings.get("num_channels") or 3, *sides)
        return ExampleCall((), {"pixel_values": pixels}, 1, elements=pixels.numel())
    if "input_ids" not in parameters or towers.is_dual_encoder(model):
        raise _needs_other_inputs(module)

    special_ids = [value for key, value in settings.items() if key.endswith(("_id", "_index"))]
    token = next(token for token in range(1, 99) if token not in special_ids)
    kwargs: dict[str, Any] = {"input_ids": torch.full((1, width), token)}
    if "use_cache" in parameters or ("kwargs" in parameters and "use_cache" in settings):
        kwargs["use_cache"] = False
    if "decoder_input_ids" in parameters:
        kwargs["decoder_input_ids"] = torch.full((1, target_width), token)
        return ExampleCall((), kwargs, 1, width, target_width, is_made_up=True)
    call = ExampleCall((), kwargs, 1, width, is_made_up=True)
    if text_paths := towers.text_model_paths(module):
        return call._replace(
            leaves_out=lambda path: not towers.is_within(path, text_paths),
            gaps=tower_gaps(vars(model.config)),
        )
    return call


def _plain_module_call(
    module: nn.Module, parameters: Mapping[str, Parameter], width: int
) -> ExampleCall:
    """Token ids for a module outside transformers, and the same for any labels that it requires."""
    table = next((part for part in module.modules() if isinstance(part, nn.Embedding)), None)
    if table is None and "input_ids" not in parameters:
        raise _needs_other_inputs(module)
    # The lowest ids and the highest are those that stand for padding and ends.
    token = _PLAIN_TOKEN_ID if table is None else min(_PLAIN_TOKEN_ID, table.num_embeddings // 2)
    ids = torch.full((1, width), token)
    required = {name for name, each in parameters.items() if each.default is Parameter.empty}
    labels = {name: ids for name in _LABEL_NAMES if name in required}
    return ExampleCall((ids,), labels, 1, width, is_made_up=True)


def _needs_other_inputs(module: nn.Module) -> NeedsOtherInputs:
    return NeedsOtherInputs(
        f"{type(module).__name__} does not run on token ids alone. Give its sizes to "
        "`flopsight flops`, or the module and an example to flopsight.flops(module, inputs=...)."
    )


def is_video_model(model: Any) -> bool:
    return hasattr(model.config, "num_frames") or model.main_input_name == "pixel_values_videos"


def with_targets(module: nn.Module, call: ExampleCall) -> ExampleCall:
    """The call with its ids as targets too. Without them, nanoGPT's head sees only one token."""
    names = list(_forward_parameters(module))
    if not (call.width and names):
        return call
    ids = call.args[0] if call.args else call.kwargs.get(names[0])
    if not isinstance(ids, torch.Tensor) or ids.is_floating_point():
        return call
    targets = {name: ids for name in names[len(call.args) :] if name in _TARGET_NAMES}
    return call._replace(kwargs=targets | call.kwargs)


def without_padding(module: nn.Module, call: ExampleCall) -> ExampleCall:
    """The call with each row as one whole sequence, so that masks show the model's own pattern."""
    if call.width is None:
        return call

    def unpad(name: str, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.ndim == 2):
            return value
        if name.endswith("position_ids"):
            return torch.arange(value.shape[1], device=value.device).expand(value.shape)
        if name.endswith("key_padding_mask"):
            return torch.zeros_like(value)
        is_per_token = value.shape in ((call.rows, call.width), (call.rows, call.target_width))
        is_mask = name.endswith("attention_mask") or (name == "mask" and call.rows != call.width)
        return torch.ones_like(value) if is_mask and is_per_token else value

    names = chain(_forward_parameters(module), repeat(""))
    return call._replace(
        args=tuple(map(unpad, names, call.args)),
        kwargs={name: unpad(name, value) for name, value in call.kwargs.items()},
    )
