"""The cost of inference from one observed prefill.

A decoded token meets the same weights as a token of the prompt, so no decode pass is observed, and
none is slowed.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from flopsight.core.ledger import FORWARD, Ledger, Rate, Term
from flopsight.core.literals import Phase
from flopsight.core.measures import CAUSAL, CROSS, FULL, SEQUENCES, TARGET, TOKENS, without_mask
from flopsight.counting import conventions
from flopsight.meter.batches import Batch
from flopsight.meter.device_lengths import on_host
from flopsight.meter.live.calls import ForwardMatmul, ModelCall, Observation
from flopsight.meter.live.cost.call_cost import TensorSplit, observed_cost
from flopsight.meter.live.declared_masks import declared_masks
from flopsight.meter.live.models import is_within
from flopsight.meter.live.observation.hidden_kernels import UNSEEN_ATTENTION, unpriced_kernel_gaps
from flopsight.meter.live.tokens import CALLS, ROWS, SHIFTED_TOKENS, CallTokens, call_tokens

_ATTENTION = "attention_core"
_OTHER_WORK = (
    "matmuls whose rows are not the tokens, such as in a vision tower or between two weights"
)
_PARTIAL_ADAPTERS = "adapters' work that is not on every token, as with DoRA or adapter_names="
# After a group, it marks the decoder's work on the encoder's output.
_ON_SOURCE = ".cross"
_ADAPTER_PART = re.compile(r"\.(base_layer|lora_).*")
_NEARLY_ALL = 0.998
_DECODE_MEASURES = {TARGET + TOKENS: TOKENS, TARGET + CAUSAL: CAUSAL, CROSS: CROSS}

# FLOPs for each unit of a measure, by the group and the measure.
GroupRates = dict[tuple[str, str], float]


@dataclass(frozen=True, kw_only=True)
class ObservedPrefill:
    """The `rates` of a prompt, and the `head_flops` of each position whose logits are needed.

    It `has_unseen_work` if a kernel ran that could not be priced.
    """

    rates: GroupRates
    head_flops: int
    has_encoder: bool
    params: int
    idle_expert_weights: int
    gaps: tuple[str, ...]
    has_unseen_work: bool

    def ledger(self, name: str, phase: Phase, by_config: Ledger | None) -> Ledger:
        """`by_config` knows of unseen attention, and of windows longer than the prompt."""
        head = "head", TOKENS if phase == "decode" else SEQUENCES
        rates = self._decode_rates() if phase == "decode" else dict(self.rates)
        rates[head] = rates.get(head, 0) + self.head_flops
        terms = [_term(group, measure, rate) for (group, measure), rate in rates.items()]
        gaps = self.gaps
        attention = _attention_terms(by_config.terms if by_config else ())
        seen = _flops_of_a_pair(_attention_terms(terms))
        # A model with less work than its config's may have lost layers, and their attention.
        is_whole = by_config is not None and (
            _flops_of_a_token(terms) >= _NEARLY_ALL * _flops_of_a_token(by_config.terms)
        )
        if attention and (seen == _flops_of_a_pair(attention) or (is_whole and not seen)):
            terms = [term for term in terms if term.group != _ATTENTION] + attention
            gaps = tuple(gap for gap in gaps if not gap.startswith(UNSEEN_ATTENTION))
        elif attention and not seen:
            gaps = (*gaps, UNSEEN_ATTENTION)
        active_params = self.params - self.idle_expert_weights
        return Ledger(
            name=name,
            origin="traced",
            phase=phase,
            params=self.params,
            active_params=active_params,
            terms=tuple(terms),
            formulas=conventions.from_terms(active_params, terms, phase),
            gaps=gaps,
        )

    def _decode_rates(self) -> GroupRates:
        rates: GroupRates = defaultdict(float)
        for (group, measure), rate in self.rates.items():
            if measure == SEQUENCES:
                rates[group, TOKENS] += rate
            elif not self.has_encoder:
                rates[group, measure] += rate
            elif measure in _DECODE_MEASURES:
                rates[group, _DECODE_MEASURES[measure]] += rate
        return dict(rates)


def read_prefill(calls: Sequence[ModelCall], rows: int) -> ObservedPrefill | None:
    """From an encoder's call, if any, and the model's first. None if they show no matmul."""
    *encoders, last = calls
    model, observation = last.kind.model, last.observation
    if model is None or model is not model.owner or observation is None or not observation.forward:
        return None
    module = model.module()
    head_flops = _take_head(observation, module)
    observation.forward += _weighted_sums_of_one_value(observation)
    has_encoder = model.has_decoder
    if has_encoder and not any(forward.keys for forward in observation.forward):
        return None
    last.tokens = _both_sides(observation, rows) if has_encoder else _prompt_tokens(last)
    rates: GroupRates = defaultdict(float)
    gaps: list[str] = []
    unseen: list[str] = []
    if has_encoder:
        rates["attention" + _ON_SOURCE, TOKENS] = _take_work_on_source(observation, last.tokens)
    else:
        rates.update(_take_local_attention(observation, last.tokens, module))
        if _take_partial_adapters(observation, last.tokens):
            gaps.append(_PARTIAL_ADAPTERS)
    idle_expert_weights = 0
    for call in (*encoders, last) if has_encoder else (last,):
        if call.observation is None:
            return None  # A CUDA graph was replayed in it.
        unseen += [*call.observation.gaps, *unpriced_kernel_gaps(call.observation)]
        for allowed in call.observation.masks:
            allowed.values = allowed.values.tolist()
        cost = observed_cost(call, call.tokens or _prompt_tokens(call), TensorSplit())
        idle_expert_weights += cost.idle_expert_weights
        for (group, measure, use), rate in cost.rates.items():
            if use != "needed":
                continue
            if has_encoder and call is last and measure == TOKENS:
                rates[group + _ON_SOURCE, TOKENS] += rate
            elif measure != CALLS:
                rates[group, _stored_measure(measure, has_encoder)] += rate
            elif has_encoder:
                # An encoder of sound or images does this work for the positions that it gives.
                call_rows = call.batch.rows if call.batch else rows
                other = "other" + _ON_SOURCE if call is last else "other"
                rates[other, TOKENS] += rate / (call_rows * last.tokens.width)
            else:
                gaps.append(_OTHER_WORK)
    return ObservedPrefill(
        rates={key: rate for key, rate in rates.items() if rate},
        head_flops=head_flops,
        has_encoder=has_encoder,
        params=model.owner.parameter_counts()[0],
        idle_expert_weights=idle_expert_weights,
        gaps=tuple(dict.fromkeys([*unseen, *gaps])),
        has_unseen_work=bool(unseen),
    )


def _take_head(observation: Observation, module: Any) -> int:
    """Remove the matmuls that make the logits. Returns their FLOPs for one position."""
    words = getattr(module.config.get_text_config(decoder=True), "vocab_size", None) or 0
    weighted = [each for each in observation.forward if not each.keys] or observation.forward
    exact = [each for each in weighted if each.matmul.columns == words]
    padded = [each for each in weighted if each.matmul.columns > words]
    last = (exact or padded or weighted)[-1]
    head, layer = [last], _ADAPTER_PART.sub("", last.path)
    if layer != last.path:
        inside = (each for each in weighted if is_within(each.path, layer))
        head = [each for each in inside if _rows(each) == _rows(last)]
    _remove(observation, head)
    return sum(2 * each.matmul.inner * each.matmul.columns for each in head)


def _take_local_attention(observation: Observation, tokens: CallTokens, module: Any) -> GroupRates:
    """Remove the attention whose window this prompt cannot show. Returns its rates."""
    rates: GroupRates = defaultdict(float)
    taken = []
    for forward, measure in declared_masks(module, observation.forward).items():
        matmul, window = forward.matmul, int(measure.rpartition(".")[2])
        is_shown = matmul.window or (tokens.width > window and not tokens.cached)
        is_of_tokens = forward.queries == tokens.width and not matmul.is_packed
        if is_of_tokens and not (is_shown or forward.is_chunk):
            rates[_ATTENTION, measure] += matmul.flops / (tokens.positions * forward.keys)
            taken.append(forward)
    _remove(observation, taken)
    return rates


def _take_work_on_source(observation: Observation, tokens: CallTokens) -> float:
    """Remove a decoder's matmuls on the encoder's output. Returns their FLOPs for each position."""
    if tokens.width == tokens.target_width:
        return 0  # Only their names tell them apart.
    weighted = (each for each in observation.forward if not each.keys)
    taken = [
        each for each in weighted if _rows(each) == tokens.positions and "expert" not in each.path
    ]
    _remove(observation, taken)
    return sum(each.matmul.flops for each in taken) / tokens.positions


def _take_partial_adapters(observation: Observation, tokens: CallTokens) -> bool:
    """Remove LoRA's matmuls on other rows than the tokens, which no rate on those can price."""
    adapters = (each for each in observation.forward if ".lora_" in each.path)
    taken = [
        each for each in adapters if _rows(each) != tokens.positions and "expert" not in each.path
    ]
    _remove(observation, taken)
    return bool(taken)


