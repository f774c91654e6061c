"""How a framework's step lines are described, and parsed into columns of numbers.

What a line lacks is NaN.

| column | holds |
|---|---|
| `step` | The step's number |
| `at`, `clock`, `elapsed` | A timestamp; wall seconds since the start; the same of steps alone |
| `total`, `remaining_s` | A progress bar's last step, and its estimate of the time to that |
| `pause_s` | The part of `clock` since the last line that the log shows to be an evaluation |
| `step_s` | Seconds for one step |
| `tokens`, `sequences`, `seq_len` | The size of one global step |
| `tokens_seen`, `sequences_seen` | Their running totals |
| `tokens_per_s`, `device_tokens_per_s`, `sequences_per_s` | Rates; with `mean_`, since the start |
| `tflops`, `mfu`, `loss_tokens` | The framework's own figures |
| `step_mfu` | The MFU of this step alone, where `mfu` is a running mean |
| `devices` | Their number, where a line has both the rate of all and that of one |
| `generation_share`, `update_share` | The shares of an RL step that generate, and that train |
| `forward_passes` | An RL step's passes with no gradient; NaN if other models run in it |
| `mark` | What was printed since the last step line: an index of `LINE_KINDS` |
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flopsight.core.arrays import Flags, Floats, Ints
from flopsight.core.finding import Finding
from flopsight.sources.durations import parse_duration
from flopsight.sources.logs.header import LogHeader
from flopsight.sources.logs.lines import Lines
from flopsight.sources.logs.log import (
    BETWEEN,
    CHECKPOINT,
    EVALUATION,
    PROFILER,
    STALL,
    WARM_UP,
    LoggedSettings,
)
from flopsight.sources.logs.signs import objective
from flopsight.sources.table_cells import convert_each, parse_floats

# Columns of one length, by their names above. Each row is a step line.
Rows = dict[str, Floats]

# Index 0 is a plain line.
LINE_KINDS = (BETWEEN, CHECKPOINT, EVALUATION, PROFILER, WARM_UP, STALL)
NUMBER = r"(\d{1,20}(?:\.\d{0,20})?(?:[eE][+-]?\d{1,2})?)"
WITH_COMMAS = r"(\d[\d,]{0,20}(?:\.\d{1,9})?)"
# A progress bar's time so far, for `parse_clock`.
BAR_CLOCK = r" \[(\d[\d:]{4,10})<"
# Only the median of these is used, so of many lines a sample is enough.
_SAMPLED_COLUMNS = ("tflops", "mfu", "seq_len", "loss_tokens", "remaining_s")
_MANY_LINES, _SAMPLE_LINES, _LATER_SAMPLE_LINES = 2000, 200, 100


def parse_with_commas(texts: Sequence[str]) -> Floats:
    """Numbers such as 12,345.6."""
    return parse_floats(" ".join(texts).replace(",", "").split(" "))


def parse_clock(texts: Sequence[str]) -> Floats:
    """Times such as 01:23 or 1:01:23 as seconds."""
    if not all(texts):
        texts = [text or "-1" for text in texts]
    # Without its colons, each is one number whose digits are HHMMSS. That is fast to read.
    digits = np.fromstring(" ".join(texts).replace(":", ""), np.int64, sep=" ")
    seconds = digits // 10_000 * 3600 + digits // 100 % 100 * 60 + digits % 100
    return np.where(digits < 0, np.nan, seconds)


def parse_durations(texts: Sequence[str]) -> Floats:
    """Times such as `1d 2h 3m 4s` or `1 day, 2:03:04` as seconds."""
    return np.array(list(map(parse_duration, texts)), float)


def parse_dates(texts: Sequence[str]) -> Floats:
    """ISO dates as seconds since 1970."""
    texts = [text.replace(",", ".") for text in texts]
    try:
        dates = np.array(texts, "datetime64[us]")
    except ValueError:
        dates = np.array(convert_each(np.datetime64, texts, "NaT"), "datetime64[us]")
    return np.asarray((dates - np.datetime64(0, "s")) / np.timedelta64(1, "s"), float)


class LineField(NamedTuple):
    """A number in a step line. `pattern` has one group, and is fastest if it begins with text."""

    column: str
    pattern: str
    scale: float = 1.0
    parse: Callable[[Sequence[str]], Floats] = parse_floats


TIMESTAMP = LineField(
    "at", r"(20\d\d-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{1,6})?)", parse=parse_dates
)


@dataclass(frozen=True, kw_only=True)
class LogFormat:
    """A framework's output. A step line holds `marker`, and has all the columns in `requires`.

    Characters outside ASCII are removed before a format sees the text.
    """

    name: str
    # The convention that the framework counts FLOPs by.
    rule: str | None = None
    marker: str
    fields: tuple[LineField, ...]
    # Gives further columns, which are faster to read together than as fields.
    parse_columns: Callable[[Lines], Rows] = lambda lines: {}
    requires: tuple[str, ...]
    describe: Callable[[LogHeader], LoggedSettings]
    # What the job prints when it starts, evaluates, saves or writes a profile.
    start_texts: tuple[str, ...] = ()
    evaluation_texts: tuple[str, ...] = ()
    checkpoint_texts: tuple[str, ...] = ()
    profiler_texts: tuple[str, ...] = ()
    # What marks the other lines of metrics. The last line of each kind, and a start's first step
    # line, go to `describe_metrics`.
    metrics_texts: tuple[str, ...] = ()
    describe_metrics: Callable[[LogHeader], LoggedSettings] = objective.describe_metrics
    # Fields that stand on a line of their own after their step's, by that line's marker.
    trailing_fields: Mapping[str, LineField] = field(default_factory=dict)
    # So many steps at the start never count.
    warm_up_steps: int = 1
    # These change the text before it is parsed, and the columns afterwards.
    prepare: Callable[[str], str] = lambda text: text
    derive: Callable[[Rows], Rows] = lambda rows: rows
    # This changes the columns of one start, by what its header says.
    apply_settings: Callable[[Rows, LoggedSettings], Rows] = lambda rows, settings: rows
    # Whether a step line is a frame of a progress bar, which other bars' frames may interrupt.
    is_progress_bar: bool = False
    # Whether any of its fields is in the frames of a tqdm bar.
    reads_bars: bool = False
    # These two become the `TrainingLog`'s.
    has_partial_timer: bool = False
    batch_may_grow: bool = False
    findings: tuple[Finding, ...] = ()


def parse_fields(fields: Sequence[LineField], lines: Lines) -> Rows:
    """The columns of `lines`. Of two fields with one column, the second fills the first's gaps."""
    sampled = np.arange(len(lines))
    if len(lines) > _MANY_LINES:
        # The later ones are for a job that starts again among these lines.
        later = np.linspace(_SAMPLE_LINES, len(lines) - 1, _LATER_SAMPLE_LINES).astype(np.int64)
        sampled = np.append(sampled[:_SAMPLE_LINES], later)
    sample = lines.select(sampled)
    rows = Rows()
    for column, pattern, scale, parse in fields:
        regex = re.compile(pattern, re.ASCII)
        is_complete = column in rows and not np.isnan(rows[column]).any()
        first = None if is_complete else regex.search(sample.text)
        if first is None:
            continue
        values = np.full(len(lines), np.nan)
        if len(lines) > _MANY_LINES and _is_in_every_line(first, lines):
            values[:] = parse([first[1]])
        elif column in _SAMPLED_COLUMNS:
            values[sampled] = parse(_search_each(regex, sample))
        else:
            # One search of all the text is faster, and serves if each line has one match.
            texts = regex.findall(lines.text)
            values = parse(texts if len(texts) == len(lines) else _search_each(regex, lines))
        values = values * scale
        if column in rows:
            values = np.where(np.isnan(rows[column]), values, rows[column])
        rows[column] = values
    return rows


