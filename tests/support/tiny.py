"""A Llama small enough to count by hand.

A layer's weights: q and o 2·32·32, k and v 2·32·16, the MLP 3·32·48, which is 7,680. Two layers
and a head of 32·100 make 18,560, at 6 FLOPs a token. A query-key pair costs 6·4·(8 + 8) a layer.
"""

CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 100,
}
PARAMS = 18_560 + 32 * 100 + 5 * 32
PER_TOKEN = 6 * 18_560
PER_PAIR = 2 * 6 * 4 * 16


def exact(*lengths):
    return sum(PER_TOKEN * n + PER_PAIR * n * (n + 1) // 2 for n in lengths)


def model(**changes):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**{**CONFIG, "use_cache": False, **changes})
    return transformers.AutoModelForCausalLM.from_config(config)


def batch(*lengths, width=None):
    import torch

    width = width or max(lengths)
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    ids = (torch.arange(mask.numel()).view_as(mask) * 7 % 90 + 5) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def codes(result):
    return [finding.code for finding in result.findings]
