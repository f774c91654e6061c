"""The time of a whole step: the pipeline's schedule, data parallelism and the optimizer."""

from collections import defaultdict
from typing import NamedTuple

from flopsight.core.layout import ParallelLayout
from flopsight.planner.data_parallel import WeightTraffic
from flopsight.planner.job import TrainingJob
from flopsight.planner.layer_time import (
    SEND_RECV,
    LayerTime,
    PassTimes,
    exposed_s,
    head_time,
    layer_time,
    part_seconds,
    pass_times,
)
from flopsight.planner.stages import Stage
from flopsight.planner.weights import (
    Weights,
    layer_weights,
    outer_weights,
    replicas,
    stage_weights,
)
from flopsight.reports.waterfall_parts import BUBBLE, LAUNCH, MEMORY

OPTIMIZER = MEMORY["optimizer"]
# For each parameter that a rank updates: a read for the gradient's norm, Adam's reads and writes of
# the master weight and both moments, the copy to 16 bits, and the gradient's zeroing.
_OPTIMIZER_BYTES = 4 + 28 + 6 + 4
# The host's time and the device's do not simply overlap: each varies, and collectives and reads of
# values make one wait for the other. Their p-norm is the larger, with a soft corner.
_HOST_NORM = 10


class _StageTime(NamedTuple):
    """One stage's seconds for each micro-batch, and once in a step, by part of the waterfall.

    `kernels_s` is the layers' and the head's own time, which `each_pass` does not repeat.
    """

    kernels_s: float
    each_pass: dict[str, float]
    once: dict[str, float]

    @property
    def pass_s(self) -> float:
        return self.kernels_s + sum(self.each_pass.values())


class _Block(NamedTuple):
    """A kind of layer or the head, with its time and its weights on one device."""

    time: LayerTime
    totals: PassTimes
    weights: Weights


