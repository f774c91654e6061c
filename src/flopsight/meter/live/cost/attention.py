"""The rates of an observed call's attention: on the pairs that its masks allow.

A rate is FLOPs for each unit of a measure, such as causal query-key pairs. A kernel's FLOPs,
divided by the pairs that it executed, give a rate that also prices later batches.
"""

from collections.abc import Collection, Iterable
from math import isclose
from statistics import fmean

from flopsight.core.measures import CAUSAL, CROSS, FULL, TARGET, TOKENS
from flopsight.meter.live.calls import ForwardMatmul
from flopsight.meter.live.cost.rates import RateKey, Rates
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.observation import masks
from flopsight.meter.live.tokens import (
    CALLS,
    REAL_FRAME_PAIRS,
    REAL_FRAMES,
    SLICE,
    CallTokens,
    MeasureCounts,
)

ATTENTION_GROUP = "attention_core"
_CROSS_ATTENTION = {
    "EncDecAttention",
    "encoder_attn",
    "cross_attn",
    "cross_attention",
    "crossattention",
}
# In torch's own decoder, in diffusers, and in hand-written ones.
_OTHER_CROSS_ATTENTION = {"multihead_attn", "attn2", "src_attn", "enc_attn", "encoder_attention"}
_KEYS_AND_VALUES = {
    "k",
    "v",
    "k_proj",
    "v_proj",
    "key",
    "value",
    "key_proj",
    "value_proj",
    "c_attn",
}
_KEY_AND_VALUE_WORDS = {"k", "v", "kv", "wk", "wv", "ks", "vs", "key", "keys", "value", "values"}
# A clip's share of the frames differs a little from its share of the samples.
_NEARLY_ALL = 0.9
_LOCAL_MASKS = ("pairs.window.", "pairs.chunk.", "pairs.band.")


def with_known_local_masks(rates: Rates, earlier: Rates, counts: MeasureCounts) -> Rates:
    """A call's rates, with an `earlier` call's rates on pairs if those say more and fit it too.

    Sequences that are shorter than a sliding window do not show it. Their rates are right for
    them, and would overcount every longer sequence.
    """
    unseen = earlier.keys() - rates.keys()
    if not any(mask in key.measure for key in unseen for mask in _LOCAL_MASKS):
        return rates

    def on_pairs(all_rates: Rates) -> Rates:
        return {key: rate for key, rate in all_rates.items() if "pairs." in key.measure}

    def flops(some_rates: Rates) -> float:
        return sum(rate * counts[key.measure] for key, rate in some_rates.items())

    own, known = on_pairs(rates), on_pairs(earlier)
    if not isclose(flops(own), flops(known)):
        return rates
    return {key: rate for key, rate in rates.items() if key not in own} | known


def is_on_target_side(path: str, tokens: CallTokens) -> bool:
    """Whether a submodule of an encoder-decoder works on the decoder's tokens.

    Cross-attention makes its keys and values from the encoder's.
    """
    names = path.split(".")
    if not tokens.target_width or is_in_encoder(path):
        return False
    return not (_CROSS_ATTENTION.intersection(names) and _KEYS_AND_VALUES.intersection(names))


def is_in_encoder(path: str) -> bool:
    """Of an encoder-decoder. One that takes text or speech has an encoder for each."""
    return any(name == "encoder" or name.endswith("_encoder") for name in path.split("."))


def is_named_as_cross_attention(path: str) -> bool:
    names = set(path.split("."))
    return "cross" in path.lower() or not names.isdisjoint(
        _CROSS_ATTENTION | _OTHER_CROSS_ATTENTION
    )


def makes_keys_or_values(forward: ForwardMatmul) -> bool:
    """Of cross-attention. torch's has no submodule for them, and one matmul makes both."""
    *_, name = forward.path.lower().split(".")
    if _KEY_AND_VALUE_WORDS.intersection(name.split("_")):
        return True
    matmul = forward.matmul
    return is_named_as_cross_attention(name) and matmul.columns == 2 * matmul.inner


def latent_lengths(matmuls: Iterable[ForwardMatmul]) -> set[int]:
    """The numbers of queries that attend to a sequence of another length, as a Perceiver's do."""
    return {each.queries for each in matmuls if each.keys and each.queries != each.keys}


