"""diffusers' denoisers: building one from its config, and its inputs from a size in pixels.

A denoiser's config says nothing of the VAE or the text encoder. What is assumed of them here is
what the model's own pipeline in diffusers uses by default.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import nn

from flopsight.core.errors import InputError
from flopsight.core.media import Media
from flopsight.counting.media import pixels, sizes_finding
from flopsight.counting.tracer import build
from flopsight.counting.tracer.media.sample import MediaSample, as_pair, ones, sample_call

_FRAMES_PER_LATENT = 4
_CLIP_IMAGE_TOKENS = 257
_SDXL_SIZE_NUMBERS = 6


class _LatentSize(NamedTuple):
    frames: int
    height: int
    width: int
    text_len: int


@dataclass(frozen=True, kw_only=True)
class _DenoiserSpec:
    """How to make the inputs of one class of denoiser, and its pipeline's default sizes."""

    inputs: Callable[[Any, _LatentSize], dict[str, Any]]
    text_len: int | None = None  # None if it takes no text
    frames: int | None = None  # None if it makes no video
    image_size: tuple[int, int] | None = None  # Taken where the config has no `sample_size`
    vae_factor: int = 8
    packing: int = 1  # The side of the patches that the pipeline makes before the model sees them


def _latent_image(config: Any, latent: _LatentSize) -> torch.Tensor:
    return ones(1, config.in_channels, latent.height, latent.width)


