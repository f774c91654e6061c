"""Inputs for the vision or audio tower of a language model, which is traced without the text model.

transformers gives these models a `get_image_features` that runs the tower and its projector. The
names of its arguments tell how the model lays an image out.
"""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from inspect import Parameter, signature
from typing import Any, NamedTuple

import torch
from torch import nn

from flopsight.core.errors import InputError
from flopsight.core.media import Media
from flopsight.counting.media import AUDIO_GAP, VISION_GAP, pixels, sizes_finding, tower_gaps
from flopsight.counting.tracer import towers
from flopsight.counting.tracer.media.audio import made_up_sound
from flopsight.counting.tracer.media.sample import (
    PASS_AN_EXAMPLE,
    MediaSample,
    as_pair,
    ones,
    sample_call,
)
from flopsight.counting.tracer.values import tensors_under
from flopsight.pytorch.wrappers import find_transformers_model


class _ImageInput(NamedTuple):
    """The arguments for one image, and its size once the processor has resized it."""

    kwargs: dict[str, Any]
    size: tuple[int, int]


class TowerRun:
    """Runs a tower in place of a model's `forward`, and keeps the number of tokens that it made."""

    def __init__(self, method: str) -> None:
        self._method = method
        self.tokens = 0

    def __call__(self, module: nn.Module, **kwargs: Any) -> list[torch.Tensor]:
        model: Any = find_transformers_model(module)
        owner = model if hasattr(model, self._method) else model.base_model
        output = getattr(owner, self._method)(**kwargs)
        extra = None
        if isinstance(output, Mapping):
            # Qwen3-VL also feeds features from inside the tower to the first text layers.
            output, extra = output["pooler_output"], output.get("deepstack_features")
        features = tensors_under(output)
        self.tokens = sum(math.prod(part.shape[:-1]) for part in features)
        return features + tensors_under(extra)


def tower_sample(module: nn.Module, media: Media, name: str) -> MediaSample:
    """One image, one slice of a video or one window of sound, with how often it is repeated."""
    model: Any = find_transformers_model(module)
    text_paths = towers.text_model_paths(module)
    _check_gradients(module, text_paths, name)
    if media.audio_seconds and getattr(model.config, "audio_config", None) is not None:
        media.allow_only("a count takes either audio or images", "audio_seconds")
        sample = _sound_sample(model, media, name)
    elif getattr(model.config, "vision_config", None) is None:
        raise InputError(f"{name} has no vision tower. Of the sizes, give only --audio-seconds.")
    else:
        media.allow_only(f"{name} takes images and text", "image_size", "images", "frames")
        make_sample = _video_sample if media.frames else _images_sample
        sample = make_sample(model, media, name)

    def leaves_out(path: str) -> bool:
        in_other_tower = ("audio" in path) != (sample.tower_gap == AUDIO_GAP)
        has_both = len(tower_gaps(vars(model.config))) > 1
        return towers.is_within(path, text_paths) or (has_both and in_other_tower)

    return replace(sample, call=sample.call._replace(leaves_out=leaves_out))


def _check_gradients(module: nn.Module, text_paths: tuple[str, ...], name: str) -> None:
    """Refuse gradients that only the tower needs, which the text model's own count would miss."""
    model: Any = find_transformers_model(module)
    if not module.training or model.get_input_embeddings().weight.requires_grad:
        return
    for path, weight in module.named_parameters():
        if weight.requires_grad and not towers.is_within(path, text_paths):
            raise InputError(
                f"{name} trains a tower or a projector, but not its embedding, so the whole model "
                f"must be traced in one pass. {PASS_AN_EXAMPLE}"
            )


def _arguments(model: Any, method: str, name: str) -> Mapping[str, Parameter]:
    """A method's parameters, from the base model first: the one with a head may take `*args`."""
    for owner in (model.base_model, model):
        if hasattr(owner, method):
            return signature(getattr(owner, method)).parameters
    raise InputError(f"the tower of {name} cannot be run by itself. {PASS_AN_EXAMPLE}")


def _sample(
    method: str, kwargs: dict[str, Any], media: Media, repeats: int, content: str
) -> MediaSample:
    action = "Check that your processor makes as many tokens: it may resize, tile or pad."
    return MediaSample(
        call=sample_call(**kwargs)._replace(entry=TowerRun(method)),
        media=media,
        repeats=repeats,
        tower_gap=AUDIO_GAP if media.audio_seconds else VISION_GAP,
        finding=sizes_finding(f"Each sequence holds {content}", action),
    )


def _sound_sample(model: Any, media: Media, name: str) -> MediaSample:
    arguments = _arguments(model, "get_audio_features", name)
    config = model.config.audio_config
    if not hasattr(config, "max_source_positions"):
        raise InputError(f"the audio tower of {name} is not like Whisper's. {PASS_AN_EXAMPLE}")
    sound = made_up_sound(config, "input_features", media.audio_seconds, name)
    kwargs = {"input_features": sound.features}
    if not arguments.keys().isdisjoint(("input_features_mask", "feature_attention_mask")):
        raise InputError(f"the audio tower of {name} needs a mask. {PASS_AN_EXAMPLE}")
    counted = Media(audio_seconds=sound.seconds)
    return _sample("get_audio_features", kwargs, counted, sound.windows, sound.description)


def _images_sample(model: Any, media: Media, name: str) -> MediaSample:
    image = _one_image(model, media, name)
    images = media.images or 1
    content = f"{images:,} image{'s' if images > 1 else ''} of {pixels(image.size)}"
    counted = Media(image_size=image.size, images=images)
    return _sample("get_image_features", image.kwargs, counted, images, content)


