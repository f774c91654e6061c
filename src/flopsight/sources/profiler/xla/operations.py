"""What each operation of a compiled program is: its class, its cost and its pass."""

import re
from collections.abc import Sequence
from math import prod

from flopsight.core.kernel_classes import ATTENTION, MATMUL, SEND_RECV, UNKNOWN
from flopsight.counting.xla_formulas import EVERY_PAIR, Share, module_path
from flopsight.reports.waterfall_parts import COPIES
from flopsight.sources.profiler.operators.calls import OperatorCost
from flopsight.sources.profiler.trace import CompiledOperation
from flopsight.sources.profiler.xla.hlo import HloProgram, Instruction
from flopsight.sources.profiler.xla.masks import attention_shares
from flopsight.sources.profiler.xla.matmuls import Arithmetic, ProgramArithmetic

_COLLECTIVES = {
    "reduce-scatter|all-reduce-scatter": "reduce-scatter",
    "all-reduce": "all-reduce",
    "all-gather": "all-gather",
    "all-to-all": "all-to-all",
    "collective-broadcast": "broadcast",
    "collective-permute|^send|^recv": SEND_RECV,
    "collective|megascale": "communication",
}
# A TPU's core only starts a copy, and later waits for it.
_COPY = re.compile(r"(copy|slice|async)-(start|done)|infeed|outfeed|^host ")
_MOVES = frozenset(
    """fusion parameter constant tuple get-tuple-element bitcast reshape transpose copy slice pad
    concatenate dynamic-slice dynamic-update-slice gather scatter broadcast""".split()
)
_SORTING_CALL = re.compile(r"TopK|RadixSort")
_MULTIPLIES = ("dot", "convolution", "ragged-dot", "scaled-dot")
_UNREADABLE = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError)
# An operation is named by its primitive and the two modules around that.
_NAMED_LEVELS = 3
# No call does more. A larger count comes from damaged shapes.
_MOST_WORK = 2**100


def class_of_opcode(opcode: str) -> str | None:
    """For an opcode or a TPU's category that shows a copy or a collective."""
    for pattern, kind in _COLLECTIVES.items():
        if re.search(pattern, opcode) and not opcode.startswith("host "):
            return kind
    return COPIES if _COPY.search(opcode) else None


class ProgramOperations:
    """Describes the operations of one program by their names."""

    def __init__(self, program: HloProgram) -> None:
        self.program = program
        self.once_a_call = {each.name for each in program.entry}
        self._arithmetic = ProgramArithmetic(program)
        self._shares = attention_shares(program)
        self._after_backward: set[str] = set()
        for each in program.entry:
            follows = any(operand.name in self._after_backward for operand in each.operands)
            if follows or "transpose(" in each.scope:
                self._after_backward.add(each.name)

    def describe(self, instruction: Instruction) -> CompiledOperation:
        inside = list(self.program.inside(instruction))
        arrays = [*(operand.result for operand in instruction.operands), *instruction.results]
        moved_bytes = sum(each.bytes for each in arrays)
        shapes = tuple(each.shape for each in arrays[: len(instruction.operands)] if each.shape)
        cost = OperatorCost(shapes[:4], instruction.result.dtype)
        main, kind = instruction, _plain_class(inside)
        try:
            if priced := [(each, found) for each in inside if (found := self._arithmetic.of(each))]:
                main = max(priced, key=lambda pair: pair[1].flops)[0]
                cost = self._cost(main, [found for _, found in priced], moved_bytes)
                kind = cost.group or MATMUL
            elif not any("slice" in each.opcode or each.opcode == "gather" for each in inside):
                cost = cost._replace(bytes=moved_bytes)
        except _UNREADABLE:
            kind = UNKNOWN
        if not cost.unmasked_flops + cost.bytes < _MOST_WORK:
            cost = OperatorCost()
        scope = main.scope or instruction.scope
        path = module_path(scope.partition("/")[2], "/").split("/")
        is_outside_model = scope and "jvp(" not in scope
        if kind == MATMUL and is_outside_model and instruction.name in self._after_backward:
            kind = "optimizer"
        return CompiledOperation(
            name="/".join(path[-_NAMED_LEVELS:]) or instruction.name,
            kind=kind,
            cost=cost,
            is_recompute="rematted_computation" in scope or ".remat" in instruction.name,
            is_backward="transpose(" in scope,
        )

    def _cost(
        self, main: Instruction, found: Sequence[Arithmetic], moved_bytes: int
    ) -> OperatorCost:
        shares = [self._share(each) for each in found]
        least = most = 0.0
        for each, share in zip(found, shares, strict=True):
            least += (each.least_flops or each.flops) * (share or EVERY_PAIR).least
            most += each.flops * (share or EVERY_PAIR).most
        operands = [each.result for each in main.operands if each.result.dtype]
        floats = [each for each in operands if each.dtype != "int8"] or operands
        return OperatorCost(
            shapes=tuple(each.shape for each in floats[:2] if prod(each.shape)),
            dtype=floats[0].dtype if floats else None,
            group=ATTENTION if any(shares) else MATMUL,
            flops=round(most),
            unmasked_flops=sum(each.flops for each in found),
            least_flops=round(least) if least < most else None,
            bytes=moved_bytes,
        )

    def _share(self, arithmetic: Arithmetic) -> Share | None:
        """None for what is not attention."""
        sizes = map(prod, arithmetic.shapes)
        return arithmetic.share or next(filter(None, map(self._shares.get, sizes)), None)


def _plain_class(inside: Sequence[Instruction]) -> str:
    """The class of an operation whose FLOPs are not counted. A custom call's kernel may tell."""
    opcodes = [each.opcode for each in inside]
    kinds = list(filter(None, map(class_of_opcode, reversed(opcodes))))
    if kinds:
        return kinds[0]
    if any(opcode in _MULTIPLIES for opcode in opcodes):
        return MATMUL
    if any(_SORTING_CALL.search(each.target) for each in inside):
        return "routing"
    if "custom-call" in opcodes:
        return UNKNOWN
    if "sort" in opcodes:
        return "routing"
    if "exponential" in opcodes and "reduce" in opcodes:
        return "softmax"
    if "rsqrt" in opcodes:
        return "norm"
    return "memory" if _MOVES.issuperset(opcodes) else "elementwise"
