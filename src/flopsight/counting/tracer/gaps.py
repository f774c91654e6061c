"""What a trace could not count, or counted with a reservation."""

import re
from collections.abc import Iterable, Iterator

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.counting import conventions
from flopsight.counting.tracer import kernel_stubs
from flopsight.counting.tracer.graph import Graph
from flopsight.counting.tracer.inputs import Call
from flopsight.counting.tracer.matmuls import Survey, Work
from flopsight.counting.tracer.routing import Routing

INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_MOST_NAMES = 4


def general(name: str) -> str:
    """A name that stands for every layer's."""
    return INDEX.sub("*", name)


def _listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(map(general, names)))
    more = f" and {len(distinct) - _MOST_NAMES} more" * (len(distinct) > _MOST_NAMES)
    return ", ".join(distinct[:_MOST_NAMES]) + more


def _places(works: Iterable[Work]) -> str:
    return _listed(work.node.path or "the model" for work in works)


def gaps(
    survey: Survey,
    graph: Graph,
    routing: Routing,
    call: Call,
    idle: list[str],
    dangling: list[Work],
) -> Iterator[str]:
    """`dangling` products have trainable weights, and lead to none of the outputs."""
    for operator in survey.unknown:
        yield f"the operator {operator}, which has no formula"
    if graph.skipped_kernels:
        yield f"any matmul inside the Triton kernels {_listed(graph.skipped_kernels)}"
    if survey.unfilled:
        yield f"a kernel that bypasses PyTorch's dispatcher, in {_listed(survey.unfilled)}"
    cores = [(work, work.mask) for work in survey.works if work.mask]
    if empty := [work for work, mask in cores if not mask.allowed]:
        yield f"attention in {_places(empty)}, whose mask allows no pair for these inputs"
    if call.made_up and cores and all(work.keys == 1 for work, _ in cores):
        yield "attention, which met one key: for a model that takes (length, batch), give inputs="
    square = (call.width, call.width)
    if plain := [
        work
        for work in survey.works
        if work.data == 2 and not work.mask and work.node.shape[-2:] == square
        if work.node.name != kernel_stubs.SCAN and work.node.inputs[-1].shape[-2] != call.width
    ]:
        yield f"any mask on the scores in {_places(plain)}: every pair is counted"
    if routing.unexplained:
        yield (
            f"which weights the choice in {_listed(routing.unexplained)} spares: all that ran are "
            "counted"
        )
    if dangling:
        yield f"the backward pass of {_places(dangling)}, whose result is not among the outputs"
    if unseen := [work for work, mask in cores if mask.unseen]:
        yield (
            f"a mask that depends on the data, in {_places(unseen)}: every pair that the visible "
            "masks allow is counted"
        )
    yield from call.gaps
    if call.expected_idle:
        idle = [path for path in idle if not call.expected_idle(path)]
    if idle:
        yield f"weights that no visible operator used: {_listed(idle)}"


def findings(survey: Survey, graph: Graph, irregular: Iterable[str]) -> Iterator[Finding]:
    if any(work.node.name == kernel_stubs.SCAN for work in survey.works):
        yield conventions.SCAN_NOTE
    if irregular:
        yield Code.COUNTED_AT_ONE_SIZE.info(
            message=f"Products of activations in {_listed(irregular)} follow no pattern that is "
            "known for every size. They are counted as they ran in the trace, and in proportion "
            "for other batches.",
            action="If your inputs vary much in size, count a typical one with flopsight.flops.",
        )
    if graph.selective_checkpoints:
        yield Code.HFU_UPPER_BOUND.info(
            message="A checkpoint has a policy for what to keep, which a trace cannot follow. HFU "
            "counts all of it as recomputed.",
            action="Give recompute='selective' if only attention is recomputed. MFU is unaffected.",
        )
