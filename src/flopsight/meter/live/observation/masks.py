"""Which query-key pairs an attention mask allows, and the measure that counts them."""

from collections.abc import Iterator
from math import isclose, sqrt

import torch

from flopsight.core.measures import CAUSAL, FULL, Span, measure_of
from flopsight.meter.kernels.flex_attention import FlexMask
from flopsight.meter.kernels.work import DocumentOffsets
from flopsight.meter.live.calls import AllowedPairs
from flopsight.meter.live.observation.matmuls import Matmul
from flopsight.meter.live.tokens import CallTokens

# The mildest score that models use for "never": -10,000, in the first BERT.
_NEVER = -9000
# Weights that have blown up make huge scores of both signs. A masked one lies far below them all.
_TIMES_THE_HIGHEST_SCORE = 10
_ELEMENTS_AT_ONCE = 2**20
_LEAST_KEPT_BY_DROPOUT = 0.7


def read_scores(
    scores: torch.Tensor, queries: int, keys: int, rows: int, real: torch.Tensor | None
) -> AllowedPairs:
    """From an additive mask, or from masked scores.

    `rows` is the number of token rows in the batch, and `real` marks the real tokens in them.
    """
    by_head = by_row_and_head(scores[..., :keys], rows)
    return _count(by_head, queries, real, is_probability=False)


def read_probabilities(
    probabilities: torch.Tensor, rows: int, real: torch.Tensor | None
) -> AllowedPairs:
    """Compiled code hides the softmax, but a masked pair has a probability of 0 in every head."""
    by_head = by_row_and_head(probabilities, rows)
    return _count(by_head, probabilities.shape[-2], real, is_probability=True)


def read_documents(matmul: Matmul, documents: DocumentOffsets) -> AllowedPairs:
    """From the offsets of a packed row. A causal mask lines up the ends of queries and keys."""
    queries, keys = (offsets.detach().long().diff().clamp(min=0) for offsets in documents)
    if matmul.is_causal:
        earlier_keys = (keys - queries).clamp(min=0)
        pairs = _causal_pairs(keys, matmul.window) - _causal_pairs(earlier_keys, matmul.window)
    elif matmul.window:
        pairs = 2 * _causal_pairs(queries, matmul.window) - queries
    else:
        pairs = queries * keys
    return AllowedPairs(1, torch.stack([pairs.sum(), (queries * keys).sum()]))


def _causal_pairs(lengths: torch.Tensor, window: int | None) -> torch.Tensor:
    rising = lengths.clamp(max=window) if window else lengths
    return rising * (rising + 1) // 2 + (lengths - rising) * (window or 0)


def read_flex_mask(mask: FlexMask, real: torch.Tensor | None) -> AllowedPairs:
    queries, counts = mask.keys_of_queries()
    skips_padding = real is not None and real.shape == (mask.rows, mask.queries)
    if real is not None and skips_padding:
        counts = counts * real.to(counts.device, non_blocking=True)[:, None, queries]
    total = counts.sum() * mask.queries // (len(queries) * counts.shape[1])
    return AllowedPairs(
        mask.rows,
        torch.stack([total, counts.max()]),
        skips_padding,
        read_queries=None if len(queries) == mask.queries else mask.rows * len(queries),
    )


def by_row_and_head(scores: torch.Tensor, rows: int) -> torch.Tensor:
    """A view as [rows, heads, queries, keys]."""
    scores = scores.detach()
    while scores.ndim > 4:
        scores = scores[:, -1]
    if scores.ndim == 3:
        heads = len(scores) // rows if rows and len(scores) % rows == 0 else 1
        return scores.view(-1, heads, *scores.shape[1:])
    return scores[(None,) * (4 - scores.ndim)]


