"""What a model is called with in a trace."""

import re
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter, signature
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import nn

from flopsight.core.errors import InputError
from flopsight.counting.media import NeedsOtherInputs, tower_gaps
from flopsight.counting.tracer import towers
from flopsight.pytorch.wrappers import pretrained

_TARGETS = ("targets", "target", "labels", "label", "y")
_PLAIN_ID = 7
_LOCAL = re.compile(r"window|attention_chunk|local_attention|index_topk")


class Call(NamedTuple):
    """Arguments, and their size: `rows` of `width` tokens, or else `elements` in the main input.

    An `entry` is run in place of the module, and is given it first. A call that leaves out a part
    on purpose tells its weights by `expected_idle`, and names it in `gaps`.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rows: int
    width: int | None = None
    target_width: int = 0
    elements: int = 0
    made_up: bool = False
    entry: Callable[..., Any] | None = None
    expected_idle: Callable[[str], bool] | None = None
    gaps: tuple[str, ...] = ()


def _parameters(module: nn.Module) -> Mapping[str, Parameter]:
    return signature((pretrained(module) or module).forward).parameters


def _settings(config: Any) -> Iterator[tuple[str, Any]]:
    for key, setting in vars(config).items():
        yield key, setting
        if key in ("text_config", "decoder"):
            yield from _settings(setting) if hasattr(setting, "to_dict") else ()


def windows(module: nn.Module) -> list[int]:
    """Widths of local attention that a config declares. A mask shows one only in a longer trace."""
    configs = {id(c): c for part in module.modules() if (c := vars(part).get("config"))}
    owners = [config for config in configs.values() if hasattr(config, "__dict__")]
    if pretrained(module):
        owners = owners[:1]
    else:
        owners += module.modules()
    settings = (setting for owner in owners for setting in _settings(owner))
    return [*{size for key, size in settings if type(size) is int and _LOCAL.search(key)}]


def made_up(module: nn.Module, width: int, target_width: int) -> Call:
    """One sequence of `width` tokens, or one image of the size that the config gives."""
    model, names = pretrained(module), _parameters(module)
    config = getattr(model, "config", None)
    settings = dict(_settings(config)) if config else {}
    if model and model.main_input_name == "pixel_values" and not is_video_model(model):
        size = settings.get("image_size") or 224
        sides = size if isinstance(size, list | tuple) else (size, size)
        pixels = torch.zeros(1, settings.get("num_channels") or 3, *sides)
        return Call((), {"pixel_values": pixels}, 1, elements=pixels.numel())
    takes_ids = "input_ids" in names or (model is None and _embeds(module))
    if not takes_ids or (model and towers.is_dual_encoder(model)):
        raise NeedsOtherInputs(
            f"{type(module).__name__} does not run on token ids alone. Give its sizes to "
            "`flopsight flops`, or the module and an example to "
            "flopsight.flops(module, inputs=...)."
        )
    special = [value for key, value in settings.items() if key.endswith(("_id", "_index"))]
    token = next(token for token in range(1, 99) if token not in special)
    if model is None:
        # The lowest ids and the highest are those that stand for padding and ends.
        tables = [part for part in module.modules() if isinstance(part, nn.Embedding)]
        token = min(_PLAIN_ID, tables[0].num_embeddings // 2) if tables else _PLAIN_ID
    ids = torch.full((1, width), token)
    if model is None:
        needed = [n for n in _TARGETS if n in names and names[n].default is Parameter.empty]
        return Call((ids,), dict.fromkeys(needed, ids), 1, width, made_up=True)
    kwargs: dict[str, Any] = {"input_ids": ids}
    if "use_cache" in names or ("kwargs" in names and "use_cache" in settings):
        kwargs["use_cache"] = False
    if "decoder_input_ids" not in names:
        return _without_towers(module, Call((), kwargs, 1, width, made_up=True))
    kwargs["decoder_input_ids"] = torch.full((1, target_width), token)
    return Call((), kwargs, 1, width, target_width, made_up=True)


def is_video_model(model: Any) -> bool:
    config = model.config
    return hasattr(config, "num_frames") or model.main_input_name == "pixel_values_videos"


def _without_towers(module: nn.Module, call: Call) -> Call:
    text_paths = towers.text_model_paths(module)
    if not text_paths:
        return call
    model: Any = pretrained(module)
    return call._replace(
        expected_idle=lambda path: not towers.is_within(path, text_paths),
        gaps=tower_gaps(vars(model.config)),
    )


def _embeds(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Embedding) for part in module.modules())


def with_targets(module: nn.Module, call: Call) -> Call:
    """nanoGPT and its kin apply the head to the last token alone unless they are given targets."""
    names = list(_parameters(module))
    ids = call.args[0] if call.args else call.kwargs.get(names[0]) if names else None
    if not (call.width and isinstance(ids, torch.Tensor)) or ids.is_floating_point():
        return call
    unfilled = [name for name in names[len(call.args) :] if name in _TARGETS[:2]]
    return call._replace(kwargs=dict.fromkeys(unfilled, ids) | call.kwargs)


def stretched(call: Call, width: int) -> Call:
    """One row of the call, drawn out to `width` tokens, so that a wider window shows."""

    def longer(name: str, part: Any) -> Any:
        if not isinstance(part, torch.Tensor) or part.shape[:2] != (call.rows, call.width):
            return part
        if name.endswith("position_ids"):
            return torch.arange(width)[None]
        return part[:1, :1].expand(1, width, *part.shape[2:])

    args = tuple(longer("", part) for part in call.args)
    kwargs = {name: longer(name, part) for name, part in call.kwargs.items()}
    before, after = (*call.args, *call.kwargs.values()), (*args, *kwargs.values())
    if call.target_width or all(map(is_, before, after)):
        raise InputError("the call cannot be stretched.")
    return call._replace(args=args, kwargs=kwargs, rows=1, width=width)


def unpadded(module: nn.Module, call: Call) -> Call:
    """Each row as one whole sequence, so that the mask shows the model's pattern and no batch's."""
    if call.width is None:
        return call

    def whole(name: str, part: Any) -> Any:
        if not (isinstance(part, torch.Tensor) and part.ndim == 2):
            return part
        if name.endswith("position_ids"):
            return torch.arange(part.shape[1], device=part.device).expand(part.shape)
        if name.endswith("key_padding_mask"):
            return torch.zeros_like(part)
        per_token = part.shape in ((call.rows, call.width), (call.rows, call.target_width))
        plain = name.endswith("attention_mask") or (name == "mask" and call.rows != call.width)
        return torch.ones_like(part) if plain and per_token else part

    names = [*_parameters(module), *[""] * len(call.args)]
    return call._replace(
        args=tuple(map(whole, names, call.args)),
        kwargs={name: whole(name, part) for name, part in call.kwargs.items()},
    )
