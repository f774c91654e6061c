"""`flops` on images, video and sound, against torch's own count of a real tiny model."""

import json

import pytest
import torch
import transformers as tf
from support import tiny
from support.operator_count import operator_count

import flopsight

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = {**SMALL, "vocab_size": 100, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
IMAGE, VIDEO, START, END = 96, 97, 98, 99
LENGTH = 80


def built(kind, config):
    return kind._from_config(config, attn_implementation="eager").train()


def as_saved(model):
    return {**json.loads(model.config.to_json_string()), "architectures": [type(model).__name__]}


def counted(model, **options):
    count = flopsight.flops(as_saved(model), convention="unmasked", **options)
    assert count.gaps == ()
    return count


def ids_with(*runs, token=IMAGE):
    """One sequence, with a run of placeholders for each image."""
    ids = [5]
    for tokens in runs:
        ids += [START, *[token] * tokens, END]
    return torch.tensor([ids + [5] * (LENGTH - len(ids))])


def llava():
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(**SMALL, image_size=28, patch_size=7),
        text_config=tf.LlamaConfig(**TEXT),
        image_token_index=IMAGE,
    )
    inputs = {"input_ids": ids_with(16, 16), "pixel_values": torch.ones(2, 3, 28, 28)}
    return built(tf.LlavaForConditionalGeneration, config), inputs, {"images": 2}


def llava_next():
    config = tf.LlavaNextConfig(
        vision_config=tf.CLIPVisionConfig(**SMALL, image_size=28, patch_size=7),
        text_config=tf.LlamaConfig(**TEXT),
        image_token_index=IMAGE,
        image_grid_pinpoints=[[28, 56], [56, 56]],
    )
    inputs = {
        # The small whole, then two tiles side by side with a newline after each of their 4 rows.
        "input_ids": ids_with(16 + 4 * 9),
        "pixel_values": torch.ones(1, 3, 3, 28, 28),
        "image_sizes": torch.tensor([[28, 56]]),
    }
    return built(tf.LlavaNextForConditionalGeneration, config), inputs, {"image_size": "28x56"}


def gemma3():
    config = tf.Gemma3Config(
        vision_config={**SMALL, "image_size": 28, "patch_size": 7, "vision_use_head": False},
        text_config=TEXT,
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
    )
    ids = ids_with(4, 4)
    inputs = {
        "input_ids": ids,
        "token_type_ids": (ids == IMAGE).long(),
        "pixel_values": torch.ones(2, 3, 28, 28),
    }
    return built(tf.Gemma3ForConditionalGeneration, config), inputs, {"image_size": 28, "images": 2}


def mistral3():
    config = tf.Mistral3Config(
        vision_config=tf.PixtralVisionConfig(**SMALL, image_size=70, patch_size=7),
        text_config=tf.MistralConfig(**TEXT),
        image_token_index=IMAGE,
    )
    inputs = {
        "input_ids": ids_with(6),
        "pixel_values": torch.ones(1, 3, 28, 42),
        "image_sizes": torch.tensor([[28, 42]]),
    }
    return built(tf.Mistral3ForConditionalGeneration, config), inputs, {"image_size": (25, 30)}


def llama4():
    sizes = {"projector_input_dim": 24, "projector_output_dim": 24, "vision_output_dim": 24}
    config = tf.Llama4Config(
        vision_config={
            **SMALL,
            **sizes,
            "intermediate_size": 128,
            "image_size": 28,
            "patch_size": 7,
        },
        text_config={**TEXT, "intermediate_size_mlp": 48, "moe_layers": []},
        image_token_index=IMAGE,
    )
    inputs = {"input_ids": ids_with(4), "pixel_values": torch.ones(1, 3, 28, 28)}
    return built(tf.Llama4ForConditionalGeneration, config), inputs, {"images": 1}


def idefics3():
    config = tf.Idefics3Config(
        vision_config={**SMALL, "image_size": 28, "patch_size": 7},
        text_config={**TEXT, "model_type": "llama"},
        image_token_id=IMAGE,
        pad_token_id=0,
    )
    inputs = {"input_ids": ids_with(4, 4), "pixel_values": torch.ones(1, 2, 3, 28, 28)}
    return built(tf.Idefics3ForConditionalGeneration, config), inputs, {"images": 2}


