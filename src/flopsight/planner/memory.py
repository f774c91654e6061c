"""The memory that a layout needs on its fullest device, and whether that fits."""

from typing import NamedTuple

from flopsight.core.layout import Fit, ParallelLayout
from flopsight.core.shape import LayerShape
from flopsight.planner.activations import Activations, kept_bytes, layer_activations, norm_bytes
from flopsight.planner.job import TrainingJob
from flopsight.planner.stages import Stage
from flopsight.planner.weights import (
    Weights,
    layer_weights,
    outer_weights,
    replicas,
    stage_weights,
)

# What the allocator reserves beyond each byte that is allocated, as fitted to the runs of
# MooreThreads/SimuMax@4dcaae5. Activations are freed in the reverse of their order, so their blocks
# are reused well, unless a pipeline mixes micro-batches. Large, brief tensors get their own blocks.
_ACTIVATION_SLACK = 0.06
_PIPELINED_ACTIVATION_SLACK = 0.25
_BRIEF_SLACK = 0.58
# The CUDA context, the libraries' workspaces and NCCL (ai-dynamo/aiconfigurator@095f58a51). A small
# card loads less, so it is at most a twentieth of the card.
_OUTSIDE_ALLOCATOR_BYTES = 3.9e9
_MOST_OUTSIDE_SHARE = 0.05
# Fujii et al. (arXiv:2411.06465) saw none of 454 runs fail with an estimate under this share.
_SAFE_SHARE = 0.8
# Megatron's buffers for the gathered residual stream and its gradient.
_STREAM_BUFFERS = 4


class MemoryUse(NamedTuple):
    """The bytes that one device of a pipeline `stage` has allocated at some moment of a step.

    `buffers` are gathered weights, a layer's gradients and its recomputed activations. `slack` is
    what the allocator holds beyond all those.
    """

    weights: float
    gradients: float
    optimizer: float
    activations: float
    logits: float
    buffers: float
    slack: float
    stage: int

    @property
    def allocated(self) -> float:
        state = self.weights + self.gradients + self.optimizer
        return state + self.activations + self.logits + self.buffers

    @property
    def reserved(self) -> float:
        return self.allocated + self.slack


def used_bytes(memory: MemoryUse, capacity_bytes: float | None) -> float:
    """What `nvidia-smi` would show."""
    return memory.reserved + _outside_bytes(capacity_bytes)


def _outside_bytes(capacity_bytes: float | None) -> float:
    return min(_OUTSIDE_ALLOCATOR_BYTES, _MOST_OUTSIDE_SHARE * (capacity_bytes or float("inf")))


def judge_fit(memory: MemoryUse, capacity_bytes: float | None) -> Fit:
    """Where the capacity is not known, nothing is sure to fit and nothing is ruled out."""
    if capacity_bytes is None:
        return "tight"
    if memory.reserved <= _SAFE_SHARE * capacity_bytes:
        return "yes"
    return "tight" if used_bytes(memory, capacity_bytes) <= capacity_bytes else "no"


class _Layer(NamedTuple):
    """A kind of layer on one device: its weights, and its activations for one micro-batch."""

    weights: Weights
    activations: Activations
    kept_bytes: float


