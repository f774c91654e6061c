"""Finding the training bar among a log's progress bars, and taking the steps from its frames.

The Hugging Face Trainer draws one bar for training and one for each evaluation, and none has a
description. An evaluation's bar may come before the training bar, inside it, or after it. A frame
is a row with `step`, `total` and `clock`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from flopsight.core.arrays import Floats
from flopsight.core.errors import InputError
from flopsight.core.finding_codes import Code
from flopsight.sources.logs.bar_frames import (
    CLOCK_ERROR_S,
    EVALUATION_MARK,
    count_turns,
    first_frames,
    without_inner_bars,
    without_lone_redraws,
)
from flopsight.sources.logs.header import LogHeader
from flopsight.sources.logs.intervals import SpeedColumns
from flopsight.sources.logs.log import (
    JobStart,
    LoggedSettings,
    TrainerSummary,
    TrainingLog,
)
from flopsight.sources.logs.starts import MOST_STARTS, StartSplitter, refuse_too_many_starts
from flopsight.sources.logs.step_lines import (
    Rows,
    column_or_nan,
    row_count,
    select_rows,
)

# Only so many of the latest bars can still be drawn on.
_OPEN_BARS = 4
_FIRST_FRAMES = 200
_SHORT_BAR_FRAMES = 200
# Bars that take turns more often than this are being drawn at once.
_MOST_TURNS = 3
# A product of two of the summary's figures, which have four digits, may be this far off.
_SUMMARY_ERROR = 0.002
# The summary rounds its rates to three decimals.
_RATE_ROUNDING = 0.0005
# A shorter bar is too coarse, so the summary's time is better.
_SHORTEST_BAR_S = 5
# With no other sign, a bar is training's if every other takes under this share of its time.
_MOST_OTHER_BAR_SHARE = 0.1
# A bar was resumed if, at the pace that it shows, its time holds fewer of its steps than this.
_LEAST_OWN_SHARE = 0.8


def _splitter(source: str) -> StartSplitter:
    splitter = StartSplitter(source)
    splitter.columns = SpeedColumns(time="clock", work=None, order="step", wall="clock")
    return splitter


class _Bar:
    """One progress bar, from its first frame to its latest."""

    def __init__(self, frames: Rows, settings: LoggedSettings, source: str) -> None:
        self.settings = settings
        self.total = float(frames["total"][0])
        self.first_clock = self.clock = float(frames["clock"][0])
        self.first_step: float | None = None
        self.step = 0.0
        self._first_remaining_s = float(column_or_nan(frames, "remaining_s")[0])
        self.is_announced_evaluation = frames["mark"][0] == EVALUATION_MARK
        # Whether another bar or a loss was printed while this one was being drawn.
        self.was_interrupted = False
        # A line that is printed to another stream still has the bar drawn again.
        self.was_redrawn = False
        # Each kind's last line of metrics, and this bar's step when that came.
        self.metrics_lines: dict[str, str] = {}
        self.metrics_step = 0.0
        self.early_metrics_lines: dict[str, str] = {}
        self._pending_mark = 0.0
        # A short bar's frames wait, since most such bars are evaluations and are dropped unread.
        self._waiting: list[Rows] = []
        self.log: TrainingLog | None = None
        self._source = source
        self._steps: StartSplitter | None = _splitter(source)
        self._last_read_step = 0.0
        self._last_step_clock = -1.0
        self._has_fast_steps = False
        self.frame_count = 0

    def continues_with(self, frames: Rows, after_s: float) -> bool:
        """Whether these frames may be its next, if at least `after_s` have passed."""
        total, step, clock = (frames[name][0] for name in ("total", "step", "clock"))
        return bool(total == self.total and step >= self.step and clock >= self.clock + after_s)

    def first_frame_after(self, inner: "_Bar", frames: Rows) -> int | None:
        """The index of its own next frame among those that seem to be `inner`'s.

        Where an evaluation has as many batches as training has steps, only the clock shows that
        frame: it jumps ahead by the time that this bar had run before.
        """
        if inner.total != self.total or self.clock < _SHORTEST_BAR_S or not self.step:
            return None
        step_s = self.clock / self.step
        extra_steps = frames["step"] - self.step
        extra_s = np.diff(frames["clock"], prepend=inner.clock) - self.clock
        is_own = (extra_steps >= 0) & (extra_steps <= 1 + 1 / step_s)
        is_own &= (extra_s >= -CLOCK_ERROR_S) & (extra_s <= CLOCK_ERROR_S + self.clock / 2)
        # A first frame shows a restart's loading time, and no evaluation comes before it.
        is_own &= np.append(inner.step, frames["step"][:-1]) > 0
        return int(is_own.argmax()) if is_own.any() else None

    def add(self, frames: Rows) -> None:
        self.frame_count += row_count(frames)
        self.step, self.clock = float(frames["step"][-1]), float(frames["clock"][-1])
        # A copy, so that the frames do not keep their whole block in memory.
        self._waiting.append({name: frames[name].copy() for name in ("step", "clock", "mark")})
        if self.frame_count > _SHORT_BAR_FRAMES:
            self._read_waiting()

    def note_evaluation(self) -> None:
        """Another bar was drawn since its last frame."""
        self._read_waiting()
        self._pending_mark = EVALUATION_MARK
        self.was_interrupted = True

    def _read_waiting(self) -> None:
        for frames in self._waiting:
            self._read(frames)
        self._waiting.clear()

    def _read(self, frames: Rows) -> None:
        """Keeps a step's first frame. Of fast steps, it keeps the first in each second."""
        step, clock, marks = frames["step"], frames["clock"], frames["mark"]
        is_new = np.diff(step, prepend=self._last_read_step) > 0
        self.was_redrawn |= bool((~is_new & (step > 0) & (step < self.total)).any())
        kept = np.flatnonzero(is_new)
        self._last_read_step = float(step[-1])
        if len(kept):
            is_new_second = np.diff(clock[kept], prepend=self._last_step_clock) > 0
            self._last_step_clock = float(clock[kept[-1]])
            self._has_fast_steps |= not is_new_second.all()
            kept = kept[is_new_second | (step[kept] == self.total)]
        # A frame that is kept takes the marks of those that were dropped before it.
        marks = np.append(marks, 0)
        marks[0] = max(marks[0], self._pending_mark)
        marks = np.maximum.reduceat(marks, np.append(0, kept + 1))
        if self._has_fast_steps:
            # The frame after a pause comes late in its second, so the next one shows the rest.
            marks[1:] = np.maximum(marks[1:], marks[:-1])
        self._pending_mark = float(marks[-1])
        if len(kept) and self._steps:
            self.first_step = self.first_step or float(step[kept[0]])
            self._steps.add({"step": step[kept], "clock": clock[kept], "mark": marks[:-1]})

    def close(self) -> None:
        """Summarises its steps as `log`, and frees the frames."""
        if self._steps:
            self._read_waiting()
            if self.first_step == self.step and not self.is_finished:
                self._steps = self._steps_of_lone_frame()
            self.log = self._steps.finish("")
            self._steps = None

    def _steps_of_lone_frame(self) -> StartSplitter:
        """A terminal keeps only a bar's last frame. Its estimate shows if the job was resumed."""
        steps = _splitter(self._source)
        step_s = self._first_remaining_s / (self.total - self.step)
        own_steps = round(self.clock / step_s) if step_s > 0 else self.step
        rows = [(self.step, self.clock)]
        if own_steps < _LEAST_OWN_SHARE * self.step:
            rows.insert(0, (self.step - own_steps, 0))
        step, clock = np.array(rows).T
        steps.add({"step": step, "clock": clock})
        return steps

    def has_pace(self, has_summary: bool) -> bool:
        """Whether it times the steps better than the Trainer's summary, if there is one.

        The steps of a finished bar's only frame may be a resumed job's.
        """
        if self.first_step == self.step and self.is_finished:
            return not (has_summary or self.settings.resumed_step)
        return self.clock >= _SHORTEST_BAR_S or not has_summary

    @property
    def is_finished(self) -> bool:
        return self.step >= self.total

    @property
    def is_at_its_end(self) -> bool:
        """Whether under a second remains. A fast bar's last steps are drawn only as it closes."""
        return self.is_finished or (self.total - self.step) * self.clock < self.step

    @property
    def resumed_step(self) -> float:
        """The steps that were done before it. A resumed bar jumps over them."""
        return self.log.starts[0].steps_before if self.log else 0


