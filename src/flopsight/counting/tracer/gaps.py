"""What a trace could not count, or counted with a reservation."""

import re
from collections.abc import Iterable, Iterator

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.counting import conventions
from flopsight.counting.tracer.graph import TraceGraph
from flopsight.counting.tracer.inputs import ExampleCall
from flopsight.counting.tracer.matmuls import GraphSurvey, TracedMatmul
from flopsight.counting.tracer.routing import ExpertRouting

LAYER_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_MOST_NAMES = 4


def for_any_layer(name: str) -> str:
    """A name with `*` for each index, so that it stands for every layer's: `layers.*.mlp`."""
    return LAYER_INDEX.sub("*", name)


def _name_list(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(map(for_any_layer, names)))
    text = ", ".join(distinct[:_MOST_NAMES])
    if len(distinct) > _MOST_NAMES:
        text += f" and {len(distinct) - _MOST_NAMES} more"
    return text


def _module_list(paths: Iterable[str]) -> str:
    return _name_list(path or "the model" for path in paths)


def list_gaps(
    survey: GraphSurvey,
    graph: TraceGraph,
    routing: ExpertRouting,
    call: ExampleCall,
    unused_paths: list[str],
    dangling_paths: list[str],
) -> Iterator[str]:
    """What is missing from the count, each as a noun phrase.

    The modules at `dangling_paths` multiply by trainable weights, and lead to none of the outputs.
    """
    for operator in survey.unknown_operators:
        yield f"the operator {operator}, which has no formula"
    if graph.skipped_kernels:
        yield f"any matmul inside the Triton kernels {_name_list(graph.skipped_kernels)}"
    if paths := survey.hidden_kernel_paths:
        yield f"a kernel that bypasses PyTorch's dispatcher, in {_module_list(paths)}"
    attentions = [(each.node.path, each.attention) for each in survey.matmuls if each.attention]
    if paths := [path for path, attention in attentions if not attention.mask.allowed]:
        yield (
            f"attention in {_module_list(paths)}, whose mask allows no query-key pair for these "
            "inputs"
        )
    if call.is_made_up and attentions and all(attention.keys == 1 for _, attention in attentions):
        yield (
            "attention, which saw only one key: for a model that takes (length, batch), give "
            "inputs="
        )
    if paths := [each.node.path for each in survey.matmuls if _makes_bare_scores(each, call.width)]:
        yield f"any mask on the scores in {_module_list(paths)}: every query-key pair is counted"
    if paths := routing.unexplained_paths:
        yield f"which weights the routing in {_module_list(paths)} skips: all that ran are counted"
    if paths := dangling_paths:
        yield f"the backward pass of {_module_list(paths)}, whose result is not among the outputs"
    if paths := [path for path, attention in attentions if attention.mask.has_unseen_part]:
        yield (
            f"a mask that depends on the data, in {_module_list(paths)}: every pair that the "
            "visible masks allow is counted"
        )
    yield from call.gaps
    if paths := [path for path in unused_paths if not call.leaves_out(path)]:
        yield f"weights that no visible operator used: {_name_list(paths)}"


def _makes_bare_scores(matmul: TracedMatmul, width: int | None) -> bool:
    """Whether a matmul scores every token against every other, with no softmax that was found."""
    if matmul.activation_operands != 2 or matmul.attention or matmul.is_scan:
        return False
    return matmul.node.shape[-2:] == (width, width) and matmul.node.inputs[-1].shape[-2] != width


def list_findings(
    survey: GraphSurvey, graph: TraceGraph, one_size_components: list[str]
) -> Iterator[Finding]:
    if any(matmul.is_scan for matmul in survey.matmuls):
        yield conventions.SCAN_NOTE
    if one_size_components:
        yield Code.COUNTED_AT_ONE_SIZE.info(
            message=f"Matmuls between activations in {_name_list(one_size_components)} scale with "
            "size in no known way. They are counted as they ran in the trace, and scaled in "
            "proportion for other batches.",
            action="If your inputs vary much in size, count a typical one with flopsight.flops.",
        )
    if graph.has_selective_checkpoints:
        yield Code.HFU_UPPER_BOUND.info(
            message="Activation checkpointing uses a policy for what to keep, which a trace cannot "
            "follow. HFU counts all the checkpointed work as recomputed.",
            action="Give recompute='selective' if only attention is recomputed. MFU is unaffected.",
        )
