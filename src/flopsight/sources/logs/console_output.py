"""Reading a framework's console output: its step lines, and what the text between them tells."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np

from flopsight.core.arrays import Floats, Ints
from flopsight.sources.logs import signs
from flopsight.sources.logs.header import HeaderBuffer, LogHeader
from flopsight.sources.logs.lines import Lines
from flopsight.sources.logs.log import (
    CHECKPOINT,
    EVALUATION,
    PROFILER,
    LoggedSettings,
    TrainingLog,
)
from flopsight.sources.logs.progress_bars import BarSplitter
from flopsight.sources.logs.quotes import without_quotes
from flopsight.sources.logs.starts import StartSplitter
from flopsight.sources.logs.step_lines import (
    LINE_KINDS,
    TIMESTAMP,
    LogFormat,
    Rows,
    column_or_nan,
    parse_fields,
    row_count,
    select_rows,
)

# Timestamps are read from this many lines at each end of a header.
_TIMESTAMP_LINES = 2000
# Of a block's lines of metrics of one kind, so many are looked at, evenly spread.
_METRICS_LINES = 20
_LONGEST_METRICS_LINE = 20_000
_DATE = re.compile(TIMESTAMP.pattern)


class FormatReader:
    """Reads a log as one format, a block at a time.

    In a block, `step_indices` are the indices of the step lines among all lines. Gap `i` is the
    text before step line `i`, and there is one more gap after the last.
    """

    def __init__(self, log_format: LogFormat, source: str, *, reads_headers: bool = True) -> None:
        self.format = log_format
        self._reads_headers = reads_headers
        self.step_line_count = 0
        self.blocks_with_steps = 0
        self._lines_of_earlier_jobs = 0
        self._splitter: StartSplitter | BarSplitter
        if log_format.is_progress_bar:
            self._splitter = BarSplitter(source, log_format.describe_metrics)
        else:
            self._splitter = StartSplitter(
                source, log_format.warm_up_steps, log_format.describe_metrics
            )
        self._has_metrics = False
        self._last_header: int | None = None
        self._last_settings = LoggedSettings()
        self._mark_texts = {
            LINE_KINDS.index(CHECKPOINT): log_format.checkpoint_texts,
            LINE_KINDS.index(EVALUATION): log_format.evaluation_texts,
            LINE_KINDS.index(PROFILER): log_format.profiler_texts,
        }
        # The gap since the last step line, which may span blocks, and what it has shown so far.
        self._gap = HeaderBuffer()
        self._gap_has_start = True
        self._gap_mark = 0

    @property
    def has_steps(self) -> bool:
        return self.step_line_count > 0

    def feed(self, text: str, has_marker: bool) -> None:
        if has_marker:
            text = self.format.prepare(text)
            lines = Lines(text)
            rows, step_indices = self._parse_step_lines(lines)
            if len(step_indices):
                rows["mark"] = self._marks(lines, step_indices)
                self._add_trailing_fields(rows, lines, step_indices)
                self._add_steps(rows, lines, step_indices)
                return
        self._extend_gap(text)

    def end_job(self) -> None:
        """Ends one job's files. Its header may be in a later one than its steps."""
        if self.step_line_count > self._lines_of_earlier_jobs:
            self._splitter.add_settings(self._settings(self._gap.header()))
            self._splitter.end_job()
        self._lines_of_earlier_jobs = self.step_line_count
        self._gap = HeaderBuffer()
        self._gap_has_start = True
        self._has_metrics = False

    def finish(self) -> TrainingLog | None:
        """The log, or None if it has too few step lines to time a step."""
        log = self._splitter.finish(self.format.name)
        return log and replace(
            log,
            framework=log.starts[-1].settings.framework or log.framework,
            rule=self.format.rule,
            has_partial_timer=self.format.has_partial_timer,
            batch_may_grow=self.format.batch_may_grow,
            findings=(*log.findings, *self.format.findings),
        )

    def _extend_gap(self, text: str) -> None:
        self._gap.add(text)
        for phrase in self.format.metrics_texts:
            if (position := text.rfind(phrase)) >= 0:
                line_start = text.rfind("\n", 0, position) + 1
                line = text[line_start : line_start + _LONGEST_METRICS_LINE].partition("\n")[0]
                self._add_metrics(phrase, line)
        if self.has_steps:
            self._gap_has_start |= any(phrase in text for phrase in self.format.start_texts)
            for mark, phrases in self._mark_texts.items():
                if any(phrase in text for phrase in phrases):
                    self._gap_mark = max(self._gap_mark, mark)

    def _parse_step_lines(self, lines: Lines) -> tuple[Rows, Ints]:
        indices = lines.holding(self.format.marker)
        marked = lines.select(indices)
        rows = parse_fields(self.format.fields, marked) | self.format.parse_columns(marked)
        rows = self.format.derive(rows)
        is_step = np.full(len(indices), row_count(rows) > 0)
        for name in self.format.requires:
            is_step &= np.isfinite(rows.get(name, np.nan))
        if is_step.all():
            return rows, indices
        return select_rows(rows, is_step), indices[is_step]

    def _marks(self, lines: Lines, step_indices: Ints) -> Floats:
        """The `mark` column. The last gap's mark is kept for the next block's first step line."""
        gap_marks = np.zeros(len(step_indices) + 1)
        for mark, phrases in self._mark_texts.items():
            gap_marks[np.searchsorted(step_indices, lines.holding(*phrases))] = mark
        gap_marks[0] = max(gap_marks[0], self._gap_mark)
        self._gap_mark = int(gap_marks[-1])
        return gap_marks[:-1]

    def _add_trailing_fields(self, rows: Rows, lines: Lines, step_indices: Ints) -> None:
        for marker, field in self.format.trailing_fields.items():
            if field.column in rows or not len(indices := lines.holding(marker)):
                continue
            parsed = parse_fields([field], lines.select(indices))
            # A line before the first step line gets index -1, the spare entry at the end.
            steps = np.searchsorted(step_indices, indices, "right") - 1
            values = np.full(len(step_indices) + 1, np.nan)
            values[steps] = parsed.get(field.column, np.nan)
            rows[field.column] = values[:-1]

    def _add_steps(self, rows: Rows, lines: Lines, step_indices: Ints) -> None:
        """Passes the rows on, beginning a start after each gap in which the job started."""
        start_lines = lines.holding(*self.format.start_texts)
        start_gaps = set(np.searchsorted(step_indices, start_lines).tolist())
        if self._gap_has_start:
            start_gaps.add(0)
        metrics = self._metrics_by_gap(lines, step_indices)
        last_gap = len(step_indices)
        # The steps go on in pieces, from each gap that has a start or metrics to the next.
        for gap, next_gap in pairwise(sorted(start_gaps | metrics.keys() | {0, last_gap})):
            self._read_gap(gap, lines, step_indices, metrics.get(gap, []))
            if gap in start_gaps:
                self._begin(lines[step_indices[gap]])
            steps = select_rows(rows, slice(gap, next_gap))
            self._splitter.add(self.format.apply_settings(steps, self._splitter.settings))
        self._read_gap(last_gap, lines, step_indices, metrics.get(last_gap, []))
        self.step_line_count += len(step_indices)
        self.blocks_with_steps += 1
        self._gap_has_start = last_gap in start_gaps

    def _metrics_by_gap(self, lines: Lines, step_indices: Ints) -> dict[int, list[tuple[str, int]]]:
        """Some of the lines of metrics, each as its kind's phrase and its index."""
        metrics = defaultdict(list)
        for phrase in self.format.metrics_texts:
            indices = lines.holding(phrase)
            if len(indices) > _METRICS_LINES:
                indices = indices[np.linspace(0, len(indices) - 1, _METRICS_LINES).astype(int)]
            # Metrics on a step's own line come after that step.
            gaps = np.searchsorted(step_indices, indices, "right")
            for gap, index in zip(gaps.tolist(), indices.tolist(), strict=True):
                metrics[gap].append((phrase, index))
        return metrics

    def _read_gap(
        self, gap: int, lines: Lines, step_indices: Ints, metrics: list[tuple[str, int]]
    ) -> None:
        """Puts a gap's text in `_gap`, and passes on its lines of metrics.

        A block's first gap began in an earlier block.
        """
        first_line = 0
        if gap > 0:
            self._gap = HeaderBuffer()
            # Buffered output goes on in a progress bar's line.
            first_line = step_indices[gap - 1] + (0 if self.format.is_progress_bar else 1)
        end = step_indices[gap] if gap < len(step_indices) else len(lines)
        self._gap.add(lines.text_of(first_line, end))
        if metrics and not self._has_metrics:
            # Buffered output comes late, with the first line of metrics, and may hold settings.
            self._splitter.add_settings(self._settings(self._gap.header()))
            self._has_metrics = True
        for phrase, index in metrics:
            self._add_metrics(phrase, lines[index])

    def _add_metrics(self, phrase: str, line: str) -> None:
        line = without_quotes(line[:_LONGEST_METRICS_LINE]).possible
        if phrase in line:
            self._splitter.add_metrics(phrase, line)

    def _begin(self, first_step_line: str) -> None:
        if not self._reads_headers:
            self._splitter.begin(LoggedSettings(), np.zeros(0))
            return
        header = self._gap.header()
        self._splitter.begin(self._settings(header), self._timestamps(header))
        if not self.format.is_progress_bar:
            self._add_metrics(self.format.marker, first_step_line)

    def _settings(self, header: LogHeader) -> LoggedSettings:
        """A job that starts again and again prints the same header, but for its dates."""
        undated = hash(_DATE.sub("", header.text))
        if undated != self._last_header:
            self._last_header = undated
            self._last_settings = signs.describe_header(self.format.describe, header.text)
        return self._last_settings

    def _timestamps(self, header: LogHeader) -> Floats:
        lines = header.text.split("\n", _TIMESTAMP_LINES)[:_TIMESTAMP_LINES]
        lines += header.text.rsplit("\n", _TIMESTAMP_LINES)[1:]
        fields = [field for field in self.format.fields if field.column == "at"]
        return column_or_nan(parse_fields(fields, Lines("\n".join(lines))), "at")
