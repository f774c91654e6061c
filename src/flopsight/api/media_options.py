"""The image, video and audio options of `flops`, parsed into `Media`."""

import re
from collections.abc import Sequence

from flopsight.api.workload_options import WorkloadOptions
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.media import Media
from flopsight.core.quantities import Quantity, optional

ImageSize = Quantity | Sequence[Quantity]

_MAX_SIDE = 16_384
_MAX_FRAMES = 100_000
_MAX_AUDIO_SECONDS = 24 * 3600


def read_media(
    workload: WorkloadOptions,
    *,
    image_size: ImageSize | None,
    images: Quantity | None,
    frames: Quantity | None,
    audio_seconds: Quantity | None,
    vae_factor: Quantity | None,
) -> Media:
    media = Media(
        image_size=None if image_size is None else _height_and_width(image_size),
        images=optional(quantities.count, images, "--images"),
        frames=optional(quantities.count, frames, "--frames"),
        audio_seconds=optional(quantities.seconds, audio_seconds, "--audio-seconds"),
        vae_factor=optional(quantities.count, vae_factor, "--vae-factor"),
        text_len=workload.target_len or workload.seq_len,
    )
    if (media.frames or 0) > _MAX_FRAMES:
        raise InputError(f"--frames is over the limit of {_MAX_FRAMES:,}.")
    if (media.audio_seconds or 0) > _MAX_AUDIO_SECONDS:
        raise InputError("--audio-seconds is over the limit of a day. Give one clip's length.")
    if media.given and workload.phase == "decode":
        raise InputError(
            "images, video and audio are encoded before decoding starts. Use --phase prefill, or "
            "leave out their sizes and count their tokens in --context."
        )
    return media


def check_sample_options(name: str, workload: WorkloadOptions) -> None:
    """Refuse the options for sequences, for a model that is counted by the sample."""
    if workload.lengths or workload.context or workload.phase == "decode":
        raise InputError(
            f"{name} is counted by the sample, in one whole pass. Leave out --lengths, --context "
            "and --phase decode."
        )
    if workload.seq_len and workload.target_len:
        raise InputError(
            f"{name} has no input text, only what its decoder generates. Leave out --seq-len."
        )


def _height_and_width(given: ImageSize) -> tuple[int, int]:
    """`896`, `480x832` or a pair."""
    sides = list(given) if isinstance(given, list | tuple) else re.split(r"[xX×*]", str(given))
    if len(sides) not in (1, 2):
        raise InputError(
            f"--image-size: cannot read {str(given)[:40]!r}. Write it like 896, or 480x832 for "
            "height and width."
        )
    height, width = (quantities.length(side, "--image-size") for side in (sides[0], sides[-1]))
    if max(height, width) > _MAX_SIDE:
        raise InputError(f"--image-size is over the limit of {_MAX_SIDE:,} pixels a side.")
    return height, width
