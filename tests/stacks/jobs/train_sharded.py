"""A tiny Llama whose weights DeepSpeed or FSDP shards between two Gloo ranks, or on one GPU.

Each case named after the output folder trains with and without a meter.
"""

import json
import sys
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from peft.utils.other import fsdp_auto_wrap_policy
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from flopsight.meter.auto.job import Job
from flopsight.meter.auto.plan import Plan

STEPS, MICRO_BATCHES, ROWS, LENGTH, VOCAB = 12, 2, 2, 32, 500
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def make_model(with_lora):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(DEVICE)
    if with_lora:
        adapters = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        return peft.get_peft_model(model, adapters)
    return model


def adamw(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])


def micro_batches():
    torch.manual_seed(dist.get_rank())
    for _ in range(STEPS * MICRO_BATCHES):
        ids = torch.randint(VOCAB, (ROWS, LENGTH)).to(DEVICE)
        yield {"input_ids": ids, "labels": ids}


def train_with_deepspeed(model, stage):
    import deepspeed

    # Its shared-memory collectives would have to be compiled. Gloo's do the same.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    zero = {
        "stage": stage,
        "reduce_bucket_size": 10**5,
        "allgather_bucket_size": 10**5,
        "stage3_param_persistence_threshold": 0,
    }
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)
    for batch in micro_batches():
        loss = engine(**batch).loss
        engine.backward(loss)
        engine.step()
        yield loss.item()


def train_with_fsdp(model, version, mixes_frozen_weights):
    if version == 1:
        policy = ModuleWrapPolicy({LlamaDecoderLayer})
        if isinstance(model, peft.PeftModel) and not mixes_frozen_weights:
            policy = fsdp_auto_wrap_policy(model)  # The Trainer's, which wraps each adapter apart.
        model = fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=policy,
            device_id=DEVICE,
            use_orig_params=True,
        )
    else:
        mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
        layers = [part for part in model.modules() if isinstance(part, LlamaDecoderLayer)]
        for part in (*layers, model):
            fsdp.fully_shard(part, mesh=mesh)
    optimizer = adamw(model)
    for number, batch in enumerate(micro_batches(), 1):
        loss = model(**batch).loss
        loss.backward()
        if number % MICRO_BATCHES == 0:
            optimizer.step()
            optimizer.zero_grad()
        yield loss.item()


def train(case):
    library, number, *words = case.split("_")
    model = make_model("lora" in words)
    if library == "zero":
        return list(train_with_deepspeed(model, int(number)))
    return list(train_with_fsdp(model, int(number), "mixed" in words))


def main(out, *cases):
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    for case in cases:
        unmetered = train(case)
        job = Job(Plan(options={"device": "h100", "out": Path(out, case)}))
        metered = train(case)
        job.close()
        losses = {"metered": metered, "unmetered": unmetered}
        Path(out, f"{case}.{dist.get_rank()}.json").write_text(json.dumps(losses))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
