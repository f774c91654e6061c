"""Following a job's model calls and backward passes, and choosing which of them to observe."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import nn

from flopsight.core.errors import InputError
from flopsight.meter import batches, parts
from flopsight.meter.batches import Batch
from flopsight.meter.live import frameworks, hidden_kernels, inputs
from flopsight.meter.live.budget import ObservationBudget
from flopsight.meter.live.calls import CallKind, ModelCall, Observation
from flopsight.meter.live.generation import Generation
from flopsight.meter.live.models import LiveModel, ModelRegistry
from flopsight.meter.live.observer import BackwardPass, OperatorObserver
from flopsight.meter.live.pricing import Pricer
from flopsight.meter.live.roles import RoleAssigner
from flopsight.pytorch import calls as call_hooks
from flopsight.pytorch import events, patching
from flopsight.pytorch.patching import After, Patches, next_node_number

_STEP_CODE = CallKind(None)
_MOST_CALLS = 2**15
_MOST_DATA_SAMPLES = 256
_MOST_SAMPLED_VALUES = 2**20
# Of the calls of one kind in a step that make no graph, so many are observed, and then ever fewer.
_OBSERVED_IN_A_ROW = 4
_CACHE_ARGUMENTS = ("past_key_values", "cache", "kv_cache")


@dataclass(kw_only=True, slots=True)
class TrackedStep:
    """The calls of one step. The first stands for the code that ran before any model was called.

    `optimizer_flops` are known only if the whole step was observed. `asleep_s` is how long the
    process slept before its first call, and `engine_requests` are when it asked an inference
    engine for rollouts, and whether that engine uses the job's own devices.
    """

    calls: list[ModelCall]
    overhead_s: float = 0.0
    optimizer_flops: int | None = None
    asleep_s: float | None = None
    engine_requests: list[tuple[float, float, bool]] = field(default_factory=list)
    lost_calls: bool = False
    replayed_graphs: bool = False


class CallTracker:
    """`before_call(trains)` is asked before each call, and may refuse it.

    `now` is the meter's clock, which on a device also marks the device's queue.
    """

    def __init__(
        self,
        patches: Patches,
        on_fault: Callable[[Exception], None],
        before_call: Callable[[bool], bool] | None = None,
    ) -> None:
        self.now: Callable[[], float] = perf_counter
        self.calls: list[ModelCall] = []
        self.models = ModelRegistry()
        self.pricer = Pricer()
        self.roles = RoleAssigner()
        self.observer = OperatorObserver(self.calls, on_fault)
        self.budget = ObservationBudget(perf_counter())
        # Backward passes so far, and batches that a loader has given.
        self.backward_passes = self.batches_loaded = 0
        # When the job last finished something, if it has not begun to train since.
        self.idle_since: float | None = None
        self.observes_generation = True
        self.is_paused = False
        self._before_call = before_call or self._follow_first_trainer
        self._step = TrackedStep(calls=self.calls)
        self._samples_step = True
        self._steps = self._backward_passes_before = 0
        self._open_call: ModelCall | None = None
        self._running_call: ModelCall | None = None
        self._call_in_backward: ModelCall | None = None
        # Calls whose outputs could not be hooked. The next backward pass is taken to reach them.
        self._unhooked: list[ModelCall] = []
        self._observed: list[ModelCall] = []
        self._graph_is_retained = False
        self._gradient_free: Counter[CallKind] = Counter()
        self._data_samples = self._sampled_values = 0
        self._generation: Generation | None = None
        self._awake_since: tuple[float, float] | None = None
        self._charged_s = 0.0
        self._begin_step()

        call_hooks.hook_calls(patches, self._call_begins)
        patches.listen(torch.autograd, "_engine_run_backward", self._backward_begins)
        patches.listen(torch.cuda.CUDAGraph, "replay", self._graph_replays)
        events.on_compiled_functions(patches)
        events.on_compiling(patches, self._compiling_ends, self._compiling_begins)
        events.on_compiled_graphs(patches, self._graph_is_compiled)
        frameworks.on_generate(patches, self._generation_begins)
        frameworks.on_engine_rollouts(patches, self._engine_is_asked)
        patches.on_close(partial(self.observer.switch, False))

    def observe_from_now(self) -> None:
        self.calls[0].observation = Observation()
        self._observed.append(self.calls[0])
        self.observer.begin_call(self.calls[0], None)

    def follow_this_thread(self) -> None:
        self.observer.thread = threading.get_ident()

    def pause(self, paused: bool) -> None:
        """Nothing that runs in a pause belongs to a step."""
        self._close_open_call()
        self.is_paused = paused
        self.observer.begin_call(None if paused else self.calls[-1], None)
        self.note_activity()

    def ignore_calls_so_far(self) -> None:
        """They set the job up, as a pass that finds the shapes of lazy modules does."""
        for call in self.calls[1:]:
            call.is_set_up = True

    def batch_is_loaded(self) -> None:
        self.batches_loaded += 1
        self.note_activity()

    def note_activity(self) -> None:
        """Loading a batch or saving a checkpoint has just ended."""
        if self._awake_since:
            self._awake_since = perf_counter(), time.thread_time()

    def end_step(self, call_count: int | None = None) -> TrackedStep:
        """Take the step's calls: all, or the first `call_count` if the next step has begun."""
        self._close_open_call()
        step, observer = self._step, self.observer
        step.calls = self.calls[:call_count]
        del self.calls[:call_count]
        if len(step.calls) > 1:
            step.calls[0].nodes = 0
        if self._observed:
            if self._samples_step and not self.calls:
                step.optimizer_flops = observer.optimizer_flops
            observer.optimizer_flops = 0
            self._observed = [call for call in self.calls if call.observation]
        step.overhead_s, self._charged_s = (
            observer.overhead_s - self._charged_s,
            observer.overhead_s,
        )
        if self.backward_passes != self._backward_passes_before:
            self._find_unseen_training(step.calls)
            self._backward_passes_before = self.backward_passes
        self._steps += 1
        self._step = TrackedStep(calls=self.calls)
        self._gradient_free.clear()
        self._data_samples = self._sampled_values = 0
        self._graph_is_retained = False
        self._begin_step()
        return step

    @staticmethod
    def _find_unseen_training(calls: list[ModelCall]) -> None:
        """An in-place change of an output can take its hook out of the graph."""
        for call in calls:
            if call.observation and call.observation.backward and not call.backward_passes:
                call.backward_passes = 1 if call.kind.model else 0
        if len(calls) > 1 and not any(call.backward_passes for call in calls):
            for call in calls[1:]:
                if call.nodes and call.kind.train_mode and not call.observation:
                    call.backward_passes = 1

    def plan_next_step(self, on_device: bool, laws_need_data: bool) -> None:
        self.budget.spent_s = self.observer.overhead_s
        wanted = self.budget.samples_next_step(perf_counter(), on_device, laws_need_data)
        # A profile should show the job, and not the meter.
        self._samples_step = wanted and (self._steps < 2 or not patching.profiling())
        if len(self.calls) > 1:
            return
        if self._samples_step:
            self.observe_from_now()
            self._awake_since = perf_counter(), time.thread_time()
        else:
            self.observer.begin_call(None, None)

    def _follow_first_trainer(self, trains: bool) -> bool:
        """A meter may be made in one thread, and used in another. A loader's is not the job's."""
        if threading.get_ident() != self.observer.thread:
            if self.backward_passes or not trains:
                return False
            self.follow_this_thread()
        return True

    def _begin_step(self) -> None:
        first_node = self.calls[0].first_node if self.calls else next_node_number()
        step_code = ModelCall(_STEP_CODE, (), first_node, perf_counter())
        self.calls.insert(0, step_code)
        if len(self.calls) == 1:
            self._open_call = step_code

    def _close_open_call(self) -> None:
        if call := self._open_call:
            call.nodes = max(0, next_node_number() - call.first_node)
            self._open_call = None

    def _call_begins(self, subject: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> After:
        is_module = isinstance(subject, nn.Module)
        in_backward = patching.in_backward()
        if self.is_paused or (in_backward and not self._repeats_a_gradient_free_call(subject)):
            return _ignore
        if is_module:
            model = self.models.of_module(subject)
        else:
            model = self.models.of_function(subject, args)
        if model is None:
            return None

        in_function = patching.in_function_forward()
        makes_graph = torch.is_grad_enabled() or in_function
        generation = self._generation
        if generation and generation.calls:
            flags = generation.calls[0].kind.trainable_flags
        else:
            flags = model.trainable_flags()
        if not (in_backward or self._before_call(makes_graph and any(flags))):
            return _ignore

        self._close_open_call()
        named = parts.arguments_by_name(model.argument_names if is_module else [], args, kwargs)
        names, sizes = inputs.describe(named)
        decodes = bool(generation and generation.calls) and _takes_one_token(named)
        train_mode = getattr(model.module(), "training", False)
        kind = CallKind(model, names, flags, makes_graph, train_mode, decodes, model.compilations)
        # A reentrant checkpoint has made its node before it calls the model.
        call = ModelCall(kind, sizes, next_node_number() - in_function, perf_counter())
        call.batches_loaded = self.batches_loaded
        call.ignored = not self._steps and events.is_rehearsal()
        may_read = not patching.capturing()
        if may_read and not decodes:
            call.batch = _read_batch(named, model)
        if not (makes_graph and train_mode and any(flags)) or not self._steps:
            self._note_possible_evaluation(call, named)
        elif self._data_samples and may_read:
            call.data_sample = inputs.data_sample(named)
        self._add(call)

        if self._should_observe(call):
            self._begin_observing(call, subject, named, may_read)
        else:
            if may_read and model.head_skips_unlabelled:
                call.labels = inputs.labelled_positions(named)
            self.observer.begin_call(call, subject)
        return partial(self._call_ends, call, in_function, self.observer.replays)

    def _add(self, call: ModelCall) -> None:
        if self._awake_since:
            since_s, cpu_s = self._awake_since
            self._step.asleep_s = perf_counter() - since_s - (time.thread_time() - cpu_s)
            self._awake_since = None
        if len(self.calls) >= _MOST_CALLS:
            del self.calls[1 : _MOST_CALLS // 2]
            self._step.lost_calls = True
        self.calls.append(call)
        self._open_call = self._running_call = call
        call.idle_since, self.idle_since = self.idle_since, None
        if self.observer.backward_passes:
            self._call_in_backward = call

    def _repeats_a_gradient_free_call(self, subject: Any) -> bool:
        """GradCache calls its model again inside the backward pass. So does a checkpoint, but that
        one repeats a call that made a graph."""
        model = self.models.if_known(subject) if isinstance(subject, nn.Module) else None
        first = model and next((call for call in self.calls if call.kind.model is model), None)
        return bool(first and not first.kind.makes_graph and events.in_gradient_hook())

    def _note_possible_evaluation(self, call: ModelCall, named: parts.Parts) -> None:
        """Keep what tells a step's own work from an evaluation, once the step has ended."""
        if generation := self._generation:
            call.generates, call.in_training_step = True, generation.in_training_step
            if not generation.calls:
                generation.prompt_mask = named.get("attention_mask")
            generation.calls.append(call)
        else:
            call.started = self.now()
            call.in_training_step = frameworks.in_training_step()
            if not call.kind.makes_graph:
                self._notice_generation_loop(call, named)
        is_undecided = call.in_training_step is None and not call.kind.decodes
        has_room = (
            self._data_samples < _MOST_DATA_SAMPLES and self._sampled_values < _MOST_SAMPLED_VALUES
        )
        if (is_undecided or not self._steps) and (has_room or call.kind.makes_graph):
            if not patching.capturing():
                call.data_sample = inputs.data_sample(named)
            self._data_samples += 1
            self._sampled_values += 0 if call.data_sample is None else call.data_sample.numel()

    def _notice_generation_loop(self, call: ModelCall, named: parts.Parts) -> None:
        """A loop of the job's own passes a cache, or ids that are one longer each time."""
        earlier = [c for c in self.calls[-2:] if c.kind.model is call.kind.model]
        earlier = [each for each in earlier if not each.kind.makes_graph]
        last = earlier[-1] if earlier and earlier[-1] is self.calls[-1] else None
        if parts.first(named, _CACHE_ARGUMENTS) is not None:
            loop = [call, last] if last else [call]
        elif last and last.generates and _added_tokens(last, call) in (0, 1):
            loop = [call]  # Past the model's longest context, a loop crops its ids.
        elif len(earlier) == 2 and _added_tokens(*earlier) == _added_tokens(earlier[1], call) == 1:
            loop = [*earlier, call]
        else:
            return
        for each in loop:
            each.generates = True

    def _should_observe(self, call: ModelCall) -> bool:
        kind = call.kind
        if call.ignored or call.in_training_step is False:
            return False
        if not kind.makes_graph:
            if call.generates and not self.observes_generation:
                return False
            self._gradient_free[kind] += 1
            nth = self._gradient_free[kind]
            is_power_of_two = nth & (nth - 1) == 0
            if nth > _OBSERVED_IN_A_ROW and not is_power_of_two and kind.decodes:
                return False
            if self._samples_step and nth > _OBSERVED_IN_A_ROW and not is_power_of_two:
                return self._is_new(call)
        if not self._samples_step:
            return self._is_new(call)
        self.budget.spent_s = self.observer.overhead_s
        return self.budget.allows_new_kind(perf_counter())

    def _is_new(self, call: ModelCall) -> bool:
        """Whether no law can price the call, and the budget allows learning it."""
        if self.pricer.expects_to_know(call.kind, call.sizes):
            return False
        for other in self._observed[-8 * _OBSERVED_IN_A_ROW :]:
            if other.sizes == call.sizes and other.kind == call.kind and not call.kind.makes_graph:
                return False
        self.budget.spent_s = self.observer.overhead_s
        if self.pricer.knows_kind(call.kind):
            return self.budget.allows_new_size(perf_counter())
        return self.budget.allows_new_kind(perf_counter())

    def _begin_observing(
        self, call: ModelCall, subject: Any, named: parts.Parts, may_read: bool
    ) -> None:
        started = perf_counter()
        call.observation = Observation()
        self._observed.append(call)
        real_tokens = None
        if may_read and call.batch and call.batch.width:
            with patching.unrecorded():
                call.labels = inputs.labelled_positions(named)
                real_tokens = inputs.real_tokens(named, call.batch)
        if may_read and call.data_sample is None and call.kind.makes_graph:
            with patching.unrecorded():
                call.data_sample = inputs.data_sample(named)
        self.observer.overhead_s += perf_counter() - started
        self.observer.begin_call(call, subject, real_tokens)
        call_hooks.watch_submodules(self.observer)

    def _call_ends(self, call: ModelCall, in_function: bool, replays: int, result: Any) -> None:
        self._running_call = None
        self.observer.end_call()
        if self.observer.replays != replays:
            call.observation = None
        if not call.kind.makes_graph or (next_node_number() == call.first_node and not in_function):
            if not self._generation:
                call.ended = self.idle_since = self.now()
            return
        call.ended = perf_counter() if call.kind.train_mode else self.now()
        is_hooked = events.on_backward_through(result, partial(_backward_reaches, call))
        if not is_hooked and not call.backward_passes:
            self._unhooked.append(call)

    def _backward_begins(self, args: Any, kwargs: Any) -> After:
        observer = self.observer
        is_nested = patching.in_backward()
        if self.is_paused or not (is_nested or threading.get_ident() == observer.thread):
            return None
        self._close_open_call()
        self.backward_passes += 1
        self.observes_generation = True
        if self._running_call and not is_nested:
            self._unhooked.append(self._running_call)
        for call in self._unhooked:
            call.backward_passes = 1
        self._unhooked.clear()

        owner = None
        if is_nested:
            owner = self._call_in_backward or observer.call_of_running_node()
            self._call_in_backward = None
        if self._observed and not is_nested:
            self._prepare_to_observe_backward(args[0], retains_graph=args[2])
        observer.backward_passes.append(BackwardPass(creates_graph=bool(args[3]), owner=owner))
        return self._backward_ends

    def _prepare_to_observe_backward(self, losses: Any, retains_graph: bool) -> None:
        waiting = [
            call
            for call in self._observed
            if call.observation and (self._graph_is_retained or not call.backward_passes)
        ]
        self._graph_is_retained |= bool(retains_graph)
        if not waiting and not self._samples_step:
            return
        started = perf_counter()
        hidden_kernels.inspect_graph(losses, self.observer.call_of_node)
        self.observer.overhead_s += perf_counter() - started
        self.observer.switch(True)

    def _backward_ends(self, _: Any) -> None:
        if self.observer.backward_passes.pop().creates_graph and not self.is_paused:
            self._open_call = self.calls[-1]  # The nodes of a gradient penalty are its own too.
        self.observer.follows_backward = True

    def _generation_begins(self, args: Any, kwargs: Any) -> After:
        if self._generation or threading.get_ident() != self.observer.thread:
            return None
        self._generation = Generation(
            model=args[0],
            options=kwargs,
            started=self.now(),
            in_training_step=frameworks.in_training_step(),
        )
        return self._generation_ends

    def _generation_ends(self, result: Any) -> None:
        generation, self._generation = self._generation, None
        if generation and generation.calls:
            self.idle_since = self.now()
            generation.finish(result, self.idle_since)

    def _engine_is_asked(self, on_own_devices: bool) -> After:
        is_evaluation = frameworks.in_training_step() is False
        if self.is_paused or is_evaluation or threading.get_ident() != self.observer.thread:
            return None
        self.pause(True)
        started = self.now()

        def answered(_: Any) -> None:
            self.pause(False)
            self._step.engine_requests.append((started, self.now(), on_own_devices))

        return answered

    def _graph_replays(self, args: Any, kwargs: Any) -> None:
        self.observer.replays += 1
        if self._running_call is None and not patching.in_backward():
            self._step.replayed_graphs = True
        elif patching.in_backward() and (call := self.observer.call_of_running_node()):
            call.observation = None

    def _compiling_begins(self) -> None:
        self.observer.is_muted = True

    def _compiling_ends(self, started: float, ended: float) -> None:
        self.observer.is_muted = False
        if (call := self._running_call) and (model := call.kind.model):
            # The new code may do other work, and its graph has one node as the old had.
            model.compilations += 1
            call.kind = call.kind._replace(compilations=model.compilations)

    def _graph_is_compiled(self, graph_module: Any, backend: Any) -> None:
        kind = self.calls[-1].kind
        code = self.pricer.compiled[kind.model, kind.makes_graph]
        code.read(graph_module, backend)
        self.observer.compiled_code_recomputes |= code.has_checkpoints


def _ignore(result: Any) -> None:
    """The end of a call that is not tracked. Having one keeps its submodules from being asked."""


@patching.skipped
def _backward_reaches(call: ModelCall, gradients: Any) -> None:
    backward = torch._C._current_graph_task_id()
    if backward != call.last_backward:
        call.last_backward = backward
        call.backward_passes += 1


def _added_tokens(earlier: ModelCall, later: ModelCall) -> int | None:
    """How many tokens each row has gained from one call to the next, if all have gained alike."""
    before, after = earlier.batch, later.batch
    if not (before and after and before.width and after.width) or before.rows != after.rows:
        return None
    if earlier.batches_loaded != later.batches_loaded:
        return None
    added = after.width - before.width
    if type(before.lengths) is list and after.lengths != [n + added for n in before.lengths]:
        return None
    return added


def _takes_one_token(named: parts.Parts) -> bool:
    ids = parts.first(named, ("decoder_input_ids", "input_ids"))
    return getattr(ids, "shape", (0,))[-1] == 1


def _read_batch(named: parts.Parts, model: LiveModel) -> Batch | None:
    """Read now, since the job may reuse its memory. An input of any other form is just a size."""
    try:
        return batches.read(named, model.has_decoder)
    except (InputError, RuntimeError, TypeError, ValueError, IndexError):
        return None
