"""From the operators of an observed call to its rates.

Executed work is not all needed work. A matmul whose rows are the batch's positions becomes a rate
on its real tokens, which leaves out padding. Attention becomes a rate on the pairs that its mask
allows. Experts that ran for tokens which did not choose them are left out, and recompute and what
tensor-parallel ranks repeat are kept apart. A backward matmul is treated as the forward matmul of
the same size was.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from flopsight.meter.live.calls import ForwardMatmul, ModelCall, Observation
from flopsight.meter.live.cost.attention import AttentionRates, latent_lengths
from flopsight.meter.live.cost.dtype_mix import DtypeMix
from flopsight.meter.live.cost.experts import RoutedExperts
from flopsight.meter.live.cost.other_inputs import OtherInputs
from flopsight.meter.live.cost.rates import RateKey, Rates
from flopsight.meter.live.cost.row_measures import RowMeasures
from flopsight.meter.live.models import LiveModel, is_within
from flopsight.meter.live.observation.matmuls import Matmul
from flopsight.meter.live.padding.added_positions import AddedPositions
from flopsight.meter.live.padding.padded_queries import leave_out_padded_queries
from flopsight.meter.live.padding.separate_heads import matmuls_on_each_position
from flopsight.meter.live.padding.sequence_rates import SequenceRates
from flopsight.meter.live.tokens import (
    CALLS,
    OWN_TOKENS,
    REAL_STATES,
    CallTokens,
    MeasureCounts,
)

# Groups only label the count. The first one that has a word of the submodule's name is taken.
_GROUP_WORDS = {
    "router": {"router"},
    "mixer": {"mixer", "mamba"},
    "mlp": {"mlp", "ffn", "ff", "feed", "fc1", "fc2", "intermediate", "linear1", "linear2"},
    "attention": {"attn", "attn1", "attn2", "attention", "qkv"},
    "head": {"head", "classifier", "score"},
    "embedding": {"embed", "embedding", "embeddings"},
}

# What one executed FLOP adds to each rate.
Factors = Mapping[RateKey, float]


class _RatedMatmul(NamedTuple):
    forward: ForwardMatmul
    factors: Factors
    is_on_identity: bool


@dataclass(frozen=True, kw_only=True)
class TensorSplit:
    """How `ranks` tensor-parallel ranks divide a model.

    `weights` names those that are divided. If it is None, all are taken to be.
    """

    ranks: int = 1
    weights: Collection[str] | None = None
    experts_are_split: bool = False


@dataclass(frozen=True, kw_only=True)
class CallCost:
    """The rates of one observed call. `idle_expert_weights` are those that a token skips."""

    rates: Rates
    dtypes: DtypeMix
    has_unusual_mask: bool
    idle_expert_weights: int


def observed_cost(call: ModelCall, tokens: CallTokens, split: TensorSplit) -> CallCost:
    """A call may show that a layer works on another input. It is then priced again, knowing so."""
    assert call.observation is not None
    model, names = call.kind.model or LiveModel(None), call.kind.argument_names
    while True:
        revision = model.pricing_revision(names)
        observed = _ObservedCall(call, call.observation, tokens, split)
        if model.pricing_revision(names) == revision:
            return observed.cost()


class _ObservedCall:
    """The matmuls of one call, with what is worked out about them on the way to its rates."""

    def __init__(
        self, call: ModelCall, observation: Observation, tokens: CallTokens, split: TensorSplit
    ) -> None:
        self._call, self._observation, self._tokens, self._split = call, observation, tokens, split
        self._model = call.kind.model or LiveModel(None)
        self._rates: Rates = defaultdict(float)
        self._flops_by_dtype: dict[tuple[str, str], float] = defaultdict(float)
        self._candidate_paths = {each: self._possible_paths(each) for each in observation.forward}
        self._experts = RoutedExperts(
            self._model.expert_banks if observation.choices else (),
            observation.choices,
            self._candidate_paths,
            split.experts_are_split,
        )
        other_inputs = OtherInputs.find(self._model, call, tokens)
        self._added = AddedPositions.find(observation, self._model, tokens, bool(other_inputs))
        if self._added:
            self._tokens = self._added.longer_tokens
            leave_out_padded_queries(observation, self._tokens, self._added.real_count)
        self._sequences = SequenceRates(call, self._tokens)
        self._padded_counts = MeasureCounts(self._tokens.as_full_rows())
        self._padded_counts[OWN_TOKENS] = tokens.positions
        # Only a padded signal's latents need telling from its frames.
        latents = latent_lengths(observation.forward) if tokens.clip_shares else set()
        self._attention = AttentionRates(self._model, self._tokens, latents)
        if other_inputs:
            other_inputs.mark_towers(self._candidate_paths, self._tokens)
            other_inputs.mark_cross_attention(observation.forward, self._tokens)
        row_measures = RowMeasures(
            model=self._model,
            candidate_paths=self._candidate_paths,
            tokens=self._tokens,
            added_positions=self._added.count if self._added else 0,
            latent_lengths=latents,
            experts=self._experts,
            other_inputs=other_inputs,
        )
        self._row_measures, self._on_identity = row_measures.by_matmul(), row_measures.on_identity
        for forward in matmuls_on_each_position(call, tokens.input_positions):
            self._row_measures[forward] = REAL_STATES

    def cost(self) -> CallCost:
        by_signature: dict[object, list[_RatedMatmul]] = defaultdict(list)
        for forward in self._observation.forward:
            factors = self._factors(forward)
            rated = _RatedMatmul(forward, factors, is_on_identity=forward in self._on_identity)
            by_signature[forward.matmul.signature].append(rated)
            passes = 1 + forward.gradients_by_rule * self._call.backward_passes
            dtype = forward.layer_dtype or forward.matmul.dtype
            self._add_needed(forward.matmul.flops * passes, factors, dtype)
            drops_gradient = forward.path in self._model.paths_with_dropped_gradient
            if drops_gradient and not forward.under_no_grad:
                self._move_to_hfu(forward.matmul.flops * self._call.backward_passes, factors, dtype)

        hidden_recompute = self._recompute_in_custom_backward()
        gradients = self._observation.backward + self._observation.custom_backward
        for matmul, count in (gradients - hidden_recompute).items():
            for flops, factors, dtype in _as_forward(matmul, count, by_signature):
                self._add_needed(flops, factors, dtype)
        for matmul, count in (self._observation.recomputed + hidden_recompute).items():
            for flops, factors, _ in _as_forward(matmul, count, by_signature):
                self._add_recompute(flops, factors)
        return CallCost(
            rates=self._added.on_batch_tokens(self._rates) if self._added else dict(self._rates),
            dtypes=DtypeMix.of(self._flops_by_dtype),
            has_unusual_mask=self._attention.has_unusual_mask or self._sequences.has_unusual_mask,
            idle_expert_weights=self._experts.idle_weights,
        )

    def _add_needed(self, flops: float, factors: Factors, dtype: str | None) -> None:
        for key, factor in factors.items():
            self._rates[key] += flops * factor
            if dtype and key.use == "needed":
                needed = flops * factor * self._padded_counts[key.measure]
                self._flops_by_dtype[key.group, dtype] += needed

    def _move_to_hfu(self, flops: float, factors: Factors, dtype: str | None) -> None:
        """Work that is counted among the gradients, and that the model did not need."""
        self._add_needed(-flops, factors, dtype)
        for key, factor in factors.items():
            self._rates[key._replace(use="repeated")] += flops * factor

    def _add_recompute(self, flops: float, factors: Factors) -> None:
        for key, factor in factors.items():
            if key.use != "masked":
                self._rates[key._replace(use="recompute")] += flops * factor

    def _recompute_in_custom_backward(self) -> Counter[Matmul]:
        """Tell recompute from gradients inside custom backward functions.

        A matmul is recompute if it has a forward matmul's sizes and layout, and no gradient could
        have those. So is whatever exceeds two gradients for each forward matmul.
        """
        recomputed: Counter[Matmul] = Counter()
        if not self._observation.custom_backward:
            return recomputed
        forward = Counter(_layout(each.matmul) for each in self._observation.forward)
        repeats = _layouts_of_no_gradient(forward, self._observation.custom_backward)
        gradients_left: Counter[object] = Counter()
        for matmul, count in forward.items():
            gradients_left[matmul.signature] += 2 * count * max(1, self._call.backward_passes)
        for matmul, count in self._observation.custom_backward.items():
            if _layout(matmul) in repeats:
                recomputed[matmul] = count
            elif matmul.signature in gradients_left and not matmul.gradients:
                recomputed[matmul] = max(0, count - gradients_left[matmul.signature])
                gradients_left[matmul.signature] -= count - recomputed[matmul]
        return recomputed

    def _possible_paths(self, forward: ForwardMatmul) -> list[str]:
        """The running submodule, or those below it with a weight of this shape.

        Compiled code and fused losses use weights without calling their modules.
        """
        if forward.keys or forward.matmul.kind != "matmul":
            return [forward.path]
        holders = self._model.weight_paths.get(forward.matmul.weight_shape, ())
        if forward.path in holders:
            return [forward.path]
        return [path for path in holders if is_within(path, forward.path)] or [forward.path]

    def _factors(self, forward: ForwardMatmul) -> Factors:
        if forward.is_chunk:
            return {}
        if forward.keys:
            rates = self._sequences.of_attention(forward) or self._attention.per_executed_flop(
                forward
            )
            factors: Factors = {key: rate / forward.shared_by for key, rate in rates.items()}
        else:
            factors = self._weight_factors(forward)
        if not self._is_repeated(forward):
            return factors
        ranks = self._split.ranks
        shared = {key: factor / ranks for key, factor in factors.items()}
        for key, factor in factors.items():
            if key.use == "needed":
                shared[key._replace(use="repeated")] = factor * (ranks - 1) / ranks
        return shared

    def _weight_factors(self, forward: ForwardMatmul) -> Factors:
        matmul, measure = forward.matmul, self._row_measures[forward]
        rates, needed = {measure: 1 / self._padded_counts[measure]}, 1.0
        if forward not in self._experts:
            rates = self._sequences.of_weight(forward) or rates
        if forward in self._experts:
            group, needed = "experts", self._experts.needed_share(forward)
        elif matmul.kind == "scan":
            group = "scan"
        elif self._experts.is_router(forward):
            group = "router"
        else:
            group = _group(self._candidate_paths[forward][-1])
        if CALLS not in rates and matmul.extra_rows:
            needed = 1 - matmul.extra_rows / matmul.rows
        if forward.is_teachers:
            return {RateKey("head", measure, "teacher"): rate for measure, rate in rates.items()}
        return {RateKey(group, measure): needed * rate for measure, rate in rates.items()}

    def _is_repeated(self, forward: ForwardMatmul) -> bool:
        """Every rank of a tensor-parallel group computes the layers that are not split."""
        split = self._split
        if split.ranks == 1 or split.weights is None:
            return False
        paths = self._candidate_paths[forward]
        if forward.keys or forward.matmul.kind == "scan":
            paths = [self._model.nearest_with_matrices(forward.path)]
        for path in paths:
            if any(is_within(weight, path) for weight in split.weights):
                return False
        # With sequence parallelism a whole layer meets only this rank's part of the tokens.
        rows = forward.matmul.batch * forward.matmul.rows
        return rows * split.ranks != self._tokens.positions


def _group(path: str) -> str:
    words = set(re.split(r"[._]", path.lower()))
    return next((group for group, own in _GROUP_WORDS.items() if words & own), "other")


def _layout(matmul: Matmul) -> Matmul:
    return matmul._replace(needed_gradient_share=1.0)


def _sizes(matmul: Matmul) -> Matmul:
    return _layout(matmul)._replace(transposed=(False, False))


def _layouts_of_no_gradient(forward: Collection[Matmul], backward: Iterable[Matmul]) -> set[Matmul]:
    """The `forward` layouts that no gradient can have.

    FP8 kernels copy every operand into one layout. So a gradient that is not seen in its usual
    layout may have any.
    """
    usual = {layout for each in forward for layout in _gradient_layouts(each)}
    seen_as_usual = {_sizes(each) for each in backward if _layout(each) in usual}
    in_any_layout = set(map(_sizes, usual)) - seen_as_usual
    return {each for each in forward if each not in usual and _sizes(each) not in in_any_layout}


def _gradient_layouts(matmul: Matmul) -> Iterator[Matmul]:
    """Of C = A·B: dA = dC·Bᵀ and dB = Aᵀ·dC, or the transposes of both."""
    if matmul.kind != "matmul":
        return
    left, right = matmul.transposed
    rows, inner, columns = matmul.rows, matmul.inner, matmul.columns
    yield matmul._replace(inner=columns, columns=inner, transposed=(False, not right))
    yield matmul._replace(rows=inner, inner=rows, transposed=(not left, False))
    yield matmul._replace(rows=columns, inner=rows, columns=inner, transposed=(True, left))


def _as_forward(
    matmul: Matmul, count: int, by_signature: Mapping[object, list[_RatedMatmul]]
) -> Iterator[tuple[float, Factors, str | None]]:
    """A backward matmul's FLOPs and dtype, shared among the forward matmuls that it may serve."""
    alike = by_signature.get(matmul.signature) or _same_weight(matmul, by_signature)
    same_dtype = [each for each in alike if each.forward.matmul.dtype == matmul.dtype]
    alike = same_dtype or alike
    # DoRA's adapters also run on an identity matrix, and those results get no gradient.
    alike = [each for each in alike if not each.is_on_identity] or alike
    if not alike:
        yield matmul.flops * count, {RateKey("other", CALLS): 1}, matmul.dtype
    for forward, factors, _ in alike:
        flops = matmul.flops * count / len(alike)
        if matmul.gradients:
            flops *= forward.matmul.needed_gradient_share
        yield flops, factors, forward.layer_dtype or matmul.dtype


def _same_weight(
    matmul: Matmul, by_signature: Mapping[object, list[_RatedMatmul]]
) -> list[_RatedMatmul]:
    """A fused loss may cut its backward pass into other chunks than its forward pass."""
    sizes = Counter((matmul.rows, matmul.inner, matmul.columns))
    for alike in by_signature.values():
        forward = alike[0].forward.matmul
        if forward.kind == matmul.kind and not Counter(forward.weight_shape) - sizes:
            return alike
    return []
