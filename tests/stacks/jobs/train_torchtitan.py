"""torchtitan's own engine, models, parallelisation and chunked loss, on two Gloo ranks.

Each case named after the output folder trains on the same global batch, with and without a meter.
With `--alone`, one case trains once, and starts no meter itself.
"""

import gc
import json
import multiprocessing
import os
import sys
from functools import partial
from inspect import signature
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist
from support import cuda_kernels
from torch._library import opaque_object
from torch.distributed import fsdp, pipelining
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.nn.attention import flex_attention

from flopsight.meter.auto.job import Job
from flopsight.meter.auto.plan import Plan

STEPS, ROWS, LENGTH, LAYERS = 8, 4, 64, 4
COMPARED = 3
SCHEDULES = {"1f1b": "1F1B", "zero": "InterleavedZeroBubble"}


def documents(step, row):
    """The lengths of a row's documents. The rest of the row is padding."""
    return 5 + step, 30 - row, 9 + row * (step % 3)


def drop_newer_keywords(kind):
    original = kind.__init__
    known = signature(original).parameters

    def initialize(self, *args, **kwargs):
        original(self, *args, **{name: kwargs[name] for name in kwargs.keys() & known})

    kind.__init__ = initialize


def shard_typed_weights():
    """Since torch 2.14, FSDP takes plain weights whose `spmd_types` say how ranks divide them.

    It stores them as DTensors, and computes with plain tensors again.
    """
    import spmd_types
    from spmd_types.runtime import get_partition_spec
    from spmd_types.types import partition_spec_to_shard_types

    kind = _fsdp_param.FSDPParam
    original = kind._init_sharded_param

    def init_sharded_param(self, weight, device, placement_of, mesh_info):
        placed = placement_of and placement_of(weight)
        mesh = getattr(placed, "mesh_info", mesh_info).spmd_mesh
        if mesh is not None:
            spec = get_partition_spec(weight)
            shards = partition_spec_to_shard_types(spec) if spec else {}
            axes = [spmd_types.MeshAxis.of(group) for group in mesh.get_all_groups()]
            split = [Shard(shards[axis].dim) if axis in shards else Replicate() for axis in axes]
            weight = torch.nn.Parameter(DTensor.from_local(weight, mesh, split, run_check=False))
        original(self, weight, device, lambda _: placed, mesh_info)

    kind._init_sharded_param = init_sharded_param
    kind._get_grad_inner_tensor = lambda self, gradient: gradient
    unshard = kind.init_unsharded_param

    def init_unsharded_param(self):
        with patch.object(self, "_unsharded_dtensor_spec", None):
            unshard(self)

    kind.init_unsharded_param = init_unsharded_param


def run_on_the_cpu():
    """torchtitan 0.4 is written for CUDA and torch 2.15. Only its attention kernels are faked."""
    torch._utils._get_available_device_type = lambda: "cpu"
    pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None
    if torch.__version__ < "2.14":
        opaque_object.CustomClassBase = opaque_object.OpaqueBase
        torch._C._set_storage_data_ptr_access_error_msg = lambda *_: None
        shard_typed_weights()
    # Gloo cannot scale while it reduces.
    fsdp.FSDPModule.set_gradient_divide_factor = lambda *_: None
    drop_newer_keywords(fsdp.MixedPrecisionPolicy)
    drop_newer_keywords(pipelining.ScheduleInterleavedZeroBubble)
    torch.cpu.empty_cache = lambda: None
    flex_attention._validate_device = lambda *_: None
    cuda_kernels.register_operators()

    from torchtitan import training_engine
    from torchtitan.models.common.attention import attention

    training_engine.build_device_memory_monitor = MagicMock
    attention._compiled_create_block_mask = flex_attention.create_block_mask
    attention.FlexInnerAttention._compiled_flex_attn = torch.compile(
        flex_attention.flex_attention, backend=cuda_kernels.flex_kernel_backend, fullgraph=True
    )


def pipeline_step(schedule, *, loss_kwarg_mbs, finalize_gradients, **microbatches):
    """`step` of torch 2.15, which takes micro-batches that are already split."""
    for stage in getattr(schedule, "_stages", None) or [schedule._stage]:
        stage.has_backward = True
        stage.clear_runtime_states()
    schedule._step_microbatches(**microbatches, loss_kwargs=loss_kwarg_mbs[0])


def make_parallelism(words):
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer

    def degree(kind):
        return 2 if kind in words else 1

    schedule = next((name for word, name in SCHEDULES.items() if word in words), "GPipe")
    return ParallelismConfig(
        tensor_parallel_degree=degree("tp"),
        enable_sequence_parallel="nosp" not in words,
        pipeline_parallel_degree=degree("pp"),
        pipeline_parallel_schedule=schedule,
        num_pp_microbatches=ROWS,
        context_parallel_degree=degree("cp"),
        context_parallel_load_balancer=(
            HeadTailCPLoadBalancer.Config() if "balanced" in words else None
        ),
        expert_parallel_degree=degree("ep"),
    )


