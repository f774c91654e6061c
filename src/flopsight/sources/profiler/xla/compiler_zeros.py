"""Zeros that the compiler puts into a matmul's arrays, which are no work of the model's."""

from typing import NamedTuple

from flopsight.sources.profiler.xla.hlo import HloProgram, Instruction


class RaggedGroups(NamedTuple):
    """The fewest and the most groups that a dense dot may stand for. Each repeats the work."""

    least: int = 1
    most: int = 1


def ragged_groups(program: HloProgram, dot: Instruction) -> RaggedGroups:
    """The groups of the `ragged_dot` that a dense dot stands for, if it does.

    Such a dot has a copy of all the rows for each group, with zeros outside the group's range.
    """
    for operand in dot.operands[:2]:
        select = program.origin(operand)
        if select.opcode != "select":
            continue
        mask, *choices = map(program.origin, select.operands)
        if any(each.opcode != "broadcast" for each in choices):
            continue
        rows = max(each.operands[0].result.size for each in choices)
        copies = max(1, select.result.size // rows) if rows > 1 else 1
        if _is_range_of_rows(program, mask):
            return RaggedGroups(copies, copies)
        if mask.opcode == "get-tuple-element":
            return RaggedGroups(1, copies)  # It was made outside the loop, and cannot be seen.
    return RaggedGroups()


def _is_range_of_rows(program: HloProgram, mask: Instruction) -> bool:
    """Whether it is `start <= index < end`. A band's bounds are indices too, and a group's not."""
    bounds = list(map(program.origin, mask.operands))
    if mask.opcode != "and" or any(each.opcode != "compare" for each in bounds):
        return False
    return all(sum(_is_index(program, side) for side in each.operands) == 1 for each in bounds)


def _is_index(program: HloProgram, instruction: Instruction) -> bool:
    source = program.origin(instruction)
    if source.opcode == "broadcast":
        source = program.origin(source.operands[0])
    return source.opcode == "iota"


def widened_gradients(program: HloProgram) -> dict[str, int]:
    """By its name, how many times a matmul's result is larger than the gradient in it.

    The weights' gradient of a depthwise convolution is made for every pair of channels. All but the
    diagonal is then set to zero, and summed away.
    """
    factors = {}
    for total in program.by_name.values():
        # The model's own sums of masked products, such as attention's, have other scopes.
        is_of_convolution = total.scope.endswith("conv_general_dilated")
        if total.opcode != "reduce-window" or not (is_of_convolution and total.result.size):
            continue
        select = program.origin(total.operands[0])
        if select.opcode == "select":
            made = program.origin(select.operands[1])
            if made.opcode in ("convolution", "dot"):
                factors[made.name] = max(1, made.result.size // total.result.size)
    return factors