class MemoryCounter:
    """Counts one job's memory under any layout. It keeps each layer's for the next layout."""

    def __init__(self, job: TrainingJob) -> None:
        self.job = job
        self._layers: dict[object, list[_Layer]] = {}
        self._state_bytes_of_all: dict[object, tuple[float, float, float]] = {}

    def peak(self, layout: ParallelLayout) -> MemoryUse:
        """The most that any device allocates, with the slack up to the most that any reserves."""
        job = self.job
        stages = job.stages(layout.pp, layout.vpp)
        layers = self._layers_of(layout)
        moments = [each for stage in stages for each in _moments(job, layout, stage, layers)]
        fullest = max(moments, key=lambda memory: memory.allocated)
        reserved = max(memory.reserved for memory in moments)
        return fullest._replace(slack=reserved - fullest.allocated)

    def surely_overflows(self, layout: ParallelLayout) -> bool:
        """A quick test, by the mean stage's state and the first stage's activations alone."""
        job = self.job
        if job.chip.capacity_bytes is None:
            return False
        layers = self._layers_of(layout)
        key = layout.dp, layout.tp, layout.pp, layout.cp, layout.ep, layout.zero
        if key not in self._state_bytes_of_all:
            (whole,) = job.stages(1, 1)
            outer = outer_weights(job, whole, layout)
            weights = stage_weights(outer, [layer.weights for layer in layers], whole)
            self._state_bytes_of_all[key] = _state_bytes(job, layout, weights)
        weight_bytes, gradients, optimizer = self._state_bytes_of_all[key]
        first = job.stages(layout.pp, layout.vpp)[0]
        activations = _activation_bytes(job, layout, first, layers)
        if _makes_gradients_anew(job, layout):
            activations = max(0, activations - gradients / layout.pp)
        # The first stage may hold a layer fewer than the mean.
        share = min(1 / layout.pp, sum(first.layers) / job.shape.layers)
        least_bytes = share * (weight_bytes + gradients + optimizer) + activations
        least_bytes += _slack(job, layout, activations, 0)
        return least_bytes + _outside_bytes(job.chip.capacity_bytes) > job.chip.capacity_bytes

    def _layers_of(self, layout: ParallelLayout) -> list[_Layer]:
        job = self.job
        key = job.layer_key(layout), layout.recompute
        if key not in self._layers:
            plain_key = key[0], "none"
            if plain_key not in self._layers:
                self._layers[plain_key] = [_plain_layer(job, k, layout) for k in job.shape.kinds]
            self._layers[key] = [
                _Layer(weights, saved, kept_bytes(job, saved, layout))
                for weights, saved, _ in self._layers[plain_key]
            ]
        return self._layers[key]


def _plain_layer(job: TrainingJob, kind: LayerShape, layout: ParallelLayout) -> _Layer:
    """A layer with no recompute."""
    saved = layer_activations(job, kind, layout)
    return _Layer(layer_weights(job, kind, layout), saved, sum(saved))


def _moments(
    job: TrainingJob, layout: ParallelLayout, stage: Stage, layers: list[_Layer]
) -> list[MemoryUse]:
    """A stage's memory in the backward pass of the loss, of its top layer and of the embedding."""
    shape, element_bytes = job.shape, job.chip.element_bytes
    outer = outer_weights(job, stage, layout)
    weights = stage_weights(outer, [layer.weights for layer in layers], stage)
    weight_bytes, gradients, optimizer = _state_bytes(job, layout, weights)
    held = [layer for layer, count in zip(layers, stage.layers, strict=True) if count]
    activations = _activation_bytes(job, layout, stage, layers)

    # A weight's gradient is made whole, before it is added to the total or scattered.
    layer_gradients = element_bytes * max((each.weights.trained_dense for each in held), default=0)
    table_bytes = element_bytes * shape.hidden * shape.logits / layout.tp
    lasting = _lasting_buffers(job, layout, held, outer)
    if job.framework.has_megatron_layers:
        # Transformer Engine gives autograd a dummy gradient of each shape, and keeps it.
        lasting += layer_gradients + (table_bytes if stage.has_head and shape.trains_head else 0)
        layer_gradients = 0
    first_gradients = 0 if _makes_gradients_anew(job, layout) else gradients

    def moment(gradients: float, activations: float, logits: float, brief: float) -> MemoryUse:
        slack = _slack(job, layout, activations, logits + lasting + brief)
        state = weight_bytes, gradients, optimizer
        return MemoryUse(*state, activations, logits, lasting + brief, slack, stage.position)

    working = max((_working_bytes(job, layer) for layer in held), default=0)
    moments = [moment(first_gradients, activations, 0, layer_gradients + working)]
    if stage.has_head:
        moments.append(moment(first_gradients, activations, _loss_bytes(job, layout), 0))
    if not job.framework.has_megatron_layers:
        tables = _extra_embedding_gradients(job, layout, stage)
        moments.append(moment(gradients, 0, 0, tables * table_bytes))
    return moments


def _extra_embedding_gradients(job: TrainingJob, layout: ParallelLayout, stage: Stage) -> int:
    """How many gradients of the embedding exist at the end of a pass, beside the one that stays."""
    if not (stage.has_embedding and job.shape.trains_embedding):
        return 0
    # A tied table has the head's gradient, the embedding's, and their sum.
    made = 3 if job.shape.is_tied and stage.has_head else 1
    return made - 1 if _makes_gradients_anew(job, layout) else made


def _activation_bytes(
    job: TrainingJob, layout: ParallelLayout, stage: Stage, layers: list[_Layer]
) -> float:
    kept = 0.0
    for layer, count in zip(layers, stage.layers, strict=True):
        kept += count * layer.kept_bytes
    return kept * _micro_batches_in_flight(job, layout, stage)


