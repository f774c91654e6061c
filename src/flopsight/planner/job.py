"""`TrainingJob`: all that a prediction depends on, but for the parallel layout."""

from collections.abc import Mapping
from typing import NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.layout import AttentionKernel, JobSetup, ParallelLayout, RecomputePolicy
from flopsight.core.measures import Span, measure_of
from flopsight.core.peak import utilization
from flopsight.core.shape import Projection, TransformerShape
from flopsight.hardware.device import Device
from flopsight.planner.chip import Chip, describe_chip
from flopsight.planner.cluster import Cluster, Group, describe_cluster, place_group
from flopsight.planner.constants import FITTED, Constants
from flopsight.planner.frameworks import (
    DEFAULT_FRAMEWORK,
    FP32_STATE,
    HALF_STATE,
    Framework,
    StateBytes,
    find_framework,
)
from flopsight.planner.stages import Stage, split_stages

MOST_DEVICES, MOST_SEQUENCES = 2**20, 2**24
_USUAL_RECOMPUTED_SHARE = 0.5
_HOPPER = ("h100", "h200", "h800", "h20", "gh200")
# Tensor parallelism cuts experts only if that leaves each at least this wide.
_NARROWEST_EXPERT_PART = 2048
# The fullest rank of an expert-parallel group gets this much more than its share of the tokens.
# Real routing cost 8% to 20% over forced balance in Megatron's MoE model zoo.
_EXPERT_IMBALANCE = 1.1


