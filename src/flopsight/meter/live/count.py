"""The live count as a meter sees it: a step ends, and its work joins the record."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from flopsight.core.ledger import FORWARD, Ledger, Rate, Term
from flopsight.core.measures import without_mask
from flopsight.core.record import TrainingBasis
from flopsight.counting import conventions
from flopsight.meter import notes
from flopsight.meter.batches import Batch
from flopsight.meter.distributed import layout
from flopsight.meter.distributed.rank_share import Share
from flopsight.meter.faults import Faults
from flopsight.meter.live.accounting import Accountant, PendingStep
from flopsight.meter.live.calls import ModelCall, TrackedStep
from flopsight.meter.live.cost.call_cost import TensorSplit
from flopsight.meter.live.ended_step import Adapters, EndedStep, main_model
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.tokens import SEQUENCE, SLICE
from flopsight.meter.live.tracker import CallTracker
from flopsight.meter.recorder import METER, Recorder, StatedWork
from flopsight.meter.work_tally import WorkTally

_LOST_CALLS = "the first calls of a step that made more calls than the meter keeps"
_OWN_ENGINE = "rollouts by an inference engine on the job's devices, whose kernels cannot be seen"
_REPLAYED_GRAPHS = "CUDA graphs that were replayed, and in whose capture no model call was seen"
_LATE_BACKWARD = "backward passes through calls of an earlier step"
_OTHER_THREAD = "calls of a model in another thread than the one that trains"
_ENGINE_NAME = "inference engine"
_EVALUATION = "evaluation"
# A step is said to wait for something outside if it sleeps for this much, twice.
_ASLEEP_SHARE = 0.2
_LEAST_ASLEEP_S = 0.01


@dataclass(frozen=True, kw_only=True)
class ObservedModel:
    """What the first step shows of the trained model.

    `width` is that of the ids it was given, and `dtype` that of most of the step's matmuls.
    """

    ledger: Ledger
    width: int | None
    has_length_first: bool
    dtype: str | None


class LiveCount:
    """Counts the steps of `tracker` into one recorder. `default_model` is the user's own."""

    def __init__(
        self,
        tracker: CallTracker,
        recorder: Recorder,
        faults: Faults,
        recompute: str | None,
        default_model: LiveModel | None = None,
    ) -> None:
        self.tracker = tracker
        self._recorder, self._faults = recorder, faults
        self._main = default_model or LiveModel(None)
        self._engine = LiveModel(None, name=_ENGINE_NAME)
        self._accountant = Accountant(tracker.pricer, recorder.emit)
        self._accountant.recompute = recompute
        self._sleeping_steps = 0
        # The first trained model of each virtual pipeline stage, and whether there is another.
        self._trained_by_stage: dict[int | None, LiveModel] = {}
        self._trains_two_models = False
        self._adapters = Adapters()
        self._on_second_model: Callable[[], None] = lambda: None
        self._has_components = self._first_step_was_empty = False
        recorder.settle_work = self._accountant.settle

    @property
    def formulas_need_data(self) -> bool:
        return self._accountant.formulas_need_data

    def once_two_models_train(self, action: Callable[[], None]) -> None:
        """Call `action` when a second model trains, such as a critic, or now if one has."""
        self._on_second_model = action
        if self._trains_two_models:
            action()

    def _notice_second_model(self, step: EndedStep) -> None:
        for model in step.trained_models:
            if self._trained_by_stage.setdefault(model.virtual_stage, model) is not model:
                self._trains_two_models = True
                self._on_second_model()
                return

    def assign_roles(self, tracked: TrackedStep, job_has_ended: bool = False) -> EndedStep:
        """Decide which of a step's calls it needed. Steps must come in their order."""
        if tracked.backward_passes:
            _find_unseen_training(tracked.calls)
        self.tracker.roles.assign(tracked.calls, tracked.steps, job_has_ended)
        needed = [call for call in tracked.calls if call.role]
        main = main_model(needed)
        return EndedStep(
            tracked=tracked,
            needed=needed,
            main=main,
            adapted=self._adapters.adapted_model(needed, main),
        )

    def add_first(
        self, step: EndedStep, ended: float, stated: Sequence[StatedWork], share: Share
    ) -> ObservedModel | None:
        """Add the first step, and wait until it is priced. None if it ran nothing to be seen."""
        self._divide_among_ranks(share)
        code = step.needed[0].observation
        is_empty = len(step.needed) == 1 and code and not (code.forward or code.backward)
        batch = next((call.batch for call in step.main_calls), None)
        has_length_first = any(map(_attends_over_rows, step.main_calls[:1]))
        dtype = _main_dtype(step.needed)
        self.add(step, ended, stated)
        if is_empty:
            self._first_step_was_empty = True
            return None
        return ObservedModel(
            ledger=self._first_ledger(step),
            width=batch.width if batch else None,
            has_length_first=has_length_first,
            dtype=dtype,
        )

    def has_seen_nothing(self, basis: TrainingBasis) -> bool:
        """Whether the model does not run where the meter can see it, and a config stands in."""
        return self._first_step_was_empty and not basis.observed

    def _divide_among_ranks(self, share: Share) -> None:
        degrees = share.degrees

        @cache
        def split_of(model: LiveModel) -> TensorSplit:
            weights = None
            if degrees["tp"] > 1 and not share.is_sliced_by_hand:
                weights = layout.find(model.module()).split
            experts = degrees["ep"] > 1
            return TensorSplit(ranks=degrees["tp"], weights=weights, experts_are_split=experts)

        self._accountant.split_of = split_of
        self._accountant.context_slices = degrees["cp"]
        self.tracker.pricer.models_are_whole = set(degrees.values()) == {1}

    def add(self, step: EndedStep, ended: float, stated: Sequence[StatedWork] = ()) -> None:
        """Add a step's work to the recorder's open interval, before the recorder ends the step.

        `stated` are the batches and tokens that the user has given for it.
        """
        recorder, tracked = self._recorder, step.tracked
        self._main = step.main or self._main
        calls = step.needed
        tally = recorder.work_tally(tracked.is_observed)
        if len(calls) != len(tracked.calls):
            self._set_evaluation_aside(tracked)
        if step.main and not self._has_components:
            # Of models that share a class, the trained one keeps the plain name.
            self._accountant.component_key(step.main, "trained")
            self._has_components = True
        if not self._trains_two_models:
            self._notice_second_model(step)
        self._add_gaps(step, tally)
        self._time_other_components(step, tally)
        if self.tracker.other_threads.keep_calling:
            self._faults.note(notes.CALLS_IN_ANOTHER_THREAD)
        if tracked.asleep_s and not tracked.engine_requests:
            self._notice_sleep(tracked.asleep_s, ended - recorder.last)

        self._accountant.add(
            PendingStep(
                calls=calls,
                main=self._main,
                tally=tally,
                is_observed=tracked.is_observed,
                is_as_expected=tracked.is_as_expected,
                steps=tracked.steps,
                stated_share=_apply_stated(calls, self._main, stated) if stated else 1.0,
                optimizer_flops=tracked.optimizer_flops,
            )
        )
        if tracked.overhead_s and not recorder.on_device:
            recorder.take_out(METER, tracked.overhead_s)

    def _add_gaps(self, step: EndedStep, tally: WorkTally) -> None:
        tracked, add_gap = step.tracked, self._accountant.add_gap
        if tracked.replayed_graphs and tracked.steps and len(step.needed) == 1:
            add_gap(tally, self._main, "trained", _REPLAYED_GRAPHS)
        # The calls that are left show whether those without gradients were an evaluation.
        lost_needed = tracked.lost_calls and any(call.role != "trained" for call in step.needed)
        if tracked.steps and (tracked.lost_training or lost_needed):
            add_gap(tally, self._main, "trained", _LOST_CALLS)
        if tracked.steps and tracked.has_late_backward:
            add_gap(tally, self._main, "trained", _LATE_BACKWARD)
        steps_so_far = self.tracker.sampling.steps
        if tracked.steps and self.tracker.other_threads.keep_pace_with_training(steps_so_far):
            add_gap(tally, self._main, "trained", _OTHER_THREAD)
        if tracked.steps and self.tracker.has_colocated_engine:
            add_gap(tally, self._engine, "generation", _OWN_ENGINE)
        for request in tracked.engine_requests:
            if request.on_own_devices:
                add_gap(tally, self._engine, "generation", _OWN_ENGINE)
            else:
                self._faults.note(notes.ROLLOUTS_ON_A_SERVER)

    def _time_other_components(self, step: EndedStep, tally: WorkTally) -> None:
        """Frozen models and generation. All the calls of one `generate` have its start and end."""
        timed: set[tuple[float, str]] = set()
        for call in step.needed:
            if call.role != "trained" and call.role and call.kind.model and call.ended:
                key = self._accountant.component_key(call.kind.model, call.role)
                if (call.started, key) not in timed:
                    timed.add((call.started, key))
                    tally.timed.append((key, call.started, call.ended))
                    tally.of(key).seconds -= self._recorder.compiling_s(call.started, call.ended)
                if call.overhead_s and not self._recorder.on_device:
                    # As for the whole step, the meter's own time is taken out.
                    tally.of(key).seconds -= call.overhead_s
        for request in step.tracked.engine_requests:
            key = self._accountant.component_key(self._engine, "generation")
            tally.timed.append((key, request.started, request.answered))

    def begin_step(self, idle_since: float) -> None:
        """Learning from the last step is the next one's overhead."""
        accountant, tracker = self._accountant, self.tracker
        if accountant.overhead_s:
            tracker.observer.overhead_s += accountant.overhead_s
            accountant.overhead_s = 0.0
        tracker.idle_since = idle_since
        tracker.begin_step(self._recorder.on_device, accountant.formulas_need_data)

    def _first_ledger(self, step: EndedStep) -> Ledger:
        """The trained models' sizes and rules of thumb. Their FLOPs are in the record's work."""
        self._accountant.learn(wait=True)
        self._accountant.overhead_s = 0.0
        pricer = self.tracker.pricer
        models = step.trained_models or [self._main.owner]
        prices = [pricer.latest_price(call) for call in step.main_calls[:1]]
        if step.main and len(models) == 1 and prices and prices[0].is_from_config:
            ledger = pricer.config_ledger(step.main)
            if ledger and not ledger.gaps:
                return ledger
        # A PEFT model has weights that its base has not.
        counted = [step.main if step.main and step.main.holds(m) else m for m in models]
        counts = [model.parameter_counts() for model in counted]
        params = sum(total for total, _ in counts)
        active = params - sum(pricer.idle_expert_weights.get(model, 0) for model in models)
        formulas = {}
        if prices and (batch := step.main_calls[0].batch) and batch.width:
            attention = (
                Term(
                    component=key.group,
                    group=key.group,
                    stage=FORWARD,
                    rate=Rate(without_mask(key.measure.removeprefix(SLICE)), round(rate / 3)),
                )
                for key, rate in prices[0].rates.items()
                if key.use == "needed" and "pairs." in key.measure and SEQUENCE not in key.measure
            )
            formulas = conventions.from_terms(active, attention, "train")
        return Ledger(
            name=" + ".join(dict.fromkeys(model.name for model in models)),
            origin="traced",
            params=params or None,
            active_params=active or None,
            trainable_params=sum(trainable for _, trainable in counts) or None,
            formulas=formulas,
        )

    def _set_evaluation_aside(self, tracked: TrackedStep) -> None:
        """Each run of calls that the step did not need, from when the job was last busy."""
        recorder = self._recorder
        for is_evaluation, run in groupby(tracked.calls, key=_is_evaluation):
            if not is_evaluation:
                continue
            calls = list(run)
            first, last = calls[0], calls[-1]
            idle_since = None if first.kind.makes_graph else first.idle_since
            start, end = idle_since or first.started, last.ended or last.started
            recorder.set_aside(_EVALUATION, start, end)
            if tracked.overhead_s and not recorder.on_device:
                # The meter's own time is taken out of the step as a whole, and so only once.
                overhead_s = last.overhead_until_end_s
                if not (idle_since and first is tracked.calls[1]):
                    overhead_s -= first.overhead_until_end_s - first.overhead_s
                recorder.take_out(_EVALUATION, -min(max(0.0, overhead_s), end - start))

    def _notice_sleep(self, asleep_s: float, step_s: float) -> None:
        # Another rank may only be waiting for rank 0's batch, or for an earlier pipeline stage.
        if self._recorder.log.rank == 0 and asleep_s > max(_LEAST_ASLEEP_S, _ASLEEP_SHARE * step_s):
            self._sleeping_steps += 1
            if self._sleeping_steps == 2:
                self._faults.note(notes.WAITS_OUTSIDE)