class AttentionRates:
    """Finds the measure that each attention matmul of one call grows with.

    `has_unusual_mask` is set once a mask has matched no measure that a config could describe.
    """

    def __init__(
        self, model: LiveModel, tokens: CallTokens, latent_lengths: Collection[int]
    ) -> None:
        self.has_unusual_mask = False
        self._latent_lengths = latent_lengths
        self._model, self._tokens = model, tokens

    def per_executed_flop(self, forward: ForwardMatmul) -> Rates:
        if forward.matmul.is_packed:
            return self._of_packed_row(forward)
        tokens = self._tokens
        if tokens.clip_shares and forward.keys not in self._latent_lengths:
            return self._of_padded_signal(forward)
        is_target = is_on_target_side(forward.path, tokens)
        width = tokens.target_width if is_target else tokens.width
        # In decode, the heads that share a key may be passed as further queries of one head.
        has_token_queries = forward.queries == width or (tokens.cached and width == 1)
        has_token_rows = tokens.rows and forward.matmul.batch % tokens.rows == 0
        is_of_other_input = forward.inside_tower or forward.has_other_queries
        if is_of_other_input or not (has_token_queries and has_token_rows):
            return _needed_and_masked(CALLS, self._allowed_share(forward), 1)

        pairs = tokens.rows * width * forward.keys
        if tokens.target_width:
            return {
                RateKey(ATTENTION_GROUP, _encoder_decoder_measure(forward, is_target)): 1 / pairs
            }
        if tokens.cached:
            # A sliding window's cache holds fewer keys than the sequence has, a static one more.
            is_window = forward.keys < tokens.cached + width
            measure = f"pairs.window.{forward.keys}" if is_window else CAUSAL
            return {RateKey(ATTENTION_GROUP, measure): 1 / pairs}
        # Under context parallelism, a rank's queries may meet the keys of every rank.
        has_all_keys = tokens.slices > 1 and forward.keys == tokens.slices * width
        if has_all_keys and forward.allowed and (of_slice := self._mask_measure(forward, SLICE)):
            return {RateKey(ATTENTION_GROUP, SLICE + of_slice): 1 / pairs}
        if forward.keys != width or forward.has_other_keys:
            # Cross-attention to another input, or attention over a cache of unknown lengths.
            return _needed_and_masked(TOKENS, self._allowed_share(forward), tokens.positions)
        if mask_measure := self._mask_measure(forward):
            return {RateKey(ATTENTION_GROUP, mask_measure): 1 / pairs}

        self.has_unusual_mask = True
        assert forward.allowed is not None
        allowed = forward.allowed.values[0] * tokens.rows / forward.allowed.matrices
        share = allowed * tokens.stated_share / (tokens.count(FULL) or 1)
        return _needed_and_masked(FULL, share, pairs)

    def _of_padded_signal(self, forward: ForwardMatmul) -> Rates:
        """The mask hides the padded keys. What more it hides, it is taken to hide of real pairs."""
        share = self._allowed_share(forward)
        if forward.allowed and not forward.matmul.is_causal:
            share_if_full = self._tokens.count(REAL_FRAMES) or 1
            if share >= _NEARLY_ALL * share_if_full:
                share = 1
            else:
                # Under a causal mask, padding at the end hides only the square of its own share.
                padded = [(1 - real) ** 2 for real in self._tokens.clip_shares]
                share = min(1.0, share / (1 - fmean(padded) or 1))
        has_padded_queries = forward.queries == forward.keys
        return _needed_and_masked(REAL_FRAME_PAIRS if has_padded_queries else REAL_FRAMES, share, 1)

    def _of_packed_row(self, forward: ForwardMatmul) -> Rates:
        """Attention within documents. They are the batch's, unless the model finds its own."""
        tokens, measure = self._tokens, masks.measure_by_flags(forward.matmul)
        executed = forward.queries * forward.keys
        allowed, unmasked = forward.allowed.values if forward.allowed else (executed, executed)
        if tokens.rows and not (tokens.target_width or forward.inside_tower):
            if tokens.cached and forward.queries == tokens.positions:
                of_cache = measure if forward.matmul.window else CAUSAL
                return {RateKey(ATTENTION_GROUP, of_cache): 1 / executed}
            if tokens.slices > 1 and forward.queries == tokens.slices * tokens.positions:
                # Ulysses gives a rank the whole row for some heads: as much work as all the heads
                # on its own slice, once the ranks are summed.
                if tokens.shows_documents:
                    return {RateKey(ATTENTION_GROUP, SLICE + measure): tokens.slices / executed}
            elif forward.queries == forward.keys and self._has_rows_of_tokens(forward.queries):
                # More is allowed where the kernel takes padding for a document.
                if allowed * tokens.stated_share >= tokens.count(measure):
                    return {RateKey(ATTENTION_GROUP, measure): 1 / executed}
                self.has_unusual_mask = True
        return {
            RateKey(ATTENTION_GROUP, CALLS): allowed / executed,
            RateKey(ATTENTION_GROUP, CALLS, "masked"): (unmasked - allowed) / executed,
        }

    def _has_rows_of_tokens(self, rows: int) -> bool:
        """With or without the batch's padding."""
        tokens = self._tokens
        return rows in (tokens.positions, round(tokens.count(TOKENS) / tokens.stated_share))

    def _mask_measure(self, forward: ForwardMatmul, prefix: str = "") -> str | None:
        if forward.allowed is None or forward.matmul.is_causal:
            return masks.measure_by_flags(forward.matmul)
        local_masks = self._model.local_masks
        known = local_masks.get(forward.path)
        measure = masks.measure_by_values(forward.allowed, self._tokens, known, prefix)
        if measure and measure not in (CAUSAL, FULL) and forward.path:
            local_masks[forward.path] = measure
        return measure

    def _allowed_share(self, forward: ForwardMatmul) -> float:
        allowed = forward.allowed
        if allowed is None or forward.matmul.is_causal:
            return masks.share_by_flags(forward.matmul)
        queries: float = allowed.matrices * forward.queries
        if allowed.skips_padding:
            queries = self._tokens.count(TOKENS) or 1
        share: float = allowed.values[0] / (queries * forward.keys)
        return min(1.0, share)


def _encoder_decoder_measure(forward: ForwardMatmul, is_target: bool) -> str:
    if not is_target:
        return masks.measure_by_flags(forward.matmul) if forward.matmul.window else FULL
    if forward.keys != forward.queries or _CROSS_ATTENTION.intersection(forward.path.split(".")):
        return CROSS
    return TARGET + CAUSAL


def _needed_and_masked(measure: str, needed_share: float, executed_units: int) -> Rates:
    return {
        RateKey(ATTENTION_GROUP, measure): needed_share / executed_units,
        RateKey(ATTENTION_GROUP, measure, "masked"): max(0.0, 1 - needed_share) / executed_units,
    }
