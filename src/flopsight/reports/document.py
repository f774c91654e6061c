"""`Document`: what a result shows, in plain strings that text, Markdown and HTML each lay out."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from types import MappingProxyType
from typing import Literal, NamedTuple

from flopsight.core.finding import Finding
from flopsight.reports.charts import Chart, Colour

_COMMAND = re.compile(r"`([^`]+)`")
# A label and its value.
Row = tuple[str, str]
MAX_LINES = 45


class Paragraph(NamedTuple):
    """Running text. Headlines are bold, footnotes dim, and text for pasting is a quote."""

    text: str
    style: Literal["", "bold", "dim", "quote"] = ""


class Facts(NamedTuple):
    """A list of labels with their values. An empty one is not shown."""

    rows: Sequence[Row]


class LongName(NamedTuple):
    """A cell that is cut to `short`. In HTML it opens to show the `whole`."""

    short: str
    whole: str

    def __str__(self) -> str:
        return self.short


Cell = str | LongName


class Table(NamedTuple):
    """A table whose first `text_columns` are aligned left, and whose figures are aligned right."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    text_columns: int = 1
    # The last column is a bar drawn in characters, which needs a monospaced font. Its header goes
    # on from that of the column before it.
    ends_with_bar: bool = False


class Command(NamedTuple):
    """Settings to paste, under a label. No layout may change a character of its `lines`."""

    label: str
    lines: Sequence[str]


class Links(NamedTuple):
    """The titles of other sections to see. Only HTML has them, and only those that it shows."""

    titles: Sequence[str]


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


class Priority(IntEnum):
    """The order in which sections get the lines of a document that has a limit on them."""

    HEADLINE = 0
    ERROR = 1
    NEXT_STEP = 2
    MAIN_EVIDENCE = 3
    DOUBT = 4
    BASIS = 5
    LATER_FIX = 6
    ARITHMETIC = 7
    NOTE = 8
    TABLE = 9


class Section(NamedTuple):
    """The blocks on one subject. Only HTML shows the `title`, the `note` and the `chart`.

    An empty section is not shown, and HTML joins neighbouring sections that have the same title.
    `evidence` is what each bar of the chart opens to, by the bar's `anchor`. If text has no room
    for the section, it names it as `if_left_out`.
    """

    title: str = ""
    blocks: Sequence[SectionBlock] = ()
    note: str = ""
    chart: Chart | None = None
    placement: Placement = Placement.MIDDLE
    evidence: Mapping[str, Sequence[Block | Links]] = MappingProxyType({})
    priority: Priority = Priority.HEADLINE
    if_left_out: str = ""

    def at_priority(self, priority: Priority, if_left_out: str) -> "Section":
        return self._replace(priority=priority, if_left_out=if_left_out)

    def text_blocks(self) -> list[Block]:
        return list(visible_blocks(self.blocks, without=HtmlOnly))


class Gauge(NamedTuple):
    """An MFU, or the two ends of its range, beside the range that is `expected` of it."""

    measured: tuple[float, float]
    expected: tuple[float, float]
    label: str


class FirstScreen(NamedTuple):
    """The top of an HTML report. The first of its `figures` is the largest, and has `colour`.

    `anchors` lead from a finding's code to its bar.
    """

    title: str
    figures: Sequence[Row] = ()
    basis: str = ""
    verdict: str = ""
    findings: Sequence[Finding] = ()
    findings_title: str = "Fix first"
    colour: Colour = "good"
    gauge: Gauge | None = None
    advice: str = ""
    anchors: Mapping[str, str] = MappingProxyType({})


class Document(NamedTuple):
    """A whole result. Text and Markdown open with the `headline`, HTML with the `first_screen`.

    In a terminal, one that `is_brief` takes `MAX_LINES` at most.
    """

    headline: str
    first_screen: FirstScreen
    sections: Sequence[Section]
    is_brief: bool = False

    def text_blocks(self) -> list[Block]:
        """Everything that text and Markdown show, in order."""
        blocks: list[Block] = [Paragraph(self.headline, "bold")]
        for section in self.sections:
            blocks += section.text_blocks()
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


def split_commands(text: str) -> list[tuple[str, bool]]:
    """A sentence in pieces, each with whether it is a command that stood between backticks."""
    return [(piece, index % 2 == 1) for index, piece in enumerate(_COMMAND.split(text))]


def or_dash(value: float | None, format_value: Callable[[float], str]) -> str:
    """A table cell: the formatted value, or a dash if it is unknown."""
    return "-" if value is None else format_value(value)


def first_and_more(names: Sequence[str]) -> str:
    """A list of files in brief: "a.json and 7 more"."""
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]
