"""The time that one layer, or the head, takes on one device for one micro-batch.

Bytes are counted for 16-bit activations, as each kernel's reads plus its writes.
"""

from typing import NamedTuple

from flopsight.core.kernel_classes import ATTENTION, MATMUL
from flopsight.core.layout import ParallelLayout, RecomputePolicy
from flopsight.core.shape import Attention, LayerShape, Projection
from flopsight.planner.job import TrainingJob
from flopsight.reports.waterfall_parts import COMM, MEMORY, RECOMPUTE

NORM, SOFTMAX, ELEMENTWISE = MEMORY["norm"], MEMORY["softmax"], MEMORY["elementwise"]
QUANTIZE, ROUTING = MEMORY["quantize"], MEMORY["routing"]
ALL_REDUCE, ALL_GATHER = COMM["all-reduce"], COMM["all-gather"]
REDUCE_SCATTER, ALL_TO_ALL = COMM["reduce-scatter"], COMM["all-to-all"]
SEND_RECV = COMM["send-recv"]


class _Traffic(NamedTuple):
    """The bytes that an operation moves for each element, and the calls that the host makes."""

    forward: float
    backward: float
    calls: float = 1


_FUSED_NORM = _Traffic(4, 10)
# A cast to fp32, a square, a mean, a product, a cast back and the weight's product.
_EAGER_NORM = _Traffic(36, 80, calls=2)
_RESIDUAL = _Traffic(6, 6)
_DROPOUT = _Traffic(1, 5, calls=0)
_PLAIN_ACTIVATION = _Traffic(4, 6)
_FUSED_GATE = _Traffic(6, 10)
_EAGER_GATE = _Traffic(10, 18, calls=2)
# For each element of Q and K, with the copies that put them in the kernel's order.
_FUSED_ROPE = _Traffic(6, 8, calls=2)
_EAGER_ROPE = _Traffic(24, 28, calls=3)
# For each score: its write, a softmax, a dropout with its mask, and its read. A fused softmax reads
# only the causal half. Eager attention also scales and masks them in kernels of their own.
_SCORES = {"fused-softmax": _Traffic(12, 13, calls=3), "eager": _Traffic(21, 23, calls=4)}
# For each element that goes to an expert: a gather on the way there, and a scatter on the way back.
_PERMUTATION = _Traffic(8, 10, calls=12)
# A read that writes both orders in 8 bits: of the input, and then of the output's gradient.
_QUANTIZE = _Traffic(4, 4, calls=0.5)
# An adapter's output is written, scaled and added to the layer's own.
_ADAPTER_OUTPUT = _Traffic(12, 10, calls=2)
# A recurrence runs in chunks of small matmuls, at about this share of attention's rate.
_SCAN_SHARE = 0.1
# Fused attention loses the tiles on its diagonal and its prologue: about this many keys' worth.
_WASTED_KEYS = 256
# The kernels are built for heads of 128. A head's softmax costs as much as this much more width.
_SOFTMAX_WIDTH = 32
# A collective costs the host about as much as this many modules.
_COLLECTIVE_CALLS = 2
# With CUDA graphs, the host's work for a layer falls to about this share.
_GRAPHED_HOST_SHARE = 0.25


class LayerTime:
    """The seconds of each part of the waterfall in each pass, and the host's calls in one pass."""

    def __init__(self, job: TrainingJob) -> None:
        self.forward: dict[str, float] = {}
        self.backward: dict[str, float] = {}
        self.calls = 0.0
        self.has_backward = True
        # The bytes above are for 16-bit elements.
        chip = job.chip
        self._byte_s = chip.element_bytes / 2 / (job.constants.memory_share * chip.bytes_per_s)

    def add(self, part: str, forward_s: float, backward_s: float, calls: float = 0) -> None:
        self.forward[part] = self.forward.get(part, 0.0) + forward_s
        self.backward[part] = self.backward.get(part, 0.0) + backward_s
        self.calls += calls

    def stream(self, part: str, elements: float, traffic: _Traffic, repeats: int = 1) -> None:
        """Add a memory-bound operation."""
        seconds = elements * repeats * self._byte_s
        self.add(
            part, traffic.forward * seconds, traffic.backward * seconds, traffic.calls * repeats
        )


