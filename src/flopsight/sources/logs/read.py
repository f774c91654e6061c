"""From files to a log. Several files are read as one, in their order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from flopsight.core.errors import InputError
from flopsight.sources.logs import column_names
from flopsight.sources.logs.formats import FORMATS
from flopsight.sources.logs.log import Log
from flopsight.sources.logs.printed import Printed
from flopsight.sources.logs.table import read_table
from flopsight.sources.logs.trainer_state import is_state, read_state
from flopsight.sources.table_chunks import layout_of
from flopsight.sources.text_blocks import Text

_UNDECIDED_BLOCKS = 4
_FRAMEWORKS = ", ".join(dict.fromkeys(form.name for form in FORMATS))


def read_log(
    texts: Sequence[Text], columns: Mapping[str, str], run: int | None, *, stray_columns: bool
) -> Log:
    """With `stray_columns`, they may be meant for another file."""
    source = texts[0].name + f" and {len(texts) - 1} more" * (len(texts) > 1)
    rest = chain.from_iterable(text.blocks() for text in texts)
    first = next(rest, "")
    blocks = chain([first], rest)
    layout = layout_of(first, partial(column_names.knows, given=columns))
    as_table = layout and partial(read_table, blocks, layout, columns, run, source)
    if is_state(first):
        log = read_state(blocks, source)
    elif columns and as_table:
        log = as_table()
    elif columns and not stray_columns:
        name = next(iter(columns.values()))
        raise InputError(f"--columns is for tables, and no header in {source} has {name!r}.")
    elif as_table and layout and layout.fills(first) and not _followed([first], source).found:
        log = as_table()
    else:
        log = _printed(_followed(blocks, source), first, source)
    return replace(log, findings=(*log.findings, *(f for text in texts for f in text.findings)))


def _followed(blocks: Iterable[str], source: str) -> Printed:
    """Each format is followed until an earlier one has step lines, or a later one has had many."""
    followers = [Printed(form, source) for form in FORMATS]
    with_steps = 0
    for block in blocks:
        # No format needs more than ASCII, which is the fastest to search.
        plain = block.replace("\xa0", " ").encode("ascii", "ignore").decode()
        for index, follower in enumerate(followers):
            follower.feed(plain)
            if follower.found:
                del followers[index + 1 :]
        if (with_steps := with_steps + followers[-1].found) > _UNDECIDED_BLOCKS:
            del followers[:-1]
    return followers[-1]


def _printed(follower: Printed, first: str, source: str) -> Log:
    if follower.found and (log := follower.finish()):
        return log
    if follower.found:
        raise InputError(
            f"{source} has too few step lines of {follower.form.name} to time a step. Give it "
            "again when the job has gone further."
        )
    if not first.strip():
        raise InputError(f"{source} is empty. Give a training log, a record or a trace.")
    if "\0" in first[:1000]:
        raise InputError(
            f"{source} is not UTF-8 text. Give a trace, or a log or a table saved as UTF-8."
        )
    if '"schema"' in first[:100] and '"findings"' in first[:200]:
        raise InputError(f"{source} is a saved report already. `flopsight compare` reads those.")
    raise InputError(
        f"{source} is no record, trace or dump of counters, and has no step line of {_FRAMEWORKS}. "
        "If it is a table, name its columns with --columns, as in step_time=NAME."
    )
