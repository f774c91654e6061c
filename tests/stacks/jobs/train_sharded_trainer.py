"""A tiny Llama under the Hugging Face Trainer or an Accelerate loop, sharded between two ranks.

    torchrun --nproc-per-node 2 train_sharded_trainer.py RESULTS CASE ...

A case is named like `trainer-zero3-lora-recompute`: the loop, the sharding, and any options. It
trains for one epoch on padded rows, with gradient accumulation, and evaluates and saves half-way.
Each runs in a fork of its own, so that the libraries are imported once.
"""

import gc
import json
import os
import sys
from pathlib import Path

import accelerate
import deepspeed  # noqa: F401
import peft
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

STEPS, MICRO_BATCHES, ROWS, RANKS, VOCAB = 12, 2, 2, 2, 200
# By version. Without a GPU, FSDP 1 can neither broadcast its weights nor gather a full state.
FSDP_ON_A_CPU = {1: {"sync_module_states": False, "state_dict_type": "SHARDED_STATE_DICT"}, 2: {}}


def allow_cpu():
    """The only changes to the libraries."""
    # Accelerate shards only what it takes for a job on several GPUs.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    several_gpus = "gloo", accelerate.DistributedType.MULTI_GPU
    accelerate.PartialState._prepare_backend = lambda *_: several_gpus
    # DeepSpeed's shared-memory collectives would have to be compiled. Gloo's do the same.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None


def make_rows(count):
    """Row `i` has 9 + 7i mod 24 tokens."""
    return [{"input_ids": torch.randint(1, VOCAB, (9 + 7 * i % 24,))} for i in range(count)]


def pad(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def make_model(options):
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    if "lora" in options:
        adapters = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        return peft.get_peft_model(model, adapters)
    return model


def deepspeed_config(stage):
    return {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": 1.0,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 10**5,
            "allgather_bucket_size": 10**5,
            "stage3_param_persistence_threshold": 0,
        },
    }


def train_with_trainer(library, number, options):
    if library == "zero":
        sharding = {"deepspeed": deepspeed_config(number)}
    else:
        sharding = {"fsdp": True, "fsdp_config": {"version": number, **FSDP_ON_A_CPU[number]}}
    arguments = TrainingArguments(
        output_dir="checkpoints",
        num_train_epochs=1,
        per_device_train_batch_size=ROWS,
        per_device_eval_batch_size=ROWS,
        gradient_accumulation_steps=MICRO_BATCHES,
        gradient_checkpointing="recompute" in options,
        eval_strategy="steps",
        eval_steps=STEPS // 2,
        save_steps=STEPS // 2,
        logging_steps=1,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
        **sharding,
    )
    trainer = Trainer(
        make_model(options),
        arguments,
        data_collator=pad,
        train_dataset=make_rows(STEPS * MICRO_BATCHES * ROWS * RANKS),
        eval_dataset=make_rows(2 * ROWS * RANKS),
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return trainer.accelerator, trainer.model_wrapped, losses


def make_accelerator(library, number):
    if library == "zero":
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=deepspeed_config(number))
        sharding = {"deepspeed_plugin": plugin}
    else:
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=number,
            auto_wrap_policy="transformer_based_wrap",
            use_orig_params=True if number == 1 else None,
            **FSDP_ON_A_CPU[number],
        )
        sharding = {"fsdp_plugin": plugin}
    return accelerate.Accelerator(gradient_accumulation_steps=MICRO_BATCHES, **sharding)


def train_with_accelerate(library, number, options):
    accelerator = make_accelerator(library, number)
    model = make_model(options)
    if "recompute" in options:
        model.gradient_checkpointing_enable()
    if "lora" in options and (library, number) == ("fsdp", 1):
        policy = peft.utils.other.fsdp_auto_wrap_policy(model)
        accelerator.state.fsdp_plugin.auto_wrap_policy = policy
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    loader = DataLoader(make_rows(STEPS * MICRO_BATCHES * ROWS * RANKS), ROWS, collate_fn=pad)
    held_out = DataLoader(make_rows(2 * ROWS * RANKS), ROWS, collate_fn=pad)
    model, optimizer, loader, held_out = accelerator.prepare(model, optimizer, loader, held_out)
    losses = []
    for batch in loader:
        model.train()
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if not accelerator.sync_gradients:
            continue
        losses.append(loss.item())
        if len(losses) % (STEPS // 2) == 0:
            model.eval()
            with torch.no_grad():
                for rows in held_out:
                    accelerator.gather(model(**rows).loss)
            accelerator.save_state("checkpoints")
    return accelerator, model, losses


def sharding_in_use(accelerator, model):
    """So that a test can tell that no library has fallen back to plain data parallelism."""
    if accelerator.distributed_type == accelerate.DistributedType.DEEPSPEED:
        return f"zero{int(model.zero_optimization_stage())}"
    if isinstance(model, dist.fsdp.FullyShardedDataParallel):
        return "fsdp1"
    return "fsdp2" if isinstance(model, dist.fsdp.FSDPModule) else None


def run_case(case, folder):
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    loop, sharding, *options = case.split("-")
    train = train_with_trainer if loop == "trainer" else train_with_accelerate
    accelerator, model, losses = train(sharding[:-1], int(sharding[-1]), options)
    result = {"losses": losses, "sharding": sharding_in_use(accelerator, model)}
    Path(f"rank-{rank}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def main(results, *cases):
    allow_cpu()
    gc.freeze()  # Or each fork spends seconds on collecting the imports as it exits.
    for case in cases:
        if (child := os.fork()) == 0:
            run_case(case, Path(results, case).absolute())
            return
        if os.waitpid(child, 0)[1] != 0:
            sys.exit(f"{case} failed")


if __name__ == "__main__":
    main(*sys.argv[1:])