def _lasting_buffers(
    job: TrainingJob, layout: ParallelLayout, held: list[_Layer], outer: Weights
) -> float:
    elements = 0.0
    if job.framework.has_megatron_layers:
        elements += _STREAM_BUFFERS * job.tokens(layout) * job.shape.hidden
    if layout.zero == 3 and layout.pp == 1:
        # The layer that runs, the one that is prefetched, and the embedding and the head.
        elements += 2 * max((layer.weights.total for layer in held), default=0) + outer.total
    return job.chip.element_bytes * elements


def _working_bytes(job: TrainingJob, layer: _Layer) -> float:
    """What a layer's backward pass adds: what it recomputes, and its widest tensor's gradients."""
    saved = layer.activations
    gradients = 0 if job.framework.fuses_activation else saved.matmul_outputs / 2
    return sum(saved) - layer.kept_bytes + max(gradients, saved.scores)


def _loss_bytes(job: TrainingJob, layout: ParallelLayout) -> float:
    """The logits, and what the last norm keeps."""
    loss_bytes = job.loss_logits(layout) * job.shape.head_passes * job.framework.loss.held
    if not job.framework.has_megatron_layers:
        head_input = job.chip.element_bytes if job.shape.trains_head else 0
        norm = norm_bytes(job, job.shape.kinds[-1].has_rms_norm)
        loss_bytes += job.stream_elements(layout) * (norm + head_input)
    if layout.schedule == "gpipe":
        loss_bytes *= job.micro_batches(layout)
    return loss_bytes


def _slack(job: TrainingJob, layout: ParallelLayout, activations: float, brief: float) -> float:
    if job.framework.expands_segments:
        return _ACTIVATION_SLACK * (activations + brief)
    share = _PIPELINED_ACTIVATION_SLACK if layout.pp > 1 else _ACTIVATION_SLACK
    return share * activations + _BRIEF_SLACK * brief


def _makes_gradients_anew(job: TrainingJob, layout: ParallelLayout) -> bool:
    """Whether no gradient exists as the backward pass begins."""
    has_buckets = layout.zero == 0 and layout.dp > 1
    return job.framework.frees_gradients and job.micro_batches(layout) == 1 and not has_buckets


def _micro_batches_in_flight(job: TrainingJob, layout: ParallelLayout, stage: Stage) -> float:
    """How many micro-batches' activations a stage holds at once, for all of its layers.

    Under 1F1B, stage i runs pp − i forward passes before its first backward. Interleaving runs
    (pp − i − 1)·2 + (vpp − 1)·pp + 1 chunks (Megatron-LM's `get_pp_rank_microbatches`).
    """
    micro_batches = job.micro_batches(layout)
    stages_after = layout.pp - stage.position - 1
    if layout.schedule == "gpipe":
        return micro_batches
    if layout.vpp == 1:
        return min(micro_batches, stages_after + 1)
    chunks = 2 * stages_after + (layout.vpp - 1) * layout.pp + 1
    return min(micro_batches, chunks / layout.vpp)


def _state_bytes(
    job: TrainingJob, layout: ParallelLayout, weights: Weights
) -> tuple[float, float, float]:
    """The bytes of the weights, the gradients and the optimizer's state."""
    state, element_bytes = job.state_bytes(layout), job.chip.element_bytes
    dense_ranks, expert_ranks = replicas(job, layout)
    trained, frozen = weights.trained, weights.total - weights.trained
    trained_shard = weights.trained_dense / dense_ranks + weights.trained_experts / expert_ranks
    frozen_shard = weights.dense / dense_ranks + weights.experts / expert_ranks - trained_shard

    optimizer = state.optimizer * (trained_shard if layout.zero else trained)
    gradients = state.gradient * trained
    if layout.zero >= 2 and layout.pp == 1:
        gradients = state.gradient * trained_shard
    if layout.zero == 3:
        weight_bytes = state.weight * trained_shard + element_bytes * frozen_shard
        if layout.pp > 1:
            weight_bytes += element_bytes * weights.total
    elif layout.zero and state.weight > element_bytes and not frozen:
        # The fp32 weights are the sharded master copy.
        weight_bytes = element_bytes * weights.total + state.weight * trained_shard
    else:
        weight_bytes = state.weight * trained + element_bytes * frozen
    return weight_bytes, gradients, optimizer