class PassTimes(NamedTuple):
    """A layer's totals. `backward_s` includes `recompute_s`, and `host_s` is of both passes."""

    forward_s: float
    backward_s: float
    recompute_s: float
    host_s: float


def pass_times(job: TrainingJob, time: LayerTime, recompute: RecomputePolicy) -> PassTimes:
    forward_s = sum(time.forward.values())
    recompute_s, passes = 0.0, 1.0
    if time.has_backward and forward_s:
        recompute_s = _recompute_s(job, time, forward_s, recompute)
        # The backward pass makes two calls for each of the forward's, and recompute some once more.
        passes = 3 + recompute_s / forward_s
    host_s = passes * time.calls * job.constants.host_call_s
    if job.has_cuda_graphs:
        host_s *= _GRAPHED_HOST_SHARE
    return PassTimes(forward_s, sum(time.backward.values()) + recompute_s, recompute_s, host_s)


def part_seconds(time: LayerTime, times: PassTimes) -> dict[str, float]:
    """Both passes by part of the waterfall."""
    parts = {part: seconds + time.backward[part] for part, seconds in time.forward.items()}
    return {**parts, RECOMPUTE: times.recompute_s}


def _recompute_s(
    job: TrainingJob, time: LayerTime, forward_s: float, recompute: RecomputePolicy
) -> float:
    def seconds(*parts: str) -> float:
        return sum(time.forward.get(part, 0) for part in parts)

    if recompute == "none":
        return 0
    if recompute == "full":
        return forward_s
    if recompute == "layers":
        return forward_s * job.recomputed_share
    if recompute == "selective":
        return seconds(ATTENTION, SOFTMAX)
    if recompute == "modules":
        return seconds(NORM, ELEMENTWISE) / 2
    return seconds(MATMUL) / 2 + seconds(NORM, ELEMENTWISE, QUANTIZE, SOFTMAX, ALL_GATHER)


def layer_time(job: TrainingJob, layer: LayerShape, layout: ParallelLayout) -> LayerTime:
    """It depends on the layout's tp, cp, ep, micro-batch and sequence parallelism alone."""
    time = LayerTime(job)
    tokens = job.tokens(layout)
    for projection in layer.projections:
        _add_projection(time, job, projection, layout, layer.is_frozen)
    if layer.attention:
        _add_attention(time, job, layer.attention, layout)
    if layer.scan_flops:
        scan_s = tokens * layer.scan_flops / layout.tp / job.chip.attention_flops_per_s
        time.add(ATTENTION, scan_s / _SCAN_SHARE, 2.5 * scan_s / _SCAN_SHARE, calls=4)

    stream = job.stream_elements(layout)
    norm = _EAGER_NORM if layer.has_rms_norm and not job.framework.fuses_norm else _FUSED_NORM
    time.stream(NORM, stream, norm, layer.branches)
    time.stream(ELEMENTWISE, stream, _RESIDUAL, layer.branches)
    if job.framework.has_dropout:
        time.stream(ELEMENTWISE, stream, _DROPOUT, layer.branches)
    if layer.experts:
        _add_routing(time, job, layer.experts, layout)
    if layout.tp > 1:
        _add_tensor_parallel(time, job, layout, layer.branches)
    if layer.is_frozen:
        time.backward = dict.fromkeys(time.backward, 0.0)
        time.has_backward = False
    return time


