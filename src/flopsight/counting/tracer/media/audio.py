"""Inputs for transformers' speech and audio models."""

import math
from inspect import signature
from typing import Any, NamedTuple

import torch

from flopsight.core.errors import InputError
from flopsight.core.media import Media
from flopsight.counting.media import sizes_finding
from flopsight.counting.tracer.media.sample import (
    PASS_AN_EXAMPLE,
    MediaSample,
    ones,
    sample_call,
    text_ids,
)

AUDIO_INPUTS = ("input_values", "input_features")

# These are the feature extractors' defaults, which a model's config does not hold.
_SAMPLES_PER_S = 16_000
_FRAMES_PER_S = 100
_USUAL_SECONDS = 10.0


class AudioInput(NamedTuple):
    """The input of one pass. A model with a fixed window makes `windows` passes over a clip."""

    features: torch.Tensor
    seconds: float
    windows: int
    description: str


def audio_sample(model: Any, media: Media, name: str) -> MediaSample:
    media.allow_only(f"{name} takes audio", "audio_seconds")
    config = model.config
    sound = made_up_sound(config, model.main_input_name, media.audio_seconds, name)
    kwargs: dict[str, Any] = {model.main_input_name: sound.features}
    description = sound.description
    options = "--audio-seconds"
    text_len = None
    if "decoder_input_ids" in signature(type(model).forward).parameters:
        ids = text_ids(media, getattr(config, "max_target_positions", None), name)
        kwargs.update(decoder_input_ids=ids, use_cache=False)
        text_len = ids.shape[1]
        description += f", with {text_len:,} tokens of text"
        if sound.windows > 1:
            description += " for each"
        options += " and --target-len"
    else:
        media.refuse_text(name)
    return MediaSample(
        call=sample_call(**kwargs),
        repeats=sound.windows,
        media=Media(audio_seconds=sound.seconds, text_len=text_len),
        finding=sizes_finding(f"One sample is {description}.", f"Give {options} for other sizes."),
    )


def made_up_sound(config: Any, input_name: str, seconds: float | None, name: str) -> AudioInput:
    """A waveform or a spectrogram, laid out as the encoder that `config` describes takes it."""
    config = getattr(config, "encoder_config", None) or getattr(config, "encoder", config)
    bins = getattr(config, "num_mel_bins", None)
    if bins and hasattr(config, "max_source_positions"):
        # Whisper's convolutions make one position of two frames.
        frames = 2 * config.max_source_positions
        return _in_windows(ones(1, bins, frames), frames / _FRAMES_PER_S, seconds)
    if bins and config.model_type == "audio-spectrogram-transformer":
        frames = config.max_length
        return _in_windows(ones(1, frames, bins), frames / _FRAMES_PER_S, seconds)

    seconds = seconds or _USUAL_SECONDS
    if input_name == "input_values":
        rate = getattr(config, "sampling_rate", None) or _SAMPLES_PER_S
        channels = [config.audio_channels] if hasattr(config, "audio_channels") else []
        waveform = ones(1, *channels, round(seconds * rate))
        return AudioInput(waveform, seconds, 1, f"{seconds:g} s of audio at {rate:,} Hz")

    rate = _FRAMES_PER_S
    width = bins or getattr(config, "input_feat_per_channel", None)
    if config.model_type == "wav2vec2-bert":
        # Its feature extractor stacks the frames in pairs.
        rate //= 2
        width = config.feature_projection_input_dim
    if not width:
        raise InputError(
            f"the audio features of {name} cannot be made from a length. {PASS_AN_EXAMPLE}"
        )
    spectrogram = ones(1, round(seconds * rate), width)
    return AudioInput(spectrogram, seconds, 1, f"{seconds:g} s of audio at {rate} frames a second")


def _in_windows(features: torch.Tensor, window_s: float, seconds: float | None) -> AudioInput:
    seconds = seconds or window_s
    windows = max(math.ceil(round(seconds / window_s, 9)), 1)
    cut = f"{windows:,} windows" if windows > 1 else "one window"
    description = f"{seconds:g} s of audio, padded to {cut} of {window_s:g} s"
    return AudioInput(features, seconds, windows, description)
