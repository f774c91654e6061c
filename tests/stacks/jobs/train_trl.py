"""TRL's trainers on a tiny Llama, with their default gradient checkpointing."""

from functools import partial

import cases
import trl.trainer.utils
import words
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer
from words import sentence


def saved_llama(folder, hidden):
    config = LlamaConfig(
        vocab_size=words.VOCABULARY,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    words.tokenizer().save_pretrained(folder)
    return folder


def sizes_of(batch):
    """Each sequence's real and labelled tokens, and all real tokens but the last column's."""
    if "prompt_mask" in batch:
        labelled = batch["completion_mask"].sum(1)
        lengths = batch["prompt_mask"].sum(1) + labelled
        last_column = batch["completion_mask"][:, -1]
    elif "attention_mask" in batch:
        scored = batch["completion_mask"] if "completion_mask" in batch else batch["labels"] != -100
        labelled, lengths = scored[:, 1:].sum(1), batch["attention_mask"].sum(1)
        last_column = batch["attention_mask"][:, -1]
    else:
        labelled = (batch["labels"][:, 1:] != -100).sum(1)
        lengths = (batch["position_ids"].flatten() == 0).cumsum(0).bincount()[1:]
        last_column = labelled.new_ones(1)
    return {
        "lengths": lengths.tolist(),
        "labelled": labelled.tolist(),
        "shifted": int(lengths.sum() - last_column.sum()),
        "generated": "prompt_mask" in batch or "generated" in batch,
    }


def noting_sizes(trainer_class, batches):
    class NotingTrainer(trainer_class):
        def compute_loss(self, model, inputs, *args, **kwargs):
            batches.append(sizes_of(inputs))
            return super().compute_loss(model, inputs, *args, **kwargs)

    return NotingTrainer


def train(trainer_class, config, draw_row, **options):
    batches = []
    trainer = noting_sizes(trainer_class, batches)(
        saved_llama("policy", hidden=32),
        args=config,
        train_dataset=Dataset.from_list([draw_row() for _ in range(8 * config.max_steps + 64)]),
        processing_class=words.tokenizer(),
        **options,
    )
    trainer.train()
    return {"losses": cases.logged_losses(trainer), "batches": batches}


def arguments(steps, backend):
    batch = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    return cases.trainer_arguments(steps, backend) | batch


def sft(backend, steps=6, **options):
    def draw_row():
        return {"prompt": sentence(10, 60), "completion": sentence(4, 30)}

    config = SFTConfig(**arguments(steps, backend), max_length=128, **options)
    return train(SFTTrainer, config, draw_row)


def dpo(backend, steps=6):
    def draw_row():
        return {"prompt": sentence(10, 50), "chosen": sentence(4, 30), "rejected": sentence(4, 30)}

    return train(DPOTrainer, DPOConfig(**arguments(steps, backend)), draw_row)


def grpo(backend, steps=6, **options):
    def count_sevens(completions, **_):
        return [float(completion.count("7")) for completion in completions]

    config = GRPOConfig(
        **arguments(steps, backend),
        num_generations=2,
        max_completion_length=12,
        beta=0.1,
        **options,
    )
    return train(
        GRPOTrainer, config, lambda: {"prompt": sentence(8, 50)}, reward_funcs=count_sevens
    )


class MarkingGKDTrainer(GKDTrainer):
    def generate_on_policy_outputs(self, model, inputs, generation_config):
        inputs["generated"] = True
        return super().generate_on_policy_outputs(model, inputs, generation_config)


def gkd(backend, **options):
    def draw_row():
        question = {"role": "user", "content": sentence(10, 50)}
        return {"messages": [question, {"role": "assistant", "content": sentence(4, 30)}]}

    config = GKDConfig(**arguments(6, backend), lmbda=0.5, max_new_tokens=12, **options)
    return train(MarkingGKDTrainer, config, draw_row, teacher_model=saved_llama("teacher", 64))


def scoring_labels_only(case, backend):
    """TRL runs its head on the labelled positions alone where it has Triton, as on a GPU."""
    trl.trainer.utils._use_triton = lambda device: True
    return case(backend)


if __name__ == "__main__":
    cases.main(
        {
            "sft": sft,
            "sft_labels": partial(scoring_labels_only, sft),
            "sft_packed": partial(sft, packing=True),
            "sft_labels_long": partial(scoring_labels_only, partial(sft, steps=60)),
            "dpo": dpo,
            "dpo_labels": partial(scoring_labels_only, dpo),
            "dpo_long": partial(dpo, steps=30),
            "grpo": grpo,
            "grpo_labels": partial(scoring_labels_only, grpo),
            "grpo_reuse": partial(grpo, steps_per_generation=4),
            "grpo_long": partial(grpo, steps=30),
            "gkd": partial(gkd, gradient_checkpointing=False),
            # With checkpointing, which is its default, GKD generates without a cache.
            "gkd_uncached": gkd,
        }
    )
