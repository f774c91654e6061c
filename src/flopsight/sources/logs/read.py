"""Recognising a log's format, and reading it. Several files are read as one, in their order."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from pathlib import PurePath

from flopsight.core.errors import InputError
from flopsight.sources.logs.bar_counters import with_empty_bars
from flopsight.sources.logs.column_names import has_known_column
from flopsight.sources.logs.console_output import FormatReader
from flopsight.sources.logs.formats import FORMATS
from flopsight.sources.logs.log import TrainingLog
from flopsight.sources.logs.starts import MOST_STARTS
from flopsight.sources.logs.table import CALC_HINT, is_table, read_table_log
from flopsight.sources.logs.trainer_state import is_trainer_state, read_trainer_state
from flopsight.sources.table_chunks import find_layout
from flopsight.sources.text_blocks import TextInput, as_ascii

# As in slurm-12.out, slurm-12_3.out (a task of an array), train-123456.err and train.o12.
_JOB_NUMBER = re.compile(r"(?<=^slurm-)\d+(_\d+)?|\d{5,}(?=.*\.(out|err))|(?<=\.[oe])\d+$")
_BLOCKS_TO_DECIDE = 4
_FRAMES_TO_DECIDE = 50_000
_BLOCKS_AHEAD = 16


def read_log(
    texts: Sequence[TextInput],
    columns: Mapping[str, str],
    run: int | None,
    *,
    optional_columns: bool,
) -> TrainingLog:
    """Reads console output, a table or a Trainer's state.

    `columns` names a table's columns, and `run` chooses one of its runs. With `optional_columns`,
    they may be meant for another file.
    """
    source = texts[0].name
    if len(texts) > 1:
        source += f" and {len(texts) - 1} more"
    first = next(filter(None, (text.first_block() for text in texts)), "")
    blocks = chain.from_iterable(text.blocks() for text in texts)
    layout = find_layout(first, partial(has_known_column, given=columns))
    if is_trainer_state(first):
        log = read_trainer_state(blocks, source)
    elif layout and (columns or (is_table(first, layout) and not has_step_lines([first], source))):
        log = read_table_log(blocks, layout, columns, run, source)
    elif columns and not optional_columns:
        name = next(iter(columns.values()))
        raise InputError(f"--columns is for tables, and no header in {source} has {name!r}.")
    else:
        _refuse_restart_loop(texts[0], first, source)
        jobs = [_ascii_blocks_of(list(files)) for _, files in groupby(texts, _job_number)]
        log = _read_console_output(jobs, first, source)
    damage = [finding for text in texts for finding in text.findings]
    return replace(log, findings=(*log.findings, *damage))


def _ascii_blocks_of(texts: Sequence[TextInput]) -> Iterator[str]:
    return chain.from_iterable(text.ascii_blocks() for text in texts)


def _job_number(text: TextInput) -> str | None:
    """The scheduler's number in a file's name. Files with none are taken to be of one job."""
    match = _JOB_NUMBER.search(PurePath(text.name).name)
    return match[0] if match else None


def has_step_lines(blocks: Iterable[str], source: str) -> bool:
    return any(_try_formats([[block]], source) for block in blocks)


def _try_formats(jobs: Iterable[Iterable[str]], source: str) -> list[FormatReader]:
    """Reads the text in every format at once, and returns those that have step lines, best first.

    Once a format has many, the log is taken to be of that one alone.
    """
    readers = [FormatReader(log_format, source) for log_format in FORMATS]
    for blocks in jobs:
        for block in blocks:
            _feed(readers, block)
            best = next((reader for reader in readers if reader.has_steps), None)
            if best and _is_decided(best):
                readers = [best]
        for reader in readers:
            reader.end_job()
    return [reader for reader in readers if reader.has_steps]


def _feed(readers: Sequence[FormatReader], block: str) -> None:
    if not block.isascii():
        block = as_ascii(block)
    if any(reader.format.reads_bars for reader in readers):
        block = with_empty_bars(block)
    markers = {reader.format.marker for reader in readers}
    present = {marker for marker in markers if marker in block}
    for reader in readers:
        reader.feed(block, reader.format.marker in present)


def _is_decided(reader: FormatReader) -> bool:
    if reader.format.is_progress_bar:
        # Any job may draw bars while it starts.
        return reader.step_line_count > _FRAMES_TO_DECIDE
    return reader.blocks_with_steps > _BLOCKS_TO_DECIDE


def _refuse_restart_loop(text: TextInput, first_block: str, source: str) -> None:
    """Count the starts of a job that keeps failing, before thousands of its headers are parsed."""
    for log_format in FORMATS:
        if log_format.is_progress_bar or log_format.marker not in first_block:
            continue
        starts = max(map(first_block.count, log_format.start_texts), default=0)
        if starts * _BLOCKS_AHEAD > MOST_STARTS:
            reader = FormatReader(log_format, source, reads_headers=False)
            for block in text.first_blocks(_BLOCKS_AHEAD):
                _feed([reader], block)


def _read_console_output(
    jobs: Iterable[Iterable[str]], first_block: str, source: str
) -> TrainingLog:
    readers = _try_formats(jobs, source)
    # Bars alone do not show whose log this is.
    names = [reader.format.name for reader in readers if not reader.format.is_progress_bar]
    for reader in readers:
        is_of_same_framework = reader.format.is_progress_bar or reader.format.name == names[0]
        if is_of_same_framework and (log := reader.finish()):
            return log
    if not names:
        bars = " Its progress bars are too short, or too often paused, to time." if readers else ""
        raise InputError(f"{source} {_why_no_log(first_block)}{bars}")
    raise InputError(
        f"{source} has too few step lines of {names[0]} to time a step. Give it again when the "
        "job has gone further."
    )


def _why_no_log(first_block: str) -> str:
    if not first_block.strip():
        return "is empty. Give a training log, a record or a trace."
    if '"schema"' in first_block[:100] and '"findings"' in first_block[:200]:
        return "is a saved report already. `flopsight compare` reads those."
    return (
        "is not a record, a trace or a counter dump, and has no step line from a framework that "
        f"flopsight reads. {CALC_HINT} If it is a table, name its columns with --columns, as in "
        "step_time=NAME."
    )
