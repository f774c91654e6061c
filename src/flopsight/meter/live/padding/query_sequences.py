"""Finding the sequence that each attention's queries belong to.

It is that of the keys, unless the attention is cross-attention. Unequal lengths show that, and a
name may. Otherwise its projections' inputs do, or the order of the layers.
"""

from collections.abc import Sequence

from flopsight.meter.live.cost.attention import is_named_as_cross_attention
from flopsight.meter.live.padding.masked_keys import MaskedKeys
from flopsight.meter.live.padding.memory import PaddingMemory
from flopsight.meter.live.padding.sequences import Attention, PaddedSequence


def with_queries(
    keys: dict[MaskedKeys, PaddedSequence], batch: PaddedSequence, memory: PaddingMemory
) -> list[Attention]:
    """`keys` are in the order in which their attention ran."""
    in_order = [Attention(masked, sequence, sequence) for masked, sequence in keys.items()]
    is_cross: list[bool] = []
    for place in range(len(in_order)):
        follows_self_attention = place > 0 and not is_cross[-1]
        is_cross.append(_is_cross(in_order, place, follows_self_attention, memory))

    # Cross-attention takes its queries from the latest self-attention, or else from the next.
    own = [each.keys for each, crosses in zip(in_order, is_cross, strict=True) if not crosses]
    nearest_first = list(dict.fromkeys([*own, batch]))
    for place, each in enumerate(in_order):
        if is_cross[place]:
            in_order[place] = each._replace(queries=_queries(each, nearest_first))
        else:
            nearest_first = list(dict.fromkeys([each.keys, *nearest_first]))
    return in_order


def _queries(attention: Attention, candidates: list[PaddedSequence]) -> PaddedSequence:
    rows, width = attention.masked.rows, attention.masked.queries
    for sequence in candidates:
        if sequence.shape == (rows, width) and sequence != attention.keys:
            return sequence
    return PaddedSequence(prefix=None, width=width, lengths=(width,) * rows)


def _is_cross(
    in_order: Sequence[Attention], place: int, follows_self_attention: bool, memory: PaddingMemory
) -> bool:
    """Whether it is cross-attention. The memory keeps what unequal lengths have shown."""
    masked = in_order[place].masked
    if in_order[place].keys.text:
        return False  # Its text and its image have projections of their own, as two sides would.
    if masked.queries != masked.width:
        memory.cross_attention.add(masked.site)
    if masked.site in memory.cross_attention or is_named_as_cross_attention(masked.path):
        return masked.is_full
    if not (masked.is_full and follows_self_attention):
        return False
    if in_order[place - 1].keys.shape != (masked.rows, masked.queries):
        memory.self_attention.add(masked.site)
    is_unknown = masked.site not in memory.self_attention
    return is_unknown and _takes_turns_like_a_decoder(in_order, place)


def _takes_turns_like_a_decoder(in_order: Sequence[Attention], place: int) -> bool:
    """Whether padded keys come in turn with a causal or an unpadded sequence, as a DiT's text does.

    A second encoder also follows another sequence, but then its own layers follow one another.
    """
    previous, (masked, _, keys) = in_order[place - 1], in_order[place]
    has_no_padding = not (previous.masked.has_padding or previous.keys.prefix)
    is_on_padded_keys = masked.has_padding or keys.prefix is not None
    follows_queries = not previous.masked.is_full or (has_no_padding and is_on_padded_keys)
    if previous.keys == keys or not follows_queries:
        return False
    if following := in_order[place + 1 : place + 2]:
        return following[0].keys != keys
    block = masked.path.rpartition(".")[0]
    is_in_same_block = block != "" and block == previous.masked.path.rpartition(".")[0]
    return is_in_same_block or (place > 1 and in_order[place - 2].keys == keys)