def gemma4():
    per_layer = {"vocab_size_per_layer_input": 100, "hidden_size_per_layer_input": 4}
    config = tf.Gemma4Config(
        vision_config={**SMALL, "num_key_value_heads": 4, "head_dim": 8, "patch_size": 4},
        text_config={**TEXT, **per_layer},
        image_token_id=IMAGE,
    )
    ids = ids_with(6)
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == IMAGE).int(),
        "pixel_values": torch.ones(1, 6 * 9, 3 * 4 * 4),
        "image_position_ids": torch.tensor([[[x, y] for y in range(6) for x in range(9)]]),
    }
    return built(tf.Gemma4ForConditionalGeneration, config), inputs, {"image_size": "24x36"}


def qwen(kind, text=(), **vision):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = kind.config_class(
        vision_config={"depth": 2, "num_heads": 4, "patch_size": 4, "hidden_size": 32, **vision},
        text_config={**TEXT, "rope_parameters": rope, **dict(text)},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    ids = ids_with(15, 15)
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == IMAGE).int(),
        "pixel_values": torch.ones(2 * 6 * 10, 3 * 2 * 4 * 4),
        "image_grid_thw": torch.tensor([[1, 6, 10]] * 2),
    }
    return built(kind, config), inputs, {"image_size": "25x39", "images": 2}


MERGER = {"intermediate_size": 48, "out_hidden_size": 32}


def qwen2_vl():
    return qwen(tf.Qwen2VLForConditionalGeneration, embed_dim=32)


def qwen2_5_vl():
    kind = tf.Qwen2_5_VLForConditionalGeneration
    return qwen(kind, **MERGER, window_size=16, fullatt_block_indexes=[1])


def qwen3_vl():
    kind = tf.Qwen3VLForConditionalGeneration
    return qwen(kind, **MERGER, deepstack_visual_indexes=[0], num_position_embeddings=16)


def qwen3_5():
    text = {"layer_types": ["full_attention"] * 2, "head_dim": 32}
    return qwen(tf.Qwen3_5ForConditionalGeneration, text, **MERGER, num_position_embeddings=16)


WHOLE_IMAGES = [llava, llava_next, gemma3, mistral3, llama4, idefics3]
PATCH_ROWS = [gemma4, qwen2_vl, qwen2_5_vl, qwen3_vl, qwen3_5]


@pytest.mark.parametrize("family", WHOLE_IMAGES + PATCH_ROWS)
def test_a_tower_and_its_text_model_equal_an_operator_count(family):
    model, inputs, sizes = family()
    count = counted(model, seq_len=LENGTH, batch=3, **sizes)
    assert count.model_flops == 3 * operator_count(model, **inputs, use_cache=False)
    assert count.params == sum(weight.numel() for weight in model.parameters())
    assert count.media.tokens == (inputs["input_ids"] == IMAGE).sum()


@pytest.mark.parametrize("family", [llava, qwen3_vl, qwen3_5])
@pytest.mark.parametrize("named", [True, False])
def test_without_an_image_the_text_model_is_counted_with_its_head(family, named):
    model, _, _ = family()
    config = as_saved(model) if named else {**as_saved(model), "architectures": None}
    count = flopsight.flops(config, seq_len=LENGTH, convention="unmasked")
    assert count.model_flops == operator_count(model, input_ids=ids_with(), use_cache=False)
    (gap,) = count.gaps
    assert "vision tower" in gap and "--image-size" in gap
    assert count.media is None


def test_a_video_equals_an_operator_count():
    model, _, _ = qwen2_5_vl()
    ids = ids_with(3 * 6, token=VIDEO)
    expected = operator_count(
        model,
        input_ids=ids,
        mm_token_type_ids=2 * (ids == VIDEO).int(),
        pixel_values_videos=torch.ones(3 * 4 * 6, 3 * 2 * 4 * 4),
        video_grid_thw=torch.tensor([[3, 4, 6]]),
    )
    assert counted(model, seq_len=LENGTH, frames=5, image_size="16x24").model_flops == expected


def test_gemma_3s_image_tokens_see_each_other():
    model, _, _ = gemma3()
    entries = flopsight.flops(as_saved(model), seq_len=LENGTH, images=2).entries
    # Four tokens have 6 pairs that look ahead.
    assert sum(e.flops for e in entries if "within images" in e.component) == 2 * 6 * tiny.PER_PAIR


