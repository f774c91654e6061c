"""The settings that give a layout in Megatron-LM, torchtitan and DeepSpeed."""

import json
import textwrap
from itertools import groupby
from math import ceil

from flopsight.core.layout import ParallelLayout
from flopsight.planner.job import TrainingJob
from flopsight.planner.stages import chunk_sizes

_LINE_WIDTH = 72
_TITAN_SCHEDULES = {"gpipe": "GPipe", "1f1b": "1F1B", "interleaved": "Interleaved1F1B"}


def launch_settings(job: TrainingJob, layout: ParallelLayout, *, for_all: bool) -> dict[str, str]:
    """By framework: for the job's own, or `for_all` those that can run the layout."""
    name = job.framework.name
    settings = {}
    if for_all or name.startswith("megatron"):
        settings["megatron-lm"] = _megatron(job, layout)
    if for_all or name == "torchtitan":
        settings["torchtitan"] = _torchtitan(job, layout)
    if for_all or name in ("deepspeed", "transformers"):
        settings["deepspeed"] = _deepspeed(job, layout)
    return {framework: text for framework, text in settings.items() if text}


def _megatron(job: TrainingJob, layout: ParallelLayout) -> str | None:
    """Flags of pretrain_gpt.py. It has no GPipe, and shards gradients only without a pipeline."""
    if layout.schedule == "gpipe" or (layout.zero > 1 and layout.pp > 1):
        return None
    flags = [
        f"--tensor-model-parallel-size {layout.tp}",
        f"--pipeline-model-parallel-size {layout.pp}",
        *_megatron_stages(job, layout),
    ]
    if layout.cp > 1:
        flags.append(f"--context-parallel-size {layout.cp}")
    if job.shape.experts:
        flags.append(f"--expert-model-parallel-size {layout.ep}")
        flags.append(f"--expert-tensor-parallel-size {job.expert_tp(layout)}")
        flags.append("--moe-grouped-gemm")
    if layout.sequence_parallel:
        flags.append("--sequence-parallel")
        if job.framework.overlaps_tp == "both":
            flags.append("--tp-comm-overlap")
    flags.append(f"--micro-batch-size {layout.micro_batch} --global-batch-size {job.global_batch}")
    if job.framework.overlaps_dp != "no":
        flags.append("--overlap-grad-reduce")
    if layout.zero:
        flags.append("--use-distributed-optimizer")
        if job.framework.overlaps_dp == "both":
            flags.append("--overlap-param-gather")
    if layout.zero > 1:
        sharded = "optim_grads" if layout.zero == 2 else "optim_grads_params"
        flags.append(f"--use-megatron-fsdp --data-parallel-sharding-strategy {sharded}")
        flags.append("--ckpt-format fsdp_dtensor")
    flags += _megatron_recompute(job, layout)
    if job.chip.dtype == "fp8":
        # The default recipe, delayed scaling, refuses to recompute norms and activations.
        flags.append("--fp8-format hybrid --fp8-recipe tensorwise")
    # A line breaks only before a flag.
    words = " ".join(flags).replace(" ", "\0").replace("\0--", " --")
    lines = textwrap.wrap(words, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
    return " \\\n".join(lines).replace("\0", " ")


def _megatron_stages(job: TrainingJob, layout: ParallelLayout) -> list[str]:
    """Uneven stages are spelled out: E is the embedding, t a layer, m MTP, and L the loss."""
    mtp_layers = job.shape.head_passes - 1
    layers, chunks = job.shape.layers - mtp_layers, layout.pp * layout.vpp
    if layers % chunks == 0:
        return [f"--num-virtual-stages-per-pipeline-rank {layout.vpp}"] if layout.vpp > 1 else []
    first, *middle, last = (f"t*{size}" if size else "" for size in chunk_sizes(layers, chunks))
    text = f"E{first}|"
    for chunk, alike in groupby(middle):
        repeats = len(list(alike))
        text += f"({chunk}|)*{repeats}" if repeats > 1 else f"{chunk}|"
    return [f"--pipeline-model-parallel-layout '{text}{last}{'m' * mtp_layers}L'"]


def _megatron_recompute(job: TrainingJob, layout: ParallelLayout) -> list[str]:
    if layout.recompute == "none":
        return []
    if layout.recompute == "selective":
        return ["--recompute-granularity selective"]
    if layout.recompute in ("modules", "selective-op"):
        modules = "layernorm moe_act" if job.shape.experts else "layernorm"
        return [f"--recompute-granularity selective --recompute-modules {modules}"]
    method, layers = "uniform", 1
    if layout.recompute == "layers":
        chunk_layers = job.shape.layers / (layout.pp * layout.vpp)
        method, layers = "block", ceil(job.recomputed_share * chunk_layers)
    return [
        f"--recompute-granularity full --recompute-method {method} --recompute-num-layers {layers}"
    ]


def _torchtitan(job: TrainingJob, layout: ParallelLayout) -> str:
    """Lines of a config recipe for torchtitan 0.4. Its nearest to ZeRO-1 keeps weights gathered."""
    parallelism: dict[str, object] = {
        "data_parallel_replicate_degree": 1 if layout.zero else layout.dp,
        "data_parallel_shard_degree": layout.dp if layout.zero else 1,
    }
    if layout.zero in (1, 2):
        parallelism["fsdp_reshard_after_forward"] = "never"
    degrees = {
        "tensor": layout.tp,
        "pipeline": layout.pp,
        "context": layout.cp,
        "expert": layout.ep,
    }
    parallelism |= {f"{kind}_parallel_degree": size for kind, size in degrees.items() if size > 1}
    if layout.tp > 1 and not layout.sequence_parallel:
        parallelism["enable_sequence_parallel"] = False
    if layout.schedule:
        parallelism["pipeline_parallel_schedule"] = _TITAN_SCHEDULES[layout.schedule]
        parallelism["num_pp_microbatches"] = job.micro_batches(layout)
    remat = "DefaultActivationRematConfig()"
    if layout.recompute in ("none", "full"):
        remat = "None" if layout.recompute == "none" else "FullActivationRematConfig()"
    lines = [
        *(f"parallelism.{key} = {value!r}" for key, value in parallelism.items()),
        f"training.num_tokens_per_microbatch_per_dp_rank = {layout.micro_batch * job.seq_len}",
        f"training.num_tokens_per_train_step = {job.global_batch * job.seq_len}",
        f"activation_remat = {remat}",
    ]
    if layout.ep > 1:
        # Its usual dispatcher of tokens reads their counts on the host.
        lines.append("training.disable_cuda_graphs = True")
    lines = [f"config.{line}" for line in lines]
    return "\n".join(lines + _torchtitan_chunks(job, layout))


def _torchtitan_chunks(job: TrainingJob, layout: ParallelLayout) -> list[str]:
    """It makes one chunk for each stage by itself, or two if they are interleaved."""
    if layout.vpp <= 2:
        return []
    layers = job.shape.layers - (job.shape.head_passes - 1)
    runs = groupby(chunk_sizes(layers, layout.pp * layout.vpp))
    return [
        "sizes = " + " + ".join(f"[{size}] * {len(list(alike))}" for size, alike in runs),
        f"layers = (f'layers.{{index}}' for index in range({layers}))",
        "chunks = [[next(layers) for _ in range(size)] for size in sizes]",
        "chunks[0].insert(0, 'tok_embeddings')",
        "chunks[-1] += ['norm', 'lm_head']",
        "config.parallelism.pipeline_parallel_module_fqns_per_model_part = chunks",
    ]


def _deepspeed(job: TrainingJob, layout: ParallelLayout) -> str | None:
    """Keys of a DeepSpeed config. Pipelines, experts and recompute are set in the model's code."""
    if layout.pp * layout.cp * layout.ep > 1 or (layout.tp > 1 and layout.zero == 3):
        return None
    config: dict[str, object] = {
        "train_batch_size": job.global_batch,
        "train_micro_batch_size_per_gpu": layout.micro_batch,
        "gradient_accumulation_steps": job.micro_batches(layout),
        "zero_optimization": {
            "stage": layout.zero,
            "overlap_comm": job.framework.overlaps_dp != "no",
        },
    }
    if layout.tp > 1:
        config["tensor_parallel"] = {"autotp_size": layout.tp}
    return "{" + ",\n ".join(f'"{key}": {json.dumps(value)}' for key, value in config.items()) + "}"
