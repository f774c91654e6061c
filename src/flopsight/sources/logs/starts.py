"""Splitting step lines at a job's restarts, and dropping the copies that other ranks print."""

from collections.abc import Callable

import numpy as np

from flopsight.core.arrays import Flags, Floats, Ints
from flopsight.core.errors import InputError
from flopsight.sources.logs.header import LogHeader
from flopsight.sources.logs.intervals import SpeedColumns, choose_columns
from flopsight.sources.logs.log import JobStart, LoggedSettings, TrainingLog
from flopsight.sources.logs.signs import objective
from flopsight.sources.logs.steady import StartSummarizer
from flopsight.sources.logs.step_lines import Rows, column_or_nan, row_count, select_rows

MOST_STARTS = 2000
_SHORT_START_LINES = 200
# A late line of another rank has about the time of its step. A restart's is later.
_RESTART_S = 2
_CLOCKS_DIFFER_S = 60
# With no timestamps, a line may be this many lines late and still be another rank's.
_LATE_LINES = 2.5
_NO_SETTINGS = LoggedSettings()
_NO_TIMESTAMPS = np.zeros(0)


def refuse_too_many_starts(count: int, source: str) -> None:
    if count > MOST_STARTS:
        raise InputError(
            f"the steps in {source} restart more than {MOST_STARTS:,} times. If it mixes several "
            "jobs' lines, give the lines of one job."
        )


class StartSplitter:
    """Takes a log's step lines in order, and summarises each start of a job by itself.

    A start begins where `begin` is called, or where the steps go back. `columns` are chosen from
    the first rows that show a speed.
    """

    def __init__(
        self,
        source: str,
        warm_up_steps: int = 1,
        describe_metrics: Callable[[LogHeader], LoggedSettings] = objective.describe_metrics,
    ) -> None:
        self.columns: SpeedColumns | None = None
        # Whether several ranks may print a step, so that one from far back may be a late copy.
        self.has_copies = True
        self._describe_metrics = describe_metrics
        self._source = source
        self._warm_up_steps = warm_up_steps
        # Each earlier start's lines, its header's settings and its lines of metrics.
        self._ended: list[tuple[StartSummarizer, LoggedSettings, LogHeader]] = []
        self._steps_per_line = np.inf
        # The rest is of the current start.
        self._summarizer: StartSummarizer | None = None
        self.settings = _NO_SETTINGS
        self._metrics_lines: dict[str, str] = {}
        self._header_timestamps = _NO_TIMESTAMPS
        self._began_at = np.nan
        self._highest_step = -1.0
        self._highest_step_at = np.nan

    def begin(
        self, settings: LoggedSettings = _NO_SETTINGS, header_timestamps: Floats = _NO_TIMESTAMPS
    ) -> None:
        """The next line is a start's first. What its header does not say is as it was."""
        if self._summarizer:
            # Short starts wait, so that a log with too many is refused before they are summed.
            if self._summarizer.pending_count > _SHORT_START_LINES:
                self._summarizer.finish()
            metrics = LogHeader("\n".join(self._metrics_lines.values()))
            self._ended.append((self._summarizer, self.settings, metrics))
        refuse_too_many_starts(len(self._ended), self._source)
        self._summarizer = None
        if settings not in (_NO_SETTINGS, self.settings):
            self.settings = settings.after(self.settings)
        self._header_timestamps = header_timestamps
        self._highest_step = -1.0
        self._highest_step_at = np.nan

    def end_job(self) -> None:
        """What follows is the output of another job, which may resume this one."""
        self.begin()
        self.settings = self.settings.without_signs()
        self._metrics_lines = {}

    def add_settings(self, settings: LoggedSettings) -> None:
        """Settings of the current start that were printed after its first step."""
        self.settings = self.settings.with_fallback(settings)

    def add_metrics(self, kind: str, line: str) -> None:
        """A line of metrics, which replaces the last of its kind."""
        self._metrics_lines[kind] = line

    def add(self, rows: Rows) -> None:
        columns = self.columns = self.columns or choose_columns(rows)
        if columns is None:
            return
        rows = select_rows(rows, columns.usable_rows(rows))
        while count := row_count(rows):
            kept: slice | Ints = slice(None)
            if columns.order:
                count, kept = self._advance(rows[columns.order], column_or_nan(rows, "at"))
            if count:
                self._summarizer = self._summarizer or StartSummarizer(
                    self._header_timestamps, columns, self._warm_up_steps
                )
                self._summarizer.add(select_rows(rows, kept))
            if count < row_count(rows):
                self.begin()
            rows = select_rows(rows, slice(count, None))

    def finish(self, framework: str) -> TrainingLog | None:
        """The log, if it has a steady step."""
        self.begin()
        starts: list[JobStart] = []
        for summarizer, settings, metrics in self._ended:
            start = summarizer.finish()
            start.settings = self._describe_metrics(metrics).with_fallback(settings)
            if start.steady_total.seconds > 0:
                starts.append(start)
        if not (starts and self.columns):
            return None
        return TrainingLog(
            source=self._source,
            framework=framework,
            rule=None,
            unit=self.columns.unit,
            timed=self.columns.timed,
            numbered=self.columns.numbered,
            per_step=self.columns.per_step,
            clocked=self.columns.clocked,
            starts=tuple(starts),
        )

    def _advance(self, steps: Floats, at: Floats) -> tuple[int, Ints]:
        """How many lines come before a restart, and which of those are the first of their step."""
        if self._highest_step < 0:
            self._began_at = float(at[0])
        # Entry 0 is the line with the highest step so far.
        steps = np.append(self._highest_step, steps)
        at = np.append(self._highest_step_at, at)
        highest = np.maximum.accumulate(steps)
        is_new = np.append(True, steps[1:] > highest[:-1])
        highest_at = at[np.maximum.accumulate(np.where(is_new, np.arange(len(steps)), 0))]
        strides = np.diff(steps[is_new & (steps >= 0)])
        if len(strides):
            self._steps_per_line = float(np.median(strides))

        is_restart = ~is_new & self._is_no_late_copy(highest - steps, at, at - highest_at)
        restarts = np.flatnonzero(is_restart[1:])
        count = int(restarts[0]) if len(restarts) else len(steps) - 1
        self._highest_step = highest[count]
        self._highest_step_at = highest_at[count]
        return count, np.flatnonzero(is_new[1 : count + 1])

    def _is_no_late_copy(self, steps_behind: Floats, at: Floats, later_s: Floats) -> Flags:
        """Whether a line of an old step cannot be another rank's.

        `steps_behind` and `later_s` compare it with the line that has the highest step so far.
        """
        is_far_behind = steps_behind > _LATE_LINES * self._steps_per_line
        by_clock = (steps_behind == 0) & (abs(later_s) > _CLOCKS_DIFFER_S)
        by_clock |= (steps_behind > 0) & (later_s > _RESTART_S)
        # A rank's output may come in blocks, but none of it is older than the start.
        by_clock |= is_far_behind & (at < self._began_at - _CLOCKS_DIFFER_S)
        if not self.has_copies:
            by_clock |= is_far_behind
        return np.where(np.isnan(later_s), is_far_behind, by_clock)
