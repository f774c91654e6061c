"""What in a layout costs the most time, in words."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from flopsight.core.layout import RECOMPUTE_WORDS, ParallelLayout
from flopsight.core.quantities import plural
from flopsight.planner.job import TrainingJob
from flopsight.planner.layer_time import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    ELEMENTWISE,
    NORM,
    REDUCE_SCATTER,
    SOFTMAX,
)
from flopsight.planner.search import Trial
from flopsight.planner.step_time import OPTIMIZER, StepTimer
from flopsight.reports.waterfall_parts import BUBBLE, LAUNCH, RECOMPUTE

_LEAST_SHARE = 0.04
_MOST_CAUSES = 3
# A run that is slower than predicted often has a slower host or network. A cause that would show
# if those were this many times slower is a likely one.
_DOUBT_FACTOR = 2


class Cause(NamedTuple):
    """A trait of a layout, and the seconds of a step that it costs."""

    seconds: float
    text: str


def likely_causes(job: TrainingJob, trial: Trial) -> list[str]:
    """The traits that are likeliest to hold the layout back, the costliest first."""
    constants = job.constants
    doubted = constants._replace(
        host_call_s=constants.host_call_s * _DOUBT_FACTOR,
        network_share=constants.network_share / _DOUBT_FACTOR,
    )
    job = job._replace(constants=doubted)
    parts = StepTimer(job).parts(trial.layout)
    least_s = _LEAST_SHARE * sum(parts.values())
    causes = [*_compute_causes(job, trial.layout, parts), *_split_causes(job, trial.layout, parts)]
    texts = [cause.text for cause in sorted(causes, reverse=True) if cause.seconds > least_s]
    if trial.fits != "yes" and job.chip.capacity_bytes:
        texts.append("memory so full that the allocator may retry or the job offload")
    return texts[:_MOST_CAUSES]


def _compute_causes(
    job: TrainingJob, layout: ParallelLayout, parts: Mapping[str, float]
) -> Iterator[Cause]:
    under_tp = f" under TP {layout.tp}" if layout.tp > 1 else ""
    yield Cause(
        parts.get(LAUNCH, 0),
        f"a micro-batch of {job.tokens(layout):,.0f} tokens{under_tp}, whose kernels end before "
        "the host has launched the next",
    )
    yield Cause(parts.get(RECOMPUTE, 0), RECOMPUTE_WORDS[layout.recompute])
    yield Cause(
        parts.get(OPTIMIZER, 0), "the optimizer's step, which is costly for so small a batch"
    )
    if not job.has_fused_attention:
        yield Cause(parts.get(SOFTMAX, 0), "attention that writes its scores to memory")
    if not job.framework.fuses_norm:
        seconds = parts.get(NORM, 0) + parts.get(ELEMENTWISE, 0)
        yield Cause(seconds / 2, "norms and activations that are not fused")


def _split_causes(
    job: TrainingJob, layout: ParallelLayout, parts: Mapping[str, float]
) -> Iterator[Cause]:
    def where(size: int, stride: int) -> str:
        return " across nodes" if job.group(size, stride).crosses_nodes else ""

    micro_batches = job.micro_batches(layout)
    yield Cause(
        parts.get(BUBBLE, 0),
        f"the bubble of {layout.pp} stages with {micro_batches:,} micro-batches",
    )
    yield Cause(parts.get(ALL_TO_ALL, 0), f"the all-to-alls of EP {layout.ep}{where(layout.ep, 1)}")
    rings_s = sum(parts.get(part, 0) for part in (ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER))
    # One replica alone has only the collectives of tensor parallelism.
    replica = job._replace(global_batch=micro_batches * layout.micro_batch)
    alone = StepTimer(replica).parts(layout._replace(dp=1, ep=1)) if layout.tp > 1 else {}
    tp_s = min(
        rings_s, sum(alone.get(part, 0) for part in (ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER))
    )
    yield Cause(tp_s, f"the collectives of TP {layout.tp}{where(layout.tp, 1)}")
    what = "FSDP's gathers" if layout.zero == 3 else "the gradients' collectives"
    ranks = layout.dp * layout.cp
    yield Cause(rings_s - tp_s, f"{what} over {plural(ranks, 'rank')}{where(ranks, layout.tp)}")
