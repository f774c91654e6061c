"""`Document`: what a result shows, in plain strings that text, Markdown and HTML each lay out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Literal, NamedTuple

from flopsight.core.finding import Finding
from flopsight.reports.charts import Chart

# A label and its value.
Row = tuple[str, str]


class Paragraph(NamedTuple):
    """Running text. Headlines are bold, footnotes dim, and text for pasting is a quote."""

    text: str
    style: Literal["", "bold", "dim", "quote"] = ""


class Facts(NamedTuple):
    """A list of labels with their values. An empty one is not shown."""

    rows: Sequence[Row]


class Table(NamedTuple):
    """A table whose first `text_columns` are aligned left, and whose figures are aligned right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    # The last column is a bar drawn in characters, which needs a monospaced font.
    ends_with_bar: bool = False


class Command(NamedTuple):
    """Settings to paste, under a label. No layout may change a character of its `lines`."""

    label: str
    lines: Sequence[str]


Block = Paragraph | Facts | Table | Command | Finding


class TextOnly(NamedTuple):
    """A block for text and Markdown alone, such as a table that HTML draws as a chart."""

    block: Block


class HtmlOnly(NamedTuple):
    """A block for HTML alone, such as a table that is too long for a terminal."""

    block: Block


SectionBlock = Block | TextOnly | HtmlOnly


class Placement(IntEnum):
    """Where HTML puts a section. Text opens with the arithmetic, but HTML opens with the charts."""

    TOP = 0
    MIDDLE = 1
    BOTTOM = 2


class Section(NamedTuple):
    """The blocks on one subject. Only HTML shows the `title`, the `note` and the `chart`.

    An empty section is not shown, and HTML joins neighbouring sections that have the same title.
    """

    title: str = ""
    blocks: Sequence[SectionBlock] = ()
    note: str = ""
    chart: Chart | None = None
    placement: Placement = Placement.MIDDLE


class FirstScreen(NamedTuple):
    """The top of an HTML report. The first of its `figures` is the largest."""

    title: str
    figures: Sequence[Row] = ()
    basis: str = ""
    verdict: str = ""
    findings: Sequence[Finding] = ()
    findings_title: str = "Fix first"


class Document(NamedTuple):
    """A whole result. Text and Markdown open with the `headline`, HTML with the `first_screen`."""

    headline: str
    first_screen: FirstScreen
    sections: Sequence[Section]

    def text_blocks(self) -> list[Block]:
        """Everything that text and Markdown show, in order."""
        blocks: list[Block] = [Paragraph(self.headline, "bold")]
        for section in self.sections:
            blocks += visible_blocks(section.blocks, without=HtmlOnly)
        return blocks


def visible_blocks(
    blocks: Iterable[SectionBlock], *, without: type[TextOnly | HtmlOnly]
) -> Iterator[Block]:
    """The blocks of one layout: all but the empty facts and those marked for the other layout."""
    for block in blocks:
        if isinstance(block, without):
            continue
        if isinstance(block, TextOnly | HtmlOnly):
            block = block.block
        if not isinstance(block, Facts) or block.rows:
            yield block


def or_dash(value: float | None, format_value: Callable[[float], str]) -> str:
    """A table cell: the formatted value, or a dash if it is unknown."""
    return "-" if value is None else format_value(value)


def first_and_more(names: Sequence[str]) -> str:
    """A list of files in brief: "a.json and 7 more"."""
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]
