"""The meter around real calls of `generate`, against torch's own count of their matmuls."""

import copy
from pathlib import Path
from threading import Thread

import pytest
import torch
import transformers
from pytest import approx
from support import tiny
from torch.utils.flop_counter import FlopCounterMode

import flopsight

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "attn_implementation": "eager"}
LAYERS, HEAD, PAIR = 2 * 2 * (3 * 32 * 32 + 3 * 32 * 64), 2 * 32 * 99, 2 * 4 * 32
FIXED = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).eval()


def metered(model, *args, calls=1, out=None, **kwargs):
    with flopsight.Meter(model, out, device="h100", dtype="bf16") as meter:
        for _ in range(calls):
            made = model.generate(*args, **kwargs)
    report = meter.report()
    assert "work-unread" not in tiny.codes(report), report.findings
    return report, made


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"return_dict_in_generate": True}])
def test_the_work_is_what_torch_counts(options, model, tmp_path):
    ids = torch.randint(3, 99, (2, 5))
    with FlopCounterMode(display=False) as counter:
        plain = model.generate(ids, **FIXED, **options)
    report, made = metered(model, ids, out=tmp_path, **FIXED, **options)
    assert torch.equal(getattr(made, "sequences", made), getattr(plain, "sequences", plain))
    rows = 2 * options.get("num_beams", 1)
    rotary = sum(
        sum(n.values()) for name, n in counter.get_flop_counts().items() if "rotary" in name
    )
    # Torch counts the ten masked pairs of each prompt too.
    assert report.total_model_flops == counter.get_total_flops() - rotary - rows * 10 * PAIR
    assert (report.prefill.tokens, report.decode.tokens, report.batch) == (rows * 5, rows * 5, rows)
    assert flopsight.report(tmp_path).to_dict() == report.to_dict()


def test_mbu_and_the_ceiling_by_hand_without_padding_or_the_first_call(model):
    mask = torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    report, _ = metered(model, torch.randint(3, 99, (2, 5)), attention_mask=mask, calls=3, **FIXED)
    keys = sum(range(4, 9)) + sum(range(6, 11))
    flops = 10 * (LAYERS + HEAD) + PAIR * keys
    # The weights are fp32: five passes over them, and 2 × 2 layers × 16 numbers for each key.
    moved = 4 * (5 * ((LAYERS + HEAD) / 2 + 5 * 32) + 64 * keys)
    decode = report.decode
    assert (report.prefill.tokens, decode.tokens, report.total_tokens) == (16, 20, 54)
    assert decode.mfu == approx(2 * flops / decode.seconds / 989.4e12)
    assert decode.mbu == approx(2 * moved / decode.seconds / 3.35e12)
    assert decode.mfu_ceiling == approx(flops / moved * 3.35 / 989.4)
    assert "MBU" in str(report)


def test_what_follows_a_rows_end_is_not_counted(model):
    ids = torch.randint(3, 99, (2, 5))
    made = model.generate(ids, **FIXED)[:, 5:].tolist()
    end = next(token for token in made[0][1:5] if token not in [*made[1], made[0][0]])
    report, _ = metered(model, ids, max_new_tokens=6, eos_token_id=end, pad_token_id=0)
    assert report.decode.tokens == made[0].index(end) + 5


@pytest.mark.parametrize(
    "how", ["assistant_model", "prompt_lookup_num_tokens", "prefill_chunk_size"]
)
def test_guesses_and_chunks_do_not_move_the_line_between_the_phases(how, model):
    option = {how: copy.deepcopy(model) if how == "assistant_model" else 4}
    report, _ = metered(model, torch.tensor([[5, 6, 7, 8] * 4]), **FIXED, **option)
    assert (report.prefill.tokens, report.decode.tokens) == (16, 5)


def test_a_cache_that_is_used_again_and_a_row_that_is_stopped(model):
    ids = torch.randint(3, 99, (2, 9))
    cache = model(ids[:, :6]).past_key_values
    stop = transformers.StoppingCriteriaList(
        [lambda so_far, *_, **__: torch.tensor([so_far.shape[1] > 10, False])]
    )
    report, _ = metered(model, ids, past_key_values=cache, stopping_criteria=stop, **FIXED)
    assert (report.prefill.tokens, report.cached_tokens, report.decode.tokens) == (6, 12, 1 + 5)


