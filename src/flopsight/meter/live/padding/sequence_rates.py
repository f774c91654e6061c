"""The rates of an observed call's matmuls on the real positions of the sequences they ran on."""

from flopsight.core.measures import FULL, SEQUENCES, TOKENS
from flopsight.meter.batches import Batch
from flopsight.meter.live.calls import AllowedPairs, ForwardMatmul, ModelCall
from flopsight.meter.live.cost.attention import ATTENTION_GROUP
from flopsight.meter.live.cost.rates import RateKey, Rates
from flopsight.meter.live.observation import masks
from flopsight.meter.live.padding.added_positions import terms_of_longer_rows
from flopsight.meter.live.padding.key_sequences import SequenceFinder
from flopsight.meter.live.padding.sequences import BATCH, Attention, PaddedSequence
from flopsight.meter.live.padding.weight_sequences import sequences_of_weights
from flopsight.meter.live.tokens import CALLS, CallTokens, call_tokens, cross_measure


class SequenceRates:
    """The rates for each executed FLOP. It has none if the batch's own mask gives all padding.

    `tokens` are the batch's, with any positions that the model added. They are given the lengths of
    the other sequences.
    """

    def __init__(self, call: ModelCall, tokens: CallTokens) -> None:
        self.has_unusual_mask = False
        self._tokens = tokens
        self._attention: dict[ForwardMatmul, Attention] = {}
        self._weights: dict[ForwardMatmul, PaddedSequence] = {}
        model, observation = call.kind.model, call.observation
        if model is None or observation is None or observation.argument_copies is None:
            return
        if not tokens.has_plain_rows:
            return
        memory = model.padding[call.kind.argument_names]
        if attention := SequenceFinder(call, tokens, memory).learn_attention():
            tokens.sequences.update(memory.sequence_lengths(call.source_lengths))
            if attention[-1].queries is not attention[-1].keys:
                memory.decoder_prefix = attention[-1].queries.prefix
            self._attention = {matmul: each for each in attention for matmul in each.masked.matmuls}
            self._weights = sequences_of_weights(observation.forward, attention, model, memory)

    def of_weight(self, forward: ForwardMatmul) -> dict[str, float] | None:
        """The rates of a weight's matmul for each executed FLOP, by their measure."""
        sequence = self._weights.get(forward)
        if sequence is None:
            return None
        if sequence.text:
            return _joined_rates(sequence, TOKENS, sequence.positions)
        measure = _measure(sequence, TOKENS)
        real_share = self._count(sequence, TOKENS) / sequence.positions
        return {measure: real_share / (self._tokens.count(measure) or 1)}

    def of_attention(self, forward: ForwardMatmul) -> Rates | None:
        """The rates for each executed FLOP."""
        attention = self._attention.get(forward)
        if attention is None:
            return None
        executed_pairs = attention.queries.positions * attention.keys.width
        if attention.keys.text:
            rates = _joined_rates(attention.keys, FULL, executed_pairs)
            return {RateKey(ATTENTION_GROUP, measure): rate for measure, rate in rates.items()}
        if attention.queries is attention.keys:
            pairs = self._own_pairs(attention)
        else:
            pairs = _cross_pairs(attention.queries, attention.keys)
        return {
            key: count / executed_pairs / (self._tokens.count(key.measure) or 1)
            for key, count in pairs.items()
        }

    def _count(self, sequence: PaddedSequence, measure: str) -> float:
        return (self._tokens if sequence.prefix == BATCH else sequence.tokens).count(measure)

    def _own_pairs(self, attention: Attention) -> dict[RateKey, float]:
        """The query-key pairs between real positions, as needed and as masked."""
        sequence, mask = attention.keys, attention.masked.mask
        matmul = attention.masked.matmuls[0].matmul
        all_pairs = self._count(sequence, FULL)
        if mask is None or matmul.is_causal:
            measure: str | None = masks.measure_by_flags(matmul)
        else:
            values = [mask.real_pairs, mask.widest]
            allowed = AllowedPairs(len(mask.lengths), values, after_dropout=mask.after_dropout)
            shown = attention.masked.lengths
            tokens = call_tokens(Batch(len(shown), sequence.width, lengths=shown), None)
            measure = masks.measure_by_values(allowed, tokens, None)
        if measure is not None:
            needed = self._count(sequence, measure)
            if sequence.prefix is not None:
                return {RateKey(ATTENTION_GROUP, _measure(sequence, measure)): needed}
        else:
            assert mask is not None
            self.has_unusual_mask = True
            needed = min(all_pairs, mask.real_pairs * len(sequence.lengths) / len(mask.lengths))
        key = RateKey(ATTENTION_GROUP, _measure(sequence, FULL))
        return {key: needed, key._replace(use="masked"): all_pairs - needed}


def _measure(sequence: PaddedSequence, measure: str) -> str:
    return CALLS if sequence.prefix is None else sequence.prefix + measure


def _joined_rates(sequence: PaddedSequence, measure: str, executed: int) -> dict[str, float]:
    """The rates of a text that is joined with an image, on the text's own measures."""
    terms = terms_of_longer_rows(measure, sequence.image_positions, rows=SEQUENCES)
    return {_measure(sequence, term): factor / executed for term, factor in terms.items()}


def _cross_pairs(queries: PaddedSequence, keys: PaddedSequence) -> dict[RateKey, float]:
    if queries.prefix is not None and keys.prefix is not None:
        measure = cross_measure(queries.prefix, keys.prefix)
    else:
        measure = _measure(keys if queries.prefix is None else queries, TOKENS)
    pairs = sum(n * m for n, m in zip(queries.lengths, keys.lengths, strict=True))
    return {RateKey(ATTENTION_GROUP, measure): pairs}
