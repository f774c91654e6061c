"""From files to a log. Several files are read as one, in their order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.log import Log
from flopsight.readers.log import text
from flopsight.readers.log.exports import layout_of
from flopsight.readers.log.formats import FORMATS
from flopsight.readers.log.printed import Printed
from flopsight.readers.log.state import is_state, read_state
from flopsight.readers.log.table import read_table

_UNDECIDED_BLOCKS = 4
_FRAMEWORKS = ", ".join(dict.fromkeys(form.name for form in FORMATS))


def read_log(
    paths: Sequence[Path], columns: Mapping[str, str], *, columns_may_be_stray: bool
) -> Log:
    source = text.shown(paths[0]) + f" and {len(paths) - 1} more" * (len(paths) > 1)
    findings: list[Finding] = []
    blocks = filter(None, chain.from_iterable(text.blocks(path, findings) for path in paths))
    first = next(blocks, "")
    if is_state(first):
        log = read_state(chain([first], blocks), source)
    elif columns and (layout := layout_of(first, columns)):
        log = read_table(chain([first], blocks), layout, columns, source)
    elif columns and not columns_may_be_stray:
        name = next(iter(columns.values()))
        raise InputError(f"--columns is for tables, and no header in {source} has {name!r}.")
    else:
        log = _any(first, blocks, source)
    return replace(log, findings=(*log.findings, *findings))


def _any(first: str, blocks: Iterator[str], source: str) -> Log:
    """Each format is followed until an earlier one has step lines, or a later one has had many."""
    followers = [Printed(form, source) for form in FORMATS]
    with_steps = 0
    for block in chain([first], blocks):
        # No format needs more than ASCII, which is the fastest to search.
        plain = block.replace("\xa0", " ").encode("ascii", "ignore").decode()
        for index, follower in enumerate(followers):
            follower.feed(plain)
            if follower.found:
                del followers[index + 1 :]
        if (with_steps := with_steps + followers[-1].found) > _UNDECIDED_BLOCKS:
            del followers[:-1]
        layout = layout_of(first, {}) if block is first and not followers[-1].found else None
        # A job may print a table before its steps.
        if layout and first.count(layout.delimiter or "{") > first.count("\n") / 2:
            return read_table(chain([first], blocks), layout, {}, source)
    if followers[-1].found and (log := followers[-1].finish()):
        return log
    if followers[-1].found:
        raise InputError(
            f"{source} has too few step lines of {followers[-1].form.name} to time a step. Give "
            "it again when the job has gone further."
        )
    if not first.strip():
        raise InputError(f"{source} is empty. Give a training log, a record or a trace.")
    if "\0" in first[:1000]:
        raise InputError(
            f"{source} is not UTF-8 text. Give a training log, or an export saved as CSV UTF-8."
        )
    if '"schema"' in first[:100] and '"findings"' in first[:200]:
        raise InputError(f"{source} is a saved report already. `flopsight compare` reads those.")
    raise InputError(
        f"{source} is no record or trace, and has no step line of {_FRAMEWORKS}. If it is a "
        "table, name its columns with --columns, as in step_time=NAME."
    )
