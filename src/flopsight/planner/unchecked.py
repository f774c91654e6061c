"""The parts of a prediction that no measured run has checked.

This follows the runs that `benchmarks/plan_accuracy.py` scores, and changes when they do.
"""

from flopsight.core.layout import ParallelLayout
from flopsight.planner.job import TrainingJob

_MEASURED_DEVICES = ("a100-sxm", "h100-sxm", "b200", "b300", "gb200", "gb300")
_UNMEASURED_FRAMEWORKS = ("transformers", "deepspeed", "pytorch", "jax")
_MOST_MEASURED_DEVICES = 2240


def unchecked_parts(job: TrainingJob, layout: ParallelLayout) -> list[str]:
    # Runs with these have been timed, but none in a sweep of layouts, and none that failed.
    unswept = {
        "experts": job.shape.experts is not None,
        "context parallelism": layout.cp > 1,
        "FSDP": layout.zero > 1 and layout.dp * layout.cp > 1,
        f"{job.chip.dtype} matmuls": job.chip.is_quantized,
    }
    parts = untimed_parts(job, layout)
    if names := [name for name, holds in unswept.items() if holds]:
        parts.append(f"the choice of layout, and whether it fits, with {' or '.join(names)}")
    if job.group(layout.tp, 1).crosses_nodes:
        parts.append("tensor parallelism across nodes, where published runs are far slower")
    return parts


def untimed_parts(job: TrainingJob, layout: ParallelLayout) -> list[str]:
    """What the job has, and no measured run has had."""
    shape, device = job.shape, job.cluster.device
    untimed = {
        "the speed of LoRA": shape.lora_rank > 0,
        f"any run on {device.id}": not device.id.startswith(_MEASURED_DEVICES),
        f"the speed of {job.framework.name}": job.framework.name in _UNMEASURED_FRAMEWORKS,
        "frozen layers": any(kind.is_frozen for kind in shape.kinds),
        "state-space and linear-attention layers": any(kind.scan_flops for kind in shape.kinds),
        "32-bit training": job.chip.element_bytes == 4,
        "GPipe": layout.schedule == "gpipe",
        "FSDP inside a pipeline": layout.zero > 1 and layout.pp > 1,
        f"over {_MOST_MEASURED_DEVICES:,} devices": job.num_devices > _MOST_MEASURED_DEVICES,
    }
    return [name for name, holds in untimed.items() if holds]
