"""Ceilings by hand. An H100 has 989.4 TFLOP/s and 3.35 TB/s."""

import json
import random

import pytest
from pytest import approx

import flopsight

RIDGE = 989.4 / 3.35
LLAMA = "roofline --model llama-3.1-8b --device h100"
# Without its table of embeddings, of 128,256 × 4,096.
READ = 8_030_261_248 - 128_256 * 4096
KV = 2 * 32 * 8 * 128 * 2


@pytest.mark.parametrize(
    ("words", "ceiling"),
    [
        ("roofline --params 8.03B --device h100", 0.108),
        (f"{LLAMA} --context 0", 0.108),
        (f"{LLAMA} --context 2048", 0.074),
        (f"{LLAMA} --context 8k", 0.042),
    ],
)
def test_the_published_ceilings(words, ceiling, cli):
    result = cli(words, "--batch 32")
    assert (round(result["mfu_ceiling"], 3), result["bound"]) == (ceiling, "memory")


def test_bytes_speed_and_room(cli):
    result = cli(LLAMA, "--batch 32 --context 2k")
    assert (result["weight_bytes"], result["cache_bytes"]) == (2 * READ, 32 * 2048 * KV)
    assert result["tokens_per_s_ceiling"] == approx(32 * 3.35e12 / (2 * READ + 32 * 2048 * KV))
    assert result["max_batch"] == (80e9 - 2 * 8_030_261_248) // (2048 * KV)
    assert (result["fits"], result["compute_bound_batch"]) == (True, None)
    assert {(p["batch"], p["context"]): p["fits"] for p in result["sweep"]}[256, 2048] is False
    assert cli("roofline --params 8B --device h100")["compute_bound_batch"] == int(RIDGE) + 1
    assert cli(LLAMA, "--phase prefill --seq-len 2k")["bound"] == "compute"
    assert "does-not-fit" in cli("roofline --model llama-3.1-70b --device h100")["codes"]
    assert cli(LLAMA, "--phase train")["held_weight_bytes"] == 16 * 8_030_261_248


@pytest.mark.parametrize(
    ("model", "context", "elements"),
    [
        ("deepseek-v3", 1000, 61 * (512 + 64) * 1000),
        ("gemma-2-9b", 8000, 21 * 2 * 8 * 256 * (8000 + 4096)),
        ("gpt-oss-20b", 1000, 12 * 2 * 8 * 64 * (1000 + 128)),
        # Twelve layers attend. Each of 36 keeps 32 states of 128 × 128, and three earlier inputs of
        # 8,192 channels, which it reads and writes.
        ("qwen3-next-80b-a3b", 1000, 12 * 2 * 2 * 256 * 1000 + 2 * 36 * (32 * 128**2 + 3 * 8192)),
    ],
)
def test_each_kind_of_cache(model, context, elements, cli):
    words = f"roofline --device h100 --model {model} --context {context}"
    assert cli(words)["cache_bytes"] == 2 * elements


@pytest.mark.parametrize("batch", [1, 4, 64])
def test_the_experts_that_a_batch_touches_against_a_simulation(batch):
    draw, expert = random.Random(0), 32 * 3 * 4096 * 14336
    rounds = ({e for _ in range(batch) for e in draw.sample(range(8), 2)} for _ in range(4000))
    touched = sum(map(len, rounds)) / 4000
    dense = 46_702_792_704 - 8 * expert - 32_000 * 4096
    found = flopsight.roofline("mixtral-8x7b", device="h100", batch=batch)
    assert found.weight_bytes == approx(2 * (dense + touched * expert), rel=0.01)


def test_tensor_parallelism_stops_at_the_heads_of_the_cache(cli):
    whole, eight, sixteen = (cli(LLAMA, f"--context 1000 --tp {tp}") for tp in (1, 8, 16))
    norms, keys = 2 * 65 * 4096, 2 * 32 * 2 * 4096 * 1024
    assert (eight["flops"], eight["cache_bytes"]) == (whole["flops"] / 8, 1000 * KV / 8)
    assert sixteen["cache_bytes"] == 1000 * KV / 8
    assert sixteen["weight_bytes"] == (2 * READ - norms - keys) / 16 + keys / 8 + norms
    latent = cli("roofline --model deepseek-v3 --device h200 --tp 8 --context 1000")
    assert latent["cache_bytes"] == 2 * 61 * 576 * 1000
    assert "32 heads" in cli.error(LLAMA, "--tp 3")
    assert "32 heads" in cli.error(LLAMA, "-n 3")


