"""Work that no operator shows, as in Triton kernels. It is priced by a rule, or named as a gap."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from flopsight.meter import precision
from flopsight.meter.hooks import autograd
from flopsight.meter.kernels import transformer_engine
from flopsight.meter.live.calls import ForwardMatmul, ModelCall, Observation
from flopsight.meter.live.models import matrix_shape
from flopsight.meter.live.observation import matmuls
from flopsight.meter.live.observation.matmuls import Matmul

UNSEEN_ATTENTION = "attention in a kernel that bypasses PyTorch's dispatcher"

# Nodes between a weight and its use that only rearrange it.
_VIEW_NODES = frozenset(
    f"{name}Backward0"
    for name in ("T", "Transpose", "View", "UnsafeView", "ToCopy", "Permute", "Expand")
)
_ATTENTION_NAME = re.compile(r"attn|attention|flash", re.IGNORECASE)
_WORDS = re.compile(r"[A-Z]?[a-z]+")
# A scan makes so many passes over a state that is the product of these attributes of its module.
_SCANS = (
    (2, ("intermediate_size", "ssm_state_size")),  # Mamba, in transformers
    (2, ("d_inner", "d_state")),  # Mamba, in mamba_ssm
    (3, ("num_v_heads", "head_k_dim", "head_v_dim")),  # The gated delta rule
)
_SLIDING_ATTENTION = ("one_sided_attn_window_size", "num_heads", "head_dim")


def of_module(
    module: nn.Module,
    path: str,
    inputs: Sequence[Any],
    inside: list[ForwardMatmul],
    is_in_checkpoint: bool,
) -> list[ForwardMatmul]:
    """The work of a submodule that has just run, beyond the matmuls `inside` it."""
    sizes = vars(module)
    if not inside:
        return _linear_layers(module, path, inputs, is_in_checkpoint)
    if all(type(sizes.get(name)) is int for name in _SLIDING_ATTENTION):
        return _sliding_attention(module, path, inputs, inside)
    for passes, names in _SCANS:
        if all(type(sizes.get(name)) is int for name in names):
            if any(forward.matmul.kind == "scan" for forward in inside):
                return []  # Its library's kernel has been priced.
            state = torch.Size(sizes[name] for name in names).numel()
            return [_scan(path, state, passes, inside)]
    return []


class _Matrix(NamedTuple):
    in_features: int
    out_features: int
    is_trained: bool


def _matrices(module: Any) -> list[_Matrix]:
    """Those that a layer applies one after the other. Any other kind of module has none."""
    if "in_features" not in vars(module) or "out_features" not in vars(module):
        weights = transformer_engine.mlp_weights(module)
        return [_Matrix(each.shape[1], each.shape[0], each.requires_grad) for each in weights]
    held = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    weights = [weight for weight in held if weight.ndim > 1]
    if not weights:
        return []  # An adapter that is switched off.
    is_trained = any(weight.requires_grad for weight in weights)
    return [_Matrix(module.in_features, module.out_features, is_trained)]


def _linear_layers(
    module: Any, path: str, inputs: Sequence[Any], is_in_checkpoint: bool
) -> list[ForwardMatmul]:
    """A layer whose matmuls were not seen, such as Transformer Engine's or a quantised one."""
    matrices = _matrices(module)
    signal = next((each for each in inputs if isinstance(each, torch.Tensor)), None)
    if not matrices or signal is None or signal.is_nested:
        return []
    if signal.shape[-1:] != (matrices[0].in_features,):
        return []
    rows = signal.numel() // signal.shape[-1] * transformer_engine.gathered_ranks(module)
    dtype = precision.autocast_kernel_dtype(signal)
    input_needs_gradient = signal.requires_grad or is_in_checkpoint
    input_needs_gradient |= transformer_engine.begins_with_trained_norm(module)
    layers = []
    for inner, columns, is_trained in matrices:
        matmul = Matmul("matmul", 1, rows, inner, columns, dtype=dtype)
        gradients = [input_needs_gradient, is_trained].count(True)
        layers.append(ForwardMatmul(matmul, path, gradients_by_rule=gradients))
        input_needs_gradient = input_needs_gradient or is_trained
    return layers


def _scan(path: str, state: int, passes: int, inside: list[ForwardMatmul]) -> ForwardMatmul:
    """In recurrent form. The chunked matmuls that a reference kernel runs are not needed work."""
    for forward in inside:
        forward.is_chunk = forward.path == path and forward.matmul.batch > 1
    projection = inside[0].matmul
    matmul = Matmul("scan", 1, projection.batch * projection.rows, state, passes)
    return ForwardMatmul(matmul, path, gradients_by_rule=2)


