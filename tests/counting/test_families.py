"""Each reader against the real transformers model, on small, odd, random shapes."""

import random

import pytest
import torch
import transformers
from support.operator_count import operator_count

import flopsight
from flopsight.counting.families import READERS

SEQ_LEN, TARGET_LEN = 13, 9


def draw_config(family, seed):
    draw = random.Random(f"{family} {seed}")

    def n(low, high):
        return draw.randint(low, high)

    def flag():
        return draw.random() < 0.5

    kv_heads, depth = n(1, 3), n(3, 5)
    heads, experts = kv_heads * n(1, 3), n(3, 7)
    plain = {
        "hidden_size": heads * 2 * n(2, 5),
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "intermediate_size": n(17, 41),
        "vocab_size": n(50, 90),
        "tie_word_embeddings": flag(),
        "pad_token_id": 0,
    }
    gqa = {**plain, "num_key_value_heads": kv_heads}
    wide = {**gqa, "head_dim": 4 * n(1, 4), "attention_bias": flag()}
    window = {"sliding_window": n(2, 7)}
    qwen_window = {**window, "use_sliding_window": flag(), "max_window_layers": n(1, 3)}
    routed = {"num_experts_per_tok": n(1, 3), "moe_intermediate_size": n(5, 15)}
    qwen_moe = {
        **routed,
        "num_experts": experts,
        "decoder_sparse_step": n(1, 2),
        "mlp_only_layers": [n(0, 2)],
    }
    shared = {"shared_expert_intermediate_size": n(5, 15)}
    deepseek = {
        **routed,
        "n_routed_experts": experts,
        "n_shared_experts": n(1, 2),
        "first_k_dense_replace": n(0, 2),
        "n_group": 1,
        "topk_group": 1,
    }
    mla = {
        **plain,
        **deepseek,
        "num_key_value_heads": heads,
        "q_lora_rank": draw.choice([None, n(5, 9)]),
        "kv_lora_rank": 2 * n(3, 5),
        "qk_nope_head_dim": 2 * n(2, 4),
        "qk_rope_head_dim": 2 * n(1, 3),
        "v_head_dim": n(3, 7),
    }
    local = {"num_local_experts": experts, "num_experts_per_tok": n(1, 3)}
    mamba = {"n_groups": kv_heads, "conv_kernel": n(2, 4), "use_conv_bias": flag(), "chunk_size": 4}
    configs = {
        "llama": {**wide, "mlp_bias": flag()},
        "mistral": {**wide, **window},
        "qwen2": {**gqa, **qwen_window},
        "qwen3": {**wide, **qwen_window},
        "phi3": {**gqa, **window},
        "gemma2": {**wide, **window},
        "gemma3_text": {**wide, **window, "sliding_window_pattern": n(2, 3)},
        "gpt2": {**plain, "n_inner": draw.choice([None, n(17, 41)]), "n_positions": n(20, 30)},
        "gpt_neox": {**plain, "use_parallel_residual": flag(), "rotary_pct": 1.0},
        "olmo2": {**gqa, "attention_bias": flag()},
        "mixtral": {**wide, **local, **window},
        "qwen2_moe": {**gqa, **qwen_moe, **shared, **qwen_window},
        "qwen3_moe": {**wide, **qwen_moe},
        "deepseek_v2": mla,
        "deepseek_v3": mla,
        "gpt_oss": {**wide, **local, **window},
        "glm4_moe": {**wide, **deepseek, "use_qk_norm": flag()},
        "llama4_text": {
            **wide,
            **local,
            "intermediate_size_mlp": n(17, 41),
            "interleave_moe_layer_step": n(1, 2),
            "attention_chunk_size": n(3, 6),
            "no_rope_layer_interval": n(2, 3),
        },
        "mamba2": {
            **plain,
            **mamba,
            "num_heads": heads,
            "head_dim": 2 * plain["hidden_size"] // heads,
            "state_size": n(3, 9),
            "use_bias": flag(),
        },
        "nemotron_h": {
            **{key: value for key, value in wide.items() if key != "num_hidden_layers"},
            **routed,
            **mamba,
            "attention_bias": False,
            "tie_word_embeddings": False,
            "hybrid_override_pattern": "".join(draw.sample("ME*-ME", 6)),
            "mamba_num_heads": heads,
            "mamba_head_dim": n(3, 7),
            "ssm_state_size": n(3, 9),
            "n_routed_experts": experts,
            "moe_shared_expert_intermediate_size": n(5, 15),
            "moe_latent_size": [None, n(5, 9)][seed % 2],
        },
        "qwen3_next": {
            **wide,
            **qwen_moe,
            **shared,
            "head_dim": 8 * n(1, 2),
            "full_attention_interval": n(2, 3),
            "linear_num_key_heads": kv_heads,
            "linear_num_value_heads": heads,
            "linear_key_head_dim": n(3, 7),
            "linear_value_head_dim": n(3, 7),
            "linear_conv_kernel_dim": n(2, 4),
        },
        "bert": plain,
        "distilbert": {**plain, "hidden_dim": n(17, 41)},
        "t5": {
            "d_model": n(9, 21),
            "d_kv": n(3, 7),
            "d_ff": n(17, 41),
            "num_heads": heads,
            "num_layers": depth,
            "num_decoder_layers": n(1, 3),
            "vocab_size": n(50, 90),
            "feed_forward_proj": draw.choice(["relu", "gated-gelu"]),
        },
        "vit": {**plain, "image_size": [12, 9], "patch_size": 3, "num_labels": n(3, 9)},
    }
    return {"model_type": family, **configs[family]}


