"""The planner's allocated memory, beside torch's `MemTracker` on real steps of small models."""

import statistics
import warnings
from typing import NamedTuple

import torch
import transformers
from torch.distributed._tools.mem_tracker import MemTracker

import flopsight

SMALL = {
    "hidden_size": 256,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 896,
    "vocab_size": 4000,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}


class Case(NamedTuple):
    """A job on one device. `changes` replace the sizes of `SMALL`."""

    model_type: str = "llama"
    seq_len: int = 512
    micro_batch: int = 2
    accumulation: int = 2
    recompute: str = "none"
    attention: str = "sdpa"
    dtype: str = "bf16"
    lora_rank: int | None = None
    changes: tuple = ()

    def config(self):
        return {"model_type": self.model_type, **SMALL, **dict(self.changes)}


CASES = [
    Case(),
    Case(accumulation=1),
    Case(seq_len=32, micro_batch=1, changes=(("vocab_size", 16000),)),
    Case(seq_len=32, accumulation=1, changes=(("tie_word_embeddings", True),)),
    Case(recompute="full"),
    Case(recompute="full", changes=(("vocab_size", 256),)),
    Case(attention="eager"),
    Case(attention="eager", recompute="full"),
    Case(dtype="fp32"),
    Case(lora_rank=8),
    Case(lora_rank=8, recompute="full"),
    Case("mistral", changes=(("sliding_window", None),)),
    Case("qwen2"),
    Case("qwen3"),
    Case("phi3"),
    Case("mixtral", changes=(("num_local_experts", 4), ("sliding_window", None))),
]


class Tracker(MemTracker):
    """Its hooks only say which tensors are gradients, and a frozen weight refuses them."""

    def _track_module_params_and_buffers(self, module, install_grad_hooks=True):
        return super()._track_module_params_and_buffers(module, install_grad_hooks=False)


def tracked_bytes(case):
    """The peak of two steps, so that the optimizer's state exists."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**case.config(), use_cache=False)
    dtype = torch.bfloat16 if case.dtype == "bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=case.attention
    ).to(dtype)
    if case.lora_rank:
        import peft

        adapters = peft.LoraConfig(r=case.lora_rank, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    if case.recompute == "full":
        model.gradient_checkpointing_enable({"use_reentrant": True})
        if case.lora_rank:
            model.enable_input_require_grads()
    model.train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    ids = torch.randint(config.vocab_size, (case.micro_batch, case.seq_len))
    tracker = Tracker()
    tracker.track_external(model, optimizer)
    with tracker:
        for _ in range(2):
            for _ in range(case.accumulation):
                with torch.autocast("cpu", enabled=bool(case.lora_rank)):
                    loss = model(input_ids=ids, labels=ids).loss
                loss.backward()
                tracker.reset_mod_stats()
            optimizer.step()
            optimizer.zero_grad()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def predicted_bytes(case):
    plan = flopsight.plan(
        model=case.config(),
        device="h100",
        framework="transformers",
        zero=0,
        global_batch=case.micro_batch * case.accumulation,
        **{name: getattr(case, name) for name in "seq_len micro_batch recompute".split()},
        **{name: getattr(case, name) for name in "attention dtype lora_rank".split()},
    )
    return plan.layouts[0].memory_bytes


def main():
    warnings.simplefilter("ignore")
    errors = []
    for case in CASES:
        tracked, predicted = tracked_bytes(case), predicted_bytes(case)
        errors.append(abs(predicted / tracked - 1))
        unusual = {k: v for k, v in case._asdict().items() if v != Case._field_defaults[k]}
        print(f"{tracked / 2**20:6.1f} MiB, predicted {predicted / tracked - 1:+6.1%}  {unusual}")
    median = statistics.median(errors)
    met = "met" if median <= 0.02 else "MISSED"
    print(f"median error {median:.1%}, worst {max(errors):.1%}; target 2% {met}")


if __name__ == "__main__":
    main()