def test_an_encoder_decoder():
    sizes = {
        "d_model": 32,
        "d_ff": 64,
        "d_kv": 8,
        "num_heads": 4,
        "num_layers": 2,
        "vocab_size": 99,
    }
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, attn_implementation="eager")
    model, ids = (
        transformers.T5ForConditionalGeneration(config).eval(),
        torch.randint(3, 99, (2, 7)),
    )
    with FlopCounterMode(display=False) as counter:
        model.generate(ids, **FIXED)
    report, _ = metered(model, ids, **FIXED)
    assert report.total_model_flops == counter.get_total_flops()


def test_copies_errors_and_training_are_left_alone(model):
    original, ids = transformers.GenerationMixin.generate, torch.randint(3, 99, (1, 5))
    with flopsight.Meter(model, peak_tflops=1) as meter:
        copy.deepcopy(model).generate(ids, **FIXED)
        with pytest.raises(ValueError, match="nonsense"):
            model.generate(ids, nonsense=1)
        model.generate(ids, **FIXED)
        assert meter.report().total_tokens == 10
        model(ids, labels=ids).loss.backward()
        meter.step(ids)
    assert transformers.GenerationMixin.generate is original
    assert (meter.report().total_steps, meter.report().mbu) == (1, None)


def test_version_1_opens_whole():
    """Two rows, with a prompt of five tokens and five more decoded."""
    report = flopsight.report(Path(__file__).parents[1] / "golden/record-1-generate.jsonl")
    assert report.total_model_flops == 2 * (10 * LAYERS + 6 * HEAD + 55 * PAIR)
    assert report.decode.mbu > 0


def with_lora(model):
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapters).eval()


# Rank 4 on the queries of two layers.
ADAPTERS = 2 * 2 * 2 * 32 * 4


def test_a_model_with_adapters_is_observed_and_runs_no_more_often(model, monkeypatch):
    calls, forward = [], transformers.LlamaModel.forward

    def counted(*args, **kwargs):
        calls.append(1)
        return forward(*args, **kwargs)

    monkeypatch.setattr(transformers.LlamaModel, "forward", counted)
    mask = torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    ids = torch.randint(3, 99, (2, 5))
    report, _ = metered(with_lora(model), ids, attention_mask=mask, calls=2, **FIXED)
    assert len(calls) == 2 * 6
    # The rows end with 8 and 10 tokens read.
    one_call = 18 * (LAYERS + ADAPTERS) + 12 * HEAD + (36 + 55) * PAIR
    assert (report.total_model_flops, report.gaps) == (2 * one_call, ())


@pytest.mark.parametrize("first_prompt", [1, 2, 7])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
def test_one_prefill_prices_later_prompts_and_a_window_that_it_did_not_reach(
    first_prompt, cache, kernel
):
    config = transformers.MistralConfig(**SIZES | {"attn_implementation": kernel}, sliding_window=8)
    model = with_lora(transformers.MistralForCausalLM(config))
    with flopsight.Meter(model, device="h100", dtype="bf16") as meter:
        for length in (first_prompt, 20):
            model.generate(torch.randint(3, 99, (3, length)), cache_implementation=cache, **FIXED)
    expected = 0
    for length in (first_prompt + 5, 25):
        pairs = sum(min(keys, 8) for keys in range(1, length + 1))
        expected += 3 * (length * (LAYERS + ADAPTERS) + 6 * HEAD + pairs * PAIR)
    assert meter.report().total_model_flops == expected


def test_a_model_is_observed_in_the_thread_of_a_streamer(model):
    model = with_lora(model)
    with flopsight.Meter(model, device="h100", dtype="bf16") as meter:
        thread = Thread(target=model.generate, args=[torch.randint(3, 99, (1, 5))], kwargs=FIXED)
        thread.start()
        thread.join()
    assert meter.report().total_model_flops == 10 * (LAYERS + ADAPTERS) + 6 * HEAD + 55 * PAIR


