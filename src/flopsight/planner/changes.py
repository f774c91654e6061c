"""Single changes to a run that may make it faster, and what more devices would give."""

from collections.abc import Iterator
from typing import NamedTuple

from flopsight.core.layout import RECOMPUTE_WORDS, JobSetup, ParallelLayout, RecomputePolicy
from flopsight.planner.chip import describe_chip
from flopsight.planner.job import TrainingJob
from flopsight.planner.search import LayoutSearch, Trial, can_interleave, divisors

# Doubling the devices pays while it makes a step at least this many times as fast.
LEAST_PAYING_SPEEDUP = 1.5
_MOST_DOUBLINGS = 6


class Variant(NamedTuple):
    """A run with one option, `name`, set to another `value`."""

    name: str
    value: int | str | bool
    description: str
    job: TrainingJob
    layout: ParallelLayout


def single_changes(job: TrainingJob, layout: ParallelLayout) -> Iterator[Variant]:
    """Every change that keeps the model and the global batch. Several may have one name."""
    search = LayoutSearch(job, JobSetup())
    for name, value, description, changed in _layout_changes(job, layout, search):
        if changed != layout and _is_possible(job, changed):
            yield Variant(name, value, description, job, changed)
    for name, value, description, changed_job in _software_changes(job, layout):
        yield Variant(name, value, description, changed_job, layout)

    doubled_job = job._replace(num_devices=2 * job.num_devices)
    doubled = layout._replace(dp=2 * layout.dp)
    if not _is_possible(doubled_job, doubled) and layout.micro_batch % 2 == 0:
        doubled = doubled._replace(micro_batch=layout.micro_batch // 2)
    if _is_possible(doubled_job, doubled):
        description = f"{doubled_job.num_devices:,} devices"
        yield Variant("num_devices", doubled_job.num_devices, description, doubled_job, doubled)


def _is_possible(job: TrainingJob, layout: ParallelLayout) -> bool:
    if job.global_batch % (layout.dp * layout.micro_batch):
        return False
    return layout.vpp == 1 or can_interleave(job, layout)


def _layout_changes(
    job: TrainingJob, layout: ParallelLayout, search: LayoutSearch
) -> Iterator[tuple[str, int | str | bool, str, ParallelLayout]]:
    framework = job.framework
    for size in search.micro_batches(layout):
        yield "micro_batch", size, f"micro-batch {size:,}", layout._replace(micro_batch=size)
    policies: list[RecomputePolicy | None] = ["none", job.partial_recompute]
    for policy in filter(None, policies):
        yield "recompute", policy, RECOMPUTE_WORDS[policy], layout._replace(recompute=policy)
    for pp in divisors(layout.pp)[:-1]:
        dp, vpp = layout.dp * layout.pp // pp, layout.vpp if pp > 1 else 1
        fewer = layout._replace(pp=pp, dp=dp, vpp=vpp, is_gpipe=layout.is_gpipe and pp > 1)
        yield "pp", pp, f"fewer stages: PP {pp}", fewer
    for tp in divisors(layout.tp)[:-1]:
        less = layout._replace(tp=tp, dp=layout.dp * layout.tp // tp)
        less = less._replace(sequence_parallel=layout.sequence_parallel and tp > 1)
        yield "tp", tp, f"less tensor parallelism: TP {tp}", less
    for vpp in search.chunk_counts(layout):
        interleaved = layout._replace(vpp=vpp, is_gpipe=False)
        yield "vpp", vpp, f"{vpp} chunks on each stage" if vpp > 1 else "1F1B", interleaved
    for zero in search.zero_stages(layout.pp) if layout.dp * layout.cp > 1 else ():
        yield "zero", zero, f"ZeRO-{zero}" if zero else "no ZeRO", layout._replace(zero=zero)
    if layout.tp > 1 and framework.has_sequence_parallel:
        divided = layout._replace(sequence_parallel=True)
        yield "sequence_parallel", True, "sequence parallelism", divided


def _software_changes(
    job: TrainingJob, layout: ParallelLayout
) -> Iterator[tuple[str, int | str | bool, str, TrainingJob]]:
    chip, framework, device = job.chip, job.framework, job.cluster.device
    # A benchmark may have shown this device to be slower than its kind.
    usual = describe_chip(device, chip.dtype, job.attention)
    speed = chip.wide_flops_per_s / usual.wide_flops_per_s

    narrower = {"fp32": "bf16", "tf32": "bf16", "bf16": "fp8", "fp16": "fp8"}.get(chip.dtype, "")
    if narrower in device.peak_flops_per_s:
        other = describe_chip(device, narrower, job.attention).faster_by(speed)
        yield "dtype", narrower, f"{narrower} matmuls", job._replace(chip=other)
    if job.shape.attention:
        other = describe_chip(device, chip.dtype, "cudnn").faster_by(speed)
        has_own_kernel = other.attention_flops_per_s > chip.attention_flops_per_s * 1.01
        if has_own_kernel and job.has_fused_attention:
            faster = job._replace(chip=other, attention="cudnn")
            yield "attention", "cudnn", "attention by cuDNN or the newest FlashAttention", faster
        elif not job.has_fused_attention:
            other = describe_chip(device, chip.dtype, "flash2").faster_by(speed)
            yield (
                "attention",
                "flash2",
                "FlashAttention",
                job._replace(chip=other, attention="flash2"),
            )
    if not (framework.fuses_norm and framework.fuses_activation):
        fused = job._replace(framework=framework.with_fused_kernels(True))
        yield "fused_kernels", True, "fused kernels, by torch.compile or Liger", fused
    if layout.sequence_parallel and framework.overlaps_tp != "both":
        overlapped = job._replace(framework=framework._replace(overlaps_tp="both"))
        yield "tp_overlap", True, "tensor parallelism's collectives overlapped", overlapped
    if layout.dp * layout.cp > 1 and framework.overlaps_dp == "no":
        overlapped = job._replace(framework=framework._replace(overlaps_dp="backward"))
        yield "dp_overlap", True, "the gradients' collectives overlapped", overlapped
    if not job.has_cuda_graphs:
        yield "cuda_graphs", True, "CUDA graphs", job._replace(has_cuda_graphs=True)


def doublings(job: TrainingJob, setup: JobSetup, first: Trial) -> list[tuple[TrainingJob, Trial]]:
    """The fastest layout for the same batch on twice the devices, again until that stops paying."""
    points = [(job, first)]
    for _ in range(_MOST_DOUBLINGS):
        job = job._replace(num_devices=2 * job.num_devices)
        trial = LayoutSearch(job, setup).fastest()
        if trial is None:
            break
        points.append((job, trial))
        if points[-2][1].step_s < LEAST_PAYING_SPEEDUP * trial.step_s:
            break
    return points
