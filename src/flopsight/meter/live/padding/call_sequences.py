"""Making the `PaddedSequence` of an attention's keys, once their origin is known."""

from math import ceil

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.padding.length_rules import LengthRule
from flopsight.meter.live.padding.masked_keys import MaskedKeys
from flopsight.meter.live.padding.memory import KeyOrigin, PaddingMemory
from flopsight.meter.live.padding.sequences import PaddedSequence
from flopsight.meter.live.padding.sources import is_padded_as_labels


class CallSequences:
    """The sequences of one observed call. `batch` is that of its own tokens."""

    def __init__(self, call: ModelCall, batch: PaddedSequence, memory: PaddingMemory) -> None:
        self._call, self._batch, self._memory = call, batch, memory
        self._other_sequences: dict[object, PaddedSequence] = {}

    def of_keys(self, masked: MaskedKeys, origin: KeyOrigin) -> PaddedSequence:
        if origin == "batch":
            return self._batch
        sequence = PaddedSequence(prefix=None, width=masked.width, lengths=masked.lengths)
        if isinstance(origin, LengthRule) and origin.is_joined:
            rows = self._call.source_lengths[origin.sources[0]]
            prefix = self._memory.prefix(origin)
            text = PaddedSequence(prefix=prefix, width=rows.width, lengths=tuple(rows.lengths))
            sequence = PaddedSequence(
                prefix=prefix,
                width=masked.width,
                lengths=masked.visible_key_counts,
                text=self._interned(text),
            )
        elif isinstance(origin, LengthRule):
            sequence = PaddedSequence(
                prefix=self._memory.prefix(origin),
                width=masked.width,
                lengths=self._lengths_by_rule(masked, origin),
                is_scaled=origin.is_scaled,
                source_width=self._call.source_lengths[origin.sources[0]].width,
            )
        return self._interned(sequence)

    def _lengths_by_rule(self, masked: MaskedKeys, rule: LengthRule) -> tuple[int, ...]:
        """Scaled lengths are those that the mask shows, if it shows any."""
        source = rule.sources[0]
        lengths = rule.lengths(self._call.source_lengths) or masked.lengths
        if not rule.is_scaled:
            return tuple(lengths)
        if source.layout == "area":
            return masked.visible_key_counts
        if masked.has_padding or not is_padded_as_labels(source):
            return masked.lengths
        width = self._call.source_lengths[source].width
        return tuple(ceil(length * masked.width / width) for length in lengths)

    def _interned(self, sequence: PaddedSequence) -> PaddedSequence:
        """Layers that run over the same rows get the same object."""
        identity = sequence.prefix, sequence.width, sequence.lengths
        return self._other_sequences.setdefault(identity, sequence)
