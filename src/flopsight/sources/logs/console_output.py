"""Reading a framework's console output: its step lines, and what the text between them tells."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, pairwise

import numpy as np

from flopsight.core.arrays import Floats, Ints
from flopsight.sources.logs.header import HeaderBuffer, LogHeader
from flopsight.sources.logs.log import CHECKPOINT, EVALUATION, LoggedSettings, TrainingLog
from flopsight.sources.logs.starts import StartSplitter
from flopsight.sources.logs.step_lines import (
    LINE_KINDS,
    LogFormat,
    Rows,
    column_or_nan,
    parse_fields,
    row_count,
    select_rows,
)

# Timestamps are read from this many lines at each end of a header.
_TIMESTAMP_LINES = 2000


class FormatReader:
    """Reads a log as one format, a block at a time.

    In a block, `step_indices` are the indices of the step lines among all lines. Gap `i` is the
    text before step line `i`, and there is one more gap after the last.
    """

    def __init__(self, log_format: LogFormat, source: str) -> None:
        self.format = log_format
        self.has_steps = False
        self._splitter = StartSplitter(source, log_format.warm_up_steps)
        self._mark_texts = {
            LINE_KINDS.index(CHECKPOINT): log_format.checkpoint_texts,
            LINE_KINDS.index(EVALUATION): log_format.evaluation_texts,
        }
        # The gap since the last step line, which may span blocks, and what it has shown so far.
        self._gap = HeaderBuffer()
        self._gap_has_start = True
        self._gap_mark = 0

    def feed(self, text: str) -> None:
        if self.format.marker in text:
            text = self.format.prepare(text)
            lines = text.split("\n")
            rows, step_indices = self._parse_step_lines(lines)
            if len(step_indices):
                rows["mark"] = self._marks(text, step_indices)
                self._add_trailing_fields(rows, text, lines, step_indices)
                self._add_steps(rows, text, lines, step_indices)
                return
        self._extend_gap(text)

    def finish(self) -> TrainingLog | None:
        """The log, or None if it has too few step lines to time a step."""
        log = self._splitter.finish(self.format.name, self._facts(self._gap.header()))
        return log and replace(log, rule=self.format.rule, findings=self.format.findings)

    def _extend_gap(self, text: str) -> None:
        self._gap.add(text)
        if self.has_steps:
            self._gap_has_start |= any(phrase in text for phrase in self.format.start_texts)
            for mark, phrases in self._mark_texts.items():
                if any(phrase in text for phrase in phrases):
                    self._gap_mark = max(self._gap_mark, mark)

    def _parse_step_lines(self, lines: list[str]) -> tuple[Rows, Ints]:
        marker = self.format.marker
        has_marker = [marker in line for line in lines]
        indices = np.flatnonzero(np.frombuffer(bytes(has_marker), bool))
        rows = parse_fields(self.format.fields, list(compress(lines, has_marker)))
        rows = self.format.derive(rows)
        is_step = np.full(len(indices), row_count(rows) > 0)
        for name in self.format.requires:
            is_step &= np.isfinite(rows.get(name, np.nan))
        if is_step.all():
            return rows, indices
        return select_rows(rows, is_step), indices[is_step]

    def _marks(self, text: str, step_indices: Ints) -> Floats:
        """The `mark` column. The last gap's mark is kept for the next block's first step line."""
        gap_marks = np.zeros(len(step_indices) + 1)
        for mark, phrases in self._mark_texts.items():
            gap_marks[np.searchsorted(step_indices, _lines_with(text, phrases))] = mark
        gap_marks[0] = max(gap_marks[0], self._gap_mark)
        self._gap_mark = int(gap_marks[-1])
        return gap_marks[:-1]

    def _add_trailing_fields(
        self, rows: Rows, text: str, lines: list[str], step_indices: Ints
    ) -> None:
        for marker, field in self.format.trailing_fields.items():
            if field.column in rows or not len(indices := _lines_with(text, [marker])):
                continue
            parsed = parse_fields([field], [lines[index] for index in indices])
            # A line before the first step line gets index -1, the spare entry at the end.
            steps = np.searchsorted(step_indices, indices, "right") - 1
            values = np.full(len(step_indices) + 1, np.nan)
            values[steps] = parsed.get(field.column, np.nan)
            rows[field.column] = values[:-1]

    def _add_steps(self, rows: Rows, text: str, lines: list[str], step_indices: Ints) -> None:
        """Passes the rows on, beginning a start after each gap in which the job started."""
        start_lines = _lines_with(text, self.format.start_texts)
        start_gaps = set(np.searchsorted(step_indices, start_lines).tolist())
        if self._gap_has_start:
            start_gaps.add(0)
        for first, end in pairwise(sorted(start_gaps | {0, len(step_indices)})):
            if first in start_gaps:
                first_line = 0
                if first > 0:
                    self._gap = HeaderBuffer()
                    first_line = step_indices[first - 1] + 1
                self._gap.add("\n".join(lines[first_line : step_indices[first]]))
                header = self._gap.header()
                self._splitter.begin(self._facts(header), self._timestamps(header))
            self._splitter.add(select_rows(rows, slice(first, end)))
        self.has_steps = True
        self._gap_has_start = len(step_indices) in start_gaps
        self._gap = HeaderBuffer()
        self._gap.add("\n".join(lines[step_indices[-1] + 1 :]))

    def _facts(self, header: LogHeader) -> LoggedSettings:
        return self.format.describe(header).with_fallback(header.common_facts())

    def _timestamps(self, header: LogHeader) -> Floats:
        lines = header.text.split("\n", _TIMESTAMP_LINES)[:_TIMESTAMP_LINES]
        lines += header.text.rsplit("\n", _TIMESTAMP_LINES)[1:]
        fields = [field for field in self.format.fields if field.column == "at"]
        return column_or_nan(parse_fields(fields, lines), "at")


def _lines_with(text: str, phrases: Sequence[str]) -> Ints:
    """The indices of the lines that hold each phrase. This is faster than testing every line."""
    indices = []
    for phrase in phrases:
        line_index = counted_to = 0
        position = text.find(phrase)
        while position >= 0:
            line_index += text.count("\n", counted_to, position)
            indices.append(line_index)
            counted_to = position
            next_line = text.find("\n", position) + 1 or len(text)
            position = text.find(phrase, next_line)
    return np.array(indices, np.int64)
