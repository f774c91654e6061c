"""Inputs for the vision or audio tower of a language model, which is traced without the text model.

transformers gives these models a `get_image_features` that runs the tower and its projector. The
names of its arguments tell how the model lays an image out.
"""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from inspect import Parameter, signature
from typing import Any

import torch
from torch import nn

from flopsight.core.errors import InputError
from flopsight.core.media import Media
from flopsight.counting.media import AUDIO_GAP, VISION_GAP, pixels, sizes_finding, tower_gaps
from flopsight.counting.tracer import towers
from flopsight.counting.tracer.media.audio import made_up_sound
from flopsight.counting.tracer.media.sample import Sample, as_pair, call_with, filled
from flopsight.counting.tracer.values import tensors_under
from flopsight.pytorch.wrappers import pretrained

_PASS_AN_EXAMPLE = "Pass the module and an example to flopsight.flops(module, inputs=...)."


@dataclass(frozen=True, kw_only=True)
class _Image:
    """The arguments for one image, and its size once the processor has resized it."""

    kwargs: dict[str, Any]
    size: tuple[int, int]


class TowerRun:
    """Runs a tower in place of a model's `forward`, and keeps the number of tokens that it made."""

    def __init__(self, method: str) -> None:
        self._method = method
        self.tokens = 0

    def __call__(self, module: nn.Module, **kwargs: Any) -> list[torch.Tensor]:
        output = _method(pretrained(module), self._method)(**kwargs)
        extra = None
        if isinstance(output, Mapping):
            # Qwen3-VL also feeds features from inside the tower to the first text layers.
            output, extra = output["pooler_output"], output.get("deepstack_features")
        features = tensors_under(output)
        self.tokens = sum(math.prod(part.shape[:-1]) for part in features)
        return features + tensors_under(extra)


def tower_sample(module: nn.Module, media: Media, name: str) -> Sample:
    """One image, one slice of a video or one window of sound, with how often it is repeated."""
    model: Any = pretrained(module)
    text_paths = towers.text_model_paths(module)
    _check_gradients(module, text_paths, name)
    if media.audio_seconds and getattr(model.config, "audio_config", None) is not None:
        media.allow_only("a count takes either sound or images", "audio_seconds")
        sample = _sound(model, media, name)
    elif getattr(model.config, "vision_config", None) is None:
        raise InputError(f"{name} has no vision tower. Of the sizes, give only --audio-seconds.")
    else:
        media.allow_only(f"{name} takes images and text", "image_size", "images", "frames")
        sample = _video(model, media, name) if media.frames else _images(model, media, name)

    def expected_idle(path: str) -> bool:
        in_other_tower = ("audio" in path) != (sample.tower_gap == AUDIO_GAP)
        has_both = len(tower_gaps(vars(model.config))) > 1
        return towers.is_within(path, text_paths) or (has_both and in_other_tower)

    return replace(sample, call=sample.call._replace(expected_idle=expected_idle))


def _check_gradients(module: nn.Module, text_paths: tuple[str, ...], name: str) -> None:
    """The text model is counted apart, and would not see a gradient that only the tower needs."""
    model: Any = pretrained(module)
    if not module.training or model.get_input_embeddings().weight.requires_grad:
        return
    for path, weight in module.named_parameters():
        if weight.requires_grad and not towers.is_within(path, text_paths):
            raise InputError(
                f"{name} trains a tower or a projector, and not its embedding, so the whole of it "
                f"must be traced at once. {_PASS_AN_EXAMPLE}"
            )


def _method(model: Any, method: str) -> Any:
    return getattr(model, method, None) or getattr(model.base_model, method, None)


def _arguments(model: Any, method: str, name: str) -> Mapping[str, Parameter]:
    """The model with a head may only pass `*args` on to the one without."""
    for owner in (model.base_model, model):
        if hasattr(owner, method):
            return signature(getattr(owner, method)).parameters
    raise InputError(f"the tower of {name} cannot be run by itself. {_PASS_AN_EXAMPLE}")


