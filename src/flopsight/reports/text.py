"""Lays out a document for a terminal. Every string becomes a `Text`, so none is read as markup."""

import io
import textwrap
from collections.abc import Iterable, Sequence
from itertools import pairwise

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from flopsight.core.finding import Finding
from flopsight.core.safe_text import printable
from flopsight.reports.document import (
    MAX_LINES,
    Block,
    Command,
    Document,
    Facts,
    Paragraph,
    Section,
    Table,
)

WIDTH = 80
_INDENT = (0, 0, 0, 2)
# In a table that is too wide, a text column wraps only if it is wider than this.
_MAX_UNWRAPPED_WIDTH = 16
_MAX_LABEL_WIDTH = 24
# A blank line, and two that say what is left out.
_FOOTER_LINES = 3
_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan"}


def print_document(document: Document, *, stderr: bool = False) -> None:
    """Print in colour on a terminal, and as plain text anywhere else."""
    console = Console(stderr=stderr, highlight=False)
    if console.is_terminal:
        console.print(_layout(_fitted(document)), width=min(console.width, WIDTH))
    else:
        print(render_text(document), file=console.file)


def render_text(document: Document) -> str:
    buffer = io.StringIO()
    _plain_console(buffer).print(_layout(_fitted(document)))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _plain_console(file: io.StringIO) -> Console:
    return Console(file=file, width=WIDTH, color_system=None, force_jupyter=False)


def _fitted(document: Document) -> list[Block]:
    """The document's blocks. Under a limit, those of the sections that fit, by their priority."""
    blocks = document.text_blocks()
    if not document.is_brief:
        return blocks
    console, label_width = _plain_console(io.StringIO()), _label_width(blocks)
    heights = {id(each): len(console.render_lines(_block(each, label_width))) for each in blocks}
    sections = dict(enumerate(document.sections))

    def blocks_of(numbers: Iterable[int]) -> list[Block]:
        return [blocks[0], *(each for n in sorted(numbers) for each in sections[n].text_blocks())]

    def height(numbers: Iterable[int]) -> int:
        chosen = blocks_of(numbers)
        blank_lines = sum(_are_apart(*pair) for pair in pairwise(chosen))
        return blank_lines + sum(heights[id(each)] for each in chosen)

    shown: list[int] = []
    for number in sorted(sections, key=lambda number: sections[number].priority):
        if height([*shown, number]) <= MAX_LINES - _FOOTER_LINES:
            shown.append(number)
    left_out = [section for number, section in sections.items() if number not in shown]
    return [*blocks_of(shown), _footer(left_out)]


def _footer(left_out: Sequence[Section]) -> Paragraph:
    by_priority = sorted(left_out, key=lambda section: section.priority)
    names = list(dict.fromkeys(each.if_left_out for each in by_priority if each.if_left_out))
    if not names:
        return Paragraph("--verbose adds more detail.", "dim")
    while True:
        text = f"--verbose adds {', '.join(names)} and more."
        if len(textwrap.wrap(text, WIDTH, break_on_hyphens=False)) < _FOOTER_LINES:
            return Paragraph(text, "dim")
        names.pop()


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def _layout(blocks: Sequence[Block]) -> RenderableType:
    label_width = _label_width(blocks)
    parts = [_block(blocks[0], label_width)]
    for previous, block in pairwise(blocks):
        if _are_apart(previous, block):
            parts.append(Text())
        parts.append(_block(block, label_width))
    return Group(*parts)


def _are_apart(first: Block, second: Block) -> bool:
    """A blank line lies between any two blocks but lists of facts, which read as one."""
    return not (isinstance(first, Facts) and isinstance(second, Facts))


def _label_width(blocks: Sequence[Block]) -> int:
    labels = [label for block in blocks if isinstance(block, Facts) for label, _ in block.rows]
    return min(_MAX_LABEL_WIDTH, max(map(len, labels), default=0))


def _block(block: Block, label_width: int) -> RenderableType:
    if isinstance(block, Finding):
        return _finding(block)
    if isinstance(block, Facts):
        return _facts(block, label_width)
    if isinstance(block, Command):
        lines = Group(*map(_text, block.lines))
        return Padding(Group(_text(block.label, "dim"), Padding(lines, _INDENT)), _INDENT)
    if isinstance(block, Table):
        return _table(block)
    return _text(block.text, block.style)


def _facts(facts: Facts, label_width: int) -> RenderableType:
    grid = RichTable.grid(padding=(0, 2))
    grid.add_column(overflow="fold", width=label_width or None)
    grid.add_column(overflow="fold")
    for label, value in facts.rows:
        grid.add_row(_text(label, "dim"), _text(value))
    return Padding(grid, _INDENT, expand=False)


def _table(table: Table) -> RenderableType:
    """If the table is too wide, its headers and long texts wrap. Figures never do."""
    # A column needs room for its longest cell, and for the longest word of its header.
    rows = [list(map(str, row)) for row in table.rows]
    columns = list(zip(table.header, *rows, strict=True))
    min_widths = [max(map(len, [*name.split(), *cells]), default=0) for name, *cells in columns]
    fits = sum(max(map(len, column)) + 2 for column in columns) <= WIDTH

    grid = RichTable(box=None, padding=_INDENT, header_style="dim")
    for index, (name, min_width) in enumerate(zip(table.header, min_widths, strict=True)):
        is_text = index < table.text_columns
        may_wrap = is_text and min_width > _MAX_UNWRAPPED_WIDTH
        is_bar = table.ends_with_bar and index == len(columns) - 1
        grid.add_column(
            _text(name),
            justify="left" if is_text or is_bar else "right",
            overflow="fold",
            width=None if fits or may_wrap else min_width,
        )
    for row in rows:
        grid.add_row(*map(_text, row))
    return grid


def _finding(finding: Finding) -> RenderableType:
    title = _text(f"{finding.severity}: {finding.code}", f"bold {_COLOURS[finding.severity]}")
    next_step = Padding(_text(f"Next: {finding.action}"), _INDENT)
    if not finding.message:
        return Group(title, next_step)
    return Group(Text.assemble(title, ". ", _text(finding.message)), next_step)
