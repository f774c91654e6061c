"""Teach SmolLM2-135M-Instruct to answer sums briefly, with TRL's GRPOTrainer.

    pip install trl
    python examples/grpo.py

Each step samples answers from the policy, scores them with a frozen reference model, and trains
on them. It takes about two minutes on a CPU, and the first run downloads 270 MB.
"""

import argparse
import random
import re
import tempfile

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def draw_sum(rng):
    terms = [rng.randint(1, 12) for _ in range(rng.randint(2, 3))]
    question = f"What is {' + '.join(map(str, terms))}?"
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return {"prompt": prompt, "total": sum(terms)}


def right_and_brief(completions, total, **_):
    answers = [completion[0]["content"] for completion in completions]
    return [
        (str(expected) in re.findall(r"\d+", answer)) - len(answer) / 100
        for answer, expected in zip(answers, total, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description="Train on sums with GRPO.")
    parser.add_argument("--steps", type=int, default=12)
    steps = parser.parse_args().steps
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            output_dir=scratch,
            max_steps=steps,
            per_device_train_batch_size=4,
            num_generations=2,
            max_completion_length=12,
            beta=0.04,  # Above 0, the loss has a KL term, which needs the reference model.
            use_cpu=not torch.cuda.is_available(),
            bf16=torch.cuda.is_available(),
            gradient_checkpointing=False,
            save_strategy="no",
            report_to=[],
        )
        trainer = GRPOTrainer(
            MODEL,
            reward_funcs=right_and_brief,
            args=config,
            train_dataset=Dataset.from_list([draw_sum(rng) for _ in range(64)]),
        )
        print("mean loss:", trainer.train().training_loss)


if __name__ == "__main__":
    main()
