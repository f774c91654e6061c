"""The cost of every call: as it was observed, as its config gives it, or by its cost formula."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from flopsight.core.ledger import FORWARD, RECOMPUTE, Ledger, Term
from flopsight.core.measures import TOKENS, without_mask
from flopsight.core.workload import Workload
from flopsight.counting.count import count_model
from flopsight.counting.megatron import is_causal_model
from flopsight.meter.live.calls import CallKind, ModelCall, Observation
from flopsight.meter.live.cost.attention import with_known_local_masks
from flopsight.meter.live.cost.call_cost import TensorSplit, observed_cost
from flopsight.meter.live.cost.dtype_mix import DtypeMix
from flopsight.meter.live.cost.rates import RateKey, Rates
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.observation.compiled_code import CompiledCode
from flopsight.meter.live.observation.hidden_kernels import UNSEEN_ATTENTION, unpriced_kernel_gaps
from flopsight.meter.live.prediction.branch_formulas import BranchFormulas
from flopsight.meter.live.prediction.size_range import Sizes
from flopsight.meter.live.routes.route import Route
from flopsight.meter.live.tokens import (
    LABELS,
    SHIFTED_LABELS,
    SHIFTED_TOKENS,
    CallTokens,
    MeasureCounts,
)
from flopsight.pytorch.wrappers import find_transformers_model

NEVER_OBSERVED = "kinds of model call that the meter had no chance to observe"

_AGREES_WITH_CONFIG = 0.002
_ROUNDING = 1e-6
_MOST_CONFIDENT_MARGIN = 0.05
# A backward pass does at most twice the work of its forward pass.
_MOST_WORK_BY_UNFREEZING = 3
_MOST_KINDS = 512
_MOST_SIZES = 4096


class Price(NamedTuple):
    """A call's rates. Its model FLOPs may be off by `margin_flops`, and leave out the `gaps`."""

    rates: Rates
    margin_flops: float = 0.0
    gaps: tuple[str, ...] = ()
    is_from_config: bool = False
    dtypes: DtypeMix = DtypeMix()


class Check(NamedTuple):
    """An observed call's model FLOPs, and how far from them the count would have been."""

    flops: float
    error_flops: float


def model_flops(counts: MeasureCounts, rates: Rates) -> float:
    return sum([rate * counts[key.measure] for key, rate in rates.items() if key.use == "needed"])


@dataclass(kw_only=True)
class _UncheckedCalls:
    """The calls that have been predicted with confidence since the last audit."""

    count: int = 0
    flops: float = 0.0

    def margin_flops(self, error_flops: float, predicted_flops: float) -> float:
        """What a failed audit says of them: the work may have changed before the first one.

        If they were larger than the audited call, their errors may have been larger too.
        """
        by_size = self.flops / predicted_flops if predicted_flops else 0
        return error_flops * max(self.count, by_size)


@dataclass(kw_only=True)
class _Prices:
    """What is known of the calls of one kind that so many backward passes reach.

    `config_rates` price them while every observed call has agreed with the config.
    """

    formulas: BranchFormulas = field(default_factory=BranchFormulas)
    config_rates: Rates | None = None
    config_is_refuted: bool = False
    routes: set[Route] = field(default_factory=set)
    gaps: tuple[str, ...] = ()
    latest_rates: Rates = field(default_factory=dict)
    dtypes: DtypeMix = field(default_factory=DtypeMix)
    unchecked: _UncheckedCalls = field(default_factory=_UncheckedCalls)
    pricing_revision: int = 0

    def is_sure_of(self, sizes: Sizes, route: Route, route_is_known: bool = True) -> bool:
        if self.config_rates is not None and route in self.routes:
            return True
        return self.formulas.is_sure_of((*sizes, route), route_is_known)


@dataclass(kw_only=True)
class _KindHistory:
    """What is known of one kind of call: its `prices` by the number of backward passes.

    `outcomes` are the backward passes and the route of the latest call of each size.
    """

    prices: dict[int, _Prices] = field(default_factory=lambda: defaultdict(_Prices))
    outcomes: dict[Sizes, tuple[int, Route]] = field(default_factory=dict)
    latest_outcome: tuple[int, Route] = (0, Route(0, 0))

    def likely_outcome(self, sizes: Sizes) -> tuple[int, Route]:
        return self.outcomes.get(sizes, self.latest_outcome)