@pytest.mark.parametrize("family", ["bart", "whisper"])
def test_an_encoder_decoder_that_no_reader_covers(family):
    sides = ("encoder", "decoder")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{side}_{key}": size for side in sides for key, size in sizes.items()}
    sizes |= {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    sizes |= {"d_model": 32, "vocab_size": 99, "attn_implementation": "eager"}
    if family == "bart":
        model = transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes))
        prompts = [torch.randint(3, 99, (2, length)) for length in (7, 15)]
    else:
        config = transformers.WhisperConfig(
            **sizes, num_mel_bins=8, max_source_positions=10, begin_suppress_tokens=None
        )
        model = transformers.WhisperForConditionalGeneration(config)
        prompts = [torch.randn(rows, 8, 20) for rows in (2, 3)]
    options = FIXED | {"forced_eos_token_id": None}
    with FlopCounterMode(display=False) as counter:
        for prompt in prompts:
            model.eval().generate(prompt, **options)
    with flopsight.Meter(model, device="h100", dtype="bf16") as meter:
        for prompt in prompts:
            model.generate(prompt, **options)
    assert meter.report().total_model_flops == approx(counter.get_total_flops(), rel=1e-4)


def test_a_model_that_trains_after_an_observed_prefill(model):
    model, ids = with_lora(model), torch.randint(3, 99, (1, 5))
    with flopsight.Meter(model, peak_tflops=1) as meter:
        for _ in range(3):
            rollout = model.generate(ids, **FIXED)
            model(rollout, labels=rollout).loss.backward()
            meter.step(rollout)
    (generation,) = (each for each in meter.report().components if each.role == "generation")
    assert generation.model_flops == 3 * (10 * (LAYERS + ADAPTERS) + 6 * HEAD + 55 * PAIR)


def one_row(prompt, layers=LAYERS, past=0):
    """The FLOPs of a prompt after `past` cached tokens, and of five decode passes."""
    pairs = sum(range(past + 1, past + prompt + 6))
    return (prompt + 5) * layers + 6 * HEAD + pairs * PAIR


def prompt_of(length):
    return torch.randint(3, 99, (1, length))


@pytest.mark.parametrize(("family", "windows"), [("mistral", (8, 8)), ("gemma2", (8, 99))])
def test_a_pruned_model_keeps_windows_that_its_first_prompt_did_not_reach(family, windows):
    sizes = SIZES | {"num_hidden_layers": 4, "head_dim": 8, "sliding_window": 8}
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.model.layers = model.model.layers[:2]
    with flopsight.Meter(model, device="h100", dtype="bf16") as meter:
        for length in (2, 30):
            model.generate(prompt_of(length), **FIXED)
    pairs = sum(min(keys, w) for w in windows for end in (7, 35) for keys in range(1, end + 1))
    assert meter.report().total_model_flops == 42 * LAYERS + 12 * HEAD + pairs * PAIR // 2


def encoder_decoder(family):
    if family == "t5":
        sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 4, "num_layers": 2}
        config = transformers.T5Config(**sizes, vocab_size=99, attn_implementation="eager")
        return transformers.T5ForConditionalGeneration(config).eval()
    decoder = transformers.GPT2Config(
        vocab_size=99, n_embd=32, n_layer=1, n_head=4, attn_implementation="eager"
    )
    decoder.add_cross_attention = decoder.is_decoder = True
    model = transformers.EncoderDecoderModel(
        encoder=transformers.BertModel(transformers.BertConfig(**SIZES), add_pooling_layer=False),
        decoder=transformers.GPT2LMHeadModel(decoder),
    )
    model.set_attn_implementation("eager")
    return model.eval()


@pytest.mark.parametrize("family", ["t5", "bert-to-gpt2"])
def test_an_encoder_runs_once_for_all_beams_and_cross_attentions_keys_once(family, tmp_path):
    model = encoder_decoder(family)

    def job():
        for length, beams in ((7, 3), (12, 1), (9, 2)):
            model.generate(prompt_of(length), num_beams=beams, decoder_start_token_id=0, **FIXED)

    with FlopCounterMode(display=False) as counter:
        job()
    with flopsight.Meter(model, tmp_path, device="h100", dtype="bf16"):
        job()
    assert flopsight.report(tmp_path).total_model_flops == counter.get_total_flops()


def assert_lower_bound(report, gap):
    assert [each for each in report.gaps if gap in each] == list(report.gaps) != []
    assert (report.mfu, report.decode.mfu, report.mfu_range[1]) == (None, None, None)
    assert report.mfu_range[0] > 0
    assert "MFU at least" in str(report)