@pytest.mark.parametrize("family", [llava, qwen3_vl])
def test_lora_freezes_the_tower(family):
    peft = pytest.importorskip("peft")
    model, inputs, sizes = family()
    count = counted(model, seq_len=LENGTH, lora_rank=2, lora_targets="q_proj", **sizes)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=".*language.*q_proj"))
    assert count.model_flops == operator_count(tuned, **inputs)
    assert count.trainable_params == 2 * 2 * (32 + 32)


def test_a_live_module_takes_sizes_too():
    model, inputs, sizes = llava()
    expected = operator_count(model, **inputs)
    count = flopsight.flops(model, seq_len=LENGTH, convention="unmasked", **sizes)
    assert (count.model_flops, count.gaps) == (expected, ())
    model.model.language_model.requires_grad_(False)
    with pytest.raises(flopsight.InputError, match="inputs="):
        flopsight.flops(model, seq_len=LENGTH, **sizes)


@pytest.mark.parametrize("family", [llava, gemma3, qwen3_vl])
@pytest.mark.parametrize("lora", [False, True])
def test_a_model_that_has_run_is_traced_on_its_inputs(family, lora):
    model, inputs, _ = family()
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    expected = operator_count(model, **inputs)
    count = flopsight.flops(model, inputs=inputs, convention="unmasked")
    assert (count.model_flops, count.origin, count.gaps) == (expected, "traced", ())


def whisper():
    config = tf.WhisperConfig(
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 48),
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        decoder_start_token_id=1,
        vocab_size=100,
        d_model=32,
        max_source_positions=50,
    )
    return built(tf.WhisperForConditionalGeneration, config)


@pytest.mark.parametrize(("seconds", "windows"), [(None, 1), (0.3, 1), ("2.5s", 3)])
def test_whisper_pads_its_sound_to_whole_windows(seconds, windows):
    model = whisper()
    model.model.encoder.embed_positions.requires_grad_(False)
    ids = torch.ones(windows, 9, dtype=torch.long)
    expected = operator_count(model, torch.ones(windows, 80, 100), decoder_input_ids=ids)
    assert counted(model, audio_seconds=seconds, target_len=9, batch=2).model_flops == 2 * expected
    bare = {**as_saved(model), "architectures": None}
    count = flopsight.flops(bare, audio_seconds=seconds, seq_len=9, convention="unmasked")
    assert count.model_flops == expected


def test_a_live_whisper_in_bf16_with_a_frozen_encoder():
    model = whisper()
    model.freeze_encoder()
    ids = torch.ones(1, 9, dtype=torch.long)
    expected = operator_count(model, torch.ones(1, 80, 100), decoder_input_ids=ids)
    count = flopsight.flops(model.bfloat16(), target_len=9, convention="unmasked")
    assert (count.model_flops, count.gaps) == (expected, ())


def test_whispers_prefill_makes_the_last_logits_alone():
    last, every = (
        counted(whisper(), phase="prefill", target_len=9, all_logits=all_logits).model_flops
        for all_logits in (False, True)
    )
    assert every - last == 8 * 2 * 32 * 100


def test_wav2vec2_takes_a_waveform():
    config = tf.Wav2Vec2Config(
        **SMALL,
        conv_dim=[8] * 7,
        num_conv_pos_embeddings=5,
        num_conv_pos_embedding_groups=2,
        layerdrop=0.0,
    )
    model = built(tf.Wav2Vec2ForCTC, config)
    assert counted(model, audio_seconds=0.5).model_flops == operator_count(
        model, torch.ones(1, 8000)
    )


def test_clip_compares_every_text_with_every_image():
    config = tf.CLIPConfig(
        text_config={**SMALL, "vocab_size": 100, "bos_token_id": 1, "eos_token_id": 2},
        vision_config={**SMALL, "image_size": 28, "patch_size": 7},
        projection_dim=16,
    )
    model = built(tf.CLIPModel, config)
    expected = operator_count(
        model,
        input_ids=torch.ones(5, 9, dtype=torch.long),
        pixel_values=torch.ones(5, 3, 42, 42),
        interpolate_pos_encoding=True,
    )
    assert counted(model, image_size=42, seq_len=9, batch=5).model_flops == expected
    assert "vision tower" in flopsight.flops(as_saved(model), seq_len=9).gaps[0]


