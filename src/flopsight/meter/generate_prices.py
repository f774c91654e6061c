"""The ledgers that price calls of `generate`: a pair for each state that the model is in."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isclose
from typing import Any

from flopsight.core.errors import InputError
from flopsight.core.ledger import Ledger
from flopsight.core.measures import Span, sum_measures
from flopsight.core.record import PhaseLedgers
from flopsight.core.workload import Workload
from flopsight.counting import footprints
from flopsight.counting.matches_config import is_as_described
from flopsight.counting.source import CountableModel, serving_workloads
from flopsight.meter.frameworks.peft import AdapterWatch
from flopsight.meter.hooks.generate_options import tower_gaps
from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.prefill import ObservedPrefill, read_prefill
from flopsight.pytorch.wrappers import find_transformers_model

_MOST_STATES = 64
_AGREES_WITH_CONFIG = 0.002
# Adapters add little to the bytes. Beyond this, a config does not describe those either.
_MOST_ADDED_WORK = 1.1
_COMPARED_LENGTH = 64
_UNPRICED = "calls whose prefill was not observed"
_OTHER_RANKS = "the work of the other tensor-parallel ranks"
_UNCHECKED = (
    "The model is counted from its config. That count could not be checked against its operators."
)


@dataclass(kw_only=True)
class _State:
    """With `fits_config`, the module has the weights and the code that its config describes."""

    number: int
    fits_config: bool
    prefill: ObservedPrefill | None = None
    wants_prefill: bool = True


class GeneratePrices:
    """Observes the first prefill in each state of the model, such as each choice of adapters.

    `state_number` is that of the latest call. `has_news` is set until `ledgers` has told of it.
    """

    def __init__(self, tp: int | None) -> None:
        self.state_number = 0
        self.has_news = False
        self._is_split = (tp or 1) > 1
        self._adapters = AdapterWatch()
        self._states: dict[Hashable, _State] = {}

    def call_begins(self, source: CountableModel, model: Any, options: Mapping[str, Any]) -> bool:
        """Whether to observe the prefill of a model that begins to generate."""
        if source.module is None or model is not find_transformers_model(source.module):
            return False
        is_encoded = options.get("encoder_outputs") is not None
        key: Hashable = self._adapters.state(model), tower_gaps(model, options), is_encoded
        if key not in self._states and len(self._states) >= _MOST_STATES:
            key = None
        if key not in self._states:
            self._states[key] = self._new_state(source, model, is_priced=key is not None)
            self.has_news = True
        self.state_number = self._states[key].number
        return self._states[key].wants_prefill

    def _new_state(self, source: CountableModel, model: Any, is_priced: bool) -> _State:
        number = len(self._states)
        if not is_priced:
            return _State(number=number, fits_config=False, wants_prefill=False)
        self._is_split |= (getattr(model, "_tp_size", None) or 1) > 1
        assert source.module is not None
        fits_config = source.model is not None and is_as_described(
            source.module, source.model, Workload(phase="prefill")
        )
        # One rank's operators are only a part of what the config describes.
        is_comparable = not (fits_config and self._is_split)
        return _State(number=number, fits_config=fits_config, wants_prefill=is_comparable)

    def take_prefill(self, calls: Sequence[ModelCall], rows: int) -> None:
        """`calls` were observed in the latest `generate`. If they cannot be read, the next is."""
        state = list(self._states.values())[self.state_number]
        state.wants_prefill = not state.fits_config
        state.prefill = read_prefill(calls, rows)
        if state.prefill:
            state.wants_prefill, self.has_news = False, True

    def assumptions(self) -> tuple[str, ...]:
        states = self._states.values()
        return (_UNCHECKED,) if any(s.fits_config and not s.prefill for s in states) else ()

    def ledgers(self, source: CountableModel) -> list[PhaseLedgers]:
        """Those of each state, by its number."""
        self.has_news = False
        states = self._states.values()
        if not any(state.prefill or state.fits_config for state in states):
            raise InputError(f"no config describes {source.name}, and its matmuls were not seen.")
        workloads = serving_workloads(source)
        prefill, decode = (source.ledger_by_config(workload) for workload in workloads)
        described = PhaseLedgers(prefill=prefill, decode=decode) if prefill and decode else None
        return [self._ledgers_of(state, source, described) for state in states]

    def _ledgers_of(
        self, state: _State, source: CountableModel, described: PhaseLedgers | None
    ) -> PhaseLedgers:
        observed = state.prefill
        if observed is None:
            if state.fits_config and described:
                return _with_config_bytes(source, described)
            unpriced = Ledger(name=source.name, origin="traced", gaps=(_UNPRICED,))
            return PhaseLedgers(prefill=unpriced, decode=unpriced)
        if self._is_split:
            observed = replace(observed, gaps=(*observed.gaps, _OTHER_RANKS))
        seen = PhaseLedgers(
            prefill=observed.ledger(
                source.name, "prefill", described.prefill if described else None
            ),
            decode=observed.ledger(source.name, "decode", described.decode if described else None),
        )
        if source.model and described:
            ratio = _prompt_flops(seen.prefill, source) / _prompt_flops(described.prefill, source)
            if isclose(ratio, 1, rel_tol=_AGREES_WITH_CONFIG):
                agrees = not seen.prefill.gaps
            else:
                # What could not be priced accounts for less work, but not for more.
                agrees = ratio < 1 and bool(observed.gaps)
            if state.fits_config and agrees:
                return _with_config_bytes(source, described)
            if 1 - _AGREES_WITH_CONFIG <= ratio <= _MOST_ADDED_WORK or observed.has_unseen_work:
                return _with_config_bytes(source, seen)
        prefill, decode = (
            replace(each, footprint=footprints.of_trace(each, source.config))
            for each in (seen.prefill, seen.decode)
        )
        return PhaseLedgers(prefill=prefill, decode=decode)


def _with_config_bytes(source: CountableModel, ledgers: PhaseLedgers) -> PhaseLedgers:
    return PhaseLedgers(
        prefill=source.with_bytes(ledgers.prefill), decode=source.with_bytes(ledgers.decode)
    )


def _prompt_flops(ledger: Ledger, source: CountableModel) -> float:
    """Of one short prompt, with no mask."""
    spans = {Span(_COMPARED_LENGTH, 0, _COMPARED_LENGTH if source.has_decoder else 0): 1}
    return ledger.flops("unmasked", sum_measures(ledger.measures(), spans, spans)) or 0
