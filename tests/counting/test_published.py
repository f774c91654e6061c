"""Figures that others printed, or that follow by hand from a published shape."""

import json
from pathlib import Path

import pytest
from pytest import approx

import flopsight
from flopsight.counting.load_config import built_in_configs


def per_token(model, seq_len, convention="exact", **options):
    count = flopsight.flops(model, seq_len=seq_len, convention=convention, **options)
    return count.model_flops_per_token


def cost(count, word):
    return sum(entry.flops for entry in count.entries if word in entry.component)


def pairs(**options):
    """With one head of width 1, a pair costs 4 FLOPs forward."""
    count = flopsight.flops(layers=1, hidden=1, heads=1, ffn=1, vocab=1, **options)
    return sum(e.flops for e in count.entries if "core" in e.component and e.pass_ == "forward") / 4


@pytest.mark.parametrize(
    ("convention", "llama", "qwen"),
    [
        ("megatron", 51_470_401_536, 4_985_192_448),
        ("maxtext", 51_470_401_536, 4_985_192_448),
        ("palm", 61_066_469_376, 6_394_871_808),
        ("torchtitan", 57_914_449_920, 6_394_871_808),
        ("nanogpt", 57_914_449_920, 6_394_871_808),
        ("verl", 54_622_420_992, 5_918_687_232),
        ("kaplan", 41_875_931_136, 2_642_411_520),
        ("6nd", 48_181_567_488, 3_576_299_520),
        ("chinchilla", 61_140_369_408, 7_344_488_448),
        ("megatron@2021-04-09", 71_871_496_192, 5_631_115_264),
        ("hf-trainer", 45_029_548_032, 2_642_804_736),
    ],
)
def test_conventions(convention, llama, qwen):
    assert per_token("llama-3-8b", 8192, convention) == llama
    assert per_token("qwen3-0.6b", 4096, convention) == qwen


def test_figures_that_frameworks_printed():
    def calc(model, convention, **options):
        return flopsight.calc(model, convention=convention, **options)

    titan = calc("llama-3-8b", "torchtitan", seq_len=8192, tokens_per_s=6785, peak_tflops=989)
    assert round(titan.mfu, 4) == 0.3973
    assert round(titan.mfu_by_convention["megatron"], 4) == 0.3531
    qwen = calc("qwen3-14b", "torchtitan", seq_len=128, tokens_per_s=10_006, device="b200")
    assert round(qwen.mfu, 4) == 0.3747
    gpt2 = {"model_type": "gpt2", "vocab_size": 50304}
    nano = calc(gpt2, "nanogpt", seq_len=1024, tokens=491_520, step_time="9827.31ms", device="a100")
    assert nano.mfu == approx(0.1370, abs=2e-4)
    nemo = calc(
        "llama-3-8b", "megatron", seq_len=8192, global_batch=128, step_time=3.684, num_devices=8,
        device="b200",
    )  # fmt: skip
    assert round(nemo.model_flops_per_s_per_device / 1e12) == 1831
    before, after = (per_token("llama-2-7b", 8192, f"maxtext@2025-{m}") for m in ("06", "08"))
    assert [round(f * 4 * 8192 / 1e12, 2) for f in (before, after)] == [1721.22, 1510.11]


def test_dated_rules_change_on_their_day():
    def llama(rule):
        return per_token("llama-3-8b", 8192, rule)

    half_of_attention = 12_884_901_888 // 2
    assert llama("megatron@2025-03-05") - llama("megatron@2025-03-06") == half_of_attention
    assert llama("verl@2026-01-17") - llama("verl@2026-01-18") == half_of_attention
    assert llama("megatron@2024-02-28") - llama("megatron@2024-02-27") == (63 - 48) * 32 * 4096**2
    lost = [per_token("qwen3-0.6b", 4096, f"torchtitan@2026-05-0{day}") for day in (8, 7)]
    assert lost[0] - lost[1] == 933_494_784


@pytest.mark.parametrize(
    ("model", "before", "after"),
    [
        ("gpt-oss-20b", 26_481_681_792, 24_141_260_160),
        ("gpt-oss-120b", 38_044_854_144, 34_534_221_696),
    ],
)
def test_torchtitan_learns_of_windows(model, before, after):
    assert per_token(model, 4096, "torchtitan") == before
    assert per_token(model, 4096, "torchtitan@2026-08-23") == after