def _sample(method: str, kwargs: dict[str, Any], media: Media, repeats: int, what: str) -> Sample:
    action = "Check that your processor makes as many tokens: it may resize, tile or pad."
    return Sample(
        call=call_with(**kwargs)._replace(entry=TowerRun(method)),
        media=media,
        repeats=repeats,
        tower_gap=AUDIO_GAP if media.audio_seconds else VISION_GAP,
        finding=sizes_finding(f"Each sequence holds {what}", action),
    )


def _sound(model: Any, media: Media, name: str) -> Sample:
    arguments = _arguments(model, "get_audio_features", name)
    config = model.config.audio_config
    if not hasattr(config, "max_source_positions"):
        raise InputError(f"the audio tower of {name} is not like Whisper's. {_PASS_AN_EXAMPLE}")
    sound = made_up_sound(config, "input_features", media.audio_seconds, name)
    kwargs = {"input_features": sound.features}
    if not arguments.keys().isdisjoint(("input_features_mask", "feature_attention_mask")):
        raise InputError(f"the audio tower of {name} needs a mask. {_PASS_AN_EXAMPLE}")
    counted = Media(audio_seconds=sound.seconds)
    return _sample("get_audio_features", kwargs, counted, sound.windows, sound.description)


def _images(model: Any, media: Media, name: str) -> Sample:
    image, images = _image(model, media, name), media.images or 1
    what = f"{images:,} image{'s' if images > 1 else ''} of {pixels(image.size)}"
    counted = Media(image_size=image.size, images=images)
    return _sample("get_image_features", image.kwargs, counted, images, what)


def _video(model: Any, media: Media, name: str) -> Sample:
    media.allow_only("a count takes either a video or images", "image_size", "frames")
    assert media.frames
    vision = model.config.vision_config
    if "pixel_values_videos" not in signature(type(model).forward).parameters:
        raise InputError(f"{name} takes no video. Give its frames as --images {media.frames}.")
    if "image_grid_thw" in _arguments(model, "get_image_features", name):
        if not hasattr(vision, "temporal_patch_size"):
            raise InputError(f"how {name} groups frames is not known. {_PASS_AN_EXAMPLE}")
        # Attention stays within a slice of `temporal_patch_size` frames, so each costs one image.
        image = _patch_grid(model, media, name)
        method, repeats = "get_image_features", math.ceil(media.frames / vision.temporal_patch_size)
    else:
        _check_arguments(model, "get_video_features", {"pixel_values_videos"}, name)
        size = _own_size(vision, media, name)
        video = filled(1, media.frames, _channels(vision), *size)
        image = _Image(kwargs={"pixel_values_videos": video}, size=size)
        method, repeats = "get_video_features", 1
    what = f"{media.frames:,} frames of {pixels(image.size)}"
    counted = Media(image_size=image.size, frames=media.frames)
    return _sample(method, image.kwargs, counted, repeats, what)


def _image(model: Any, media: Media, name: str) -> _Image:
    arguments = _arguments(model, "get_image_features", name)
    layout: Callable[[Any, Media, str], _Image] = _fixed_size
    if "image_grid_thw" in arguments:
        layout = _patch_grid
    elif "image_position_ids" in arguments:
        layout = _placed_patches
    elif hasattr(model.config, "image_grid_pinpoints"):
        layout = _tiles
    elif model.config.vision_config.model_type == "pixtral":
        layout = _any_size
    elif "pixel_attention_mask" in arguments:
        layout = _fixed_size_in_a_list
    image = layout(model, media, name)
    _check_arguments(model, "get_image_features", set(image.kwargs), name)
    return image


def _check_arguments(model: Any, method: str, given: set[str], name: str) -> None:
    for key, argument in _arguments(model, method, name).items():
        by_name = argument.kind is Parameter.POSITIONAL_OR_KEYWORD
        # A decorator fills these in from the config.
        supplied = key in given or key.startswith("vision_feature")
        if by_name and argument.default is Parameter.empty and not supplied:
            raise InputError(f"the tower of {name} needs {key}. {_PASS_AN_EXAMPLE}")


def _channels(vision: Any) -> int:
    return getattr(vision, "num_channels", None) or getattr(vision, "in_channels", None) or 3


