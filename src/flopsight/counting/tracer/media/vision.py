"""Inputs for transformers' image and video models, dual encoders and captioners."""

from dataclasses import replace
from inspect import signature
from typing import Any

from flopsight.core.media import Media
from flopsight.counting.media import pixels, sizes_finding
from flopsight.counting.tracer.inputs import is_video_model
from flopsight.counting.tracer.media.sample import MediaSample, as_pair, ones, sample_call, text_ids
from flopsight.counting.tracer.towers import is_dual_encoder

_USUAL_SIDE = 224
_USUAL_FRAMES = 16


def vision_sample(model: Any, media: Media, name: str) -> MediaSample:
    config = model.config
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    native_size = getattr(vision, "image_size", None) or getattr(vision, "crop_size", None)
    size = media.image_size or as_pair(native_size or _USUAL_SIDE)
    channels = getattr(vision, "num_channels", None) or 3
    arguments = signature(type(model).forward).parameters
    pixel_key = "pixel_values" if "pixel_values" in arguments else "pixel_values_videos"

    if is_video_model(model):
        media.allow_only(f"{name} takes one video for each of --batch", "image_size", "frames")
        clip = getattr(vision, "num_frames", None) or getattr(vision, "frames_per_clip", None)
        frames = media.frames or clip or _USUAL_FRAMES
        kwargs: dict[str, Any] = {pixel_key: ones(1, frames, channels, *size)}
        counted = Media(image_size=size, frames=frames)
        description = f"One sample is {frames:,} frames of {pixels(size)}"
        options = "--image-size and --frames"
    else:
        usable = ("image_size", "images") if is_dual_encoder(model) else ("image_size",)
        media.allow_only(f"{name} takes still images, one for each of --batch", *usable)
        images = media.images or 1
        kwargs = {pixel_key: ones(images, channels, *size)}
        counted = Media(image_size=size, images=images)
        description = f"One sample is {images:,} image{'s' if images > 1 else ''} of {pixels(size)}"
        options = "--image-size"

    if native_size and size != as_pair(native_size) and "interpolate_pos_encoding" in arguments:
        kwargs["interpolate_pos_encoding"] = True
    text_key = next((key for key in ("decoder_input_ids", "input_ids") if key in arguments), None)
    if text_key:
        kwargs[text_key] = text_ids(media, _text_limit(config), name)
        counted = replace(counted, text_len=kwargs[text_key].shape[1])
        description += f" and a text of {counted.text_len:,} tokens"
        options += " and --seq-len"
    else:
        media.refuse_text(name)
    return MediaSample(
        call=sample_call(**kwargs),
        media=counted,
        finding=sizes_finding(f"{description}.", f"Give {options} for other sizes."),
    )


def _text_limit(config: Any) -> int | None:
    text = getattr(config, "text_config", None) or getattr(config, "decoder", config)
    return getattr(text, "max_position_embeddings", None) or getattr(text, "n_positions", None)
