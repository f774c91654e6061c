"""Lays out a document for a terminal. Every string becomes a `Text`, so none is read as markup."""

import io

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from flopsight.core.finding import Finding
from flopsight.core.safe_text import printable
from flopsight.reports.document import Block, Command, Document, Facts, Table

WIDTH = 80
_INDENT = (0, 0, 0, 2)
# In a table that is too wide, a text column wraps only if it is wider than this.
_MAX_UNWRAPPED_WIDTH = 16
_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan"}


def print_document(document: Document, *, stderr: bool = False) -> None:
    """Print in colour on a terminal, and as plain text anywhere else."""
    console = Console(stderr=stderr, highlight=False)
    if console.is_terminal:
        console.print(_layout(document), width=min(console.width, WIDTH))
    else:
        print(render_text(document), file=console.file)


def render_text(document: Document) -> str:
    buffer = io.StringIO()
    console = Console(file=buffer, width=WIDTH, color_system=None, force_jupyter=False)
    console.print(_layout(document))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def _layout(document: Document) -> RenderableType:
    """The blocks, with a blank line between them."""
    parts: list[RenderableType] = []
    for block in document.text_blocks():
        if parts:
            parts.append(Text())
        parts.append(_block(block))
    return Group(*parts)


def _block(block: Block) -> RenderableType:
    if isinstance(block, Finding):
        return _finding(block)
    if isinstance(block, Facts):
        return _facts(block)
    if isinstance(block, Command):
        lines = Group(*map(_text, block.lines))
        return Padding(Group(_text(block.label, "dim"), Padding(lines, _INDENT)), _INDENT)
    if isinstance(block, Table):
        return _table(block)
    return _text(block.text, block.style)


def _facts(facts: Facts) -> RenderableType:
    grid = RichTable.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in facts.rows:
        grid.add_row(_text(label, "dim"), _text(value))
    return Padding(grid, _INDENT, expand=False)


def _table(table: Table) -> RenderableType:
    """If the table is too wide, its headers and long texts wrap. Figures never do."""
    # A column needs room for its longest cell, and for the longest word of its header.
    columns = list(zip(table.header, *table.rows, strict=True))
    min_widths = [max(map(len, [*name.split(), *cells]), default=0) for name, *cells in columns]
    fits = sum(max(map(len, column)) + 2 for column in columns) <= WIDTH

    grid = RichTable(box=None, padding=_INDENT, header_style="dim")
    for index, (name, min_width) in enumerate(zip(table.header, min_widths, strict=True)):
        is_text = index < table.text_columns
        may_wrap = is_text and min_width > _MAX_UNWRAPPED_WIDTH
        grid.add_column(
            _text(name),
            justify="left" if is_text else "right",
            overflow="fold",
            width=None if fits or may_wrap else min_width,
        )
    for row in table.rows:
        grid.add_row(*map(_text, row))
    return grid


def _finding(finding: Finding) -> RenderableType:
    title = _text(f"{finding.severity}: {finding.code}", f"bold {_COLOURS[finding.severity]}")
    body = Group(_text(finding.message), _text(f"Next: {finding.action}"))
    return Group(title, Padding(body, _INDENT))
