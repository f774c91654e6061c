"""Replacing a job's assumed rates with measured ones: a run's, a profile's or a benchmark's."""

from collections.abc import Mapping
from itertools import product
from math import exp, hypot, log
from typing import NamedTuple

from flopsight.core.kernel_classes import ATTENTION, MATMUL
from flopsight.core.layout import ParallelLayout
from flopsight.core.links import MeasuredRing
from flopsight.planner.cluster import LAUNCH_S
from flopsight.planner.constants import Constants
from flopsight.planner.interval import half_width
from flopsight.planner.job import TrainingJob
from flopsight.planner.step_time import StepTimer
from flopsight.reports.waterfall_parts import MEMORY

# How far each usually is from its prediction, in the logarithm. Kernels vary the least.
_KERNEL_SPREAD, _HOST_SPREAD, _NETWORK_SPREAD = 0.1, 0.3, 0.4
# The degrees of freedom of the kernels' Student distribution.
_TAIL_DEGREES = 2
# A profile has measured the kernels already.
_PROFILED_KERNEL_SPREAD = 0.01
# The slowdowns that are weighed, relative to the kernels': from about a quarter to twenty times.
_LOG_SLOWDOWNS = [step / 4 for step in range(-6, 13)]
# The 80% range's half width for the run's own layout, and what a wholly other step would add.
_OWN_LAYOUT_WIDTH, _MOVED_WIDTH = 0.07, 0.7
# The range reaches this share of the way to a step that is off for a less likely cause.
_DOUBT_SHARE = 0.6
# A profile that is further than this factor from a prediction has sorted its kernels otherwise.
_MOST_PROFILED_FACTOR = 4
# A streaming kernel that is timed alone reaches about this share of the datasheet's bandwidth.
_STREAM_SHARE = 0.9
# A ring reaches this share of a link. An all-reduce that the switch does can report more.
_RING_SHARE = 0.8


class Calibration(NamedTuple):
    """Constants under which a run's layout takes its measured time, spent as `run_parts` say.

    The run took `over_prior` times what the `prior` constants predict.
    """

    constants: Constants
    run_parts: Mapping[str, float]
    prior: Constants
    over_prior: float

    def step_range_s(self, job: TrainingJob, layout: ParallelLayout) -> tuple[float, float]:
        """The 80% range of a calibrated job's step.

        The run's error may have another cause than the likeliest. So the range also reaches
        towards the step that this layout would have if it were as far from its own prediction.
        """
        parts = StepTimer(job).parts(layout)
        step_s = sum(parts.values())
        width = _OWN_LAYOUT_WIDTH + _MOVED_WIDTH * self._moved_share(parts)
        width = min(width, half_width(job, parts))
        uncalibrated_s = StepTimer(job._replace(constants=self.prior)).step_s(layout)
        doubt = _DOUBT_SHARE * log(uncalibrated_s * self.over_prior / step_s)
        return step_s / exp(hypot(width, min(0, doubt))), step_s * exp(hypot(width, max(0, doubt)))

    def _moved_share(self, parts: Mapping[str, float]) -> float:
        """The share of a step that is spent in other ways than the run's."""
        step_s, run_step_s = sum(parts.values()), sum(self.run_parts.values())
        return sum(
            max(0, seconds / step_s - self.run_parts.get(part, 0) / run_step_s)
            for part, seconds in parts.items()
        )


def calibrate(
    job: TrainingJob, layout: ParallelLayout, step_s: float, *, has_kernel_times: bool = False
) -> Calibration:
    """Fit the job to a run in which `layout` took `step_s`.

    One step time cannot tell slow kernels from a slow host or network. Each mix of those that
    gives the time is weighed by how usual it is, and the mean mix is taken.
    """
    kernel_spread = _PROFILED_KERNEL_SPREAD if has_kernel_times else _KERNEL_SPREAD
    over_prior = step_s / StepTimer(job).step_s(layout)
    prior, mixes = job.constants, []
    for host, network in product(_LOG_SLOWDOWNS, _LOG_SLOWDOWNS):
        constants = _slowed(job.constants, 1, exp(host), exp(network))
        kernels = log(step_s / StepTimer(job._replace(constants=constants)).step_s(layout))
        # Each is now and then many times slower, so all the tails are heavy.
        surprise = (_TAIL_DEGREES + 1) / 2 * log(1 + (kernels / kernel_spread) ** 2 / _TAIL_DEGREES)
        surprise += abs(kernels + host) / _HOST_SPREAD + abs(kernels + network) / _NETWORK_SPREAD
        mixes.append((surprise, host, network))
    least = min(mixes)[0]
    weights = [exp(least - surprise) for surprise, _, _ in mixes]
    host = sum(w * mix[1] for w, mix in zip(weights, mixes, strict=True)) / sum(weights)
    network = sum(w * mix[2] for w, mix in zip(weights, mixes, strict=True)) / sum(weights)

    job = job._replace(constants=_slowed(job.constants, 1, exp(host), exp(network)))
    # A collective's launch does not scale with the rest, so this takes a few rounds.
    for _ in range(4):
        factor = step_s / StepTimer(job).step_s(layout)
        job = job._replace(constants=_slowed(job.constants, factor, factor, factor))
    parts = StepTimer(job).parts(layout)
    return Calibration(job.constants, parts, prior, over_prior)