def _own_size(vision: Any, media: Media, name: str) -> tuple[int, int]:
    if not getattr(vision, "image_size", None):
        raise InputError(f"the config of {name} has no image size. {_PASS_AN_EXAMPLE}")
    size = as_pair(vision.image_size)
    if media.image_size not in (None, size):
        raise InputError(
            f"the tower of {name} takes only {pixels(size)}, to which its processor resizes or "
            "tiles an image. Leave out --image-size, and give the images or tiles as --images."
        )
    return size


def _given_size(media: Media, name: str) -> tuple[int, int]:
    if media.image_size is None:
        raise InputError(f"{name} takes images of any size. Give --image-size.")
    return media.image_size


def _rounded(media: Media, step: int, name: str, up: bool = False) -> tuple[int, int]:
    """The size in whole merged patches."""
    height, width = (
        max(math.ceil(side / step) if up else round(side / step), 1) * step
        for side in _given_size(media, name)
    )
    return height, width


def _fixed_size(model: Any, media: Media, name: str) -> _Image:
    """LLaVA, Gemma 3, Llama 4 and InternVL."""
    vision = model.config.vision_config
    size = _own_size(vision, media, name)
    return _Image(kwargs={"pixel_values": filled(1, _channels(vision), *size)}, size=size)


def _fixed_size_in_a_list(model: Any, media: Media, name: str) -> _Image:
    """Idefics and SmolVLM, which have an axis for the images of a sequence."""
    image = _fixed_size(model, media, name)
    return replace(image, kwargs={"pixel_values": image.kwargs["pixel_values"][None]})


def _any_size(model: Any, media: Media, name: str) -> _Image:
    """Pixtral, as in Mistral 3. Its processor shrinks an image to fit, and then rounds up."""
    vision = model.config.vision_config
    height, width = _given_size(media, name)
    excess = max(height / vision.image_size, width / vision.image_size, 1)
    fitted = Media(image_size=(math.floor(height / excess), math.floor(width / excess)))
    step = vision.patch_size * getattr(model.config, "spatial_merge_size", 1)
    size = _rounded(fitted, step, name, up=True)
    values = filled(1, _channels(vision), *size)
    return _Image(kwargs={"pixel_values": values, "image_sizes": torch.tensor([size])}, size=size)


def _tiles(model: Any, media: Media, name: str) -> _Image:
    """LLaVA-NeXT and OneVision: the whole image made small, and the tiles that fit it best."""
    config, size = model.config, _given_size(media, name)
    side = config.vision_config.image_size
    count_tiles = sys.modules[type(model.base_model).__module__].image_size_to_num_patches
    tiles = count_tiles(list(size), config.image_grid_pinpoints, side)
    values = filled(1, tiles, _channels(config.vision_config), side, side)
    return _Image(kwargs={"pixel_values": values, "image_sizes": torch.tensor([size])}, size=size)


def _patch_grid(model: Any, media: Media, name: str) -> _Image:
    """Qwen-VL and GLM-V: a row for each patch, beside the grid's frames, height and width."""
    vision = model.config.vision_config
    patch = as_pair(vision.patch_size)[0]
    size = _rounded(media, patch * getattr(vision, "spatial_merge_size", 2), name)
    rows, columns = size[0] // patch, size[1] // patch
    numbers = _channels(vision) * getattr(vision, "temporal_patch_size", 1) * patch**2
    grid = torch.tensor([[1, rows, columns]])
    values = filled(rows * columns, numbers)
    return _Image(kwargs={"pixel_values": values, "image_grid_thw": grid}, size=size)


def _placed_patches(model: Any, media: Media, name: str) -> _Image:
    """Gemma 4: a row for each patch, beside the patch's x and y."""
    vision = model.config.vision_config
    patch = vision.patch_size
    size = _rounded(media, patch * vision.pooling_kernel_size, name)
    places = torch.cartesian_prod(torch.arange(size[0] // patch), torch.arange(size[1] // patch))
    values = filled(1, len(places), _channels(vision) * patch**2)
    kwargs = {"pixel_values": values, "image_position_ids": places.flip(-1)[None]}
    return _Image(kwargs=kwargs, size=size)
