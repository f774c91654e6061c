"""Which sequence each weight's matmul ran on. As a rule, the number of its rows tells.

Two sequences may be equally large, by chance or because both are padded to one length. The matmul
then has the sequence that it had in an earlier call, or else that of the attention nearest to it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flopsight.meter.live.calls import ForwardMatmul
from flopsight.meter.live.cost.attention import makes_keys_or_values
from flopsight.meter.live.models import LiveModel, is_within
from flopsight.meter.live.padding.joint_attention import is_named_as_text
from flopsight.meter.live.padding.memory import PaddingMemory, Site
from flopsight.meter.live.padding.sequences import Attention, PaddedSequence

# In place of a prefix.
_NO_SEQUENCE = "no sequence"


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
    by_size = _AttentionBySize(attention, matmuls)
    known = dict(memory.weight_sequences)
    sites_seen_before = list(memory.weight_fits)
    found = {}
    for weight in _weights(matmuls, model):
        sequence = by_size.sequence_of(weight, known) or _resampled_sequence(weight, attention)
        # A weight that usually runs on something else has a sequence's size by chance.
        memory.weight_fits[weight.site] += 1 if sequence else -1
        if sequence and memory.weight_fits[weight.site] > 0:
            found[weight.forward] = sequence
            memory.weight_sequences[weight.site] = sequence.prefix
        elif memory.weight_fits[weight.site] <= 0:
            memory.weight_sequences.pop(weight.site, None)
    now = memory.weight_sequences
    if any(
        known.get(site, _NO_SEQUENCE) != now.get(site, _NO_SEQUENCE) for site in sites_seen_before
    ):
        memory.revise()
    return found


def _weights(matmuls: Sequence[ForwardMatmul], model: LiveModel) -> list[_Weight]:
    runs: Counter[tuple[str, tuple[int, int] | None]] = Counter()
    found = []
    for place, forward in enumerate(matmuls):
        matmul = forward.matmul
        has_weight = matmul.kind != "matmul" or matmul.weight_shape in model.weight_paths
        if has_weight and not forward.keys:
            layer = forward.path, matmul.weight_shape
            found.append((forward, place, Site(*layer, run=runs[layer])))
            runs[layer] += 1
    return [
        _Weight(forward, place, site, runs[site.path, site.weight_shape])
        for forward, place, site in found
    ]


class _AttentionBySize:
    """A call's sequences by their positions, and the attention on them inside each submodule."""

    def __init__(self, attention: Sequence[Attention], matmuls: Sequence[ForwardMatmul]) -> None:
        self._matmuls = matmuls
        self._sequences: dict[int, set[PaddedSequence]] = defaultdict(set)
        self._inside: dict[tuple[int, str], list[Attention]] = defaultdict(list)
        # The positions of each image that is joined with a text.
        self._image_sizes: set[int] = set()
        for each in attention:
            for side in each.sequences:
                self._sequences[side.positions].add(side)
            if each.keys.text:
                self._image_sizes.add(each.masked.rows * each.keys.image_positions)
            for positions in {side.positions for side in each.sequences}:
                for path in _enclosing_paths(each.masked.path):
                    self._inside[positions, path].append(each)

    def sequence_of(self, weight: _Weight, known: dict[Site, str | None]) -> PaddedSequence | None:
        """`known` has the prefix of the sequence that each weight ran on before."""
        candidates = self._sequences[weight.rows]
        if weight.rows in self._image_sizes:
            is_on_text = weight.site in known or is_named_as_text(weight.site.path)
            if not is_on_text:
                return None
        if len(candidates) > 1 and weight.site in known:
            as_before = [each for each in candidates if each.prefix == known[weight.site]]
            if len(as_before) == 1:
                return as_before[0]
        if len(candidates) <= 1:
            return next(iter(candidates), None)
        nearest = self._nearest(weight)
        if nearest.keys in candidates and self._makes_keys_or_values(weight, nearest):
            return nearest.keys
        return next(side for side in nearest.sequences if side in candidates)

    def _makes_keys_or_values(self, weight: _Weight, attention: Attention) -> bool:
        """If no name tells, the three matmuls before attention make queries, keys and values."""
        place, path = attention.masked.place, attention.masked.path
        before = [
            each for each in self._matmuls[max(0, place - 3) : place] if is_within(each.path, path)
        ]
        if len(before) < 3 or any(map(makes_keys_or_values, before)):
            return makes_keys_or_values(weight.forward)
        return weight.forward in before[1:]

    def _nearest(self, weight: _Weight) -> Attention:
        """First in the tree of modules, and then in time."""
        inside = (self._inside[weight.rows, path] for path in _enclosing_paths(weight.site.path))
        related = next(filter(None, inside))
        nearest = min(related, key=lambda each: abs(each.masked.place - weight.place))
        # An encoder that runs once for each text runs its attention as often as its weights.
        runs = [each for each in related if each.masked.path == nearest.masked.path]
        return runs[weight.site.run] if len(runs) == weight.runs else nearest


def _enclosing_paths(path: str) -> Iterator[str]:
    """From the submodule itself out to the whole model."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def _resampled_sequence(weight: _Weight, attention: Sequence[Attention]) -> PaddedSequence | None:
    """Convolutions shorten a sound before its first attention, and run on its padding too.

    So do layers after the last attention that have the input's length again, as a post-net has.
    """
    following = next((each for each in attention if each.masked.place > weight.place), None)
    if following:
        sequence = following.keys
        return sequence if sequence.is_scaled and weight.rows > sequence.positions else None
    sequence = attention[-1].queries
    has_input_length = weight.rows == len(sequence.lengths) * sequence.source_width
    return sequence if sequence.is_scaled and has_input_length else None
