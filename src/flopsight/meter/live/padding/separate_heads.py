"""Padding in a head that the job calls itself, as in `head(backbone(ids, mask))`.

The head is given hidden states and no mask. If its calls have as many positions in all as the calls
on tokens just before them, it has their padding too. That holds for a head that is called in
chunks, and for one that follows two texts.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from math import prod
from typing import NamedTuple

from flopsight.core.measures import TARGET, TOKENS
from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.inputs import WITH_GRADIENT
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.tokens import SHIFTED_TOKENS


class HeadInput(NamedTuple):
    """The calls whose hidden states a head ran on. `measure` counts their real `positions`."""

    backbone_calls: Sequence[ModelCall]
    measure: str
    positions: int


def find_head_inputs(calls: Sequence[ModelCall]) -> dict[ModelCall, HeadInput]:
    """For those of a step's calls that are a head's. Only shapes are read."""
    found: dict[ModelCall, HeadInput] = {}
    runs = [(takes_tokens, list(run)) for takes_tokens, run in groupby(calls, key=_takes_tokens)]
    for (takes_tokens, backbone_calls), (_, later_calls) in pairwise(runs):
        if not takes_tokens:
            continue
        for head, head_calls in _calls_by_head(later_calls, backbone_calls[-1]).items():
            if head_input := _input_of(head_calls, backbone_calls):
                head.takes_hidden_states = True
                found.update(dict.fromkeys(head_calls, head_input))
    return found


def input_positions(call: ModelCall) -> int:
    """The vectors in the call's one input, beside any labels. 0 for any other call."""
    batch = call.batch
    if batch is None or batch.frames or not 0 < len(batch.shape) <= 2:
        return 0
    inputs = [
        name
        for name, size in zip(call.kind.argument_names, call.sizes, strict=True)
        if isinstance(size, tuple) and "label" not in name and "target" not in name
    ]
    return batch.rows * prod(batch.shape[:-1]) if len(inputs) == 1 else 0


def _takes_tokens(call: ModelCall) -> bool:
    return call.positions > 0 and not call.generates


def _has_input_with_gradient(call: ModelCall) -> bool:
    return any(name.endswith(WITH_GRADIENT) for name in call.kind.argument_names)


def _calls_by_head(
    calls: list[ModelCall], backbone_call: ModelCall
) -> dict[LiveModel, list[ModelCall]]:
    """The first calls, for as long as each takes vectors that a model before it may have made."""
    by_head: dict[LiveModel, list[ModelCall]] = defaultdict(list)
    earlier_models = {backbone_call.kind.model}
    for call in calls:
        head, batch = call.kind.model, call.batch
        if head is None or batch is None or not input_positions(call):
            break
        if not any(model and model.has_layer_of_width(batch.shape[-1]) for model in earlier_models):
            break
        if backbone_call.is_training and not _has_input_with_gradient(call):
            break
        by_head[head].append(call)
        earlier_models.add(head)
    return by_head


def _input_of(head_calls: list[ModelCall], backbone_calls: list[ModelCall]) -> HeadInput | None:
    """The head's calls share the positions, or each has them all, as with multi-sample dropout."""
    sizes = list(map(input_positions, head_calls))
    for positions in [sum(sizes), sizes[0]] if len(set(sizes)) == 1 else [sum(sizes)]:
        for head_input in _possible_inputs(backbone_calls):
            if head_input.positions == positions:
                return head_input
    return None


def _possible_inputs(calls: list[ModelCall]) -> Iterator[HeadInput]:
    """The last call's positions, then those of the last two, and so on."""
    whole = shifted = targets = 0
    for count, call in enumerate(reversed(calls), 1):
        assert call.batch is not None
        whole += call.positions
        shifted += call.positions - call.batch.rows
        targets += call.batch.rows * call.batch.target_width
        yield HeadInput(calls[-count:], TARGET + TOKENS, targets)
        yield HeadInput(calls[-count:], TOKENS, whole)
        yield HeadInput(calls[-count:], SHIFTED_TOKENS, shifted)