class StepTimer:
    """Predicts one job's step under any layout. It keeps each layer's time for the next layout."""

    def __init__(self, job: TrainingJob) -> None:
        self.job = job
        self._layers: dict[object, list[tuple[LayerTime, Weights]]] = {}
        self._blocks: dict[object, list[_Block]] = {}
        self._whole_pass_s: dict[object, float] = {}

    def step_s(self, layout: ParallelLayout) -> float:
        stages = self.job.stages(layout.pp, layout.vpp)
        return self._step_s(layout, stages, [self._stage_time(layout, each) for each in stages])

    def least_step_s(self, layout: ParallelLayout) -> float:
        """A time that the step cannot beat, under any ZeRO stage, and that is quick to compute."""
        job = self.job
        key = job.layer_key(layout), layout.recompute
        if key not in self._whole_pass_s:
            kernels_s = host_s = 0.0
            for block, count in self._counted_blocks(layout, job.stages(1, 1)[0]):
                kernels_s += count * (block.totals.forward_s + block.totals.backward_s)
                host_s += count * block.totals.host_s
            self._whole_pass_s[key] = _with_host(kernels_s, host_s)
        turns = job.micro_batches(layout) + (layout.pp - 1) / layout.vpp
        return self._whole_pass_s[key] / layout.pp * turns

    def parts(self, layout: ParallelLayout) -> dict[str, float]:
        """The step's seconds by part of the waterfall, as means over the devices."""
        stages = self.job.stages(layout.pp, layout.vpp)
        times = [self._stage_time(layout, each) for each in stages]
        micro_batches = self.job.micro_batches(layout)
        parts: dict[str, float] = defaultdict(float)
        for stage, time in zip(stages, times, strict=True):
            share = stage.repeats / layout.pp
            for block, count in self._counted_blocks(layout, stage):
                for part, seconds in part_seconds(block.time, block.totals).items():
                    parts[part] += share * micro_batches * count * seconds
            for part, seconds in time.each_pass.items():
                parts[part] += share * micro_batches * seconds
            for part, seconds in time.once.items():
                parts[part] += share * seconds
        if layout.pp > 1:
            parts[BUBBLE] = max(0, self._step_s(layout, stages, times) - sum(parts.values()))
        return dict(parts)

    def _step_s(
        self, layout: ParallelLayout, stages: tuple[Stage, ...], times: list[_StageTime]
    ) -> float:
        """The slowest stage works on every micro-batch, and waits while the others fill and drain.

        With equal stages that is the usual (m + (pp − 1)/vpp) passes (Narayanan et al.,
        arXiv:2104.04473). GPipe takes as long as 1F1B, and more memory.
        """
        passes_s = [time.pass_s for time in times]
        slowest_s = max(passes_s)
        all_s = sum(stage.repeats * each for stage, each in zip(stages, passes_s, strict=True))
        once_s = max(sum(time.once.values()) for time in times)
        micro_batches = self.job.micro_batches(layout)
        return micro_batches * slowest_s + (all_s - slowest_s) / layout.vpp + once_s

    def _blocks_of(self, layout: ParallelLayout) -> list[_Block]:
        """Each kind of layer, and then the head."""
        job = self.job
        key = job.layer_key(layout)
        if (key, layout.recompute) not in self._blocks:
            if key not in self._layers:
                self._layers[key] = [
                    (layer_time(job, kind, layout), layer_weights(job, kind, layout))
                    for kind in job.shape.kinds
                ]
                self._layers[key].append((head_time(job, layout), Weights()))
            *layers, (head, no_weights) = self._layers[key]
            self._blocks[key, layout.recompute] = [
                *(_Block(t, pass_times(job, t, layout.recompute), w) for t, w in layers),
                _Block(head, pass_times(job, head, "none"), no_weights),
            ]
        return self._blocks[key, layout.recompute]

    def _counted_blocks(self, layout: ParallelLayout, stage: Stage) -> list[tuple[_Block, int]]:
        return list(zip(self._blocks_of(layout), (*stage.layers, stage.has_head), strict=True))

    def _stage_time(self, layout: ParallelLayout, stage: Stage) -> _StageTime:
        job = self.job
        blocks = self._counted_blocks(layout, stage)
        forward_s = backward_s = host_s = 0.0
        for block, count in blocks:
            forward_s += count * block.totals.forward_s
            backward_s += count * block.totals.backward_s
            host_s += count * block.totals.host_s
        outer = outer_weights(job, stage, layout)
        weights = stage_weights(outer, [block.weights for block, _ in blocks[:-1]], stage)

        traffic = WeightTraffic(job, layout, stage, weights, outer)
        each_pass, once = traffic.exposed(forward_s, backward_s)
        kernels_s = forward_s + backward_s
        busy_s = kernels_s + sum(each_pass.values())
        each_pass[LAUNCH] = _with_host(busy_s, host_s) - busy_s
        if layout.pp > 1:
            each_pass[SEND_RECV] = _pipeline_sends_s(job, layout, kernels_s)
        once[OPTIMIZER] = _optimizer_s(job, layout, weights)
        return _StageTime(kernels_s, each_pass, once)


def _with_host(device_s: float, host_s: float) -> float:
    return float((device_s**_HOST_NORM + host_s**_HOST_NORM) ** (1 / _HOST_NORM))


def _pipeline_sends_s(job: TrainingJob, layout: ParallelLayout, kernels_s: float) -> float:
    """Each chunk sends its output on, and its input's gradient back.

    Only an interleaved schedule has another chunk to work on meanwhile.
    """
    stream_bytes = job.chip.element_bytes * job.stream_elements(layout)
    group = job.group(layout.pp, layout.devices // layout.pp)
    sends_s = 2 * layout.vpp * group.send_s(stream_bytes)
    return exposed_s(job, sends_s, kernels_s) if layout.vpp > 1 else sends_s


def _optimizer_s(job: TrainingJob, layout: ParallelLayout, weights: Weights) -> float:
    updated = weights.trained
    if layout.zero:
        dense_ranks, expert_ranks = replicas(job, layout)
        updated = weights.trained_dense / dense_ranks + weights.trained_experts / expert_ranks
    return updated * _OPTIMIZER_BYTES / (job.constants.memory_share * job.chip.bytes_per_s)
