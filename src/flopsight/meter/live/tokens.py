"""One model call's tokens, and the counts (tokens, pairs, labels) that FLOP rates multiply."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import mul
from statistics import fmean

from flopsight.core import measures
from flopsight.core.measures import PADDED, SEQUENCES, TOKENS, Span
from flopsight.meter.batches import Batch
from flopsight.meter.distributed.slices import share_of_sequences

# Measures of one call, beside those of `core.measures`. They are not stored.
CALLS = "calls"
ROWS = PADDED + SEQUENCES
# A head that is applied after the labels' shift skips the last position of each row.
SHIFTED_TOKENS = "shifted_tokens"
# The batch's own tokens, where a model has made its rows longer.
OWN_TOKENS = "own_tokens"
# Calls on a padded signal, such as sound: each counts as the share of its frames, or of its pairs
# of frames, that are real.
REAL_FRAMES = "real_frames"
REAL_FRAME_PAIRS = "real_frame_pairs"
# Calls of a head on hidden states: each counts as the share of those that are of real tokens.
REAL_STATES = "real_states"
LABELS = "labels"
SHIFTED_LABELS = "shifted_labels"
# A prefix, as `PADDED` is: this context-parallel rank's share of a measure.
SLICE = "slice."
# With a number and a dot, the prefix of the measures of another padded sequence than the batch.
SEQUENCE = "padded_sequence_"
# Between two sequences' prefixes: the pairs of a real position of each.
_BY = "by:"

_measure_of = lru_cache(maxsize=2**14)(measures.measure_of)


@dataclass(kw_only=True, slots=True)
class CallTokens:
    """The tokens of a call, or of several equal `calls`. Other inputs give no rows."""

    calls: int = 1
    # The padded batch. `target_width` is that of an encoder-decoder's other side.
    rows: int = 0
    width: int = 0
    target_width: int = 0
    # The positions before these that are in the KV cache.
    cached: int = 0
    # The real sequences in the rows, and those that a generation has finished but still runs.
    spans: Counter[Span] = field(default_factory=Counter)
    ended_spans: Counter[Span] = field(default_factory=Counter)
    # The positions that have a label: all of them, and all but each row's first.
    labels: tuple[int, int] = (0, 0)
    # The share of these tokens that the user says are real.
    stated_share: float = 1.0
    # Under context parallelism, the ranks that share a row, and this one's part of its sequences.
    slices: int = 1
    slice_spans: Mapping[Span, float] = field(default_factory=dict)
    # Whether the batch marks where its documents begin.
    shows_documents: bool = False
    # Of a padded signal, which has no tokens: the share of each clip that is real.
    clip_shares: Sequence[float] = ()
    # Of a head that the job calls itself: its input's vectors, and the share that is real.
    input_positions: int = 0
    real_input_share: float = 1.0
    # The real tokens of each sequence, in their order. None if every row is full.
    lengths: Sequence[int] | None = None
    # The same for the call's other padded sequences, by their measures' prefix.
    sequences: dict[str, list[int]] = field(default_factory=dict)

    @property
    def positions(self) -> int:
        return self.rows * self.width

    @property
    def lengths_of_rows(self) -> Sequence[int]:
        """Rows with no real token may be missing from `lengths`, and are put last."""
        if self.lengths is None:
            return [self.width] * self.rows
        return [*self.lengths, *[0] * (self.rows - len(self.lengths))]

    @property
    def has_plain_rows(self) -> bool:
        """Whether each row is one whole sequence of tokens, if it has any, with no other side."""
        is_special = self.cached or self.slices > 1 or self.target_width or self.clip_shares
        return not is_special and self.spans.total() <= self.rows

    def count(self, measure: str) -> float:
        if measure == CALLS:
            return self.calls
        if SEQUENCE in measure:
            return self._count_in_sequences(measure)
        if measure in (REAL_FRAMES, REAL_FRAME_PAIRS):
            power = 1 if measure == REAL_FRAMES else 2
            return self.calls * fmean([share**power for share in self.clip_shares or [1]])
        if measure == REAL_STATES:
            return self.calls * self.real_input_share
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

    def _count_in_sequences(self, measure: str) -> float:
        queries, is_cross, keys = measure.partition(_BY)
        if is_cross:
            sides = [self._lengths_of(prefix) for prefix in (queries, keys)]
            return float(sum(map(mul, *sides)))
        name, _, measure = measure.partition(".")
        return sum([_measure_of(measure, Span(n)) for n in self._lengths_of(f"{name}.")])

    def _lengths_of(self, prefix: str) -> Sequence[int]:
        return self.sequences[prefix] if prefix else self.lengths_of_rows

    def with_ended_rows(self) -> "CallTokens":
        return replace(self, spans=self.spans + self.ended_spans, ended_spans=Counter())

    def as_full_rows(self) -> "CallTokens":
        """The same rows, each taken as one sequence with no padding."""
        return CallTokens(
            rows=self.rows,
            width=self.width,
            target_width=self.target_width,
            cached=self.cached,
            spans=Counter({Span(self.width, self.cached, self.target_width): self.rows}),
            labels=self.labels,
            slice_spans=self.slice_spans,
            sequences=self.sequences,
        )


def cross_measure(query_prefix: str, key_prefix: str) -> str:
    return f"{query_prefix}{_BY}{key_prefix}"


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
        batch = Batch(batch.rows, patches + 1)  # With the class token.
    if batch and batch.frames:
        # A clip with no real frame may have no entry.
        lengths = [*batch.lengths, *[0] * (batch.rows - len(batch.lengths))]
        return CallTokens(clip_shares=[length / batch.frames for length in lengths])
    if batch is None or not batch.width:
        return CallTokens()
    tokens = CallTokens(rows=batch.rows, width=batch.width, target_width=batch.target_width)
    tokens.lengths = batch.lengths
    if batch.lengths is not None or batch.targets is not None:
        lengths = [batch.width] * batch.rows if batch.lengths is None else batch.lengths
        targets = [batch.target_width] * len(lengths) if batch.targets is None else batch.targets
        for (length, target), rows in Counter(zip(lengths, targets, strict=True)).items():
            if length:
                tokens.spans[Span(length, 0, target)] = rows
    elif batch.rows:
        tokens.spans[Span(batch.width, 0, batch.target_width)] = batch.rows
    if slices > 1:
        tokens.slices = slices
        tokens.shows_documents = batch.lengths is not None or batch.positions is not None
        if batch.positions is None:
            whole = {Span(span.new * slices): n / slices for span, n in tokens.spans.items()}
        else:
            whole = share_of_sequences(batch.positions, tokens.positions)
        tokens.slice_spans = whole
    return tokens