class BarSplitter:
    """Takes frames as a `StartSplitter` takes step lines. Each training bar is one start."""

    def __init__(
        self, source: str, describe_metrics: Callable[[LogHeader], LoggedSettings]
    ) -> None:
        self.settings = LoggedSettings()
        self._source = source
        self._describe_metrics = describe_metrics
        # The bars that are not inside another, as far as is known.
        self._bars: list[_Bar] = []
        self._earlier_jobs_bars = 0
        self._turns = 0
        # Those that came before the job's first bar, as when its `.out` is before its `.err`.
        self._early_metrics_lines: dict[str, str] = {}

    def begin(self, settings: LoggedSettings, header_timestamps: Floats) -> None:
        self.settings = settings.after(self.settings)

    def end_job(self) -> None:
        self.settings = self.settings.without_signs()
        self._earlier_jobs_bars = len(self._bars)
        self._early_metrics_lines = {}

    def add_settings(self, settings: LoggedSettings) -> None:
        self.settings = self.settings.with_fallback(settings)
        for bar in self._bars[self._earlier_jobs_bars :]:
            bar.settings = bar.settings.with_fallback(settings)

    def add_metrics(self, kind: str, line: str) -> None:
        if len(self._bars) == self._earlier_jobs_bars:
            self._early_metrics_lines[kind] = line
            return
        bar = self._bars[-1]
        bar.metrics_lines[kind] = line
        bar.metrics_step = bar.step
        bar.was_interrupted |= not bar.is_at_its_end

    def add(self, rows: Rows) -> None:
        rows = without_lone_redraws(rows)
        self._turns += count_turns(rows)
        if self._turns > _MOST_TURNS:
            return  # `finish` refuses it, unless the log is of another format.
        # The first frames may show which bar the others lie inside.
        self._add(select_rows(rows, slice(_FIRST_FRAMES)))
        if row_count(rows) > _FIRST_FRAMES:
            self._add(select_rows(rows, slice(_FIRST_FRAMES, None)))

    def _add(self, rows: Rows) -> None:
        open_bars = reversed(self._bars[-_OPEN_BARS:])
        if training := next((bar for bar in open_bars if bar.was_interrupted), None):
            rows = without_inner_bars(rows, training.total)
        for first, end in pairwise([*first_frames(rows).tolist(), row_count(rows)]):
            if len(self._bars) > MOST_STARTS:
                return  # `finish` refuses it, unless the log is of another format.
            frames = select_rows(rows, slice(first, end))
            self._add_run(frames)

    def _add_run(self, frames: Rows) -> None:
        """Adds frames that follow each other. An evaluation's may run on into the outer bar's."""
        bar = self._bar_of(frames)
        outer = self._bars[-2] if len(self._bars) > 1 else None
        back_at = outer.first_frame_after(bar, frames) if outer else None
        if outer is None or back_at is None:
            bar.add(frames)
            return
        self._drop_inner_bar(outer)
        outer.add(select_rows(frames, slice(back_at, None)))

    def _drop_inner_bar(self, outer: _Bar) -> None:
        outer.metrics_lines |= self._bars.pop().metrics_lines
        outer.note_evaluation()

    def _bar_of(self, frames: Rows) -> _Bar:
        """The bar that the frames continue, or a new one. Bars that came between were inside it."""
        inner_s = 0.0
        for depth, bar in enumerate(reversed(self._bars[-_OPEN_BARS:])):
            if bar.continues_with(frames, max(0, inner_s - CLOCK_ERROR_S)):
                for _ in range(depth):
                    self._drop_inner_bar(bar)
                return bar
            inner_s = max(inner_s, bar.clock - bar.first_clock)
        # Short bars wait, so that a log with too many is refused before they are summed.
        if (
            len(self._bars) >= _OPEN_BARS
            and self._bars[-_OPEN_BARS].frame_count > _SHORT_BAR_FRAMES
        ):
            self._bars[-_OPEN_BARS].close()
        self._bars.append(_Bar(frames, self.settings, self._source))
        self._bars[-1].early_metrics_lines = self._early_metrics_lines
        return self._bars[-1]

    def finish(self, framework: str) -> TrainingLog | None:
        """The log of the training bars, if there are any."""
        if self._turns > _MOST_TURNS:
            raise InputError(
                f"{self._source} has several progress bars of one length that are drawn at once, "
                "as by two jobs or ranks. Give the output of one of them."
            )
        refuse_too_many_starts(len(self._bars), self._source)
        for bar in self._bars:
            bar.close()
        lines = [bar.early_metrics_lines | bar.metrics_lines for bar in self._bars]
        summaries = list(filter(None, (self._describe(each).summary for each in lines if each)))
        timed = [bar for bar in self._bars if bar.log and bar.has_pace(bool(summaries))]
        training = _training_bars(timed, summaries, self._source)
        starts = [self._start_of(bar, training, summaries) for bar in training]
        if not (training and training[-1].log):
            return None
        findings = []
        last = training[-1]
        if not (any(lines) or last.settings.total_steps):
            findings.append(
                Code.BAR_READ.finding(
                    # A bar that nothing else came between may as well be that of preparing data.
                    severity="info" if last.was_interrupted or last.was_redrawn else "warning",
                    message=f"The speed is from a progress bar of {last.total:,.0f} steps, "
                    "which are assumed to be the Trainer's optimizer steps.",
                    action="Check that it is training's bar. If it counts micro-batches, give the "
                    "size of one micro-batch as --global-batch.",
                )
            )
        return replace(
            training[-1].log, framework=framework, starts=tuple(starts), findings=tuple(findings)
        )

    def _describe(self, metrics_lines: dict[str, str]) -> LoggedSettings:
        return self._describe_metrics(LogHeader("\n".join(metrics_lines.values())))

    def _start_of(
        self, bar: _Bar, training: Sequence[_Bar], summaries: Sequence[TrainerSummary]
    ) -> JobStart:
        """A training bar's steps, with what its lines of metrics say.

        Buffered lines come late, so those beside the evaluations that follow it are its own too.
        """
        assert bar.log
        lines = bar.early_metrics_lines | bar.metrics_lines
        metrics_step = bar.metrics_step if bar.metrics_lines else bar.step
        for later in self._bars[self._bars.index(bar) + 1 :]:
            if later in training:
                break
            if later.metrics_lines:
                lines |= later.metrics_lines
                metrics_step = bar.step
        metrics = self._describe(lines)
        settings = replace(metrics, counted_tokens=_step_tokens(metrics, bar, metrics_step))
        settings = settings.with_fallback(bar.settings)
        start = bar.log.starts[0]
        start.settings = replace(settings, sequences=settings.sequences or _batch(bar, summaries))
        return start


