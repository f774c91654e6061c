"""Train a small Llama on Python's own reference manual, and print its MFU."""

import argparse
import random
import time
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import flopsight

SEQ_LEN = 256
PAD = 0


def batches(size, device):
    """Paragraphs as bytes, padded to one length, without end."""
    paragraphs = [" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")]
    texts = [list(p.encode()[:SEQ_LEN]) for p in paragraphs if len(p) > 150]
    draw = random.Random(0)
    while True:
        rows = [text + [PAD] * (SEQ_LEN - len(text)) for text in draw.choices(texts, k=size)]
        ids = torch.tensor(rows, device=device)
        mask = ids != PAD
        yield {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--out", default="runs/demo")
    args = parser.parse_args()

    gpu = torch.cuda.is_available()
    device, width, batch_size = ("cuda", 1024, 32) if gpu else ("cpu", 256, 4)
    half = torch.bfloat16 if not gpu or torch.cuda.is_bf16_supported(False) else torch.float16
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=4,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 128,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3 * 256 / width)

    deadline = time.monotonic() + args.seconds
    with flopsight.Meter(model, out=args.out) as meter:
        for step, batch in enumerate(meter.iter(batches(batch_size, device)), start=1):
            with torch.autocast(device, half, enabled=gpu):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            meter.step(batch)
            if step == 1 or step % 10 == 0:
                print(f"step {step:4}  loss {loss.item():.3f}", flush=True)
            if step >= 3 and time.monotonic() > deadline:
                break
    print(f"\n{meter.report()}")


if __name__ == "__main__":
    main()
