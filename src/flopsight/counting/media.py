"""What images, video and sound add to a count, in the parts that need no torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger, Rate
from flopsight.core.measures import SEQUENCES
from flopsight.core.media import Media
from flopsight.core.model import Model

VISION_GAP = (
    "vision tower and its projector: only the text model is counted (`flopsight flops` adds them "
    "with --images or --image-size)"
)
AUDIO_GAP = (
    "audio tower and its projector: only the text model is counted (`flopsight flops` adds them "
    "with --audio-seconds)"
)
DEFAULT_TOWER = Code.CONFIG_DEFAULTS.warning(
    message="The config does not describe its vision or audio tower, so transformers' default one "
    "was counted.",
    action="Add the model's vision_config or audio_config to the config.",
)


class NeedsOtherInputs(InputError):
    """The model runs neither on token ids alone nor on one still image."""


def is_diffusers(config: Mapping[str, Any]) -> bool:
    return "_class_name" in config and not config.get("model_type")


def tower_gaps(config: Mapping[str, Any]) -> tuple[str, ...]:
    """The vision and audio towers that a count of the text model alone leaves out."""
    towers = {"vision_config": VISION_GAP, "audio_config": AUDIO_GAP}
    return tuple(gap for key, gap in towers.items() if config.get(key) is not None)


def sizes_finding(description: str, action: str) -> Finding:
    return Code.MEDIA_SIZES.info(message=description, action=action)


def pixels(size: tuple[int, int]) -> str:
    return f"{size[0]}x{size[1]} pixels"


def patch_tokens(model: Model, media: Media) -> int | None:
    """A ViT's length: its patches and the class token, at the config's size unless one is given."""
    assert model.patch
    media.allow_only(f"{model.name} takes one still image for each of --batch", "image_size")
    if media.image_size is None:
        return model.max_len
    if media.text_len:
        raise InputError("--image-size decides the number of tokens. Leave out --seq-len.")
    patches = (media.image_size[0] // model.patch[0]) * (media.image_size[1] // model.patch[1])
    if not patches:
        raise InputError(f"--image-size is smaller than one patch of {pixels(model.patch)}.")
    return patches + 1


def with_tower(text: Ledger, tower: Ledger, tower_gap: str) -> Ledger:
    """The text model's count, with the tower's in place of the gap that stood for it.

    The tower was traced inside the whole model, so its ledger has every parameter. The rules of
    thumb and the frameworks' formulas stay the text model's.
    """
    gaps = (gap for gap in (*text.gaps, *tower.gaps) if gap != tower_gap)
    return replace(
        text,
        params=tower.params,
        trainable_params=tower.trainable_params,
        terms=(*tower.terms, *text.terms),
        gaps=tuple(dict.fromkeys(gaps)),
        findings=(*text.findings, *tower.findings),
    )


def with_two_way_images(text: Ledger, images: int, tokens_per_image: int) -> Ledger:
    """The count, with the extra pairs of Gemma 3, whose tokens see ahead within their image."""
    pairs_ahead = images * tokens_per_image * (tokens_per_image - 1) // 2
    extra_terms = [
        replace(
            term,
            rate=Rate(SEQUENCES, term.rate.flops * pairs_ahead, term.rate.per),
            component=f"{term.component} within images",
            unmasked=Rate(SEQUENCES, 0),
        )
        for term in text.terms
        if term.group == "attention_core" and term.unmasked
    ]
    return replace(text, terms=(*text.terms, *extra_terms))
