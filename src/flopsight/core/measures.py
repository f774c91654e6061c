"""Measures: the totals over a batch in which every FLOP count is linear.

A measure's name is stored in records. It is an optional `padded.` (take the rows as they were
laid out, padding and all), an optional `target.` (take the decoder side of an encoder-decoder),
and one of:

    tokens, sequences    new tokens; sequences
    patches              tokens less one class token a sequence
    cross                source tokens x target tokens
    pairs.full           query-key pairs with no mask
    pairs.causal         pairs under a causal mask
    pairs.window.W       causal, and within the last W keys
    pairs.chunk.W        causal, and within the same block of W keys
    pairs.band.W         within W keys on either side
    pairs.capped.W       min(W, keys) for every query, as some frameworks count a window
    pairs.trapezoid.W    2·s·W - W², twice the area that MaxText gives a window

Two more come straight from the caller: `flops`, and `elements` of an input that has no tokens.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

Counts = Mapping[str, int | float]

TOKENS = "tokens"
SEQUENCES = "sequences"
FULL = "pairs.full"
CAUSAL = "pairs.causal"
CROSS = "cross"
FLOPS = "flops"
ELEMENTS = "elements"
PADDED = "padded."
TARGET = "target."


class Span(NamedTuple):
    """One sequence: `new` tokens after `past` cached ones.

    `other` is the length on the other side of an encoder-decoder.
    """

    new: int
    past: int = 0
    other: int = 0


def _triangle(n: int) -> int:
    return n * (n + 1) // 2


def _pairs_up_to(mask: str, width: int, n: int) -> int:
    """Pairs of the first n queries under a causal mask of some kind."""
    if mask == "causal":
        return _triangle(n)
    if mask == "window":
        return _triangle(min(n, width)) + max(0, n - width) * width
    if mask == "chunk":
        return n // width * _triangle(width) + _triangle(n % width)
    raise KeyError(mask)


def measure_of(measure: str, span: Span) -> int:
    """The value of an unpadded measure for one sequence."""
    if measure.startswith(TARGET):
        return measure_of(measure.removeprefix(TARGET), Span(span.other))
    new, past, other = span
    if not measure.startswith("pairs."):
        return {TOKENS: new, SEQUENCES: 1, "patches": new - 1, CROSS: new * other}[measure]
    _, mask, *rest = measure.split(".")
    width = int(rest[0]) if rest else 0
    if mask == "full":
        return new * (past + new)
    if mask == "capped":
        return new * min(width, past + new)
    if mask == "trapezoid":
        return min(width, new) * (2 * new - min(width, new))
    if mask == "band":
        return 2 * _pairs_up_to("window", width + 1, new) - new
    return _pairs_up_to(mask, width, past + new) - _pairs_up_to(mask, width, past)


def without_mask(measure: str) -> str:
    """The measure that counts the same attention with every pair allowed."""
    prefix, is_attention, _ = measure.partition("pairs.")
    return prefix + FULL if is_attention else measure


def sum_measures(
    measures: Iterable[str], spans: Mapping[Span, int], rows: Mapping[Span, int]
) -> dict[str, int]:
    """Each measure summed over the real `spans`, or over the `rows` that hold them."""
    totals = {}
    for measure in measures:
        if measure not in (FLOPS, ELEMENTS):
            source = rows if measure.startswith(PADDED) else spans
            name = measure.removeprefix(PADDED)
            totals[measure] = sum(measure_of(name, span) * n for span, n in source.items())
    return totals


def uniform_counts(measures: Iterable[str], tokens: int | float, span: Span | None) -> Counts:
    """The measures of `tokens` tokens in sequences like `span`; only their number without one."""
    if span is None:
        return {TOKENS: tokens, PADDED + TOKENS: tokens}
    per_sequence = sum_measures({TOKENS, *measures}, {span: 1}, {span: 1})
    return {name: divide(value * tokens, span.new) for name, value in per_sequence.items()}


def divide(total: int | float, parts: int) -> int | float:
    """A quotient that stays an integer where it is one."""
    return total // parts if isinstance(total, int) and total % parts == 0 else total / parts