def _is_evaluation(call: ModelCall) -> bool:
    return call.role is None and call.started > 0 and not call.ignored


def _find_unseen_training(calls: Sequence[ModelCall]) -> None:
    """Mark the calls that a backward pass reached without their hooks being told.

    An in-place change of an output can take its hook out of the graph.
    """
    for call in calls[1:]:
        if call.observation and call.observation.backward and not call.backward_passes:
            call.backward_passes, call.gives_weight_gradients = 1, True
    if not any(call.backward_passes for call in calls):
        for call in calls[1:]:
            if call.nodes and call.kind.train_mode and not call.observation:
                call.backward_passes = 1


def _main_dtype(calls: Sequence[ModelCall]) -> str | None:
    flops: Counter[str] = Counter()
    for call in calls:
        for forward in call.observation.forward if call.observation else ():
            if dtype := forward.layer_dtype or forward.matmul.dtype:
                flops[dtype] += forward.matmul.flops
    return max(flops, key=flops.__getitem__, default=None)


def _attends_over_rows(call: ModelCall) -> bool:
    """torch's own transformer layers take ids as [length, batch] by default."""
    batch = call.batch
    if not (batch and batch.width and call.observation) or batch.lengths is not None:
        return False
    queries = {forward.queries for forward in call.observation.forward if forward.keys}
    return batch.rows != batch.width and queries == {batch.rows}


def _apply_stated(
    calls: Sequence[ModelCall], main: LiveModel, stated: Sequence[StatedWork]
) -> float:
    """Use what the user has said of the batch, where the model's arguments show no padding.

    Returns the share of the positions that are real, by a stated number of tokens.
    """
    given: list[Batch] = [batch for batch, _, _ in stated if batch]
    if len(calls) == 1 and calls[0].kind.model is None and given:
        # No call was seen, as when a function was compiled before the meter began.
        calls[0].batch = given[0] if len(given) == 1 else None
        calls[0].sizes = tuple((each.rows, each.width or 1, *each.shape) for each in given)
        return 1.0
    own = [call for call in calls if call.kind.model is main and call.role == "trained"]
    for call, batch in zip(own, given, strict=False):
        if call.batch and call.batch.lengths is None and call.batch[:3] == batch[:3]:
            call.batch = call.batch._replace(lengths=batch.lengths, frames=batch.frames)
    tokens = [count for _, count, _ in stated if count is not None]
    positions = sum(call.positions for call in own)
    if not positions or not tokens or not all(isinstance(n, int | float) for n in tokens):
        return 1.0
    return min(1.0, float(sum(tokens)) / positions)