def _slowed(constants: Constants, kernels: float, host: float, network: float) -> Constants:
    return constants._replace(
        matmul_share=constants.matmul_share / kernels,
        flash2_share=constants.flash2_share / kernels,
        native_attention_share=constants.native_attention_share / kernels,
        memory_share=constants.memory_share / kernels,
        link_share=constants.link_share / network,
        network_share=constants.network_share / network,
        link_hop_s=constants.link_hop_s * network,
        network_hop_s=constants.network_hop_s * network,
        host_call_s=constants.host_call_s * host,
    )


def with_kernel_times(
    job: TrainingJob, layout: ParallelLayout, profiled_s: Mapping[str, float]
) -> TrainingJob:
    """The job with each class of kernels as fast as in a profile's step, by waterfall part."""
    predicted_s = StepTimer(job).parts(layout)

    def slowdown(*parts: str) -> float:
        predicted = sum(predicted_s.get(part, 0) for part in parts)
        factor = sum(profiled_s.get(part, 0) for part in parts) / predicted if predicted else 1
        return factor if 1 / _MOST_PROFILED_FACTOR < factor < _MOST_PROFILED_FACTOR else 1

    constants, attention = job.constants, slowdown(ATTENTION)
    # Attention that is written out shows as matmuls.
    matmul = slowdown(MATMUL) if job.has_fused_attention else slowdown(MATMUL, ATTENTION)
    constants = constants._replace(
        matmul_share=constants.matmul_share / matmul,
        flash2_share=constants.flash2_share / attention,
        native_attention_share=constants.native_attention_share / attention,
        memory_share=constants.memory_share / slowdown(*MEMORY.values()),
    )
    return job._replace(constants=constants)


def with_device_rates(
    job: TrainingJob, flops_per_s: Mapping[str, float], bytes_per_s: float | None
) -> TrainingJob:
    """The job with the rates that `flopsight bench` saw sustained, the matmuls' by dtype."""
    chip = job.chip
    wide = flops_per_s.get("bf16") or flops_per_s.get("fp16") if chip.is_quantized else None
    own = flops_per_s.get(chip.dtype)
    # What was not measured is taken to be as far from its assumed rate as what was.
    own_factor = own / chip.flops_per_s if own else None
    wide_factor = wide / chip.wide_flops_per_s if wide else own_factor or 1
    chip = chip.faster_by(wide_factor)._replace(
        flops_per_s=chip.flops_per_s * (own_factor or wide_factor),
        bytes_per_s=bytes_per_s / _STREAM_SHARE if bytes_per_s else chip.bytes_per_s,
    )
    return job._replace(chip=chip)


def with_measured_ring(job: TrainingJob, ring: MeasuredRing) -> TrainingJob:
    """The job with the measured links, or with the measured network if the ring crosses it."""
    cluster, constants = job.cluster, job.constants
    is_linked = ring.nodes == 1 or cluster.devices_per_node * ring.nodes <= cluster.linked_devices
    hop_s = constants.link_hop_s if is_linked else constants.network_hop_s
    if ring.latency_s is not None:
        hop_s = max(0, ring.latency_s - LAUNCH_S) / (ring.ranks - 1)
    if is_linked:
        share = ring.bytes_per_s / cluster.rated_link_bytes_per_s(ring.ranks)
        if ring.is_all_reduce and cluster.device.node_devices:
            share = min(share, _RING_SHARE)
        return job._replace(constants=constants._replace(link_share=share, link_hop_s=hop_s))
    used_share = min(1, ring.ranks / ring.nodes / cluster.devices_per_node)
    share = ring.bytes_per_s / (used_share * cluster.network_bytes_per_s)
    if ring.is_all_reduce and ring.nodes == 2:
        # Between two nodes, a tree sends half the bytes that its bus bandwidth is counted by.
        share = min(share, 1)
    # The ring went over the nodes' own links too, so they are at least that fast.
    least_link_share = ring.bytes_per_s / cluster.rated_link_bytes_per_s(ring.ranks // ring.nodes)
    link_share = max(constants.link_share, min(1, least_link_share))
    constants = constants._replace(link_share=link_share, network_share=share, network_hop_s=hop_s)
    return job._replace(constants=constants)
