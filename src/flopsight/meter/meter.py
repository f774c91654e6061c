"""The meter that goes in a training loop."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from flopsight.analysis.run import report_run
from flopsight.analysis.serving.report import report_serving
from flopsight.core import exit
from flopsight.core.errors import InputError
from flopsight.core.evidence import RunReport
from flopsight.core.finding import by_severity
from flopsight.core.quantities import Quantity
from flopsight.core.run import RankLog, Run, merged
from flopsight.core.serving import ServingReport
from flopsight.meter import batches, notes
from flopsight.meter.batches import Batch
from flopsight.meter.faults import Faults
from flopsight.meter.feed import Sink
from flopsight.meter.generating import Generating
from flopsight.meter.loader import Item, TimedLoader
from flopsight.meter.options import read_options
from flopsight.meter.outputs import Outputs
from flopsight.meter.phases import Phases
from flopsight.meter.recorder import DATA, Recorder
from flopsight.meter.senses import Senses
from flopsight.meter.setting import Setting

if TYPE_CHECKING:
    from flopsight.pytorch.generation import Call

_LEAST_TIMED_WAIT_S = 2e-4


class Meter:
    """Measures a training loop, or a model's `generate`. It never raises: a fault gives one
    warning, and the job goes on.

    `model` is a torch module, a config, a path to one, a Hub id or a built-in name; or None, if
    each step gives `flops=`. With `out`, a record is kept in a new run in that folder, or with
    `resume` in its latest one. `device`, `dtype`, `peak_tflops` and `recompute` override what is
    detected. `seq_len` is the length of sequences where steps give only `tokens=`. `num_devices`
    is for a process that drives several. `tp`, `pp`, `cp` and `ep` give the layout where no device
    mesh shows it. Each of `sinks` is called with the figures as they come, from another thread.
    """

    _since_s = 0.0
    _on_open: Callable[[Path], None] | None = None
    _hears_calls = True

    def __init__(
        self,
        model: object = None,
        out: str | os.PathLike[str] | None = None,
        *,
        resume: bool = False,
        device: object = None,
        dtype: object = None,
        peak_tflops: Quantity | None = None,
        seq_len: Quantity | None = None,
        recompute: str | None = None,
        num_devices: Quantity | None = None,
        tp: Quantity | None = None,
        pp: Quantity | None = None,
        cp: Quantity | None = None,
        ep: Quantity | None = None,
        sinks: Iterable[Sink] = (),
    ) -> None:
        self._faults = Faults()
        self._outputs: Outputs | None = None
        self._example: Any = None
        self._on = self._running = self._begun = self._closed = False
        self._in_phase = self._priced = False
        self._phases = Phases()
        self._recorder = Recorder()
        self._senses = Senses(self._faults, self._switch_off)
        try:
            place = None if out is None else Path(out).expanduser().absolute()
            given = {
                "device": device,
                "dtype": dtype,
                "peak_tflops": peak_tflops,
                "seq_len": seq_len,
                "recompute": recompute,
                "num_devices": num_devices,
                "tp": tp,
                "pp": pp,
                "cp": cp,
                "ep": ep,
            }
            options = read_options(given, self._bad_option)
            self._setting = Setting(model, options, self._faults)
            self._recorder = recorder = Recorder(self._since_s)
            self._outputs = Outputs(recorder.log, self._faults, place, resume, sinks, self._on_open)
            recorder.listeners.append(self._outputs.write)
            self._senses.start(recorder, self._setting if self._hears_calls else None)
            self._generating = Generating(recorder)
            if self._hears_calls and self._setting.module is not None:
                self._senses.hear_generate(self._setting.module, self._generated)
            self._on = True
            exit.at_exit(self.close)
        except Exception as error:
            self._switch_off(error)

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def iter(self, loader: Iterable[Item]) -> TimedLoader[Item]:
        """The items of `loader`, with the wait for each timed."""
        return TimedLoader(loader, self._now, self._waited)

    def _waited(self, start: float) -> None:
        # On a device, only a wait that left its queue empty lies between the two events.
        if self._on and not self._in_phase and perf_counter() - start > _LEAST_TIMED_WAIT_S:
            self._recorder.wait(DATA, start, self._now())

    def add(self, batch: Any = None, *, tokens: Any = None, flops: Any = None) -> None:
        """Count a micro-batch that the next `step` will complete."""
        if not self._on or self._in_phase:
            self._left_out()
            return
        try:
            reads = [None] if batch is None else batches.read_all(batch, self._setting.has_decoder)
            if tokens is not None:
                # A copy, since the job may reset its counter in place before this one is read.
                remote = batches.is_remote(tokens) and tokens.numel() == 1
                tokens = tokens.detach().clone() if remote else _amount(tokens, "tokens")
            if flops is not None:
                flops, self._priced = _amount(flops, "flops"), True
            for read in reads:
                self._take(read, tokens, flops)
                tokens, flops = None if tokens is None else 0, None
            if not self._begun and self._example is None:
                self._example = batch
        except Exception as error:
            action = "Correct what is passed to meter.step or meter.add; the figures are too low."
            self._faults.warn("work-unread", "A step's work is not counted", error, action)

    def _take(self, read: Batch | None, tokens: Any, flops: int | float | None) -> None:
        setting = self._setting
        if read and setting.recast:
            read = setting.recast(read)
        self._recorder.added.append((read, tokens, flops))
        if read and read.unread_mask:
            self._faults.note(notes.UNREAD_MASK)
        if read and setting.only_size not in (None, (read.width, read.shape)):
            self._faults.note(notes.SIZE_CHANGED)

    def step(self, batch: Any = None, *, tokens: Any = None, flops: Any = None) -> None:
        """End an optimizer step, given its last micro-batch, or this rank's `tokens` or `flops`."""
        recorder = self._recorder
        try:
            if self._running and type(tokens) is int and tokens >= 0 and batch is flops is None:
                tally = recorder.window.tally
                tally.tokens += tokens
                tally.calls += 1
                recorder.step(recorder.now())
            elif self._in_phase or not self._on:
                self._left_out()
            else:
                if not (batch is tokens is flops is None):
                    self.add(batch, tokens=tokens, flops=flops)
                reads = (read for read, _, _ in recorder.added if read)
                self._end_step(recorder.now() if self._begun else self._begin(next(reads, None)))
        except Exception as error:
            self._switch_off(error)

    def _end_step(self, ended: float) -> None:
        recorder = self._recorder
        if self._priced > recorder.recipe.priced and not merged(recorder.log.windows).counts:
            recorder.recipe, self._running = replace(recorder.recipe, priced=True), False
        if self._priced != recorder.recipe.priced:
            self._faults.note(notes.FLOPS_MIXED)
        self._priced = False
        recorder.step(ended)

    def _left_out(self) -> None:
        if self._closed:
            self._faults.note(notes.STEP_AFTER_CLOSE)
        elif self._in_phase:
            self._faults.note(notes.STEP_IN_PHASE)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time that is no training step, such as "checkpoint" or "evaluation".

        It lowers `sustained_mfu`, and not `mfu`. Steps inside it are not counted.
        """
        name, recorder = str(name).strip(), self._recorder
        account = self._phases.account(name, recorder.total_steps)
        if name in self._phases.recurring:
            self._faults.note(notes.phase_in_step(name))
        if not self._on or self._in_phase or account is None:
            yield
            return
        start = self._now()
        self._set_aside(account != DATA)
        try:
            yield
        finally:
            self._set_aside(False)
            if self._on:
                timed = recorder.wait if account == DATA else recorder.set_aside
                timed(account, start, self._now())

    def _set_aside(self, aside: bool) -> None:
        """What happens in a phase says nothing of the steps: not its work, nor its precision."""
        if self._on and not self._begun and aside != self._in_phase:
            self._setting.close() if aside else self._setting.watch()
        self._in_phase = aside
        self._running = self._on and self._begun and not (aside or self._recorder.recipe.priced)

    def _generated(self, call: "Call") -> None:
        if not self._in_phase:
            self._generating.add(call)

    def _end_generation(self) -> None:
        """A job that has generated, and has taken no step, is one of inference."""
        self._generating.cut()
        log = self._recorder.log
        if log.served and not (self._begun or log.serving):
            self._recorder.emit(self._setting.serving())

    def report(self) -> RunReport | ServingReport:
        """The run so far. On an accelerator this waits for the steps that are queued there."""
        try:
            if self._on:
                self._end_generation()
                self._recorder.cut(wait=True)
            if run := self._outputs and self._outputs.run(self._recorder.so_far(), self._closed):
                return self._report(run)
        except Exception as error:
            action = "Run `flopsight report` on the record when the disk is well again."
            self._faults.warn("record-unread", "The report is of this process alone", error, action)
        try:
            log = self._recorder.so_far()
            return self._report(Run(source=None, attempts=[lambda: iter([log])]))
        except Exception as error:
            self._switch_off(error)
            return self._report(Run(source=None, attempts=[lambda: iter([RankLog(started=0)])]))

    def _report(self, run: Run) -> RunReport | ServingReport:
        log = self._recorder.log
        found: RunReport | ServingReport = (
            report_serving(log, log.serving, run.source)
            if log.serving and not self._begun
            else report_run(run)
        )
        # With no record, a rank knows of no other.
        moot = ("unfinished", "missing-ranks" * (run.source is None))
        own = [finding for finding in found.findings if finding.code not in moot]
        return replace(found, findings=by_severity([*own, *self._faults.findings.values()]))

    def close(self) -> None:
        """End the record. Leaving the `with` block, or the program, does this too."""
        if self._closed:
            return
        self._closed = True
        try:
            exit.cancel(self.close)
            if self._on and self._outputs:
                self._outputs.open_at_last()
                self._end_generation()
                self._recorder.finish()
        except Exception as error:
            self._switch_off(error)
        self._stop()
        if self._outputs:
            self._outputs.close()

    def _begin(self, read: Batch | None) -> float:
        """Learn the setting, which takes time that is no step's. Returns when the step ended."""
        recorder, setting = self._recorder, self._setting
        device = setting.torch_device(self._example)
        recorder.now = setting.clock(device) or recorder.now
        ended = recorder.now()
        assert self._outputs is not None
        self._outputs.begin()
        example, self._example = self._example, None
        basis, recorder.recipe = setting.learn(example, read, device, self._priced, recorder.log)
        if recast := setting.recast:
            recorder.added[:] = [(r and recast(r), n, flops) for r, n, flops in recorder.added]
        recorder.emit(basis)
        self._senses.begin(recorder, device)
        recorder.intervals.append(("meter", ended, recorder.now()))
        self._begun, self._running = True, not self._priced
        return ended

    def _bad_option(self, error: Exception) -> None:
        action = "Correct the argument. `flopsight report` can score the record with it."
        self._faults.warn("option-unread", "An argument of the meter is left out", error, action)

    def _now(self) -> float:
        try:
            return self._recorder.now() if self._on else 0.0
        except Exception as error:
            self._switch_off(error)
            return 0.0

    def _switch_off(self, error: Exception) -> None:
        self._stop()
        action = "The report covers the steps before that. Please report this as a bug."
        self._faults.warn("meter-stopped", "The meter has switched itself off", error, action)

    def _stop(self) -> None:
        if self._on:
            self._setting.close()
        self._senses.close()
        self._on = self._running = False


def _amount(value: Any, what: str) -> int | float | None:
    if value is None:
        return None
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, int | float) or not 0 <= number < math.inf:
        raise InputError(f"{what}= must be a number, zero or more, not {repr(value)[:40]}.")
    return int(number) if number == int(number) else number