def _add_projection(
    time: LayerTime, job: TrainingJob, projection: Projection, layout: ParallelLayout, frozen: bool
) -> None:
    chip, framework = job.chip, job.framework
    inputs, outputs = job.local_matrix(projection, layout)
    tokens = job.rows(projection, layout)
    copies = projection.copies / layout.ep if projection.group == "experts" else 1
    is_quantized = chip.is_quantized and projection.group != "router"
    rate = chip.flops_per_s if is_quantized else chip.wide_flops_per_s
    matmul_s = copies * chip.matmul_s(tokens / copies, outputs, inputs, rate)
    matmul_s /= job.constants.matmul_share
    is_trained = not (frozen or job.shape.lora_rank)
    time.add(MATMUL, matmul_s, matmul_s * (2 if is_trained else 1), calls=1)

    if is_trained:
        _add_accumulation(time, job, copies * inputs * outputs)
    if is_quantized:
        traffic = _QUANTIZE._replace(forward=_QUANTIZE.forward * inputs / outputs)
        time.stream(QUANTIZE, tokens * outputs, traffic)
    if projection.adapters:
        # A reads the input once in each pass, and the input's gradient is written and added to.
        time.stream(ELEMENTWISE, tokens * inputs, _Traffic(2, 10), projection.adapters)
        adapted = outputs * projection.adapted_outputs / projection.outputs / projection.adapters
        time.stream(ELEMENTWISE, tokens * adapted, _ADAPTER_OUTPUT, projection.adapters)
    if projection.is_gated:
        gate = _FUSED_GATE if framework.fuses_activation else _EAGER_GATE
        time.stream(ELEMENTWISE, tokens * outputs / 2, gate)
    elif projection.feeds_activation:
        time.stream(ELEMENTWISE, tokens * outputs, _PLAIN_ACTIVATION)


def _add_accumulation(time: LayerTime, job: TrainingJob, weights: float) -> None:
    """Adding a micro-batch's gradient to the running total, which is read and written."""
    total_bytes = 2 * job.framework.state.gradient
    if job.framework.has_megatron_layers:
        # The matmul's own write is replaced, and the traffic is partly hidden behind its FLOPs.
        moved = job.chip.traffic_weight * (total_bytes - 2)
    else:
        moved = 2 + total_bytes
    time.stream(ELEMENTWISE, weights, _Traffic(0, moved, calls=0))


def _add_attention(
    time: LayerTime, job: TrainingJob, attention: Attention, layout: ParallelLayout
) -> None:
    tokens, heads = job.tokens(layout), attention.heads / layout.tp
    kv_heads = max(1, attention.kv_heads / layout.tp)
    width = attention.qk_dim + attention.v_dim
    if job.has_fused_attention:
        keys = job.keys_per_query(attention.mask) + _WASTED_KEYS
        padded_width = (width + 2 * _SOFTMAX_WIDTH) * 256 / (256 + 2 * _SOFTMAX_WIDTH)
        is_portable = job.attention in ("flash1", "flash2", "sdpa")
        share = job.constants.flash2_share if is_portable else job.constants.native_attention_share
        rate = share * job.chip.attention_flops_per_s
        forward_s = 2 * tokens * keys * heads * padded_width / rate
        # The backward pass computes the scores again: five matmuls for the forward's two.
        time.add(ATTENTION, forward_s, 2.5 * forward_s, calls=2)
    else:
        scores = tokens * job.seq_len * heads
        rate = job.constants.matmul_share * job.chip.wide_flops_per_s
        forward_s = 2 * scores * width / rate
        time.add(ATTENTION, forward_s, 2 * forward_s)
        time.stream(SOFTMAX, scores, _SCORES[job.attention])
    rope = _FUSED_ROPE if job.framework.fuses_rope else _EAGER_ROPE
    queries_and_keys = tokens * (heads + kv_heads) * attention.qk_dim
    time.stream(ELEMENTWISE, queries_and_keys, rope)
    if attention.has_qk_norm:
        norm = _FUSED_NORM if job.framework.fuses_norm else _EAGER_NORM
        time.stream(NORM, queries_and_keys / 2, norm, repeats=2)

    if layout.cp > 1:
        # In a ring, each of the cp − 1 hops of K and V hides behind one block of the attention.
        # The backward pass sends their gradients too.
        group = job.group(layout.cp, layout.tp)
        kv_bytes = job.chip.element_bytes * tokens * kv_heads * width
        ring_s = (layout.cp - 1) * group.send_s(kv_bytes)
        window_s = forward_s * (layout.cp - 1) / layout.cp
        time.add(
            SEND_RECV,
            exposed_s(job, ring_s, window_s),
            exposed_s(job, 2 * ring_s, 2.5 * window_s),
            calls=_COLLECTIVE_CALLS * (layout.cp - 1),
        )
        # Each block's output is rescaled and added to the total, in fp32.
        outputs = tokens * heads * attention.v_dim * (layout.cp - 1)
        time.stream(ELEMENTWISE, outputs, _Traffic(10, 10, calls=0))


