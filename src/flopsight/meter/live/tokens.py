"""The tokens of one call, and the measures that its rates apply to."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from flopsight.core import measures
from flopsight.core.measures import PADDED, SEQUENCES, TOKENS, Span
from flopsight.meter.batches import Batch
from flopsight.meter.distributed.slices import share_of_sequences

# Measures of one call, beside those of `core.measures`. They are not stored.
CALLS = "calls"
ROWS = PADDED + SEQUENCES
# A head that is applied after the labels' shift skips the last position of each row.
SHIFTED_TOKENS = "shifted_tokens"
LABELS = "labels"
SHIFTED_LABELS = "shifted_labels"
# Before a measure: the share of the whole sequences' that falls to this context-parallel rank.
SLICE = "slice."

_measure_of = lru_cache(maxsize=2**14)(measures.measure_of)


@dataclass(kw_only=True, slots=True)
class CallTokens:
    """`rows` of `width` positions, after `cached` ones, which hold the real sequences `spans`.

    A call whose input is not tokens has no rows. `stated_share` is the part of these tokens that
    the user says are real. `ended_spans` are rows that a generation has finished, and still runs.
    Under context parallelism the rows are one of so many `slices`, and hold `slice_spans` of the
    whole sequences. `shows_documents` says whether the batch marks where those begin.
    """

    calls: int = 1
    rows: int = 0
    width: int = 0
    target_width: int = 0
    cached: int = 0
    spans: Counter[Span] = field(default_factory=Counter)
    ended_spans: Counter[Span] = field(default_factory=Counter)
    labels: tuple[int, int] = (0, 0)
    stated_share: float = 1.0
    slices: int = 1
    slice_spans: Mapping[Span, float] = field(default_factory=dict)
    shows_documents: bool = False

    @property
    def positions(self) -> int:
        return self.rows * self.width

    def count(self, measure: str) -> float:
        if measure == CALLS:
            return self.calls
        if measure == ROWS:
            return self.rows - self.ended_spans.total()
        if measure == LABELS:
            return self.labels[0]
        if measure == SHIFTED_LABELS:
            return self.labels[1]
        if measure == SHIFTED_TOKENS:
            return min(self.count(TOKENS), self.positions - self.rows)
        spans: Mapping[Span, float] = self.spans
        if measure.startswith(SLICE):
            measure, spans = measure.removeprefix(SLICE), self.slice_spans
        total = sum([_measure_of(measure, span) * n for span, n in spans.items()])
        return total * self.stated_share

    def with_ended_rows(self) -> "CallTokens":
        return replace(self, spans=self.spans + self.ended_spans, ended_spans=Counter())

    def unpadded(self) -> "CallTokens":
        """The same rows, each taken as one sequence with no padding."""
        return CallTokens(
            rows=self.rows,
            width=self.width,
            target_width=self.target_width,
            cached=self.cached,
            spans=Counter({Span(self.width, self.cached, self.target_width): self.rows}),
            labels=self.labels,
            slice_spans=self.slice_spans,
        )


class MeasureCounts(dict[str, float]):
    """The count of each measure in some tokens, worked out when it is first asked for."""

    def __init__(self, tokens: CallTokens) -> None:
        self._tokens = tokens

    def __missing__(self, measure: str) -> float:
        count = self[measure] = self._tokens.count(measure)
        return count


def call_tokens(batch: Batch | None, patch: tuple[int, int] | None, slices: int = 1) -> CallTokens:
    """`batch` has its lengths on the host. With a `patch` size, an image's patches are tokens."""
    if batch and patch and len(batch.shape) >= 2:
        patches = (batch.shape[-2] // patch[0]) * (batch.shape[-1] // patch[1])
        batch = Batch(batch.rows, patches + 1)
    if batch is None or not batch.width:
        return CallTokens()
    lengths = [batch.width] * batch.rows if batch.lengths is None else batch.lengths
    targets = [batch.target_width] * len(lengths) if batch.targets is None else batch.targets
    pairs = Counter(zip(lengths, targets, strict=True))
    tokens = CallTokens(
        rows=batch.rows,
        width=batch.width,
        target_width=batch.target_width,
        spans=Counter({Span(n, 0, target): rows for (n, target), rows in pairs.items() if n}),
    )
    if slices > 1:
        tokens.slices = slices
        tokens.shows_documents = batch.lengths is not None or batch.positions is not None
        if batch.positions is None:
            whole = {Span(span.new * slices): n / slices for span, n in tokens.spans.items()}
        else:
            whole = share_of_sequences(batch.positions, tokens.positions)
        tokens.slice_spans = whole
    return tokens
