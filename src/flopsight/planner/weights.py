"""The parameters that one device holds, before ZeRO shards them."""

from typing import NamedTuple

from flopsight.core.layout import ParallelLayout
from flopsight.core.shape import LayerShape
from flopsight.planner.job import TrainingJob
from flopsight.planner.stages import Stage


class Weights(NamedTuple):
    """Counts of parameters. Experts are apart, since fewer ranks hold a copy of each.

    `dense` and `experts` are all of them, and the trained ones are among those.
    """

    dense: float = 0
    experts: float = 0
    trained_dense: float = 0
    trained_experts: float = 0

    @property
    def total(self) -> float:
        return self.dense + self.experts

    @property
    def trained(self) -> float:
        return self.trained_dense + self.trained_experts


def layer_weights(job: TrainingJob, layer: LayerShape, layout: ParallelLayout) -> Weights:
    dense: float = layer.other_params
    experts = adapters = 0.0
    for projection in layer.projections:
        inputs, outputs = job.local_matrix(projection, layout)
        if projection.group == "experts":
            experts += inputs * outputs * projection.copies / layout.ep
        else:
            dense += inputs * outputs
        adapted_outputs = outputs * projection.adapted_outputs / projection.outputs
        adapters += job.shape.lora_rank * (projection.adapters * inputs + adapted_outputs)
    if layer.is_frozen or job.shape.lora_rank:
        return Weights(dense + adapters, experts, trained_dense=adapters)
    return Weights(dense, experts, dense, experts)


def outer_weights(job: TrainingJob, stage: Stage, layout: ParallelLayout) -> Weights:
    """A stage's embedding and head. In a pipeline, a tied embedding is held at both ends."""
    shape = job.shape
    embedding = shape.embedding_params / layout.tp if stage.has_embedding else 0
    head = shape.hidden * shape.logits / layout.tp if stage.has_head else 0
    if shape.is_tied and stage.has_embedding:
        head = 0
    trained = (embedding if shape.trains_embedding else 0) + (head if shape.trains_head else 0)
    return Weights(dense=embedding + head, trained_dense=trained)


def stage_weights(outer: Weights, layers: list[Weights], stage: Stage) -> Weights:
    dense, experts, trained_dense, trained_experts = outer
    for weights, count in zip(layers, stage.layers, strict=True):
        dense += count * weights.dense
        experts += count * weights.experts
        trained_dense += count * weights.trained_dense
        trained_experts += count * weights.trained_experts
    return Weights(dense, experts, trained_dense, trained_experts)


def replicas(job: TrainingJob, layout: ParallelLayout) -> tuple[int, int]:
    """How many ranks hold a copy of each dense weight, and how many of each expert's."""
    dense = layout.dp * layout.cp
    return dense, max(1, dense * layout.tp // (layout.ep * job.expert_tp(layout)))