def _training_bars(
    bars: Sequence[_Bar], summaries: Sequence[TrainerSummary], source: str
) -> list[_Bar]:
    """The bars that the log shows to be of training."""
    bars = [bar for bar in bars if bar.was_interrupted or not bar.is_announced_evaluation]
    certain = [
        bar
        for bar in bars
        if bar.was_interrupted or bar.total == bar.settings.total_steps or _batch(bar, summaries)
    ]
    if bars and not (certain or summaries):
        certain = [bar for bar in bars if bar.was_redrawn] or _only_long_bar(bars, source)
    # A job that is resumed, or that was stopped early, has another bar of the same length.
    totals = {bar.total for bar in certain}
    return [
        bar
        for bar in bars
        if bar in certain or (bar.total in totals and (bar.resumed_step or not bar.is_finished))
    ]


def _only_long_bar(bars: Sequence[_Bar], source: str) -> list[_Bar]:
    longest = max(bars, key=lambda bar: bar.clock)
    totals = {bar.total for bar in bars if bar.clock >= longest.clock * _MOST_OTHER_BAR_SHARE}
    if len(totals) > 1:
        listed = ", ".join(f"{total:,.0f}" for total in sorted(totals)[:5])
        raise InputError(
            f"{source} has progress bars of {listed} steps, and nothing shows which one is for "
            "training. Give the job's standard output too."
        )
    return [longest]


def _batch(bar: _Bar, summaries: Sequence[TrainerSummary]) -> float | None:
    """The samples in a step, by the Trainer's summary whose time is the bar's."""
    for summary in summaries:
        if abs(summary.runtime_s - bar.clock) <= CLOCK_ERROR_S + _SUMMARY_ERROR * bar.clock:
            # Older releases count the whole schedule's samples, and newer ones those of this start.
            candidates = bar.total, bar.step - bar.resumed_step
            batch = summary.samples / min(candidates, key=lambda steps: abs(steps - summary.steps))
            error = _SUMMARY_ERROR + _RATE_ROUNDING * summary.runtime_s / summary.samples
            return round(batch) if abs(round(batch) / batch - 1) < error else batch
    return None


def _step_tokens(metrics: LoggedSettings, bar: _Bar, step: float) -> float | None:
    """The mean tokens of a step, by the running total that was printed at `step`."""
    if metrics.token_total is None:
        return None
    steps = step if metrics.token_total.survives_resume else step - bar.resumed_step
    return metrics.token_total.tokens / steps if steps > 0 else None
