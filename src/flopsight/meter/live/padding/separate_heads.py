"""Padding in a head that the job calls itself, as in `head(backbone(ids, mask))`.

The head is given hidden states and no mask. If its calls have as many positions in all as the calls
on tokens just before them, it has their padding too. That holds for a head that is called in
chunks, and for one that follows two texts.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, takewhile
from math import prod
from typing import NamedTuple

from flopsight.core.measures import TARGET, TOKENS
from flopsight.meter.live.calls import ForwardMatmul, ModelCall
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.tokens import SHIFTED_TOKENS, CallTokens

# Words in the names of the arguments that a head may take beside the hidden states.
_ANNOTATIONS = ("label", "target", "mask")


class HeadInput(NamedTuple):
    """The calls whose hidden states a head ran on. `measure` counts their real `positions`.

    It is None if they are those of a second input, whose padding only attention shows.
    """

    backbone_calls: Sequence[ModelCall]
    measure: str | None
    positions: int

    def real_share(self, tokens: Sequence[CallTokens]) -> float:
        """Given the `tokens` of each of the backbone's calls."""
        kind = self.backbone_calls[-1].kind
        assert kind.model is not None
        decoder = kind.model.padding[kind.argument_names].decoder_prefix
        lengths = tokens[0].sequences.get(decoder) if decoder and len(tokens) == 1 else None
        if lengths and max(lengths) * len(lengths) <= self.positions:
            return sum(lengths) / self.positions
        if self.measure is None:
            return 1.0
        return sum(each.count(self.measure) for each in tokens) / self.positions


def find_head_inputs(calls: Sequence[ModelCall]) -> dict[ModelCall, HeadInput]:
    """For those of a step's calls that are a head's. Only shapes are read."""
    found: dict[ModelCall, HeadInput] = {}
    step_code, last = calls[0], calls[-1]
    if step_code.follows_frozen_call and _takes_tokens(last):
        found[step_code] = HeadInput([last], TOKENS, last.positions)
    if len(calls) <= 2:
        return found
    runs = [(takes_tokens, list(run)) for takes_tokens, run in groupby(calls, key=_takes_tokens)]
    for (takes_tokens, backbone_calls), (_, later_calls) in pairwise(runs):
        if takes_tokens:
            for head, head_calls in _calls_by_head(later_calls, backbone_calls).items():
                inputs = _inputs_of(head_calls, backbone_calls)
                head.takes_other_vectors |= not inputs
                if not head.takes_other_vectors:
                    head.takes_hidden_states = True
                    found.update(inputs)
    return found


def input_positions(call: ModelCall) -> int:
    """The vectors in the call's one input, beside any labels or mask. 0 for any other call."""
    batch = call.batch
    if batch is None or batch.frames or not 0 < len(batch.shape) <= 2:
        return 0
    inputs = [
        name
        for name, size in zip(call.kind.argument_names, call.sizes, strict=True)
        if isinstance(size, tuple) and not any(word in name for word in _ANNOTATIONS)
    ]
    return batch.rows * prod(batch.shape[:-1]) if len(inputs) == 1 else 0


def matmuls_on_each_position(call: ModelCall, positions: int) -> list[ForwardMatmul]:
    """An observed head's first matmuls, for as long as each has a row for each of its `positions`.

    A head that attends, or that pools first, may have as many rows of its own by chance. It has no
    such matmuls, and its model remembers that.
    """
    matmuls = call.observation.forward if call.observation else []
    if not (positions and matmuls) or any(forward.keys for forward in matmuls):
        return []

    def has_those_rows(forward: ForwardMatmul) -> bool:
        return forward.matmul.batch * forward.matmul.rows - forward.matmul.extra_rows == positions

    model, first = call.kind.model, matmuls[0]
    if model and call.batch:
        if not has_those_rows(first) or first.matmul.inner != call.batch.shape[-1]:
            model.paths_without_tokens.add(first.path)
        if first.path in model.paths_without_tokens:
            return []
    return list(takewhile(has_those_rows, matmuls))


def _takes_tokens(call: ModelCall) -> bool:
    return call.positions > 0 and not call.generates


def _calls_by_head(
    calls: list[ModelCall], backbone_calls: list[ModelCall]
) -> dict[LiveModel, list[ModelCall]]:
    """The first calls, for as long as each takes vectors that a model before it may have made."""
    by_head: dict[LiveModel, list[ModelCall]] = defaultdict(list)
    earlier_calls = {call.kind.model: call for call in backbone_calls}
    for call in calls:
        head = call.kind.model
        if head is None or not input_positions(call):
            break
        if not any(_may_feed(earlier, call) for earlier in earlier_calls.values()):
            break
        by_head[head].append(call)
        earlier_calls.setdefault(head, call)
    return by_head


def _may_feed(earlier: ModelCall, call: ModelCall) -> bool:
    """By the width of the call's input, and by its gradient if the earlier call trains."""
    model = earlier.kind.model
    if not (model and call.batch and model.has_layer_of_width(call.batch.shape[-1])):
        return False
    return call.has_input_with_gradient or not earlier.is_training


def _inputs_of(
    head_calls: list[ModelCall], backbone_calls: list[ModelCall]
) -> dict[ModelCall, HeadInput]:
    """The head's calls share the positions, or else the largest have them all.

    A head may be called for several samples of dropout, or on the pooled vector as well.
    """
    sizes = {call: input_positions(call) for call in head_calls}
    most = max(sizes.values())
    largest = [call for call in head_calls if sizes[call] == most]
    for calls, positions in ((head_calls, sum(sizes.values())), (largest, most)):
        for head_input in _possible_inputs(backbone_calls):
            if head_input.positions == positions:
                return dict.fromkeys(calls, head_input)
    return {}


def _possible_inputs(calls: list[ModelCall]) -> Iterator[HeadInput]:
    """The last call's positions, then those of the last two, and so on.

    Last come those of any other 2-D argument, such as a decoder's ids.
    """
    whole = shifted = targets = 0
    for count, call in enumerate(reversed(calls), 1):
        assert call.batch is not None
        whole += call.positions
        shifted += call.positions - call.batch.rows
        targets += call.batch.rows * call.batch.target_width
        yield HeadInput(calls[-count:], TARGET + TOKENS, targets)
        yield HeadInput(calls[-count:], TOKENS, whole)
        yield HeadInput(calls[-count:], SHIFTED_TOKENS, shifted)
    for size in calls[-1].sizes:
        if isinstance(size, tuple) and len(size) == 2:
            yield HeadInput(calls[-1:], None, prod(size))
