"""The image, video or sound that goes with one sequence or sample."""

from dataclasses import dataclass

from flopsight.core.errors import InputError

_OPTIONS = ("image_size", "images", "frames", "audio_seconds", "vae_factor")


@dataclass(frozen=True, kw_only=True)
class Media:
    """The sizes of non-text inputs, as asked for or as counted. Field names are the JSON keys.

    `image_size` is height and width in pixels. `text_len` is the text's length, for a model that is
    counted by the sample. `tokens` is how many of a sequence's tokens a tower makes.
    """

    image_size: tuple[int, int] | None = None
    images: int | None = None
    frames: int | None = None
    audio_seconds: float | None = None
    vae_factor: int | None = None
    text_len: int | None = None
    tokens: int | None = None

    @property
    def given(self) -> list[str]:
        """The options that have a value."""
        return [name for name in _OPTIONS if getattr(self, name) is not None]

    def allow_only(self, reason: str, *usable: str) -> None:
        """Refuse any size that is not `usable`. The message starts with `reason`."""
        for name in self.given:
            if name not in usable:
                raise InputError(f"{reason}. Leave out --{name.replace('_', '-')}.")

    def refuse_text(self, name: str) -> None:
        if self.text_len is not None:
            raise InputError(f"{name} takes no text. Leave out --seq-len and --target-len.")