def test_a_vit_at_another_size():
    model = built(tf.ViTForImageClassification, tf.ViTConfig(**SMALL, image_size=16, patch_size=8))
    expected = operator_count(model, torch.ones(2, 3, 24, 43), interpolate_pos_encoding=True)
    count = counted(model, image_size="24x43", batch=2)
    assert (count.model_flops, count.origin, count.findings) == (expected, "config", ())


def test_a_video_classifier():
    config = tf.VideoMAEConfig(**SMALL, image_size=16, patch_size=8, num_frames=4)
    model = built(tf.VideoMAEForVideoClassification, config)
    assert counted(model).model_flops == operator_count(model, torch.ones(1, 4, 3, 16, 16))


def test_the_built_in_gemma_3_has_its_tower():
    """SigLIP: 27 layers of width 1,152 on 64 x 64 patches of 14 x 14, pooled to 256 tokens."""
    patches, width = 64 * 64, 1152
    layer = patches * (4 * width**2 + 2 * width * 4304) + 2 * patches**2 * width
    multiply_adds = patches * 3 * 14 * 14 * width + 27 * layer + 256 * width * 5376
    text, whole = (
        flopsight.flops("gemma-3-27b", phase="prefill", convention="unmasked", images=images)
        for images in (None, 1)
    )
    assert whole.model_flops - text.model_flops == 2 * multiply_adds


def test_the_command_line_gives_the_sizes_that_it_counted(cli, tmp_path):
    qwen2_vl()[0].config.save_pretrained(tmp_path)
    count = cli("flops", tmp_path, "--image-size 25x39 --images 2 --seq-len 64")
    assert count["media"]["image_size"] == [24, 40]
    assert (count["media"]["tokens"], count["codes"]) == (30, ["media-sizes"])


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("gpt2", {"images": 1}, "takes only text. Leave out images="),
        ({"model_type": "opt", "num_hidden_layers": 1}, {"frames": 2}, "Leave out frames="),
        (None, {"params": "7B", "image_size": 224}, "Leave out image_size="),
        ({"model_type": "vit"}, {"audio_seconds": 3}, "Leave out audio_seconds="),
        ({"model_type": "vit"}, {"image_size": 8}, "smaller than one patch"),
        ({"model_type": "vit"}, {"image_size": 64, "seq_len": 9}, "Leave out seq_len="),
        ({"model_type": "vit"}, {"image_size": "1x2x3"}, "cannot read"),
        ({"model_type": "vit"}, {"image_size": 0}, "greater than zero"),
        (llava, {"image_size": 56}, "takes only 28x28 pixels"),
        (llava, {"frames": 4}, "takes no video"),
        (llava, {"audio_seconds": 4}, "Leave out audio_seconds="),
        (llava, {"images": 3, "seq_len": 40}, "48 tokens, which do not fit"),
        (llava, {"images": 1, "phase": "decode"}, "before decoding"),
        (qwen2_vl, {"images": 1}, "Give image_size="),
        (lambda: [whisper()], {"image_size": 224}, "takes audio"),
        (lambda: [whisper()], {"target_len": 449}, "up to 448 tokens"),
        (lambda: [whisper()], {"lengths": [3, 4]}, "Leave out lengths="),
    ],
)
def test_a_size_that_the_model_cannot_use_is_refused(model, options, cause):
    with pytest.raises(flopsight.InputError, match=cause):
        flopsight.flops(as_saved(model()[0]) if callable(model) else model, **options)


@pytest.mark.parametrize("model_type", ["granitemoehybrid", "bamba", "falcon_h1"])
def test_a_config_with_an_infinite_float_is_read(model_type, tmp_path):
    config = tf.AutoConfig.for_model(model_type, num_hidden_layers=1)
    config.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    saved["time_step_limit"] = [0.0, {"__float__": "Infinity"}]
    (tmp_path / "config.json").write_text(json.dumps(saved))
    counts = {flopsight.flops(given, seq_len=16).model_flops for given in (config, saved, tmp_path)}
    assert len(counts) == 1