class TrainingJob(NamedTuple):
    """A model, a batch of equal sequences, a cluster and the software that runs on it.

    If sequences are packed documents, `packed_keys` has the mean keys of a query under each mask.
    `recomputed_share` is of the layers, under the policy that recomputes some of them.
    """

    shape: TransformerShape
    seq_len: int
    global_batch: int
    num_devices: int
    chip: Chip
    cluster: Cluster
    framework: Framework
    attention: AttentionKernel
    has_cuda_graphs: bool
    constants: Constants
    packed_keys: Mapping[str, float] | None = None
    recomputed_share: float = _USUAL_RECOMPUTED_SHARE

    @property
    def has_fused_attention(self) -> bool:
        """Whether attention keeps its scores out of memory."""
        return self.attention not in ("eager", "fused-softmax")

    @property
    def partial_recompute(self) -> RecomputePolicy | None:
        """The framework's policy between none and full that saves memory on this model."""
        policy = self.framework.partial_recompute
        if policy == "modules" and not self.has_fused_attention:
            return "selective"
        # A dense layer's norms are fused with its matmuls, and cannot be recomputed alone.
        return "layers" if policy == "modules" and not self.shape.experts else policy

    def keys_per_query(self, mask: str) -> float:
        if self.packed_keys:
            return self.packed_keys[mask]
        return measure_of(mask, Span(self.seq_len)) / self.seq_len

    def state_bytes(self, layout: ParallelLayout) -> StateBytes:
        """Adapters train in fp32, and FSDP keeps fp32 shards of a model that came in 16 bits."""
        state = self.framework.state
        if self.shape.lora_rank or self.chip.element_bytes == 4:
            return FP32_STATE
        if state == HALF_STATE and layout.zero:
            return FP32_STATE._replace(reduced=state.reduced)
        # The loss scaler of fp16 needs fp32 gradients.
        return FP32_STATE if state == HALF_STATE and self.chip.dtype == "fp16" else state

    def mfu(self, flops_per_token: float, step_s: float, peak_flops_per_s: float) -> float:
        step_flops = flops_per_token * self.global_batch * self.seq_len
        return utilization(step_flops, step_s * self.num_devices, peak_flops_per_s) or 0

    def under_peak(self, peak_flops_per_s: float) -> "TrainingJob":
        """A peak that the user gives may be under the usual rate, as on a card with a power cap."""
        return self._replace(
            chip=self.chip.faster_by(min(1, peak_flops_per_s / self.chip.flops_per_s))
        )

    def stages(self, pp: int, vpp: int) -> tuple[Stage, ...]:
        return split_stages(self.shape, pp, vpp, self.framework.stage_split)

    def group(self, size: int, stride: int) -> Group:
        return place_group(self.cluster, self.constants, size, stride)

    def micro_batches(self, layout: ParallelLayout) -> int:
        """How many each replica runs in a step."""
        return -(-self.global_batch // (layout.dp * layout.micro_batch))

    def tokens(self, layout: ParallelLayout) -> float:
        """The tokens of a micro-batch on one device."""
        return layout.micro_batch * self.seq_len / layout.cp

    def stream_elements(self, layout: ParallelLayout) -> float:
        """A device's part of the residual stream. TP divides it only with sequence parallelism."""
        ways = layout.tp if layout.sequence_parallel else 1
        return self.tokens(layout) * self.shape.hidden / ways

    def rows(self, projection: Projection, layout: ParallelLayout) -> float:
        """The rows that one device multiplies by a projection."""
        tokens = self.tokens(layout)
        if projection.group == "experts":
            imbalance = _EXPERT_IMBALANCE if layout.ep > 1 else 1
            return tokens * projection.visits * imbalance * self.expert_tp(layout) / layout.tp
        if projection.split == "whole" and layout.sequence_parallel:
            return tokens / layout.tp
        return tokens

    def loss_logits(self, layout: ParallelLayout) -> float:
        """The logits that one device's loss works on."""
        ways = 1 if self.framework.gathers_logits else layout.tp
        return self.tokens(layout) * self.shape.logits / ways

    def layer_key(self, layout: ParallelLayout) -> tuple[int, ...]:
        """What a layer's time and memory depend on, but for recompute."""
        degrees = layout.tp, layout.cp, layout.ep, self.expert_tp(layout)
        return *degrees, layout.micro_batch, layout.sequence_parallel

    def expert_tp(self, layout: ParallelLayout) -> int:
        """How many ways tensor parallelism cuts each expert.

        Beside expert parallelism, narrow experts stay whole, and each rank routes its own tokens.
        """
        experts = self.shape.experts if layout.ep > 1 and layout.tp > 1 else None
        if experts is None:
            return layout.tp
        is_wide = experts.outputs // 2 >= _NARROWEST_EXPERT_PART * layout.tp
        has_ranks = (layout.dp * layout.cp) % layout.ep == 0
        return layout.tp if is_wide and has_ranks else 1

    def local_matrix(self, projection: Projection, layout: ParallelLayout) -> tuple[float, float]:
        """The inputs and the outputs of one device's part of a projection's matrix."""
        ways = self.expert_tp(layout) if projection.group == "experts" else layout.tp
        if projection.split == "outputs":
            return projection.inputs, projection.outputs / ways
        if projection.split == "inputs":
            return projection.inputs / ways, projection.outputs
        return projection.inputs, projection.outputs


def describe_job(
    shape: TransformerShape,
    device: Device,
    setup: JobSetup,
    *,
    dtype: str,
    seq_len: int,
    global_batch: int,
    num_devices: int,
) -> TrainingJob:
    """The job, with its framework's usual ways wherever `setup` says nothing."""
    if num_devices > MOST_DEVICES or global_batch > MOST_SEQUENCES:
        raise InputError(
            f"a plan takes up to {MOST_DEVICES:,} devices and {MOST_SEQUENCES:,} sequences in a "
            "step. Lower --num-devices or --global-batch."
        )
    framework = _framework_of(shape, setup)
    attention = setup.attention or framework.attention
    if attention == "flash3" and not device.id.startswith(_HOPPER):
        attention = "flash2"  # Its gains are from Hopper's own instructions.
    recomputed_share = _USUAL_RECOMPUTED_SHARE
    if setup.recompute == "layers" and setup.recomputed_layers:
        chunks = (setup.pp or 1) * (setup.vpp or 1)
        recomputed_share = min(1, setup.recomputed_layers * chunks / shape.layers)
    return TrainingJob(
        shape=shape,
        seq_len=seq_len,
        global_batch=global_batch,
        num_devices=num_devices,
        chip=describe_chip(device, dtype, attention),
        cluster=describe_cluster(device, setup),
        framework=framework,
        attention=attention,
        has_cuda_graphs=bool(setup.cuda_graphs),
        constants=FITTED,
        recomputed_share=recomputed_share,
    )


def _framework_of(shape: TransformerShape, setup: JobSetup) -> Framework:
    """Adapters are nearly always trained with transformers, which only has data parallelism."""
    framework = DEFAULT_FRAMEWORK
    if setup.framework:
        framework = find_framework(setup.framework)
    elif shape.lora_rank and setup.replica_devices * (setup.ep or 1) == 1 and not setup.vpp:
        framework = find_framework("transformers")
    if setup.fused_kernels is not None:
        framework = framework.with_fused_kernels(setup.fused_kernels)
    if setup.tp_overlap:
        framework = framework._replace(overlaps_tp="both")
    elif setup.tp_overlap is False and framework.overlaps_tp == "both":
        framework = framework._replace(overlaps_tp="backward")
    if setup.dp_overlap is False:
        framework = framework._replace(overlaps_dp="no")
    elif setup.dp_overlap and framework.overlaps_dp == "no":
        framework = framework._replace(overlaps_dp="backward")
    return framework
