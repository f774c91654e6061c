"""What the observed calls of one model, with the same arguments, have shown of their padding."""

from collections import Counter
from typing import Literal, NamedTuple

from flopsight.meter.batches import Batch
from flopsight.meter.live.padding.length_rules import LengthRule
from flopsight.meter.live.padding.sources import LengthSource, SourceLengths
from flopsight.meter.live.tokens import SEQUENCE
from flopsight.pytorch.patching import unrecorded

# The keys of an attention are the batch's tokens, another sequence that has shown no padding, or
# one whose lengths no argument gives. Otherwise they have a rule.
KeyOrigin = LengthRule | Literal["batch", "unpadded", "unexplained"]

_MOST_SEARCHES_OF_A_SITE = 4
_MOST_RULES = 16
_MOST_REVISIONS = 16


class Site(NamedTuple):
    """A matmul in the submodule at `path`, and which `run` of it in one call this is.

    `weight_shape` is None for attention.
    """

    path: str
    weight_shape: tuple[int, int] | None
    run: int


class PaddingMemory:
    """`revision` grows when calls are priced in a new way, which outdates their cost formulas.

    `token_source` gives the lengths of the batch's own tokens, if no known mask does.
    """

    def __init__(self) -> None:
        self.revision = 0
        self.sources: list[LengthSource] = []
        self.token_source: LengthSource | None = None
        # The prefix of a decoder's sequence, on which the model's output is.
        self.decoder_prefix: str | None = None
        self.key_origins: dict[Site, KeyOrigin] = {}
        # The attention that has had more queries than keys or fewer, or has made them apart.
        self.cross_attention: set[Site] = set()
        # The attention whose queries have not been those of the attention before it.
        self.self_attention: set[Site] = set()
        # The self-attention that hides keys which are no padding.
        self.context_attention: set[Site] = set()
        # The measures' prefix for the sequence that each weight runs on.
        self.weight_sequences: dict[Site, str | None] = {}
        # By how many calls each weight has had a sequence's size more often than not.
        self.weight_fits: Counter[Site] = Counter()
        self._prefixes: dict[LengthRule, str] = {}
        self._latest_lengths: dict[LengthRule, list[int]] = {}
        self._searches: Counter[Site] = Counter()

    def revise(self) -> None:
        """A model that keeps changing is left to the cost formulas, which then give a range."""
        self.revision = min(self.revision + 1, _MOST_REVISIONS)

    def set_token_source(self, source: LengthSource) -> None:
        self.token_source = source
        self._add_sources((source,))

    def may_search_for_rule(self, site: Site) -> bool:
        """A search waits for the device, so a site whose rules keep failing is left unexplained."""
        return self._searches[site] < _MOST_SEARCHES_OF_A_SITE

    def note_search(self, site: Site) -> None:
        self._searches[site] += 1

    def set_key_origin(self, site: Site, origin: KeyOrigin) -> KeyOrigin:
        """Returns the origin that holds. There is room for only so many rules."""
        if isinstance(origin, LengthRule) and _own_rows(origin) not in self._prefixes:
            if len(self._prefixes) < _MOST_RULES:
                self._prefixes[_own_rows(origin)] = f"{SEQUENCE}{len(self._prefixes)}."
                self._add_sources(origin.sources)
            else:
                origin = "unexplained"
        self.key_origins[site] = origin
        return origin

    def _add_sources(self, sources: tuple[LengthSource, ...]) -> None:
        self.sources = list(dict.fromkeys((*self.sources, *sources)))

    def prefix(self, rule: LengthRule) -> str:
        """The prefix of the measure names for the sequence that has this rule."""
        return self._prefixes[_own_rows(rule)]

    def sequence_lengths(self, of_sources: SourceLengths) -> dict[str, list[int]]:
        """Each sequence's lengths in one call, by its prefix.

        A call that ran before a rule was found gets those of the last call that has any.
        """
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
        # Lengths may be those from before the rows were truncated.
        width = positions // count
        if isinstance(rows.lengths, list):
            return Batch(count, width, lengths=[min(length, width) for length in rows.lengths])
        with unrecorded():
            return Batch(count, width, lengths=rows.lengths.clamp(max=width))


def _own_rows(rule: LengthRule) -> LengthRule:
    """A text has the same measures whether or not it is joined with an image."""
    return rule._replace(is_joined=False)