def _sliding_attention(
    module: Any, path: str, inputs: Sequence[Any], inside: list[ForwardMatmul]
) -> list[ForwardMatmul]:
    """Longformer and LED run it in chunks that overlap, which is nearly twice the needed work."""
    reach, (rows, length, _) = module.one_sided_attn_window_size, inputs[0].shape
    for forward in inside:
        is_along_chunks = forward.matmul.rows in (reach, 2 * reach) and not forward.keys
        forward.is_chunk = forward.path == path and is_along_chunks
    matrices, dtype = rows * module.num_heads, inside[0].matmul.dtype
    matmul = Matmul(
        "attention", matrices, length, 2 * module.head_dim, length, window=reach + 1, dtype=dtype
    )
    return [ForwardMatmul(matmul, path, length, length, gradients_by_rule=2, pads_to=2 * reach)]


def inspect_graph(nodes: Iterable[Any], call_of_node: Callable[[Any], ModelCall | None]) -> None:
    """Before a backward pass: look at each custom autograd function that showed no matmul."""
    for node in nodes:
        if autograd.is_custom_function(node) and not autograd.is_compiled(node):
            call = call_of_node(node)
            if call and call.observation:
                _inspect_function(node, call.observation, call.batch.width if call.batch else None)


def unpriced_kernel_gaps(observation: Observation) -> Iterator[str]:
    return (triton_gap(kernel.name, kernel.path) for kernel in observation.unpriced_kernels)


def triton_gap(kernel: str, path: str) -> str:
    """Attention is named as such, since a config may stand in for it."""
    if _ATTENTION_NAME.search(f"{kernel} {path.rpartition('.')[2]}"):
        return f"{UNSEEN_ATTENTION} (the Triton kernel {kernel})"
    return f"the matmuls of the Triton kernel {kernel}"


def _inspect_function(node: Any, observation: Observation, width: int | None) -> None:
    """Price a custom autograd function that showed no matmul, or name it as a gap.

    `width` is that of the call's rows of tokens, if it has any.
    """
    number = node._sequence_nr()
    if number in observation.nodes_with_matmuls:
        return
    observation.nodes_with_matmuls.add(number)
    known_before = len(observation.gaps), len(observation.forward)
    _name_unseen_weights(node, observation)
    _account_for_attention(node, observation, width)
    if known_before != (len(observation.gaps), len(observation.forward)):
        # That covers the Triton kernels which the function launched.
        kernels = observation.unpriced_kernels
        kernels[:] = [kernel for kernel in kernels if kernel.node != number]


def _name_unseen_weights(node: Any, observation: Observation) -> None:
    name = node.name().removesuffix("Backward")
    outputs = [tuple(each.shape) for each in node._input_metadata]
    seen_shapes = {forward.matmul.weight_shape for forward in observation.forward}
    for weight in _weights(node):
        # A function that returns the weight's own shape only transforms it, as quantising does.
        if tuple(weight.shape) not in outputs and matrix_shape(weight) not in seen_shapes:
            size = "×".join(map(str, weight.shape))
            observation.gaps.append(f"{name}, which uses a {size} weight in an unseen kernel")


def _account_for_attention(node: Any, observation: Observation, width: int | None) -> None:
    name = node.name().removesuffix("Backward")
    inputs = [each._input_metadata[index].shape for each, index in node.next_functions if each]
    per_head = [torch.Size(shape) for shape in inputs if len(shape) == 4]
    shapes = _heads_first(per_head[:3], width)
    if len(shapes) == 3 and isinstance(getattr(node, "causal", None), bool):
        # Functions in the manner of flash-attn keep their mask's arguments on the node.
        query, key, value = shapes
        reach = getattr(node, "window_size", (None,))[0]
        matmul = matmuls.attention(query, key, value, node.causal, reach)
        observation.forward.append(
            ForwardMatmul(matmul, "", matmul.rows, matmul.columns, gradients_by_rule=2)
        )
    elif "Checkpoint" in name and any(forward.keys for forward in observation.forward):
        pass  # It holds attention that was priced under a node of its own.
    elif _is_attention(name, len(per_head), len(node._input_metadata)):
        observation.gaps.append(f"{UNSEEN_ATTENTION} ({name})")


def _heads_first(shapes: list[torch.Size], width: int | None) -> list[torch.Size]:
    """Kernels differ in whether heads or positions come first. Empty if that cannot be told."""
    if shapes and shapes[0][1] == width:
        return list(map(matmuls.heads_first, shapes))
    return shapes if shapes and shapes[0][2] == width else []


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
