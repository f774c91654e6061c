"""Metering a torch job from outside: its model, steps and pauses are found by listening."""

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any
from weakref import WeakSet

import torch

from flopsight.analysis.live import Figures
from flopsight.core import exit
from flopsight.meter import idle, notes, passes
from flopsight.meter.driven import DrivenMeter
from flopsight.meter.faults import Faults
from flopsight.meter.passes import Pass, Roots
from flopsight.meter.pattern import Counted
from flopsight.pytorch import events
from flopsight.pytorch.calls import Calls
from flopsight.pytorch.loose import Loose, made_so_far
from flopsight.pytorch.patching import After, Patches, in_backward
from flopsight.pytorch.tracer.values import tensors_under
from flopsight.record.own_run import own_run

_MOST_PASSES = 2**14


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`options` are the meter's. With `told_of_steps`, a framework calls `Job.step`."""

    options: dict[str, Any] = field(default_factory=dict)
    began: float = field(default_factory=perf_counter)
    accumulation: int | None = None
    tokens: int | None = None
    profile: int = 0
    told_of_steps: bool = False
    on_open: Callable[[Path], None] | None = None


class Job:
    """A pass is training if a backward pass reaches it. A step ends when every optimizer has
    stepped, or where one of them did, once it steps again.
    """

    def __init__(self, plan: Plan) -> None:
        self.meter: DrivenMeter | None = None
        self._plan, self._pid, self._thread = plan, os.getpid(), 0
        self._own_run = own_run(plan.options.get("resume", False))
        self._roots = Roots()
        self._passes: list[Pass] = []
        self._counted = Counted()
        # The products outside the modules, in a step that may have to be counted.
        self._loose: Loose | None = None
        self._expected: WeakSet[Any] = WeakSet()
        self._stepped: WeakSet[Any] = WeakSet()
        self._ripe: tuple[int, float, int] | None = None
        self._backwards = 0
        self._had_idle = False
        self._saved_in, self._recurring = -2, False
        # When the job last finished something, if it has not begun to train since.
        self._free_since: float | None = None
        self._patches = patches = Patches(self._failed)
        self._steps = events.Steps(
            patches, self._optimizer_stepped, self._optimizer_created, self._backward
        )
        self._calls = Calls(patches, self._called)
        self._calls.search(True)
        events.on_loading(patches, self._loading)
        events.on_saving(patches, self._saving)
        events.on_compiled_functions(patches)

    def step(self) -> None:
        self._patches.guarded(self._step)()

    def figures(self) -> Figures:
        try:
            return self.meter.figures() if self.meter and self.meter.on else {}
        except Exception as error:
            self._failed(error)
            return {}

    def close(self) -> None:
        self._patches.guarded(self._finish)()
        self._patches.close()
        exit.cancel(self.close)
        if self.meter and os.getpid() == self._pid:
            self.meter.close()

    def _failed(self, error: Exception) -> None:
        self._patches.close()
        if self.meter:
            self.meter.fail(error)
        else:
            Faults().warn("meter-stopped", "The job is not metered", error, "")

    def _ours(self) -> DrivenMeter | None:
        """Threads and forks that the job starts, such as a loader's, are not the job."""
        meter = self.meter
        return meter if threading.get_ident() == self._thread and os.getpid() == self._pid else None

    def _start(self, began: float) -> DrivenMeter:
        plan = self._plan
        options = plan.options | {"resume": self._own_run}
        self.meter = DrivenMeter(perf_counter() - began, plan.on_open, plan.profile, options)
        self._pid, self._thread = os.getpid(), threading.get_ident()
        if plan.told_of_steps:
            self.meter.keep_figures()
        exit.cancel(self.close)
        exit.at_exit(self.close)
        return self.meter

    def _called(self, subject: Any, args: Any, kwargs: Any) -> After:
        graph = torch.is_grad_enabled()
        if (root := self._roots.of(subject, args)) is None:
            return None
        if self.meter is None:
            if not (graph and root.trainable()) or events.in_loader_worker():
                return None
            self._start(self._plan.began)
        if not (meter := self._ours()) or not meter.on:
            return None
        if self._counted.main is None and events.is_rehearsal():
            return None
        self._catch_up()
        module, last = root.module(), self._passes[-1] if self._passes else None
        training, direct = getattr(module, "training", False), isinstance(subject, torch.nn.Module)
        if (
            last
            and last.root is root
            and not (graph or last.graph)
            and self._free_since is last.end
        ):
            current = last
            current.training &= training
        else:
            start = (None if graph else self._free_since) or meter.recorder.now()
            current = Pass(root, start, direct, training, graph, start)
            if graph or training:
                current.trainable = root.trainable()
                if self._counted.wants(root, current.trainable):
                    self._loose = self._loose or Loose()
                current.take(subject, args, kwargs, keep=self._loose is not None)
            self._passes.append(current)
            if len(self._passes) > _MOST_PASSES:
                self._passes[: _MOST_PASSES // 2], self._ripe = [], None
        if not graph:
            current.notice_generation(args, kwargs)
        current.nodes = range(made_so_far(), sys.maxsize)

        def ended(result: Any) -> None:
            current.end = meter.recorder.now()
            current.nodes = range(current.nodes.start, made_so_far())
            if graph:
                events.on_backward_through(tensors_under(result), current.reach)
            self._free_since = None if graph else current.end

        self._free_since = None
        return ended

    def _catch_up(self) -> None:
        """End a step that no optimizer announced, now that the next pass begins."""
        plan, steps = self._plan, self._steps
        compiled, steps.compiled = steps.compiled, False
        if plan.told_of_steps or steps.backwards == self._backwards or self.meter is None:
            return
        if plan.accumulation:
            found = passes.trained(self._passes, True)
            main = self._counted.main or (found and passes.anchor(found))
            if sum(each.root is main for each in found) >= plan.accumulation:
                self._step()
        elif compiled or (self._stepped and self._stepped >= self._expected):
            self._step()
        elif not self._expected:
            self.meter.faults.note(notes.NO_OPTIMIZER)
            self._step()

    def _optimizer_created(self, optimizer: Any) -> None:
        self._expected.add(optimizer)
        self._roots.look_again()
        self._calls.search(True)

    def _backward(self, losses: Any) -> None:
        if self._loose and self._ours() and not in_backward():
            self._loose.walk(losses, [each.nodes for each in self._passes])

    def _optimizer_stepped(self, optimizer: Any) -> None:
        plan, backwards = self._plan, self._steps.backwards
        if not (meter := self._ours()) or plan.told_of_steps:
            return
        if plan.accumulation:
            self._catch_up()
            return
        if self._ripe and optimizer in self._stepped and backwards > self._ripe[2]:
            # Some optimizer is idle, or steps less often.
            self._expected = WeakSet(self._stepped)
            self._commit(*self._ripe)
        self._expected.add(optimizer)
        if backwards == self._backwards:
            self._free_since = self._free_since and meter.recorder.now()
            return
        self._stepped.add(optimizer)
        if in_backward():
            return
        if len(self._stepped) == len(self._expected):
            self._step()
        else:
            self._free_since = meter.recorder.now()
            self._ripe = len(self._passes), self._free_since, backwards

    def _step(self) -> None:
        if meter := self._ours():
            self._commit(len(self._passes), meter.recorder.now(), self._steps.backwards)
            self._free_since = (self.meter or meter).recorder.free_since()

    def _commit(self, how_many: int, ended: float, backwards: int) -> None:
        due, self._passes = self._passes[:how_many], self._passes[how_many:]
        found = passes.trained(due, backwards > self._backwards)
        self._backwards, self._ripe = backwards, None
        self._stepped.clear()
        meter = self.meter
        if meter is None or not meter.on:
            return
        loose, self._loose = self._loose, None
        change = self._counted.judge(found, meter.recorder.log.world_size == 1) if found else "same"
        if change == "new":
            meter = self._learn(meter, found, loose)
            due = due[due.index(found[0]) :]
        elif change == "differs":
            meter.faults.note(notes.STEPS_DIFFER)
        if self._calls.searching != (not found):
            self._calls.search(not found)
        if self._counted.main is None:
            return
        if len(due) > len(found):
            self._set_idle_aside(meter, due, found)
        else:
            self._had_idle = False
        meter.count(
            [each.read for each in found if each.root is self._counted.main], self._plan.tokens
        )
        meter.end_step(ended)

    def _learn(self, meter: DrivenMeter, found: list[Pass], loose: Loose | None) -> DrivenMeter:
        if self._counted.main is not None:
            since = [each for each in meter.recorder.intervals if each[1] >= found[0].start]
            began = meter.recorder.end_at(found[0].start)
            meter.close()
            meter = self._start(began)
            meter.recorder.intervals += since
        meter.recorder.set_aside("start-up", meter.recorder.origin, float(found[0].start))
        self._counted.learn(found, main := passes.anchor(found))
        reads = [each.read for each in found if each.root is main]
        meter.aim(*passes.example(found, main), reads, loose)
        return meter

    def _set_idle_aside(self, meter: DrivenMeter, due: list[Pass], found: list[Pass]) -> None:
        evaluations, helpers, self._had_idle = idle.sort_out(
            due, found, self._counted.roots, self._had_idle
        )
        for each in helpers[:1]:
            meter.faults.note(notes.other_model(each.root.name))
        for start, end in evaluations:
            meter.recorder.set_aside("evaluation", start, end)

    def _finish(self) -> None:
        if (meter := self.meter) is None or os.getpid() != self._pid or not meter.on:
            return
        self._thread = threading.get_ident()
        if self._ripe:
            self._commit(*self._ripe)
        self._catch_up()
        due, self._passes, self._had_idle = self._passes, [], False
        if self._counted.main is None:
            meter.faults.note(notes.NO_STEPS)
            return
        found = passes.trained(due, self._steps.backwards > self._backwards)
        self._set_idle_aside(meter, due, found)
        if self._plan.tokens is None:
            meter.count([each.read for each in found if each.root is self._counted.main], None)

    def _loading(self, args: Any, kwargs: Any) -> After:
        if not (meter := self._ours()):
            return None
        self._catch_up()
        start = meter.recorder.now()
        return lambda _: meter.waited(start)

    def _saving(self) -> After:
        if not (meter := self._ours()) or self._counted.main is None:
            return None
        self._catch_up()
        # Gathering the state is part of a checkpoint. Before a save in every step, it is the step.
        step, last = meter.recorder.total_steps, self._saved_in
        self._recurring = self._recurring if step == last else step == last + 1
        start = (None if self._recurring else self._free_since) or meter.recorder.now()
        self._saved_in = step

        def saved(_: Any) -> None:
            end = meter.recorder.now()
            meter.recorder.set_aside("checkpoint", start, end)
            self._free_since = self._free_since and end

        return saved