class Pricer:
    """Learns from the observed calls of each kind, and prices the others."""

    def __init__(self) -> None:
        # By the model, and whether its call makes a graph.
        self.compiled: dict[tuple[LiveModel | None, bool], CompiledCode] = defaultdict(CompiledCode)
        # Whether each model is whole on this rank, so that its config can describe it.
        self.models_are_whole = True
        self.idle_expert_weights: dict[LiveModel, int] = {}
        self.on_failed_audit: Callable[[], None] = lambda: None
        self._histories: dict[CallKind, _KindHistory] = {}
        self._config_ledgers: dict[LiveModel, Ledger | None] = {}

    def has_seen_kind(self, kind: CallKind) -> bool:
        return kind in self._histories

    def can_predict_before_call(self, kind: CallKind, sizes: Sizes) -> bool:
        """Before a call: whether it can be priced unobserved, if it goes as those like it did."""
        history = self._histories.get(kind)
        if history is None:
            return False
        passes, route = history.likely_outcome(sizes)
        return history.prices[passes].is_sure_of(sizes, route, route_is_known=False)

    def routine_check(self, kind: CallKind) -> Callable[[Sizes], bool] | None:
        """`can_predict_before_call` for a kind, if one backward pass has reached each call."""
        history = self._histories.get(kind)
        if history is None or history.prices.keys() != {1}:
            return None
        prices = history.prices[1]
        _, latest_route = history.latest_outcome
        sure_range = prices.formulas.range_where_sure(latest_route)

        def is_priced(sizes: Sizes) -> bool:
            if prices.config_rates is not None:
                return True
            if sure_range and sure_range.covers((*sizes, latest_route)):
                return True
            _, route = history.likely_outcome(sizes)
            return prices.is_sure_of(sizes, route, route_is_known=False)

        return is_priced

    def can_predict(self, call: ModelCall) -> bool:
        history = self._histories.get(call.kind)
        if history is None:
            return False
        return history.prices[call.backward_passes].is_sure_of(call.sizes, _priced_route(call))

    def has_estimate(self, call: ModelCall) -> bool:
        """Whether a formula covers the call at least roughly, so that waiting would gain little."""
        history = self._histories.get(call.kind)
        if history is None:
            return False
        sizes = (*call.sizes, _priced_route(call))
        formulas = history.prices[call.backward_passes].formulas
        return formulas.formula_for(sizes).has_enough_samples_at(sizes)

    def latest_price(self, call: ModelCall) -> Price:
        prices = self._histories.get(call.kind, _KindHistory()).prices[call.backward_passes]
        return self._price(prices, prices.latest_rates, 0.0)

    def learn(
        self, call: ModelCall, tokens: CallTokens, split: TensorSplit
    ) -> tuple[Price, Check | None]:
        """Price an observed call. If it could have been predicted, check that prediction."""
        assert call.observation is not None
        counts = MeasureCounts(tokens)
        # A route that is new says nothing of the calls that had another.
        is_audit = self.can_predict(call) and _priced_route(call) == call.route
        expected = self._predict(call, counts) if is_audit else None
        if call.kind not in self._histories and len(self._histories) >= _MOST_KINDS:
            del self._histories[next(iter(self._histories))]
        history = self._histories.setdefault(call.kind, _KindHistory())
        if len(history.outcomes) >= _MOST_SIZES:
            history.outcomes.clear()
        history.outcomes[call.sizes] = history.latest_outcome = call.backward_passes, call.route
        prices = history.prices[call.backward_passes]

        cost = observed_cost(call, tokens, split)
        model = call.kind.model
        revision = model.pricing_revision(call.kind.argument_names) if model else 0
        if revision != prices.pricing_revision:
            # Earlier calls may have had that work on their tokens, if sizes met by chance.
            prices.formulas, prices.pricing_revision = BranchFormulas(), revision
        rates = with_known_local_masks(cost.rates, prices.latest_rates, counts)
        rates, gaps = self._with_unseen_work(call, tokens, rates)
        is_comparable = tokens.rows and self.models_are_whole and call.backward_passes == 1
        if model and is_comparable and not prices.config_is_refuted:
            config = self._config_rates_if_right(call, model, tokens, rates, bool(gaps))
            prices.config_is_refuted = config is None or cost.has_unusual_mask
            prices.config_rates = None if prices.config_is_refuted else config
        if model and not gaps and _lacks_megatrons_attention(model, call.observation):
            gaps.append(UNSEEN_ATTENTION)
        if model:
            model.routes.add_observed(call.route, call.conditional_weights, was_predicted=is_audit)
            self.idle_expert_weights[model.owner] = cost.idle_expert_weights
            if any(key.measure in (LABELS, SHIFTED_LABELS) for key in rates):
                model.head_skips_unlabelled = True
        prices.gaps = () if prices.config_rates is not None else tuple(dict.fromkeys(gaps))
        prices.latest_rates, prices.dtypes = rates, cost.dtypes
        prices.routes.add(call.route)
        prices.formulas.learn((*call.sizes, call.route), rates, partial(model_flops, counts))

        price = self._price(prices, rates, 0.0)
        flops = model_flops(counts, price.rates)
        if expected is None:
            return price, None
        expected_flops = model_flops(counts, expected.rates)
        error = abs(expected_flops - flops)
        if error > expected.margin_flops:
            price = price._replace(
                margin_flops=prices.unchecked.margin_flops(error, expected_flops)
            )
            if error > _ROUNDING * flops:
                self.on_failed_audit()
        prices.unchecked = _UncheckedCalls()
        return price, Check(flops, error)

    def margin_for_missed_padding(self, call: ModelCall) -> float:
        """Before `learn`, if this call is the first to show which argument gives the padding.

        The calls since the last audit were priced as full rows, and may have had as much.
        """
        history, batch = self._histories.get(call.kind), call.batch
        if history is None or batch is None or not (batch.lengths and call.positions):
            return 0.0
        padded_share: float = 1 - sum(batch.lengths) / call.positions
        return padded_share * history.prices[call.backward_passes].unchecked.flops

    def _with_unseen_work(
        self, call: ModelCall, tokens: CallTokens, rates: Rates
    ) -> tuple[Rates, list[str]]:
        """The rates, with those that the config gives for unseen kernels, and the gaps left."""
        assert call.observation is not None
        model = call.kind.model
        gaps = [*call.observation.gaps, *unpriced_kernel_gaps(call.observation)]
        if compiled := self.compiled.get((model, call.kind.makes_graph)):
            gaps += compiled.gaps(call.observation, call.backward_passes > 0)
        if model and tokens.rows and self.models_are_whole:
            if unseen := self._unseen_groups(call, model, rates):
                rates = rates | unseen
                gaps = [gap for gap in gaps if not gap.startswith(UNSEEN_ATTENTION)]
        elif model and tokens.rows and not gaps:
            # A config cannot say which part of the unseen work is this rank's.
            unseen = self._unseen_groups(call, model, rates)
            if any(key.group == "attention_core" for key in unseen):
                gaps.append(UNSEEN_ATTENTION)
        return rates, gaps

    def predict(self, call: ModelCall, counts: MeasureCounts) -> Price:
        """Price a call that was not observed."""
        price = self._predict(call, counts)
        flops = model_flops(counts, price.rates)
        if call.kind in self._histories and price.margin_flops <= _MOST_CONFIDENT_MARGIN * flops:
            unchecked = self._histories[call.kind].prices[call.backward_passes].unchecked
            unchecked.count += call.repeats
            unchecked.flops += flops
        return price

    def _predict(self, call: ModelCall, counts: MeasureCounts) -> Price:
        history = self._histories.get(call.kind)
        if history is None and (like := self._with_other_frozen_weights(call)):
            price = self._predict(like, counts)
            flops = model_flops(counts, price.rates)
            most_flops = _MOST_WORK_BY_UNFREEZING * (flops + price.margin_flops)
            return price._replace(margin_flops=most_flops - flops)
        prices = history and history.prices[call.backward_passes]
        route = _priced_route(call)
        if prices and prices.config_rates is not None and route in prices.routes:
            return self._price(prices, prices.latest_rates, 0.0)
        sizes = (*call.sizes, route)
        prediction = prices and prices.formulas.formula_for(sizes).predict(sizes)
        if not prices or not prediction:
            return Price({}, gaps=(NEVER_OBSERVED,) if call.kind.model or call.nodes else ())
        margin = prediction.relative_margin
        if margin:
            margin *= model_flops(counts, prediction.rates)
        return Price(prediction.rates, margin, prices.gaps, dtypes=prices.dtypes)

    def _with_other_frozen_weights(self, call: ModelCall) -> ModelCall | None:
        """The call as one of a kind that has been observed, if only frozen weights set it apart."""
        for kind, history in self._histories.items():
            if kind._replace(trainable_flags=call.kind.trainable_flags) == call.kind:
                _, route = history.likely_outcome(call.sizes)
                return replace(call, kind=kind, nodes=route.nodes)
        return None

    @staticmethod
    def _price(prices: _Prices, rates: Rates, margin_flops: float) -> Price:
        if prices.config_rates is None:
            return Price(rates, margin_flops, prices.gaps, dtypes=prices.dtypes)
        recompute = {key: rate for key, rate in rates.items() if key.use == "recompute"}
        return Price(prices.config_rates | recompute, is_from_config=True, dtypes=prices.dtypes)

    def config_ledger(self, model: LiveModel) -> Ledger | None:
        """A full training pass of the model, as its config describes it."""
        if model not in self._config_ledgers:
            described = model.described
            self._config_ledgers[model] = count_model(described, Workload()) if described else None
        return self._config_ledgers[model]

    def _unseen_groups(self, call: ModelCall, model: LiveModel, rates: Rates) -> Rates:
        """Attention and scans that ran in kernels of their own, as the config has them."""
        ledger, module = self.config_ledger(model), model.module()
        if ledger is None or module is None:
            return {}
        config = getattr(find_transformers_model(module), "config", None)
        may_be_unseen = {"scan"}
        if getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
            may_be_unseen.add("attention_core")
        unseen = may_be_unseen - {key.group for key in rates}
        return rates_of_terms(
            term
            for term in ledger.terms
            if term.group in unseen and (term.stage == FORWARD or call.backward_passes)
        )

    def _config_rates_if_right(
        self, call: ModelCall, model: LiveModel, tokens: CallTokens, observed: Rates, has_gaps: bool
    ) -> Rates | None:
        """Both are compared with no padding and no mask, where they should be equal."""
        ledger = self.config_ledger(model)
        if ledger is None or tokens.sequences:
            return None
        config = rates_of_terms(ledger.terms)
        counts = MeasureCounts(tokens.as_full_rows())
        counts[SHIFTED_TOKENS] = counts[TOKENS]
        by_config, as_run = (_unmasked_flops(rates, counts) for rates in (config, observed))
        if abs(as_run - by_config) <= _AGREES_WITH_CONFIG * by_config:
            return config
        is_as_described = model.parameter_counts() == (ledger.params, ledger.params)
        return config if has_gaps and is_as_described and as_run < by_config else None


def _lacks_megatrons_attention(model: LiveModel, observation: Observation) -> bool:
    """A job may give Megatron's layers an attention kernel that no rule knows."""
    if not is_causal_model(model.module()) or any(each.keys for each in observation.forward):
        return False
    return any(path.endswith(".core_attention") for path in model.paths.values())


def _priced_route(call: ModelCall) -> Route:
    model = call.kind.model
    return model.routes.observed_alike(call.route) if model else call.route


def rates_of_terms(terms: Iterable[Term]) -> Rates:
    rates: Rates = defaultdict(float)
    for term in terms:
        if term.stage != RECOMPUTE:
            rates[RateKey(term.group, term.rate.measure)] += term.rate.flops / term.rate.per
    return dict(rates)


def _unmasked_flops(rates: Rates, counts: MeasureCounts) -> float:
    counted = ((key, rate) for key, rate in rates.items() if key.use in ("needed", "masked"))
    return sum(rate * counts[without_mask(key.measure)] for key, rate in counted)
