"""Taking padded queries out of attention masks that were read without the batch's own mask."""

from dataclasses import replace

from flopsight.core.measures import CAUSAL, TOKENS
from flopsight.meter.live.calls import AllowedPairs, Observation
from flopsight.meter.live.observation import masks
from flopsight.meter.live.tokens import CallTokens


def leave_out_padded_queries(observation: Observation, tokens: CallTokens, added: int) -> None:
    """Of the self-attention over `tokens`, the first `added` of which the model put there."""
    for forward in observation.forward:
        allowed = forward.allowed
        if allowed is None or allowed.skips_padding or allowed.matrices != tokens.rows:
            continue
        if forward.queries == forward.keys == tokens.width:
            total, widest = allowed.values
            allowed.values = [total - _padded_pairs(allowed, tokens, added), widest]
            allowed.skips_padding = True


def _padded_pairs(allowed: AllowedPairs, tokens: CallTokens, added: int) -> float:
    """A padded query sees no key or all real ones. On the left of a causal row, the added ones."""
    total, widest = allowed.values
    padded_queries = tokens.positions - tokens.count(TOKENS)
    with_all_keys = sum(
        (tokens.width - span.new) * span.new * n for span, n in tokens.spans.items()
    )
    for pairs in (0, with_all_keys, padded_queries * added):
        rest = replace(allowed, values=[total - pairs, widest], after_dropout=False)
        if masks.measure_by_values(rest, tokens, None):
            return pairs
    # A mask of no known form, such as that of a prefix which is not causal.
    if total - with_all_keys >= tokens.count(CAUSAL):
        return with_all_keys
    return float(total * padded_queries / tokens.positions)