def test_stored_precision(cli, tmp_path):
    wide = 128_256 * 4096 + 65 * 4096
    result = cli(LLAMA, "--context 1000 --weight-dtype int4 --kv-dtype fp8_e4m3")
    assert result["weight_bytes"] == (READ - wide) / 2 + 2 * wide
    assert (result["cache_bytes"], result["dtype"]) == (1000 * KV / 2, "bf16")
    assert cli(LLAMA, "--weight-dtype 4.5")["weight_bytes"] == READ * 4.5 / 8
    config = {"model_type": "llama", "quantization_config": {"quant_method": "awq", "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cli("roofline --device h100 --model", tmp_path)["weight_bits"] == approx(4.47, abs=0.01)
    assert cli("roofline --model gpt-oss-120b --device h100")["fits"]


def test_a_tied_head_is_read_and_held_once(cli):
    result = cli("roofline --model llama-3.2-1b --device h100")
    assert result["weight_bytes"] == result["held_weight_bytes"] == 2 * 1_235_814_400


def test_a_traced_model_is_estimated_and_says_so():
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = {"model_type": "granite", "num_key_value_heads": 2, "intermediate_size": 96, **sizes}
    found = flopsight.roofline(config | {"vocab_size": 100}, device="h100", context=50)
    assert found.cache_bytes == 2 * 2 * 2 * 2 * 16 * 50
    assert found.weight_bytes == 2 * (2 * (2 * 64 * 96 + 3 * 64 * 96) + 6400)
    assert "estimated" in found.assumptions[0]


@pytest.mark.parametrize(
    ("config", "kv_heads"),
    [
        ({"model_type": "gpt_bigcode", "n_embd": 64, "n_layer": 2, "n_head": 4}, 1),
        ({"model_type": "falcon", "new_decoder_architecture": True, "num_kv_heads": 2}, 2),
    ],
)
def test_traced_families_name_their_heads_in_their_own_ways(config, kv_heads):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    found = flopsight.roofline(sizes | config, device="h100", context=50)
    assert found.cache_bytes == 2 * 2 * 2 * kv_heads * 16 * 50


@pytest.mark.parametrize("seed", range(10))
def test_a_job_at_its_ceiling_fills_the_peak_or_the_bandwidth(seed):
    draw = random.Random(seed)
    model = draw.choice(["llama-3.1-70b", "qwen3-30b-a3b", "gemma-2-9b", "nemotron-h-56b"])
    batch, tp = draw.choice([2, 33, 900]), draw.choice([1, 2, 8])
    job = {"device": "h200", "tp": tp, "phase": "decode", "context": draw.randrange(1, 8000)}
    roof = flopsight.roofline(model, batch=batch, **job)
    found = flopsight.calc(model, global_batch=batch, tokens_per_s=roof.tokens_per_s_ceiling, **job)
    assert (max(found.mfu, found.mbu), found.ceiling_share) == approx((1, 1))
    assert found.mfu == approx(roof.mfu_ceiling)


DECODE = "calc --params 8.03B --device h100 --phase decode"


@pytest.mark.parametrize(
    ("words", "mfu", "status", "said"),
    [
        (f"{DECODE} --batch 32", 0.08, "near-ceiling", "well optimised"),
        (f"{DECODE} --batch 32", 0.10, "near-ceiling", "well optimised"),
        (f"{DECODE} --batch 32", 0.04, "below-ceiling", "batching or cache fragmentation"),
        (f"{DECODE} --batch 32", 0.15, "above-ceiling", "fewer bytes"),
        (f"{DECODE} --batch 1", 0.002, "not-judged", "too small to say anything"),
        (
            "calc --params 70B --device h100 --phase prefill",
            0.25,
            "below-ceiling",
            "fused attention",
        ),
        (
            "calc --params 70B --device h100 -n 64",
            0.18,
            "below-expected",
            "layout and the topology",
        ),
    ],
)
def test_verdicts(words, mfu, status, said, cli):
    rate = cli(words, f"--target-mfu {mfu}")["tokens_per_s"]
    result = cli(words, f"--tokens-per-s {rate}")
    assert (result["mfu"], result["verdict"]["status"]) == (approx(mfu), status)
    assert said in str([result["verdict"], result["findings"]])


def test_mbu_by_hand_and_copies_of_the_model(cli):
    one = cli(DECODE, "--batch 32 --step-time 10ms")
    assert one["mbu"] == approx(16.06e9 / 0.01 / 3.35e12)
    assert cli(DECODE, "--batch 64 --step-time 10ms -n 2 --tp 1")["mbu"] == approx(one["mbu"])
    assert cli(DECODE, "--batch 32 --step-time 5ms -n 2")["mbu"] == approx(one["mbu"])
    assert cli(DECODE, "--tokens-per-s 3000")["codes"] == ["no-ceiling"]
    assert "inference" in cli.error(
        "calc --params 8B --tokens-per-s 9 --device h100 --kv-dtype fp8"
    )
    assert "bandwidth" in cli.error("roofline --params 8B --peak-tflops 100")
