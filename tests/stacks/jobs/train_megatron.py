"""Megatron-Core's own model, wrappers, process groups and schedules, on two Gloo ranks or a GPU.

Each case named after the output folder trains on the same global batch, with and without a meter.
"""

import contextlib
import json
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func, schedules
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import (
    CudaRNGStatesTracker,
    model_parallel_cuda_manual_seed,
)
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from flopsight.meter.auto.job import Job
from flopsight.meter.auto.plan import Plan

STEPS, ROWS, LENGTH, VOCAB = 12, 8, 32, 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DOCUMENT_OFFSETS = [0, 4, 12, 32]
MOE = {
    "num_moe_experts": 4,
    "moe_router_topk": 2,
    "moe_ffn_hidden_size": 48,
    "moe_token_dispatcher_type": "allgather",
}
MLA = {
    "multi_latent_attention": True,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_head_dim": 8,
    "qk_pos_emb_head_dim": 4,
    "v_head_dim": 12,
    "rope_type": "rope",
}
SETTINGS = {
    "dp": {},
    "tp": {"tensor_model_parallel_size": 2},
    "pp": {"pipeline_model_parallel_size": 2},
    "virtual": {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2},
    "cp": {"context_parallel_size": 2},
    "ep": {"expert_model_parallel_size": 2},
    "moe": MOE,
    "mla": MLA,
    "shared": {"moe_shared_expert_intermediate_size": 40, "moe_shared_expert_gate": True},
    "window": {"window_size": (7, 0), "window_attn_skip_freq": 4},
    "packed": {},
    "frozen": {},
    "early": {},
    "late": {},
    "padded": {},
    "critic": {},
    "pair": {},
    "delayed": {},
    "own": {},
    "overlap": {},
    "hybrid": {"hybrid_context_parallel": True},
}


def run_without_transformer_engine():
    """These names are left undefined, or as None."""
    moe_utils.te_general_gemm = None
    for name in ("TELinear", "TEColumnParallelLinear"):
        setattr(multi_latent_attention, name, type(name, (), {}))


def run_on_the_cpu():
    """Megatron names CUDA outright."""
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = lambda self, *_, **__: self

    def on_cpu(make, *args, **kwargs):
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return make(*args, **kwargs)

    for name in ("zeros", "ones", "empty", "tensor"):
        setattr(torch, name, partial(on_cpu, getattr(torch, name)))


class FusedAttention(torch.nn.Module):
    """Stands in for Transformer Engine's attention, which needs CUDA and is the only one that takes
    packed or sliced rows. Like it, this shows torch no matmul."""

    def __init__(self, **_):
        super().__init__()

    def forward(self, query, key, value, *_, packed_seq_params=None, **__):
        output = value + query.mean(-1, keepdim=True) + key.mean(-1, keepdim=True)
        return output if packed_seq_params else output.flatten(2)


class ValueHead(torch.nn.Linear):
    """It takes the place of the vocabulary's head, as in verl's critic."""

    def forward(self, hidden, **_):
        return super().forward(hidden), None


def make_config(words):
    settings = {key: value for word in words for key, value in SETTINGS[word].items()}
    return (MLATransformerConfig if "mla" in words else TransformerConfig)(
        num_layers=4,
        hidden_size=32,
        ffn_hidden_size=64,
        num_attention_heads=4,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        use_cpu_initialization=True,
        batch_p2p_comm=False,
        deallocate_pipeline_outputs=True,
        **settings,
    )


def make_chunk(config, words, virtual_stage, groups):
    spec = get_gpt_layer_local_spec(config.num_moe_experts, multi_latent_attention="mla" in words)
    if {"packed", "cp", "mla"} & set(words):
        spec.submodules.self_attention.submodules.core_attention = FusedAttention
    place = {"ignore_virtual": virtual_stage is None, "vp_stage": virtual_stage}
    model = GPTModel(
        config,
        spec,
        VOCAB,
        LENGTH,
        pre_process=groups is not None or parallel_state.is_pipeline_first_stage(**place),
        post_process=groups is not None or parallel_state.is_pipeline_last_stage(**place),
        position_embedding_type="none",
        vp_stage=virtual_stage,
        pg_collection=groups,
    )
    if "critic" in words and model.post_process:
        model.output_layer = ValueHead(config.hidden_size, 1, bias=False)
    is_frozen_stage = model.post_process if "late" in words else model.pre_process
    if "frozen" in words and (is_frozen_stage or not {"early", "late"} & set(words)):
        for name, weight in model.named_parameters():
            weight.requires_grad_("linear_fc1" not in name)
    wrapped = Float16Module(config, model.to(DEVICE))
    return DistributedDataParallel(
        config, DistributedDataParallelConfig(), wrapped, pg_collection=groups
    )


