"""What a phase and a precision change in a count, whether it was read or traced."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from flopsight.core.ledger import Rate, Term
from flopsight.core.measures import CROSS, SEQUENCES, TARGET
from flopsight.core.workload import Workload


def mask_label(measure: str) -> str:
    """What tells an attention core from others in a table: ` (window 128)`."""
    mask = measure.partition("pairs.")[2].replace(".", " ")
    return f" ({mask})" if mask else ""


def for_phase(
    terms: Iterable[Term], workload: Workload, has_decoder: bool, head: str | None
) -> Iterator[Term]:
    """`head` is the component that makes a generating model's logits."""

    def on_own_tokens(rate: Rate) -> Rate:
        return replace(rate, measure=rate.measure.removeprefix(TARGET))

    for term in terms:
        rate, unmasked = term.rate, term.unmasked
        if has_decoder and workload.phase == "decode":
            # The encoder, and the keys and values made from it, ran during prefill.
            if rate.measure != CROSS and not rate.measure.startswith(TARGET):
                continue
            rate, unmasked = on_own_tokens(rate), unmasked and on_own_tokens(unmasked)
        if workload.phase == "prefill" and term.component == head and not workload.all_logits:
            rate = replace(rate, measure=SEQUENCES)
        yield replace(term, rate=rate, unmasked=unmasked, dtype=workload.dtypes.get(term.group))