def _rows(forward: ForwardMatmul) -> int:
    return forward.matmul.batch * forward.matmul.rows


def _remove(observation: Observation, taken: Sequence[ForwardMatmul]) -> None:
    unwanted = set(taken)
    observation.forward = [each for each in observation.forward if each not in unwanted]


def _weighted_sums_of_one_value(observation: Observation) -> list[ForwardMatmul]:
    """With one key, written-out attention's second matmul adds nothing up, and was not recorded."""
    scores = [each for each in observation.forward if each.matmul.kind == "matmul"]
    return [replace(each) for each in scores if each.keys == 1]


def _prompt_tokens(call: ModelCall) -> CallTokens:
    assert call.observation is not None
    batch = call.batch and call.batch._replace(target_width=0, targets=None)
    if batch and isinstance(batch.lengths, torch.Tensor):
        batch = batch._replace(lengths=on_host(batch.lengths, False))
    tokens = call_tokens(batch, None)
    keys = [each.keys for each in call.observation.forward if each.queries == tokens.width]
    return replace(tokens, cached=max(0, max(keys, default=0) - tokens.width))


def _both_sides(observation: Observation, rows: int) -> CallTokens:
    """A decoder's cross-attention shows how many positions each side has."""
    attention = [forward for forward in observation.forward if forward.keys]
    cross = max(attention, key=lambda forward: forward.keys != forward.queries)
    return call_tokens(Batch(rows, cross.keys, target_width=cross.queries), None)


def _stored_measure(measure: str, has_encoder: bool) -> str:
    if measure in (ROWS, SHIFTED_TOKENS):
        return SEQUENCES
    # A prompt of one token needs no mask.
    return CAUSAL if measure == FULL and not has_encoder else measure


def _term(component: str, measure: str, flops: float) -> Term:
    group = component.removesuffix(_ON_SOURCE)
    unmasked = Rate(without_mask(measure), round(flops)) if group == _ATTENTION else None
    rate = Rate(measure, round(flops))
    return Term(component=component, group=group, stage=FORWARD, rate=rate, unmasked=unmasked)


def _attention_terms(terms: Sequence[Term]) -> list[Term]:
    return [term for term in terms if term.group == _ATTENTION]


def _flops_of_a_token(terms: Sequence[Term]) -> float:
    rates = (term.rate for term in terms if term.rate.measure.endswith(TOKENS))
    return sum(rate.flops / rate.per for rate in rates)


def _flops_of_a_pair(attention: Sequence[Term]) -> int:
    return round(sum(term.rate.flops / term.rate.per for term in attention))
