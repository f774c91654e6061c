"""Which sequence each weight's matmul ran on. As a rule, the number of its rows tells.

Two sequences may be equally large, by chance or because both are padded to one length. The matmul
then has the sequence that it had in an earlier call, or else that of the attention nearest to it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from flopsight.meter.live.attention import makes_keys_or_values
from flopsight.meter.live.calls import ForwardMatmul
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.padding.memory import PaddingMemory, Site
from flopsight.meter.live.padding.sequences import Attention, PaddedSequence


class _Weight(NamedTuple):
    """A matmul at its `place` in the forward pass. Its submodule runs it `runs` times in all."""

    forward: ForwardMatmul
    place: int
    site: Site
    runs: int

    @property
    def rows(self) -> int:
        matmul = self.forward.matmul
        return matmul.batch * matmul.rows - matmul.extra_rows


def sequences_of_weights(
    matmuls: Sequence[ForwardMatmul],
    attention: Sequence[Attention],
    model: LiveModel,
    memory: PaddingMemory,
) -> dict[ForwardMatmul, PaddedSequence]:
    """Matmuls that ran on no sequence, such as those of a pooled head, are left out."""
    by_positions: dict[int, list[Attention]] = defaultdict(list)
    for each in attention:
        for positions in {each.queries.positions, each.keys.positions}:
            by_positions[positions].append(each)
    known = dict(memory.weight_sequences)
    found = {}
    for weight in _weights(matmuls, model):
        if weight.site in memory.weights_on_no_sequence:
            continue
        sequence = _sequence_of(weight, by_positions[weight.rows], memory)
        sequence = sequence or _subsampled_after(weight, attention)
        if sequence is None:
            memory.weights_on_no_sequence.add(weight.site)
            memory.weight_sequences.pop(weight.site, None)
        else:
            found[weight.forward] = sequence
            memory.weight_sequences[weight.site] = sequence.prefix
    if not known.items() <= memory.weight_sequences.items():
        memory.revise()
    return found


def _weights(matmuls: Sequence[ForwardMatmul], model: LiveModel) -> list[_Weight]:
    runs: Counter[tuple[str, object]] = Counter()
    found = []
    for place, forward in enumerate(matmuls):
        matmul = forward.matmul
        has_weight = matmul.kind != "matmul" or matmul.weight_shape in model.weight_paths
        if has_weight and not forward.keys:
            layer = forward.path, matmul.weight_shape
            found.append((forward, place, (*layer, runs[layer])))
            runs[layer] += 1
    return [_Weight(forward, place, site, runs[site[:2]]) for forward, place, site in found]


def _sequence_of(
    weight: _Weight, fitting: list[Attention], memory: PaddingMemory
) -> PaddedSequence | None:
    """`fitting` is the attention that has a side with as many positions as the matmul has rows."""
    sides = (side for each in fitting for side in (each.queries, each.keys))
    candidates = {side for side in sides if side.positions == weight.rows}
    if len(candidates) > 1 and weight.site in memory.weight_sequences:
        as_before = {
            each for each in candidates if each.prefix == memory.weight_sequences[weight.site]
        }
        candidates = as_before or candidates
    if len(candidates) <= 1:
        return next(iter(candidates), None)
    nearest = _nearest(weight, [each for each in fitting if {each.queries, each.keys} & candidates])
    if nearest.keys in candidates and makes_keys_or_values(weight.forward):
        return nearest.keys
    return nearest.queries if nearest.queries in candidates else nearest.keys


def _nearest(weight: _Weight, attention: list[Attention]) -> Attention:
    """First in the tree of modules, and then in time."""
    depths = [_shared_depth(weight.forward.path, each.masked.path) for each in attention]
    deepest = max(depths)
    related = [each for each, depth in zip(attention, depths, strict=True) if depth == deepest]
    nearest = min(related, key=lambda each: abs(each.masked.place - weight.place))
    # An encoder that runs once for each text runs its attention as often as its weights.
    runs = [each for each in related if each.masked.path == nearest.masked.path]
    return runs[weight.site[2]] if len(runs) == weight.runs else nearest


def _shared_depth(first_path: str, second_path: str) -> int:
    """That of the innermost module that holds both."""
    depth = 0
    for first, second in zip(first_path.split("."), second_path.split("."), strict=False):
        if first != second:
            break
        depth += 1
    return depth


def _subsampled_after(weight: _Weight, attention: Sequence[Attention]) -> PaddedSequence | None:
    """Convolutions shorten a sound before its first attention, and run on its padding too."""
    following = next((each for each in attention if each.masked.place > weight.place), None)
    if following and following.keys.is_scaled and weight.rows > following.keys.positions:
        return following.keys
    return None
