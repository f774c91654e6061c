"""Metering a torch job from outside: its model, steps and pauses are found by listening."""

import os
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
from flopsight.meter import notes, passes
from flopsight.meter.driven import DrivenMeter
from flopsight.meter.faults import Faults
from flopsight.meter.passes import Pass, Root, Roots
from flopsight.pytorch import events
from flopsight.pytorch.calls import Calls
from flopsight.pytorch.patching import After, Patches, in_backward
from flopsight.pytorch.tracer.values import tensors_under

_MOST_PASSES = 2**14
_MOST_MODELS = 100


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
        self._roots = Roots()
        self._passes: list[Pass] = []
        self._counted: dict[Root, int] = {}
        self._main: Root | None = None
        self._models = 0
        self._expected: WeakSet[Any] = WeakSet()
        self._stepped: WeakSet[Any] = WeakSet()
        self._ripe: tuple[int, float, int] | None = None
        self._backwards = 0
        self._new_optimizer = self._had_idle = False
        # When the job last finished something, if it has not begun to train since.
        self._free_since: float | None = None
        self._patches = patches = Patches(self._failed)
        self._steps = events.Steps(patches, self._optimizer_stepped, self._optimizer_created)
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

    def _start(self, began: float, resume: bool) -> DrivenMeter:
        plan = self._plan
        options = plan.options | ({"resume": True} if resume else {})
        self.meter = DrivenMeter(perf_counter() - began, plan.on_open, plan.profile, options)
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._models += 1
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
            self._start(self._plan.began, resume=False)
        if not (meter := self._ours()) or not meter.on:
            return None
        if self._main is None and events.is_rehearsal():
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
                keep = root not in self._counted or self._new_optimizer
                current.take(subject, args, kwargs, keep)
            self._passes.append(current)
            if len(self._passes) > _MOST_PASSES:
                self._passes[: _MOST_PASSES // 2], self._ripe = [], None

        def ended(result: Any) -> None:
            current.end = meter.recorder.now()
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
            main = self._main or (found and passes.anchor(found))
            if sum(each.root is main for each in found) >= plan.accumulation:
                self._step()
        elif compiled or (self._stepped and self._stepped >= self._expected):
            self._step()
        elif not self._expected:
            self.meter.faults.note(notes.NO_OPTIMIZER)
            self._step()

    def _optimizer_created(self, optimizer: Any) -> None:
        self._expected.add(optimizer)
        self._new_optimizer = True
        self._calls.search(True)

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
        if found and self._is_new(found):
            meter = self._learn(meter, found)
            due = due[due.index(found[0]) :]
        self._new_optimizer = False
        if self._calls.searching != (not found):
            self._calls.search(not found)
        if self._main is None:
            return
        if len(due) > len(found):
            self._set_idle_aside(meter, due, found)
        else:
            self._had_idle = False
        if stranger := next((each for each in found if each.root not in self._counted), None):
            meter.faults.note(notes.other_model(stranger.root.name))
        meter.count([each.read for each in found if each.root is self._main], self._plan.tokens)
        meter.end_step(ended)

    def _is_new(self, found: list[Pass]) -> bool:
        """Another model, or the same with other weights frozen, needs another count."""
        roots = {each.root for each in found}
        if self._models >= _MOST_MODELS or not all(each.call for each in found):
            return False
        if roots.isdisjoint(self._counted):
            return True
        return self._new_optimizer and any(
            self._counted.get(root) != root.trainable() for root in roots
        )

    def _learn(self, meter: DrivenMeter, found: list[Pass]) -> DrivenMeter:
        if self._main is not None:
            since = [each for each in meter.recorder.intervals if each[1] >= found[0].start]
            began = meter.recorder.end_at(found[0].start)
            meter.close()
            meter = self._start(began, resume=True)
            meter.recorder.intervals += since
        meter.recorder.set_aside("start-up", meter.recorder.origin, float(found[0].start))
        self._main = main = passes.anchor(found)
        self._counted = {each.root: each.root.trainable() for each in found}
        read = next(each.read for each in found if each.root is main)
        meter.aim(*passes.example(found, main), read)
        return meter

    def _set_idle_aside(self, meter: DrivenMeter, due: list[Pass], found: list[Pass]) -> None:
        """Passes that did not train are evaluation, unless every step has them, as of a teacher."""
        training, recurring, self._had_idle = set(found), self._had_idle, False
        stretches: list[list[Pass]] = [[]]
        for each in due:
            idle = not (each.reached or each in training)
            if idle and (each.training or each.root not in self._counted):
                self._had_idle, idle = True, not recurring
                if recurring:
                    meter.faults.note(notes.other_model(each.root.name))
            if idle:
                stretches[-1].append(each)
            else:
                stretches.append([])
        for stretch in filter(None, stretches):
            meter.recorder.set_aside("evaluation", stretch[0].start, stretch[-1].end)

    def _finish(self) -> None:
        if (meter := self.meter) is None or os.getpid() != self._pid or not meter.on:
            return
        self._thread = threading.get_ident()
        if self._ripe:
            self._commit(*self._ripe)
        self._catch_up()
        due, self._passes, self._had_idle = self._passes, [], False
        if self._main is None:
            meter.faults.note(notes.NO_STEPS)
            return
        found = passes.trained(due, self._steps.backwards > self._backwards)
        self._set_idle_aside(meter, due, found)
        if self._plan.tokens is None:
            meter.count([each.read for each in found if each.root is self._main], None)

    def _loading(self, args: Any, kwargs: Any) -> After:
        if not (meter := self._ours()):
            return None
        self._catch_up()
        start = meter.recorder.now()
        return lambda _: meter.waited(start)

    def _saving(self) -> After:
        if not (meter := self._ours()) or self._main is None:
            return None
        self._catch_up()
        start = self._free_since or meter.recorder.now()

        def saved(_: Any) -> None:
            end = meter.recorder.now()
            meter.recorder.set_aside("checkpoint", start, end)
            self._free_since = self._free_since and end

        return saved
