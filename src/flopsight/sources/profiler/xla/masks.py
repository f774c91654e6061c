"""The masks of attention that a compiled program writes out as dots and a softmax.

The compiler moves a mask far from its scores. So a mask is taken to be theirs if it has their
queries and keys, and only a constant or a plain causal one is read exactly.
"""

from collections import Counter
from collections.abc import Sequence
from math import prod

from flopsight.counting.xla_formulas import (
    EVERY_PAIR,
    UNSEEN_MASK,
    Shape,
    Share,
    causal_share,
    sorted_sizes,
)
from flopsight.sources.profiler.xla.hlo import (
    INDEX_TYPES,
    PRED,
    REARRANGEMENTS,
    HloProgram,
    Instruction,
)

_MOVES = ("broadcast", *REARRANGEMENTS)
_LOGIC = ("compare", "and", "or", "not", "constant")


def attention_shares(program: HloProgram) -> dict[int, Share]:
    """The share of the pairs that is allowed, by the size of each softmax's array."""
    instructions = list(program.by_name.values())
    truths = [each for each in instructions if each.result.element_type == PRED]
    sources = [each for each in truths if each.opcode in _LOGIC]
    given = [each for each in program.entry if each.opcode == "parameter"]
    sources += [each for each in given if each.result.element_type == PRED]
    shares, with_no_mask = {}, set()
    for outer in instructions:
        for each in program.inside(outer):
            shape = each.result.shape
            if each.opcode == "exponential" and len(shape) > 2:
                if prod(shape) not in shares:
                    shares[prod(shape)] = _share(shape, sources)
                if _has_bare_scores(program, outer, prod(shape)):
                    with_no_mask.add(prod(shape))
    # Where layers with a mask and with none have one shape, their dots cannot be told apart.
    return {
        key: share._replace(most=1) if key in with_no_mask else share
        for key, share in shares.items()
    }


def _has_bare_scores(program: HloProgram, softmax: Instruction, elements: int) -> bool:
    """Whether the arrays of the scores' size lead back to a dot, with nothing selected or added."""
    waiting, seen, meets_dot = [softmax], set(), False
    while waiting:
        outer = waiting.pop()
        if outer.name in seen:
            continue
        seen.add(outer.name)
        opcodes = {
            each.opcode for each in program.inside(outer) if prod(each.result.shape) == elements
        }
        if opcodes & {"select", "add"}:
            return False
        if opcodes & {"dot", "convolution", "custom-call"}:
            meets_dot = True
        else:
            waiting += [each for each in outer.operands if prod(each.result.shape) == elements]
    return meets_dot


def _share(scores_shape: Shape, sources: Sequence[Instruction]) -> Share:
    key = sorted_sizes(scores_shape)
    # Self-attention has its length twice, in whichever axes.
    length = max((size for size, count in Counter(key).items() if count > 1), default=0)
    queries, keys = (length, length) if length == max(key, default=0) else scores_shape[-2:]
    found = set()
    for each in sources:
        shape = sorted_sizes(each.result.shape)
        if keys in shape and not Counter(shape) - Counter(key) and not _is_dropout(each):
            has_pairs = not Counter((queries, keys)) - Counter(shape)
            if has_pairs:
                found.add(_share_of_mask(each, queries, keys))
    if len(found) > 1:
        return UNSEEN_MASK
    return found.pop() if found else EVERY_PAIR


def _is_dropout(truth: Instruction) -> bool:
    """Random numbers and scores are compared as floats or as unsigned integers."""
    compared = [each.result.element_type for each in truth.operands[:1]]
    return truth.opcode == "compare" and not set(compared) <= set(INDEX_TYPES)


def _share_of_mask(mask: Instruction, queries: int, keys: int) -> Share:
    if truths := mask.message.literal.truths:
        share = sum(truths) / len(truths)
        return Share(share, share)
    is_triangle = mask.message.direction in (b"GE", b"LE", b"GT", b"LT")
    if is_triangle and all(map(_is_index_grid, mask.operands)):
        return causal_share(queries, keys)
    return UNSEEN_MASK


def _is_index_grid(instruction: Instruction) -> bool:
    while instruction.opcode in _MOVES and instruction.operands:
        instruction = instruction.operands[0]
    return instruction.opcode == "iota"