def _video_sample(model: Any, media: Media, name: str) -> MediaSample:
    media.allow_only("a count takes either a video or images", "image_size", "frames")
    assert media.frames
    vision = model.config.vision_config
    if "pixel_values_videos" not in signature(type(model).forward).parameters:
        raise InputError(f"{name} takes no video. Give its frames as --images {media.frames}.")
    if "image_grid_thw" in _arguments(model, "get_image_features", name):
        if not hasattr(vision, "temporal_patch_size"):
            raise InputError(f"how {name} groups frames is not known. {PASS_AN_EXAMPLE}")
        # Attention stays within a slice of `temporal_patch_size` frames, so each costs one image.
        image = _patch_grid(model, media, name)
        method = "get_image_features"
        repeats = math.ceil(media.frames / vision.temporal_patch_size)
    else:
        method = "get_video_features"
        _check_arguments(model, method, {"pixel_values_videos"}, name)
        size = _native_size(vision, media, name)
        video = ones(1, media.frames, _channels(vision), *size)
        image = _ImageInput(kwargs={"pixel_values_videos": video}, size=size)
        repeats = 1
    content = f"{media.frames:,} frames of {pixels(image.size)}"
    counted = Media(image_size=image.size, frames=media.frames)
    return _sample(method, image.kwargs, counted, repeats, content)


def _one_image(model: Any, media: Media, name: str) -> _ImageInput:
    arguments = _arguments(model, "get_image_features", name)
    layout: Callable[[Any, Media, str], _ImageInput] = _fixed_size
    if "image_grid_thw" in arguments:
        layout = _patch_grid
    elif "image_position_ids" in arguments:
        layout = _positioned_patches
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
            raise InputError(f"the tower of {name} needs {key}. {PASS_AN_EXAMPLE}")


def _channels(vision: Any) -> int:
    return getattr(vision, "num_channels", None) or getattr(vision, "in_channels", None) or 3


def _native_size(vision: Any, media: Media, name: str) -> tuple[int, int]:
    if not getattr(vision, "image_size", None):
        raise InputError(f"the config of {name} has no image size. {PASS_AN_EXAMPLE}")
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


def _round_size(
    size: tuple[int, int], step: int, rounding: Callable[[float], int] = round
) -> tuple[int, int]:
    """The size in whole merged patches, whose side is `step`."""
    height, width = (max(rounding(side / step), 1) * step for side in size)
    return height, width


def _fixed_size(model: Any, media: Media, name: str) -> _ImageInput:
    """LLaVA, Gemma 3, Llama 4 and InternVL."""
    vision = model.config.vision_config
    size = _native_size(vision, media, name)
    return _ImageInput(kwargs={"pixel_values": ones(1, _channels(vision), *size)}, size=size)


def _fixed_size_in_a_list(model: Any, media: Media, name: str) -> _ImageInput:
    """Idefics and SmolVLM, which have an axis for the images of a sequence."""
    image = _fixed_size(model, media, name)
    return image._replace(kwargs={"pixel_values": image.kwargs["pixel_values"][None]})


def _any_size(model: Any, media: Media, name: str) -> _ImageInput:
    """Pixtral, as in Mistral 3. Its processor shrinks an image to fit, and then rounds up."""
    vision = model.config.vision_config
    height, width = _given_size(media, name)
    excess = max(height / vision.image_size, width / vision.image_size, 1)
    fitted = math.floor(height / excess), math.floor(width / excess)
    step = vision.patch_size * getattr(model.config, "spatial_merge_size", 1)
    size = _round_size(fitted, step, math.ceil)
    values = ones(1, _channels(vision), *size)
    return _ImageInput({"pixel_values": values, "image_sizes": torch.tensor([size])}, size)


def _tiles(model: Any, media: Media, name: str) -> _ImageInput:
    """LLaVA-NeXT and OneVision: the whole image made small, and the tiles that fit it best."""
    config = model.config
    size = _given_size(media, name)
    side = config.vision_config.image_size
    count_tiles = sys.modules[type(model.base_model).__module__].image_size_to_num_patches
    tiles = count_tiles(list(size), config.image_grid_pinpoints, side)
    values = ones(1, tiles, _channels(config.vision_config), side, side)
    return _ImageInput({"pixel_values": values, "image_sizes": torch.tensor([size])}, size)


def _patch_grid(model: Any, media: Media, name: str) -> _ImageInput:
    """Qwen-VL and GLM-V: a row for each patch, beside the grid's frames, height and width."""
    vision = model.config.vision_config
    patch = as_pair(vision.patch_size)[0]
    size = _round_size(_given_size(media, name), patch * getattr(vision, "spatial_merge_size", 2))
    rows, columns = size[0] // patch, size[1] // patch
    patch_values = _channels(vision) * getattr(vision, "temporal_patch_size", 1) * patch**2
    grid = torch.tensor([[1, rows, columns]])
    values = ones(rows * columns, patch_values)
    return _ImageInput(kwargs={"pixel_values": values, "image_grid_thw": grid}, size=size)


def _positioned_patches(model: Any, media: Media, name: str) -> _ImageInput:
    """Gemma 4: a row for each patch, beside the patch's x and y."""
    vision = model.config.vision_config
    patch = vision.patch_size
    size = _round_size(_given_size(media, name), patch * vision.pooling_kernel_size)
    places = torch.cartesian_prod(torch.arange(size[0] // patch), torch.arange(size[1] // patch))
    values = ones(1, len(places), _channels(vision) * patch**2)
    kwargs = {"pixel_values": values, "image_position_ids": places.flip(-1)[None]}
    return _ImageInput(kwargs=kwargs, size=size)
