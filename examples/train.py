"""An ordinary training script, which knows nothing of flopsight. docs/walk.md makes it faster.

It trains a small Llama on Python's own reference manual, alone or with a frozen teacher.
"""

import argparse
import copy
import random
import re
from collections import Counter
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

SEQ_LEN, BATCH = 256, 4
TEXTS = [
    " ".join(p.split()) for text in topics.values() for p in text.split("\n\n") if len(p) > 150
]
WORDS = [word for word, _ in Counter(re.findall(r"\w+ ?", " ".join(TEXTS))).most_common(1792)]
PIECES = sorted([*WORDS, *map(chr, range(1, 256))], key=len, reverse=True)


def tokenise(text):
    """The longest piece that fits, again and again. 0 is padding."""
    ids, text = [], text.encode().decode("latin-1")
    while text and len(ids) < SEQ_LEN:
        found = next(n for n, piece in enumerate(PIECES) if text.startswith(piece))
        ids.append(found + 1)
        text = text[len(PIECES[found]) :]
    return ids


def padded(rows):
    ids = torch.tensor([row + [0] * (SEQ_LEN - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--ahead", action="store_true", help="tokenise before training")
    parser.add_argument("--pack", action="store_true", help="fill every row with text")
    parser.add_argument("--teacher", action="store_true", help="distil from a frozen model too")
    args = parser.parse_args()

    texts = random.Random(0).choices(TEXTS, k=args.steps * BATCH)
    if args.pack:
        texts = [" ".join(random.Random(text).choices(TEXTS, k=12)) for text in texts]
    if args.ahead:
        loader = DataLoader(list(map(tokenise, texts)), BATCH, collate_fn=padded)
    else:
        loader = DataLoader(texts, BATCH, collate_fn=lambda some: padded(map(tokenise, some)))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=2048, num_hidden_layers=2, use_cache=False, **sizes)
    model = LlamaForCausalLM(config).to(device)
    teacher = copy.deepcopy(model).requires_grad_(False) if args.teacher else None
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for batch in loader:
        batch = {name: part.to(device) for name, part in batch.items()}
        output = model(**batch)
        loss = output.loss
        if teacher:
            targets = teacher(batch["input_ids"], batch["attention_mask"]).logits
            loss = loss + torch.nn.functional.mse_loss(output.logits, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"loss {loss.item():.2f}")


if __name__ == "__main__":
    main()
