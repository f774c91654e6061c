"""Lays out a document for a pull request. Text is escaped or set as code, so none is markup."""

import re

from flopsight.core.finding import Finding
from flopsight.core.safe_text import printable
from flopsight.reports.document import Block, Command, Document, Facts, Table, split_commands

_MARKUP = re.compile(r"[\\`*_\[\]<>|~$&!#]")
# What GitHub or GitLab would turn into a mention or a link even when it is escaped. A zero-width
# space after it prevents that.
_AUTOLINK = re.compile(r"(?<!\w)@|#(?=\d)|:(?=//)|(?<=www)(?=\.)")


def render_markdown(document: Document) -> str:
    return "\n\n".join(map(_block, document.text_blocks()))


def _escape(text: str) -> str:
    unlinked = _AUTOLINK.sub("\\g<0>\u200b", printable(text))
    return _MARKUP.sub(r"\\\g<0>", unlinked)


def _prose(text: str) -> str:
    """Escaped text, in which a command between backticks stays code."""
    pieces = split_commands(printable(text))
    return "".join(f"`{piece}`" if is_command else _escape(piece) for piece, is_command in pieces)


def _block(block: Block) -> str:
    if isinstance(block, Finding):
        title = f"**{block.severity}: {_escape(block.code)}.**"
        return f"> {title} {_prose(block.message)}\\\n> Next: {_prose(block.action)}"
    if isinstance(block, Facts):
        items = (f"{label}: {value}" if label else value for label, value in block.rows)
        return "\n".join(f"- {_escape(item)}" for item in items)
    if isinstance(block, Command):
        # Indented code has no fence that its own text could close.
        lines = "\n".join(f"    {printable(line)}" for line in block.lines)
        return f"{_escape(block.label)}:\n\n{lines}"
    if isinstance(block, Table):
        return _table(block)
    return f"**{_escape(block.text)}**" if block.style == "bold" else _prose(block.text)


def _table(table: Table) -> str:
    header, *rows = ([_escape(str(cell)) for cell in row] for row in (table.header, *table.rows))
    alignments = ["---" if n < table.text_columns else "---:" for n in range(len(header))]
    lines = [header, alignments, *rows]
    if table.ends_with_bar:
        header[-2] = f"{header[-2]} {header[-1]}".strip()
        lines = [line[:-1] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
