"""The rules of thumb, `6nd` and `palm`, and ledgers for models known only by their size."""

from collections import Counter
from collections.abc import Iterable

from flopsight.core.finding_codes import Code
from flopsight.core.ledger import FORWARD, Ledger, Rate, Term, rate_of
from flopsight.core.literals import Phase, Recompute
from flopsight.core.measures import FULL, TOKENS

SCAN_NOTE = Code.SCAN_COUNTED.info(
    message="State-space scans are counted in recurrent form: one multiply-add for each state "
    "element in each pass (two passes for Mamba, three for the delta rule). Chunked kernels "
    "execute more.",
    action="Expect hardware counters to read somewhat above this count.",
)


def _forward_multiple(phase: Phase) -> int:
    """The phase's cost in forward passes. A backward pass is taken to cost two."""
    return 3 if phase == "train" else 1


def _formulas(
    active: int, attention: list[Rate] | None, phase: Phase
) -> dict[str, tuple[Rate, ...]]:
    weights = Rate(TOKENS, 2 * _forward_multiple(phase) * active)
    if attention is None:
        return {"6nd": (weights,)}
    return {"6nd": (weights,), "palm": (weights, *attention)}


def from_terms(active: int, terms: Iterable[Term], phase: Phase) -> dict[str, tuple[Rate, ...]]:
    """Both rules of thumb, for a model with `active` parameters and an itemised count.

    PaLM's 12·L·H·Q·T is unmasked attention, so it is taken from the layers as they are.
    """
    attention: Counter[tuple[str, int]] = Counter()
    for term in terms:
        if term.group == "attention_core" and term.stage == FORWARD:
            rate = rate_of(term, "unmasked")
            attention[rate.measure, rate.per] += rate.flops * _forward_multiple(phase)
    rates = [Rate(measure, flops, per) for (measure, per), flops in attention.items()]
    return _formulas(active, rates, phase)


def from_params(
    params: int, active: int, attention_width: int | None, phase: Phase, recompute: Recompute
) -> Ledger:
    """A ledger from parameter counts. `attention_width` is layers × heads × head width."""
    attention = None
    if attention_width:
        attention = [Rate(FULL, 4 * _forward_multiple(phase) * attention_width)]
    return Ledger(
        origin="params",
        phase=phase,
        params=params,
        active_params=active,
        recompute=recompute,
        formulas=_formulas(active, attention, phase),
    )