def make_model_config(words, parallelism):
    from torchtitan.config.transform.context_parallel import ContextParallelTransform
    from torchtitan.models.common.attention import attention, cp_attention
    from torchtitan.models.llama3 import flavors as llama
    from torchtitan.models.qwen3 import flavors as qwen

    backend = "flex" if "flex" in words else "varlen"
    config = (qwen if "moe" in words else llama).build_model_config(
        "debugmodel", parallelism=parallelism, seq_len=LENGTH, attn_backend=backend
    )
    layers = {
        "n_layers": LAYERS,
        "dim": config.dim,
        "attn_backend": backend,
        "rope": config.layers[0].attention.rope,
        "enable_sp": parallelism.enable_sequence_parallel,
    }
    if "moe" in words:
        heads = {"n_heads": 2, "n_kv_heads": 2, "head_dim": 128}
        experts = {"num_experts": 4, "top_k": 2, "moe_hidden_dim": 32, "enable_ep": "ep" in words}
        config.layers = qwen._build_qwen3_moe_layers(**layers, **heads, **experts)
    else:
        config.layers = llama._build_llama3_layers(
            **layers, n_heads=16, n_kv_heads=4, hidden_dim=64
        )
    if "regions" not in words:
        config.local_compile_regions = []
    for layer in config.layers if "flex" in words else ():
        layer.attention.inner_attention.block_size = 16
    if "cp" in words:
        across_ranks = {
            attention.FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention,
            attention.VarlenInnerAttention: cp_attention.UlyssesVarlenInnerAttention,
        }
        config = ContextParallelTransform(inner_attention_map=across_ranks).transform(config)
    return config


def make_engine(words, folder):
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
    from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
    from torchtitan.config import DebugConfig, TrainingConfig
    from torchtitan.training_engine import TrainingEngine

    _clear_sharding_prop_cache()  # It holds the meshes of the metered engine.
    parallelism = make_parallelism(words)
    model = make_model_config(words, parallelism)
    loss = CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)
    optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3)])
    config = TrainingEngine.Config(
        loss=loss
        if "unchunked" in words
        else ChunkedLossWrapper.Config(loss_fn=loss, num_chunks=2),
        optim=Optim.Config(optimizer=optimizers),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=LENGTH,
            max_context_length=LENGTH,
            steps=STEPS,
            mixed_precision_param="float32",
        ),
        parallelism=parallelism,
        debug=DebugConfig(seed=0),
    )
    if "zero" in words:
        config.activation_remat = None  # It cannot take a backward pass in two parts.
    engine = TrainingEngine(config, model_config=model, max_num_documents=None, output_dir=folder)
    engine.initialize(hf_assets_path=folder)
    if "pp" in words:
        engine.pp_schedule.step = partial(pipeline_step, engine.pp_schedule)
    if "zero" in words:
        # This schedule of torch 2.13 cannot take an output that is a view.
        for part in engine.model_parts:
            part.register_forward_hook(lambda _, inputs, output: output.clone())
    if "blocks" in words:
        for block in engine.model_parts[0].layers.values():
            block.compile(backend=cuda_kernels.flex_kernel_backend)
    return engine


def microbatch(step, row):
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch

    lengths = documents(step, row)
    real = sum(lengths)
    generator = torch.Generator().manual_seed(ROWS * step + row)
    ids = torch.randint(2048, (LENGTH,), generator=generator)
    is_padding = torch.arange(LENGTH) >= real
    return TokenizedTrainingMicrobatch(
        input=ids,
        labels=ids.masked_fill(is_padding, -100),
        positions=torch.cat([torch.arange(length) for length in (*lengths, LENGTH - real)]),
        padding_mask=is_padding,
        loss_token_counts=torch.tensor(real),
        routing_token_counts=torch.tensor([real]),
    )


def train(words, folder, steps):
    engine = make_engine(words, folder)
    context = engine.parallelism_context
    rows = range(dist.get_rank(), ROWS, 2) if context.dp_enabled else range(ROWS)
    losses = []
    for step in range(steps):
        batches = [microbatch(step, row) for row in rows]
        tokens = sum(sum(documents(step, row)) for row in range(ROWS))
        result = engine.forward_backward(
            microbatch_groups=[batches] if context.pp_enabled else [[each] for each in batches],
            global_loss_token_counts=tokens,
            global_routing_token_counts=torch.tensor([tokens]),
        )
        engine.optim_step()
        losses.append(result.loss.item())
    engine.close()
    return losses


def run_case(out, case):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", Path(out, f"{case}.store").as_uri(), rank=rank, world_size=2)
    words = case.split("_")
    job = Job(Plan(options={"device": "h100", "out": Path(out, case)}))
    metered = train(words, out, STEPS)
    job.close()
    losses = {"metered": metered[:COMPARED], "unmetered": train(words, out, COMPARED)}
    Path(out, f"{case}.{rank}.json").write_text(json.dumps(losses))
    dist.barrier()


def main(out, *cases):
    """Each case has a fork of its own, since torch's caches keep an earlier layout alive."""
    run_on_the_cpu()
    if cases[0] == "--alone":
        dist.init_process_group("gloo")
        train(cases[1].split("_"), out, STEPS)
        return
    # What this imports, the forks need not.
    make_model_config(["moe"], make_parallelism([]))
    gc.freeze()
    for case in cases:
        child = multiprocessing.get_context("fork").Process(target=run_case, args=(out, case))
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(f"{case} failed")


if __name__ == "__main__":
    main(*sys.argv[1:])
