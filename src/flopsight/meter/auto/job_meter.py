"""A meter that learns of its model and its steps from a `Job`, not from the user's loop."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

from flopsight.analysis.records.live_figures import Figures, LiveTotals
from flopsight.core.measures import divide
from flopsight.core.record import Interval, RecordLine
from flopsight.meter.auto.profiling import TorchProfiling
from flopsight.meter.detect import FirstBatch
from flopsight.meter.distributed import rank_share, ranks
from flopsight.meter.hooked_meter import HookedMeter
from flopsight.meter.live.calls import TrackedStep
from flopsight.meter.live.ended_step import EndedStep
from flopsight.meter.live.tracker import CallTracker


class TorchJobMeter(HookedMeter):
    """The meter of a `Job`, which tells it of each step and closes it."""

    def __init__(
        self,
        since_s: float,
        on_open: Callable[[Path], None] | None,
        profile: int,
        options: dict[str, Any],
    ) -> None:
        super().__init__(since_s, on_open, options)
        self.recorder, self.faults = self._recorder, self._faults
        self._profiling = TorchProfiling(profile, self.recorder, self.faults, self._record_path)
        self._unlogged: list[Interval] | None = None
        self._figures: LiveTotals | None = None

    def follow(self, tracker: CallTracker, tokens: int | None) -> None:
        """`tokens` are a whole step's over all ranks, if the user has given them."""
        self._tokens = tokens
        tracker.mark_role = self._profiling.mark_role
        self.count = self._count_live(tracker)
        self.routine_steps = self._routine_steps

    def end_step(self, step: EndedStep, ended: float, allows_routine: bool) -> None:
        if self._begun:
            self._end_step(step, ended)
        else:
            self._set_trained_model(step)
            if self._tokens is not None and ranks.identity().world_size == 1:
                self.recorder.added.append((None, self._tokens, None))
            ended = self._begin(step)
            # Only now is the layout known, by which ranks share the tokens.
            self.recorder.added.clear()
            self._take_batches(step)
            self._end_step(None, ended)
        is_profiling = self._profiling.left > 0 or self.recorder.window.profiled
        if is_profiling:
            self._profiling.stepped()
        self.count.begin_step(self.recorder.free_since())
        if is_profiling:
            self._profiling.step_begins()
        elif allows_routine:
            self._routine_steps.begin_if_regular(step.tracked)

    def end_job(self, tracked: TrackedStep) -> None:
        """`tracked` is what ran after the last step: an evaluation, or a part of another step."""
        tracked.steps = 0
        rest = self.count.assign_roles(tracked, job_has_ended=True)
        if self._tokens is None and rest.main:
            self._take_batches(rest)
        self.count.add(rest, self.recorder.now())

    def end_provisionally(self) -> bool:
        """Leave a record that is whole if the process is killed now. False if it cannot yet be."""
        if self._outputs is None or not self.recorder.cut_once_device_is_idle():
            return False
        self._outputs.end_provisionally(round(perf_counter() - self.recorder.origin, 6))
        return True

    def _set_trained_model(self, step: EndedStep) -> None:
        main = step.main
        if main:
            whole = main if main.holds(main.owner) else main.owner
            wrapped = whole.wrapped()
            self._detector.set_trained_module(whole.module() if wrapped is None else wrapped)
        for call in step.token_calls[:1]:
            sample = call.data_sample
            among_ranks = ranks.identity().store is not None
            self._first = FirstBatch(
                size=call.batch,
                device=None if sample is None else sample.device,
                checksum=rank_share.batch_id(sample) if among_ranks else None,
            )

    def _add_live_work(self, step: EndedStep, ended: float) -> None:
        """The batches are read from the calls. Only `--tokens` is the user's word."""
        self._take_batches(step)
        self.count.add(step, ended, () if self._tokens is None else self.recorder.added)

    def _take_batches(self, step: EndedStep) -> None:
        """One model's batches are the step's."""
        log, own_tokens = self.recorder.log, None
        if self._tokens is not None:
            sharing = log.basis.tp * log.basis.pp
            own_tokens = divide(self._tokens * step.tracked.steps * sharing, log.world_size)
        calls = step.token_calls
        self.recorder.window.tally.calls += sum(call.repeats - 1 for call in calls)
        for batch in [call.batch for call in calls] or [None]:
            if batch and own_tokens is not None and not batch.width:
                batch = None
            self._take(batch, own_tokens, None)
            if own_tokens is not None:
                own_tokens = 0

    def note_wait_for_data(self, start: float) -> None:
        self._note_wait_for_data(start)

    def keep_figures(self) -> None:
        unlogged = self._unlogged = []

        def keep(line: RecordLine) -> None:
            if isinstance(line, Interval):
                unlogged.append(line)

        self.recorder.listeners.append(keep)

    def figures(self) -> Figures:
        """Since the last call, as far as the device has come. It is not waited for."""
        self.recorder.cut()
        log = self.recorder.log
        if not self._unlogged:
            return {}
        self._figures = self._figures or LiveTotals(log.rank, log.world_size)
        figures = self._figures.add(log.basis, self._unlogged)
        self._unlogged.clear()
        return figures

    def close(self) -> None:
        if self._on and not self._closed:
            self._profiling.close()
        super().close()
