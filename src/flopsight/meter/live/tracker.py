"""Following a job's model calls and backward passes, step by step."""

import threading
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import nn

from flopsight.core.literals import Role
from flopsight.meter import batch_inputs
from flopsight.meter.frameworks import megatron, trainers, verl
from flopsight.meter.hooks import autograd, events, operator_hooks
from flopsight.meter.hooks import module_calls as call_hooks
from flopsight.meter.hooks.layer_weights import WeightCount
from flopsight.meter.live import inputs
from flopsight.meter.live.backward import BackwardRequest, BackwardTracker
from flopsight.meter.live.calls import CallKind, EngineRequest, ModelCall, TrackedStep
from flopsight.meter.live.compilations import Compilations
from flopsight.meter.live.cuda_graphs import CudaGraphs
from flopsight.meter.live.direct_calls import DirectCalls
from flopsight.meter.live.generation import Generation
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.observation.library_kernels import LibraryKernels
from flopsight.meter.live.observation.observed_calls import ObservedCalls
from flopsight.meter.live.observation.observer import OperatorObserver
from flopsight.meter.live.observation.sampling import Sampling
from flopsight.meter.live.other_threads import OtherThreads
from flopsight.meter.live.prediction.pricing import Pricer
from flopsight.meter.live.registry import ModelRegistry
from flopsight.meter.live.roles.assigner import RoleAssigner
from flopsight.meter.live.roles.evidence import RoleEvidence
from flopsight.meter.live.routes.conditional_use import ConditionalUse
from flopsight.meter.live.routes.conditional_weights import GradientMarks
from flopsight.meter.live.routine.call_log import Routine
from flopsight.meter.live.running_step import STEP_CODE, RunningStep
from flopsight.meter.live.sleep_watch import SleepWatch
from flopsight.pytorch import patching
from flopsight.pytorch.patching import AfterHook, Patches, next_node_number, no_result_needed
from flopsight.pytorch.wrappers import is_redirected

_EndMark = Callable[[], None] | None


class Progress(NamedTuple):
    """How many calls the running step has made, and how many backward passes the job has."""

    calls: int
    backward_passes: int


