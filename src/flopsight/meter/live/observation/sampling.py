"""Which steps and calls are observed. An observed matmul costs the host some 50 microseconds."""

import random
from collections import Counter
from time import perf_counter

from flopsight.meter.live.calls import CallKind, ModelCall, TrackedStep
from flopsight.meter.live.observation.change_watch import ChangeWatch
from flopsight.meter.live.observation.observer import OperatorObserver
from flopsight.meter.live.observation.recurrences import Recurrences
from flopsight.meter.live.prediction.pricing import Pricer
from flopsight.meter.live.prediction.size_range import Sizes
from flopsight.pytorch import patching

# Every step is observed at first, since most jobs show all their kinds of work early.
_FIRST_STEPS = 3
_EARLY_STEPS = 32
_EARLY_ALLOWANCE_S = 0.05
# For calls that no formula can price yet: a sum to start with, and a share of the run's time.
_ALLOWANCE_S = 0.7
_SHARE_FOR_NEW_CALLS = 0.0015
# The share of the run's time for the sample that audits the count.
_SHARE_FOR_AUDITS = 0.0003
# A call that the meter has never seen the like of is observed even when the budget is spent.
_OVERDRAFT_S = 0.7
# Of the calls of one kind in a step that make no graph, so many are observed, and then ever fewer.
_OBSERVED_IN_A_ROW = 2


class Sampling:
    """Spends the budget for observation.

    While `samples_step` is set, the step is observed whole. In any other step, only calls that no
    formula can price are.
    """

    def __init__(self, observer: OperatorObserver, pricer: Pricer) -> None:
        self.samples_step = True
        self.observes_generation = True
        self.steps = 0
        self._observer, self._pricer = observer, pricer
        self._started_s = self.next_audit_s = perf_counter()
        self._spent_before_step_s = 0.0
        self._changes = ChangeWatch()
        pricer.on_failed_audit = self._changes.note_changed_work
        self._recurrences = Recurrences()
        self._looks_for_a_route = False
        self._gradient_free: Counter[CallKind] = Counter()
        self._chosen: set[tuple[CallKind, Sizes]] = set()
        # Its own generator, which leaves the job's alone. Jitter keeps audits off a job's period.
        self._random = random.Random(0)

    def add_steps(self, steps: int) -> None:
        self.steps += steps
        if not self.samples_step and self._changes.request_audit_if_due(self.steps):
            self.next_audit_s = 0.0

    def end_step(self, step: TrackedStep) -> None:
        """Plan to observe the routes that the step has taken, and that are not known well."""
        for call in () if step.is_as_expected else step.calls:
            model = call.kind.model
            if model is None or call.route in model.routes.familiar:
                continue
            if not self._pricer.can_predict(call):
                self._recurrences.note((call.kind, call.route), self.steps)
            elif call.observation is None:
                self._looks_for_a_route |= model.routes.should_look_for(call.route)
        self.add_steps(1)

    def begin_step(self, on_device: bool, formulas_need_data: bool) -> None:
        """On a device, observed steps cannot be timed, so fewer are observed early."""
        wants_data, self._looks_for_a_route = formulas_need_data or self._looks_for_a_route, False
        if self._gradient_free:
            self._gradient_free.clear()
            self._chosen.clear()
        now_s, spent_s = perf_counter(), self._observer.overhead_s
        if spent_s != self._spent_before_step_s:
            if self.samples_step:
                cost_s = spent_s - self._spent_before_step_s
                self._changes.note_audit(self.steps, cost_s)
                wait_s = cost_s / _SHARE_FOR_AUDITS
                self.next_audit_s = now_s + wait_s * self._random.uniform(0.5, 1.5)
            self._spent_before_step_s = spent_s
        if self.steps < _FIRST_STEPS:
            self.samples_step = True
            return
        is_early = self.steps < _EARLY_STEPS and spent_s < _EARLY_ALLOWANCE_S and not on_device
        is_due = is_early or self.is_due(now_s) or (wants_data and self._balance_s() > 0)
        # A profile should show the job, and not the meter.
        self.samples_step = is_due and not patching.is_profiler_on()

    def is_due(self, now_s: float) -> bool:
        """Whether the step that begins is to be audited, or should hold a rare call."""
        return now_s >= self.next_audit_s or self.steps_until_rare_call() == 0

    def steps_until_rare_call(self) -> int | None:
        step = self._recurrences.next_expected(self.steps)
        return None if step is None else step - self.steps

    def should_observe(self, call: ModelCall) -> bool:
        kind = call.kind
        if call.ignored:
            return False
        is_sampled = self.samples_step
        if not kind.makes_graph:
            if call.generates and not self.observes_generation:
                return False
            self._gradient_free[kind] += 1
            nth = self._gradient_free[kind]
            if nth > _OBSERVED_IN_A_ROW and nth.bit_count() > 1:
                if kind.decodes:
                    return False
                is_sampled = False
        if is_sampled:
            return self._balance_s() > -_OVERDRAFT_S
        if self._pricer.can_predict_before_call(kind, call.sizes):
            return False
        if not kind.makes_graph:
            if (kind, call.sizes) in self._chosen:
                return False
            self._chosen.add((kind, call.sizes))
        return self._balance_s() > (0 if self._pricer.has_seen_kind(kind) else -_OVERDRAFT_S)

    def _balance_s(self) -> float:
        allowed_s = _ALLOWANCE_S + _SHARE_FOR_NEW_CALLS * (perf_counter() - self._started_s)
        return allowed_s - self._observer.overhead_s