def _add_routing(
    time: LayerTime, job: TrainingJob, experts: Projection, layout: ParallelLayout
) -> None:
    """Sorting the tokens by expert, and the all-to-alls to the experts and back in each pass."""
    elements = job.rows(experts, layout) * experts.inputs
    time.stream(ROUTING, elements, _PERMUTATION)
    if layout.ep > 1:
        expert_tp = job.expert_tp(layout)
        group = job.group(layout.ep, expert_tp)
        sent_bytes = job.chip.element_bytes * elements / expert_tp
        pass_s = 2 * group.all_to_all_s(sent_bytes, experts.visits)
        time.add(ALL_TO_ALL, pass_s, pass_s, calls=2 * _COLLECTIVE_CALLS)


def _add_tensor_parallel(
    time: LayerTime, job: TrainingJob, layout: ParallelLayout, branches: int
) -> None:
    """Each branch all-reduces its output going forward, and its input's gradient going back.

    Sequence parallelism makes each an all-gather and a reduce-scatter, and gathers the input again
    for the weight's gradient (Korthikanti et al., arXiv:2205.05198).
    """
    stream_bytes = job.chip.element_bytes * job.tokens(layout) * job.shape.hidden
    gather_s = branches * job.group(layout.tp, 1).gather_s(stream_bytes)
    overlap = job.framework.overlaps_tp
    matmuls_s = time.forward[MATMUL]

    def unhidden_s(matmul_s: float, collective_s: float, is_overlapped: bool) -> float:
        return exposed_s(job, collective_s, matmul_s) if is_overlapped else collective_s

    calls = _COLLECTIVE_CALLS * branches
    if not layout.sequence_parallel:
        backward_s = unhidden_s(matmuls_s / 2, 2 * gather_s, overlap != "no")
        time.add(ALL_REDUCE, 2 * gather_s, backward_s, calls / 2)
        return
    # Cut into tp pieces, all but one of a collective can run beside the matmul of another piece.
    pipelined_s = gather_s / layout.tp + unhidden_s(
        matmuls_s / 2, gather_s * (1 - 1 / layout.tp), overlap == "both"
    )
    hidden_s = unhidden_s(matmuls_s / 2, gather_s, overlap != "no")
    regathers = job.framework.overlaps_tp != "no"
    time.add(ALL_GATHER, pipelined_s, pipelined_s + (hidden_s if regathers else 0), calls)
    time.add(REDUCE_SCATTER, pipelined_s, hidden_s, calls)


def head_time(job: TrainingJob, layout: ParallelLayout) -> LayerTime:
    """The head and the loss. They stay in 16 bits or more, and are never recomputed."""
    time = LayerTime(job)
    shape = job.shape
    tokens, logits = job.tokens(layout), shape.logits / layout.tp
    for _ in range(shape.head_passes if logits else 0):
        matmul_s = job.chip.matmul_s(tokens, logits, shape.hidden, job.chip.wide_flops_per_s)
        matmul_s /= job.constants.matmul_share
        time.add(MATMUL, matmul_s, matmul_s * (2 if shape.trains_head else 1), calls=2)
        moved = job.framework.loss.moved
        time.stream(SOFTMAX, job.loss_logits(layout), _Traffic(moved / 2, moved / 2, calls=6))
        if job.framework.gathers_logits:
            all_bytes = job.chip.element_bytes * tokens * shape.logits
            time.add(ALL_GATHER, job.group(layout.tp, 1).gather_s(all_bytes), 0)
        if shape.trains_head:
            _add_accumulation(time, job, logits * shape.hidden)
        if layout.tp > 1:
            _add_tensor_parallel(time, job, layout, branches=1)
    return time


def exposed_s(job: TrainingJob, collective_s: float, window_s: float) -> float:
    """What a collective adds to the kernels that run beside it for `window_s`."""
    hidden_s = min(collective_s, window_s)
    return collective_s - hidden_s + job.constants.overlap_cost * hidden_s