class CallTracker:
    """Hooks a job's model calls, and keeps those of the running step in `calls`.

    `before_call(can_train)` is asked before each call, and may refuse it. `now` is the meter's
    clock, which on a device also marks the device's queue.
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
        self.backward = BackwardTracker(self.observer)
        self._conditional = ConditionalUse(self.observer)
        self._step = RunningStep(self.calls, self.backward)
        kernels = LibraryKernels(self.observer, patches, on_fault)
        self._compilations = Compilations(self._step, self.observer, self.pricer, kernels)
        self.sampling = Sampling(self.observer, self.pricer)
        self.cuda_graphs = CudaGraphs()
        # Told of the replay of a CUDA graph that holds the end of a step.
        self.on_replayed_step: Callable[[], None] = lambda: None
        # Asked of a model that begins to generate before any training. The calls that are then
        # observed wait in `observed_prefill`.
        self.wants_prefill: Callable[[Any, Any], bool] = lambda model, options: False
        self.observed_prefill: list[ModelCall] = []
        # Tells a running profile that frozen or generating work begins. Returns what ends that.
        self.mark_role: Callable[[Role], _EndMark] = lambda role: None
        self.other_threads = OtherThreads()
        self.batches_loaded = 0
        # When the job last finished something, if it has not begun to train since.
        self.idle_since: float | None = None
        self.is_paused = False
        # Whether rollouts are made on the job's devices, by processes that the meter is not in.
        self.has_colocated_engine = False
        # While there is one, it logs the calls in the tracker's place. Whoever began it gives the
        # function that counts its steps.
        self.routine: Routine | None = None
        self._count_routine_steps: Callable[[], None] = lambda: None
        self._before_call = before_call or self.claim_training_thread
        self._observed = ObservedCalls(self.observer)
        self._direct_calls = DirectCalls(
            self.models, self.observer, self._call_begins, self._resume_call
        )
        self._last_step_was_observed = False
        self._evidence = RoleEvidence(self.roles, self.calls)
        self._generation: Generation | None = None
        self._sleep = SleepWatch()

        call_hooks.hook_calls(patches, self._call_begins)
        patches.listen(torch.autograd, "_engine_run_backward", self._backward_begins)
        megatron.on_backward(patches, self._backward_begins)
        megatron.refuse_unmeasured_schedules(patches)
        patches.listen(torch.cuda.CUDAGraph, "capture_begin", lambda *_: self.leave_routine())
        patches.listen(torch.cuda.CUDAGraph, "capture_end", self._capture_ends)
        patches.listen(torch.cuda.CUDAGraph, "replay", self._graph_replays)
        events.on_compiled_functions(patches)
        events.on_compiling(patches, lambda *_: self._compilations.end(), self._compiling_begins)
        events.on_compiled_graphs(patches, self._compilations.read_graph)
        trainers.on_generate(patches, self._generation_begins)
        trainers.on_engine_rollouts(patches, self._engine_is_asked)
        verl.on_colocated_engine(patches, self._engine_is_colocated)
        patches.on_close(partial(self.observer.switch, False))

    # Steps

    def progress(self) -> Progress:
        logged = self.routine.calls_in_open_step if self.routine else 0
        return Progress(len(self.calls) + logged, self.backward.passes + logged)

    def end_step(self, call_count: int | None = None) -> TrackedStep:
        """Take the step's calls: all, or the first `call_count` if the next step has begun."""
        self.leave_routine()
        step = self._step.end(call_count)
        if self._observed.calls:
            self._observed.end_step(step, self.calls)
            if self.sampling.samples_step and len(self.calls) == 1 and not step.replayed_graphs:
                step.optimizer_flops = self.observer.optimizer_flops
        self.observer.optimizer_flops = 0
        if step.calls[0].nodes:
            self.observer.step_code_trains = True
        self._last_step_was_observed = step.is_observed
        self.sampling.end_step(step)
        self._evidence.end_step()
        return step

    def begin_step(self, on_device: bool, formulas_need_data: bool) -> None:
        # Calls that no formula prices come in runs, and switching costs as much as observing one.
        is_learning = self._last_step_was_observed and not self.sampling.samples_step
        self.sampling.begin_step(on_device, formulas_need_data)
        if self.sampling.samples_step and len(self.calls) == 1:
            self.observe_from_now()
            self._sleep.start()
        elif not (self._observed.calls or is_learning):
            self.observer.switch(False)

    def observe_from_now(self) -> None:
        self._observed.begin_step_code(self.calls[0])

    # Routine

    def begin_routine(self, last_step: TrackedStep, count_steps: Callable[[], None]) -> None:
        """At the start of a step, if the last one called one model, each time for a backward."""
        calls = last_step.calls[1:]
        if self.sampling.samples_step or self.observer.is_on or len(self.calls) > 1 or not calls:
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
        self.sampling.add_steps(steps)
        step_code = ModelCall(STEP_CODE, (), 0, repeats=steps)
        return TrackedStep(calls=[step_code, *self.routine.take_steps(may_join)], steps=steps)

    def leave_routine(self) -> None:
        routine = self.routine
        if routine is None:
            return
        self._count_routine_steps()
        self.routine = None
        calls = routine.take_unfinished_step()
        self._step.add_logged(calls, last_is_open=routine.open_call is not None)
        self.idle_since = None if calls else routine.last_step_ended or self.idle_since
        for call in calls:
            call.batches_loaded = self.batches_loaded

    # What else the job does

    def follow_this_thread(self) -> None:
        self.observer.thread = threading.get_ident()

    def claim_training_thread(self, can_train: bool) -> bool:
        """Before a call: whether the meter follows this thread, which it may begin to do now.

        A job may try its model in one thread, and train it in another.
        """
        if threading.get_ident() == self.observer.thread:
            return True
        is_first_claim = can_train and self.other_threads.note_trainable_call()
        # `DataParallel` runs its replicas in threads, while its own call is running.
        if not is_first_claim or self.backward.passes or self._step.running_call:
            return False
        self.start_again_in_this_thread()
        return True

    def start_again_in_this_thread(self) -> None:
        """The calls so far are dropped. Each thread numbers its autograd nodes by itself."""
        self.follow_this_thread()
        operator_hooks.set_owner_thread()
        self._observed.end_step(self._step.end(None), self.calls)
        self._step.running_call = None
        self.observe_from_now()

    def pause(self, paused: bool) -> None:
        """Nothing that runs in a pause belongs to a step."""
        self.leave_routine()
        self._step.close_open_call()
        self.is_paused = paused
        self.observer.begin_call(None if paused else self.calls[-1], None)
        self.note_activity()

    def note_optimizer(self) -> None:
        """The job has made an optimizer, perhaps for new weights. Calls before the first one set
        the job up, as a pass that finds the shapes of lazy modules does."""
        self.leave_routine()
        self.models.forget_structure()
        if not self.backward.passes:
            for call in self.calls[1:]:
                call.is_set_up = True

    def loading_begins(self) -> AfterHook:
        """A dataset's own matmuls are the loader's. A model that it calls may be the step's."""
        if threading.get_ident() != self.observer.thread:
            self.other_threads.loading_begins()
            return lambda batch: self.other_threads.loading_ends()
        if self.is_paused or self.observer.is_loading:
            return None
        self.observer.is_loading = True
        return self.loading_ends

    def loading_ends(self, batch: Any) -> None:
        self.observer.is_loading = False
        self.batches_loaded += 1
        self.note_activity()

    def note_activity(self) -> None:
        """Loading a batch or saving a checkpoint has just ended."""
        if self._sleep.is_running:
            self._sleep.start()

    def _engine_is_colocated(self) -> None:
        self.has_colocated_engine = True

    def _engine_is_asked(self, on_own_devices: bool) -> AfterHook:
        is_evaluation = trainers.in_training_step() is False
        if self.is_paused or is_evaluation or threading.get_ident() != self.observer.thread:
            return None
        self.pause(True)
        started = self.now()

        def answered(_: Any) -> None:
            self.pause(False)
            self._step.tracked.engine_requests += (
                EngineRequest(started, self.now(), on_own_devices),
            )

        return answered

    def _capture_ends(self, args: Any, kwargs: Any) -> None:
        if self._step.running_call is None:
            self._step.close_open_call()
        self.cuda_graphs.end_capture(args[0])

    def _graph_replays(self, args: Any, kwargs: Any) -> AfterHook:
        in_backward = patching.in_backward()
        if not (self.is_paused or in_backward):
            self._assume_replayed_weights()
        if self.is_paused or (self.routine and (self.routine.open_call or in_backward)):
            return None
        self.leave_routine()
        if in_backward or self._step.running_call:
            # A replay runs no operator, so an observation that holds one has missed work.
            call = self.observer.call_of_running_node() if in_backward else self._step.running_call
            if call:
                call.observation = None
            return None
        capture = self.cuda_graphs.capture_of(args[0])
        calls = list(capture.replayed_calls()) if capture else []
        if not self._before_call(any(call.backward_passes for call in calls)):
            return None
        self._step.tracked.replayed_graphs = True
        for call in calls:
            self._add(call)
            self._step.open_call = self._step.running_call = None
            self.backward.passes += call.backward_passes
        if capture and capture.ends_step:
            return lambda _: self.on_replayed_step()
        return None

    def _assume_replayed_weights(self) -> None:
        """No layer shows in a graph that a call replays, so it keeps the latest observed weights.

        Inductor replays its graphs inside compiled code, which is counted already.
        """
        weights, call = call_hooks.running_weights(), self._step.running_call
        model = self.routine.model if self.routine else call and call.kind.model
        if model and not weights.has_compiled_graph:
            weights.assumed = model.routes.latest_layer_weights

    def _compiling_begins(self) -> None:
        self._compilations.begin()
        if not patching.in_backward():
            self.leave_routine()

    # Calls

    def _call_begins(
        self, subject: Any, args: tuple[Any, ...], kwargs: dict[str, Any], weights: WeightCount
    ) -> AfterHook:
        """Returns what is to be told of the call's end.

        None makes the call transparent, so that the modules it calls are outermost. With
        `no_result_needed` they are not: the call is ignored whole, or the routine has logged it.
        """
        if self.is_paused:
            return no_result_needed
        routine = self.routine
        is_usual_model = routine and subject is routine.model.wrapped()
        if routine and is_usual_model and routine.begin_call(subject, args, kwargs, weights):
            return no_result_needed
        in_backward = patching.in_backward()
        if in_backward and not self._repeats_a_gradient_free_call(subject):
            return no_result_needed
        if inputs.computes_nothing(args, kwargs):
            return no_result_needed
        if isinstance(subject, nn.Module):
            model = None if is_redirected(subject) else self.models.of_module(subject)
        else:
            model = self.models.of_function(subject, args)
        if model is None:
            return None
        if after := self._direct_calls.layer_begins(model, subject, args, kwargs, weights):
            return after
        if routine and threading.get_ident() == self.observer.thread:
            self.leave_routine()

        makes_graph = torch.is_grad_enabled() or patching.in_function_forward()
        earlier_passes = self._generation.calls if self._generation else None
        flags = (
            earlier_passes[0].kind.trainable_flags if earlier_passes else model.trainable_flags()
        )
        can_train = makes_graph and any(flags)
        if not (in_backward or self._before_call(can_train)):
            steps = self.sampling.steps + (routine.steps if routine else 0)
            self.other_threads.note_call(subject, self.observer.thread, steps)
            return no_result_needed
        if isinstance(subject, nn.Module):
            arguments = model.arguments_by_name(args, kwargs)
        else:
            arguments = batch_inputs.arguments_by_name([], args, kwargs)
        call = self._new_call(model, arguments, flags, makes_graph)
        call.layer_weights = weights
        if patching.is_capturing_cuda_graph():
            self._add_captured(call, arguments)
            self.observer.begin_call(call, subject)
        else:
            self._add_running(call, subject, arguments)
        return partial(self._call_ends, call, self._mark_in_profile(call))

    def _mark_in_profile(self, call: ModelCall) -> _EndMark:
        """None for a call that can train, or that looks like an evaluation."""
        if call.kind.can_train or self._generation or not self.roles.expects_to_need(call):
            return None
        return self.mark_role("generation" if call.generates else "frozen")

    def _resume_call(self, weights: WeightCount) -> AfterHook:
        """A direct call goes on with another layer. None unless it is still the open call."""
        if self.routine:
            logged = self.routine.open_call
            return no_result_needed if logged and logged.layer_weights is weights else None
        call = self._step.open_call
        if call is None or call.layer_weights is not weights:
            return None
        self._step.running_call, self.idle_since = call, None
        self._observed.resume(call)
        return partial(self._call_ends, call, self._mark_in_profile(call))

    def _new_call(
        self, model: LiveModel, arguments: batch_inputs.BatchParts, flags: bytes, makes_graph: bool
    ) -> ModelCall:
        names, sizes = inputs.describe(arguments)
        follows_prefill = bool(self._generation and self._generation.calls)
        decodes = follows_prefill and inputs.is_one_token(arguments)
        train_mode = model.is_in_train_mode()
        kind = CallKind(model, names, flags, makes_graph, train_mode, decodes, model.compilations)
        first_node = next_node_number()
        if patching.in_function_forward():
            first_node -= 1  # A reentrant checkpoint has made its node before it calls the model.
        return ModelCall(
            kind,
            sizes,
            first_node,
            perf_counter(),
            batches_loaded=self.batches_loaded,
            in_loader=self.observer.is_loading,
        )

    def _add_captured(self, call: ModelCall, arguments: batch_inputs.BatchParts) -> None:
        """No value may be read during the capture of a CUDA graph, and the call does not run."""
        assert call.kind.model is not None
        call.batch = inputs.batch_by_shape(arguments, call.kind.model.has_decoder)
        call.ignored = True
        self.cuda_graphs.open_capture.add(call, arguments)
        self._add(call)

    def _add_running(
        self, call: ModelCall, subject: Any, arguments: batch_inputs.BatchParts
    ) -> None:
        kind, model = call.kind, call.kind.model
        assert model is not None
        if not kind.decodes:
            call.batch = inputs.read_batch(arguments, model.has_decoder)
            call.read_padding(arguments)
        may_be_training = kind.train_mode and kind.can_train
        is_first_step = not self.sampling.steps
        if may_be_training and not is_first_step:
            self._evidence.note_training_call(call, arguments)
        else:
            if not self._generation:
                call.started = self.now()
            self._evidence.note_possible_evaluation(
                call, arguments, self._generation, is_first_step
            )
        call.ignored = is_first_step and events.is_rehearsal()
        self._add(call)
        is_prefill = self._generation is not None and self._generation.takes_as_prefill(call)
        may_be_needed = not self.roles.expects_evaluation(call)
        if is_prefill or (may_be_needed and self.sampling.should_observe(call)):
            self._observed.begin(call, subject, arguments)
        else:
            if model.head_skips_unlabelled:
                call.labels = inputs.labelled_positions(arguments)
            self.observer.begin_call(call, subject)

    def _add(self, call: ModelCall) -> None:
        self._step.add(call)
        if self._sleep.is_running:
            self._step.tracked.asleep_s = self._sleep.stop()
        call.batches_loaded = self.batches_loaded
        call.idle_since, self.idle_since = self.idle_since, None
        if self.observer.running_backwards:
            self.backward.call_in_backward = call

    def _repeats_a_gradient_free_call(self, subject: Any) -> bool:
        """GradCache calls its model again inside the backward pass. So does a checkpoint, but that
        one repeats a call that made a graph."""
        model = self.models.if_known(subject) if isinstance(subject, nn.Module) else None
        first = model and next((call for call in self.calls if call.kind.model is model), None)
        return bool(first and not first.kind.makes_graph and autograd.in_gradient_hook())

    def _call_ends(self, call: ModelCall, end_mark: _EndMark, result: Any) -> None:
        if end_mark:
            end_mark()
        self._step.running_call = None
        call.may_have_graph = call.kind.makes_graph and next_node_number() != call.first_node
        self._observed.end(call)
        if call.may_have_graph:
            call.ended = perf_counter() if call.kind.train_mode else self.now()
            self.backward.watch_outputs(call, result)
        elif not self._generation:
            call.ended = self.idle_since = self.now()

    def _generation_begins(self, args: Any, kwargs: Any) -> AfterHook:
        if self._generation or self.is_paused:
            return self._generation.inner_call_begins() if self._generation else None
        job_thread = self.observer.thread
        wants_prefill = not self.backward.passes and self.wants_prefill(args[0], kwargs)
        if wants_prefill:
            self.follow_this_thread()  # A streamer has `generate` run in a thread of its own.
        elif threading.get_ident() != job_thread:
            return None
        self.leave_routine()
        self._generation = Generation(
            model=args[0],
            options=kwargs,
            started=self.now(),
            in_training_step=trainers.in_training_step(),
            prefill=[] if wants_prefill else None,
        )
        is_evaluation = self._generation.in_training_step is False
        end_mark = None if is_evaluation else self.mark_role("generation")
        return partial(self._generation_ends, job_thread, end_mark)

    def _generation_ends(self, job_thread: int, end_mark: _EndMark, result: Any) -> None:
        if end_mark:
            end_mark()
        generation, self._generation = self._generation, None
        self.observer.thread = job_thread
        if generation and generation.prefill:
            self.observed_prefill = generation.prefill
        if generation and generation.calls:
            self.idle_since = self.now()
            generation.finish(result, self.idle_since)

    # Backward passes

    def _backward_begins(self, args: Any, kwargs: Any) -> AfterHook:
        if self._compilations.thread == threading.get_ident():
            return None  # The compiler traces a backward pass, which is none of the job's.
        is_nested = patching.in_backward()
        if self.routine:
            retains_graph = args[2]
            if is_nested:
                return None
            if not retains_graph and self.routine.begin_backward():
                weights = self.routine.model.conditional_weights
                if not weights.watched:
                    return None
                return partial(self._routine_backward_ends, weights.marks_before_pass(None))
            self.leave_routine()
        if self.is_paused or not (is_nested or threading.get_ident() == self.observer.thread):
            return None
        request = BackwardRequest.of(args, kwargs)
        if any(map(patching.is_without_data, request.losses)):
            return None
        self._step.close_open_call()
        self.sampling.observes_generation = True
        fills_gradients = kwargs.get("accumulate_grad") and not is_nested
        observed = self._observed.calls
        marks = self._conditional.gradient_marks(observed) if fills_gradients else {}
        self.backward.begin_pass(request, self._step.running_call, observed)
        return partial(self._backward_ends, marks, request.losses)

    def _routine_backward_ends(self, marks: GradientMarks, _: Any) -> None:
        if self.routine:
            weights = self.routine.model.conditional_weights
            size = weights.size_of(weights.update_after_pass(marks))
            if not self.routine.add_conditional_weights(size):
                self.leave_routine()
                self._step.note_changed_route(self.calls[-1])

    def _backward_ends(self, marks: dict[LiveModel, GradientMarks], losses: Any, _: Any) -> None:
        ended = self.backward.end_pass()
        if ended.creates_graph and not self.is_paused:
            # The nodes of a gradient penalty are the latest call's too.
            self._step.open_call = self.calls[-1]
        if any(call.is_of_earlier_step for call in ended.reached):
            self._step.tracked.has_late_backward = True
        if any(marks.values()):
            self._conditional.add_to_calls(marks, ended.reached, losses)
            for call in ended.reached:
                self._step.note_changed_route(call)
