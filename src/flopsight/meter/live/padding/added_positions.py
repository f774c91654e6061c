"""Positions that a model puts before each row of tokens: a soft prompt, or an image's embeddings.

Its layers then run on longer rows than the batch has. The call is priced as if the batch had those
rows, and the rates are then restated on the batch's own measures, so that padding stays out.

Longformer makes the rows longer too, but with padding, up to a multiple of its window.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from flopsight.core.measures import CAUSAL, CROSS, FULL, TARGET, TOKENS
from flopsight.meter.live.calls import ForwardMatmul, Observation
from flopsight.meter.live.cost import towers
from flopsight.meter.live.cost.attention import is_in_encoder, is_on_target_side
from flopsight.meter.live.cost.rates import Rates
from flopsight.meter.live.models import LiveModel, is_within
from flopsight.meter.live.tokens import OWN_TOKENS, ROWS, SHIFTED_TOKENS, CallTokens


class AddedPositions:
    """`count` more positions in each row of the batch's tokens, which make `longer_tokens`.

    Of those, `real_count` are not padding.
    """

    def __init__(self, own_tokens: CallTokens, count: int, real_count: int) -> None:
        self.count, self.real_count = count, real_count
        self._own_tokens = own_tokens
        spans = Counter(
            {span._replace(new=span.new + real_count): n for span, n in own_tokens.spans.items()}
        )
        lengths = [length + real_count for length in own_tokens.lengths_of_rows]
        self.longer_tokens = replace(
            own_tokens, width=own_tokens.width + count, spans=spans, lengths=lengths
        )

    @classmethod
    def find(
        cls, observation: Observation, model: LiveModel, tokens: CallTokens, has_other_inputs: bool
    ) -> "AddedPositions | None":
        """None unless all self-attention over the tokens has one length, which exceeds theirs."""
        is_special = tokens.cached or tokens.slices > 1
        if is_special or not tokens.rows or tokens.spans.total() > tokens.rows:
            return None
        attention = [
            forward
            for forward in observation.forward
            if forward.queries == forward.keys > 0 and not is_on_target_side(forward.path, tokens)
        ]
        if tokens.target_width:
            attention = [forward for forward in attention if is_in_encoder(forward.path)]
        elif model.has_decoder:
            return None  # Longer rows are those of its other side, such as a spectrogram.
        elif has_other_inputs:
            attention = _of_text_model(attention, model)
        lengths = {forward.queries for forward in attention}
        if len(lengths) != 1 or min(lengths) <= tokens.width:
            return None
        if any(each.matmul.is_packed or each.matmul.batch % tokens.rows for each in attention):
            return None
        count = min(lengths) - tokens.width
        padding = count % max(forward.pads_to for forward in attention)
        added = cls(tokens, count, real_count=count - padding)
        matmuls = (forward.matmul for forward in observation.forward if not forward.keys)
        if all(each.batch * each.rows != added.longer_tokens.positions for each in matmuls):
            return None  # No layer runs on such rows. The ids may be laid out as [length, rows].
        return added

    def on_batch_tokens(self, rates: Rates) -> Rates:
        """Rates on the longer rows, as rates on the batch's own measures."""
        k = self.real_count
        own: Rates = defaultdict(float)
        for key, rate in rates.items():
            for measure, factor in self._terms(key.measure).items():
                own[key._replace(measure=measure)] += rate * factor
            if key.measure == CAUSAL and key.use == "needed":
                # A causal mask hides (n + k)(n + k - 1)/2 = n(n - 1)/2 + nk + k(k - 1)/2 pairs.
                # The rate on causal pairs implies only the first term.
                own[key._replace(measure=TOKENS, use="masked")] += rate * k
                own[key._replace(measure=ROWS, use="masked")] += rate * k * (k - 1) / 2
        return dict(own)

    def _terms(self, measure: str) -> dict[str, float]:
        """A measure of the longer rows, as a sum of the batch's own measures."""
        k = self.real_count
        if measure == OWN_TOKENS:
            return {TOKENS: 1}
        if not k:
            return {measure: 1}
        if measure in (TOKENS, SHIFTED_TOKENS, FULL):
            return terms_of_longer_rows(measure, k, rows=ROWS)
        if measure == CROSS:
            return {CROSS: 1, TARGET + TOKENS: k}
        if measure == CAUSAL:
            return {CAUSAL: 1, TOKENS: k, ROWS: k * (k + 1) / 2}
        # A window has no such sum, so the cost formula fits this ratio.
        own_count = self._own_tokens.count(measure)
        return {measure: self.longer_tokens.count(measure) / (own_count or 1)}


def terms_of_longer_rows(measure: str, k: int, rows: str) -> dict[str, float]:
    """n tokens and k more make n + k positions, and n² + 2kn + k² pairs. `rows` counts the rows."""
    if measure == FULL:
        return {FULL: 1, TOKENS: 2 * k, rows: k * k}
    return {measure: 1, rows: k}


def _of_text_model(attention: list[ForwardMatmul], model: LiveModel) -> list[ForwardMatmul]:
    """That of the smallest submodule around the tokens' embedding that has any, towers aside.

    If that is the whole model, it may be an image's. Only a mask then shows that text is in it.
    """
    embedding = model.token_embedding_path
    candidates = [
        forward
        for forward in attention
        if not (forward.inside_tower or towers.is_named_as_tower(forward.path, embedding))
    ]
    holder = embedding or ""
    while holder := holder.rpartition(".")[0]:
        if inside := [forward for forward in candidates if is_within(forward.path, holder)]:
            return inside
    has_masks = embedding and all(forward.allowed for forward in candidates)
    return candidates if has_masks else []
