"""The programs of an XPlane file, and the operation that each event is of."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from flopsight.core.arrays import Flags
from flopsight.core.kernel_classes import COLLECTIVES, MATMUL, UNKNOWN
from flopsight.sources.profiler.operators.calls import OperatorCost
from flopsight.sources.profiler.trace import CompiledOperation
from flopsight.sources.profiler.xla.event_columns import Events, Work
from flopsight.sources.profiler.xla.hlo import HloProgram, Instruction
from flopsight.sources.profiler.xla.messages import text
from flopsight.sources.profiler.xla.operations import ProgramOperations, class_of_opcode
from flopsight.sources.profiler.xla.planes import Plane

_NAME_AND_NUMBER = re.compile(r"(.*)\((\d+)\)")
# Their events span those of their bodies.
_CONTAINERS = ("while", "conditional", "call")


class Programs:
    """Events name their program by its number, or in old files by its name."""

    def __init__(self, planes: Sequence[Plane]) -> None:
        self._protos: dict[str, bytes] = {}
        self._parsed: dict[str, ProgramOperations] = {}
        self._described: dict[Work, CompiledOperation] = {}
        for plane in planes:
            for metadata in plane.metadata.values() if plane.name == "/host:metadata" else ():
                proto = plane.read_stats(metadata.stats).get("Hlo Proto")
                match = _NAME_AND_NUMBER.fullmatch(text(metadata.name))
                if match and isinstance(proto, bytes):
                    self._protos[match[1]] = self._protos[match[2]] = proto

    def is_container(self, work: Work) -> bool:
        """A GPU's events are kernels, which span no others, whatever their operation."""
        instruction = self._instruction(work)
        if work.name != work.operation:
            return False
        return (instruction.opcode if instruction else work.category) in _CONTAINERS

    def describe(self, work: Work) -> CompiledOperation:
        if work not in self._described:
            self._described[work] = self._describe(work)
        return self._described[work]

    def runs_once_a_step(self, events: Events) -> Flags:
        """Which of the `works` run once in a call of the program that takes the most time."""
        time_ns = np.bincount(events.work, events.end - events.start, len(events.works))
        by_program = Counter[str]()
        for work, its_time_ns in zip(events.works, time_ns.tolist(), strict=True):
            by_program[work.program] += its_time_ns if work.program else 0
        main = max(by_program, key=by_program.__getitem__)
        once = self._parsed[main].once_a_call if main in self._parsed else set()
        return np.array([work.program == main and work.operation in once for work in events.works])

    def _instruction(self, work: Work) -> Instruction | None:
        if work.program not in self._protos:
            return None
        if work.program not in self._parsed:
            self._parsed[work.program] = ProgramOperations(HloProgram(self._protos[work.program]))
        return self._parsed[work.program].program.by_name.get(work.operation)

    def _describe(self, work: Work) -> CompiledOperation:
        if instruction := self._instruction(work):
            operation = self._parsed[work.program].describe(instruction)
        else:
            operation = CompiledOperation(work.operation, _class_of(work.category), OperatorCost())
        cost, is_tpu = operation.cost, bool(work.category)
        if is_tpu and cost.group and cost.dtype == "fp32":
            return operation._replace(cost=cost._replace(dtype="bf16"))  # It multiplies in that.
        if not (cost.group or operation.kind in COLLECTIVES):
            return operation._replace(kind=class_of_opcode(work.category) or operation.kind)
        return operation


def _class_of(category: str) -> str:
    """For an operation whose program is not in the file."""
    if "convolution" in category or "output fusion" in category:
        return MATMUL
    return "elementwise" if category and "custom" not in category else UNKNOWN
