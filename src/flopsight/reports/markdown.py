"""Results for a pull request. Every word is escaped, so that no user's string is read as markup."""

import re
from collections.abc import Iterable, Sequence

from flopsight.core.finding import Finding
from flopsight.reports import blocks, document
from flopsight.reports.result import Result

_MARKUP = re.compile(r"[\\`*_\[\]<>|~$&!#]")
# What a forge would turn into a mention or a link, even when it is escaped.
_LINKED = re.compile(r"(?<!\w)@|#(?=\d)|:(?=//)|(?<=www)(?=\.)")


def markdown(result: Result) -> str:
    return "\n\n".join(map(_block, document.blocks(result)))


def _escaped(words: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _LINKED.sub("\\g<0>\u200b", blocks.printable(words)))


def _block(block: blocks.Block) -> str:
    if isinstance(block, Finding):
        title = f"**{block.severity}: {_escaped(block.code)}.**"
        return f"> {title} {_escaped(block.message)}\\\n> Next: {_escaped(block.action)}"
    if isinstance(block, blocks.Words):
        return f"**{_escaped(block.text)}**" if block.style == "bold" else _escaped(block.text)
    if isinstance(block, blocks.Facts):
        return "\n".join(f"- {_escaped(label)}: {_escaped(value)}" for label, value in block.rows)
    return _table(*block)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int) -> str:
    """A bar that is drawn in characters needs a font of one width, so it is left out."""
    rows = list(rows)
    kept = [
        n
        for n in range(len(header))
        if not any(row[n].startswith("|") and row[n].endswith("|") for row in rows) or header[n]
    ]
    lines = [[_escaped(row[n]) for n in kept] for row in (header, *rows)]
    lines.insert(1, ["---" if n < left else "---:" for n in kept])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
