"""diffusers' transformers on padded captions, against torch's count of each row by itself."""

import random
from functools import cache

import pytest
import torch
from pytest import approx
from support.metering import descend, metered, sgd
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

diffusers = pytest.importorskip("diffusers")

TEXT_WIDTH, ROWS, STEPS = 24, 3, 40
BUCKETS = [(4, 8), (5, 7), (6, 6)]
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
ROPE = (4, 6, 6)


def qwen_image():
    def inputs(rows, height, width, mask):
        return {
            "hidden_states": torch.randn(rows, height * width, 16),
            "encoder_hidden_states_mask": mask,
            "img_shapes": [[(1, height, width)]] * rows,
        }

    sizes = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": TEXT_WIDTH, **HEADS}
    return diffusers.QwenImageTransformer2DModel(num_layers=2, axes_dims_rope=ROPE, **sizes), inputs


def chroma():
    def inputs(rows, height, width, mask):
        return {
            "hidden_states": torch.randn(rows, height * width, 16),
            "attention_mask": torch.nn.functional.pad(mask, (0, height * width), value=True),
            "img_ids": torch.zeros(height * width, 3),
            "txt_ids": torch.zeros(mask.shape[1], 3),
        }

    sizes = {"in_channels": 16, "joint_attention_dim": TEXT_WIDTH, "axes_dims_rope": ROPE, **HEADS}
    sizes |= {"approximator_num_channels": 16, "approximator_hidden_dim": 16}
    return diffusers.ChromaTransformer2DModel(num_layers=1, num_single_layers=1, **sizes), inputs


def lumina():
    def inputs(rows, height, width, mask):
        images = torch.randn(rows, 4, 2 * height, 2 * width)
        return {"hidden_states": images, "encoder_attention_mask": mask}

    sizes = {"in_channels": 4, "hidden_size": 24, "cap_feat_dim": TEXT_WIDTH, "multiple_of": 8}
    sizes |= {"num_attention_heads": 2, "num_kv_heads": 2, "axes_dim_rope": (4, 4, 4)}
    return diffusers.Lumina2Transformer2DModel(num_layers=1, num_refiner_layers=1, **sizes), inputs


def pixart():
    def inputs(rows, height, width, mask):
        return {
            "hidden_states": torch.randn(rows, 4, 2 * height, 2 * width),
            "encoder_attention_mask": mask,
            "added_cond_kwargs": {"resolution": None, "aspect_ratio": None},
        }

    sizes = {"cross_attention_dim": 32, "caption_channels": TEXT_WIDTH, "sample_size": 8, **HEADS}
    return diffusers.PixArtTransformer2DModel(num_layers=2, **sizes), inputs


@pytest.mark.parametrize("build", [qwen_image, chroma, lumina, pixart])
def test_padding_is_left_out_at_every_image_size(build):
    model, inputs = build()

    def denoise(lengths, bucket):
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        captions, times = torch.randn(*mask.shape, TEXT_WIDTH), torch.rand(len(mask))
        others = inputs(len(mask), *bucket, mask)
        return model(encoder_hidden_states=captions, timestep=times, **others)[0]

    @cache
    def flops_of_row(length, bucket):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            denoise([length], bucket).sum().backward()
        return counter.get_total_flops()

    rng = random.Random(0)
    batches = [(rng.sample(range(3, 20, 3), ROWS), rng.choice(BUCKETS)) for _ in range(STEPS)]
    by_torch = sum(flops_of_row(n, bucket) for lengths, bucket in batches for n in lengths)
    with metered() as job:
        optimizer = sgd(model)
        for batch in batches:
            descend(optimizer, denoise(*batch))
    assert job.report.total_model_flops == approx(by_torch, rel=1e-3)
    assert job.report.mfu_range is None
