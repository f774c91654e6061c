"""The collectives of data parallelism, by ZeRO stage, and how much of them the kernels hide."""

from typing import NamedTuple

from flopsight.core.layout import ParallelLayout
from flopsight.planner.job import TrainingJob
from flopsight.planner.layer_time import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, exposed_s
from flopsight.planner.stages import Stage
from flopsight.planner.weights import Weights, replicas


class ExposedCollectives(NamedTuple):
    """Seconds by part of the waterfall: in each micro-batch, and once in a step."""

    each_pass: dict[str, float]
    once: dict[str, float]


class WeightTraffic:
    """The collectives of one stage's `weights`, of which `outer` are the embedding and the head.

    They go a layer at a time, beside one micro-batch's kernels.
    """

    def __init__(
        self,
        job: TrainingJob,
        layout: ParallelLayout,
        stage: Stage,
        weights: Weights,
        outer: Weights,
    ) -> None:
        self._job, self._layout, self._weights = job, layout, weights
        dense_ranks, expert_ranks = replicas(job, layout)
        self._dense_group = job.group(dense_ranks, layout.tp)
        self._expert_group = job.group(expert_ranks, layout.ep * job.expert_tp(layout))
        self._messages = max(1, sum(stage.layers))
        # Nothing hides the first message going forward or the last going back: the embedding's.
        self._bare_share = 1 / (self._messages + 1)
        if stage.has_embedding and weights.total:
            embedding_share = outer.dense / weights.total / (1 + stage.has_head)
            self._bare_share = max(self._bare_share, embedding_share)

    def exposed(self, forward_s: float, backward_s: float) -> ExposedCollectives:
        """What they add to a stage whose passes take so long."""
        job, layout, weights = self._job, self._layout, self._weights
        gradient_bytes = job.state_bytes(layout).reduced
        scatter_s = self._ring_s(weights.trained_dense, weights.trained_experts, gradient_bytes)
        if layout.zero == 3 and layout.pp == 1:
            return ExposedCollectives(self._fsdp(scatter_s, forward_s, backward_s), {})
        if layout.zero and job.framework.scatters_gradients:
            gradients = {REDUCE_SCATTER: self._unhidden_s(scatter_s, backward_s)}
        else:
            gradients = {ALL_REDUCE: self._unhidden_s(2 * scatter_s, backward_s)}
        if layout.zero == 0:
            return ExposedCollectives({}, gradients)

        weight_bytes = job.chip.element_bytes
        gather_s = self._ring_s(weights.trained_dense, weights.trained_experts, weight_bytes)
        if job.framework.overlaps_dp == "both":
            gather_s = self._unhidden_s(gather_s, forward_s)
        if layout.zero == 2 and layout.pp == 1:
            return ExposedCollectives(gradients, {ALL_GATHER: gather_s})
        # In a pipeline, sharded weights and gradients stay whole for all of a step's micro-batches.
        return ExposedCollectives({}, {ALL_GATHER: gather_s, **gradients})

    def _fsdp(self, scatter_s: float, forward_s: float, backward_s: float) -> dict[str, float]:
        """FSDP gathers the weights for each pass, and scatters the gradients after each."""
        weights = self._weights
        gather_s = self._ring_s(weights.dense, weights.experts, self._job.chip.element_bytes)
        in_backward_s = self._unhidden_s(gather_s + scatter_s, backward_s)
        gather_share = gather_s / (gather_s + scatter_s) if gather_s else 0
        return {
            ALL_GATHER: self._unhidden_s(gather_s, forward_s) + gather_share * in_backward_s,
            REDUCE_SCATTER: (1 - gather_share) * in_backward_s,
        }

    def _ring_s(self, dense: float, experts: float, element_bytes: int) -> float:
        """The time to gather or to scatter so many dense weights and experts' weights."""
        seconds = 0.0
        for group, elements in ((self._dense_group, dense), (self._expert_group, experts)):
            if elements:
                seconds += self._messages * group.gather_s(
                    elements * element_bytes / self._messages
                )
        return seconds

    def _unhidden_s(self, collectives_s: float, kernels_s: float) -> float:
        if self._job.framework.overlaps_dp == "no":
            return collectives_s
        bare_s = collectives_s * self._bare_share
        return bare_s + exposed_s(self._job, collectives_s - bare_s, kernels_s)