def test_attended_pairs():
    assert pairs(seq_len=2048, window=512) == 917_760
    assert pairs(seq_len=2048) == 2_098_176
    assert pairs(seq_len=8, window=4) == 26
    decode = {"phase": "decode", "context": "32k"}
    assert pairs(**decode) / pairs(**decode, window=4096) == 8
    assert pairs(lengths=["4x1024"], packed=True, convention="unmasked") == 4_194_304
    assert pairs(phase="prefill", seq_len=100, batch=2) == 10_100
    assert pairs(phase="prefill", seq_len=7, context=50) == 7 * 50 + 7 * 8 // 2


def test_architectures_that_others_miscounted():
    llama = flopsight.flops("llama-3-8b", seq_len=8192, convention="unmasked")
    assert cost(llama, "mlp") / 8192 == 63 * 4096**2 * 32
    assert cost(llama, "core") / 8192 == 12_884_901_888
    deepseek = flopsight.flops("deepseek-v3", seq_len=1)
    assert cost(deepseek, "core") == 61 * 245_760
    # 40 MoE layers, in which a token visits 22 experts of 2 x 1024 x 2688, at the latent width.
    latent = flopsight.flops("nemotron-3-super-120b-a12b", seq_len=1)
    routed = sum(entry.flops for entry in latent.entries if entry.group == "experts")
    assert routed == 6 * 40 * 22 * 2 * 1024 * 2688
    assert cost(latent, "latent_proj") == 6 * 40 * 2 * 4096 * 1024


def test_the_head_costs_the_same_tied_or_not():
    shape = {"layers": 1, "hidden": 8, "heads": 2, "ffn": 8, "vocab": 50, "seq_len": 1}
    for tied in (True, False):
        assert cost(flopsight.flops(**shape, tied=tied, phase="prefill"), "head") == 2 * 50 * 8


def test_lora_charges_frozen_weights_4_and_attention_in_full():
    full, lora = (flopsight.flops("llama-3-8b", seq_len=8, lora_rank=r) for r in (None, 8))
    plain = sum(entry.flops for entry in lora.entries if entry.component == "mlp.down_proj")
    assert plain == 4 * 8 * 32 * 4096 * 14336
    assert cost(lora, "core") == cost(full, "core")


def test_wrong_peaks_that_others_used():
    assert round(flopsight.calc(tflops=420, device="h200").mfu, 3) == 0.424
    assert round(flopsight.calc(tflops=1.04 * 312, device="h100").mfu, 3) == 0.328
    assert flopsight.calc(tflops=1.04 * 312, device="a100").verdict.status == "above-peak"


def test_totals_past_64_bits_stay_exact():
    count = flopsight.flops(params="1T", seq_len="1Mi", batch="1Mi")
    assert count.model_flops == 6 * 10**12 * 2**40


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("llama-2-7b", 6_738_415_616),
        ("llama-2-13b", 13_015_864_320),
        ("llama-2-70b", 68_976_648_192),
        ("llama-3.1-8b", 8_030_261_248),
        ("llama-3.1-70b", 70_553_706_496),
        ("llama-3.1-405b", 405_853_388_800),
        ("llama-3.2-1b", 1_235_814_400),
        ("llama-3.2-3b", 3_212_749_824),
        ("mixtral-8x7b", 46_702_792_704),
        ("qwen2.5-32b", 32_763_876_352),
        ("qwen2.5-72b", 72_706_203_648),
        ("qwen3-14b", 14_768_307_200),
        ("qwen3-32b", 32_762_123_264),
        ("gpt2", 124_439_808),
        ("gpt2-medium", 354_823_168),
        ("gpt2-large", 774_030_080),
        ("gpt2-xl", 1_557_611_200),
        ("flan-t5-small", 76_961_152),
        ("vit-base-patch16-224", 86_567_656),
    ],
)
def test_built_in_models_have_their_published_sizes(name, params):
    assert flopsight.flops(name).params == params


def test_a_built_in_name_counts_as_its_real_config_does(reference):
    compared = 0
    for path in (reference / "configs").glob("*.json"):
        name = path.stem.lower().split("-instruct")[0].removesuffix("-4k")
        if name in built_in_configs():
            ours, real = (flopsight.flops(m, seq_len=9000) for m in (name, path))
            assert (ours.params, ours.model_flops) == (real.params, real.model_flops), name
            compared += 1
    assert compared == 32


CONFIGS = sorted((Path(__file__).parents[3] / "shared/reference/configs").glob("*.json"))


@pytest.mark.parametrize("path", CONFIGS or [None], ids=lambda path: path and path.stem)
def test_reader_and_tracer_agree_on_real_configs(reference, path):
    sized = json.loads(path.read_text())["model_type"] != "vit"
    count = flopsight.flops(path, seq_len=200 if sized else None, verify=True)
    assert count.origin == "config"
    assert [line for line in count.verification if line.reader != line.tracer] == []
