"""A training script that knows of no meter. It prints its own time for a step.

usage: job.py dense|padded|moe STEPS, or job.py busy STEPS SECONDS
"""

import sys
import time

import torch
import transformers

SIZES = {
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 384,
    "vocab_size": 1000,
    "use_cache": False,
}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
WIDTH = 128
LENGTHS = {"padded": (128, 64, 40, 24), "busy": (16,)}
WARM_UP = 15


def lengths(kind):
    return LENGTHS.get(kind, (WIDTH,) * 4)


def main(kind, steps):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    family, more = ("mixtral", EXPERTS) if kind == "moe" else ("llama", {})
    if kind == "busy":
        # The time of real work varies between processes by more than a meter adds.
        more = {"num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, **SIZES | more)
    model = transformers.AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    real = torch.tensor(lengths(kind))
    mask = (torch.arange(int(real.max())) < real[:, None]).long()
    ids = torch.randint(1, 1000, mask.shape) * mask
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}

    ends = []
    for each in torch.utils.data.DataLoader([batch] * steps, batch_size=None):
        model(**each).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if kind == "busy":
            # A fixed wait, so that a meter's time adds to the step and hides in nothing.
            until = time.perf_counter() + float(sys.argv[3])
            while time.perf_counter() < until:
                pass
        ends.append(time.perf_counter())
    print((ends[-1] - ends[WARM_UP]) / (steps - 1 - WARM_UP))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