def _packed_inputs(config: Any, latent: _LatentSize) -> dict[str, Any]:
    return {
        "hidden_states": ones(1, latent.height * latent.width // 4, config.in_channels),
        "encoder_hidden_states": ones(1, latent.text_len, config.joint_attention_dim),
    }


def _flux2(config: Any, latent: _LatentSize) -> dict[str, Any]:
    axes = len(config.axes_dims_rope)
    return {
        **_packed_inputs(config, latent),
        "img_ids": ones(latent.height * latent.width // 4, axes),
        "txt_ids": ones(latent.text_len, axes),
        "guidance": ones(1) if config.get("guidance_embeds", True) else None,
    }


def _flux(config: Any, latent: _LatentSize) -> dict[str, Any]:
    return {**_flux2(config, latent), "pooled_projections": ones(1, config.pooled_projection_dim)}


def _qwen_image(config: Any, latent: _LatentSize) -> dict[str, Any]:
    return {
        **_packed_inputs(config, latent),
        "img_shapes": [[(1, latent.height // 2, latent.width // 2)]],
    }


def _sd3(config: Any, latent: _LatentSize) -> dict[str, Any]:
    return {
        "hidden_states": _latent_image(config, latent),
        "encoder_hidden_states": ones(1, latent.text_len, config.joint_attention_dim),
        "pooled_projections": ones(1, config.pooled_projection_dim),
    }


def _dit(config: Any, latent: _LatentSize) -> dict[str, Any]:
    if latent.height != latent.width:
        raise InputError("DiT makes square images. Give one number as --image-size.")
    return {
        "hidden_states": _latent_image(config, latent),
        "class_labels": ones(1, dtype=torch.long),
    }


def _pixart(config: Any, latent: _LatentSize) -> dict[str, Any]:
    text_width = config.caption_channels or config.cross_attention_dim
    return {
        "hidden_states": _latent_image(config, latent),
        "encoder_hidden_states": ones(1, latent.text_len, text_width),
        "added_cond_kwargs": {"resolution": ones(1, 2), "aspect_ratio": ones(1, 1)},
    }


def _wan(config: Any, latent: _LatentSize) -> dict[str, Any]:
    inputs = {
        "hidden_states": ones(1, config.in_channels, latent.frames, latent.height, latent.width),
        "encoder_hidden_states": ones(1, latent.text_len, config.text_dim),
    }
    if config.image_dim:
        # A model that is given the first and the last frame has positions for both images.
        images = 2 if config.get("pos_embed_seq_len") else 1
        inputs["encoder_hidden_states_image"] = ones(images, _CLIP_IMAGE_TOKENS, config.image_dim)
    return inputs


def _unet(config: Any, latent: _LatentSize) -> dict[str, Any]:
    inputs = {"sample": _latent_image(config, latent)}
    if config.num_class_embeds or config.class_embed_type == "timestep":
        inputs["class_labels"] = ones(1, dtype=torch.long)
    return inputs


def _conditional_unet(config: Any, latent: _LatentSize) -> dict[str, Any]:
    text_width = config.encoder_hid_dim or as_pair(config.cross_attention_dim)[0]
    inputs = _unet(config, latent)
    inputs["encoder_hidden_states"] = ones(1, latent.text_len, text_width)
    if config.time_cond_proj_dim:
        inputs["timestep_cond"] = ones(1, config.time_cond_proj_dim)
    if config.addition_embed_type == "text_time":
        # SDXL joins the pooled text to embeddings of the image's size and crop. Only the width of
        # the whole matters.
        sizes_width = _SDXL_SIZE_NUMBERS * config.addition_time_embed_dim
        inputs["added_cond_kwargs"] = {
            "text_embeds": ones(1, config.projection_class_embeddings_input_dim - sizes_width),
            "time_ids": ones(1, _SDXL_SIZE_NUMBERS),
        }
    return inputs


_FLUX = _DenoiserSpec(inputs=_flux, text_len=512, image_size=(1024, 1024), packing=2)
_DENOISERS = {
    "FluxTransformer2DModel": _FLUX,
    "Flux2Transformer2DModel": replace(_FLUX, inputs=_flux2),
    "QwenImageTransformer2DModel": replace(_FLUX, inputs=_qwen_image),
    # CLIP's 77 tokens and T5's 256.
    "SD3Transformer2DModel": _DenoiserSpec(inputs=_sd3, text_len=333),
    "DiTTransformer2DModel": _DenoiserSpec(inputs=_dit),
    "PixArtTransformer2DModel": _DenoiserSpec(inputs=_pixart, text_len=120),
    "WanTransformer3DModel": _DenoiserSpec(
        inputs=_wan, text_len=512, frames=81, image_size=(480, 832)
    ),
    "UNet2DConditionModel": _DenoiserSpec(inputs=_conditional_unet, text_len=77),
    "UNet2DModel": _DenoiserSpec(inputs=_unet, vae_factor=1),
}
# Older configs name one class, Transformer2DModel, and tell the two apart by `norm_type`.
_BY_NORM_TYPE = {
    "ada_norm_zero": "DiTTransformer2DModel",
    "ada_norm_single": "PixArtTransformer2DModel",
}


def denoiser_class(module: nn.Module) -> str | None:
    """The name of the known denoiser that a module is, or is a subclass of."""
    kinds = (kind for kind in type(module).__mro__ if kind.__module__.startswith("diffusers."))
    return next((kind.__name__ for kind in kinds if kind.__name__ in _DENOISERS), None)


def build_denoiser(data: Mapping[str, Any], name: str) -> nn.Module:
    """Build a denoiser on the meta device. Only a known class is built, whatever is named."""
    class_name = str(data["_class_name"])
    if class_name == "Transformer2DModel":
        class_name = _BY_NORM_TYPE.get(str(data.get("norm_type")), class_name)
    if class_name not in _DENOISERS:
        raise InputError(
            f"{name}: the inputs of {class_name[:60]!r} cannot be made from a size, as those of "
            f"{', '.join(_DENOISERS)} can. Give a pipeline's folder or its denoiser's config, or "
            "pass the module and an example to flopsight.flops(module, inputs=...)."
        )
    try:
        import diffusers
    except ImportError:
        raise InputError(
            f"{name} is a diffusers model. Install the `diffusers` extra: "
            "pip install 'flopsight[diffusers]'."
        ) from None

    kind = getattr(diffusers, class_name)
    accepted = signature(kind.__init__).parameters
    config = build.safe_config(data, name)
    settings = {key: value for key, value in config.items() if key in accepted}
    with torch.device("meta"):
        module: nn.Module = kind(**settings)
    return module


def denoiser_sample(module: Any, media: Media, name: str) -> MediaSample:
    denoiser = _DENOISERS[str(denoiser_class(module))]
    config = module.config
    usable = "image_size", "vae_factor"
    if denoiser.frames:
        media.allow_only(f"{name} makes one video for each of --batch", *usable, "frames")
    else:
        media.allow_only(f"{name} makes one still image for each of --batch", *usable)
    if denoiser.text_len is None:
        media.refuse_text(name)

    factor = media.vae_factor or _vae_factor(denoiser, config)
    size = media.image_size or _usual_size(denoiser, config, factor, name)
    step = factor * max(denoiser.packing, as_pair(config.get("patch_size") or 1)[0])
    if size[0] % step or size[1] % step:
        raise InputError(f"--image-size must be a multiple of {step} for {name}, on both sides.")
    frames = media.frames or denoiser.frames
    text_len = media.text_len or denoiser.text_len
    # The VAE keeps the first frame by itself.
    later_latents, left_over = divmod((frames or 1) - 1, _FRAMES_PER_LATENT)
    if left_over:
        raise InputError(f"--frames must be 1 more than a multiple of 4 for {name}, such as 81.")

    latent = _LatentSize(1 + later_latents, size[0] // factor, size[1] // factor, text_len or 0)
    counted = Media(image_size=size, frames=frames, vae_factor=factor, text_len=text_len)
    options = ["--image-size", "--vae-factor"]
    description = f"One sample is one pass of the denoiser over {pixels(size)}"
    if frames:
        description += f" and {frames:,} frames ({latent.frames:,} in the latent)"
        options.append("--frames")
    description += f", with a VAE factor of {factor}"
    if text_len:
        description += f" and {text_len:,} tokens of text"
        options.append("--seq-len")
    return MediaSample(
        call=sample_call(**denoiser.inputs(config, latent), timestep=ones(1)),
        media=counted,
        finding=sizes_finding(
            f"{description}. The VAE and any text encoder are not counted.",
            f"Sizes that were not given are assumed. Set them with {', '.join(options)}.",
        ),
    )


def _vae_factor(denoiser: _DenoiserSpec, config: Any) -> int:
    if denoiser.inputs is _wan and config.out_channels == 48:
        return 16  # Wan 2.2's VAE, which its 5B model uses.
    if denoiser.inputs is _conditional_unet and config.in_channels == 3:
        return 1  # It works on the pixels, as DeepFloyd IF does.
    return denoiser.vae_factor


def _usual_size(denoiser: _DenoiserSpec, config: Any, factor: int, name: str) -> tuple[int, int]:
    if config.get("sample_size"):
        height, width = as_pair(config.sample_size)
        return height * factor, width * factor
    if denoiser.image_size is None:
        raise InputError(f"the config of {name} has no sample_size. Give --image-size.")
    return denoiser.image_size