def forward_step(words, rows, width, losses, _, chunk):
    model = chunk.module.module
    ids = torch.randint(VOCAB, (rows, width), device=DEVICE)
    positions = torch.arange(width, device=DEVICE).expand(rows, width)
    if "overlap" in words:
        model.build_schedule_plan(ids)
    # Megatron's loss takes its group from `parallel_state`.
    uses_megatrons_loss = not {"critic", "own"} & set(words)
    packing = None
    if "packed" in words:
        offsets = torch.tensor(DOCUMENT_OFFSETS, dtype=torch.int32, device=DEVICE)
        packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=offsets, cu_seqlens_kv=offsets)

    def loss(output):
        losses.append(output.float().mean().item())
        return output.float().mean(), {}

    output = chunk(
        ids if model.pre_process else None,
        positions if model.pre_process else None,
        torch.ones(1, 1, width, width, device=DEVICE).triu(1).bool(),
        labels=ids if model.post_process and uses_megatrons_loss else None,
        # As with --eod-mask-loss. Those tokens are no padding.
        loss_mask=(ids != 0).float(),
        packed_seq_params=packing,
        padding_mask=positions >= 20 if "padded" in words else None,
    )
    return output, loss


class Trainer:
    """One model's chunks and optimizer. `groups` are its own process groups, if it has any."""

    def __init__(self, config, words, groups):
        virtual = config.virtual_pipeline_model_parallel_size
        stages = range(virtual) if virtual else [None]
        self.chunks = [make_chunk(config, words, stage, groups) for stage in stages]
        weights = (weight for chunk in self.chunks for weight in chunk.parameters())
        self.weights = [weight for weight in weights if weight.requires_grad]
        self.optimizer = torch.optim.SGD(self.weights, lr=0.01)
        self.config, self.words, self.groups = config, words, groups

    def step(self, losses):
        rows = 1 if "packed" in self.words else 2
        width = LENGTH // self.config.context_parallel_size
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        schedule = schedules.forward_backward_no_pipelining
        if self.groups is None:
            schedule = get_forward_backward_func()
        schedule(
            forward_step_func=partial(forward_step, self.words, rows, width, losses),
            data_iterator=[None] * len(self.chunks),
            model=self.chunks,
            num_microbatches=ROWS // rows // self.chunks[0].dp_group.size(),
            seq_length=LENGTH,
            micro_batch_size=rows,
            forward_only=False,
            pg_collection=self.groups,
        )
        for weight in self.weights:
            weight.grad = weight.main_grad.to(weight.dtype)
        self.optimizer.step()
        self.optimizer.zero_grad()


def train(config, words, groups):
    torch.manual_seed(groups.dp.rank() if groups else parallel_state.get_data_parallel_rank())
    if DEVICE == "cuda":
        model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    actor, losses = Trainer(config, words, groups), []
    critic = Trainer(config, [*words, "critic"], groups) if "pair" in words else None
    for step in range(STEPS):
        actor.step(losses)
        if critic and (step >= 4 or "delayed" not in words):
            critic.step(losses)
    return losses


def without_cuda_streams(words):
    """Two schedules need CUDA's streams. Each stand-in is entered where the real one is."""
    if "hybrid" in words:

        def ordinary_schedule(forward_step_func, data, model, microbatches, *_):
            for _ in range(microbatches):
                output, loss_of = forward_step_func(data, model)
                loss_of(output)[0].backward()
            return [], 0

        return patch.object(
            schedules, "hybrid_context_parallel_forward_backward", ordinary_schedule
        )
    if "overlap" in words:
        return patch.object(GPTModel, "build_schedule_plan", lambda *_: None)
    return contextlib.nullcontext()


def main(out, *cases):
    run_without_transformer_engine()
    if DEVICE == "cpu":
        run_on_the_cpu()
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    for case in cases:
        words = case.split("_")
        config = make_config(words)
        parallel_state.initialize_model_parallel(
            config.tensor_model_parallel_size,
            config.pipeline_model_parallel_size,
            config.virtual_pipeline_model_parallel_size,
            context_parallel_size=config.context_parallel_size,
            expert_model_parallel_size=config.expert_model_parallel_size,
        )
        groups = None
        if "own" in words:
            groups = ProcessGroupCollection.use_mpu_process_groups()
            parallel_state.destroy_model_parallel()
            parallel_state._set_global_memory_buffer()
        with without_cuda_streams(words), warnings.catch_warnings(record=True) as caught:
            unmetered = train(config, words, groups)
            job = Job(Plan(options={"device": "h100", "out": Path(out, case)}))
            metered = train(config, words, groups)
            job.close()
        said = [str(each.message) for each in caught if "flopsight" in str(each.message)]
        losses = {"metered": metered, "unmetered": unmetered, "warnings": said}
        Path(out, f"{case}.{dist.get_rank()}.json").write_text(json.dumps(losses))
        dist.barrier()
        parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
