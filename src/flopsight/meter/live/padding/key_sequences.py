"""Finding the sequence that the keys of each attention belong to, and the rule for its lengths."""

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.models import without_layer_numbers
from flopsight.meter.live.padding.call_sequences import CallSequences
from flopsight.meter.live.padding.joint_attention import find_joined_text, is_joined_into
from flopsight.meter.live.padding.length_rules import (
    LengthRule,
    find_rule,
    marks_a_context,
    masks_of_padded_texts,
)
from flopsight.meter.live.padding.masked_keys import MaskedKeys, masked_attention
from flopsight.meter.live.padding.memory import KeyOrigin, PaddingMemory
from flopsight.meter.live.padding.query_sequences import with_queries
from flopsight.meter.live.padding.sequences import BATCH, Attention, PaddedSequence
from flopsight.meter.live.padding.sources import is_named_as_mask, is_padded_as_labels
from flopsight.meter.live.tokens import CallTokens


class SequenceFinder:
    """For one observed call. `tokens` are its batch's, with any positions that the model added."""

    def __init__(self, call: ModelCall, tokens: CallTokens, memory: PaddingMemory) -> None:
        assert call.observation is not None
        self._call, self._observation, self._memory = call, call.observation, memory
        self._batch = PaddedSequence(
            prefix=BATCH, width=tokens.width, lengths=tuple(tokens.lengths_of_rows)
        )
        self._all_masked = masked_attention(call.observation)
        self._passes = list(dict.fromkeys(map(_pass_of, self._all_masked)))
        mask_count = sum(map(is_named_as_mask, call.kind.argument_names))
        self._may_have_several_texts = tokens.width > 0 and mask_count > 1 and len(self._passes) > 1
        self._masking_the_batch = [
            masked
            for masked in self._all_masked
            if masked.has_padding and self._has_lengths_of_batch(masked)
        ]

    def learn_attention(self) -> list[Attention]:
        """Find the two sides of each attention, and update the memory with them.

        Empty if the batch's own mask has described all the padding that any call has shown.
        """
        origins = {}
        for masked in self._all_masked:
            if origin := self._key_origin(masked):
                origins[masked] = origin
        memory = self._memory
        if not (memory.key_origins or memory.token_source or self._shows_more_padding(origins)):
            return []
        if _has_two_streams(self._call):
            memory.cross_attention |= {each.site for each in origins if each.has_queries_apart}
        known_origins = dict(memory.key_origins)
        sequences = CallSequences(self._call, self._batch, memory)
        keys = {
            masked: sequences.of_keys(masked, memory.set_key_origin(masked.site, origin))
            for masked, origin in origins.items()
        }
        if not known_origins or not known_origins.items() <= memory.key_origins.items():
            memory.revise()
        return with_queries(keys, self._batch, memory)

    def _shows_more_padding(self, origins: dict[MaskedKeys, KeyOrigin]) -> bool:
        """An unpadded sequence matters only if it could be taken for the batch."""
        return any(
            self._has_shape_of_batch(masked) if origin == "unpadded" else origin != "batch"
            for masked, origin in origins.items()
        )

    def _has_shape_of_batch(self, masked: MaskedKeys) -> bool:
        return (masked.rows, masked.width) == self._batch.shape

    def _has_lengths_of_batch(self, masked: MaskedKeys) -> bool:
        pairs = zip(masked.lengths, self._batch.lengths, strict=False)
        return self._has_shape_of_batch(masked) and all(
            abs(n - m) <= masked.leeway for n, m in pairs
        )

    def _key_origin(self, masked: MaskedKeys) -> KeyOrigin | None:
        """None for attention that says nothing of padding."""
        known = self._memory.key_origins.get(masked.site)
        if isinstance(known, LengthRule) and self._still_holds(known, masked):
            return known
        if known == "batch" and self._has_lengths_of_batch(masked):
            return known
        if masked.site in self._memory.context_attention:
            return None
        if not masked.can_show_padding:
            return self._search_for_inner_padding(masked)
        if not masked.has_padding:
            if known == "unexplained":
                return known
            if rule := self._rule_of_later_causal_text(masked):
                return rule
            if known != "unpadded" and self._may_be_on_batch(masked):
                return "batch"
            return self._rule_of_unmasked_target(masked) or "unpadded"
        if self._has_lengths_of_batch(masked):
            return "batch"
        return self._search_for_origin(masked, is_new=known is None)

    def _search_for_origin(self, masked: MaskedKeys, is_new: bool) -> KeyOrigin | None:
        """Of keys that have padding, and not the batch's."""
        if self._memory.may_search_for_rule(masked.site):
            self._memory.note_search(masked.site)
            if rule := self._rule_of_joined_text(masked):
                return rule
            possible = self._observation.possible_lengths
            if rule := find_rule(masked.lengths, masked.width, possible, masked.leeway):
                if masked.queries == masked.width and marks_a_context(rule, possible):
                    self._memory.context_attention.add(masked.site)
                    return None
                return self._with_lengths_read(rule)
            if rule := self._rule_of_padded_images(masked):
                return rule
        # Keys that every row hides alike are part of the task, as a forecast's future is.
        return None if is_new and len(set(masked.lengths)) == 1 else "unexplained"

    def _search_for_inner_padding(self, masked: MaskedKeys) -> LengthRule | None:
        """A mask's gaps are padding only if they are those of an image, or of a text before one."""
        has_gaps = masked.mask and any(masked.mask.gaps) and masked.is_full
        if not has_gaps or self._has_shape_of_batch(masked):
            return None
        if not self._memory.may_search_for_rule(masked.site):
            return None
        self._memory.note_search(masked.site)
        return self._rule_of_joined_text(masked) or self._rule_of_padded_images(masked)

    def _rule_of_padded_images(self, masked: MaskedKeys) -> LengthRule | None:
        """An image's patches are roughly in proportion to its area, as in DETR and Idefics2."""
        possible = self._observation.possible_lengths
        source = next((each for each in possible if each.layout == "area"), None)
        if source is None or not masked.is_full:
            return None
        sizes = dict(zip(self._call.kind.argument_names, self._call.sizes, strict=True))
        shape = sizes.get(source.name)
        whole_area = shape[-2] * shape[-1] if isinstance(shape, tuple) else 0
        if set(possible[source].lengths) <= {0, whole_area}:
            return None
        return self._with_lengths_read(LengthRule((source,), is_scaled=True))

    def _rule_of_joined_text(self, masked: MaskedKeys) -> LengthRule | None:
        found = find_joined_text(self._call, masked)
        if found is None:
            return None
        source, text = found
        self._call.source_lengths = {**self._call.source_lengths, source: text}
        return LengthRule((source,), is_joined=True)

    def _still_holds(self, rule: LengthRule, masked: MaskedKeys) -> bool:
        """Also if the mask has gaps, as when a row has the padding's id inside it."""
        if rule.is_joined:
            text = self._call.source_lengths.get(rule.sources[0])
            return text is not None and is_joined_into(text, masked)
        if rule.sources[0].layout == "area":
            images = self._observation.possible_lengths.get(rule.sources[0])
            was_read = rule.sources[0] in self._call.source_lengths
            return masked.is_full and was_read and images is not None and any(images.lengths)
        if masked.can_show_padding and not (masked.has_padding or masked.is_full):
            lengths = rule.lengths(self._call.source_lengths)
            return lengths is not None and len(lengths) == masked.rows
        return rule.gives(masked.lengths, self._call.source_lengths, masked.leeway)

    def _with_lengths_read(self, rule: LengthRule) -> LengthRule:
        possible = self._observation.possible_lengths
        found = {source: possible[source] for source in rule.sources}
        self._call.source_lengths = {**self._call.source_lengths, **found}
        return rule

    def _may_be_on_batch(self, masked: MaskedKeys) -> bool:
        """Whether attention that hides no key runs on the batch's tokens all the same.

        A causal mask needs to hide none. Otherwise a model hides padding in every layer or in none.
        """
        if not self._has_shape_of_batch(masked):
            return False
        if not self._masking_the_batch:
            return True
        return not masked.is_full and not all(each.is_full for each in self._masking_the_batch)

    def _rule_of_later_causal_text(self, masked: MaskedKeys) -> LengthRule | None:
        """A causal layer need not mask the padding of a second text, such as a rejected answer."""
        if masked.is_full or not self._may_have_several_texts:
            return None
        masks = masks_of_padded_texts(self._observation.possible_lengths, masked.rows, masked.width)
        own = [source for source in masks if tuple(masks[source].lengths) == self._batch.lengths]
        others = [source for source in masks if source not in own[:1]]
        # The texts are taken to run in the order of their arguments.
        number = masked.site.run
        if len(self._passes) == len(others) + 1:
            number = self._passes.index(_pass_of(masked))
        if not others or (number == 0 and self._has_shape_of_batch(masked)):
            return None
        return self._with_lengths_read(LengthRule((others[(number - 1) % len(others)],)))

    def _rule_of_unmasked_target(self, masked: MaskedKeys) -> LengthRule | None:
        """A causal decoder need not mask its padding. Its labels or its ids show it."""
        if masked.is_full or not any(each.is_full for each in self._masking_the_batch):
            return None
        possible = self._observation.possible_lengths
        of_ids = {source: rows for source, rows in possible.items() if rows.is_content}
        batch_lengths = list(self._batch.lengths)
        own = next((each for each in of_ids if of_ids[each].lengths == batch_lengths), None)
        for source, rows in of_ids.items():
            is_padded_alike = own and source != own and source._replace(name=own.name) == own
            has_padding = len(rows.lengths) == masked.rows and min(rows.lengths) < rows.width
            if not (has_padding and (is_padded_alike or is_padded_as_labels(source))):
                continue
            if (cut := rows.width - masked.width) in (0, 1):
                return self._with_lengths_read(LengthRule((source,), cut=cut))
            if source.layout == "features" and cut > 0:
                # A decoder of speech makes several frames at each position.
                return self._with_lengths_read(LengthRule((source,), is_scaled=True))
        return None


def _pass_of(masked: MaskedKeys) -> tuple[str, int]:
    """The stack of layers that an attention is in, and which run of that stack this is."""
    return without_layer_numbers(masked.path), masked.site.run


def _has_two_streams(call: ModelCall) -> bool:
    """Whether the call has a 3-D input and a second one.

    Otherwise, separate inputs for queries and keys may be only two norms of one tensor.
    """
    sizes = zip(call.kind.argument_names, call.sizes, strict=True)
    axes = [
        len(size) for name, size in sizes if isinstance(size, tuple) and not is_named_as_mask(name)
    ]
    return max(axes, default=0) > 2 and sum(count > 1 for count in axes) > 1
