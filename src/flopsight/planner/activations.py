"""The tensors that a layer keeps for its backward pass, on one device and for one micro-batch.

The count follows Korthikanti et al. (arXiv:2205.05198), whose GPT layer keeps 34 bytes for each
element of the residual stream. It is extended to gates, grouped queries, experts and adapters.
"""

from typing import NamedTuple

from flopsight.core.dtypes import BITS
from flopsight.core.layout import ParallelLayout
from flopsight.core.shape import Attention, LayerShape
from flopsight.planner.job import TrainingJob


class Activations(NamedTuple):
    """Bytes, by what made them. `matmul_inputs` are the outputs of norms and of activations."""

    norm_inputs: float = 0
    matmul_inputs: float = 0
    matmul_outputs: float = 0
    attention_output: float = 0
    scores: float = 0


def kept_bytes(job: TrainingJob, saved: Activations, layout: ParallelLayout) -> float:
    """What is left of a layer's activations under the layout's recompute."""
    all_bytes = sum(saved)
    layer_input = min(all_bytes, job.chip.element_bytes * job.stream_elements(layout))
    return {
        "none": all_bytes,
        "selective": all_bytes - saved.scores,
        "modules": all_bytes - saved.matmul_inputs,
        "selective-op": layer_input + saved.attention_output + saved.matmul_outputs / 2,
        "layers": all_bytes - job.recomputed_share * (all_bytes - layer_input),
        "full": layer_input,
    }[layout.recompute]


def layer_activations(job: TrainingJob, layer: LayerShape, layout: ParallelLayout) -> Activations:
    if layer.is_frozen:
        return Activations()
    stream = layer.branches * job.stream_elements(layout)
    norm_inputs = stream * norm_bytes(job, layer.has_rms_norm)
    if job.framework.has_dropout:
        norm_inputs += stream  # The masks.
    matmul_inputs, matmul_outputs = _matmul_bytes(job, layer, layout)
    saved = Activations(norm_inputs, matmul_inputs, matmul_outputs)
    if layer.attention is None:
        return saved
    of_attention = _attention_activations(job, layer, layer.attention, layout)
    return Activations(*map(sum, zip(saved, of_attention, strict=True)))


def norm_bytes(job: TrainingJob, is_rms_norm: bool) -> float:
    """What a norm keeps for each element.

    An RMSNorm in plain torch keeps its input in fp32, and the normalised values for the gradient
    of its weight.
    """
    if job.framework.fuses_norm or not is_rms_norm:
        return job.chip.element_bytes
    return 4 + (0 if job.shape.lora_rank else job.chip.element_bytes)


def _matmul_bytes(
    job: TrainingJob, layer: LayerShape, layout: ParallelLayout
) -> tuple[float, float]:
    """The inputs that are kept for the weights' gradients, and the outputs for what follows."""
    element_bytes = job.chip.element_bytes
    # A quantized matmul keeps its input as it read it. A frozen one keeps none.
    input_bytes = 0 if job.shape.lora_rank else BITS[job.chip.dtype] / 8
    kept_inputs = input_bytes * layer.branches * job.stream_elements(layout)
    kept_outputs = 0.0
    for projection in layer.projections:
        inputs, outputs = job.local_matrix(projection, layout)
        rows = job.rows(projection, layout)
        # Each adapter casts its input, and keeps that copy.
        kept_inputs += element_bytes * rows * projection.adapters * (inputs + job.shape.lora_rank)
        # The other inputs are a norm's or the attention's output, which are counted once.
        is_last_of_mlp = projection.split == "inputs" and projection.group != "attention"
        if is_last_of_mlp or projection.group == "experts":
            kept_inputs += input_bytes * rows * inputs
        if projection.split != "inputs":
            kept_outputs += element_bytes * rows * outputs
        if projection.is_gated and not job.framework.fuses_activation:
            kept_inputs += element_bytes * rows * outputs / 2
    return kept_inputs, kept_outputs


def _attention_activations(
    job: TrainingJob, layer: LayerShape, attention: Attention, layout: ParallelLayout
) -> Activations:
    """What attention keeps beside Q, K and V, which are a projection's outputs."""
    element_bytes, tokens = job.chip.element_bytes, job.tokens(layout)
    heads, kv_heads = attention.heads / layout.tp, attention.kv_heads / layout.tp
    queries_and_keys = tokens * (heads + kv_heads) * attention.qk_dim
    norm_inputs = queries_and_keys * norm_bytes(job, True) if attention.has_qk_norm else 0

    copies = 0.0
    is_one_matrix = layer.projections[0].matrices == 1 and layer.has_rms_norm
    if is_one_matrix and not job.framework.fuses_rope:
        # V is a view that keeps the whole output alive, beside the rotated Q and K.
        copies = element_bytes * queries_and_keys
    output = element_bytes * tokens * heads * attention.v_dim
    if layout.cp > 1:
        output *= 2  # It is kept in the kernel's order too.

    scores = 0.0
    if not job.has_fused_attention:
        # The probabilities, and with dropout also its mask and its output.
        score_bytes = 2 * element_bytes + 1 if job.framework.has_dropout else element_bytes
        if job.attention == "eager":
            # The softmax is in fp32, and K and V are repeated for each query head.
            score_bytes += 4 if element_bytes < 4 else 0
            width = attention.qk_dim + attention.v_dim
            copies += element_bytes * tokens * (heads - kv_heads) * width
        scores = score_bytes * tokens * job.seq_len * heads
    return Activations(norm_inputs, 0, copies, output, scores)