def test_a_vision_tower_is_a_gap_once_a_call_has_an_image():
    tower = transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    text = transformers.LlamaConfig(**SIZES)
    config = transformers.LlavaConfig(text_config=text, vision_config=tower, image_token_id=2)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    with flopsight.Meter(model, device="h100", dtype="bf16") as meter:
        model.generate(prompt_of(5), **FIXED, suppress_tokens=[2])
        assert meter.report().mfu > 0
        ids, image = torch.tensor([[2, 2, 2, 2, 5, 6]]), torch.ones(1, 3, 8, 8)
        model.generate(input_ids=ids, pixel_values=image, **FIXED, suppress_tokens=[2])
    assert_lower_bound(meter.report(), "vision tower")
    assert meter.report().total_model_flops == one_row(5) + one_row(6)


def test_guidance_is_a_gap(model):
    report, _ = metered(model, prompt_of(5), guidance_scale=2.0, **FIXED)
    assert_lower_bound(report, "guidance_scale")
    assert report.total_model_flops == one_row(5)


def test_the_config_is_kept_only_if_the_operators_agree(model):
    assert metered(model, prompt_of(5), **FIXED)[0].origin == "config"
    steering = torch.eye(32)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output @ steering)
    report, _ = metered(model, prompt_of(5), **FIXED)
    assert report.total_model_flops == one_row(5, LAYERS + 2 * 32 * 32)


def test_each_state_of_the_adapters_has_its_own_price(model, tmp_path):
    model, peft = with_lora(model), pytest.importorskip("peft")
    with flopsight.Meter(model, tmp_path, device="h100", dtype="bf16") as meter:
        with model.disable_adapter():
            model.generate(prompt_of(5), **FIXED)
        assert meter.report().total_model_flops == one_row(5)
        model.generate(prompt_of(5), **FIXED)
        model.add_adapter("wide", peft.LoraConfig(r=12, target_modules=["q_proj"]))
        for name in ("wide", "default"):
            model.set_adapter(name)
            model.generate(prompt_of(5), **FIXED)
        model.merge_adapter()
        model.generate(prompt_of(5), **FIXED)
    expected = sum(one_row(5, LAYERS + times * ADAPTERS) for times in (0, 1, 3, 1, 0))
    assert flopsight.report(tmp_path).total_model_flops == expected


def test_an_adapter_that_is_loaded_again_is_priced_at_its_new_rank(model):
    """There are more loads than the meter keeps states, but only three ranks."""
    model, peft = with_lora(model), pytest.importorskip("peft")
    ranks = [4, 8, 12] * 24
    with flopsight.Meter(model, device="h100", dtype="bf16") as meter:
        for rank in ranks:
            model.add_adapter("user", peft.LoraConfig(r=rank, target_modules=["q_proj"]))
            model.set_adapter("user")
            model.generate(prompt_of(5), **FIXED)
            model.set_adapter("default")
            model.delete_adapter("user")
    expected = sum(one_row(5, LAYERS + rank // 4 * ADAPTERS) for rank in ranks)
    assert meter.report().total_model_flops == expected


def test_a_matmul_after_the_head_is_not_the_head(model):
    hidden, value = [], torch.ones(32, 3)
    model.model.norm.register_forward_hook(lambda _, __, output: hidden.append(output))
    model.lm_head.register_forward_hook(lambda *_: hidden.append(hidden.pop() @ value))
    report, _ = metered(model, prompt_of(9), **FIXED)
    assert report.total_model_flops == one_row(9, LAYERS + 2 * 32 * 3)


def test_an_early_exits_draft_is_not_the_prefill(model):
    report, _ = metered(with_lora(model), prompt_of(9), assistant_early_exit=1, **FIXED)
    assert report.total_model_flops == one_row(9, LAYERS + ADAPTERS)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("PromptTuningConfig", one_row(9)), ("PrefixTuningConfig", one_row(5, past=4))],
)
def test_virtual_tokens_are_in_the_prompt_or_the_cache(kind, expected, model):
    peft = pytest.importorskip("peft")
    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=4)
    ids = prompt_of(5)
    model, mask = peft.get_peft_model(model, config).eval(), torch.ones_like(ids)
    report, _ = metered(model, input_ids=ids, attention_mask=mask, **FIXED)
    assert report.total_model_flops == expected


def test_doras_product_of_weights_is_a_gap_even_if_its_rows_fit_the_tokens(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM", use_dora=True)
    report, _ = metered(peft.get_peft_model(model, config).eval(), prompt_of(8), **FIXED)
    assert_lower_bound(report, "DoRA")
    assert report.total_model_flops == one_row(8, LAYERS + ADAPTERS)
