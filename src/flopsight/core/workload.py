"""A workload: the phase, the sequences and the training options that a model is counted for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from flopsight.core.literals import Phase, Recompute
from flopsight.core.measures import PADDED, SEQUENCES, TOKENS, Counts, Span, sum_measures

PHASES: tuple[Phase, ...] = ("train", "prefill", "decode")
RECOMPUTE_MODES: tuple[Recompute, ...] = ("none", "selective", "full")
ALL_LINEAR = "all-linear"


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Everything but the model that decides the arithmetic.

    `spans` are the real sequences and `rows` the padded or packed rows that hold them, each with
    how often it occurs. Both are empty where lengths are not known yet. `dtypes` maps a group of
    components to a precision other than the job's.
    """

    phase: Phase = "train"
    spans: Mapping[Span, int] = field(default_factory=dict)
    rows: Mapping[Span, int] = field(default_factory=dict)
    recompute: Recompute = "none"
    lora_rank: int = 0
    lora_targets: tuple[str, ...] = (ALL_LINEAR,)
    frozen_layers: int = 0
    mtp: bool = False
    all_logits: bool = False
    dtypes: Mapping[str, str] = field(default_factory=dict)

    def counts(self, measures: Iterable[str]) -> Counts:
        """The measures of one batch, or of one token where lengths are unknown."""
        if not self.spans:
            return {TOKENS: 1, PADDED + TOKENS: 1}
        wanted = {TOKENS, SEQUENCES, PADDED + TOKENS, *measures}
        return sum_measures(wanted, self.spans, self.rows or self.spans)

    @property
    def longest(self) -> int | None:
        return max((span.new + span.past for span in self.spans), default=None)