def _is_in_every_line(match: re.Match[str], lines: Lines) -> bool:
    """Whether a field never changes, which is far faster to see than to read it from each line."""
    with_next_character = match.string[match.start() : match.end() + 1]
    is_repeated = match.string.count(with_next_character) >= _SAMPLE_LINES
    return is_repeated and lines.text.count(with_next_character) == len(lines)


def _search_each(regex: re.Pattern[str], lines: Lines) -> list[str]:
    return [match[1] if match else "" for match in map(regex.search, lines)]


def with_evaluation_times(rows: Rows) -> Rows:
    """Adds `pause_s`, for logs whose evaluations have a line with `evaluated_step` and `clock`."""
    evaluated = rows.pop("evaluated_step", None)
    if evaluated is not None and rows.keys() >= {"step", "clock"}:
        follows_its_step = evaluated[1:] == np.fmax(rows["step"], evaluated)[:-1]
        so_far_s = np.cumsum(np.where(follows_its_step, np.diff(rows["clock"]), 0), dtype=float)
        is_step = np.isfinite(rows["step"])
        rows["pause_s"] = np.zeros(len(is_step))
        rows["pause_s"][is_step] = np.diff(np.append(0, so_far_s)[is_step], prepend=0)
    return rows


def row_count(rows: Rows) -> int:
    return len(next(iter(rows.values()), ()))


def column_or_nan(rows: Rows, name: str) -> Floats:
    return rows[name] if name in rows else np.full(row_count(rows), np.nan)


def select_rows(rows: Rows, selection: slice | Flags | Ints) -> Rows:
    return {name: column[selection] for name, column in rows.items()}


def concatenate_rows(parts: Sequence[Rows]) -> Rows:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: np.concatenate([column_or_nan(part, name) for part in parts]) for name in names}