AUTO = {
    "bert": transformers.AutoModelForMaskedLM,
    "distilbert": transformers.AutoModelForMaskedLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
    "vit": transformers.AutoModelForImageClassification,
}
FAMILIES = sorted(set(READERS) - {"kimi_k2"})


def build(data, device="cpu"):
    config = transformers.AutoConfig.for_model(**data)
    auto = AUTO.get(data["model_type"], transformers.AutoModelForCausalLM)
    with torch.device(device):
        model = auto.from_config(config, attn_implementation="eager")
    model.config._experts_implementation_internal = "eager"
    return model.train()


def inputs_and_options(family):
    ids = torch.randint(1, 50, (2, SEQ_LEN), generator=torch.Generator().manual_seed(0))
    if family == "vit":
        return {"pixel_values": torch.ones(2, 3, 12, 9)}, {"batch": 2}
    inputs, options = {"input_ids": ids}, {"batch": 2, "seq_len": SEQ_LEN}
    if family == "t5":
        inputs["decoder_input_ids"], options["target_len"] = ids[:, :TARGET_LEN], TARGET_LEN
    return {**inputs, **({} if "bert" in family else {"use_cache": False})}, options


def of_group(count, group):
    return sum(entry.flops for entry in count.entries if entry.group == group)


def idle_experts(data, model):
    """Llama 4's code runs every expert for every token, of which only top-k are needed."""
    if data["model_type"] != "llama4_text":
        return 0
    bank = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    experts = data["num_local_experts"]
    return 6 * 2 * SEQ_LEN * bank // experts * (experts - data["num_experts_per_tok"])


def scans_by_hand(data):
    """A token makes 2 passes over Mamba's state, or 3 over the delta rule's, at 6 FLOPs each."""
    if data["model_type"] == "mamba2":
        state = data["num_hidden_layers"] * 2 * data["hidden_size"] * data["state_size"]
        return 2 * 6 * state
    if data["model_type"] == "nemotron_h":
        state = data["mamba_num_heads"] * data["mamba_head_dim"] * data["ssm_state_size"]
        return 2 * 6 * state * data["hybrid_override_pattern"].count("M")
    if data["model_type"] == "qwen3_next":
        depth = data["num_hidden_layers"]
        state = data["linear_num_value_heads"] * data["linear_key_head_dim"]
        layers = depth - depth // data["full_attention_interval"]
        return 3 * 6 * layers * state * data["linear_value_head_dim"]
    return 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", FAMILIES)
