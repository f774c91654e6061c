"""The meter that goes in a training loop."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from flopsight.analysis.analyze import analyze
from flopsight.analysis.runs.record import run_from_record
from flopsight.analysis.runs.serving import run_from_serving
from flopsight.core import exit_hooks
from flopsight.core.errors import InputError
from flopsight.core.finding import by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import Quantity
from flopsight.core.record import RankLog, Record, merge_intervals
from flopsight.counting.jaxpr.functions import is_jax_function
from flopsight.meter import batch_inputs, batches, clock, notes
from flopsight.meter.batches import Batch
from flopsight.meter.detect import FirstBatch, JobDetector
from flopsight.meter.distributed import rank_share, ranks
from flopsight.meter.faults import Faults
from flopsight.meter.generate_calls import Generating
from flopsight.meter.loader import Item, TimedLoader
from flopsight.meter.options import read_options
from flopsight.meter.outputs import Outputs
from flopsight.meter.phases import Phases
from flopsight.meter.probes import Hooks
from flopsight.meter.recorder import DATA, METER, Recorder
from flopsight.meter.sink_feed import Sink
from flopsight.reports.report import Report

if TYPE_CHECKING:
    from flopsight.meter.hooks.generate import Call
    from flopsight.meter.live.count import LiveCount
    from flopsight.meter.live.ended_step import EndedStep
    from flopsight.meter.live.models import LiveModel
    from flopsight.meter.live.tracker import CallTracker

LEAST_TIMED_WAIT_S = 2e-4


class Meter:
    """Measures a training loop, or a model's `generate`. It never raises: a fault gives one
    warning, and the job goes on.

    `model` is a torch module, a JAX function, a config, a path to one, a Hub id or a built-in name;
    or None, if each step gives `flops=`.

    With `out`, a record is kept in a new run in that folder, or with
    `resume` in its latest one. `device`, `dtype`, `peak_tflops` and `recompute` override what is
    detected. `seq_len` is the length of sequences where steps give only `tokens=`. `num_devices`
    is for a process that drives several. `tp`, `pp`, `cp` and `ep` give the layout where no device
    mesh shows it. Each of `sinks` is called with the figures as they come, from another thread.
    """

    _since_s = 0.0
    _on_open: Callable[[Path], None] | None = None
    # False where a `Job` follows the calls, and says where steps end.
    _follows_calls = True

    def __new__(cls, model: object = None, *args: Any, **options: Any) -> "Meter":
        if cls is Meter and is_jax_function(model):
            # With a JAX that is not understood, the model is one that cannot be read.
            with suppress(ImportError):
                from flopsight.meter.jax.function_meter import FunctionMeter

                return super().__new__(FunctionMeter)
        return super().__new__(cls)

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
        self._first: FirstBatch | None = None
        self._live: LiveCount | None = None
        self._on = self._takes_tokens_shortcut = self._begun = self._closed = False
        self._in_phase = self._flops_given = False
        self._phases = Phases()
        self._recorder = Recorder()
        self._hooks = Hooks(self._faults, self._switch_off)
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
            self._options = options = read_options(given, self._bad_option)
            self._detector = JobDetector(model, options, self._faults)
            self._recorder = recorder = Recorder(self._since_s)
            self._outputs = Outputs(recorder.log, self._faults, place, resume, sinks, self._on_open)
            recorder.listeners.append(self._outputs.write)
            self._hooks.start(recorder)
            self._generating = Generating(recorder)
            if self._follows_calls and self._detector.module is not None:
                self._follow_calls(self._detector.module)
            self._on = True
            exit_hooks.at_exit(self.close)
        except Exception as error:
            self._switch_off(error)

    def _follow_calls(self, module: Any) -> None:
        from flopsight.meter.generate_prices import GeneratePrices
        from flopsight.meter.hooks.events import on_loading
        from flopsight.meter.live.tracker import CallTracker

        self._live_patches = self._hooks.patches()
        tracker = CallTracker(self._live_patches, self._switch_off)
        on_loading(self._live_patches, lambda *_: tracker.loading_begins())
        # Until the job trains, it may be one of inference, whose speed is being measured.
        tracker.sampling.observes_generation = False
        self._prices = GeneratePrices(self._options.tp)
        self._observation_charged_s = 0.0
        tracker.wants_prefill = self._wants_prefill
        tracker.observe_from_now()
        self._hooks.time_generate(module, self._generated)
        self._count_live(tracker, tracker.models.of_module(module))

    def _count_live(self, tracker: "CallTracker", model: "LiveModel | None" = None) -> "LiveCount":
        from flopsight.meter.live.count import LiveCount
        from flopsight.meter.live.routine.step_counting import RoutineSteps

        recorder = self._recorder
        self._live = LiveCount(tracker, recorder, self._faults, self._options.recompute, model)
        self._routine_steps = RoutineSteps(self._live, recorder, self._add_live_work)
        return self._live

    def __deepcopy__(self, memo: object) -> "Meter":
        """A model that holds its meter may be copied. There is still one job."""
        return self

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def iter(self, loader: Iterable[Item]) -> TimedLoader[Item]:
        """The items of `loader`, with the wait for each timed."""
        return TimedLoader(loader, self._now, self._waited)

    def _waited(self, start: float) -> None:
        if self._live:
            self._live.tracker.batches_loaded += 1
            self._live.tracker.note_activity()
        # On a device, only a wait that left its queue empty lies between the two events.
        if self._on and not self._in_phase and perf_counter() - start > LEAST_TIMED_WAIT_S:
            self._note_wait_for_data(start)

    def _note_wait_for_data(self, start: float) -> None:
        """A load has just ended. The time of any model that the loader called is no wait."""
        end = self._now()
        for call in reversed(self._live.tracker.calls if self._live else ()):
            if call.started < start:
                break
            if call.started < call.ended <= end:
                self._recorder.wait(DATA, call.ended, end)
                end = call.started
        self._recorder.wait(DATA, start, end)

    def add(self, batch: Any = None, *, tokens: Any = None, flops: Any = None) -> None:
        """Count a micro-batch that the next `step` will complete."""
        if not self._on or self._in_phase:
            self._left_out()
            return
        try:
            reads = [None] if batch is None else batches.read_all(batch, self._detector.has_decoder)
            if tokens is not None:
                # A copy, since the job may reset its counter in place before this one is read.
                remote = batches.is_remote(tokens) and tokens.numel() == 1
                tokens = tokens.detach().clone() if remote else checked_amount(tokens, "tokens")
            if flops is not None:
                flops, self._flops_given = checked_amount(flops, "flops"), True
            for read in reads:
                self._take(read, tokens, flops)
                tokens, flops = None if tokens is None else 0, None
            if self._first is None and batch is not None:
                self._first = _first_batch(batch, reads[0])
        except Exception as error:
            action = "Correct what is passed to meter.step or meter.add; the figures are too low."
            self._faults.warn(Code.WORK_UNREAD, "A step's work is not counted", error, action)

    def _take(self, read: Batch | None, tokens: Any, flops: int | float | None) -> None:
        setting = self._detector
        if read and setting.recast:
            read = setting.recast(read)
        if read and read.positions is not None and not setting.may_slice_rows:
            read = read._replace(positions=None)
        self._recorder.added.append((read, tokens, flops))
        if read and read.unread_mask:
            self._faults.note(notes.UNREAD_MASK)

    def step(self, batch: Any = None, *, tokens: Any = None, flops: Any = None) -> None:
        """End an optimizer step, given its last micro-batch, or this rank's `tokens` or `flops`."""
        recorder = self._recorder
        try:
            is_short = (
                self._takes_tokens_shortcut and type(tokens) is int and batch is flops is None
            )
            if is_short and tokens >= 0 and not (recorder.on_device and clock.is_capturing()):
                tally = recorder.window.tally
                tally.tokens += tokens
                tally.calls += 1
                recorder.step(recorder.now())
            elif self._in_phase or not self._on:
                self._left_out()
            elif clock.is_capturing():
                recorder.added.clear()  # The step is being recorded, and has not run.
            else:
                if not (batch is tokens is flops is None):
                    self.add(batch, tokens=tokens, flops=flops)
                if self._live:
                    self._end_live_step(self._live)
                else:
                    self._end_step(None)
        except Exception as error:
            self._switch_off(error)

    def _end_live_step(self, live: "LiveCount") -> None:
        if not self._flops_given and self._routine_steps.end_step():
            return
        tracked = live.tracker.end_step()
        self._end_step(live.assign_roles(tracked))
        if self._live:
            live.begin_step(self._recorder.free_since())
            self._routine_steps.begin_if_regular(tracked)

    def _add_live_work(self, step: "EndedStep", ended: float) -> None:
        assert self._live is not None
        self._live.add(step, ended, self._recorder.added)

    def _end_step(self, step: "EndedStep | None", ended: float | None = None) -> None:
        recorder = self._recorder
        if not self._begun:
            ended = self._begin(step)
        else:
            ended = ended or recorder.now()
            if self._live and step:
                self._add_live_work(step, ended)
        begins_to_give_flops = self._flops_given and not recorder.recipe.flops_given
        if begins_to_give_flops and not merge_intervals(recorder.log.intervals).counts:
            recorder.recipe = replace(recorder.recipe, flops_given=True)
            self._takes_tokens_shortcut = False
        if self._flops_given != recorder.recipe.flops_given:
            self._faults.note(notes.FLOPS_MIXED)
        self._flops_given = False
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
            if aside:
                self._detector.close()
            else:
                self._detector.watch()
        self._in_phase = aside
        if self._live and self._live.tracker.is_paused != aside:
            self._live_patches.run(self._live.tracker.pause, aside)
        self._update_tokens_shortcut()

    def _update_tokens_shortcut(self) -> None:
        """Steps that give only `tokens=` take a short way, unless there is more to do."""
        has_more_to_do = self._in_phase or self._recorder.recipe.flops_given or self._live
        self._takes_tokens_shortcut = self._on and self._begun and not has_more_to_do

    def _wants_prefill(self, model: Any, options: Mapping[str, Any]) -> bool:
        source = self._detector.source
        if source is None or not self._live:
            return False
        tracker = self._live.tracker
        tracker.observed_prefill = []  # A call that raised may have left its own.
        self._observation_charged_s = tracker.observer.overhead_s
        return self._prices.call_begins(source, model, options)

    def _generated(self, call: "Call") -> None:
        if self._in_phase:
            return
        if self._live and self._live.tracker.observed_prefill:
            call = call._replace(start=call.start + self._read_prefill(self._live.tracker, call))
        self._generating.add(call, self._prices.state_number)

    def _read_prefill(self, tracker: "CallTracker", call: "Call") -> float:
        """Returns the seconds by which observing it has made the call longer."""
        calls, tracker.observed_prefill = tracker.observed_prefill, []
        tracker.observer.switch(False)
        try:
            self._prices.take_prefill(calls, rows=call.sequences.total())
        finally:
            for each in calls:
                each.observation = None
        overhead_s = tracker.observer.overhead_s - self._observation_charged_s
        return min(overhead_s, (call.prefilled - call.start) / 2)

    def _end_generation(self) -> None:
        """A job that has generated, and has taken no step, is one of inference."""
        self._generating.cut()
        log = self._recorder.log
        if log.served and not self._begun and (self._prices.has_news or not log.serving):
            self._recorder.emit(self._detector.serving(self._prices))

    def report(self) -> Report:
        """The run so far. On an accelerator this waits for the steps that are queued there."""
        try:
            if self._on:
                self._end_generation()
                self._recorder.cut(wait=True)
            if record := self._outputs and self._outputs.record(
                self._recorder.so_far(), self._closed
            ):
                return self._report(record)
        except Exception as error:
            action = "Run `flopsight report` on the record once the disk can be read again."
            self._faults.warn(
                Code.RECORD_UNREAD, "The report covers only this process", error, action
            )
        try:
            log = self._recorder.so_far()
            return self._report(Record(source=None, attempts=[lambda: iter([log])]))
        except Exception as error:
            self._switch_off(error)
            return self._report(Record(source=None, attempts=[lambda: iter([RankLog(started=0)])]))

    def _report(self, record: Record) -> Report:
        log = self._recorder.log
        if log.serving and not self._begun:
            found = analyze(run_from_serving(log, log.serving, record.source))
        else:
            found = analyze(run_from_record(record))
        # With no record, a rank knows of no other.
        moot = (
            (Code.UNFINISHED, Code.MISSING_RANKS) if record.source is None else (Code.UNFINISHED,)
        )
        own = [finding for finding in found.findings if finding.code not in moot]
        return replace(found, findings=by_severity([*own, *self._faults.findings.values()]))

    def close(self) -> None:
        """End the record. Leaving the `with` block, or the program, does this too."""
        if self._closed:
            return
        self._closed = True
        try:
            exit_hooks.cancel(self.close)
            if self._on and self._outputs:
                self._outputs.open_at_last()
                self._end_generation()
                self._recorder.finish()
        except Exception as error:
            self._switch_off(error)
        self._stop()
        if self._outputs:
            self._outputs.close()

    def _begin(self, step: "EndedStep | None") -> float:
        """Learn the setting, which takes time that is no step's. Returns when the step ended."""
        recorder, setting, live = self._recorder, self._detector, self._live
        first = self._first = self._first or FirstBatch()
        device = setting.torch_device(first)
        if device_clock := setting.clock(device):
            recorder.now, recorder.on_device = device_clock, True
        ended = recorder.now()
        assert self._outputs is not None
        self._outputs.begin()
        observe = None
        if live and step and not self._flops_given:
            live.tracker.now = recorder.now
            observe = partial(live.add_first, step, ended, recorder.added)
        basis, recorder.recipe = setting.learn(
            first, device, self._flops_given, recorder.log, observe
        )
        if recast := setting.recast:
            recorder.added[:] = [(r and recast(r), n, flops) for r, n, flops in recorder.added]
        recorder.emit(basis)
        if live and setting.basis_for_two_models:
            live.once_two_models_train(partial(recorder.emit, setting.basis_for_two_models))
        self._hooks.begin(recorder, device)
        if live and self._follows_calls and (self._flops_given or live.has_seen_nothing(basis)):
            self._live_patches.close()
            self._live = None
        recorder.stretches.append((METER, ended, recorder.now()))
        self._begun = True
        self._update_tokens_shortcut()
        return ended

    def _bad_option(self, error: Exception) -> None:
        action = "Correct the argument. `flopsight report` can apply it to the record later."
        self._faults.warn(Code.OPTION_UNREAD, "An argument of the meter is ignored", error, action)

    def _now(self) -> float:
        try:
            return self._recorder.now() if self._on else 0.0
        except Exception as error:
            self._switch_off(error)
            return 0.0

    def _switch_off(self, error: Exception) -> None:
        self._stop()
        action = "The report covers the steps before that. Please report this as a bug."
        self._faults.warn(Code.METER_STOPPED, "The meter has switched itself off", error, action)

    def _stop(self) -> None:
        if self._on:
            self._detector.close()
        self._hooks.close()
        self._on = self._takes_tokens_shortcut = False


def _first_batch(batch: Any, size: Batch | None) -> FirstBatch:
    named = batch_inputs.parts_by_name(batch)
    devices = [part.device for part in named.values() if batch_inputs.is_tensor(part)]
    accelerators = [device for device in devices if device.type != "cpu"]
    return FirstBatch(
        size=size,
        device=next(iter(accelerators or devices), None),
        checksum=rank_share.batch_id(batch_inputs.main_input(named))
        if ranks.identity().store
        else None,
    )


def checked_amount(value: Any, what: str) -> int | float | None:
    if value is None:
        return None
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, int | float) or not 0 <= number < math.inf:
        raise InputError(f"{what}= must be a number, zero or more, not {repr(value)[:40]}.")
    return int(number) if number == int(number) else number
