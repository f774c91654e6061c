"""Positions that a model puts before each row of tokens: a soft prompt, or an image's embeddings.

Its layers then run on longer rows than the batch has. The call is priced as if the batch had those
rows, and the rates are then restated on the batch's own measures, so that padding stays out.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from flopsight.core.measures import CAUSAL, FULL, TOKENS, Span
from flopsight.meter.live import masks, towers
from flopsight.meter.live.calls import ForwardMatmul, Observation
from flopsight.meter.live.models import LiveModel, is_within
from flopsight.meter.live.rates import Rates
from flopsight.meter.live.tokens import OWN_TOKENS, ROWS, SHIFTED_TOKENS, CallTokens


class AddedPositions:
    """`count` positions before each row of the batch's tokens, which make `longer_tokens`."""

    def __init__(self, own_tokens: CallTokens, count: int) -> None:
        self.count = count
        self._own_tokens = own_tokens
        spans = Counter({Span(span.new + count): n for span, n in own_tokens.spans.items()})
        self.longer_tokens = replace(own_tokens, width=own_tokens.width + count, spans=spans)

    @classmethod
    def find(
        cls, observation: Observation, model: LiveModel, tokens: CallTokens, has_other_inputs: bool
    ) -> "AddedPositions | None":
        """None unless all self-attention over the tokens has one length, which exceeds theirs."""
        is_special = tokens.cached or tokens.target_width or tokens.slices > 1
        if is_special or not tokens.rows or tokens.spans.total() > tokens.rows:
            return None
        attention = [
            forward
            for forward in observation.forward
            if forward.queries == forward.keys > 0
            and (not has_other_inputs or _is_in_text_model(forward, model))
        ]
        lengths = {forward.queries for forward in attention}
        if len(lengths) != 1 or min(lengths) <= tokens.width:
            return None
        if any(each.matmul.is_packed or each.matmul.batch % tokens.rows for each in attention):
            return None
        added = cls(tokens, min(lengths) - tokens.width)
        matmuls = (forward.matmul for forward in observation.forward if not forward.keys)
        if all(each.batch * each.rows != added.longer_tokens.positions for each in matmuls):
            return None  # No layer runs on such rows. The ids may be laid out as [length, rows].
        return added

    def leave_out_padded_queries(self, observation: Observation) -> None:
        for forward in observation.forward:
            if forward.queries == forward.keys == self.longer_tokens.width:
                self._leave_out_padded_queries(forward)

    def _leave_out_padded_queries(self, forward: ForwardMatmul) -> None:
        """Take their pairs out of those that the attention's mask was seen to allow.

        They were counted, since the batch's own mask did not fit the longer rows. A padded query
        sees all the real keys of its row. If it comes before the tokens, and the mask is causal, it
        sees only the added ones.
        """
        allowed, tokens = forward.allowed, self.longer_tokens
        if allowed is None or allowed.skips_padding or allowed.matrices != tokens.rows:
            return
        total, widest = allowed.values
        with_all_keys = sum((tokens.width - s.new) * s.new * n for s, n in tokens.spans.items())
        with_added_keys = sum(
            (tokens.width - s.new) * self.count * n for s, n in tokens.spans.items()
        )
        for padded_pairs in (0, with_all_keys, with_added_keys):
            real = replace(allowed, values=[total - padded_pairs, widest], after_dropout=False)
            if masks.measure_by_values(real, tokens, None):
                allowed.values, allowed.skips_padding = real.values, True
                return
        # A mask of no known form. No real query is taken to be masked more than a padded one.
        allowed.values = [total * tokens.count(TOKENS) / tokens.positions, widest]
        allowed.skips_padding = True

    def on_batch_tokens(self, rates: Rates) -> Rates:
        """Rates on the longer rows, as rates on the batch's own measures."""
        own: Rates = defaultdict(float)
        for key, rate in rates.items():
            for measure, factor in self._terms(key.measure).items():
                own[key._replace(measure=measure)] += rate * factor
            if key.measure == CAUSAL and key.use == "needed":
                # A causal mask hides (n + k)(n + k - 1)/2 = n(n - 1)/2 + nk + k(k - 1)/2 pairs.
                # The rate on causal pairs implies only the first term.
                own[key._replace(measure=TOKENS, use="masked")] += rate * self.count
                hidden_pairs = self.count * (self.count - 1) / 2
                own[key._replace(measure=ROWS, use="masked")] += rate * hidden_pairs
        return dict(own)

    def _terms(self, measure: str) -> dict[str, float]:
        """For n tokens and k more: (n + k)² = n² + 2kn + k², and likewise the causal triangle."""
        k = self.count
        if measure == OWN_TOKENS:
            return {TOKENS: 1}
        if measure in (TOKENS, SHIFTED_TOKENS):
            return {measure: 1, ROWS: k}
        if measure == FULL:
            return {FULL: 1, TOKENS: 2 * k, ROWS: k * k}
        if measure == CAUSAL:
            return {CAUSAL: 1, TOKENS: k, ROWS: k * (k + 1) / 2}
        # A window has no such sum, so the cost formula fits this ratio.
        own_count = self._own_tokens.count(measure)
        return {measure: self.longer_tokens.count(measure) / (own_count or 1)}


def _is_in_text_model(forward: ForwardMatmul, model: LiveModel) -> bool:
    """Whether it is in the submodule that holds the tokens' embedding, and in no tower there."""
    embedding = model.token_embedding_path
    holder = (embedding or "").rpartition(".")[0]
    is_tower = forward.inside_tower or towers.is_named_as_tower(forward.path, embedding)
    return bool(holder) and is_within(forward.path, holder) and not is_tower
