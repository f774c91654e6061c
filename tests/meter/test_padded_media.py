"""Padded images, sound and spectrograms in transformers models, against each row run by itself."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from pytest import approx
from support.metering import metered, sgd
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import flopsight
from flopsight.meter.live.padding import sources

ROWS, STEPS = 3, 12
LAYERS = {"layers": 1, "attention_heads": 2, "ffn_dim": 48, "layerdrop": 0.0}
BOTH_SIDES = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in LAYERS.items()}


def collate(rows):
    batch = {}
    for name in rows[0]:
        largest = [max(sizes) for sizes in zip(*(row[name].shape for row in rows), strict=True)]
        padded = torch.full((len(rows), *largest), -100 if name == "labels" else 0)
        batch[name] = padded.to(rows[0][name].dtype)
        for place, row in enumerate(rows):
            batch[name][(place, *map(slice, row[name].shape))] = row[name]
    return batch


def assert_padding_is_left_out(model, make_row, folder, rel):
    """torch's count has every pair of a row, as the `unmasked` convention has."""
    rng = random.Random(0)
    torch.manual_seed(0)
    steps = [[make_row(rng) for _ in range(ROWS)] for _ in range(STEPS)]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for row in (row for rows in steps for row in rows):
            model(**collate([row]))["loss"].backward()
    with metered(out=folder):
        optimizer = sgd(model)
        for rows in steps:
            model(**collate(rows))["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    report = flopsight.report(folder, convention="unmasked")
    assert report.total_model_flops == approx(counter.get_total_flops(), rel=rel)


def text(rng):
    ids = torch.randint(3, 60, (rng.randint(4, 20),))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def with_decoder_mask(row, has_mask):
    mask = torch.ones(len(row["labels"]), dtype=torch.long)
    return row | {"decoder_attention_mask": mask} if has_mask else row


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_target_with_several_codebooks(has_mask, tmp_path):
    config = transformers.MusicgenConfig(
        text_encoder=transformers.T5Config(
            vocab_size=60, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2
        ).to_dict(),
        audio_encoder=transformers.EncodecConfig(hidden_size=8, num_filters=2).to_dict(),
        decoder=transformers.MusicgenDecoderConfig(
            vocab_size=60,
            hidden_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            ffn_dim=48,
            pad_token_id=60,
            decoder_start_token_id=60,
        ).to_dict(),
    )

    def row(rng):
        codes = torch.randint(3, 60, (rng.randint(21, 60), 4))
        return with_decoder_mask(text(rng) | {"labels": codes}, has_mask)

    model = transformers.MusicgenForConditionalGeneration(config)
    assert_padding_is_left_out(model, row, tmp_path, rel=1e-3)


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_spectrogram_of_which_the_decoder_makes_two_frames_at_a_time(has_mask, tmp_path):
    config = transformers.SpeechT5Config(
        vocab_size=60,
        hidden_size=32,
        num_mel_bins=16,
        speech_decoder_prenet_units=16,
        speech_decoder_postnet_units=16,
        use_guided_attention_loss=False,
        **BOTH_SIDES,
    )

    def row(rng):
        frames = torch.randn(2 * rng.randint(21, 60), 16)
        return with_decoder_mask(text(rng) | {"labels": frames}, has_mask)

    model = transformers.SpeechT5ForTextToSpeech(config)
    assert_padding_is_left_out(model, row, tmp_path, rel=0.01)


@pytest.mark.parametrize("is_long", [False, True], ids=["short", "too long to copy"])
def test_convolutions_that_drop_frames_before_an_encoder(is_long, tmp_path, monkeypatch):
    if is_long:
        monkeypatch.setattr(sources, "_MOST_COPIED_ELEMENTS", 1000)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    config = transformers.MoonshineConfig(
        vocab_size=60, hidden_size=32, intermediate_size=48, pad_token_id=2, **sizes
    )

    def row(rng):
        sound = torch.randn(rng.randint(20_000, 70_000))
        mask = torch.ones(len(sound), dtype=torch.long)
        return {"input_values": sound, "attention_mask": mask, "labels": text(rng)["input_ids"]}

    # The model's own mask gives a short clip two frames more than it has by itself.
    model = transformers.MoonshineForConditionalGeneration(config)
    assert_padding_is_left_out(model, row, tmp_path, rel=0.02)


class Detector(nn.Module):
    """As in DETR, learned queries attend to the encoded patches of padded images."""

    def __init__(self):
        super().__init__()
        self.patches, self.queries = nn.Conv2d(3, 16, 4, 4), nn.Parameter(torch.randn(1, 7, 16))
        self.transformer = nn.Transformer(16, 2, 1, 1, 32, dropout=0, batch_first=True)

    def forward(self, pixel_values, pixel_mask):
        patches = self.patches(pixel_values).flatten(2).transpose(1, 2)
        is_padding = F.max_pool2d(pixel_mask.float(), 4).flatten(1) == 0
        queries = self.queries.expand(len(patches), -1, -1).clone()
        masks = {"src_key_padding_mask": is_padding, "memory_key_padding_mask": is_padding}
        return {"loss": self.transformer(patches, queries, **masks).square().mean()}


def test_images_of_different_sizes(tmp_path):
    def row(rng):
        size = 4 * rng.randint(3, 9), 4 * rng.randint(3, 9)
        return {"pixel_values": torch.randn(3, *size), "pixel_mask": torch.ones(size).long()}

    assert_padding_is_left_out(Detector(), row, tmp_path, rel=1e-3)


def test_a_pixel_mask_with_holes_is_part_of_the_task(tmp_path):
    def row(rng):
        mask, left = torch.ones(24, 24).long(), 4 * rng.randint(0, 3)
        mask[:12, left : left + 12] = 0
        return {"pixel_values": torch.randn(3, 24, 24), "pixel_mask": mask}

    assert_padding_is_left_out(Detector(), row, tmp_path, rel=1e-3)


class SoundToImage(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames, self.painter = nn.Conv1d(1, 16, 8, 8), nn.Conv2d(16, 16, 3, padding=1)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)

    def forward(self, sound, sound_mask):
        frames = self.frames(sound[:, None]).transpose(1, 2)
        pooled = self.layer(frames, src_key_padding_mask=sound_mask[:, ::8] == 0)[:, 0]
        return {"loss": self.painter(pooled[..., None, None].repeat(1, 1, 17, 17)).square().mean()}


def test_an_image_that_is_made_from_a_padded_sound_has_no_padding(tmp_path):
    def row(rng):
        samples = 8 * rng.randint(5, 60)
        return {"sound": torch.randn(samples), "sound_mask": torch.ones(samples).long()}

    assert_padding_is_left_out(SoundToImage(), row, tmp_path, rel=1e-3)
