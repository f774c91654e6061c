"""Rules that give a sequence's real lengths from a call's arguments, and the search for one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flopsight.meter.live.padding.sources import (
    LengthSource,
    RowLengths,
    SourceLengths,
    is_named_as_mask,
    words_of,
)

# A strided convolution's output is within so many frames of its share of the input.
_ROUNDING_OF_FRAMES = 1.5
# Those with `padding=0` also drop frames: at most so many, and this share of the longest row.
_MOST_DROPPED_FRAMES, _MOST_DROPPED_SHARE = 3, 0.05
# Fewer lengths than this are in proportion to others by chance.
_LEAST_DISTINCT_FOR_A_RATIO = 3
_MOST_STACKED = 8
_CONTEXT_WORDS = ("observed", "known", "train", "past", "perm")


class LengthRule(NamedTuple):
    """The rows of `sources`, one batch after another, each with `added` positions.

    A class token adds one. Rows that the model shifts lose `cut` positions of their width, which
    shortens only the longest. So does truncating them to the `most` that the model takes. Those of
    a rule that `is_scaled` are subsampled or upsampled. Those of a rule that `is_joined` are a part
    of longer rows, as `joint_attention` describes.
    """

    sources: tuple[LengthSource, ...]
    added: int = 0
    cut: int = 0
    most: int | None = None
    is_scaled: bool = False
    is_joined: bool = False

    def lengths(self, of_sources: SourceLengths) -> list[int] | None:
        """None if a source was not read. Scaled ones are left in the source's own units."""
        lengths: list[int] = []
        for source in self.sources:
            if source not in of_sources:
                return None
            lengths += self._adjusted(of_sources[source])
        return lengths

    def _adjusted(self, rows: RowLengths) -> list[int]:
        lengths = [max(0, length + self.added) for length in rows.lengths]
        most = rows.width + self.added - self.cut if self.cut else self.most
        return lengths if most is None else [min(length, most) for length in lengths]

    def gives(self, shown: Sequence[int], of_sources: SourceLengths, leeway: int) -> bool:
        """Whether it gives the lengths that a mask has `shown`, each to within `leeway`."""
        lengths = self.lengths(of_sources)
        if lengths is None or len(lengths) != len(shown):
            return False
        scale, tolerance = 1.0, float(leeway)
        if self.is_scaled:
            scale = sum(shown) / (sum(lengths) or 1)
            dropped = min(_MOST_DROPPED_FRAMES, _MOST_DROPPED_SHARE * max(shown))
            tolerance += max(_ROUNDING_OF_FRAMES, dropped)
        return all(abs(n * scale - m) <= tolerance for n, m in zip(lengths, shown, strict=True))


def find_rule(
    shown: Sequence[int], width: int, of_sources: SourceLengths, leeway: int
) -> LengthRule | None:
    """The simplest rule for the lengths that a mask over `width` keys has `shown`."""
    candidates = _candidates(shown, width, of_sources, leeway)
    return next((rule for rule in candidates if rule.gives(shown, of_sources, leeway)), None)


def marks_a_context(rule: LengthRule, of_sources: SourceLengths) -> bool:
    """Whether the rule gives each row's context, and the other positions are what is predicted.

    A forecaster hides those from self-attention just as it would padding. But padding is named as
    such, or is filled with one value.
    """
    source = rule.sources[0]
    if is_named_as_mask(source.name) and words_of(source.name).isdisjoint(_CONTEXT_WORDS):
        return False
    return not _are_lengths_of_content(of_sources[source].lengths, of_sources)


def masks_of_padded_texts(of_sources: SourceLengths, rows: int, width: int) -> SourceLengths:
    """The masks of that shape which mark where some ids are padded, unlike a mask for the loss."""
    return {
        source: mask
        for source, mask in of_sources.items()
        if is_named_as_mask(source.name)
        and (len(mask.lengths), mask.width) == (rows, width)
        and min(mask.lengths) < width
        and source.padding == 0
        and _are_lengths_of_content(mask.lengths, of_sources)
    }


def _are_lengths_of_content(lengths: Sequence[int], of_sources: SourceLengths) -> bool:
    """Whether some ids or features are constant past them. The padding's id may also end a text."""
    contents = (LengthRule((other,)) for other, rows in of_sources.items() if rows.is_content)
    return any(content.gives(lengths, of_sources, leeway=1) for content in contents)


def _candidates(
    shown: Sequence[int], width: int, of_sources: SourceLengths, leeway: int
) -> Iterator[LengthRule]:
    # A source with no padding may be any array that happens to have this shape.
    padded = {
        source: rows
        for source, rows in of_sources.items()
        if min(rows.lengths) != rows.width and source.layout != "area"
    }
    for source, rows in padded.items():
        if rows.width in (0, width):
            yield _with_further_rows(LengthRule((source,)), shown, of_sources, leeway)
    for source, rows in padded.items():
        for rule in _rules_for_another_width(source, rows, shown, width):
            yield _with_further_rows(rule, shown, of_sources, leeway)
    if len(set(shown)) >= _LEAST_DISTINCT_FOR_A_RATIO:
        yield from (LengthRule((source,), is_scaled=True) for source in padded)


def _rules_for_another_width(
    source: LengthSource, rows: RowLengths, shown: Sequence[int], width: int
) -> Iterator[LengthRule]:
    growth = width - (rows.width or max(rows.lengths))
    if growth < -1 or (growth < 0 and not rows.width):
        yield LengthRule((source,), most=width)
    if not rows.width:
        if len(set(shown)) > 1:
            yield LengthRule((source,), added=growth)
            yield LengthRule((source,), added=shown[0] - rows.lengths[0])
    elif growth > 0:
        yield LengthRule((source,), added=growth)
        yield LengthRule((source,))  # The model pads the rows further.
    elif growth == 0:
        yield LengthRule((source,), added=1, cut=1)  # A start token, and all but the last id.
    else:
        yield LengthRule((source,), cut=-growth)  # ids[:, :-1]
        yield LengthRule((source,), added=growth)  # ids[:, 1:]


def _with_further_rows(
    rule: LengthRule, shown: Sequence[int], of_sources: SourceLengths, leeway: int
) -> LengthRule:
    """A model may stack several batches, such as chosen and rejected answers, and run them once."""
    done = len(of_sources[rule.sources[0]].lengths)
    if done >= len(shown) or not rule.gives(shown[:done], of_sources, leeway):
        return rule
    while done < len(shown) and len(rule.sources) < _MOST_STACKED:
        for source, rows in of_sources.items():
            longer = rule._replace(sources=(*rule.sources, source))
            if longer.gives(shown[: done + len(rows.lengths)], of_sources, leeway):
                rule, done = longer, done + len(rows.lengths)
                break
        else:
            break
    return rule
