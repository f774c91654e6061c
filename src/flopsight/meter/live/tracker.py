"""Following a job's model calls and backward passes, step by step."""

import threading
import time
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import nn

from flopsight.meter import parts
from flopsight.meter.live import frameworks, gradient_free, hidden_kernels, inputs
from flopsight.meter.live.calls import CallKind, ModelCall, Observation, TrackedStep
from flopsight.meter.live.generation import Generation
from flopsight.meter.live.models import ModelRegistry
from flopsight.meter.live.observer import BackwardPass, OperatorObserver
from flopsight.meter.live.pricing import Pricer
from flopsight.meter.live.roles import RoleAssigner
from flopsight.meter.live.routine import Routine
from flopsight.meter.live.sampling import Sampling
from flopsight.pytorch import calls as call_hooks
from flopsight.pytorch import events, patching
from flopsight.pytorch.patching import After, Patches, next_node_number, no_result_needed
from flopsight.pytorch.wrappers import is_redirected

_STEP_CODE = CallKind(None)
_MOST_CALLS = 2**15


class CallTracker:
    """`before_call(can_train)` is asked before a call, and may refuse it.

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
        self.sampling = Sampling(self.observer, self.pricer)
        # Backward passes so far, and batches that a loader has given.
        self.backward_passes = self.batches_loaded = 0
        # When the job last finished something, if it has not begun to train since.
        self.idle_since: float | None = None
        self.is_paused = False
        # While there is one, it logs the calls in the tracker's place. Whoever began it gives the
        # function that counts its steps.
        self.routine: Routine | None = None
        self._count_routine_steps: Callable[[], None] = lambda: None
        self._before_call = before_call or self._follow_first_trainer
        self._step = TrackedStep()
        self._backward_passes_before = 0
        # The latest call, until its nodes are counted, and while it is running.
        self._open_call: ModelCall | None = None
        self._running_call: ModelCall | None = None
        self._call_in_backward: ModelCall | None = None
        # A routine's last call, whose outputs have no hook to say whether a backward pass comes.
        self._left_by_routine: ModelCall | None = None
        # Calls whose outputs could not be hooked. The next backward pass is taken to reach them.
        self._unhooked: list[ModelCall] = []
        self._observed: list[ModelCall] = []
        self._graph_is_retained = False
        self._data_samples: gradient_free.DataSamples | None = None
        self._generation: Generation | None = None
        self._awake_since: tuple[float, float] | None = None
        self._charged_s = 0.0
        self._begin_step_code()

        call_hooks.hook_calls(patches, self._call_begins)
        patches.listen(torch.autograd, "_engine_run_backward", self._backward_begins)
        patches.listen(torch.cuda.CUDAGraph, "replay", self._graph_replays)
        events.on_compiled_functions(patches)
        events.on_compiling(patches, self._compiling_ends, self._compiling_begins)
        events.on_compiled_graphs(patches, self._graph_is_compiled)
        frameworks.on_generate(patches, self._generation_begins)
        frameworks.on_engine_rollouts(patches, self._engine_is_asked)
        patches.on_close(partial(self.observer.switch, False))

    # Steps

    def end_step(self, call_count: int | None = None) -> TrackedStep:
        """Take the step's calls: all, or the first `call_count` if the next step has begun."""
        self.leave_routine()
        self._close_open_call()
        step, self._step = self._step, TrackedStep()
        step.calls = self.calls[:call_count]
        del self.calls[:call_count]
        if len(step.calls) > 1:
            step.calls[0].nodes = 0
        step.backward_passes = self.backward_passes - self._backward_passes_before
        self._backward_passes_before = self.backward_passes
        if self._observed:
            self._end_observed_step(step)
        self._data_samples = self._left_by_routine = None
        self._graph_is_retained = False
        self._begin_step_code()
        return step

    def _end_observed_step(self, step: TrackedStep) -> None:
        observer = self.observer
        step.is_observed = any(call.observation for call in step.calls)
        if self.sampling.samples_step and not self.calls:
            step.optimizer_flops = observer.optimizer_flops
        observer.optimizer_flops = 0
        self._observed = [call for call in self.calls if call.observation]
        if not self._observed:
            observer.begin_call(None, None)
        step.overhead_s = observer.overhead_s - self._charged_s
        self._charged_s = observer.overhead_s

    def begin_step(self, on_device: bool, laws_need_data: bool) -> None:
        self.sampling.begin_step(on_device, laws_need_data)
        if self.sampling.samples_step and len(self.calls) == 1:
            self.observe_from_now()
            self._awake_since = perf_counter(), time.thread_time()

    def observe_from_now(self) -> None:
        self.calls[0].observation = Observation()
        self._observed.append(self.calls[0])
        self.observer.begin_call(self.calls[0], None)

    def _begin_step_code(self) -> None:
        if self.calls:
            self.calls.insert(0, ModelCall(_STEP_CODE, (), self.calls[0].first_node))
        else:
            self._open_call = ModelCall(_STEP_CODE, (), next_node_number())
            self.calls.append(self._open_call)

    # Routine

    def begin_routine(self, last_step: TrackedStep, count_steps: Callable[[], None]) -> None:
        """At the start of a step, if the last one called one model, each time for a backward."""
        calls = last_step.calls[1:]
        if self.sampling.samples_step or len(self.calls) > 1 or not calls:
            return
        kind = calls[0].kind
        is_regular = last_step.backward_passes == len(calls) and all(
            call.kind == kind and call.backward_passes == 1 for call in calls
        )
        if is_regular and kind.train_mode and kind.model and not kind.model.head_skips_unlabelled:
            is_priced = self.pricer.routine_check(kind)
            if is_priced and kind.model.module() is not None:
                self.routine, self._count_routine_steps = Routine(kind, is_priced), count_steps

    def take_routine_steps(self, may_join: bool) -> TrackedStep:
        """The steps that the routine has logged, as one."""
        assert self.routine is not None
        steps = self.routine.steps
        self.sampling.steps += steps
        step_code = ModelCall(_STEP_CODE, (), 0, repeats=steps)
        return TrackedStep(calls=[step_code, *self.routine.take_steps(may_join)], steps=steps)

    def leave_routine(self) -> None:
        routine = self.routine
        if routine is None:
            return
        self._count_routine_steps()
        self.routine = None
        calls = routine.take_unfinished_step()
        self.calls[0].first_node = calls[0].first_node if calls else next_node_number()
        self.calls += calls
        self.backward_passes += sum(call.backward_passes for call in calls)
        self.idle_since = None if calls else routine.last_step_ended or self.idle_since
        for call in calls:
            call.batches_loaded = self.batches_loaded
        if calls:
            self._open_call = self._left_by_routine = calls[-1] if routine.open_call else None

    # What else the job does

    def follow_this_thread(self) -> None:
        self.observer.thread = threading.get_ident()

    def _follow_first_trainer(self, can_train: bool) -> bool:
        """A meter may be made in one thread, and used in another. A loader's is not the job's."""
        if threading.get_ident() != self.observer.thread:
            if self.backward_passes or not can_train:
                return False
            self.follow_this_thread()
        return True

    def pause(self, paused: bool) -> None:
        """Nothing that runs in a pause belongs to a step."""
        self.leave_routine()
        self._close_open_call()
        self.is_paused = paused
        self.observer.begin_call(None if paused else self.calls[-1], None)
        self.note_activity()

    def note_optimizer(self) -> None:
        """The job has made an optimizer, perhaps for new weights. Calls before the first one set
        the job up, as a pass that finds the shapes of lazy modules does."""
        self.leave_routine()
        self.models.forget_structure()
        if not self.backward_passes:
            for call in self.calls[1:]:
                call.is_set_up = True

    def note_activity(self) -> None:
        """Loading a batch or saving a checkpoint has just ended."""
        if self._awake_since:
            self._awake_since = perf_counter(), time.thread_time()

    def _engine_is_asked(self, on_own_devices: bool) -> After:
        is_evaluation = frameworks.in_training_step() is False
        if self.is_paused or is_evaluation or threading.get_ident() != self.observer.thread:
            return None
        self.pause(True)
        started = self.now()

        def answered(_: Any) -> None:
            self.pause(False)
            self._step.engine_requests += ((started, self.now(), on_own_devices),)

        return answered

    def _graph_replays(self, args: Any, kwargs: Any) -> None:
        """A replay runs no operator, so an observation that holds one has missed work."""
        if self.routine and (self.routine.open_call or patching.in_backward()):
            return
        self.leave_routine()
        if patching.in_backward():
            call = self.observer.call_of_running_node()
        else:
            call = self._running_call
            self._step.replayed_graphs |= call is None
        if call:
            call.observation = None

    def _compiling_begins(self) -> None:
        self.observer.is_muted = True
        if self.routine and not patching.in_backward():
            self.leave_routine()
            self._running_call = self._left_by_routine

    def _compiling_ends(self, started: float, ended: float) -> None:
        self.observer.is_muted = False
        if (call := self._running_call) and (model := call.kind.model):
            # The new code may do other work, and its graph has one node as the old had.
            model.compilations += 1
            call.kind = call.kind._replace(compilations=model.compilations)
            self._step.is_as_expected = False
            if call is self._left_by_routine:
                self._running_call = None

    def _graph_is_compiled(self, graph_module: Any, backend: Any) -> None:
        kind = self.calls[-1].kind
        code = self.pricer.compiled[kind.model, kind.makes_graph]
        code.read(graph_module, backend)
        self.observer.compiled_code_recomputes |= code.has_checkpoints

    # Calls

    def _call_begins(self, subject: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> After:
        if self.is_paused:
            return no_result_needed
        routine = self.routine
        is_usual_model = routine and subject is routine.model.wrapped()
        if routine and is_usual_model and routine.begin_call(subject, args, kwargs):
            return no_result_needed
        in_backward = patching.in_backward()
        if in_backward and not self._repeats_a_gradient_free_call(subject):
            return no_result_needed
        if isinstance(subject, nn.Module):
            if is_redirected(subject):
                return None
            model = self.models.of_module(subject)
            positional_names = model.argument_names if model else []
        else:
            model, positional_names = self.models.of_function(subject, args), []
        if model is None:
            return None
        if routine and threading.get_ident() == self.observer.thread:
            self.leave_routine()

        in_function = patching.in_function_forward()
        makes_graph = torch.is_grad_enabled() or in_function
        earlier_passes = self._generation.calls if self._generation else None
        flags = (
            earlier_passes[0].kind.trainable_flags if earlier_passes else model.trainable_flags()
        )
        can_train = makes_graph and any(flags)
        if not (in_backward or self._before_call(can_train)):
            return no_result_needed

        arguments = parts.arguments_by_name(positional_names, args, kwargs)
        names, sizes = inputs.describe(arguments)
        decodes = bool(earlier_passes) and inputs.is_one_token(arguments)
        train_mode = getattr(model.module(), "training", False)
        kind = CallKind(model, names, flags, makes_graph, train_mode, decodes, model.compilations)
        # A reentrant checkpoint has made its node before it calls the model.
        first_node = next_node_number() - 1 if in_function else next_node_number()
        call = ModelCall(kind, sizes, first_node, perf_counter())
        may_read = not patching.capturing()
        if may_read and not decodes:
            call.batch = inputs.read_batch(arguments, model.has_decoder)
        if not (can_train and train_mode) or not self.sampling.steps:
            self._note_possible_evaluation(call, arguments)
        elif self._data_samples:
            self._data_samples.take(call, arguments)
        self._add(call)

        if self.sampling.should_observe(call):
            self._begin_observing(call, subject, arguments, may_read)
        else:
            if may_read and model.head_skips_unlabelled:
                call.labels = inputs.labelled_positions(arguments)
            self.observer.begin_call(call, subject)
        return partial(self._call_ends, call, in_function)

    def _add(self, call: ModelCall) -> None:
        self._close_open_call()
        if self._awake_since:
            since_s, cpu_s = self._awake_since
            self._step.asleep_s = perf_counter() - since_s - (time.thread_time() - cpu_s)
            self._awake_since = None
        if len(self.calls) >= _MOST_CALLS:
            del self.calls[1 : _MOST_CALLS // 2]
            self._step.lost_calls = True
        self.calls.append(call)
        self._open_call = self._running_call = call
        call.batches_loaded = self.batches_loaded
        call.ignored = not self.sampling.steps and events.is_rehearsal()
        call.idle_since, self.idle_since = self.idle_since, None
        if self.observer.backward_passes:
            self._call_in_backward = call

    def _close_open_call(self) -> None:
        if call := self._open_call:
            call.nodes = max(0, next_node_number() - call.first_node)
            self._open_call = None
            if call.kind.model and call.nodes not in call.kind.model.node_counts:
                self._step.is_as_expected = False

    def _repeats_a_gradient_free_call(self, subject: Any) -> bool:
        """GradCache calls its model again inside the backward pass. So does a checkpoint, but that
        one repeats a call that made a graph."""
        model = self.models.if_known(subject) if isinstance(subject, nn.Module) else None
        first = model and next((call for call in self.calls if call.kind.model is model), None)
        return bool(first and not first.kind.makes_graph and events.in_gradient_hook())

    def _note_possible_evaluation(self, call: ModelCall, arguments: parts.Parts) -> None:
        if generation := self._generation:
            call.generates, call.in_training_step = True, generation.in_training_step
            if not generation.calls:
                generation.prompt_mask = arguments.get("attention_mask")
            generation.calls.append(call)
        else:
            call.started = self.now()
            call.in_training_step = frameworks.in_training_step()
            if not call.kind.makes_graph:
                gradient_free.notice_generation_loop(call, arguments, self.calls)
        is_undecided = call.in_training_step is None and not call.kind.decodes
        if not self.sampling.steps or (is_undecided and not self.roles.is_regular(call)):
            self._data_samples = self._data_samples or gradient_free.DataSamples()
            self._data_samples.take(call, arguments)

    def _begin_observing(
        self, call: ModelCall, subject: Any, arguments: parts.Parts, may_read: bool
    ) -> None:
        started = perf_counter()
        call.observation = Observation()
        self._observed.append(call)
        real_tokens = None
        with patching.unrecorded():
            if may_read and call.batch and call.batch.width:
                call.labels = inputs.labelled_positions(arguments)
                real_tokens = inputs.real_tokens(arguments, call.batch)
            if may_read and call.data_sample is None and call.kind.makes_graph:
                call.data_sample = inputs.data_sample(arguments)
        self.observer.overhead_s += perf_counter() - started
        self.observer.begin_call(call, subject, real_tokens)
        call_hooks.watch_submodules(self.observer)

    def _call_ends(self, call: ModelCall, in_function: bool, result: Any) -> None:
        self._running_call = None
        self.observer.end_call()
        made_nodes = in_function or next_node_number() != call.first_node
        if call.kind.makes_graph and made_nodes:
            call.ended = perf_counter() if call.kind.train_mode else self.now()
            self._hook(call, events.output_nodes(result))
        elif not self._generation:
            call.ended = self.idle_since = self.now()

    def _generation_begins(self, args: Any, kwargs: Any) -> After:
        if self._generation or threading.get_ident() != self.observer.thread:
            return None
        self.leave_routine()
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

    # Backward passes

    def _hook(self, call: ModelCall, nodes: list[Any]) -> None:
        """Count the backward passes that reach the call's output `nodes`."""
        if nodes and not patching.compiles_autograd():  # It would compile the hook.
            for node in nodes:
                node.register_prehook(partial(_backward_reaches, call))
        elif not call.backward_passes:
            self._unhooked.append(call)

    def _backward_begins(self, args: Any, kwargs: Any) -> After:
        losses, _, retains_graph, creates_graph, *_ = args
        if self.routine:
            if patching.in_backward() or (not retains_graph and self.routine.begin_backward()):
                return None
            self.leave_routine()
        observer = self.observer
        is_nested = patching.in_backward()
        if self.is_paused or not (is_nested or threading.get_ident() == observer.thread):
            return None
        self._close_open_call()
        self.backward_passes += 1
        self.sampling.observes_generation = True
        if self._running_call and not is_nested:
            self._unhooked.append(self._running_call)
        for call in self._unhooked:
            call.backward_passes = 1
        self._unhooked.clear()
        if (unhooked := self._left_by_routine) and not is_nested:
            numbers = range(unhooked.first_node, unhooked.first_node + unhooked.nodes)
            if any(node._sequence_nr() in numbers for node in events.graph_nodes(losses)):
                unhooked.backward_passes += 1

        owner = None
        if is_nested:
            owner = self._call_in_backward or observer.call_of_running_node()
            self._call_in_backward = None
        elif self._observed:
            self._prepare_to_observe_backward(losses, retains_graph)
        observer.backward_passes.append(BackwardPass(creates_graph=creates_graph, owner=owner))
        return self._backward_ends

    def _prepare_to_observe_backward(self, losses: Any, retains_graph: bool) -> None:
        may_reach_observed = self._graph_is_retained or not all(
            call.backward_passes for call in self._observed if call.kind.makes_graph
        )
        self._graph_is_retained |= retains_graph
        if may_reach_observed:
            started = perf_counter()
            hidden_kernels.inspect_graph(losses, self.observer.call_of_node)
            self.observer.overhead_s += perf_counter() - started
            self.observer.switch(True)

    def _backward_ends(self, _: Any) -> None:
        if self.observer.backward_passes.pop().creates_graph and not self.is_paused:
            self._open_call = self.calls[-1]  # The nodes of a gradient penalty are its own too.
        self.observer.follows_backward = True


@patching.skipped
def _backward_reaches(call: ModelCall, gradients: Any) -> None:
    backward = torch._C._current_graph_task_id()
    if backward != call.last_backward:
        call.last_backward = backward
        call.backward_passes += 1
