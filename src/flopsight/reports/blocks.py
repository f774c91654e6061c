"""The blocks of plain words that every result is made of."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flopsight.core.finding import Finding


class Words(NamedTuple):
    """`style` is bold for a headline, and dim for a footnote."""

    text: str
    style: str = ""


class Facts(NamedTuple):
    rows: Sequence[tuple[str, str]]


class Table(NamedTuple):
    """The first `left` columns are words, and the rest figures."""

    header: Sequence[str]
    rows: Iterable[Sequence[str]]
    left: int = 1


Block = Words | Facts | Table | Finding


def printable(words: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", words)
