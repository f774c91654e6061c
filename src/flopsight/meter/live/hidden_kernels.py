"""Work that no operator shows, as in Triton kernels. It is priced by a rule, or named as a gap."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from flopsight.core.dtypes import known_dtype
from flopsight.meter.live.calls import ForwardMatmul, ModelCall, Observation
from flopsight.meter.live.models import matrix_shape
from flopsight.pytorch import autograd, matmuls, precision
from flopsight.pytorch.matmuls import Matmul

UNSEEN_ATTENTION = "attention in a kernel that bypasses PyTorch's dispatcher"

# Nodes between a weight and its use that only rearrange it.
_VIEW_NODES = frozenset(
    f"{name}Backward0"
    for name in ("T", "Transpose", "View", "UnsafeView", "ToCopy", "Permute", "Expand")
)
_WORDS = re.compile(r"[A-Z]?[a-z]+")
# A scan makes so many passes over a state that is the product of these attributes of its module.
_SCANS = (
    (2, ("intermediate_size", "ssm_state_size")),  # Mamba, in transformers
    (2, ("d_inner", "d_state")),  # Mamba, in mamba_ssm
    (3, ("num_v_heads", "head_k_dim", "head_v_dim")),  # The gated delta rule
)


def of_module(
    module: nn.Module, path: str, inputs: Sequence[Any], inside: list[ForwardMatmul]
) -> ForwardMatmul | None:
    """The work of a submodule that has just run, beyond the matmuls `inside` it."""
    sizes = vars(module)
    if "in_features" in sizes and "out_features" in sizes:
        return None if inside else _linear(module, path, inputs)
    for passes, names in _SCANS:
        if inside and all(type(sizes.get(name)) is int for name in names):
            state = torch.Size(sizes[name] for name in names).numel()
            return _scan(path, state, passes, inside)
    return None


def _linear(module: Any, path: str, inputs: Sequence[Any]) -> ForwardMatmul | None:
    """A linear layer whose matmul was not seen, such as Transformer Engine's or a quantised one."""
    signal = next((each for each in inputs if isinstance(each, torch.Tensor)), None)
    if signal is None or signal.is_nested or signal.shape[-1:] != (module.in_features,):
        return None
    weights = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    if not any(weight.ndim > 1 for weight in weights):
        return None  # An adapter that is switched off.
    needs_gradient = [
        signal.requires_grad,
        any(weight.requires_grad and weight.ndim > 1 for weight in weights),
    ]
    rows = signal.numel() // module.in_features
    matmul = Matmul("matmul", 1, rows, module.in_features, module.out_features)
    matmul = matmul._replace(dtype=_dtype_in_a_kernel(signal))
    return ForwardMatmul(matmul, path, gradients_by_rule=needs_gradient.count(True))


def _dtype_in_a_kernel(signal: torch.Tensor) -> str | None:
    if torch.is_autocast_enabled(signal.device.type):
        return known_dtype(torch.get_autocast_dtype(signal.device.type))
    return precision.multiplies_in(signal)


def _scan(path: str, state: int, passes: int, inside: list[ForwardMatmul]) -> ForwardMatmul:
    """In recurrent form. The chunked matmuls that a reference kernel runs are not needed work."""
    for forward in inside:
        forward.inside_scan = forward.path == path and forward.matmul.batch > 1
    projection = inside[0].matmul
    matmul = Matmul("scan", 1, projection.batch * projection.rows, state, passes)
    return ForwardMatmul(matmul, path, gradients_by_rule=2)


def inspect_graph(nodes: Iterable[Any], call_of_node: Callable[[Any], ModelCall | None]) -> None:
    """Before a backward pass: look at each custom autograd function that showed no matmul."""
    for node in nodes:
        if autograd.is_custom_function(node) and not autograd.is_compiled(node):
            call = call_of_node(node)
            if call and call.observation:
                _inspect_function(node, call.observation)


def _inspect_function(node: Any, observation: Observation) -> None:
    number = node._sequence_nr()
    if number in observation.nodes_with_matmuls:
        return
    observation.nodes_with_matmuls.add(number)
    name = node.name().removesuffix("Backward")
    outputs = [tuple(each.shape) for each in node._input_metadata]
    seen_shapes = {forward.matmul.weight_shape for forward in observation.forward}
    for weight in _weights(node):
        # A function that returns the weight's own shape only transforms it, as quantising does.
        if tuple(weight.shape) not in outputs and matrix_shape(weight) not in seen_shapes:
            size = "×".join(map(str, weight.shape))
            observation.gaps.append(f"{name}, which uses a {size} weight in an unseen kernel")

    inputs = [each._input_metadata[index].shape for each, index in node.next_functions if each]
    per_head = [torch.Size(shape) for shape in inputs if len(shape) == 4]
    if len(per_head) >= 3 and isinstance(getattr(node, "causal", None), bool):
        # flash-attn's function keeps its mask's arguments on the node.
        query, key, value = map(matmuls.heads_first, per_head[:3])
        reach = getattr(node, "window_size", (None,))[0]
        matmul = matmuls.attention(query, key, value, node.causal, reach)
        observation.forward.append(
            ForwardMatmul(matmul, "", matmul.rows, matmul.columns, gradients_by_rule=2)
        )
    elif _is_attention(name, len(per_head), len(outputs)):
        observation.gaps.append(f"{UNSEEN_ATTENTION} ({name})")


def _is_attention(name: str, inputs_per_head: int, outputs: int) -> bool:
    words = {word.lower() for word in _WORDS.findall(name)}
    return bool(words & {"attn", "attention"}) or (inputs_per_head >= 3 and outputs < 3)


def _weights(node: Any) -> Iterator[torch.Tensor]:
    for source, _ in node.next_functions:
        while source is not None and source.name() in _VIEW_NODES:
            source = source.next_functions[0][0]
        weight = getattr(source, "variable", None)
        if isinstance(weight, nn.Parameter) and sum(size > 1 for size in weight.shape) > 1:
            yield weight
