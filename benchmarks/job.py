"""Training scripts that know of no meter.

job.py count dense|padded|moe STEPS           trains a small language model
job.py brief text|towers                      trains five steps, and prints its peak memory
job.py paced text|deep|towers same|new STEPS  steps for each line of its input, and prints the time

A paced step's time includes the CPU time that the process's other threads have taken since the last
one, so a meter hides nothing in them.
"""

import itertools
import math
import random
import resource
import sys
import time

import torch
from torch import nn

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
# The time of real work varies between processes by more than a meter adds, so there is little.
PACED_SIZES = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50}
DEEP_LAYERS = 12
# The batches then repeat, after more shapes than flopsight remembers.
DISTINCT_BATCHES = 4000


def lengths(kind):
    return (128, 64, 40, 24) if kind == "padded" else (128,) * 4


def language_model(family, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(family, **SIZES | sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def text_batch(lengths):
    real = torch.tensor(lengths)
    mask = (torch.arange(int(real.max())) < real[:, None]).long()
    ids = torch.randint(1, 50, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


class Towers(nn.Module):
    """A model that no config describes, with two inputs whose sizes vary apart."""

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.Conv2d(8, 16, 1))
        self.embedding = nn.Embedding(50, 16)
        self.text = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)

    def forward(self, input_ids, pixel_values):
        images = self.image(pixel_values).mean((2, 3))
        texts = self.text(self.embedding(input_ids)).mean(1)
        return {"loss": (images - texts).square().mean()}


def small_job(kind, shapes, steps):
    """A model and its batches. With `new` shapes, no two batches have the same."""
    if kind == "towers":
        model = Towers()
        choices = itertools.product(range(1, 5), range(4, 20), range(6, 14), range(6, 14))
    else:
        layers = DEEP_LAYERS if kind == "deep" else 1
        model = language_model("llama", **PACED_SIZES, num_hidden_layers=layers)
        choices = itertools.product(range(1, 65), range(4, 68))
    sizes = random.sample(list(choices), steps)
    if shapes == "same":
        sizes = [(2, 16, 10, 10)] * steps
    if kind != "towers":
        return model, [text_batch([n] + [n // 2] * (rows - 1)) for rows, n, *_ in sizes]
    return model, [
        {"input_ids": torch.randint(50, (rows, n)), "pixel_values": torch.randn(rows, 3, *image)}
        for rows, n, *image in sizes
    ]


def training_steps(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for batch in torch.utils.data.DataLoader(batches, batch_size=None):
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def count(kind, steps):
    model = language_model("mixtral", **EXPERTS) if kind == "moe" else language_model("llama")
    list(training_steps(model, [text_batch(lengths(kind))] * int(steps)))


def brief(kind):
    list(training_steps(*small_job(kind, "new", 5)))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def paced(kind, shapes, count):
    model, batches = small_job(kind, shapes, DISTINCT_BATCHES)
    steps = training_steps(model, batches * math.ceil(int(count) / DISTINCT_BATCHES))
    other_threads_s = 0.0
    for _ in sys.stdin:
        started = time.perf_counter()
        next(steps)
        step_s = time.perf_counter() - started
        before_s, other_threads_s = other_threads_s, time.process_time() - time.thread_time()
        print(step_s + other_threads_s - before_s, flush=True)


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    {"count": count, "brief": brief, "paced": paced}[sys.argv[1]](*sys.argv[2:])
