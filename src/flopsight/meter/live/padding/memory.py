"""What the observed calls of one model, with the same arguments, have shown of their padding."""

from collections import Counter
from typing import Literal

from flopsight.meter.batches import Batch
from flopsight.meter.live.padding.length_rules import LengthRule
from flopsight.meter.live.padding.sources import LengthSource, SourceLengths
from flopsight.meter.live.tokens import SEQUENCE

# A submodule's path, what tells its matmuls apart, and which run of that matmul in a call it is.
Site = tuple[str, object, int]
# The keys of an attention are the batch's tokens, another sequence that has shown no padding, or
# one whose lengths no argument gives. Otherwise they have a rule.
KeyOrigin = LengthRule | Literal["batch", "unpadded", "unexplained"]

_MOST_RULES_OF_A_SITE = 3
_MOST_RULES = 16
_MOST_REVISIONS = 16


class PaddingMemory:
    """`revision` grows when calls are priced in a new way, which outdates their cost formulas.

    `token_source` gives the lengths of the batch's own tokens, if no known mask does.
    """

    def __init__(self) -> None:
        self.revision = 0
        self.sources: list[LengthSource] = []
        self.token_source: LengthSource | None = None
        self.key_origins: dict[Site, KeyOrigin] = {}
        # The attention that has had more queries than keys, or fewer.
        self.cross_attention: set[Site] = set()
        # The measures' prefix for the sequence that each weight runs on.
        self.weight_sequences: dict[Site, str | None] = {}
        self.weights_on_no_sequence: set[Site] = set()
        self._prefixes: dict[LengthRule, str] = {}
        self._latest_lengths: dict[LengthRule, list[int]] = {}
        self._rules_tried: Counter[Site] = Counter()

    def revise(self) -> None:
        """A model that keeps changing is left to the cost formulas, which then give a range."""
        self.revision = min(self.revision + 1, _MOST_REVISIONS)

    def set_token_source(self, source: LengthSource) -> None:
        self.token_source = source
        self._add_sources((source,))

    def set_key_origin(self, site: Site, origin: KeyOrigin) -> KeyOrigin:
        """Returns the origin that holds: a site whose rules keep failing is left unexplained."""
        if origin == self.key_origins.get(site):
            return origin
        if isinstance(origin, LengthRule):
            self._rules_tried[site] += 1
            has_room = origin in self._prefixes or len(self._prefixes) < _MOST_RULES
            if has_room and self._rules_tried[site] <= _MOST_RULES_OF_A_SITE:
                self._prefixes.setdefault(origin, f"{SEQUENCE}{len(self._prefixes)}.")
                self._add_sources(origin.sources)
            else:
                origin = "unexplained"
        self.key_origins[site] = origin
        return origin

    def _add_sources(self, sources: tuple[LengthSource, ...]) -> None:
        self.sources = list(dict.fromkeys((*self.sources, *sources)))

    def prefix(self, rule: LengthRule) -> str:
        """That of the measures of the sequence which has this rule."""
        return self._prefixes[rule]

    def sequence_lengths(self, of_sources: SourceLengths) -> dict[str, list[int]]:
        """A call's, by their measures' prefix. One from before a rule was found gets the latest."""
        for rule in self._prefixes:
            if (lengths := rule.lengths(of_sources)) is not None:
                self._latest_lengths[rule] = lengths
        return {self._prefixes[rule]: lengths for rule, lengths in self._latest_lengths.items()}

    def with_token_lengths(self, batch: Batch | None, of_sources: SourceLengths) -> Batch | None:
        """The batch with the lengths of `token_source`, and its rows first."""
        rows = of_sources.get(self.token_source) if self.token_source else None
        if batch is None or not batch.width or rows is None:
            return batch
        count, positions = len(rows.lengths), batch.rows * batch.width
        if count not in (batch.rows, batch.width) or rows.width not in (0, positions // count):
            return batch
        return Batch(count, positions // count, lengths=rows.lengths)
