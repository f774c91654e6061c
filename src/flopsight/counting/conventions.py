"""The rules of thumb, `6nd` and `palm`, and ledgers for models known only by their size."""

from collections.abc import Iterable

from flopsight.core.finding_codes import Code
from flopsight.core.ledger import FORWARD, Ledger, Rate, Term, rate_of
from flopsight.core.measures import FULL, TOKENS

SCAN_NOTE = Code.SCAN_COUNTED.info(
    message="Scans are counted in recurrent form: one multiply-add for each state element in each "
    "pass (two passes for Mamba, three for the delta rule). Chunked kernels execute more.",
    action="Expect hardware counters to read somewhat above this count.",
)


def _passes(phase: str) -> int:
    return 3 if phase == "train" else 1


def _rules(active: int, attention: list[Rate] | None, phase: str) -> dict[str, tuple[Rate, ...]]:
    weights = Rate(TOKENS, 2 * _passes(phase) * active)
    return {"6nd": (weights,), **({} if attention is None else {"palm": (weights, *attention)})}


def from_terms(active: int, terms: Iterable[Term], phase: str) -> dict[str, tuple[Rate, ...]]:
    """PaLM's 12·L·H·Q·T is unmasked attention, so it is taken from the layers as they are."""
    cores = (t for t in terms if t.group == "attention_core" and t.stage == FORWARD)
    attention: dict[tuple[str, int], int] = {}
    for rate in (rate_of(term, "unmasked") for term in cores):
        key = rate.measure, rate.per
        attention[key] = attention.get(key, 0) + rate.flops * _passes(phase)
    rates = [Rate(measure, flops, per) for (measure, per), flops in attention.items()]
    return _rules(active, rates, phase)


def from_params(
    params: int, active: int, attention_width: int | None, phase: str, recompute: str
) -> Ledger:
    """`attention_width` is L·H·Q, where known."""
    attention = [Rate(FULL, 4 * _passes(phase) * attention_width)] if attention_width else None
    return Ledger(
        origin="params",
        phase=phase,
        params=params,
        active_params=active,
        recompute=recompute,
        formulas=_rules(active, attention, phase),
    )
