"""Attention over a padded text joined with an image, as in Qwen-Image or HunyuanVideo.

The text may come first, which puts its padding in the middle of the row, and the image's size may
change from batch to batch. But in every row of a batch, the real keys minus the text's tokens are
one number: the image's size. Such a model may also run weights on the text alone.
"""

from collections.abc import Iterator

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.inputs import WITH_GRADIENT
from flopsight.meter.live.padding.length_rules import LengthRule, marks_a_context
from flopsight.meter.live.padding.masked_keys import MaskedKeys
from flopsight.meter.live.padding.sources import (
    LengthSource,
    RowLengths,
    SourceLengths,
    lengths_of_leading_text,
    words_of,
)

# One extra position is a class token, which `find_rule` handles.
_FEWEST_JOINED_POSITIONS = 2
_TEXT_WORDS = {"txt", "text", "context", "caption", "prompt", "encoder", "add"}


def is_named_as_text(name: str) -> bool:
    """Of an argument, or of a layer such as `txt_mlp`, `ff_context` or `add_q_proj`."""
    return not words_of(name).isdisjoint(_TEXT_WORDS)


def is_joined_into(text: RowLengths, masked: MaskedKeys) -> bool:
    """Whether it is full self-attention over each row of the text and equally many other keys."""
    if not (masked.is_full and masked.queries == masked.width):
        return False
    if not text.width or len(text.lengths) != masked.rows:
        return False
    others = {keys - n for keys, n in zip(masked.visible_key_counts, text.lengths, strict=True)}
    if len(others) != 1 or min(others) < _FEWEST_JOINED_POSITIONS:
        return False
    # A model may first cut off the padding that all the rows have.
    return masked.width - min(others) in (text.width, max(text.lengths))


def find_joined_text(call: ModelCall, masked: MaskedKeys) -> tuple[LengthSource, RowLengths] | None:
    """The argument that gives the text's lengths, in an observed call."""
    for candidates in _candidates(call, masked):
        for source, text in candidates.items():
            rule = LengthRule((source,))
            if is_joined_into(text, masked) and not marks_a_context(rule, candidates):
                return source, text
    return None


def _candidates(call: ModelCall, masked: MaskedKeys) -> Iterator[SourceLengths]:
    """Whole arguments first. If the mask has gaps, then the start of a mask over text and image."""
    assert call.observation is not None
    yield call.observation.possible_lengths
    if not masked.can_show_padding:
        for name, width in _possible_texts(call, masked):
            yield lengths_of_leading_text(call.observation.argument_copies or {}, name, width)


def _possible_texts(call: ModelCall, masked: MaskedKeys) -> Iterator[tuple[str, int]]:
    """The name and width of each argument that has the attention's rows. Named texts come first."""
    arguments = zip(call.kind.argument_names, call.sizes, strict=True)
    for name, size in sorted(arguments, key=lambda each: not is_named_as_text(each[0])):
        if isinstance(size, tuple) and len(size) in (2, 3) and size[0] == masked.rows:
            yield name.removesuffix(WITH_GRADIENT), size[1]