def test_reader_and_tracer_equal_an_operator_count(family, seed):
    data = draw_config(family, seed)
    model = build(data)
    inputs, options = inputs_and_options(family)
    count = flopsight.flops(data, convention="unmasked", verify=True, **options)
    assert count.params == sum(p.numel() for p in model.parameters())
    scans = 2 * SEQ_LEN * scans_by_hand(data)
    assert of_group(count, "scan") == scans
    executed = operator_count(model, **inputs)
    assert count.model_flops == executed - idle_experts(data, model) + scans
    assert [line for line in count.verification if line.reader != line.tracer] == []


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", [f for f in FAMILIES if f != "mamba2"])
def test_exact_attention_equals_the_pairs_that_the_real_mask_allows(family, seed, monkeypatch):
    data = draw_config(family, seed)
    inputs, options = inputs_and_options(family)
    allowed, every, softmax = [], [], torch.nn.functional.softmax

    def spy(scores, *args, **kwargs):
        if scores.ndim == 4:
            keys = scores[..., :SEQ_LEN]  # gpt-oss appends a column for its sinks
            allowed.append(int((keys > -1e9).sum()))
            every.append(keys.numel())
        return softmax(scores, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "softmax", spy)
    build(data)(**inputs)
    exact, unmasked = (
        of_group(flopsight.flops(data, convention=name, **options), "attention_core")
        for name in ("exact", "unmasked")
    )
    assert allowed
    assert exact * sum(every) == unmasked * sum(allowed)


@pytest.mark.parametrize("family", [f for f in FAMILIES if f != "deepseek_v2"])
def test_omitted_keys_take_the_familys_own_defaults(family):
    data = {"model_type": family}
    real = sum(p.numel() for p in build(data, "meta").parameters())
    assert flopsight.flops(data).params == real


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "phi3", "deepseek_v3", "mamba2"])
def test_frozen_layers_need_only_the_gradients_that_autograd_makes(family):
    data = {**draw_config(family, 0), "tie_word_embeddings": False}
    model, (inputs, options) = build(data), inputs_and_options(family)
    for name, weight in model.named_parameters():
        if any(word in name for word in ("embed_in", "embed_tok", "embeddings", "wte", "wpe")):
            weight.requires_grad_(False)
        if any(f".{stack}.{i}." in name for stack in ("layers", "h") for i in (0, 1)):
            weight.requires_grad_(False)
    count = flopsight.flops(data, convention="unmasked", frozen_layers=2, verify=True, **options)
    assert count.model_flops - of_group(count, "scan") == operator_count(model, **inputs)
    assert count.trainable_params == sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert count.verified


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["down_proj"], ["k_proj"], "all-linear"])
def test_lora_equals_an_operator_count_of_peft(targets):
    import peft

    data = draw_config("llama", 1)
    model = peft.get_peft_model(build(data), peft.LoraConfig(r=3, target_modules=targets))
    inputs, options = inputs_and_options("llama")
    options["convention"] = "unmasked"
    read = flopsight.flops(data, lora_rank=3, lora_targets=targets, verify=True, **options)
    live = flopsight.flops(model, **options)
    assert read.model_flops == live.model_flops == operator_count(model, **inputs)
    assert read.trainable_params == model.get_nb_trainable_parameters()[0]
    assert (read.origin, live.origin, read.verified) == ("config", "traced", True)


def test_a_cached_prefix_and_decode_equal_an_operator_count():
    data = draw_config("llama", 2)
    model, ids = build(data).eval(), torch.ones(1, 20, dtype=torch.long)
    cache = model(ids[:, :11], use_cache=True).past_key_values
    for new, options in ((8, {"phase": "prefill", "seq_len": 8, "context": 11}),
                         (1, {"phase": "decode", "context": 20})):  # fmt: skip
        executed = operator_count(
            model, ids[:, :new], past_key_values=cache, logits_to_keep=1, backward=False
        )
        count = flopsight.flops(data, convention="unmasked", verify=True, **options)
        assert (count.model_flops, count.verified) == (executed, True)


def test_kimi_k2_is_read_as_deepseek_v3():
    data = draw_config("deepseek_v3", 0)
    kimi = flopsight.flops({**data, "model_type": "kimi_k2"}, seq_len=9, verify=True)
    assert (kimi.params, kimi.verified) == (sum(p.numel() for p in build(data).parameters()), True)


def test_verify_names_what_differs(monkeypatch):
    def wrong(config):
        config.data["intermediate_size"] += 1
        return right(config)

    right = READERS["llama"]
    monkeypatch.setitem(READERS, "llama", wrong)
    count = flopsight.flops(draw_config("llama", 0), seq_len=9, verify=True)
    assert count.verified is False
    assert "differ in: mlp, unmasked total, parameters" in count.findings[0].message
