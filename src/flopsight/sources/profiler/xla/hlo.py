"""A compiled program's HLO, as a profile stores it."""

from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from flopsight.sources.profiler.xla.messages import parse, text

# By XLA's `PrimitiveType`.
PRED = 1
INDEX_TYPES = (2, 3, 4, 5)
_DTYPES = {2: "int8", 10: "fp16", 11: "fp32", 12: "fp64", 16: "bf16", 32: "fp4"}
_DTYPES |= dict.fromkeys((19, 20, 23, 24, 25, 28, 29), "fp8")
_ELEMENT_BYTES = {3: 2, 4: 4, 5: 8, 7: 2, 8: 4, 9: 8, 10: 2, 11: 4, 12: 8, 16: 2}
# These give their operand's elements in another order, shape or type.
REARRANGEMENTS = ("bitcast", "reshape", "transpose", "copy", "convert")
_LONGEST_CHAIN = 64
_MOST_AXES = 32
_DEEPEST_CALL = 16


class Array(NamedTuple):
    """An array's shape, and XLA's number for the type of its elements."""

    shape: tuple[int, ...]
    element_type: int

    @property
    def dtype(self) -> str | None:
        return _DTYPES.get(self.element_type)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * _ELEMENT_BYTES.get(self.element_type, 1)


class Instruction(NamedTuple):
    """`scope` is the path of the JAX code that made it, such as `jit(step)/jvp(Dense_0)/add`."""

    name: str
    opcode: str
    scope: str
    results: list[Array]
    operands: list["Instruction"]
    message: Any

    @property
    def result(self) -> Array:
        return self.results[0] if self.results else Array((), 0)

    @property
    def target(self) -> str:
        """The function that a custom call runs."""
        return text(self.message.target)


class HloProgram:
    """`entry` has the instructions that run once in a call, and `by_name` has them all."""

    def __init__(self, proto: bytes) -> None:
        module = parse("Hlo", proto).module
        self._computations = {each.id: _instructions(each) for each in module.computations}
        self.entry = self._computations.get(module.entry_id, [])
        self.by_name = {each.name: each for body in self._computations.values() for each in body}
        self._root_ids = {each.id: each.root_id for each in module.computations}

    @cached_property
    def is_from_jax(self) -> bool:
        return any(each.scope.startswith("jit(") for each in self.by_name.values())

    def origin(self, instruction: Instruction) -> Instruction:
        """What made an array's elements, behind any fusions and rearrangements."""
        for _ in range(_LONGEST_CHAIN):
            if instruction.name in self._same_array:
                instruction = self._same_array[instruction.name]
            elif instruction.opcode in REARRANGEMENTS and instruction.operands:
                instruction = instruction.operands[0]
            else:
                break
        return instruction

    @cached_property
    def _same_array(self) -> dict[str, Instruction]:
        """A fusion is its body's root, and each parameter of the body is an operand of it."""
        same = {}
        for fusion in self.by_name.values():
            for called in fusion.message.called_ids[:1] if fusion.opcode == "fusion" else ():
                for each in self._computations.get(called, ()):
                    number = each.message.parameter_number
                    if each.opcode == "parameter" and 0 <= number < len(fusion.operands):
                        same[each.name] = fusion.operands[number]
                    if each.message.id == self._root_ids[called]:
                        same[fusion.name] = each
        return same

    def inside(self, instruction: Instruction, depth: int = 0) -> Iterator[Instruction]:
        """The instruction, and all that a fusion or an asynchronous call of it holds."""
        yield instruction
        if instruction.opcode == "async-done" and instruction.operands:
            instruction = instruction.operands[0]
        if instruction.opcode in ("fusion", "async-start") and depth < _DEEPEST_CALL:
            for called in instruction.message.called_ids[:1]:
                for each in self._computations.get(called, ()):
                    yield from self.inside(each, depth + 1)


def _instructions(computation: Any) -> list[Instruction]:
    """An instruction comes after its operands."""
    by_id: dict[int, Instruction] = {}
    for message in computation.instructions:
        by_id[message.id] = Instruction(
            name=text(message.name),
            opcode=text(message.opcode),
            scope=text(message.metadata.op_name),
            results=[_array(shape) for shape in message.shape.parts or [message.shape]],
            operands=[by_id[number] for number in message.operand_ids if number in by_id],
            message=message,
        )
    return list(by_id.values())


def _array(shape: Any) -> Array:
    return Array(tuple(max(0, size) for size in shape.sizes[:_MOST_AXES]), shape.element_type)