def allowed_in_parts(by_head: torch.Tensor, is_probability: bool) -> Iterator[torch.Tensor]:
    """Flags of shape [rows, some queries, keys]. The last head's scores stand for the others."""
    queries_at_once = max(1, _ELEMENTS_AT_ONCE // (len(by_head) * by_head.shape[-1]))
    is_scores = by_head.is_floating_point() and not is_probability
    never = _highest_masked_score(by_head[:, -1]) if is_scores else 0
    for part in by_head.split(queries_at_once, dim=2):
        if is_probability:
            yield part.amax(1) > 0
        elif part.dtype == torch.bool:
            yield part[:, -1]
        else:
            # The NaN scores of a run that has diverged are work too.
            yield ~(part[:, -1] <= never)


def _highest_masked_score(scores: torch.Tensor) -> torch.Tensor:
    """`_NEVER`, or lower where the scores themselves are huge."""
    below_all = -_TIMES_THE_HIGHEST_SCORE * scores.amax().nan_to_num()
    return below_all.clamp(torch.finfo(scores.dtype).min / 2, _NEVER)


def _count(
    scores: torch.Tensor, queries: int, real: torch.Tensor | None, is_probability: bool
) -> AllowedPairs:
    """Arithmetic alone, so that the host does not wait for a device."""
    keys_of_each_query = [part.sum(-1) for part in allowed_in_parts(scores, is_probability)]
    counts = torch.cat(keys_of_each_query, dim=1).expand(-1, queries)
    skips_padding = False
    if real is not None and real.shape[1] == queries and len(counts) in (1, len(real)):
        counts, skips_padding = counts * real.to(counts.device, non_blocking=True), True
    values = torch.stack([counts.sum(), counts.max()])
    return AllowedPairs(len(counts), values, skips_padding, after_dropout=is_probability)


def share_by_flags(matmul: Matmul) -> float:
    """The share of its pairs that a fused kernel's `is_causal` and window allow."""
    if not matmul.is_causal:
        return 1.0
    queries, keys = matmul.rows, matmul.columns
    measure = f"pairs.window.{min(keys, matmul.window or keys)}"
    if matmul.ends_are_aligned:
        span = Span(min(queries, keys), max(0, keys - queries))
    else:
        span = Span(queries)
    return measure_of(measure, span) / (queries * keys)


def measure_by_flags(matmul: Matmul) -> str:
    if not matmul.is_causal:
        return f"pairs.band.{matmul.window - 1}" if matmul.window else FULL
    return f"pairs.window.{matmul.window}" if matmul.window else CAUSAL


def measure_by_values(
    allowed: AllowedPairs, tokens: CallTokens, known_local: str | None, prefix: str = ""
) -> str | None:
    """The measure that counts exactly what a self-attention mask allows, if there is one.

    A window looks causal in short sequences, so this layer's `known_local` mask is tried first.
    The measures are counted with the `prefix`, and returned without it.
    """
    total, widest = allowed.values
    total *= tokens.rows / allowed.matrices
    # A model may leave padding and the ends of packed sequences to the loss, and not mask them.
    layouts = (tokens.with_ended_rows(), tokens.as_full_rows())
    for layout in layouts:
        for measure in _candidates(widest, known_local):
            if layout.count(prefix + measure) == total * layout.stated_share:
                return measure
    if allowed.read_queries:
        # The mean of n queries is taken to be within 1/√n of that of all.
        for layout in layouts:
            for measure in _candidates(widest, known_local):
                count = layout.count(prefix + measure) / layout.stated_share
                if isclose(count, total, rel_tol=1 / sqrt(allowed.read_queries)):
                    return measure
    for layout in layouts if allowed.after_dropout else ():
        for measure in (CAUSAL, FULL):
            if _LEAST_KEPT_BY_DROPOUT <= total / (layout.count(measure) or 1) <= 1:
                return measure
    return None


def _candidates(widest: int, known_local: str | None) -> Iterator[str]:
    if known_local:
        yield known_local
    yield from (CAUSAL, FULL)
    if widest:
        yield from (f"pairs.window.{widest}", f"pairs.chunk.{widest}", f"pairs.band.{widest // 2}")
