"""Adding the price of each call to the interval of the record that its step belongs to.

This lags behind the job. On a device, lengths and masks reach the host some time later. And a call
that no formula can price waits a few steps, in which one like it is likely to be observed.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import torch

from flopsight.core.ledger import Ledger
from flopsight.core.literals import Origin, Role
from flopsight.core.measures import without_mask
from flopsight.core.record import Component
from flopsight.core.work import component_key
from flopsight.meter import batches
from flopsight.meter.device_lengths import Transfer, on_host
from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.cost.call_cost import TensorSplit
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.padding.separate_heads import HeadInput, find_head_inputs, input_positions
from flopsight.meter.live.padding.token_source import find_token_source
from flopsight.meter.live.prediction.pricing import Price, Pricer
from flopsight.meter.live.tokens import CallTokens, MeasureCounts, call_tokens
from flopsight.meter.work_tally import WorkTally
from flopsight.pytorch.patching import reads_unrecorded

# Steps are priced many at a time, which is quicker once the caches are warm.
_STEPS_AT_ONCE = 64
_MOST_STEPS_WAITING_FOR_A_FORMULA = 20
_MOST_GAPS = 20
_OUTSIDE_THE_LAYERS = ("head", "embedding")


@dataclass(kw_only=True, slots=True, eq=False)
class PendingStep:
    """The calls that a step needed. `main` is the model that its other work is put down to."""

    calls: list[ModelCall]
    main: LiveModel
    tally: WorkTally
    steps: int
    is_observed: bool
    is_as_expected: bool
    stated_share: float = 1.0
    context_slices: int = 1
    optimizer_flops: int | None = None
    transfer: Transfer | None = None
    prices: dict[ModelCall, Price] | None = None
    head_inputs: dict[ModelCall, HeadInput] | None = None


class Accountant:
    """Prices each step's calls, and adds them to the step's tally under their components.

    `recompute` is the user's word on it. `split_of` says how ranks divide a model, and
    `context_slices` among how many they divide each row.
    """

    def __init__(self, pricer: Pricer, emit: Callable[[Component], None]) -> None:
        self.recompute: str | None = None
        self.split_of: Callable[[LiveModel], TensorSplit] = lambda model: TensorSplit()
        self.context_slices = 1
        self.formulas_need_data = False
        self.overhead_s = 0.0
        self._pricer, self._emit = pricer, emit
        self._unlearned: deque[PendingStep] = deque()
        self._unpriced: deque[PendingStep] = deque()
        self._components: dict[tuple[LiveModel, Role], Component] = {}
        self._optimizer_flops = self._optimizer_steps = 0

    def add(self, step: PendingStep) -> None:
        step.tally.unpriced_steps += 1
        step.context_slices = self.context_slices
        if len(step.calls) > 1:
            step.head_inputs = find_head_inputs(step.calls)
        remote = [tensor for tensor in _tensors(step) if batches.is_remote(tensor)]
        if remote:
            step.transfer = Transfer(remote)
        self._unlearned.append(step)
        is_due = step.is_observed or len(self._unlearned) >= _STEPS_AT_ONCE
        if is_due or not step.is_as_expected:
            self.settle(wait=False)

    def learn(self, wait: bool) -> None:
        """Price the observed calls of the steps whose values have reached the host."""
        while self._unlearned:
            step = self._unlearned[0]
            if step.transfer and not step.transfer.has_arrived(wait):
                return
            self._unpriced.append(self._unlearned.popleft())
            _take_values(step)
            if step.is_observed:
                started = perf_counter()
                self._learn_step(step)
                self.overhead_s += perf_counter() - started

    def settle(self, wait: bool) -> None:
        """Price what can be priced. With `wait`, everything."""
        self.learn(wait)
        self.formulas_need_data = False
        while self._unpriced:
            step = self._unpriced[0]
            unobserved = [call for call in step.calls if call not in (step.prices or ())]
            if not all(map(self._pricer.can_predict, unobserved)):
                self.formulas_need_data = True
                may_wait = len(self._unpriced) <= _MOST_STEPS_WAITING_FOR_A_FORMULA and not wait
                if may_wait and not all(map(self._pricer.has_estimate, unobserved)):
                    return
            self._price_step(self._unpriced.popleft())

    def component_key(self, model: LiveModel, role: Role, price: Price | None = None) -> str:
        """The key of a model in a role. The record is told of each change in what is known."""
        known = self._components.get((model.owner, role))
        component = known or self._new_component(model.owner, role)
        if price is not None:
            ledger = component.ledger
            is_from_config = price.is_from_config and ledger.origin != "traced"
            origin: Origin = "config" if is_from_config else "traced"
            gaps = ledger.gaps
            if price.gaps:
                gaps = tuple(dict.fromkeys((*gaps, *price.gaps)))[:_MOST_GAPS]
            if origin != ledger.origin or gaps != ledger.gaps:
                ledger = replace(ledger, origin=origin, gaps=gaps)
                component = Component(name=component.name, role=role, ledger=ledger)
        if component is not known:
            self._components[model.owner, role] = component
            self._emit(component)
        return component_key(role, component.name)

    def add_gap(self, tally: WorkTally, model: LiveModel, role: Role, gap: str) -> None:
        """Work of a step that belongs to none of its calls, and cannot be priced."""
        tally.of(self.component_key(model, role, Price({}, gaps=(gap,)))).calls_with_gaps += 1

    def _new_component(self, model: LiveModel, role: Role) -> Component:
        models = dict.fromkeys((*(other for other, _ in self._components), model))
        number = [other for other in models if other.name == model.name].index(model) + 1
        name = model.name if number == 1 else f"{model.name} {number}"
        params, trainable = model.parameter_counts()
        ledger = Ledger(
            name=model.name,
            origin="config" if model.described else "traced",
            phase="train" if role == "trained" else "prefill",
            params=params,
            trainable_params=trainable if role == "trained" else None,
        )
        return Component(name=name, role=role, ledger=ledger)

    def _learn_step(self, step: PendingStep) -> None:
        step.prices = {}
        if any(call.observation for call in step.calls):
            step.tally.observed_steps += 1
        for call in step.calls:
            if call.observation is not None:
                margin_flops = 0.0
                if find_token_source(call):
                    while self._unpriced[0] is not step:
                        self._price_step(self._unpriced.popleft())
                    margin_flops = self._pricer.margin_for_missed_padding(call)
                split = self.split_of(call.kind.model or step.main)
                price, check = self._pricer.learn(call, _tokens(call, step), split)
                step.prices[call] = price._replace(margin_flops=price.margin_flops + margin_flops)
                if check:
                    step.tally.audited_flops += check.flops
                    step.tally.audit_error_flops += check.error_flops
                call.observation = None
        if step.optimizer_flops is not None:
            self._optimizer_flops += step.optimizer_flops
            self._optimizer_steps += 1

    def _price_step(self, step: PendingStep) -> None:
        for call in step.calls:
            price = step.prices.get(call) if step.prices else None
            counts = MeasureCounts(_tokens(call, step))
            price = price or self._pricer.predict(call, counts)
            if price.rates or price.gaps:
                assert call.role is not None
                describes = price if call.kind.model or price.gaps else None
                key = self.component_key(call.kind.model or step.main, call.role, describes)
                self._add_price(step, key, price, counts, call)

        optimizer_flops: float | None = step.optimizer_flops
        if optimizer_flops is None and self._optimizer_flops:
            optimizer_flops = step.steps * self._optimizer_flops / self._optimizer_steps
        if optimizer_flops:
            key = self.component_key(step.main, "trained")
            step.tally.of(key).optimizer_flops += optimizer_flops
        step.tally.unpriced_steps -= 1

    def _add_price(
        self,
        step: PendingStep,
        component: str,
        price: Price,
        counts: MeasureCounts,
        call: ModelCall,
    ) -> None:
        work = step.tally.of(component)
        recompute_flops = stated_recompute_flops = attention_flops = other_flops = 0.0
        for (group, measure, use), rate in price.rates.items():
            flops = rate * counts[measure]
            if use == "needed":
                work.flops[group] = work.flops.get(group, 0) + flops
                if group == "attention_core":
                    work.masked_flops += rate * counts[without_mask(measure)] - flops
                    attention_flops += flops
                else:
                    other_flops += flops
                if self.recompute and self._is_said_to_recompute(group):
                    stated_recompute_flops += flops / 3
            elif use == "teacher":
                teacher = step.tally.of(self._teacher_key(step) or component)
                teacher.flops[group] = teacher.flops.get(group, 0) + flops
            elif use == "masked":
                work.masked_flops += flops
            elif use == "recompute":
                recompute_flops += flops
            else:
                work.repeated_flops += flops
        if self.recompute != "none" and call.backward_passes:
            work.recompute_flops += recompute_flops or stated_recompute_flops
        price.dtypes.add_to(work.dtype_flops, attention_flops, other_flops)
        work.margin_flops += price.margin_flops
        if price.gaps:
            work.calls_with_gaps += 1

    def _teacher_key(self, step: PendingStep) -> str | None:
        for call in reversed(step.calls):
            if call.role == "frozen" and call.kind.model:
                return self.component_key(call.kind.model, "frozen")
        return None

    def _is_said_to_recompute(self, group: str) -> bool:
        """Where no recompute was seen. The forward pass is taken as a third of the whole."""
        if self.recompute == "selective":
            return group == "attention_core"
        return group not in _OUTSIDE_THE_LAYERS


def _tokens(call: ModelCall, step: PendingStep) -> CallTokens:
    if call.tokens is None:
        model = call.kind.model
        is_image = call.batch is not None and call.batch.shape
        patch = model.described.patch if is_image and model and model.described else None
        call.tokens = call_tokens(call.batch, patch, step.context_slices)
        call.tokens.calls = call.repeats
        if model and (memory := model.padding.get(call.kind.argument_names)):
            call.tokens.sequences = memory.sequence_lengths(call.source_lengths)
        if call.labels is not None:
            call.tokens.labels = tuple(call.labels)
        if call.role == "trained" and call.batch and call.batch.lengths is None:
            call.tokens.stated_share = step.stated_share
        if model and model.takes_hidden_states:
            call.tokens.input_positions = input_positions(call)
        if step.head_inputs and (head_input := step.head_inputs.get(call)):
            backbones = [_tokens(backbone, step) for backbone in head_input.backbone_calls]
            call.tokens.real_input_share = head_input.real_share(backbones)
            if call.follows_frozen_call:
                call.tokens.input_positions = head_input.positions
    return call.tokens


def _tensors(step: PendingStep) -> Iterator[torch.Tensor]:
    """Values that were computed where the job's tensors are, in the order of `_take_values`."""
    for call in step.calls:
        batch = call.batch
        found = [call.labels] if batch is None else [call.labels, batch.lengths, batch.targets]
        if batch and step.context_slices > 1:
            found.append(batch.positions)
        found += [rows.lengths for rows in call.source_lengths.values()]
        if call.observation:
            found += [allowed.values for allowed in call.observation.masks]
        yield from (value for value in found if isinstance(value, torch.Tensor))


@reads_unrecorded
def _take_values(step: PendingStep) -> None:
    """Replace each of `_tensors` by plain numbers."""
    copies = iter(step.transfer.tensors() if step.transfer else ())
    step.transfer = None

    def host(value: Any) -> Any:
        return next(copies) if batches.is_remote(value) else value

    for call in step.calls:
        if isinstance(call.labels, torch.Tensor):
            call.labels = host(call.labels).tolist()
        if batch := call.batch:
            by_row = bool(batch.target_width)
            if isinstance(batch.lengths, torch.Tensor):
                call.batch = batch = batch._replace(lengths=on_host(host(batch.lengths), by_row))
            if isinstance(batch.targets, torch.Tensor):
                call.batch = batch = batch._replace(targets=on_host(host(batch.targets), by_row))
            if isinstance(batch.positions, torch.Tensor) and step.context_slices > 1:
                call.batch = batch._replace(positions=host(batch.positions).numpy())
        for source, rows in call.source_lengths.items():
            if isinstance(rows.lengths, torch.Tensor):
                call.source_lengths[source] = rows._replace(
                    lengths=on_host(host(rows.lengths), True)
                )
        for allowed in call.observation.masks if call.observation else ():
            allowed.values = host(allowed.values).tolist()
