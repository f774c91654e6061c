"""Results for a terminal. Everything is `Text`, so that no user's string is read as markup."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from flopsight.core.finding import Finding
from flopsight.reports import blocks, document
from flopsight.reports.result import Result

WIDTH = 80
_SHORT = 16
_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan"}


def show(result: Result, *, stderr: bool = False) -> None:
    console = Console(stderr=stderr, highlight=False)
    if console.is_terminal:
        console.print(_render(result), width=min(console.width, WIDTH))
    else:
        print(plain_text(result), file=console.file)


def plain_text(result: Result) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=WIDTH, color_system=None, force_jupyter=False).print(_render(result))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _text(words: str, style: str = "") -> Text:
    return Text(blocks.printable(words), style=style)


def _render(result: Result) -> RenderableType:
    sections = map(_block, document.blocks(result))
    return Group(*[part for section in sections for part in (Text(), section)][1:])


def _block(block: blocks.Block) -> RenderableType:
    if isinstance(block, Finding):
        return _finding(block)
    if isinstance(block, blocks.Words):
        return _text(*block)
    return _facts(block.rows) if isinstance(block, blocks.Facts) else _table(*block)


def _facts(rows: Iterable[tuple[str, str]]) -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(_text(label, "dim"), _text(value))
    return Padding(grid, (0, 0, 0, 2), expand=False)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> RenderableType:
    """Words and headers wrap, and figures never do."""
    table, rows = Table(box=None, padding=(0, 0, 0, 2), header_style="dim"), list(rows)
    widths = [
        max([len(row[n]) for row in rows] + [*map(len, name.split()), 0])
        for n, name in enumerate(header)
    ]
    roomy = (
        sum(max(width, len(name)) + 2 for width, name in zip(widths, header, strict=True)) <= WIDTH
    )
    for index, name in enumerate(header):
        table.add_column(
            _text(name),
            justify="left" if index < left else "right",
            overflow="fold",
            width=None if roomy or (index < left and widths[index] > _SHORT) else widths[index],
        )
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _finding(finding: Finding) -> RenderableType:
    title = _text(f"{finding.severity}: {finding.code}", f"bold {_COLOURS[finding.severity]}")
    body = Group(_text(finding.message), _text(f"Next: {finding.action}"))
    return Group(title, Padding(body, (0, 0, 0, 2)))
