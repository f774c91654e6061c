"""Count every causal-LM type that transformers registers, and check each count independently.

Each type is built from its default config, at full size. The check is torch's own counter over a
forward and backward pass (tests/support/operator_count.py): on the meta device, or where the model
needs values, on a shrunken copy that flopsight then counts too.
"""

import argparse
import collections
import copy
import multiprocessing
import signal
import sys
import time
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as TYPES

import flopsight

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.operator_count import operator_count

SEQ_LEN = 48
WHOLE = ("read", "traced", "traced at one size")
SMALL = {
    "num_hidden_layers": 2,
    "vocab_size": 1000,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
}
INDEXER = {
    "partial_rotary_factor": 0.25,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
# transformers cannot build these from their defaults alone, so the missing keys are given.
COMPLETED = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 10_000}}
    },
    "dbrx": {"attn_config": {"rope_theta": 500_000, "clip_qkv": 8}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "conv", "conv", "full_attention"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp_text": INDEXER,
    "qwen4_exp": {"text_config": INDEXER},
    "xmod": {"default_language": "en_XX"},
}


def default_config(model_type):
    config = transformers.AutoConfig.for_model(model_type, **COMPLETED.get(model_type, {}))
    config.architectures = [TYPES[model_type]]
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    return config


def build(config, device, experts):
    kind = getattr(transformers, config.architectures[0])
    config = copy.deepcopy(config)
    if kind.config_class is type(getattr(config, "text_config", None)):
        config = config.text_config
    with torch.device(device):
        model = kind._from_config(config, attn_implementation="eager", dtype=torch.float32)
    for part in model.modules():
        if hasattr(part, "config"):
            part.config._experts_implementation_internal = experts
    return model.train()


def idle_experts(model):
    """Llama 4's code runs every expert for every token, of which only top-k are needed."""
    if model.config.model_type != "llama4_text":
        return 0
    bank = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    experts, top_k = model.config.num_local_experts, model.config.num_experts_per_tok
    return 6 * SEQ_LEN * bank // experts * (experts - top_k)


def independent(config, device):
    """Parameters and unmasked FLOPs of the real model."""
    model = build(config, device, "batched_mm" if device == "meta" else "eager")
    ids = torch.full((1, SEQ_LEN), 7, device=device)
    masks = [{}, {"attention_mask": torch.ones(1, 1, SEQ_LEN, SEQ_LEN, device=device)}]
    for options in masks[: 1 + (device == "meta")]:
        try:
            flops = operator_count(model, input_ids=ids, use_cache=False, **options)
        except Exception as error:
            failure = error
        else:
            return sum(p.numel() for p in model.parameters()), flops - idle_experts(model)
    raise failure


def shrunken(config):
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for key, size in SMALL.items():
        if type(getattr(text, key, None)) is int:
            setattr(text, key, min(size, getattr(text, key)))
    for key in ("pad_token_id", "bos_token_id", "eos_token_id"):
        if type(getattr(text, key, None)) is int:
            setattr(text, key, min(getattr(text, key), 3))
    for key in ("layer_types", "mlp_layer_types"):
        if vars(text).get(key):
            setattr(text, key, getattr(text, key)[: SMALL["num_hidden_layers"]])
    if sum(p.numel() for p in build(config, "meta", "eager").parameters()) > 1e9:
        raise MemoryError("too large for the CPU")
    return config


def ours(config):
    count = flopsight.flops(config, seq_len=SEQ_LEN, convention="unmasked")
    scans = sum(entry.flops for entry in count.entries if entry.group == "scan")
    return count.params, count.model_flops - scans


def check(config):
    try:
        real, counted = independent(config, "meta"), ours(config)
    except Exception:
        try:
            config = shrunken(config)
            real, counted = independent(config, "cpu"), ours(config)
        except Exception as error:
            return f"unchecked ({type(error).__name__}: {str(error)[:60]!r})"
    if real == counted:
        return "equal"
    return f"DIFFERS (parameters x{counted[0] / real[0]:.6f}, FLOPs x{counted[1] / real[1]:.6f})"


def sweep(model_type):
    def give_up(*_):
        raise TimeoutError

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, give_up)
    try:
        config = default_config(model_type)
    except Exception as error:
        return model_type, "refused", 0, "-", f"no default config: {str(error)[:80]!r}"
    start = time.perf_counter()
    try:
        # The default length is long enough for windows and sparse attention to show.
        count = flopsight.flops(config)
        seconds = time.perf_counter() - start
    except flopsight.InputError as error:
        return model_type, "refused", 0, "-", str(error).partition(". Pass")[0][:200]
    status = "read" if count.origin == "config" else "traced"
    notes = count.gaps or [f.message for f in count.findings if f.code == "counted-at-one-size"]
    status += " with gaps" if count.gaps else " at one size" * bool(notes)
    signal.alarm(90)
    verdict = "-" if count.gaps else check(config)
    signal.alarm(0)
    return model_type, status, seconds, verdict, "; ".join(notes)[:200]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(TYPES))
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    totals, checks = collections.Counter(), collections.Counter()
    with multiprocessing.get_context("fork").Pool(args.jobs, maxtasksperchild=8) as pool:
        for name, status, seconds, verdict, notes in pool.imap(sweep, args.types):
            print(f"{name:26} {status:18} {seconds:5.1f} s  {verdict}  {notes}", flush=True)
            totals[status] += 1
            if status in WHOLE:
                checks[verdict.split()[0]] += 1
    whole = sum(totals[status] for status in WHOLE)
    print(f"\ntransformers {transformers.__version__}, {len(args.types)} types: {dict(totals)}")
    print(f"counted with no gap: {whole} ({whole / len(args.types):.1%}), of which {dict(checks)}")
    return 1 if checks["DIFFERS"] else 0


if __name__ == "__main__":
    sys.exit(main())
